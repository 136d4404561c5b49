"""One kernel for every pass that treats each element by itself: cast, add, GELU, dropout. Memory bounds them all.

What it computes is passed to it, as a matrix product's epilogue is:

    function(a block of each source, arguments) -> a block of the result
"""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.dropout import factors
from hotloop.kernels.gelu import gelu_exact, gelu_tanh
from hotloop.runtime.context import Context
from hotloop.runtime.random import FLAT_ROW


@triton.jit
def copy(values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    """Storing rounds to the target's type."""
    return values[0]


@triton.jit
def add(values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    return values[0].to(tl.float32) + arguments[0] * values[1].to(tl.float32)


@triton.jit
def times(values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    return values[0].to(tl.float32) * tl.load(arguments[0])


@triton.jit
def gelu(values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    """The argument says whether it is the exact form. Given a second source, returns that times the slope."""
    x = values[0].to(tl.float32)
    if arguments[0]:
        y, slope = gelu_exact(x, values[0].dtype != tl.float32)
    else:
        y, slope = gelu_tanh(x, False)
    if len(values) == 2:
        y = slope * values[1].to(tl.float32)
    return y


@triton.jit
def drop(values: tl.tuple, arguments: tl.tuple) -> tl.tensor:
    """It is its own backward. Each program's block counts as a token."""
    x = values[0].to(tl.float32)
    return x * factors(arguments[0], tl.program_id(0) + tl.arange(0, 1), x.shape[0]).reshape(x.shape[0])


@triton.jit
def _apply(
    sources: tl.tuple, target: tl.tensor, offsets: tl.tensor, inside: tl.tensor, arguments: tl.tuple, F: tl.constexpr
) -> None:
    values = (tl.load(sources[0] + offsets, inside),)
    for index in tl.static_range(1, len(sources)):
        values += (tl.load(sources[index] + offsets, inside),)
    tl.store(target + offsets, F(values, arguments), inside)


@triton.jit
def elementwise_kernel(
    sources: tl.tuple, target: tl.tensor, size: tl.int64, arguments: tl.tuple, F: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = first + tl.arange(0, BLOCK)
    if first + BLOCK <= size:  # a mask with an odd end would keep values from being packed into 16-byte accesses
        _apply(sources, target, offsets, None, arguments, F)
    else:
        _apply(sources, target, offsets, offsets < size, arguments, F)


def elementwise(context: Context, function: Any, sources: Sequence[Tensor], target: Tensor, *arguments: Any) -> Tensor:
    """Fills and returns `target`. All are contiguous and equally long, and may start anywhere."""
    if size := target.numel():
        grid = (triton.cdiv(size, FLAT_ROW),)
        context.launch(elementwise_kernel, grid, tuple(sources), target, size, arguments, function, FLAT_ROW)
    return target
