"""Token plus position embedding, and its gradient without atomics.

Backward must add each token's gradient to the table row of its id, and one id can fill a third of a batch. Sorting
puts equal ids into runs. Within a tile of sorted tokens, multiplying by the matrix of "same id" sums every run at
once on the tensor cores. A run that crosses tiles belongs to the tile where it starts, which collects the rest from
sums that a first kernel left. Each table row then has exactly one writer.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import exact_dot
from hotloop.kernels.ids import ASSERTING, checked
from hotloop.kernels.sorting import Sorted, bisect
from hotloop.runtime.context import Context

_TILE = tl.constexpr(64)  # tokens
_COLUMNS = tl.constexpr(64)
_STRIP = tl.constexpr(256)  # columns, for the kernels without a product
_AHEAD = tl.constexpr(16)  # tiles


@triton.jit
def embed_kernel(
    tokens: tl.tensor,
    positions: tl.tensor,  # or None, like their table
    token_table: tl.tensor,
    position_table: tl.tensor,
    out: tl.tensor,
    count: int,
    limit: int,  # the token table's rows
    CHECK: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    inside, ids = (rows < count) & (columns < WIDTH), tl.load(tokens + rows, rows < count, 0).to(tl.int64)
    if CHECK:
        ids = checked(ids, limit)
    x = tl.load(token_table + ids * WIDTH + columns, inside)
    if positions is not None:
        x += tl.load(position_table + tl.load(positions + rows, rows < count, 0).to(tl.int64) * WIDTH + columns, inside)
    tl.store(out + rows * WIDTH + columns, x, inside)


@triton.jit
def _gradients(
    d_out: tl.tensor, order: tl.tensor, places: tl.tensor, columns: tl.tensor, wanted: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    rows = tl.load(order + places, wanted, 0).to(tl.int64)
    return tl.load(d_out + rows[:, None] * WIDTH + columns, wanted[:, None] & (columns < WIDTH), 0.0)


@triton.jit
def embed_leading_runs_kernel(
    ids: tl.tensor, order: tl.tensor, d_out: tl.tensor, leading: tl.tensor, count: int, WIDTH: tl.constexpr
) -> None:
    """Sums the first run of each tile into `leading`, (tiles, WIDTH). Most are short, so it takes 8 rows at a time."""
    first, columns = tl.program_id(0) * _TILE, tl.program_id(1) * _STRIP + tl.arange(0, _STRIP)
    places = first + tl.arange(0, _TILE)
    end = first + tl.sum((tl.load(ids + places, places < count, -1) == tl.load(ids + first)).to(tl.int32))
    total = tl.zeros((8, _STRIP), tl.float32)
    for start in range(first, end, 8):
        some = start + tl.arange(0, 8)
        total += _gradients(d_out, order, some, columns, some < end, WIDTH).to(tl.float32)
    tl.store(leading + tl.program_id(0) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)


@triton.jit
def embed_backward_kernel(
    ids: tl.tensor,  # (count,), sorted
    order: tl.tensor,  # (count,), the row of d_out that each came from
    d_out: tl.tensor,
    leading: tl.tensor,
    d_table: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ACCUMULATE: tl.constexpr,
) -> None:
    places, columns = (
        tl.program_id(0) * _TILE + tl.arange(0, _TILE),
        tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS),
    )
    tile_ids = tl.load(ids + places, places < count, -1)
    gradients = _gradients(d_out, order, places, columns, places < count, WIDTH)
    starts_run = (places < count) & (tile_ids != tl.load(ids + places - 1, (places > 0) & (places < count), -1))
    same_id = (tile_ids[:, None] == tile_ids[None, :]).to(tl.float32).to(gradients.dtype)
    run_sums = exact_dot(same_id, gradients)

    # Only the last run can go on, and only its owner needs the rest. Look at several later tiles at a time.
    last_id = tl.max(tl.where(starts_run, tile_ids, -1))
    rest = tl.zeros((_COLUMNS,), tl.float32)
    later = tl.program_id(0) + 1
    while tl.load(ids + later * _TILE, later * _TILE < count, -2) == last_id:  # last_id is -1 if no run starts
        tiles = later + tl.arange(0, _AHEAD)[:, None]
        continues = tl.load(ids + tiles * _TILE, tiles * _TILE < count, -2) == last_id
        rest += tl.sum(tl.load(leading + tiles * WIDTH + columns, continues & (columns < WIDTH), 0.0), 0)
        later += _AHEAD
    run_sums += tl.where(tile_ids[:, None] == last_id, rest[None, :], 0.0)

    rows = d_table + tile_ids[:, None].to(tl.int64) * WIDTH + columns
    owned = starts_run[:, None] & (columns < WIDTH)
    if ACCUMULATE:
        run_sums += tl.load(rows, owned).to(tl.float32)
    tl.store(rows, run_sums, owned)


@triton.jit
def zero_absent_rows_kernel(
    ids: tl.tensor, d_table: tl.tensor, count: int, bits: int, limit: int, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    place = bisect(ids, count, rows, bits)
    absent = (rows < limit) & (tl.load(ids + place, place < count, -1) != rows)
    for first in range(0, WIDTH, _STRIP):
        columns = first + tl.arange(0, _STRIP)[None, :]
        tl.store(d_table + rows[:, None].to(tl.int64) * WIDTH + columns, 0.0, absent[:, None] & (columns < WIDTH))


def embed(
    context: Context,
    tokens: Tensor,
    positions: Tensor | None,
    token_table: Tensor,
    position_table: Tensor | None,
    dtype: torch.dtype,
    check: bool = False,
) -> Tensor:
    """token_table[tokens] + position_table[positions], added in the tables' type."""
    count, (limit, width) = tokens.numel(), token_table.shape
    out, columns = context.empty(*tokens.shape, width, dtype=dtype), triton.next_power_of_2(width)
    rows = 1 if count <= 1024 else max(1, 8192 // (columns * token_table.itemsize))  # enough loads in flight
    context.launch(
        embed_kernel, (triton.cdiv(count, rows),), tokens, positions, token_table, position_table, out, count,
        limit, check, width, rows, columns, **(ASSERTING if check else {}),
    )  # fmt: skip
    return out


def embed_backward(context: Context, d_out: Tensor, index: Sorted, d_table: Tensor, accumulate: bool) -> None:
    """Adds each row of `d_out` to its id's row of `d_table`. Unless `accumulate`, that starts from zeros."""
    sorted_ids, order = index
    (count, width), limit, rows = d_out.shape, len(d_table), 16
    if not accumulate:  # the other rows are written, not added to, so each is touched once
        arguments = (sorted_ids, d_table, count, count.bit_length(), limit, width, rows)
        context.launch(zero_absent_rows_kernel, (triton.cdiv(limit, rows),), *arguments, num_warps=2)
    grid = (triton.cdiv(count, _TILE.value), triton.cdiv(width, _COLUMNS.value))
    leading = context.empty(grid[0], width)
    strips = (grid[0], triton.cdiv(width, _STRIP.value))
    context.launch(embed_leading_runs_kernel, strips, sorted_ids, order, d_out, leading, count, width, num_warps=2)
    context.launch(embed_backward_kernel, grid, sorted_ids, order, d_out, leading, d_table, count, width, accumulate)
