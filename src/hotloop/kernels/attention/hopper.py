"""Flash attention in Gluon, for Hopper and head size 64: what a group of warps does inside the frame of `pipeline.py`.

At this head size the exponentials take as long as the products, so the three loops share one plan. Start this tile's
scores and the last tile's sums together, and then compute this tile's weights. The tile on the diagonal is done before
the loop, and the last sums after it. Forward has four groups, whose softmaxes overlap with each other's products.
Backward has registers for only two, so there a group also computes while its own sums still run.

Two habits of the assembler shape the loops:

- It moves a wait for a product as early as it can, which would undo the overlap, but never across a branch. `receive`
  is one, so the wait for the next tile stands between the softmax and the wait that follows it.
- It mishandles a product with an operand in registers that is still running when a loop goes round. None is.
"""

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from hotloop.kernels.attention.pipeline import BY_ROW, TILE, Form, Job, Pipe, receive, release, run
from hotloop.kernels.attention.softmax import softmax_step, weights_again
from hotloop.kernels.attention.spans import BLOCK, EARLIER, HIDDEN, LATER, Reach, causal, within_documents
from hotloop.kernels.fp8 import narrow, true_unit
from hotloop.kernels.gluon import Descriptor, Shared, buffer, column_sums, descriptor, product_layout, send
from hotloop.runtime.context import Context

SIZE = gl.constexpr(64)
_BY_COLUMN = gl.constexpr(gl.SliceLayout(0, TILE.value))
_FOLDED = gl.constexpr(product_layout(8))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, TILE.value, k_width=2))


@gluon.jit
def _zeros() -> gl.tensor:
    return gl.zeros((BLOCK, SIZE), gl.float32, TILE)


@gluon.jit
def _start_scores(rows: Shared, tiles: Shared, stage: gl.tensor) -> Any:
    """Starts rows @ tile.T."""
    return warpgroup_mma(rows, buffer(tiles, stage).permute((1, 0)), _zeros(), use_acc=False, is_async=True)


@gluon.jit
def _as_operand(weights: gl.tensor, ring: Pipe) -> gl.tensor:
    """The next product takes its left operand from the registers where it is."""
    return gl.convert_layout(weights.to(ring[0][0].dtype), _OPERAND, assert_trivial=True)


@gluon.jit
def _masked(scores: gl.tensor, step: int, job: Job, WAY: gl.constexpr, DIAGONAL: gl.constexpr = False) -> gl.tensor:
    rows, columns = gl.arange(0, BLOCK, BY_ROW), gl.arange(0, BLOCK, _BY_COLUMN)
    if DIAGONAL:
        scores = causal(scores, rows, columns, WAY)
    _, _, clear, reach, _, _ = job
    return within_documents(scores, rows, columns, WAY, step, clear, reach)


@gluon.jit
def _folded(weights: gl.tensor) -> gl.tensor:
    """Eight partial sums for each row. That much a thread can add without its neighbours."""
    return gl.convert_layout(gl.sum(weights.reshape(BLOCK, 8, 8), 1), _FOLDED, assert_trivial=True)


@gluon.jit
def _mix(
    held: gl.tuple, own: Pipe, ring: Pipe, job: Job, statistics: gl.tuple, FACTOR: gl.constexpr
) -> tuple[gl.tensor]:
    q, keys, values = held[0], ring[0][0], ring[0][1]
    base, steps, _, _, rows, lap = job
    stage = receive(ring, base)
    scores = _masked(warpgroup_mma_wait(0, (_start_scores(q, keys, stage),)), 0, job, EARLIER, True)
    weights, shrink, top = softmax_step(scores, gl.full((BLOCK,), HIDDEN, gl.float32, BY_ROW), FACTOR)
    used, mixed, totals = _as_operand(weights, ring), _zeros(), _folded(weights)
    for step in range(1, steps):
        mixing = warpgroup_mma(used, buffer(values, stage), mixed, is_async=True)
        stage = receive(ring, base + step)
        scores, mixed, used = warpgroup_mma_wait(0, (_start_scores(q, keys, stage), mixing, used))
        release(ring, base + step - 1)
        weights, shrink, top = softmax_step(_masked(scores, step, job, EARLIER), top, FACTOR)
        totals = totals * gl.convert_layout(shrink, gl.SliceLayout(1, _FOLDED))[:, None] + _folded(weights)
        used, mixed = _as_operand(weights, ring), mixed * shrink[:, None]
    mixing = warpgroup_mma(used, buffer(values, stage), mixed, is_async=True)
    total = gl.convert_layout(gl.sum(totals, 1), BY_ROW)
    gl.store(statistics[0] + rows, top + gl.log2(total))
    mixed = warpgroup_mma_wait(0, (mixing,))
    release(ring, base + steps - 1)
    release(own, lap)
    return (mixed * (1 / total)[:, None],)


@gluon.jit
def _query_gradient(
    held: gl.tuple, own: Pipe, ring: Pipe, job: Job, statistics: gl.tuple, FACTOR: gl.constexpr
) -> tuple[gl.tensor]:
    keys, values = ring[0]
    base, steps, _, _, rows, lap = job
    log_sum = gl.load(statistics[0] + rows)[:, None]
    q, do, out = held[0].load(_OPERAND), held[1].load(_OPERAND), held[2].load(_OPERAND)
    release(own, lap)
    stage = receive(ring, base)
    scoring, d_scoring = _start_scores(q, keys, stage), _start_scores(do, values, stage)
    mean = gl.sum(gl.convert_layout(do.to(gl.float32) * out.to(gl.float32), TILE, assert_trivial=True), 1)
    gl.store(statistics[1] + rows, mean)
    scores, d_weights = warpgroup_mma_wait(0, (scoring, d_scoring))
    weights = weights_again(_masked(scores, 0, job, EARLIER, True), log_sum, FACTOR)
    d_scores, dq = _as_operand(weights * (d_weights - mean[:, None]), ring), _zeros()
    following = receive(ring, base + 1, steps > 1)
    for step in range(1, steps):
        scoring, d_scoring = _start_scores(q, keys, following), _start_scores(do, values, following)
        summing = warpgroup_mma(d_scores, buffer(keys, stage), dq, is_async=True)
        scores, d_weights = warpgroup_mma_wait(1, (scoring, d_scoring))
        fresh = weights_again(_masked(scores, step, job, EARLIER), log_sum, FACTOR) * (d_weights - mean[:, None])
        stage, following = following, receive(ring, base + step + 1, step + 1 < steps)
        dq, d_scores = warpgroup_mma_wait(0, (summing, d_scores))
        release(ring, base + step - 1)
        d_scores = _as_operand(fresh, ring)
    dq = warpgroup_mma(d_scores, buffer(keys, stage), dq)
    release(ring, base + steps - 1)
    return (dq * FACTOR,)


@gluon.jit
def _weigh(
    scores: gl.tensor, d_weights: gl.tensor, ring: Pipe, stage: gl.tensor, FACTOR: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The weights and the gradient of the scores, given the statistics that came with a tile of queries."""
    log_sums, means = ring[0][2:]
    weights = weights_again(scores, buffer(log_sums, stage).load(TILE), FACTOR)
    return weights, weights * (d_weights - buffer(means, stage).load(TILE))


@gluon.jit
def _key_value_gradients(
    held: gl.tuple, own: Pipe, ring: Pipe, job: Job, statistics: gl.tuple, FACTOR: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Everything is transposed (keys by queries), so that the weights feed the next products from registers."""
    queries, d_out = ring[0][:2]
    base, steps, _, _, _, lap = job
    k, v = held[0].load(_OPERAND), held[1].load(_OPERAND)
    release(own, lap)
    stage = receive(ring, base)
    scores, d_weights = warpgroup_mma_wait(0, (_start_scores(k, queries, stage), _start_scores(v, d_out, stage)))
    weights, fresh = _weigh(_masked(scores, 0, job, LATER, True), d_weights, ring, stage, FACTOR)
    used, d_scores, dk, dv = _as_operand(weights, ring), _as_operand(fresh, ring), _zeros(), _zeros()
    following = receive(ring, base + 1, steps > 1)
    for step in range(1, steps):
        scoring, d_scoring = _start_scores(k, queries, following), _start_scores(v, d_out, following)
        summing_v = warpgroup_mma(used, buffer(d_out, stage), dv, is_async=True)
        summing_k = warpgroup_mma(d_scores, buffer(queries, stage), dk, is_async=True)
        scores, d_weights = warpgroup_mma_wait(2, (scoring, d_scoring))
        weights, fresh = _weigh(_masked(scores, step, job, LATER), d_weights, ring, following, FACTOR)
        stage, following = following, receive(ring, base + step + 1, step + 1 < steps)
        dv, dk, used, d_scores = warpgroup_mma_wait(0, (summing_v, summing_k, used, d_scores))
        release(ring, base + step - 1)
        used, d_scores = _as_operand(weights, ring), _as_operand(fresh, ring)
    summing_v = warpgroup_mma(used, buffer(d_out, stage), dv, is_async=True)
    summing_k = warpgroup_mma(d_scores, buffer(queries, stage), dk, is_async=True)
    dv, dk = warpgroup_mma_wait(0, (summing_v, summing_k))
    release(ring, base + steps - 1)
    return dk * FACTOR, dv


@gluon.jit
def _leaving(
    tile: gl.tensor, targets: gl.tuple, staging: gl.tuple, scale: gl.tensor, matrix: int, first: int
) -> gl.tuple:
    """What `send` needs to store a tile: in 16 bits, or with a `scale` in both layouts of FP8."""
    leaving = ((targets[0], staging[0], (matrix, first, 0), narrow(tile, scale, targets[0].dtype)),)
    if scale is not None:
        leaving += ((targets[1], staging[1], (matrix, 0, first)),)
    return leaving


@gluon.jit
def _store_output(
    results: gl.tuple, targets: gl.tuple, staging: gl.tuple, scale: gl.tensor, partials: gl.tensor, place: gl.tuple
) -> None:
    head, _, first = place
    leaving = _leaving(results[0], targets, staging, None, head, first)
    if scale is not None:
        leaving += _leaving(results[0], targets[1:], staging[1:], scale, head, first)
    send(leaving, 0)


@gluon.jit
def _store_gradients(
    results: gl.tuple, targets: gl.tuple, staging: gl.tuple, scale: gl.tensor, partials: gl.tensor, place: gl.tuple
) -> None:
    """Stores dQ, or dK and dV, and their column sums, from which the bias gradient is made."""
    EACH: gl.constexpr = len(targets) // len(results)
    head, heads, first = place
    matrix = (len(results) - 1) * heads + head
    leaving = _leaving(results[0], targets, staging, scale, matrix, first)
    if len(results) == 2:
        leaving += _leaving(results[1], targets[EACH:], staging[EACH:], scale, matrix + heads, first)
    send(leaving, 0)
    if partials is not None:
        total = column_sums(staging[len(targets) - EACH], 0) * true_unit(scale)
        sums = partials + (first // BLOCK * 3 * heads + matrix) * SIZE + gl.arange(0, SIZE, total.type.layout)
        if len(results) == 2:  # a key's bias moves all of a query's scores alike, which the softmax ignores
            gl.store(sums, 0.0)
            sums += heads * SIZE
        gl.store(sums, total)


# The arguments are those of the portable kernels.
@gluon.jit
def hopper_attention_kernel(
    q: Descriptor, k: Descriptor, v: Descriptor, out: Descriptor, fp8_out: Descriptor, flipped: Descriptor,
    scale: gl.tensor, log_sums: gl.tensor, spans: Reach, FORM: gl.constexpr,
) -> None:  # fmt: skip
    targets = (out,) if scale is None else (out, fp8_out, flipped)
    run((q,), (k, v), targets, (log_sums,), scale, None, spans, _mix, _store_output, FORM)


@gluon.jit
def hopper_attention_dq_kernel(
    q: Descriptor, do: Descriptor, out: Descriptor, k: Descriptor, v: Descriptor, d_qkv: Descriptor,
    flipped: Descriptor, scale: gl.tensor, partials: gl.tensor, log_sums: gl.tensor, means: gl.tensor, spans: Reach,
    FORM: gl.constexpr,
) -> None:  # fmt: skip
    owned, targets = (q, do, out), (d_qkv,) if scale is None else (d_qkv, flipped)
    run(owned, (k, v), targets, (log_sums, means), scale, partials, spans, _query_gradient, _store_gradients, FORM)


@gluon.jit
def hopper_attention_dkv_kernel(
    k: Descriptor, v: Descriptor, q: Descriptor, do: Descriptor, d_qkv: Descriptor, flipped: Descriptor,
    scale: gl.tensor, partials: gl.tensor, log_sums: Descriptor, means: Descriptor, spans: Reach, FORM: gl.constexpr,
) -> None:  # fmt: skip
    streamed, targets = (q, do, log_sums, means), (d_qkv, d_qkv) if scale is None else (d_qkv, flipped, d_qkv, flipped)
    run((k, v), streamed, targets, (), scale, partials, spans, _key_value_gradients, _store_gradients, FORM)


_KERNELS = (hopper_attention_kernel, hopper_attention_dq_kernel, hopper_attention_dkv_kernel)
GROUPS = (4, 2, 2)  # as many as have registers enough
_WAYS = (EARLIER, EARLIER, LATER)


def launch(
    context: Context,
    which: int,
    matrices: list[Tensor | None],
    flipped: Tensor | None,
    rest: tuple[Any, ...],
    spans: Reach,
    factor: float,
) -> None:
    """`matrices`, `flipped` and `rest` are the kernel's arguments, in order."""
    assert matrices[0] is not None
    kernel, form = _KERNELS[which], Form(len(matrices[0]), GROUPS[which], _WAYS[which].value, factor)
    described = [None if x is None else descriptor(x, BLOCK.value, SIZE.value) for x in (*matrices, flipped)]
    if kernel is hopper_attention_dkv_kernel:  # it streams the statistics too
        rest = (*rest[:2], *(descriptor(x[:, None], 1, BLOCK.value) for x in rest[2:]))
    context.launch(
        kernel, (context.resident_grid(form.heads * len(spans.order)),), *described, *rest, spans, form,
        num_warps=4, maxnreg=65536 // 128 // (form.groups + 1) // 8 * 8,  # the loader takes a group's share
    )  # fmt: skip
