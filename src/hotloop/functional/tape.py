"""Repeating launches without the Python that worked them out, which often takes longer than the kernels do.

Tiles, grids, descriptors and the compiled kernel all follow from the arguments' shapes, strides, types and alignment.
So they are noted the first time, and later calls only put in their own addresses. Unlike a CUDA graph, a tape is
tied to none.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from hotloop.runtime.context import Context

_MOST_TAPES = 1024  # of one function
_ALIGNMENT = 512  # of each part of the scratch memory, as of PyTorch's own allocations

Filler = Callable[[list[int]], Any]  # makes an argument of a kernel from a call's addresses


class _Address(int):
    """All that a launch reads of a descriptor's tensor."""

    data_ptr = int.__int__


class _Tape:
    """Stands in for the context during the first call. Tensors are known by their address: the given, then its own."""

    def __init__(self, context: Context, given: list[Tensor]) -> None:
        self._context, self._given, self._tensors = context, len(given), list(given)
        self._launches: list[tuple[Any, tuple[int, ...], list[Any], list[tuple[int, Filler]]]] = []
        self._whole = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._tensors.append(self._context.empty(*shape, dtype=dtype))
        return self._tensors[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        compiled = self._context.launch(kernel, grid, *args, **options)
        every = [*args, *(options[name] for name in kernel.arg_names[len(args) :])]
        fillers = [(index, filler) for index, x in enumerate(every) if (filler := self._filler(x))]
        for index, _ in fillers:
            every[index] = None  # a tape must not keep memory alive
        self._launches.append((compiled, (*grid, 1, 1)[:3], every, fillers))

    def _filler(self, x: Any) -> Filler | None:
        """None if `x` holds no tensor. A view that starts where a tensor does is the same pointer to a kernel."""
        if isinstance(x, Tensor):
            found = [index for index, known in enumerate(self._tensors) if known.data_ptr() == x.data_ptr()]
            self._whole &= bool(found)
            return itemgetter(found[0] if found else 0)
        if isinstance(x, tuple):
            fillers = [self._filler(each) for each in x]
            parts = [(filler, None if filler else each) for filler, each in zip(fillers, x, strict=True)]
            return (lambda addresses: (*[f(addresses) if f else each for f, each in parts],)) if any(fillers) else None
        if isinstance(getattr(x, "base", None), Tensor):
            return _descriptor_filler(type(x), vars(x) | {"base": None}, self._filler(x.base))
        return None

    def finish(self, result: Tensor | None) -> bool:
        """Whether it can be played: PyTorch made none of the kernels' tensors, and cuBLAS did not do the work."""
        self._result = None if result is None else (result.shape, result.dtype)
        self._offsets: list[int | None] = []  # of the tensors that it made, in one piece of scratch. None is the result
        self._scratch_bytes = 0
        for x in self._tensors[self._given :]:
            self._offsets.append(None if x is result else self._scratch_bytes)
            self._scratch_bytes += 0 if x is result else -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
        self._tensors.clear()
        return self._whole and bool(self._launches) and (result is None or None in self._offsets)

    def play(self, addresses: list[int]) -> Tensor | None:
        context, result, start = self._context, None, 0
        if self._result:
            result = context.empty(*self._result[0], dtype=self._result[1])
        if self._scratch_bytes:
            scratch = context.empty(self._scratch_bytes, dtype=torch.uint8)
            start = scratch.data_ptr()
        addresses += [cast(Tensor, result).data_ptr() if at is None else start + at for at in self._offsets]
        with context.on_device():
            stream = context.raw_stream()
            for compiled, grid, every, fillers in self._launches:
                args = every.copy()
                for index, filler in fillers:
                    args[index] = filler(addresses)
                compiled.run(*grid, stream, compiled.function, compiled.packed_metadata, None, None, None, *args)
        return result


def _descriptor_filler(kind: type, fields: dict[str, Any], base: Any) -> Filler:
    def fill(addresses: list[int]) -> Any:
        descriptor: Any = object.__new__(kind)  # its checks passed when it was noted
        descriptor.__dict__.update(fields, base=_Address(base(addresses)))
        return descriptor

    return fill


def taped[Method: Callable[..., Tensor | None]](method: Method) -> Method:
    """For a method of a class that is made from a `context`. Its arguments are tensors or hashable, and positional.

    It writes to its arguments, or returns one of `context.empty`: either by kernels alone, or by PyTorch alone.
    """
    tapes: dict[Hashable, _Tape | None] = {}

    @wraps(method)
    def call(self: Any, *args: Any) -> Tensor | None:
        tensors = [x for x in args if isinstance(x, Tensor)]
        addresses = [x.data_ptr() for x in tensors]
        described = [(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else x for x in args]
        key = (self, *described, *[(addresses.index(each), each % 16) for each in addresses])
        if tape := tapes.get(key):
            return tape.play(addresses)
        if key in tapes or self.context.capturing():  # under capture, a new product has not been tuned
            return method(self, *args)
        tape = _Tape(self.context, tensors)
        result = method(type(self)(tape), *args)
        if len(tapes) >= _MOST_TAPES:
            tapes.clear()
        tapes[key] = tape if tape.finish(result) else None
        return result

    return cast(Method, call)
