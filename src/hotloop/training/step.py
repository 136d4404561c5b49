"""One training step: every micro-batch forward and backward, then the update. On the kernels it is one CUDA graph.

A graph replays fixed addresses, so whatever differs between steps is copied into the same few tensors beforehand.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import repeat

import torch
from torch import Tensor

from hotloop.data.batches import Batch
from hotloop.model.gpt2 import GPT2, Dropouts
from hotloop.model.parameters import Parameters
from hotloop.model.scales import Scales
from hotloop.runtime.fp8 import FACTOR
from hotloop.runtime.random import Dropout
from hotloop.runtime.transfer import Arriving, send
from hotloop.training.optimizer import Optimizer

_MOST_SETTLING_PASSES = 12


class Outcome:
    """A step's figures on their way to the host. Reading them waits for that step, but not for later ones."""

    def __init__(self, figures: Tensor) -> None:
        self._figures = Arriving(figures)

    def read(self) -> tuple[float, float]:
        """The mean loss and the gradient norm."""
        loss, norm = self._figures.read()[0][:2].tolist()
        return loss, norm

    @property
    def overflowed(self) -> bool:
        """Whether the update was skipped because a value outgrew its FP8 scale."""
        return bool(self._figures.read()[0][2])


class Step:
    """Make and use it inside `with context`. Making it compiles, tunes and captures, and does not train.

    With `defer`, most of an update runs beside the next step's forward. The bits are the same.
    """

    def __init__(self, optimizer: Optimizer, batch_tokens: int, micro_batch_tokens: int, defer: bool = False) -> None:
        parameters = optimizer.parameters
        self.optimizer, self.ops, self.config = optimizer, parameters.ops, parameters.config
        self.micro_batch_tokens, self._defer = micro_batch_tokens, defer and not optimizer.muon
        self._overwriting, self._accumulating = (
            GPT2(self.ops, self.config, parameters.weights(accumulate)) for accumulate in (False, True)
        )
        if self._defer:
            self._overwriting = replace(self._overwriting, before_block=optimizer.catch_up)
        self._scoring = GPT2(self.ops, self.config, parameters.weights(training=False))
        self._batch = torch.zeros(3, batch_tokens, dtype=torch.int32, device=self.ops.context.device)
        self._controls = parameters.master.new_zeros(4)  # see `_launch`
        self._figures = parameters.master.new_zeros(3)
        self._summed_loss = parameters.master.new_zeros((), dtype=torch.float64)
        self._run_training, self._run_scoring = self.ops.prepare(self._train, self._score)
        self._scales_unknown = parameters.scales is not None

    def _dropouts(self, states: Tensor | None, first_token: int) -> Dropouts:
        if states is None:
            return repeat(None)
        return (Dropout(self.config.dropout, state, first_token) for state in states)

    def _train(self) -> None:
        # Each loss is divided by the count of the whole step, so the micro-batch does not change the result.
        scale, rate, muon_rate, enabled = self._controls
        states = self.ops.context.reserve(self._overwriting.dropout_places) if self.config.dropout else None
        losses = []
        for first in range(0, self._batch.shape[1], self.micro_batch_tokens):
            tokens, positions, targets = self._batch[:, first : first + self.micro_batch_tokens]
            model = self._accumulating if first else self._overwriting
            losses.append(model.backpropagate(tokens, positions, targets, scale, self._dropouts(states, first)).sum())
        norm, scales = self.optimizer.update(rate, muon_rate, enabled, self._defer), self.optimizer.parameters.scales
        self._figures[:2] = torch.stack([sum(losses[1:], losses[0]) * scale, norm])
        if scales:
            self._figures[2] = scales.overflowed

    def _score(self) -> None:
        tokens, positions, targets = self._batch[:, : self.micro_batch_tokens]
        self._summed_loss += self._scoring.losses(tokens, positions, targets).sum(dtype=torch.float64)

    def _launch(self, batch: Batch, rate: float, muon_rate: float, enabled: bool) -> None:
        controls = torch.tensor([1 / max(batch.count, 1), rate, muon_rate, enabled], dtype=self._controls.dtype)
        send(torch.from_numpy(batch.array), self._batch)
        send(controls, self._controls)
        self._run_training()

    def _find_scales(self, scales: Scales, batch: Batch) -> None:
        """Runs the first batch without updating until FP8's factors settle. Each pass gets a few more of them right."""
        random = self.ops.context.random.clone()
        scales.reset()
        zero = self._controls.new_zeros(())
        self.optimizer.update(zero, zero, zero)  # only writes the FP8 copies of the weights
        for _ in range(_MOST_SETTLING_PASSES):
            before = scales.table[..., FACTOR].clone()
            self._launch(batch, 0.0, 0.0, enabled=False)
            self.ops.context.random.copy_(random)
            if ((scales.table[..., FACTOR] / before).log2().abs() <= 1).all():
                break

    def train(self, batch: Batch, rate: float, muon_rate: float = 0.0) -> Outcome:
        if self._scales_unknown and (scales := self.optimizer.parameters.scales):
            self._find_scales(scales, batch)
            self._scales_unknown = False
        self._launch(batch, rate, muon_rate, enabled=True)
        return Outcome(self._figures)

    def parameters(self) -> Parameters:
        """With every update so far complete."""
        if self._defer:
            self.optimizer.finish()
        return self.optimizer.parameters

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss of all targets in `batches`, which have the micro-batch's size."""
        if (parameters := self.parameters()).scales:
            parameters.narrow()
        self._summed_loss.zero_()
        count = 0
        for batch in batches:
            send(torch.from_numpy(batch.array), self._batch[:, : self.micro_batch_tokens])
            self._run_scoring()
            count += batch.count
        return self._summed_loss.item() / count
