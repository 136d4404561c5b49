"""Writing results as FP8. The kernel that computes a matrix also narrows it, so there is no pass for that.

The factor was chosen from earlier steps. What does not fit saturates; the peak that is noted here gives that away.
"""

import triton
import triton.language as tl

from hotloop.runtime import fp8

_INVERSE = tl.constexpr(fp8.INVERSE)
_FACTOR = tl.constexpr(fp8.FACTOR)
_PEAK = tl.constexpr(fp8.PEAK)


@triton.jit
def true_unit(scale: tl.tensor) -> tl.tensor:
    """What a stored 1 stands for."""
    return 1.0 if scale is None else tl.load(scale + _INVERSE)


@triton.jit
def unscaling(scales: tl.tuple) -> tl.tensor:
    """What turns a product of stored FP8 values into the true one."""
    return true_unit(scales[0]) * true_unit(scales[1])


@triton.jit
def narrow(tile: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A float32 tile as DTYPE. `scale` is None for 16 bits."""
    if scale is not None:
        tile *= tl.load(scale + _FACTOR)
    return tile.to(DTYPE)


@triton.jit
def narrow_apart(tile: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The same values again, for the flipped layout, by a conversion that the compiler cannot share.

    The assembler of Triton 3.6 scrambles a conversion whose results are stored both in words and byte by byte.
    """
    return (tile * tl.load(scale + _FACTOR, volatile=True)).to(DTYPE)


@triton.jit
def note_peak(scale: tl.tensor, values: tl.tensor) -> None:
    """Magnitudes are ordered as their bits are, and an integer maximum does not depend on who comes first."""
    if scale is not None:
        peak = tl.max(tl.abs(values)).to(tl.int32, bitcast=True)
        noted = (scale + _PEAK).to(tl.pointer_type(tl.int32))
        tl.atomic_max(noted, peak, peak > tl.load(noted), sem="relaxed")  # thousands of atomics on one word would queue


@triton.jit
def flip_rows(
    rows: tl.tensor, flipped: tl.tensor, first: int, end: int, tokens: int, WIDTH: tl.constexpr, ROWS: tl.constexpr
) -> None:
    """Copies rows that this program has just written to the flipped layout, ROWS at a time.

    A kernel that works on whole rows holds too few of them at once to write the other layout in useful pieces.
    """
    tl.debug_barrier()  # other warps wrote them
    COLUMNS: tl.constexpr = 4096 // ROWS
    ACROSS: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    for tile in tl.range(tl.cdiv(end - first, ROWS) * ACROSS, num_stages=3):
        row = first + tile // ACROSS * ROWS + tl.arange(0, ROWS)[:, None]
        column = tile % ACROSS * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        inside = (row < tokens) & (column < WIDTH)
        tl.store(
            flipped + column.to(tl.int64) * tokens + row,
            tl.load(rows + row.to(tl.int64) * WIDTH + column, inside),
            inside,
        )
