"""The way back through GELU's stored slope, with the bias's gradient in the same pass. Only the library needs it."""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context


@triton.jit
def times_slope_kernel(
    d_out: tl.tensor,  # (tokens, WIDTH), like the next two
    slope: tl.tensor,
    d_before: tl.tensor,
    partials: tl.tensor,  # out: (runs, WIDTH)
    tokens: int,
    run: int,  # rows for each program
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    first = tl.program_id(1).to(tl.int64) * run
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for row in range(0, run, ROWS):
        rows = first + row + tl.arange(0, ROWS)[:, None]
        offsets, inside = rows * WIDTH + columns, (rows < tokens) & (columns < WIDTH)
        product = tl.load(d_out + offsets, inside, 0.0).to(tl.float32) * tl.load(slope + offsets, inside, 0.0)
        tl.store(d_before + offsets, product, inside)
        sums += product
    tl.store(partials + tl.program_id(1) * WIDTH + columns, tl.sum(sums, 0), columns < WIDTH)


def times_slope(context: Context, d_out: Tensor, slope: Tensor, d_before: Tensor) -> Tensor:
    """d_before = d_out * slope, where no product's epilogue can do that. Returns partial sums over its rows."""
    (tokens, width), rows, columns = d_out.shape, 16, 256
    run = rows * triton.cdiv(tokens, 512 * rows)
    partials = context.empty(triton.cdiv(tokens, run), width)
    grid = (triton.cdiv(width, columns), len(partials))
    context.launch(times_slope_kernel, grid, d_out, slope, d_before, partials, tokens, run, width, rows, columns)
    return partials
