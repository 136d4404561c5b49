"""The device's side of generating: the cache of keys and values, the pass over prompts, and bursts of single tokens.

All that a burst needs is sent before it starts, random numbers included. Each of its steps reads the tokens that the
step before wrote, so the host has no part in the loop.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import UserError
from hotloop.inference.passes import Packer, Sizes
from hotloop.inference.scheduler import Seated
from hotloop.inference.scoring import rank
from hotloop.model.gpt2 import GPT2
from hotloop.ops.protocol import DecodingOps
from hotloop.runtime.device import available_memory
from hotloop.runtime.fp8 import Operand
from hotloop.runtime.random import DRAWS
from hotloop.runtime.transfer import Arriving, send

_USUAL_SLOTS = 64


class Decoder:
    """Make and use it inside `with context`. Only ids below `vocabulary` are picked.

    Both passes return tokens (steps, requests) and, if a request wants them, the parts of their `Scores`.
    """

    def __init__(self, model: GPT2, ops: DecodingOps, vocabulary: int, slots: int | None) -> None:
        config, context = model.config, ops.context
        self._model, self._ops, self._vocabulary = replace(model, ops=ops), ops, vocabulary
        fitting = available_memory(context.device) // (2 * config.layers * config.context * config.width)
        fitting //= ops.dtype.itemsize
        self.slots = slots or min(max(fitting // 4, 1), _USUAL_SLOTS)
        if self.slots >= fitting:
            raise UserError(f"{context.device} has memory for {max(fitting - 1, 0)} texts at once. Lower --slots.")
        self.longest_burst = 16 if ops.fixed_shapes else 1

        shape = (config.layers, self.slots + 1, 2, config.heads, config.context, config.width // config.heads)
        self._cache = context.empty(*shape, dtype=ops.dtype)  # rows of padding use the last slot
        self.packer = Packer(model, 8192 if context.on_gpu else 1024, self._cache)
        steps, rows = self.longest_burst, -(-self.slots // 4) * 4
        integers = partial(torch.zeros, dtype=torch.int32, device=context.device)
        self._latest = integers(self.slots + 1)  # each slot's token that is not in the cache yet
        self._tokens = integers(1 + steps, rows)
        self._places = integers(1 + steps, rows)  # the slots, then each step's positions
        self._controls = torch.zeros(3 + steps, rows, device=context.device)  # the settings, then each step's draws
        self._logits = context.empty(self.slots, config.padded_vocabulary)
        self._sizes = Sizes(ops, 1, self.slots, self._works)

    def warm_up(self) -> None:
        self._sizes.prepare_all()
        self.packer.sizes.prepare_all()

    def prefill(self, seated: Seated) -> Arriving:
        prompts = [request.prompt for request in seated]
        self._send(seated, 1)
        x = self.packer.hidden(prompts, np.cumsum([len(prompt) for prompt in prompts]) - 1, list(seated.values()))
        self._pick(x, 0)
        return self._results(seated, 1, self._rank(seated, 0))

    def decode(self, seated: Seated, steps: int) -> Arriving:
        self._send(seated, steps)
        torch.index_select(self._latest, 0, self._places[0], out=self._tokens[0])
        *singly, together = self._sizes.prepared(self._sizes.padded(len(seated)))
        whole = steps == len(singly) and all(request.top is None for request in seated)
        ranked = []
        for step, run in enumerate([together] if whole else singly[:steps]):
            run()
            ranked += self._rank(seated, step)
        return self._results(seated, steps, ranked)

    def _send(self, seated: Seated, steps: int) -> None:
        places, controls = np.zeros(self._places.shape, np.int32), np.zeros(self._controls.shape, np.float32)
        count, everything, samplings = len(seated), self._vocabulary, [request.sampling for request in seated]
        positions = np.array([len(request.prompt) + request.launched - 1 for request in seated])
        places[0], places[0, :count] = self.slots, list(seated.values())
        # A text that has filled its context treads water until the burst ends.
        places[1 : 1 + steps, :count] = np.minimum(
            positions + np.arange(steps)[:, None], self._model.config.context - 1
        )
        controls[:3, :count].T[:] = [
            (x.temperature, min(x.top_k or everything, everything), x.top_p) for x in samplings
        ]
        bits = np.frombuffer(b"".join([request.draws(steps) for request in seated]), "<u4")
        controls[3 : 3 + steps, :count] = bits.reshape(count, steps).T % DRAWS / DRAWS
        for request in seated:
            request.launched += steps
        send(torch.from_numpy(places), self._places)
        send(torch.from_numpy(controls), self._controls)

    def _works(self, rows: int) -> list[Callable[[], None]]:
        """Each step of a burst, and then all as one, which saves the pauses between graphs."""
        steps = [partial(self._step, rows, step) for step in range(self.longest_burst)]

        def together() -> None:
            for step in steps:
                step()

        return [*steps, together]

    def _step(self, rows: int, step: int) -> None:
        slots, positions = self._places[0, :rows], self._places[1 + step, :rows]

        def attend(layer: int, qkv: Tensor, *_: Any) -> tuple[Operand, None]:
            scale = self._model.config.attention_scale(layer)
            return self._ops.attend_cached(qkv, self._cache[layer], slots, positions, scale), None

        attends = [partial(attend, layer) for layer in range(len(self._cache))]
        self._pick(self._model.hidden(self._tokens[step, :rows], positions, attends), step)

    def _pick(self, x: Tensor, step: int) -> None:
        logits, controls = self._logits[: len(x)], self._controls[:, : len(x)]
        self._ops.head(x, self._model.weights.head, logits)
        picked = self._tokens[1 + step, : len(x)]
        self._ops.sample(logits[:, : self._vocabulary], controls[:3], controls[3 + step], picked)

    def _rank(self, seated: Seated, step: int) -> list[tuple[Tensor, ...]]:
        if not (tops := [request.top for request in seated if request.top is not None]):
            return []
        logits = self._logits[: len(seated), : self._model.config.vocabulary]
        return [rank(logits.log_softmax(1), self._tokens[1 + step, : len(seated)], max(tops))]

    def _results(self, seated: Seated, steps: int, ranked: list[tuple[Tensor, ...]]) -> Arriving:
        tokens = self._tokens[1 : 1 + steps, : len(seated)]
        self._latest[self._places[0, : len(seated)]] = tokens[-1]
        return Arriving(tokens, *map(torch.stack, zip(*ranked, strict=True)))
