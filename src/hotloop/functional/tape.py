"""Repeating launches without the Python that worked them out, which often takes longer than the kernels do.

Tiles, grids, descriptors and the compiled kernel all follow from the arguments' shapes, strides, types and alignment.
So they are noted the first time, and later calls only put in their own tensors. Unlike a CUDA graph, a tape is tied
to no addresses.
"""

from collections.abc import Callable, Hashable
from functools import wraps
from operator import itemgetter
from typing import Any, cast

import torch
from torch import Tensor

from hotloop.runtime.context import Context

_MOST_TAPES = 1024  # of one function

Filler = Callable[[list[Tensor]], Any]  # makes an argument of a kernel from a call's tensors


class _Tape:
    """Stands in for the context during the first call. Tensors are known by their address: the given, then scratch."""

    def __init__(self, context: Context, given: list[Tensor]) -> None:
        self._context, self._tensors = context, list(given)
        self._scratch: list[tuple[tuple[int, ...], torch.dtype]] = []
        self._launches: list[tuple[Callable[..., None], list[Any], list[tuple[int, Filler]]]] = []
        self._whole = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        self._scratch.append((shape, dtype))
        self._tensors.append(self._context.empty(*shape, dtype=dtype))
        return self._tensors[-1]

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        compiled = self._context.launch(kernel, grid, *args, **options)
        every = [*args, *(options[name] for name in kernel.arg_names[len(args) :])]
        fillers = [(index, filler) for index, x in enumerate(every) if (filler := self._filler(x))]
        for index, _ in fillers:
            every[index] = None  # a tape must not keep memory alive
        self._launches.append((compiled[(*grid, 1, 1)[:3]], every, fillers))

    def _filler(self, x: Any) -> Filler | None:
        """None if `x` holds no tensor. A view that starts where a tensor does is the same pointer to a kernel."""
        if isinstance(x, Tensor):
            found = [index for index, known in enumerate(self._tensors) if known.data_ptr() == x.data_ptr()]
            self._whole &= bool(found)
            return itemgetter(found[0] if found else 0)
        if isinstance(x, tuple):
            fillers = [self._filler(each) for each in x]
            parts = [(filler, None if filler else each) for filler, each in zip(fillers, x, strict=True)]
            make = getattr(x, "_make", tuple)  # a named tuple's is bound to its class
            return (lambda tensors: make([f(tensors) if f else each for f, each in parts])) if any(fillers) else None
        if isinstance(getattr(x, "base", None), Tensor):
            return _descriptor_filler(type(x), vars(x) | {"base": None}, self._filler(x.base))
        return None

    def finish(self, result: Tensor | None) -> bool:
        """Whether it can be played: PyTorch made none of the kernels' tensors, and cuBLAS did not do the work."""
        self._result = None if result is None else [x is result for x in self._tensors].index(True)
        self._tensors.clear()
        return self._whole and bool(self._launches)

    def play(self, tensors: list[Tensor]) -> Tensor | None:
        context = self._context
        tensors += [context.empty(*shape, dtype=dtype) for shape, dtype in self._scratch]
        with context.on_device():
            for launch, every, fillers in self._launches:
                args = every.copy()
                for index, filler in fillers:
                    args[index] = filler(tensors)
                launch(*args)
        return None if self._result is None else tensors[self._result]


def _descriptor_filler(kind: type, fields: dict[str, Any], base: Any) -> Filler:
    def fill(tensors: list[Tensor]) -> Any:
        descriptor: Any = object.__new__(kind)  # its checks passed when it was noted
        descriptor.__dict__.update(fields, base=base(tensors))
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
            return tape.play(tensors)
        if key in tapes or self.context.capturing():  # under capture, a new product has not been tuned
            return method(self, *args)
        tape = _Tape(self.context, tensors)
        result = method(type(self)(tape), *args)
        if len(tapes) >= _MOST_TAPES:
            tapes.clear()
        tapes[key] = tape if tape.finish(result) else None
        return result

    return cast(Method, call)
