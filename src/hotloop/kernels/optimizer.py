"""The update, as passes over flat buffers. All are bound by memory.

The gradient is read once for its norm. One more pass clips it, applies AdamW and writes the 16-bit weights: 30 bytes
a parameter. Whatever changes from step to step is read from the device, so that a captured graph can follow it.
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context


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
    master: tl.tensor,
    working: tl.tensor,
    gradient: tl.tensor,
    mean: tl.tensor,
    variance: tl.tensor,
    size: tl.int64,
    clipping: tl.tensor,  # scalar: what the gradient is multiplied by; not positive (or NaN) to skip the update
    rate: tl.tensor,  # scalar
    updates: tl.tensor,  # scalar: how many there have been, this one included
    decay: float,
    BETAS: tl.constexpr,
    LOG2_BETAS: tl.constexpr,
    EPSILON: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    factor = tl.load(clipping)
    if factor > 0:
        offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        inside = offsets < size
        g = tl.load(gradient + offsets, inside) * factor
        m = BETAS[0] * tl.load(mean + offsets, inside) + (1 - BETAS[0]) * g
        v = BETAS[1] * tl.load(variance + offsets, inside) + (1 - BETAS[1]) * g * g
        w = tl.load(master + offsets, inside)

        count = tl.load(updates).to(tl.float32)
        unbias_m = 1 / (1 - tl.exp2(count * LOG2_BETAS[0]))
        unbias_v = 1 / (1 - tl.exp2(count * LOG2_BETAS[1]))
        w -= tl.load(rate) * (m * unbias_m / (tl.sqrt(v * unbias_v) + EPSILON) + decay * w)

        tl.store(mean + offsets, m, inside)
        tl.store(variance + offsets, v, inside)
        tl.store(master + offsets, w, inside)
        if working is not None:
            tl.store(working + offsets, w, inside)


@triton.jit
def centre_kernel(
    table: tl.tensor, middle: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.arange(0, COLUMNS)
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(table + offsets, columns < WIDTH) - tl.load(middle + columns, columns < WIDTH)
    tl.store(out + offsets, row, columns < WIDTH)


def norm(context: Context, x: Tensor) -> Tensor:
    """The length of the flat float32 vector `x`."""
    block = 4096
    partials = context.empty(context.resident_grid(triton.cdiv(len(x), block), 8))
    context.launch(squares_kernel, (len(partials),), x, partials, len(x), block, num_warps=8)
    return partials.sum().sqrt()


def adamw(
    context: Context,
    master: Tensor,
    working: Tensor | None,
    gradient: Tensor,
    moments: Tensor,
    clipping: Tensor,
    rate: Tensor,
    updates: Tensor,
    decay: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Updates `master`, its 16-bit copy `working` and `moments` (2, size) in place."""
    block = 512
    context.launch(
        adamw_kernel, (triton.cdiv(len(master), block),),
        master, working, gradient, moments[0], moments[1], len(master), clipping, rate, updates, decay,
        BETAS=betas, LOG2_BETAS=tuple(map(math.log2, betas)), EPSILON=epsilon, BLOCK=block,
    )  # fmt: skip


def centre(context: Context, table: Tensor, middle: Tensor, out: Tensor) -> None:
    """out = table - middle, rounded once."""
    rows, width = table.shape
    context.launch(centre_kernel, (rows,), table, middle, out, width, triton.next_power_of_2(width), num_warps=2)
