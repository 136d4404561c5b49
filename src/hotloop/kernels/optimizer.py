"""The update's passes over the parameters. All are bound by memory.

The gradient is read once for its norm. One more pass clips it, applies AdamW and writes the working copies: 30 bytes
a parameter. Whatever changes from step to step is read from the device, so that a captured graph can follow it.

Parameters come as stacks (matrices, rows, columns), a layer to each matrix. Masters, gradients, moments and working
copies all lie at the same offsets in their buffers.
"""

import math
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.fp8 import narrow, narrow_apart, note_peak
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8

Stack: TypeAlias = tl.tuple  # a `_Stack`, inside a kernel


class _Stack(NamedTuple):
    master: Tensor
    working: Tensor | None
    middle: Tensor | None
    fp8: Tensor | None
    flipped: Tensor | None
    scale: Tensor | None
    stride: int  # from one matrix to the next
    scale_stride: int
    rows: tl.constexpr
    columns: tl.constexpr
    tile_rows: tl.constexpr
    tile_columns: tl.constexpr


@triton.jit
def _own_tile(stack: Stack) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, their offsets in the buffers, and which of them exist."""
    across = (stack.columns + stack.tile_columns - 1) // stack.tile_columns
    rows = (tl.program_id(0) // across).to(tl.int64) * stack.tile_rows + tl.arange(0, stack.tile_rows)[:, None]
    columns = tl.program_id(0) % across * stack.tile_columns + tl.arange(0, stack.tile_columns)[None, :]
    offsets = tl.program_id(1).to(tl.int64) * stack.stride + rows * stack.columns + columns
    return rows, columns, offsets, (rows < stack.rows) & (columns < stack.columns)


@triton.jit
def _publish(stack: Stack, w: tl.tensor) -> None:
    """Writes the copies that matrix products read. Also after a skipped update, since FP8's scale may have moved."""
    rows, columns, offsets, inside = _own_tile(stack)
    if stack.middle is not None:
        w -= tl.load(stack.middle + columns, columns < stack.columns)
    if stack.working is not None:
        tl.store(stack.working + offsets, w, inside)
    if stack.scale is not None:
        scale = stack.scale + tl.program_id(1) * stack.scale_stride
        DTYPE: tl.constexpr = stack.fp8.dtype.element_ty
        tl.store(stack.fp8 + offsets, narrow(w, scale, DTYPE), inside)
        flipped = stack.flipped + tl.program_id(1).to(tl.int64) * stack.stride
        tl.store(flipped + columns.to(tl.int64) * stack.rows + rows, narrow_apart(w, scale, DTYPE), inside)
        note_peak(scale, tl.where(inside, w, 0.0))


@triton.jit
def squares_kernel(x: tl.tensor, partials: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    running = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        offsets = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + offsets, offsets < size, 0.0)
        running += values * values
    tl.store(partials + tl.program_id(0), tl.sum(running))


@triton.jit
def adamw_kernel(
    stack: Stack,
    gradient: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    clipping: tl.tensor,  # scalar: what the gradient is multiplied by; not positive (or NaN) to skip the update
    rate: tl.tensor,  # scalar
    updates: tl.tensor,  # scalar: how many there have been, this one included
    decay: float,
    BETAS: tl.constexpr,
    LOG2_BETAS: tl.constexpr,
    EPSILON: tl.constexpr,
) -> None:
    _, _, offsets, inside = _own_tile(stack)
    w = tl.load(stack.master + offsets, inside)
    factor = tl.load(clipping)
    if factor > 0:
        g = tl.load(gradient + offsets, inside) * factor
        m = BETAS[0] * tl.load(mean + offsets, inside) + (1 - BETAS[0]) * g
        v = BETAS[1] * tl.load(variance + offsets, inside) + (1 - BETAS[1]) * g * g
        count = tl.load(updates).to(tl.float32)
        unbias_m = 1 / (1 - tl.exp2(count * LOG2_BETAS[0]))
        unbias_v = 1 / (1 - tl.exp2(count * LOG2_BETAS[1]))
        w -= tl.load(rate) * (m * unbias_m / (tl.sqrt(v * unbias_v) + EPSILON) + decay * w)
        tl.store(mean + offsets, m, inside)
        tl.store(variance + offsets, v, inside)
        tl.store(stack.master + offsets, w, inside)
    _publish(stack, w)


@triton.jit
def nesterov_kernel(
    stack: Stack,
    gradient: tl.tensor,
    momentum: tl.tensor,
    clipping: tl.tensor,
    beta: float,
    direction: tl.tensor,  # out
    matrix_stride: int,
    row_stride: int,
) -> None:
    rows, columns, offsets, inside = _own_tile(stack)
    factor = tl.load(clipping)
    g = tl.load(gradient + offsets, inside) * factor
    m = beta * tl.load(momentum + offsets, inside) + g
    if factor > 0:
        tl.store(momentum + offsets, m, inside)
    tl.store(
        direction + tl.program_id(1).to(tl.int64) * matrix_stride + rows * row_stride + columns, g + beta * m, inside
    )


@triton.jit
def descend_kernel(
    stack: Stack,
    clipping: tl.tensor,
    rate: tl.tensor,
    gain: float,
    decay: float,
    direction: tl.tensor,
    matrix_stride: int,
    row_stride: int,
) -> None:
    rows, columns, offsets, inside = _own_tile(stack)
    w = tl.load(stack.master + offsets, inside)
    if tl.load(clipping) > 0:
        d = tl.load(direction + tl.program_id(1).to(tl.int64) * matrix_stride + rows * row_stride + columns, inside)
        w -= tl.load(rate) * (gain * d.to(tl.float32) + decay * w)
        tl.store(stack.master + offsets, w, inside)
    _publish(stack, w)


@triton.jit
def publish_kernel(stack: Stack) -> None:
    _, _, offsets, inside = _own_tile(stack)
    _publish(stack, tl.load(stack.master + offsets, inside))


def norm(context: Context, x: Tensor) -> Tensor:
    """The length of the flat float32 vector `x`."""
    block = 4096
    partials = context.empty(context.resident_grid(triton.cdiv(len(x), block), 8))
    context.launch(squares_kernel, (len(partials),), x, partials, len(x), block, num_warps=8)
    return partials.sum().sqrt()


def sweep(
    context: Context,
    kernel: object,
    master: Tensor,
    working: Tensor | None,
    middle: Tensor | None,
    fp8: Fp8 | None,
    *rest: object,
) -> None:
    """Launches one of the kernels above over a stack. The copies get master - middle."""
    count, rows, columns = master.shape
    tile_rows, tile_columns, warps = (32, 64, 8) if fp8 else (4, 128, 4)  # the flipped copy needs 32 rows for a sector
    copy, flipped, scale = (fp8.rows, fp8.flipped, fp8.scale) if fp8 else (None, None, None)
    stack = _Stack(
        master, working, middle, copy, flipped, scale, master.stride(0), fp8.scale.stride(0) if fp8 else 0,
        tl.constexpr(rows), tl.constexpr(columns), tl.constexpr(tile_rows), tl.constexpr(tile_columns),
    )  # fmt: skip
    grid = (triton.cdiv(rows, tile_rows) * triton.cdiv(columns, tile_columns), count)
    context.launch(kernel, grid, stack, *rest, num_warps=warps)


def adamw_constants(betas: tuple[float, float], epsilon: float) -> tuple[object, ...]:
    return betas, tuple(map(math.log2, betas)), epsilon
