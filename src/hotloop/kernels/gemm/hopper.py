"""The matrix product in Gluon, for Hopper. It exists to hide heavy epilogues behind the tensor cores.

A program is persistent and has three roles. One warp only loads, filling a ring of stages through the copy engine.
Two groups of four warps multiply, in one of two arrangements:

- In turns: each group has a tile of its own, and one runs its epilogue while the other has the tensor cores.
- Together: they take the upper and lower half of one tile and share the right operand, which cuts traffic from L2.

Each stage has two barriers. `loaded` flips when its bytes have arrived, and `free` when its readers are done.
"""

from dataclasses import dataclass
from typing import Any

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.kernels.gemm.schedule import Shape, Tiling, count_tiles, divide, pieces, place
from hotloop.kernels.gluon import (
    Descriptor,
    Shared,
    async_load,
    barriers,
    buffers,
    descriptor,
    matrix,
    product_layout,
    send,
    sync_warps,
)
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts


@gluon.jit
def _fetch(
    source: Descriptor, row: int, column: int, arrived: Shared, buffer: Shared, TRANSPOSED: gl.constexpr
) -> None:
    async_load(source, [0, column, row] if TRANSPOSED else [0, row, column], arrived, buffer)


@gluon.jit
def _operand(ring: Shared, index: gl.tensor, TRANSPOSED: gl.constexpr) -> Shared:
    return matrix(ring, index).permute((1, 0)) if TRANSPOSED else matrix(ring, index)


@gluon.jit
def _load(
    a: Descriptor, b: Descriptor, ring: gl.tuple, work: Shape, TRANSPOSED: gl.constexpr, TILING: gl.constexpr
) -> None:
    a_ring, b_ring, loaded, free = ring
    SHARERS: gl.constexpr = TILING.sharers
    count = 0
    for tile in range(gl.program_id(0), count_tiles(work, TILING.rows, TILING.columns), gl.num_programs(0)):
        part, top, left = place(work, tile, TILING.rows, TILING.columns)
        for step in range(work.steps):
            stage, k = count % TILING.stages, (part * work.steps + step) * TILING.depth
            mbarrier.wait(free.index(stage), (count // TILING.stages & 1) ^ 1)  # passes at once on the first lap
            arrived = loaded.index(stage)
            mbarrier.expect(arrived, SHARERS * a.block_type.nbytes + b.block_type.nbytes)
            for half in gl.static_range(SHARERS):
                row = top + half * TILING.group_rows
                _fetch(a, row, k, arrived, a_ring.index(stage * SHARERS + half), TRANSPOSED[0])
            _fetch(b, k, left, arrived, b_ring.index(stage), TRANSPOSED[1])
            count += 1


@gluon.jit
def _multiply(
    results: gl.tuple,
    ring: gl.tuple,
    own: gl.tuple,
    turns: Shared,
    work: Shape,
    arguments: gl.tuple,
    EPILOGUE: gl.constexpr,
    EXTRA: gl.constexpr,
    SUM_AXIS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    TILING: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    out, extra, sums = results
    a_ring, b_ring, loaded, free = ring
    staging, extra_loaded = own
    ROWS: gl.constexpr = TILING.group_rows
    COLUMNS: gl.constexpr = TILING.columns
    PIECE: gl.constexpr = TILING.piece
    PIECES: gl.constexpr = TILING.columns // PIECE
    SLOTS: gl.constexpr = staging.shape[0]
    IN_TURNS: gl.constexpr = TILING.sharers == 1
    HALF: gl.constexpr = 0 if IN_TURNS else GROUP
    layout: gl.constexpr = product_layout(PIECE)

    programs = gl.num_programs(0)
    first_tile = gl.program_id(0) + (GROUP * programs if IN_TURNS else 0)
    count = gl.to_tensor(GROUP * work.steps if IN_TURNS else 0)  # stages that the loader has filled before this one
    phase = 0
    for tile in range(first_tile, count_tiles(work, TILING.rows, TILING.columns), (2 if IN_TURNS else 1) * programs):
        part, top, left = place(work, tile, TILING.rows, TILING.columns)
        top += HALF * ROWS
        if EXTRA == "read":  # it travels during the products, into the buffers from which the result will leave
            tma.store_wait(0)
            sync_warps()
            mbarrier.expect(extra_loaded, PIECES * extra.block_type.nbytes)
            for index in gl.static_range(PIECES):
                async_load(extra, [0, top, left + index * PIECE], extra_loaded, staging.index(index))

        if IN_TURNS:
            mbarrier.wait(turns.index(GROUP), phase ^ GROUP ^ 1)  # group 0 starts without waiting
        product = hopper.warpgroup_mma_init(gl.zeros((ROWS, COLUMNS), gl.float32, product_layout(COLUMNS)))
        for step in range(work.steps):
            stage = count % TILING.stages
            mbarrier.wait(loaded.index(stage), count // TILING.stages & 1)
            a = _operand(a_ring, stage * TILING.sharers + HALF, TRANSPOSED[0])
            product = hopper.warpgroup_mma(a, _operand(b_ring, stage, TRANSPOSED[1]), product, is_async=True)
            # Leave this product running. The one before it is done, so its stage can be filled again.
            product = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (product,)))
            mbarrier.arrive(free.index((count + TILING.stages - 1) % TILING.stages), pred=step > 0)
            count += 1
        if IN_TURNS:
            mbarrier.arrive(turns.index(1 - GROUP))
        cut = pieces(hopper.warpgroup_mma_wait(0, (product,)), PIECE)
        mbarrier.arrive(free.index((count - 1) % TILING.stages))
        if IN_TURNS:
            count += work.steps  # the other group's stages

        if EXTRA == "read":
            mbarrier.wait(extra_loaded, phase)
        rows = top + gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
        row_sums = gl.zeros((ROWS, 1), gl.float32, layout)
        for index in gl.static_range(PIECES):
            start = left + index * PIECE
            columns = start + gl.arange(0, PIECE, gl.SliceLayout(0, layout))[None, :]
            given = matrix(staging, index).load(layout) if EXTRA == "read" else None
            piece = gl.convert_layout(cut[index], layout, assert_trivial=True)
            result, second = EPILOGUE(piece, given, rows, columns, (rows < work.m, columns < work.n), arguments)
            if EXTRA == "written":
                send(out, [part, top, start], result, staging, 2 * index % SLOTS, SLOTS - 1)
                send(extra, [0, top, start], second, staging, (2 * index + 1) % SLOTS, SLOTS - 1)
            else:
                send(out, [part, top, start], result, staging, index % SLOTS, None if EXTRA == "read" else SLOTS - 1)
            if SUM_AXIS == 0:
                column_sums = gl.sum(result, 0)[None, :]
                gl.store(sums + top // ROWS * work.n + columns, column_sums, (columns < work.n) & (top < work.m))
            if SUM_AXIS == 1:
                row_sums += gl.sum(result, 1)[:, None]
        if SUM_AXIS == 1:
            gl.store(sums + left // TILING.columns * work.m + rows, row_sums, rows < work.m)
        phase ^= 1
    tma.store_wait(0)  # shared memory must outlive the stores that read it


@gluon.jit
def hopper_gemm_kernel(
    a: Descriptor,
    b: Descriptor,
    out: Descriptor,
    extra: Descriptor,
    sums: gl.tensor,
    work: Shape,
    arguments: gl.tuple,
    EPILOGUE: gl.constexpr,
    EXTRA: gl.constexpr,
    SUM_AXIS: gl.constexpr,
    TRANSPOSED: gl.constexpr,
    TILING: gl.constexpr,
) -> None:
    STAGES: gl.constexpr = TILING.stages
    ring = (
        buffers(a, STAGES * TILING.sharers),
        buffers(b, STAGES),
        barriers(STAGES, 1),
        barriers(STAGES, TILING.sharers),
    )
    turns, extra_loaded = barriers(2, 1), barriers(2, 1)
    own = ((buffers(out, TILING.slots), extra_loaded.index(0)), (buffers(out, TILING.slots), extra_loaded.index(1)))
    gl.warp_specialize(
        [
            (_multiply, ((out, extra, sums), ring, own[0], turns, work, arguments, EPILOGUE, EXTRA, SUM_AXIS, TRANSPOSED, TILING, 0)),
            (_multiply, ((out, extra, sums), ring, own[1], turns, work, arguments, EPILOGUE, EXTRA, SUM_AXIS, TRANSPOSED, TILING, 1)),
            (_load, (a, b, ring, work, TRANSPOSED, TILING)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],  # the loader gives its registers to the others
    )  # fmt: skip


@dataclass(frozen=True)
class Hopper(Tiling):
    sharers: int  # groups that work on one tile: 1 is "in turns", 2 is "together"
    slots: int  # staging buffers of each group, a piece each

    def __str__(self) -> str:
        return f"gluon {'turns' if self.sharers == 1 else 'together'} {self.rows}x{self.columns}x{self.depth}/{self.stages}/{self.piece}x{self.slots}"

    @property
    def group_rows(self) -> int:
        return self.rows // self.sharers

    @property
    def summed(self) -> tuple[int, int]:
        return self.group_rows, self.columns

    def shared_memory(self, facts: Facts, epilogue: Epilogue, out_bytes: int) -> int:
        staging = 2 * self.slots * self.group_rows * self.piece * out_bytes
        return self.stages * 2 * self.depth * (self.rows + self.columns) + staging + 2560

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
        rows = self.group_rows
        a_transposed, b_transposed = a.stride(1) != 1, b.stride(1) != 1
        context.launch(
            hopper_gemm_kernel, (context.resident_grid(count),),
            descriptor(a.T, self.depth, rows) if a_transposed else descriptor(a, rows, self.depth),
            descriptor(b.T, self.columns, self.depth) if b_transposed else descriptor(b, self.depth, self.columns),
            descriptor(out, rows, self.piece),
            None if extra is None else descriptor(extra, rows, self.piece),
            sums, work, arguments, epilogue.function, epilogue.extra, epilogue.sum_axis, (a_transposed, b_transposed),
            self, num_warps=4, maxnreg=168,
        )  # fmt: skip
