"""Moving tiles of a stack of matrices: by the copy engine (TMA) where it can, and through pointers otherwise.

Either way, what lies outside the matrix is read as zero and is not written, so kernels need no masks of their own.
Triton can lower descriptors to pointers by itself, but then loads one element at a time and prefetches nothing.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from hotloop.kernels.fp8 import narrow, narrow_apart
from hotloop.runtime.context import Context

Tiles: TypeAlias = tl.core.base_value  # what `tiles` makes


class _Strided(NamedTuple):
    base: Tensor
    rows: int
    columns: int
    matrix_stride: int
    row_stride: int
    block_shape: tuple[tl.constexpr, ...]


@triton.jit
def _pointers(tiles: Tiles, matrix: tl.tensor, row: tl.tensor, column: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rows = (row + tl.arange(0, tiles.block_shape[1]))[:, None]
    columns = (column + tl.arange(0, tiles.block_shape[2]))[None, :]
    start = tiles.base + tl.cast(matrix, tl.int64) * tiles.matrix_stride
    return start + rows.to(tl.int64) * tiles.row_stride + columns, (rows < tiles.rows) & (columns < tiles.columns)


@triton.jit
def load_tile(tiles: Tiles, matrix: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    if isinstance(tiles, tl.tensor_descriptor):
        tile = tiles.load([matrix, row, column]).reshape(tiles.block_shape[1], tiles.block_shape[2])
    else:
        pointers, inside = _pointers(tiles, matrix, row, column)
        tile = tl.load(pointers, inside, other=0.0)
    return tile


@triton.jit
def store_tile(tiles: Tiles, matrix: tl.tensor, row: tl.tensor, column: tl.tensor, tile: tl.tensor) -> None:
    if isinstance(tiles, tl.tensor_descriptor):
        tiles.store([matrix, row, column], tile.to(tiles.dtype).reshape(1, tile.shape[0], tile.shape[1]))
    else:
        pointers, inside = _pointers(tiles, matrix, row, column)
        tl.store(pointers, tile, inside)


@triton.jit
def store_result(
    out: Tiles, flipped: Tiles, scale: tl.tensor, matrix: int, row: int, column: int, tile: tl.tensor
) -> None:
    """Stores a float32 tile: in 16 bits, or with a `scale` in both layouts of FP8."""
    DTYPE: tl.constexpr = out.dtype if isinstance(out, tl.tensor_descriptor) else out.base.dtype.element_ty
    store_tile(out, matrix, row, column, narrow(tile, scale, DTYPE))
    if flipped is not None:
        store_tile(flipped, matrix, column, row, narrow_apart(tile, scale, DTYPE).T)


def is_aligned(matrices: Tensor) -> bool:
    """Whether the copy engine can address a stack: its rows are dense, apart, and start on 16 bytes."""
    matrix, row, column = matrices.stride()
    return column == 1 and matrix * row > 0 and ((matrix | row) * matrices.itemsize | matrices.data_ptr()) % 16 == 0


def tiles(context: Context, matrices: Tensor, rows: int, columns: int) -> Tiles:
    """Describes `matrices`, whose rows are dense, to a kernel as tiles of `rows` x `columns`."""
    if context.facts.hopper and is_aligned(matrices):
        return TensorDescriptor.from_tensor(matrices, [1, rows, columns])
    block_shape = tuple(tl.constexpr(size) for size in (1, rows, columns))
    return _Strided(matrices, matrices.shape[1], matrices.shape[2], matrices.stride(0), matrices.stride(1), block_shape)
