"""What both matrix kernels share: which tile a program does next, and how a finished tile is cut up."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import LOG2_E
from hotloop.kernels.fp8 import unscaling
from hotloop.kernels.gemm.call import Call

Work: TypeAlias = tl.tuple  # a `_Work`, inside a kernel


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    rows: int  # of a tile
    columns: int
    depth: int  # of one step along the summed axis
    piece: int  # the epilogue takes this many columns at a time, to need fewer registers and less shared memory
    transposed: tuple[bool, bool]
    extra: str | None
    sum_axis: int | None
    shifted: bool
    split: bool  # whether the results are parts of one sum over k, rather than a stack of products


class _Work(NamedTuple):
    m: int
    n: int
    tiles: int  # in all results together
    steps: int  # for each tile
    band: int  # rows of tiles that are walked together


@triton.jit
def place(work: Work, tile: tl.tensor, FORM: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's matrix, first row and first column; and its operands' matrix and first k.

    Tiles run down a band of rows before they move right, so programs that run together share operands in L2.
    """
    down, across = tl.cdiv(work.m, FORM.rows), tl.cdiv(work.n, FORM.columns)
    matrix, tile = tile // (down * across), tile % (down * across)
    top = tile // (work.band * across) * work.band
    height = tl.minimum(work.band, down - top)
    tile -= top * across
    source, k = (0 * matrix, matrix * work.steps * FORM.depth) if FORM.split else (matrix, 0 * matrix)
    return matrix, (top + tile % height) * FORM.rows, tile // height * FORM.columns, source, k


@triton.jit
def pieces(tile: tl.tensor, PIECE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile as a tuple of PIECE-wide tiles, left to right. This only renames registers."""
    if tile.shape[1] == PIECE:
        cut = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        cut = pieces(left, PIECE) + pieces(right, PIECE)
    return cut


@triton.jit
def product_unit(scales: tl.tuple, FORM: tl.constexpr) -> tl.tensor:
    """What a kernel multiplies its product by, before it subtracts the `row_shifts`."""
    return unscaling(scales) * (LOG2_E if FORM.shifted else 1.0)


@triton.jit
def row_shifts(arguments: tl.tuple, rows: tl.tensor, work: Work, FORM: tl.constexpr) -> tl.tensor:
    return tl.load(arguments[0] + rows, rows < work.m, 0.0) * LOG2_E if FORM.shifted else 0.0


def lay_out(
    call: Call, rows: int, columns: int, depth_bytes: int, piece: int, own_rows: int, describe: Callable[..., Any]
) -> tuple[list[Any], _Work, Form]:
    """The kernels' first five arguments, their work and their form. `describe(tensor, rows, columns)` cuts tiles."""
    (count, m, k), n, depth = call.a.shape, call.b.shape[2], depth_bytes // call.a.itemsize
    results = count if call.out is None else len(call.out)

    def operand(x: Tensor, height: int, width: int, transposed: bool) -> Any:
        return describe(x.mT, width, height) if transposed else describe(x, height, width)

    matrices = [
        operand(call.a, own_rows, depth, call.transposed[0]),
        operand(call.b, depth, columns, call.transposed[1]),
        None if call.out is None else describe(call.out, own_rows, piece),
        None if call.flipped is None else describe(call.flipped, piece, own_rows),
        None if call.extra is None else describe(call.extra, own_rows, piece),
    ]
    tiles = results * triton.cdiv(m, rows) * triton.cdiv(n, columns)
    # While the right operand is narrow it stays in L2, and finishing each row of tiles reads the left one only once.
    work = _Work(m, n, tiles, triton.cdiv(k, results // count * depth), band=2 if n <= 8192 else 32)
    epilogue = call.epilogue
    return (
        matrices,
        work,
        Form(
            rows,
            columns,
            depth,
            piece,
            call.transposed,
            epilogue.extra,
            epilogue.sum_axis,
            epilogue.shifted,
            results > count,
        ),
    )
