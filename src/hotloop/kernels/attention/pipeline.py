"""The frame of the three Hopper attention kernels: one warp loads, and groups of four warps work.

A job is one head of a few blocks of tokens, a block for each group. Programs are persistent, and the loader runs ahead
across the end of a job, which matters because a job is only a few steps long. The groups share one stream of tiles,
which divides the traffic from L2.

A pipe is (buffers for each matrix, barriers `loaded`, barriers `free`), with one barrier of each kind a stage.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from hotloop.kernels.attention.spans import BLOCK, Reach, block_reach
from hotloop.kernels.fp8 import note_peak
from hotloop.kernels.gluon import async_load, barriers, buffer, buffers, drain, product_layout

Pipe: TypeAlias = gl.tuple
# One group's share of a job: (base, start, stop, span, clear, own). It meets tiles [start, stop), and tile `step` is
# delivery `base + step`. `span` and `clear` are for the mask, and `own` is where its rows' statistics are.
Job: TypeAlias = gl.tuple

_STAGES = gl.constexpr(5)

TILE = gl.constexpr(product_layout(64))
BY_ROW = gl.constexpr(gl.SliceLayout(1, TILE.value))


@gluon.jit
def _pipe(sources: gl.tuple, STAGES: gl.constexpr, TILES: gl.constexpr, READERS: gl.constexpr) -> Pipe:
    arrays = (buffers(sources[0], STAGES * TILES),)
    for i in gl.static_range(1, len(sources)):
        arrays += (buffers(sources[i], STAGES * TILES),)
    return arrays, barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def _refill(pipe: Pipe, count: int, BYTES: gl.constexpr) -> gl.tensor:
    """Waits until the stage for delivery number `count` is free, announces its bytes, and returns it."""
    stage = count % pipe[1].shape[0]
    mbarrier.wait(pipe[2].index(stage), (count // pipe[1].shape[0] & 1) ^ 1)  # passes at once on the first lap
    mbarrier.expect(pipe[1].index(stage), BYTES)
    return stage


@gluon.jit
def receive(pipe: Pipe, count: int, condition: gl.tensor) -> gl.tensor:
    """Waits for delivery number `count`, and returns its stage."""
    stage = count % pipe[1].shape[0]
    mbarrier.wait(pipe[1].index(stage), count // pipe[1].shape[0] & 1, pred=condition)
    return stage


@gluon.jit
def release(pipe: Pipe, count: int, condition: gl.tensor) -> None:
    mbarrier.arrive(pipe[2].index(count % pipe[1].shape[0]), pred=condition)


@gluon.jit
def _pass_over(ring: Pipe, first: int, end: int) -> None:
    """Tiles that only the other groups meet must still be released, and only after they have come."""
    for count in range(first, end):
        receive(ring, count, True)
        release(ring, count, True)


@gluon.jit
def _job_number(lap: int) -> gl.tensor:
    """Jobs come sorted by their work, so odd laps deal them out backwards."""
    programs = gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _laps(spans: Reach, heads: int, GROUPS: gl.constexpr) -> gl.tensor:
    jobs = heads * (spans.padded // (GROUPS * BLOCK))
    whole = jobs // gl.num_programs(0)
    return whole + (_job_number(whole) < jobs).to(gl.int32)


@gluon.jit
def _job(spans: Reach, heads: int, lap: int, GROUPS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """The head and first token of this program's job in a lap, and the tiles that it streams."""
    job = _job_number(lap)
    first = gl.load(spans.order + job // heads) * (GROUPS * BLOCK)
    start, stop, _ = block_reach(spans, first, GROUPS)
    return job % heads, first, start, stop


@gluon.jit
def _load(owned: gl.tuple, streamed: gl.tuple, own: Pipe, ring: Pipe, spans: Reach, GROUPS: gl.constexpr) -> None:
    heads, count = owned[0].shape[0], 0
    for lap in range(_laps(spans, heads, GROUPS)):
        head, first, start, stop = _job(spans, heads, lap, GROUPS)
        stage = _refill(own, lap, GROUPS * len(owned) * owned[0].block_type.nbytes)
        for i in gl.static_range(len(owned)):
            for slot in gl.static_range(GROUPS):
                into = own[0][i].index(stage * GROUPS + slot)
                async_load(owned[i], [head, first + slot * BLOCK, 0], own[1].index(stage), into)
        for step in range(start, stop):
            stage = _refill(ring, count, 2 * streamed[0].block_type.nbytes + (len(streamed) - 2) * 4 * BLOCK)
            for i in gl.static_range(len(streamed)):  # two matrices, and then any vectors of statistics
                at = [head, step * BLOCK, 0] if i < 2 else [head, 0, step * BLOCK]
                async_load(streamed[i], at, ring[1].index(stage), ring[0][i].index(stage))
            count += 1


@gluon.jit
def _work(
    own: Pipe,
    ring: Pipe,
    spans: Reach,
    heads: int,
    targets: gl.tuple,
    statistics: gl.tuple,
    scale: gl.tensor,
    partials: gl.tensor,
    TASK: gl.constexpr,
    FINISH: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    GROUPS: gl.constexpr = own[0][0].shape[0] // own[1].shape[0]
    staging = (buffers(targets[0], 1),)
    for i in gl.static_range(1, len(targets)):
        staging += (buffers(targets[i], 1),)
    peaks = gl.zeros((BLOCK,), gl.float32, BY_ROW)
    count = 0  # tiles streamed before this job
    for lap in range(_laps(spans, heads, GROUPS)):
        head, first, all_start, all_stop = _job(spans, heads, lap, GROUPS)
        slot = gl.where(lap % 2 == 0, GROUP, GROUPS - 1 - GROUP)  # later tokens see more, so the groups swap places
        first += slot * BLOCK
        start, stop, clear = block_reach(spans, first, 1)
        rows = first + gl.arange(0, BLOCK, BY_ROW)
        span = (gl.load(spans.ends + rows), gl.load(spans.ends + spans.padded + rows))

        index = receive(own, lap, True) * GROUPS + slot
        held = (buffer(own[0][0], index),)
        for i in gl.static_range(1, len(own[0])):
            held += (buffer(own[0][i], index),)
        base = count - all_start
        _pass_over(ring, count, base + start)
        results = TASK(held, ring, (base, start, stop, span, clear, head * spans.padded + rows), statistics)
        release(ring, base + stop - 1, True)
        release(own, lap, True)
        _pass_over(ring, base + stop, base + all_stop)
        count = base + all_stop

        FINISH(results, targets, staging, scale, partials, (head, heads, first))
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
    GROUPS: gl.constexpr,
) -> None:
    own, ring, heads = _pipe(owned, 2, GROUPS, GROUPS), _pipe(streamed, _STAGES, 1, GROUPS), owned[0].shape[0]
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 0)),
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 1)),
                (_load, (owned, streamed, own, ring, spans, GROUPS)),
            ],
            worker_num_warps=[4, 1],
            worker_num_regs=[232, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 0)),
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 1)),
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 2)),
                (_work, (own, ring, spans, heads, targets, statistics, scale, partials, TASK, FINISH, 3)),
                (_load, (owned, streamed, own, ring, spans, GROUPS)),
            ],
            worker_num_warps=[4, 4, 4, 1],
            worker_num_regs=[112, 112, 112, 32],
        )
