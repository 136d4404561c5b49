"""One training step: every micro-batch forward and backward, then the update.

On the kernels, a step of one micro-batch is one CUDA graph. A longer one has three: the first pass, a middle one that
is replayed, and the last with the update. A graph replays fixed addresses, so whatever differs is copied into the same
few tensors beforehand.
"""

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import islice, repeat

import numpy as np
import torch
from torch import Tensor

from hotloop.data.batches import IGNORE, Batch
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

    This process takes `share` tokens of each batch. With `defer`, most of an update runs beside the next step's
    forward. With `recompute`, backward computes each block's activations again. Neither changes any bit.
    """

    def __init__(
        self, optimizer: Optimizer, share: int, micro_batch_tokens: int, defer: bool = False, recompute: bool = False
    ) -> None:
        parameters = optimizer.parameters
        self.optimizer, self.ops, self.config = optimizer, parameters.ops, parameters.config
        self.share, self.micro_batch_tokens, self.recompute = share, micro_batch_tokens, recompute
        self._defer = defer and not (optimizer.muon or parameters.offload or optimizer.group.size > 1)
        self._overwriting, self._accumulating = (
            GPT2(self.ops, self.config, parameters.weights(accumulate), recompute) for accumulate in (False, True)
        )
        self._scoring = GPT2(self.ops, self.config, parameters.weights(training=False))
        zeros, rates = parameters.master.common.new_zeros, self.config.dropout_rates
        self._batch = zeros(3, micro_batch_tokens, dtype=torch.int32)
        self._controls, self._figures = zeros(4), zeros(3)  # see `_launch` and `Outcome`
        self._first_token = zeros((), dtype=torch.int32)  # of the micro-batch, in the whole batch
        self._philox = zeros(len(rates), 2, dtype=torch.int64) if any(rates) else None
        self._summed_loss = zeros((), dtype=torch.float64)

        starts = range(0, share, micro_batch_tokens)
        kinds = [(min(micro_batch_tokens, share - start), start == 0, start == starts[-1]) for start in starts]
        works = {kind: partial(self._pass, *kind) for kind in kinds}
        *runs, self._run_scoring = self.ops.prepare(*works.values(), self._score)
        self._passes = [(start, runs[list(works).index(kind)]) for start, kind in zip(starts, kinds, strict=True)]
        self.scales_known = parameters.scales is None

    def _dropouts(self, first: bool) -> Dropouts:
        if self._philox is None:
            return repeat(None)
        if first:
            self._philox.copy_(self.ops.context.reserve(len(self._philox)))
        spacings = [
            self.micro_batch_tokens * (self.share > self.micro_batch_tokens),
            self.optimizer.group.rank * self.share,
        ]
        aligned = not any(tokens % 8 for tokens in spacings)
        places = zip(self.config.dropout_rates, self._philox, strict=True)
        return (Dropout(rate, state, self._first_token, aligned) if rate else None for rate, state in places)

    def _pass(self, count: int, first: bool, last: bool) -> None:
        optimizer, model = self.optimizer, self._overwriting if first else self._accumulating
        if first and self._defer:
            model = replace(model, before_block=optimizer.catch_up)
        if last:
            model = replace(model, after_backward=optimizer.hand_over)
        # Each loss is divided by the count of the whole step, so the micro-batch does not change the result.
        scale, rate, muon_rate, enabled = self._controls
        scaled = scale if optimizer.loss_scale is None else scale * optimizer.loss_scale
        tokens, positions, targets = self._batch[:, :count]
        total = model.backpropagate(tokens, positions, targets, scaled, self._dropouts(first)).sum()
        if not first:
            total += self._figures[0]
        if not last:
            self._figures[0] = total
            return
        norm = optimizer.update(rate, muon_rate, enabled, self._defer)
        self._figures[:2] = torch.stack([optimizer.group.sum(total) * scale, norm])
        if optimizer.parameters.scales:
            self._figures[2] = optimizer.parameters.scales.overflowed

    def _score(self) -> None:
        tokens, positions, targets = self._batch
        self._summed_loss += self._scoring.losses(tokens, positions, targets).sum(dtype=torch.float64)

    def _send(self, batch: Batch, first: int) -> None:
        """Past the batch's end, each token of padding is a document of its own."""
        part, array = batch.array[:, first : first + self.micro_batch_tokens], np.zeros(self._batch.shape, np.int32)
        array[:, : part.shape[1]], array[2, part.shape[1] :] = part, IGNORE
        send(torch.from_numpy(array), self._batch)

    def _launch(self, batch: Batch, rate: float, muon_rate: float, enabled: bool) -> None:
        controls = torch.tensor([1 / max(batch.count, 1), rate, muon_rate, enabled], dtype=self._controls.dtype)
        send(controls, self._controls)
        for start, run in self._passes:
            first = self.optimizer.group.rank * self.share + start
            self._send(batch, first)
            if self._philox is not None:
                self._first_token.fill_(first)
            run()

    def _find_scales(self, scales: Scales, batch: Batch) -> None:
        """Runs the first batch without updating until FP8's factors settle. Each pass gets a few more of them right."""
        random = self.ops.context.random.clone()
        scales.reset()
        self.optimizer.publish()
        for _ in range(_MOST_SETTLING_PASSES):
            before = scales.table[..., FACTOR].clone()
            self._launch(batch, 0.0, 0.0, enabled=False)
            self.ops.context.random.copy_(random)
            if ((scales.table[..., FACTOR] / before).log2().abs() <= 1).all():
                break

    def train(self, batch: Batch, rate: float, muon_rate: float = 0.0) -> Outcome:
        """`batch` is the whole one, of all processes."""
        if not self.scales_known and (scales := self.optimizer.parameters.scales):
            self._find_scales(scales, batch)
            self.scales_known = True
        self._launch(batch, rate, muon_rate, enabled=True)
        return Outcome(self._figures)

    def parameters(self) -> Parameters:
        """With every update so far complete."""
        if self._defer:
            self.optimizer.finish()
        return self.optimizer.parameters

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss of all targets in `batches`, which have the micro-batch's size. Processes share them out."""
        group = self.optimizer.group
        if self.parameters().scales:
            self.optimizer.narrow()
        self._summed_loss.zero_()
        count = 0
        for batch in islice(batches, group.rank, None, group.size):
            self._send(batch, 0)
            self._run_scoring()
            count += batch.count
        return group.sum(self._summed_loss).item() / sum(group.from_all(count))
