"""The matrix product in plain Triton, for every GPU.

Programs are persistent: each loops over tiles. On Hopper the compiler fuses that loop with the one over k, so the
next tile's operands are already arriving while this one's epilogue runs.
"""

from dataclasses import dataclass
from functools import partial

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import exact_dot
from hotloop.kernels.fp8 import note_peak
from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.schedule import Work, lay_out, pieces, place, product_unit, row_shifts
from hotloop.kernels.tiles import Tiles, load_tile, store_result, store_tile, tiles
from hotloop.runtime.context import Context


@triton.jit
def _operand(source: Tiles, matrix: int, row: int, column: int, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return load_tile(source, matrix, column, row).T if TRANSPOSED else load_tile(source, matrix, row, column)


@triton.jit
def gemm_kernel(
    a: Tiles,
    b: Tiles,
    out: Tiles,
    flipped: Tiles,
    extra: Tiles,
    sums: tl.tensor,  # out: (tiles along the summed axis, the other axis), or None
    scales: tl.tuple,
    arguments: tl.tuple,
    work: Work,
    EPILOGUE: tl.constexpr,
    FORM: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = FORM.rows
    COLUMNS: tl.constexpr = FORM.columns
    PIECE: tl.constexpr = FORM.piece
    unscale, peaks = product_unit(scales, FORM), tl.zeros((ROWS,), tl.float32)
    # The epilogue counts tiles by itself. Sharing the loop's counter would tie it to the loads that run ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), work.tiles, tl.num_programs(0), flatten=FLATTEN):
        _, top, left, source, first = place(work, tile, FORM)
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(work.steps):
            k = first + step * FORM.depth
            a_tile = _operand(a, source, top, k, FORM.transposed[0])
            product = exact_dot(a_tile, _operand(b, source, k, left, FORM.transposed[1]), product)

        finished += tl.num_programs(0)
        matrix, top, left, _, _ = place(work, finished, FORM)
        rows = top + tl.arange(0, ROWS)[:, None]
        row_sums = tl.zeros((ROWS, 1), tl.float32)
        cut = pieces(product * unscale - row_shifts(arguments, rows, work, FORM), PIECE)
        for index in tl.static_range(COLUMNS // PIECE):
            start = left + index * PIECE
            columns = start + tl.arange(0, PIECE)[None, :]
            given = load_tile(extra, matrix, top, start) if FORM.extra == "read" else None
            result, second = EPILOGUE(cut[index], given, (matrix, rows, columns, work.m, work.n, start), arguments)
            if out is not None:
                store_result(out, flipped, scales[2], matrix, top, start, result)
            if FORM.extra == "written":
                store_tile(extra, matrix, top, start, second)
            if FORM.sum_axis == 0:
                tl.store(sums + top // ROWS * work.n + columns, tl.sum(result, 0)[None, :], columns < work.n)
            row_sums += tl.sum(result, 1)[:, None]  # the compiler drops what nothing reads
            peaks = tl.maximum(peaks, tl.max(tl.abs(result), 1))
        if FORM.sum_axis == 1:
            tl.store(sums + left // COLUMNS * work.m + rows, row_sums, rows < work.m)
    note_peak(scales[2], peaks)


@dataclass(frozen=True)
class Portable:
    rows: int
    columns: int
    depth_bytes: int
    stages: int
    warps: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.columns}"

    @property
    def own_rows(self) -> int:
        """The rows that go into one partial sum."""
        return self.rows

    @property
    def shared_memory(self) -> int:
        """About what the stages take. The compile tests hold the real figure to the device's limit."""
        return self.stages * self.depth_bytes * (self.rows + self.columns)

    def launch(self, context: Context, call: Call, sums: Tensor | None) -> None:
        piece = 32 if call.out is not None and call.out.itemsize == 4 else 64
        matrices, work, form = lay_out(
            call, self.rows, self.columns, self.depth_bytes, piece, self.rows, partial(tiles, context)
        )
        resident = min(context.facts.shared_memory // self.shared_memory, 8 // self.warps)
        context.launch(
            gemm_kernel, (context.resident_grid(work.tiles, resident),),
            *matrices, sums, call.scales, call.arguments, work, call.epilogue.function, form,
            FLATTEN=context.facts.hopper and all(call.aligned), num_warps=self.warps, num_stages=self.stages,
        )  # fmt: skip
