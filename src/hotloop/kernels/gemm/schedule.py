"""What both matrix kernels share: which tile a program does next, and how a finished tile is cut up."""

from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

Shape: TypeAlias = tl.tuple  # a `Work`, inside a kernel


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int  # of one step along the summed axis
    stages: int  # steps in flight, in shared memory
    piece: int  # the epilogue takes this many columns at a time, to need fewer registers and less shared memory


class Work(NamedTuple):
    """An (m, k) x (k, n) product, cut along k into `parts` whose results are added afterwards."""

    m: int
    n: int
    parts: int
    steps: int  # in each part
    band: int  # tile rows that are walked together


@triton.jit
def count_tiles(work: Shape, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return work.parts * tl.cdiv(work.m, ROWS) * tl.cdiv(work.n, COLUMNS)


@triton.jit
def place(work: Shape, tile: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The part, first row and first column of a tile.

    Tiles run down a band of rows before they move right, so programs that run together share operands in L2.
    """
    down, across = tl.cdiv(work.m, ROWS), tl.cdiv(work.n, COLUMNS)
    part, tile = tile // (down * across), tile % (down * across)
    top = tile // (work.band * across) * work.band
    height = tl.minimum(work.band, down - top)
    tile -= top * across
    return part, (top + tile % height) * ROWS, tile // height * COLUMNS


@triton.jit
def pieces(tile: tl.tensor, PIECE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The tile as a tuple of PIECE-wide tiles, left to right. This only renames registers."""
    if tile.shape[1] == PIECE:
        parts = (tile,)
    else:
        left, right = tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()
        parts = pieces(left, PIECE) + pieces(right, PIECE)
    return parts


def divide(m: int, n: int, k: int, tiling: Tiling, parts: int) -> Work:
    # While the right operand is narrow it stays in L2, and finishing each row of tiles reads the left one only once.
    band = 2 if n <= 8192 else 32
    return Work(m, n, parts, triton.cdiv(k, parts * tiling.depth), band)
