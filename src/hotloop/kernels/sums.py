"""The second half of every reduction that crosses programs.

Float atomics would add in a different order on each run. So programs write partial sums side by side, and this
kernel adds them in a fixed order.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context


@triton.jit
def add_partials_kernel(
    partials: tl.tensor,  # (len(totals), count, size)
    totals: tl.tuple,  # each (size,)
    count: int,
    size: int,
    ACCUMULATE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    which = tl.program_id(1)
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    running = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, count, ROWS):
        rows = first + tl.arange(0, ROWS)[:, None]
        running += tl.load(
            partials + (which * count + rows).to(tl.int64) * size + columns, (rows < count) & (columns < size), 0.0
        )
    total = tl.sum(running, 0)
    for index in tl.static_range(len(totals)):
        if which == index:
            before = tl.load(totals[index] + columns, columns < size).to(tl.float32) if ACCUMULATE else 0.0
            tl.store(totals[index] + columns, before + total, columns < size)


def add_partials(context: Context, partials: Tensor, totals: Sequence[Tensor], accumulate: bool) -> None:
    """Writes, or adds, `partials[i].sum(0)` to `totals[i]`. `partials` is (len(totals), count, *total's shape)."""
    count, size = partials.shape[1], totals[0].numel()
    rows, columns = (128, 32) if count > 16 else (1, 1024)
    grid = (triton.cdiv(size, columns), len(totals))
    context.launch(add_partials_kernel, grid, partials, tuple(totals), count, size, accumulate, rows, columns)
