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

from hotloop.runtime.context import Context

_TILE = tl.constexpr(64)  # tokens
_COLUMNS = tl.constexpr(64)
_AHEAD = tl.constexpr(16)  # tiles


@triton.jit
def embed_kernel(
    tokens: tl.tensor,
    positions: tl.tensor,
    token_table: tl.tensor,
    position_table: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    x = tl.load(token_table + tl.load(tokens + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    x += tl.load(position_table + tl.load(positions + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(out + row * WIDTH + columns, x, columns < WIDTH)


@triton.jit
def _sorted_tile(
    ids: tl.tensor, order: tl.tensor, d_out: tl.tensor, count: int, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's places in the sorted order, its columns, the ids there (-1 past the end) and their gradients."""
    places = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    rows = tl.load(order + places, places < count, 0)
    gradients = tl.load(d_out + rows[:, None] * WIDTH + columns, (places[:, None] < count) & (columns < WIDTH), 0.0)
    return places, columns, tl.load(ids + places, places < count, -1), gradients


@triton.jit
def embed_leading_runs_kernel(
    ids: tl.tensor, order: tl.tensor, d_out: tl.tensor, leading: tl.tensor, count: int, WIDTH: tl.constexpr
) -> None:
    """Sums the first run of each tile into `leading`, (tiles, WIDTH)."""
    tile = tl.program_id(0)
    _, columns, tile_ids, gradients = _sorted_tile(ids, order, d_out, count, WIDTH)
    in_run = tile_ids == tl.load(ids + tile * _TILE)
    total = tl.sum(tl.where(in_run[:, None], gradients.to(tl.float32), 0.0), 0)
    tl.store(leading + tile * WIDTH + columns, total, columns < WIDTH)


@triton.jit
def embed_backward_kernel(
    ids: tl.tensor,  # (count,), sorted
    order: tl.tensor,  # (count,), the row of d_out that each came from
    d_out: tl.tensor,
    leading: tl.tensor,
    d_table: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
) -> None:
    places, columns, tile_ids, gradients = _sorted_tile(ids, order, d_out, count, WIDTH)
    starts_run = (places < count) & (tile_ids != tl.load(ids + places - 1, (places > 0) & (places < count), -1))
    same_id = (tile_ids[:, None] == tile_ids[None, :]).to(tl.float32).to(gradients.dtype)
    run_sums = tl.dot(same_id, gradients)

    # Only the last run can go on, and only its owner needs the rest. Look at several later tiles at a time.
    last_id = tl.max(tl.where(starts_run, tile_ids, -1))
    rest = tl.zeros((_COLUMNS,), tl.float32)
    later = tl.program_id(0) + 1
    while tl.load(ids + later * _TILE, later * _TILE < count, -2) == last_id:
        tiles = later + tl.arange(0, _AHEAD)[:, None]
        continues = tl.load(ids + tiles * _TILE, tiles * _TILE < count, -2) == last_id
        rest += tl.sum(tl.load(leading + tiles * WIDTH + columns, continues & (columns < WIDTH), 0.0), 0)
        later += _AHEAD
    run_sums += tl.where(tile_ids[:, None] == last_id, rest[None, :], 0.0)

    rows = d_table + tile_ids[:, None].to(tl.int64) * WIDTH + columns
    owned = starts_run[:, None] & (columns < WIDTH)
    tl.store(rows, tl.load(rows, owned).to(tl.float32) + run_sums, owned)


def embed(
    context: Context, tokens: Tensor, positions: Tensor, token_table: Tensor, position_table: Tensor, dtype: torch.dtype
) -> Tensor:
    """token_table[tokens] + position_table[positions], added in float32."""
    width = token_table.shape[1]
    out = context.empty(len(tokens), width, dtype=dtype)
    arguments = (tokens, positions, token_table, position_table, out, width, triton.next_power_of_2(width))
    context.launch(embed_kernel, (len(tokens),), *arguments)
    return out


def embed_backward(context: Context, d_out: Tensor, sorted_ids: Tensor, order: Tensor, d_table: Tensor) -> None:
    """Adds row `order[i]` of `d_out` to row `sorted_ids[i]` of `d_table`."""
    count, width = d_out.shape
    grid = (triton.cdiv(count, _TILE.value), triton.cdiv(width, _COLUMNS.value))
    leading = context.empty(grid[0], width)
    context.launch(embed_leading_runs_kernel, grid, sorted_ids, order, d_out, leading, count, width)
    context.launch(embed_backward_kernel, grid, sorted_ids, order, d_out, leading, d_table, count, width)
