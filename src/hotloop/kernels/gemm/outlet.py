"""How a finished tile leaves the Hopper kernel: a piece at a time, through the epilogue and shared memory.

`targets` is the kernel's (out, flipped, extra, sums, scales, arguments). `staging` is a group's own buffers for the
first three, and two barriers for the arrival of the extra matrix.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from hotloop.kernels.fp8 import narrow, true_unit
from hotloop.kernels.gemm.schedule import Work
from hotloop.kernels.gluon import Descriptor, async_load, barriers, buffer, buffers, column_sums, drain, send


@gluon.jit
def staging_for(out: Descriptor, flipped: Descriptor, extra: Descriptor, SLOTS: gl.constexpr) -> gl.tuple:
    """A result with no buffers of its own leaves from those in which the extra matrix came."""
    extras = buffers(extra, SLOTS[2]) if SLOTS[2] else 0
    outs = buffers(out, SLOTS[0]) if SLOTS[0] else extras
    return outs, buffers(flipped, SLOTS[1]) if SLOTS[1] else 0, extras, barriers(2, 1)


@gluon.jit
def fetch_extra(targets: gl.tuple, staging: gl.tuple, at: gl.tuple, INDEX: gl.constexpr, COUNT: gl.constexpr) -> None:
    """Starts to load COUNT pieces of the extra matrix for the tile `at`, from piece INDEX on."""
    extra, arrived = targets[2], staging[3].index(INDEX % 2)
    drain()  # an earlier result may still be leaving from these buffers
    mbarrier.expect(arrived, COUNT * extra.block_type.nbytes)
    for index in gl.static_range(INDEX, INDEX + COUNT):
        into = staging[2].index(index % staging[2].shape[0])
        async_load(extra, [at[0], at[1], at[2] + index * extra.block_shape[2]], arrived, into)


@gluon.jit
def await_extra(staging: gl.tuple, INDEX: gl.constexpr, phase: gl.tensor) -> None:
    mbarrier.wait(staging[3].index(INDEX % 2), phase)


@gluon.jit
def leave(
    piece: gl.tensor,
    at: gl.tuple,
    running: gl.tuple,
    targets: gl.tuple,
    staging: gl.tuple,
    work: Work,
    EPILOGUE: gl.constexpr,
    FORM: gl.constexpr,
    INDEX: gl.constexpr,
) -> gl.tuple:
    """Takes piece INDEX of the tile `at` through the epilogue and out. `running` is each row's sum and peak so far."""
    out, flipped, extra, sums, scales, arguments = targets
    matrix, top, left = at
    ROWS: gl.constexpr = piece.shape[0]
    PIECE: gl.constexpr = piece.shape[1]
    layout: gl.constexpr = running[0].type.layout.parent
    start = left + INDEX * PIECE
    rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    columns = start + gl.arange(0, PIECE, gl.SliceLayout(0, layout))
    given = buffer(staging[2], INDEX % staging[2].shape[0]).load(layout) if FORM.extra == "read" else None
    piece = gl.convert_layout(piece, layout, assert_trivial=True)
    where = (matrix, rows[:, None], columns[None, :], work.m, work.n, start)
    result, second = EPILOGUE(piece, given, where, arguments)
    row_sums = gl.sum(result, 1) if INDEX == 0 else running[0] + gl.sum(result, 1)  # dropped if unused
    peaks = running[1] if scales[2] is None else gl.maximum(running[1], gl.max(gl.abs(result), 1))

    if out is not None:
        leaving = ((out, staging[0], (matrix, top, start), narrow(result, scales[2], out.dtype)),)
        if flipped is not None:
            leaving += ((flipped, staging[1], (matrix, start, top)),)
        if FORM.extra == "written":
            leaving += ((extra, staging[2], (matrix, top, start), second),)
        send(leaving, INDEX)
    if FORM.sum_axis == 0:
        total = column_sums(staging[0], INDEX) * true_unit(scales[2])
        summed = start + gl.arange(0, PIECE, total.type.layout)
        gl.store(sums + top // ROWS * work.n + summed, total, (summed < work.n) & (top < work.m))
    if FORM.sum_axis == 1 and FORM.columns == (INDEX + 1) * PIECE:
        gl.store(sums + left // FORM.columns * work.m + rows, row_sums, rows < work.m)
    return row_sums, peaks
