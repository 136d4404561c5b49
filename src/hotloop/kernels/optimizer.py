"""The update's passes over the parameters. All are bound by memory.

The gradient is read once for its norm. One more pass clips it, applies AdamW and writes the working copies: 28 or 30
bytes a parameter. Whatever changes from step to step is read from the device, so that a captured graph can follow it.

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
from hotloop.runtime.fp8 import Operand, parts

Stack: TypeAlias = tl.tuple  # a `_Stack`, inside a kernel


class _Stack(NamedTuple):
    master: Tensor
    working: Tensor | None
    middle: Tensor | None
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
    if stack.scale is None:
        tl.store(stack.working + offsets, w, inside)
    else:
        scale = stack.scale + tl.program_id(1) * stack.scale_stride
        DTYPE: tl.constexpr = stack.working.dtype.element_ty
        tl.store(stack.working + offsets, narrow(w, scale, DTYPE), inside)
        flipped = stack.flipped + tl.program_id(1).to(tl.int64) * stack.stride
        tl.store(flipped + columns.to(tl.int64) * stack.rows + rows, narrow_apart(w, scale, DTYPE), inside)
        note_peak(scale, tl.where(inside, w, 0.0))


@triton.jit
def squares_kernel(x: tl.tensor, partials: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    running = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), tl.cdiv(size, BLOCK), tl.num_programs(0)):
        offsets = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + offsets, offsets < size, 0.0).to(tl.float32)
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
        g = tl.load(gradient + offsets, inside).to(tl.float32) * factor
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
    g = tl.load(gradient + offsets, inside).to(tl.float32) * factor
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


def squares(context: Context, x: Tensor) -> Tensor:
    """The sum of squares of the flat vector `x`, in float32."""
    block = 16384 // x.itemsize
    partials = context.empty(context.resident_grid(triton.cdiv(len(x), block), 6))  # leaves room for the side stream
    if len(x):
        context.launch(squares_kernel, (len(partials),), x, partials, len(x), block, num_warps=8)
    return partials.sum()


def sweep(
    context: Context, kernel: object, master: Tensor, copy: Operand | None, middle: Tensor | None, *rest: object
) -> None:
    """Launches one of the kernels above over a stack. The copy gets master - middle."""
    count, rows, columns = master.shape
    working, flipped, scale = parts(copy)
    tile_rows, tile_columns, warps = (4, 128, 4) if scale is None else (32, 64, 8)  # 32 flipped rows fill a sector
    stack = _Stack(
        master, working, middle, flipped, scale, master.stride(0), 0 if scale is None else scale.stride(0),
        tl.constexpr(rows), tl.constexpr(columns), tl.constexpr(tile_rows), tl.constexpr(tile_columns),
    )  # fmt: skip
    grid = (triton.cdiv(rows, tile_rows) * triton.cdiv(columns, tile_columns), count)
    context.launch(kernel, grid, stack, *rest, num_warps=warps)


def adamw_constants(betas: tuple[float, float], epsilon: float) -> tuple[object, ...]:
    return betas, tuple(map(math.log2, betas)), epsilon
