"""The matrix product in plain Triton, for every GPU.

Programs are persistent: each loops over tiles, and the compiler fuses that loop with the one over k, so the next
tile's operands are already arriving while this one's epilogue runs.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.kernels.gemm.schedule import Shape, Tiling, count_tiles, divide, pieces, place
from hotloop.kernels.tiles import Tiles, load_tile, store_tile, tiles
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts


@triton.jit
def _operand(source: Tiles, row: tl.tensor, column: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    return load_tile(source, 0, column, row).T if TRANSPOSED else load_tile(source, 0, row, column)


@triton.jit
def gemm_kernel(
    a: Tiles,
    b: Tiles,
    out: Tiles,
    extra: Tiles,
    sums: tl.tensor,  # out: (tiles along SUM_AXIS, the other axis), or None
    work: Shape,
    arguments: tl.tuple,
    EPILOGUE: tl.constexpr,
    EXTRA: tl.constexpr,
    SUM_AXIS: tl.constexpr,
    TRANSPOSED: tl.constexpr,  # whether a, and whether b, is stored transposed
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    PIECE: tl.constexpr,
    FLATTEN: tl.constexpr,
) -> None:
    # The epilogue counts tiles by itself. Sharing the loop's counter would tie it to the loads that run ahead of it.
    finished = tl.program_id(0) - tl.num_programs(0)
    for tile in tl.range(tl.program_id(0), count_tiles(work, ROWS, COLUMNS), tl.num_programs(0), flatten=FLATTEN):
        part, top, left = place(work, tile, ROWS, COLUMNS)
        product = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(work.steps):
            k = (part * work.steps + step) * DEPTH
            product = tl.dot(_operand(a, top, k, TRANSPOSED[0]), _operand(b, k, left, TRANSPOSED[1]), product)

        finished += tl.num_programs(0)
        part, top, left = place(work, finished, ROWS, COLUMNS)
        rows = top + tl.arange(0, ROWS)[:, None]
        row_sums = tl.zeros((ROWS, 1), tl.float32)
        cut = pieces(product, PIECE)
        for index in tl.static_range(COLUMNS // PIECE):
            start = left + index * PIECE
            columns = start + tl.arange(0, PIECE)[None, :]
            given = load_tile(extra, 0, top, start) if EXTRA == "read" else None
            result, second = EPILOGUE(cut[index], given, rows, columns, (rows < work.m, columns < work.n), arguments)
            store_tile(out, part, top, start, result)
            if EXTRA == "written":
                store_tile(extra, 0, top, start, second)
            if SUM_AXIS == 0:
                tl.store(sums + top // ROWS * work.n + columns, tl.sum(result, 0)[None, :], columns < work.n)
            if SUM_AXIS == 1:
                row_sums += tl.sum(result, 1)[:, None]
        if SUM_AXIS == 1:
            tl.store(sums + left // COLUMNS * work.m + rows, row_sums, rows < work.m)


@dataclass(frozen=True)
class Portable(Tiling):
    warps: int

    def __str__(self) -> str:
        return f"triton {self.rows}x{self.columns}x{self.depth}/{self.stages}"

    @property
    def summed(self) -> tuple[int, int]:
        """How many rows, and how many columns, go into one partial sum."""
        return self.rows, self.columns

    def shared_memory(self, facts: Facts, epilogue: Epilogue, out_bytes: int) -> int:
        """An upper bound, which the compile tests hold it to."""
        stage = 2 * self.depth * (self.rows + self.columns)
        piece = self.rows * self.piece * out_bytes
        if facts.hopper:
            return self.stages * stage + 2 * piece + 2560
        return max((self.stages - 1) * stage, 4 * self.rows * self.piece)

    def launch(
        self,
        context: Context,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        extra: Tensor | None,
        sums: Tensor | None,
        epilogue: Epilogue,
        arguments: tuple[Any, ...],
    ) -> None:
        """`out` is (parts, m, n)."""
        work = divide(len(a), b.shape[1], len(b), self, len(out))
        count = work.parts * triton.cdiv(work.m, self.rows) * triton.cdiv(work.n, self.columns)
        resident = context.facts.shared_memory // self.shared_memory(context.facts, epilogue, out.itemsize)
        a_transposed, b_transposed = a.stride(1) != 1, b.stride(1) != 1
        context.launch(
            gemm_kernel, (context.resident_grid(count, min(resident, 8 // self.warps)),),
            tiles(context, a.T, self.depth, self.rows) if a_transposed else tiles(context, a, self.rows, self.depth),
            tiles(context, b.T, self.columns, self.depth) if b_transposed else tiles(context, b, self.depth, self.columns),
            tiles(context, out, self.rows, self.piece),
            None if extra is None else tiles(context, extra, self.rows, self.piece),
            sums, work, arguments, epilogue.function, epilogue.extra, epilogue.sum_axis, (a_transposed, b_transposed),
            self.rows, self.columns, self.depth, self.piece,
            FLATTEN=context.facts.hopper, num_warps=self.warps, num_stages=self.stages,
        )  # fmt: skip
