"""The frame of the three Hopper attention kernels: one warp loads, and groups of four warps work.

A job is one head of a few blocks of tokens, a block for each group. Programs are persistent, and the loader runs ahead
across the end of a job, which matters because a job is only a few steps long. The groups share one stream of tiles,
which divides the traffic from L2.

A pipe is (buffers for each matrix, barriers `loaded`, barriers `free`), with one barrier of each kind a stage.
"""

from dataclasses import dataclass
from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from hotloop.kernels.attention.spans import BLOCK, LATER, Reach, block_steps
from hotloop.kernels.fp8 import note_peak
from hotloop.kernels.gluon import async_load, barriers, buffer, buffers, drain, product_layout

Pipe: TypeAlias = gl.tuple
# One group's share of a job: (base, steps, clear, reach, rows, lap). The tile for its step i is delivery `base + i`.
# `clear` and `reach` are for the mask, `rows` is where its statistics are, and its own tiles are delivery `lap`.
Job: TypeAlias = gl.tuple

_STAGES = gl.constexpr(6)

TILE = gl.constexpr(product_layout(64))
BY_ROW = gl.constexpr(gl.SliceLayout(1, TILE.value))


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    heads: int
    groups: int
    way: int  # in which its tokens walk
    factor: float  # of the scores


@gluon.jit
def _pipe(sources: gl.tuple, STAGES: gl.constexpr, TILES: gl.constexpr, READERS: gl.constexpr) -> Pipe:
    arrays = (buffers(sources[0], STAGES * TILES),)
    for i in gl.static_range(1, len(sources)):
        arrays += (buffers(sources[i], STAGES * TILES),)
    return arrays, barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def _refill(pipe: Pipe, count: int, BYTES: gl.constexpr) -> gl.tensor:
    """Waits until the stage for delivery number `count` is free, announces its bytes, and returns it."""
    _, loaded, free = pipe
    stage = count % free.shape[0]
    mbarrier.wait(free.index(stage), (count // free.shape[0] & 1) ^ 1)  # passes at once on the first lap
    mbarrier.expect(loaded.index(stage), BYTES)
    return stage


@gluon.jit
def receive(pipe: Pipe, count: int, condition: gl.tensor = True) -> gl.tensor:
    """Waits for delivery number `count`, and returns its stage."""
    _, loaded, _ = pipe
    stage = count % loaded.shape[0]
    mbarrier.wait(loaded.index(stage), count // loaded.shape[0] & 1, pred=condition)
    return stage


@gluon.jit
def release(pipe: Pipe, count: int) -> None:
    _, _, free = pipe
    mbarrier.arrive(free.index(count % free.shape[0]))


@gluon.jit
def _pass_over(ring: Pipe, first: int, end: int) -> None:
    """Tiles that only the other groups meet must still be released, and only after they have come."""
    for count in range(first, end):
        receive(ring, count)
        release(ring, count)


@gluon.jit
def _job_number(lap: int) -> gl.tensor:
    """Jobs come sorted by their work, so odd laps deal them out backwards."""
    programs = gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _laps(spans: Reach, FORM: gl.constexpr) -> gl.tensor:
    jobs = FORM.heads * (spans.padded // (FORM.groups * BLOCK))
    whole = jobs // gl.num_programs(0)
    return whole + (_job_number(whole) < jobs).to(gl.int32)


@gluon.jit
def _job(spans: Reach, lap: int, FORM: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The head of this program's job in a lap, the block where its stream starts, and the stream's length.

    The job's own blocks are the first of that stream.
    """
    job = _job_number(lap)
    rear = gl.load(spans.order + job // FORM.heads) * FORM.groups + (0 if FORM.way == LATER else FORM.groups - 1)
    return job % FORM.heads, rear, FORM.groups - 1 + block_steps(spans, rear + FORM.way * (FORM.groups - 1))[0]


@gluon.jit
def _load(owned: gl.tuple, streamed: gl.tuple, own: Pipe, ring: Pipe, spans: Reach, FORM: gl.constexpr) -> None:
    count = 0
    for lap in range(_laps(spans, FORM)):
        head, rear, length = _job(spans, lap, FORM)
        stage = _refill(own, lap, FORM.groups * len(owned) * owned[0].block_type.nbytes)
        for i in gl.static_range(len(owned)):
            for slot in gl.static_range(gl.constexpr(FORM.groups)):
                into = own[0][i].index(stage * FORM.groups + slot)
                async_load(owned[i], [head, (rear + FORM.way * slot) * BLOCK, 0], own[1].index(stage), into)
        for step in range(length):
            first = (rear + FORM.way * step) * BLOCK
            stage = _refill(ring, count, 2 * streamed[0].block_type.nbytes + (len(streamed) - 2) * 4 * BLOCK)
            for i in gl.static_range(len(streamed)):  # two matrices, and then any vectors of statistics
                at = [head, first, 0] if i < 2 else [head, 0, first]
                async_load(streamed[i], at, ring[1].index(stage), ring[0][i].index(stage))
            count += 1


@gluon.jit
def _work(
    own: Pipe,
    ring: Pipe,
    spans: Reach,
    targets: gl.tuple,
    statistics: gl.tuple,
    scale: gl.tensor,
    partials: gl.tensor,
    TASK: gl.constexpr,
    FINISH: gl.constexpr,
    FORM: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    staging = (buffers(targets[0], 1),)
    for i in gl.static_range(1, len(targets)):
        staging += (buffers(targets[i], 1),)
    peaks = gl.zeros((BLOCK,), gl.float32, BY_ROW)
    count = 0  # tiles streamed before this job
    for lap in range(_laps(spans, FORM)):
        head, rear, length = _job(spans, lap, FORM)
        slot = gl.where(lap % 2 == 0, GROUP, FORM.groups - 1 - GROUP)  # the rear walks furthest, so groups swap places
        steps, clear = block_steps(spans, rear + FORM.way * slot)
        first, base = (rear + FORM.way * slot) * BLOCK, count + slot
        rows = head * spans.padded + first + gl.arange(0, BLOCK, BY_ROW)

        _pass_over(ring, count, base)
        index = receive(own, lap) * FORM.groups + slot
        held = (buffer(own[0][0], index),)
        for i in gl.static_range(1, len(own[0])):
            held += (buffer(own[0][i], index),)
        results = TASK(held, own, ring, (base, steps, clear, spans.reach + first, rows, lap), statistics, FORM.factor)
        count += length
        _pass_over(ring, base + steps, count)

        FINISH(results, targets, staging, scale, partials, (head, gl.to_tensor(FORM.heads), first))
        if scale is not None:
            for i in gl.static_range(len(results)):
                peaks = gl.maximum(peaks, gl.max(gl.abs(results[i]), 1))
    drain()  # before the reduction below, whose scratch space the compiler may put where the buffers were
    note_peak(scale, peaks)


@gluon.jit
def run(
    owned: gl.tuple,
    streamed: gl.tuple,
    targets: gl.tuple,
    statistics: gl.tuple,
    scale: gl.tensor,
    partials: gl.tensor,
    spans: Reach,
    TASK: gl.constexpr,  # computes a job's tiles from the owned and the streamed ones
    FINISH: gl.constexpr,  # stores them
    FORM: gl.constexpr,
) -> None:
    own, ring = _pipe(owned, 2, FORM.groups, FORM.groups), _pipe(streamed, _STAGES, 1, FORM.groups)
    if FORM.groups == 2:
        gl.warp_specialize(
            [
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 0)),
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 1)),
                (_load, (owned, streamed, own, ring, spans, FORM)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 0)),
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 1)),
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 2)),
                (_work, (own, ring, spans, targets, statistics, scale, partials, TASK, FINISH, FORM, 3)),
                (_load, (owned, streamed, own, ring, spans, FORM)),
            ],
            worker_num_warps=[4, 4, 4, 1],
            worker_num_regs=[112, 112, 112, 32],
        )
