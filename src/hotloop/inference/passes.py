"""Passes through the blocks over documents laid end to end: the start of both scoring and generating."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotloop.model.gpt2 import GPT2, Attend
from hotloop.ops.protocol import Ops
from hotloop.runtime.transfer import send

Ids = Sequence[int] | NDArray[np.int32]
FEWEST_TOKENS = 128


class Sizes:
    """Work on any number of rows. Where each shape must be prepared, only a few are used, and the rest is padding."""

    def __init__(self, ops: Ops, least: int, most: int, works: Callable[[int], list[Callable[[], None]]]) -> None:
        self._ops, self._least, self._most, self._works = ops, least, most, works
        self._prepared: dict[int, list[Callable[[], None]]] = {}

    def padded(self, rows: int) -> int:
        return min(max(1 << (rows - 1).bit_length(), self._least), self._most) if self._ops.fixed_shapes else rows

    def prepared(self, rows: int) -> list[Callable[[], None]]:
        """Set the inputs first: preparing may do the part of the work that goes through PyTorch."""
        if rows not in self._prepared:
            self._prepared[rows] = self._ops.prepare(*self._works(rows))
        return self._prepared[rows]

    def prepare_all(self) -> None:
        for bits in range(self._most.bit_length() + 1) if self._ops.fixed_shapes else ():
            self.prepared(self.padded(1 << bits))


class Packer:
    """With a `cache`, (layers, slots, 2, heads, context, size), it keeps keys and values. The last slot is spare."""

    def __init__(self, model: GPT2, most_tokens: int, cache: Tensor | None = None) -> None:
        self.most_tokens, self._model, self._cache = max(most_tokens, model.config.context), model, cache
        empty = model.ops.context.empty
        self._inputs = empty(3, -(-self.most_tokens // 4) * 4, dtype=torch.int32).zero_()  # tokens, positions, slots
        self._hidden = empty(self.most_tokens, model.config.width, dtype=model.ops.dtype)
        self.sizes = Sizes(model.ops, FEWEST_TOKENS, self.most_tokens, lambda rows: [partial(self._run, rows)])

    def _run(self, rows: int) -> None:
        tokens, positions, slots = self._inputs[:, :rows]
        attends = None
        if self._cache is not None:
            layers = zip(self._model.packed(positions), self._cache, strict=True)
            attends = [partial(_keeping, *layer, slots, positions) for layer in layers]
        self._hidden[:rows] = self._model.hidden(tokens, positions, attends)

    def hidden(self, documents: Sequence[Ids], rows: Ids, slots: Sequence[int] = ()) -> Tensor:
        """What the head reads at `rows`, which count through all documents."""
        lengths = np.array([len(document) for document in documents])
        count = int(lengths.sum())
        inputs = np.zeros((3, self.sizes.padded(count)), np.int32)  # each token of padding is a document of its own
        inputs[0, :count] = np.concatenate(documents)
        inputs[1, :count] = np.arange(count) - (lengths.cumsum() - lengths).repeat(lengths)
        if self._cache is not None:
            inputs[2, :count], inputs[2, count:] = np.repeat(slots, lengths), self._cache.shape[1] - 1
        send(torch.from_numpy(inputs), self._inputs[:, : inputs.shape[1]])
        self.sizes.prepared(inputs.shape[1])[0]()
        return self._hidden[send(torch.as_tensor(rows), self._inputs.new_empty(len(rows)))]


def _keeping(attend: Attend, cache: Tensor, slots: Tensor, positions: Tensor, qkv: Tensor, *rest: Any) -> Any:
    cache[slots, :, :, positions] = qkv.view(len(qkv), 3, cache.shape[2], -1)[:, 1:]
    return attend(qkv, *rest)
