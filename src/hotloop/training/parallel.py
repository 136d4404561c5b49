"""Data parallelism under `torchrun`: which process owns which layers, and all that passes between processes.

Every process takes its share of each batch through the whole model. A layer's gradients are summed at its owner, which
alone keeps its masters and moments, updates it, and sends the working copy round. The common parameters are summed and
updated everywhere. Tensors on a GPU travel by NCCL, inside the captured step; the rest goes by gloo.
"""

import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from hotloop.errors import UserError
from hotloop.model.layout import Buffer

_DEALT_AT_ONCE = 1 << 22


class Group:
    """The processes of a run. As it stands it is one process, which has nothing to exchange."""

    rank, size = 0, 1
    on_machine = 1  # processes, this one included

    def layers_of(self, rank: int, layers: int) -> range:
        return range(rank * layers // self.size, (rank + 1) * layers // self.size)

    def from_all[T](self, value: T) -> list[T]:
        """By rank. It is for plain data, and waits for the other hosts but not for any device."""
        return [value]

    def any(self, *flags: bool) -> list[bool]:
        """The same for flags, quickly enough for every step."""
        return list(flags)

    def by_first[T](self, work: Callable[[], T]) -> T:
        """Only rank 0 calls `work`. All get its result, which is plain data, or its UserError or OSError."""
        return work()

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        """One process on each machine goes ahead of the others, which then find the caches filled."""
        yield

    def sum(self, x: Tensor) -> Tensor:
        """In place, like `max`."""
        return x

    def max(self, x: Tensor) -> Tensor:
        return x

    def hand_over(self, gradient: Buffer, layer: int) -> None:
        """Starts summing a layer's gradients at its owner."""

    def settle(self, gradient: Buffer) -> None:
        """Sums the common gradients, and waits for the layers'."""

    def gather(self, copies: Buffer) -> None:
        """Replaces each layer's matrices with its owner's."""

    def collect(self, shard: Buffer, whole: Buffer | None, matrices: bool) -> None:
        """Puts the shards together in `whole`, which only rank 0 has. Without `matrices`, only the common part."""
        assert whole is not None
        whole.common.copy_(shard.common)
        if matrices:
            whole.matrices.copy_(shard.matrices)

    def deal(self, whole: Mapping[str, Tensor] | None, shard: Buffer) -> None:
        """The reverse, from tensors by name."""
        assert whole is not None
        for name, values in shard.named().items():
            values.copy_(whole[name])


def host_group() -> dist.ProcessGroup:
    """A new group of all processes, for tensors on the CPU."""
    group = dist.new_group(backend="gloo")
    assert isinstance(group, dist.ProcessGroup)  # only a process that is left out gets none
    return group


class Distributed(Group):
    def __init__(self) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.on_machine = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        self._hosts = host_group()
        self._summing: list[Any] = []

    def _owner(self, buffer: Buffer, layer: int) -> int:
        return next(x for x in range(self.size) if layer in self.layers_of(x, buffer.layout.config.layers))

    def from_all[T](self, value: T) -> list[T]:
        """As JSON, since torch.distributed's own way is to pickle."""
        text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        longest = torch.tensor(len(text))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._hosts)
        texts = [text.new_empty(int(longest)) for _ in range(self.size)]
        dist.all_gather(texts, F.pad(text, (0, int(longest) - len(text)), value=ord(" ")), self._hosts)
        return [json.loads(each.numpy().tobytes()) for each in texts]

    def any(self, *flags: bool) -> list[bool]:
        counts = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(counts, group=self._hosts)
        return [bool(x) for x in counts]

    def by_first[T](self, work: Callable[[], T]) -> T:
        answer: dict[str, Any] = {}
        try:
            answer = {} if self.rank else {"result": work()}
        except UserError as error:
            answer = {"user": str(error)}
        except OSError as error:
            answer = {"system": [error.errno, error.strerror or str(error), error.filename and str(error.filename)]}
        answer = self.from_all(answer)[0]
        if "result" not in answer:
            raise UserError(answer["user"]) if "user" in answer else OSError(*answer["system"])
        result: T = answer["result"]
        return result

    @contextmanager
    def in_turn(self) -> Iterator[None]:
        if follows := int(os.environ.get("LOCAL_RANK", 0)):
            self.any(False)
        try:
            yield
        finally:
            if not follows:
                self.any(False)

    def sum(self, x: Tensor) -> Tensor:
        dist.all_reduce(x)
        return x

    def max(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, dist.ReduceOp.MAX)
        return x

    def hand_over(self, gradient: Buffer, layer: int) -> None:
        self._summing.append(dist.reduce(gradient.matrices[layer], self._owner(gradient, layer), async_op=True))

    def settle(self, gradient: Buffer) -> None:
        while self._summing:
            self._summing.pop().wait()
        self.sum(gradient.common)

    def gather(self, copies: Buffer) -> None:
        for rank in range(self.size):
            if layers := self.layers_of(rank, len(copies.layers)):
                dist.broadcast(copies.only(layers).matrices.view(torch.uint8), rank)

    def collect(self, shard: Buffer, whole: Buffer | None, matrices: bool) -> None:
        passing = shard.common.new_empty(shard.layout.layer.size)
        for layer in range(shard.layout.config.layers if matrices else 0):
            if layer in shard.layers:
                passing.copy_(shard.matrices[shard.layers.index(layer)])
            dist.broadcast(passing, self._owner(shard, layer))
            if whole:
                whole.matrices[layer].copy_(passing)
        if whole:
            whole.common.copy_(shard.common)

    def deal(self, whole: Mapping[str, Tensor] | None, shard: Buffer) -> None:
        held = shard.named()
        for name in self.by_first(lambda: list(whole or ())):
            size = math.prod(shard.layout.shapes[name])
            for first in range(0, size, _DEALT_AT_ONCE):
                piece = slice(first, first + _DEALT_AT_ONCE)
                passing = shard.common.new_empty(min(_DEALT_AT_ONCE, size - first))
                if whole:
                    passing.copy_(whole[name].view(-1)[piece])
                dist.broadcast(passing, 0)
                if name in held:
                    held[name].view(-1)[piece].copy_(passing)
