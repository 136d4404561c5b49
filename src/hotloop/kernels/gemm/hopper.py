"""The matrix product in Gluon, for Hopper. It hides epilogues, and the writing of results, behind the tensor cores.

A program is persistent and has three roles. One warp only loads, filling a ring of stages through the copy engine.
Each stage has two barriers: `loaded` flips when its bytes have arrived, and `free` when its readers are done. Two
groups of warps multiply, in one of two arrangements:

- In turns: each group has a 128 x 128 tile of its own, and runs its epilogue while the other has the tensor cores.
  Small tiles share the work out evenly, but need more from L2 than it can always give. An epilogue with an
  extra matrix outlasts the products, so then a group has eight warps to share it, and not four.
- Together: the groups take the two halves of a 128 x 256 tile, and share the right operand. Neither is free while the
  other multiplies, so a finished tile is packed to 16 bits, kept in registers, and leaves during the next one's steps.
"""

from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from hotloop.kernels.fp8 import note_peak
from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.outlet import await_extra, fetch_extra, leave, staging_for
from hotloop.kernels.gemm.schedule import Work, lay_out, pieces, place, product_unit, row_shifts
from hotloop.kernels.gluon import (
    Descriptor,
    Shared,
    async_load,
    barriers,
    buffer,
    buffers,
    descriptor,
    drain,
    product_layout,
    retire,
)
from hotloop.runtime.context import Context

Ring: TypeAlias = gl.tuple  # buffers for a, buffers for b, and the barriers `loaded`, `free` and `turns`
Pending: TypeAlias = gl.base_value  # a tile with a product still running

_SCALES, _ARGUMENTS = gl.constexpr(4), gl.constexpr(5)  # places in `targets`, which `outlet.py` describes


@gluon.jit
def _fetch(source: Descriptor, at: gl.tuple, arrived: Shared, into: Shared, TRANSPOSED: gl.constexpr) -> None:
    async_load(source, [at[0], at[2], at[1]] if TRANSPOSED else at, arrived, into)


@gluon.jit
def _operand(ring: Shared, index: gl.tensor, TRANSPOSED: gl.constexpr) -> Shared:
    return buffer(ring, index).permute((1, 0)) if TRANSPOSED else buffer(ring, index)


@gluon.jit
def _load(a: Descriptor, b: Descriptor, ring: Ring, work: Work, FORM: gl.constexpr) -> None:
    a_ring, b_ring, loaded, free = ring[:4]
    STAGES: gl.constexpr = b_ring.shape[0]
    SHARERS: gl.constexpr = a_ring.shape[0] // STAGES
    count = 0
    for tile in range(gl.program_id(0), work.tiles, gl.num_programs(0)):
        _, top, left, source, first = place(work, tile, FORM)
        for step in range(work.steps):
            stage, k = count % STAGES, first + step * FORM.depth
            mbarrier.wait(free.index(stage), (count // STAGES & 1) ^ 1)  # passes at once on the first lap
            arrived = loaded.index(stage)
            mbarrier.expect(arrived, SHARERS * a.block_type.nbytes + b.block_type.nbytes)
            for half in gl.static_range(SHARERS):
                row = top + half * (FORM.rows // SHARERS)
                _fetch(a, (source, row, k), arrived, a_ring.index(stage * SHARERS + half), FORM.transposed[0])
            _fetch(b, (source, k, left), arrived, b_ring.index(stage), FORM.transposed[1])
            count += 1


@gluon.jit
def _steps(
    ring: Ring, product: Pending, opening: int, first: int, end: int, FORM: gl.constexpr, GROUP: gl.constexpr
) -> Pending:
    """Multiplies deliveries [first, end) into a tile whose first delivery is `opening`. The last is left running."""
    a_ring, b_ring, loaded, free = ring[:4]
    STAGES: gl.constexpr = b_ring.shape[0]
    SHARERS: gl.constexpr = a_ring.shape[0] // STAGES
    for step in range(first, end):
        stage = step % STAGES
        mbarrier.wait(loaded.index(stage), step // STAGES & 1)
        a = _operand(a_ring, stage * SHARERS + GROUP % SHARERS, FORM.transposed[0])
        b = _operand(b_ring, stage, FORM.transposed[1])
        product = warpgroup_mma(a, b, product, use_acc=step > opening, is_async=True)
        # Wait only for the product before this one. Its stage can then be filled again.
        product = warpgroup_mma_init(warpgroup_mma_wait(1, (product,)))
        mbarrier.arrive(free.index((step + STAGES - 1) % STAGES), pred=step > opening)
    return product


@gluon.jit
def _finish(ring: Ring, product: Pending, opening: int, end: int) -> gl.tensor:
    finished = warpgroup_mma_wait(0, (product,))
    mbarrier.arrive(ring[3].index((end - 1) % ring[3].shape[0]), pred=end > opening)
    return finished


@gluon.jit
def _shifts(tile: gl.tensor, at: gl.tuple, targets: gl.tuple, work: Work, FORM: gl.constexpr) -> gl.tensor:
    rows = at[1] + gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    return row_shifts(targets[_ARGUMENTS], rows[:, None], work, FORM)


@gluon.jit
def _tile_by_tile(
    tile: gl.tensor,
    peaks: gl.tensor,
    targets: gl.tuple,
    staging: gl.tuple,
    ring: Ring,
    work: Work,
    EPILOGUE: gl.constexpr,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Each tile leaves before the next one starts: in turns, and for float32 and float16, which packing would spoil."""
    IN_TURNS: gl.constexpr = tile.shape[0] == FORM.rows
    APART: gl.constexpr = 2 if IN_TURNS else 1
    PIECES: gl.constexpr = FORM.columns // FORM.piece
    unscale, programs, turns = product_unit(targets[_SCALES], FORM), gl.num_programs(0), ring[4]
    for lap in range(GROUP % APART, gl.cdiv(work.tiles - gl.program_id(0), programs), APART):
        matrix, top, left, _, _ = place(work, gl.program_id(0) + lap * programs, FORM)
        at, phase = (matrix, top + GROUP * (FORM.rows - tile.shape[0]), left), lap // APART & 1
        opening, shifts = lap * work.steps, _shifts(tile, at, targets, work, FORM)
        if FORM.extra == "read":
            fetch_extra(targets, staging, at, 0, PIECES)
        if IN_TURNS:
            mbarrier.wait(turns.index(GROUP), phase ^ GROUP ^ 1)  # group 0 starts without waiting
        product = _steps(ring, warpgroup_mma_init(tile), opening, opening, opening + work.steps, FORM, GROUP)
        if IN_TURNS:
            mbarrier.arrive(turns.index(1 - GROUP))  # the other group can queue its products behind the last of these
        cut = pieces(_finish(ring, product, opening, opening + work.steps) * unscale - shifts, FORM.piece)

        if FORM.extra == "read":
            await_extra(staging, 0, phase)
        running = (peaks, peaks)
        for index in gl.static_range(PIECES):
            running = leave(cut[index], at, running, targets, staging, work, EPILOGUE, FORM, index)
        peaks = running[1]
    return peaks


@gluon.jit
def _packed(tile: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    """Two 16-bit floats in each register. Shifted values go into exp, so they get float16's three more bits."""
    low, high = tile.reshape(tile.shape[0], tile.shape[1] // 2, 2).split()
    convert: gl.constexpr = "cvt.rn.f16x2.f32 $0, $1, $2;" if FORM.shifted else "cvt.rn.bf16x2.f32 $0, $1, $2;"
    return gl.inline_asm_elementwise(convert, "=r,f,f", [high, low], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _unpacked(words: gl.tensor, FORM: gl.constexpr) -> gl.tensor:
    if FORM.shifted:
        halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(gl.float16, bitcast=True).to(gl.float32)
    else:
        halves = gl.join(words << 16, words & -65536).to(gl.float32, bitcast=True)
    return halves.reshape(words.shape[0], 2 * words.shape[1])


@gluon.jit
def _overlapped(
    tile: gl.tensor,
    peaks: gl.tensor,
    targets: gl.tuple,
    staging: gl.tuple,
    ring: Ring,
    work: Work,
    EPILOGUE: gl.constexpr,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    """Each tile leaves during the next one's steps. The first lap has no epilogue, and the last no steps."""
    PIECES: gl.constexpr = FORM.columns // FORM.piece
    unscale, programs = product_unit(targets[_SCALES], FORM), gl.num_programs(0)
    laps = gl.cdiv(work.tiles - gl.program_id(0), programs)
    held, held_at = _packed(tile, FORM), (0 * laps, 0 * laps, 0 * laps)
    for lap in range(laps + 1):
        matrix, top, left, _, _ = place(work, gl.program_id(0) + gl.minimum(lap, laps - 1) * programs, FORM)
        at, steps = (matrix, top + GROUP * tile.shape[0], left), gl.where(lap < laps, work.steps, 0)
        opening, cut = lap * work.steps, pieces(held, FORM.piece // 2)
        product, done, running = warpgroup_mma_init(tile), opening, (peaks, peaks)
        for index in gl.static_range(PIECES):
            # The pieces are spread evenly over the steps, and the two groups' pieces alternate.
            until = opening + gl.minimum(steps, 1 + (2 * index + GROUP) * steps // (2 * PIECES))
            product, done = _steps(ring, product, opening, done, until, FORM, GROUP), until
            if FORM.extra == "read":  # the extra matrix is fetched one piece ahead
                if lap < laps if index == PIECES - 1 else lap > 0:
                    fetch_extra(targets, staging, at if index == PIECES - 1 else held_at, (index + 1) % PIECES, 1)
                if lap > 0:
                    await_extra(staging, index, index // 2 & 1)
            if lap > 0:
                piece = _unpacked(cut[index], FORM)
                running = leave(piece, held_at, running, targets, staging, work, EPILOGUE, FORM, index)
        shifts = _shifts(tile, at, targets, work, FORM)
        tile = _finish(
            ring, _steps(ring, product, opening, done, opening + steps, FORM, GROUP), opening, opening + steps
        )
        held, held_at, peaks = _packed(tile * unscale - shifts, FORM), at, running[1]
    return peaks


@gluon.jit
def _multiply(
    targets: gl.tuple,
    staging: gl.tuple,
    ring: Ring,
    work: Work,
    EPILOGUE: gl.constexpr,
    FORM: gl.constexpr,
    LOOP: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    ROWS: gl.constexpr = FORM.rows * ring[1].shape[0] // ring[0].shape[0]
    COLUMNS: gl.constexpr = FORM.columns
    tile = gl.zeros((ROWS, COLUMNS), gl.float32, product_layout(COLUMNS, ring[0].dtype, gl.num_warps()))
    peaks = gl.zeros((ROWS,), gl.float32, gl.SliceLayout(1, product_layout(FORM.piece, ring[0].dtype, gl.num_warps())))
    peaks = LOOP(tile, peaks, targets, staging, ring, work, EPILOGUE, FORM, GROUP)
    drain()
    note_peak(targets[_SCALES][2], peaks)


@gluon.jit
def hopper_gemm_kernel(
    a: Descriptor,
    b: Descriptor,
    out: Descriptor,
    flipped: Descriptor,
    extra: Descriptor,
    sums: gl.tensor,
    scales: gl.tuple,
    arguments: gl.tuple,
    work: Work,
    EPILOGUE: gl.constexpr,
    FORM: gl.constexpr,
    LOOP: gl.constexpr,
    SHARERS: gl.constexpr,
    STAGES: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    loaded, free, turns = barriers(STAGES, 1), barriers(STAGES, SHARERS), barriers(2, 1)
    ring = (buffers(a, STAGES * SHARERS), buffers(b, STAGES), loaded, free, turns)
    one, two = staging_for(out, flipped, extra, SLOTS), staging_for(out, flipped, extra, SLOTS)
    gl.warp_specialize(
        [
            (_multiply, ((out, flipped, extra, sums, scales, arguments), one, ring, work, EPILOGUE, FORM, LOOP, 0)),
            (_multiply, ((out, flipped, extra, sums, scales, arguments), two, ring, work, EPILOGUE, FORM, LOOP, 1)),
            (_load, (a, b, ring, work, FORM)),
        ],
        worker_num_warps=[gl.num_warps(), 1],
        worker_num_regs=[240 if gl.num_warps() == 4 else 112, 24],  # the loader gives its registers to the others
    )  # fmt: skip
    retire((loaded, free, turns, one[3], two[3]))


@dataclass(frozen=True)
class Hopper:
    together: bool
    rows = 128

    def __str__(self) -> str:
        return "gluon together" if self.together else "gluon in turns"

    @property
    def columns(self) -> int:
        return 256 if self.together else 128

    @property
    def own_rows(self) -> int:
        """The rows that one group computes, and that go into one partial sum."""
        return 64 if self.together else 128

    def launch(self, context: Context, call: Call, sums: Tensor | None) -> None:
        wide = call.out is not None and call.out.itemsize == 4
        packs = self.together and not wide and call.a.dtype != torch.float16
        depth_bytes, piece = 128, 32 if wide else 64
        matrices, work, form = lay_out(call, self.rows, self.columns, depth_bytes, piece, self.own_rows, descriptor)

        # Buffers for pieces of the result, its flipped copy and the extra matrix. The stages get what is left.
        fp8, stored = int(call.flipped is not None), int(call.out is not None)
        slots = {
            "read": (fp8, fp8, 2 if packs else self.columns // piece),
            "written": (1, fp8, 1),
            None: (2 * stored, 2 * fp8, 0),
        }[call.epilogue.extra]
        sizes = (0 if x is None else x.itemsize for x in (call.out, call.flipped, call.extra))
        staging = 2 * self.own_rows * piece * sum(count * size for count, size in zip(slots, sizes, strict=True))
        stages = (context.facts.shared_memory - staging - 1024) // (depth_bytes * (self.rows + self.columns))
        warps = 8 if call.extra is not None and not self.together else 4
        context.launch(
            hopper_gemm_kernel, (context.resident_grid(work.tiles),),
            *matrices, sums, call.scales, call.arguments, work, call.epilogue.function, form,
            _overlapped if packs else _tile_by_tile, self.rows // self.own_rows, stages, slots,
            num_warps=warps, maxnreg=168 if warps == 4 else 96,
        )  # fmt: skip
