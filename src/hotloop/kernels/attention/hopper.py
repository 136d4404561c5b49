"""Flash attention in Gluon, for Hopper and head size 64.

At this head size the exponentials take as long as the products, and a tile's loop is only a few steps long. So:

- Programs are persistent, and one warp loads ahead across the end of a tile.
- Groups of four warps own 64 tokens each and share one stream, which divides the traffic from L2.
- A group keeps what it owns in registers. With both operands in shared memory, a product this narrow waits for it.
- Products are asynchronous. A group starts the next ones before it turns to the softmax, and while it waits for a
  result, the other groups compute.

The loader and the frame are the same for all three kernels; only the groups' work differs.
"""

from typing import Any, NamedTuple, TypeAlias

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from hotloop.kernels.attention.softmax import NO_MAXIMUM, softmax_step, weights_again
from hotloop.kernels.attention.spans import masked, reach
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
)
from hotloop.runtime.context import Context

SIZE = gl.constexpr(64)
ROWS = gl.constexpr(64)  # tokens that a group owns
TILE = gl.constexpr(product_layout(64))
BY_ROW = gl.constexpr(gl.SliceLayout(1, TILE.value))
OPERAND = gl.constexpr(gl.DotOperandLayout(0, TILE.value, k_width=2))

Jobs: TypeAlias = gl.tuple  # a `_Jobs`, inside a kernel
Pipe: TypeAlias = gl.tuple  # buffers for each matrix, and the barriers `loaded` and `free`


class _Jobs(NamedTuple):
    """A job is one head of one tile, with ROWS tokens for each group."""

    spans: Tensor
    order: Tensor
    padded: int
    heads: int
    count: int


@gluon.jit
def _job(jobs: Jobs, lap: int, GROUPS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The head and first token of this program's job in a lap."""
    job = _job_number(lap)
    return job % jobs.heads, gl.load(jobs.order + job // jobs.heads) * (GROUPS * ROWS)


@gluon.jit
def _job_number(lap: int) -> gl.tensor:
    """Jobs come sorted by their work, so odd laps deal them out backwards."""
    programs = gl.num_programs(0)
    return lap * programs + gl.where(lap % 2 == 0, gl.program_id(0), programs - 1 - gl.program_id(0))


@gluon.jit
def _laps(jobs: Jobs) -> gl.tensor:
    whole = jobs.count // gl.num_programs(0)
    return whole + (_job_number(whole) < jobs.count).to(gl.int32)


@gluon.jit
def _load(owned: gl.tuple, streamed: gl.tuple, own: Pipe, ring: Pipe, jobs: Jobs, GROUPS: gl.constexpr) -> None:
    STEP: gl.constexpr = streamed[0].block_shape[1]
    STAGES: gl.constexpr = ring[1].shape[0]
    count = 0
    for lap in range(_laps(jobs)):
        head, first = _job(jobs, lap, GROUPS)
        start, stop, _ = reach(jobs.spans, jobs.padded, first, GROUPS * ROWS, STEP)
        mbarrier.wait(own[2].index(0), (lap & 1) ^ 1)
        mbarrier.expect(own[1].index(0), GROUPS * len(owned) * owned[0].block_type.nbytes)
        for i in gl.static_range(len(owned)):
            for slot in gl.static_range(GROUPS):
                async_load(owned[i], [head, first + slot * ROWS, 0], own[1].index(0), own[0][i].index(slot))
        for step in range(start, stop):
            stage = count % STAGES
            mbarrier.wait(ring[2].index(stage), (count // STAGES & 1) ^ 1)
            mbarrier.expect(ring[1].index(stage), 2 * streamed[0].block_type.nbytes + (len(streamed) - 2) * 4 * STEP)
            for i in gl.static_range(len(streamed)):  # two matrices, and then any vectors of statistics
                at = [head, step * STEP, 0] if i < 2 else [head, 0, step * STEP]
                async_load(streamed[i], at, ring[1].index(stage), ring[0][i].index(stage))
            count += 1


@gluon.jit
def _await(ring: Pipe, count: int, condition: gl.tensor) -> gl.tensor:
    """Waits for the stream's tile number `count`, and returns its stage.

    The wait is a branch, which the assembler moves nothing across. Placed after a softmax, it keeps the assembler from
    hoisting the next wait for a product above that softmax, where it would undo the overlap.
    """
    stage = count % ring[1].shape[0]
    mbarrier.wait(ring[1].index(stage), count // ring[1].shape[0] & 1, pred=condition)
    return stage


@gluon.jit
def _release(ring: Pipe, count: int, condition: gl.tensor) -> None:
    mbarrier.arrive(ring[2].index(count % ring[1].shape[0]), pred=condition)


@gluon.jit
def _pass_over(ring: Pipe, first: int, end: int) -> None:
    """Tiles that only the other groups meet must still be released, and only after they have come."""
    for count in range(first, end):
        _await(ring, count, True)
        _release(ring, count, True)


@gluon.jit
def _work(
    own: Pipe, ring: Pipe, staging: Shared, jobs: Jobs, results: gl.tuple, TASK: gl.constexpr, GROUP: gl.constexpr
) -> None:
    GROUPS: gl.constexpr = own[0][0].shape[0]
    STEP: gl.constexpr = ring[0][0].shape[2]
    count = 0  # tiles streamed before this job
    for lap in range(_laps(jobs)):
        head, first = _job(jobs, lap, GROUPS)
        all_start, all_stop, _ = reach(jobs.spans, jobs.padded, first, GROUPS * ROWS, STEP)
        slot = gl.where(lap % 2 == 0, GROUP, GROUPS - 1 - GROUP)  # later tokens see more, so the groups swap places
        first += slot * ROWS
        start, stop, clear = reach(jobs.spans, jobs.padded, first, ROWS, STEP)
        rows = first + gl.arange(0, ROWS, BY_ROW)
        span = (gl.load(jobs.spans + rows), gl.load(jobs.spans + jobs.padded + rows))

        mbarrier.wait(own[1].index(0), lap & 1)
        held = ()
        for i in gl.static_range(len(own[0])):
            held += (matrix(own[0][i], slot).load(OPERAND),)
        mbarrier.arrive(own[2].index(0))

        _pass_over(ring, count, count + start - all_start)
        stream = (ring, count - all_start, start, stop, all_stop)
        TASK(held, stream, span, clear, (head, jobs.heads, first, head * jobs.padded + rows), staging, results)
        count += all_stop - all_start
    tma.store_wait(0)


@gluon.jit
def _start_scores(rows: gl.tensor, tile: Shared) -> Any:
    """Starts rows @ tile.T."""
    STEP: gl.constexpr = tile.shape[0]
    nothing = gl.zeros((ROWS, STEP), gl.float32, product_layout(STEP))
    left = gl.convert_layout(rows, gl.DotOperandLayout(0, product_layout(STEP), k_width=2), assert_trivial=True)
    return warpgroup_mma(left, tile.permute((1, 0)), nothing, use_acc=False, is_async=True)


@gluon.jit
def _narrow(x: gl.tensor) -> gl.tensor:
    """As the left operand of the next product, which takes it from the registers where it is."""
    return gl.convert_layout(x.to(gl.bfloat16), OPERAND, assert_trivial=True)


@gluon.jit
def _by_row_of(x: gl.tensor, scores: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, scores), assert_trivial=True)


@gluon.jit
def _forward(
    held: gl.tuple,
    stream: gl.tuple,
    span: gl.tuple,
    clear: gl.tuple,
    place: gl.tuple,
    staging: Shared,
    results: gl.tuple,
) -> None:
    (q,) = held
    ring, base, start, stop, all_stop = stream
    head, _, first, statistics = place
    out, log_sums, scale = results
    keys, values = ring[0]
    STEP: gl.constexpr = keys.shape[2]
    SCORES: gl.constexpr = product_layout(STEP)
    offsets = gl.arange(0, STEP, gl.SliceLayout(0, SCORES))
    span = (_by_row_of(span[0], SCORES), _by_row_of(span[1], SCORES))

    stage = _await(ring, base + start, True)
    scores = masked(warpgroup_mma_wait(0, (_start_scores(q, matrix(keys, stage)),)), start * STEP, offsets, span, clear)
    top = gl.full((ROWS,), NO_MAXIMUM, gl.float32, gl.SliceLayout(1, SCORES))
    weights, shrink, top, total = softmax_step(scores, top, gl.zeros_like(top), scale)
    used = _narrow(weights)
    mixed = gl.zeros((ROWS, SIZE), gl.float32, TILE)
    following = _await(ring, base + start + 1, start + 1 < stop)
    for step in range(start + 1, stop):
        # The last tile's weights meet their values while this tile's softmax is computed.
        pending = _start_scores(q, matrix(keys, following))
        mixing = warpgroup_mma(used, matrix(values, stage), mixed, is_async=True)
        scores = masked(warpgroup_mma_wait(1, (pending,)), step * STEP, offsets, span, clear)
        weights, shrink, top, total = softmax_step(scores, top, total, scale)
        stage, following = following, _await(ring, base + step + 1, step + 1 < stop)
        mixed, used = warpgroup_mma_wait(0, (mixing, used))
        _release(ring, base + step - 1, True)
        mixed *= _by_row_of(shrink, TILE)[:, None]
        used = _narrow(weights)
    mixed = warpgroup_mma(used, matrix(values, stage), mixed)
    _release(ring, base + stop - 1, True)
    _pass_over(ring, base + stop, base + all_stop)
    send(out, [head, first, 0], mixed * _by_row_of(1 / total, TILE)[:, None], staging, 0, 0)
    gl.store(log_sums + statistics, _by_row_of(top + gl.log2(total), TILE))


@gluon.jit
def _store_sums(partials: gl.tensor, PART: gl.constexpr, place: gl.tuple, sums: gl.tensor) -> None:
    head, heads, first, _ = place
    gl.store(
        partials + ((first // ROWS * 3 + PART) * heads + head) * SIZE + gl.arange(0, SIZE, gl.SliceLayout(0, TILE)),
        sums,
    )


@gluon.jit
def _query_gradient(
    held: gl.tuple,
    stream: gl.tuple,
    span: gl.tuple,
    clear: gl.tuple,
    place: gl.tuple,
    staging: Shared,
    results: gl.tuple,
) -> None:
    q, do, o = held
    ring, base, start, stop, all_stop = stream
    head, _, first, statistics = place
    d_queries, log_sums, means, partials, scale = results
    keys, values = ring[0]
    STEP: gl.constexpr = keys.shape[2]
    SCORES: gl.constexpr = product_layout(STEP)
    offsets = gl.arange(0, STEP, gl.SliceLayout(0, SCORES))
    span = (_by_row_of(span[0], SCORES), _by_row_of(span[1], SCORES))
    log_sum = _by_row_of(gl.load(log_sums + statistics), SCORES)[:, None]
    mean = _by_row_of(gl.sum(do.to(gl.float32) * o.to(gl.float32), 1), SCORES)
    gl.store(means + statistics, _by_row_of(mean, TILE))

    dq = warpgroup_mma_init(gl.zeros((ROWS, SIZE), gl.float32, TILE))
    following = _await(ring, base + start, True)
    for step in range(start, stop):
        stage = following
        pending = _start_scores(q, matrix(keys, stage))
        d_pending = _start_scores(do, matrix(values, stage))
        scores, summed = warpgroup_mma_wait(1, (pending, dq))
        _release(ring, base + step - 1, step > start)
        weights = weights_again(masked(scores, step * STEP, offsets, span, clear), log_sum, scale)
        following = _await(ring, base + step + 1, step + 1 < stop)
        d_scores = weights * (warpgroup_mma_wait(0, (d_pending,)) - mean[:, None])
        dq = warpgroup_mma(_narrow(d_scores), matrix(keys, stage), summed, is_async=True)
    d_q = warpgroup_mma_wait(0, (dq,)) * scale
    _release(ring, base + stop - 1, True)
    _pass_over(ring, base + stop, base + all_stop)
    send(d_queries, [head, first, 0], d_q, staging, 0, 0)
    if partials is not None:
        _store_sums(partials, 0, place, gl.sum(d_q, 0))


@gluon.jit
def _key_value_gradients(
    held: gl.tuple,
    stream: gl.tuple,
    span: gl.tuple,
    clear: gl.tuple,
    place: gl.tuple,
    staging: Shared,
    results: gl.tuple,
) -> None:
    k, v = held
    ring, base, start, stop, all_stop = stream
    head, _, first, _ = place
    d_keys, d_values, partials, scale = results
    queries, d_out, log_sums, means = ring[0]
    offsets = gl.arange(0, ROWS, gl.SliceLayout(0, TILE))

    dk = warpgroup_mma_init(gl.zeros((ROWS, SIZE), gl.float32, TILE))
    dv = gl.zeros((ROWS, SIZE), gl.float32, TILE)
    for step in range(start, stop):
        stage = _await(ring, base + step, True)
        pending = _start_scores(k, matrix(queries, stage))
        d_pending = _start_scores(v, matrix(d_out, stage))
        log_sum = matrix(log_sums, stage).load(TILE)
        scores, summed = warpgroup_mma_wait(1, (pending, dk))
        _release(ring, base + step - 1, step > start)
        weights = weights_again(masked(scores, step * ROWS, offsets, span, clear), log_sum, scale)
        mean = matrix(means, stage).load(TILE)
        summing = warpgroup_mma(_narrow(weights), matrix(d_out, stage), dv, is_async=True)
        d_scores = weights * (warpgroup_mma_wait(1, (d_pending,)) - mean)
        dk = warpgroup_mma(_narrow(d_scores), matrix(queries, stage), summed, is_async=True)
        dv = warpgroup_mma_wait(1, (summing,))
    d_k = warpgroup_mma_wait(0, (dk,)) * scale
    _release(ring, base + stop - 1, True)
    _pass_over(ring, base + stop, base + all_stop)
    send(d_values, [head, first, 0], dv, staging, 0, 1)
    send(d_keys, [head, first, 0], d_k, staging, 1, 1)
    if partials is not None:
        _store_sums(partials, 2, place, gl.sum(dv, 0))
        # A key's bias moves all of a query's scores alike, which the softmax ignores.
        _store_sums(partials, 1, place, gl.zeros((SIZE,), gl.float32, gl.SliceLayout(0, TILE)))


@gluon.jit
def _pipe(sources: gl.tuple, BUFFERS: gl.constexpr, STAGES: gl.constexpr, READERS: gl.constexpr) -> Pipe:
    arrays = ()
    for i in gl.static_range(len(sources)):
        arrays += (buffers(sources[i], BUFFERS),)
    return arrays, barriers(STAGES, 1), barriers(STAGES, READERS)


@gluon.jit
def _run(
    owned: gl.tuple,
    streamed: gl.tuple,
    results: gl.tuple,
    jobs: Jobs,
    TASK: gl.constexpr,
    OUTPUTS: gl.constexpr,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    own, ring = _pipe(owned, GROUPS, 1, GROUPS), _pipe(streamed, STAGES, STAGES, GROUPS)
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 0)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 1)),
                (_load, (owned, streamed, own, ring, jobs, GROUPS)),
            ], [4, 1], [232, 40],
        )  # fmt: skip
    elif GROUPS == 3:
        gl.warp_specialize(
            [
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 0)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 1)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 2)),
                (_load, (owned, streamed, own, ring, jobs, GROUPS)),
            ], [4, 4, 1], [160, 160, 32],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 0)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 1)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 2)),
                (_work, (own, ring, buffers(owned[0], OUTPUTS), jobs, results, TASK, 3)),
                (_load, (owned, streamed, own, ring, jobs, GROUPS)),
            ], [4, 4, 4, 1], [112, 112, 112, 32],
        )  # fmt: skip


@gluon.jit
def hopper_attention_kernel(
    q: Descriptor,
    k: Descriptor,
    v: Descriptor,
    out: Descriptor,
    rest: gl.tuple,
    jobs: Jobs,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    _run((q,), (k, v), (out,) + rest, jobs, _forward, 1, GROUPS, STAGES)


@gluon.jit
def hopper_attention_dq_kernel(
    q: Descriptor,
    do: Descriptor,
    out: Descriptor,
    k: Descriptor,
    v: Descriptor,
    dq: Descriptor,
    rest: gl.tuple,
    jobs: Jobs,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    _run((q, do, out), (k, v), (dq,) + rest, jobs, _query_gradient, 1, GROUPS, STAGES)


@gluon.jit
def hopper_attention_dkv_kernel(
    k: Descriptor,
    v: Descriptor,
    q: Descriptor,
    do: Descriptor,
    log_sums: Descriptor,
    means: Descriptor,
    dk: Descriptor,
    dv: Descriptor,
    rest: gl.tuple,
    jobs: Jobs,
    GROUPS: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    _run((k, v), (q, do, log_sums, means), (dk, dv) + rest, jobs, _key_value_gradients, 2, GROUPS, STAGES)


FORWARD = (2, 128, 4)  # groups, step, stages
DQ = (2, 64, 6)
DKV = (2, 64, 6)


def _launch(
    context: Context,
    task: Any,
    owned: list[Tensor],
    streamed: list[Tensor],
    outputs: list[Tensor],
    rest: tuple[Any, ...],
    spans: Tensor,
    order: Tensor,
    shape: tuple[int, ...],
) -> None:
    groups, step, stages = shape
    heads = len(owned[0])
    jobs = _Jobs(spans, order, spans.shape[1], heads, heads * len(order))
    context.launch(
        task, (context.resident_grid(jobs.count),),
        *(descriptor(x, ROWS.value, SIZE.value) for x in owned),
        *(descriptor(x, step, SIZE.value) if x.dim() == 3 else descriptor(x[:, None], 1, step) for x in streamed),
        *(descriptor(x, ROWS.value, SIZE.value) for x in outputs), (*rest, SIZE.value**-0.5),
        jobs, groups, stages, num_warps=4, maxnreg={2: 168, 3: 128, 4: 96}[groups],
    )  # fmt: skip


def forward(context: Context, qkv: list[Tensor], out: Tensor, log_sums: Tensor, spans: Tensor, order: Tensor) -> None:
    _launch(context, hopper_attention_kernel, qkv[:1], qkv[1:], [out], (log_sums,), spans, order, FORWARD)


def backward(
    context: Context,
    qkv: list[Tensor],
    out: Tensor,
    d_out: Tensor,
    d_qkv: list[Tensor],
    statistics: tuple[Tensor, Tensor, Tensor | None],
    spans: tuple[Tensor, Tensor],
    orders: tuple[Tensor, Tensor],
) -> None:
    q, k, v = qkv
    log_sums, means, partials = statistics
    _launch(
        context, hopper_attention_dq_kernel, [q, d_out, out], [k, v], d_qkv[:1], statistics, spans[0], orders[0], DQ
    )
    _launch(
        context,
        hopper_attention_dkv_kernel,
        [k, v],
        [q, d_out, log_sums, means],
        d_qkv[1:],
        (partials,),
        spans[1],
        orders[1],
        DKV,
    )
