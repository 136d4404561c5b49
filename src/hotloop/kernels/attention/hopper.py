"""Flash attention in Gluon, for Hopper and head size 64: what a group of warps does inside the frame of `pipeline.py`.

At this head size the exponentials take as long as the products, so the three loops share one plan. Start this tile's
scores and the last tile's sums together; compute this tile's weights while those sums run; wait. The first tile is
done before the loop, and the last sums after it.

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

from hotloop.kernels.attention.pipeline import BY_ROW, TILE, Job, Pipe, receive, release, run
from hotloop.kernels.attention.softmax import NO_MAXIMUM, softmax_step, weights_again
from hotloop.kernels.attention.spans import BLOCK, Reach, masked
from hotloop.kernels.fp8 import narrow, true_unit
from hotloop.kernels.gluon import Descriptor, Shared, buffer, column_sums, descriptor, send
from hotloop.runtime.context import Context

SIZE = gl.constexpr(64)
_BY_COLUMN = gl.constexpr(gl.SliceLayout(0, TILE.value))
_OPERAND = gl.constexpr(gl.DotOperandLayout(0, TILE.value, k_width=2))


@gluon.jit
def _zeros() -> gl.tensor:
    return gl.zeros((BLOCK, SIZE), gl.float32, TILE)


@gluon.jit
def _start_scores(rows: Shared, tiles: Shared, stage: gl.tensor) -> Any:
    """Starts rows @ tile.T."""
    return warpgroup_mma(rows, buffer(tiles, stage).permute((1, 0)), _zeros(), use_acc=False, is_async=True)


@gluon.jit
def _as_operand(weights: gl.tensor) -> gl.tensor:
    """The next product takes its left operand from the registers where it is."""
    return gl.convert_layout(weights.to(gl.bfloat16), _OPERAND, assert_trivial=True)


@gluon.jit
def _masked(scores: gl.tensor, step: int, job: Job) -> gl.tensor:
    return masked(scores, step * BLOCK, gl.arange(0, BLOCK, _BY_COLUMN), job[3], job[4])


@gluon.jit
def _mix(held: gl.tuple, ring: Pipe, job: Job, statistics: gl.tuple) -> tuple[gl.tensor]:
    q, keys, values = held[0], ring[0][0], ring[0][1]
    base, start, stop = job[:3]
    stage = receive(ring, base + start, True)
    scores = _masked(warpgroup_mma_wait(0, (_start_scores(q, keys, stage),)), start, job)
    top = gl.full((BLOCK,), NO_MAXIMUM, gl.float32, BY_ROW)
    weights, shrink, top, total = softmax_step(scores, top, gl.zeros_like(top), SIZE)
    used, mixed = _as_operand(weights), _zeros()
    following = receive(ring, base + start + 1, start + 1 < stop)
    for step in range(start + 1, stop):
        scoring = _start_scores(q, keys, following)
        mixing = warpgroup_mma(used, buffer(values, stage), mixed, is_async=True)
        scores = _masked(warpgroup_mma_wait(1, (scoring,)), step, job)
        weights, shrink, top, total = softmax_step(scores, top, total, SIZE)
        stage, following = following, receive(ring, base + step + 1, step + 1 < stop)
        mixed = warpgroup_mma_wait(0, (mixing,))
        release(ring, base + step - 1, True)
        used, mixed = _as_operand(weights), mixed * shrink[:, None]
    gl.store(statistics[0] + job[5], top + gl.log2(total))
    return (warpgroup_mma(used, buffer(values, stage), mixed) * (1 / total)[:, None],)


@gluon.jit
def _query_gradient(held: gl.tuple, ring: Pipe, job: Job, statistics: gl.tuple) -> tuple[gl.tensor]:
    q, do, out = held
    keys, values = ring[0]
    log_sum = gl.load(statistics[0] + job[5])[:, None]
    mean = gl.sum(do.load(TILE).to(gl.float32) * out.load(TILE).to(gl.float32), 1)
    gl.store(statistics[1] + job[5], mean)
    base, start, stop = job[:3]
    stage = receive(ring, base + start, True)
    scoring, d_scoring = _start_scores(q, keys, stage), _start_scores(do, values, stage)
    weights = weights_again(_masked(warpgroup_mma_wait(1, (scoring,)), start, job), log_sum, SIZE)
    following = receive(ring, base + start + 1, start + 1 < stop)
    d_scores, dq = _as_operand(weights * (warpgroup_mma_wait(0, (d_scoring,)) - mean[:, None])), _zeros()
    for step in range(start + 1, stop):
        scoring, d_scoring = _start_scores(q, keys, following), _start_scores(do, values, following)
        summing = warpgroup_mma(d_scores, buffer(keys, stage), dq, is_async=True)
        weights = weights_again(_masked(warpgroup_mma_wait(2, (scoring,)), step, job), log_sum, SIZE)
        stage, following = following, receive(ring, base + step + 1, step + 1 < stop)
        d_weights, dq, d_scores = warpgroup_mma_wait(0, (d_scoring, summing, d_scores))
        release(ring, base + step - 1, True)
        d_scores = _as_operand(weights * (d_weights - mean[:, None]))
    return (warpgroup_mma(d_scores, buffer(keys, stage), dq) * SIZE**-0.5,)


@gluon.jit
def _key_value_gradients(held: gl.tuple, ring: Pipe, job: Job, statistics: gl.tuple) -> tuple[gl.tensor, gl.tensor]:
    """Everything is transposed (keys by queries), so that the weights feed the next products from registers."""
    k, v = held
    queries, d_out, log_sums, means = ring[0]
    base, start, stop = job[:3]
    stage = receive(ring, base + start, True)
    scoring, d_scoring = _start_scores(k, queries, stage), _start_scores(v, d_out, stage)
    log_sum = buffer(log_sums, stage).load(TILE)
    weights = weights_again(_masked(warpgroup_mma_wait(1, (scoring,)), start, job), log_sum, SIZE)
    mean = buffer(means, stage).load(TILE)
    following = receive(ring, base + start + 1, start + 1 < stop)
    used, d_scores = _as_operand(weights), _as_operand(weights * (warpgroup_mma_wait(0, (d_scoring,)) - mean))
    dk, dv = _zeros(), _zeros()
    for step in range(start + 1, stop):
        scoring, d_scoring = _start_scores(k, queries, following), _start_scores(v, d_out, following)
        summing_v = warpgroup_mma(used, buffer(d_out, stage), dv, is_async=True)
        summing_k = warpgroup_mma(d_scores, buffer(queries, stage), dk, is_async=True)
        log_sum = buffer(log_sums, following).load(TILE)
        weights = weights_again(_masked(warpgroup_mma_wait(3, (scoring,)), step, job), log_sum, SIZE)
        mean = buffer(means, following).load(TILE)
        stage, following = following, receive(ring, base + step + 1, step + 1 < stop)
        d_weights, dv, dk, used, d_scores = warpgroup_mma_wait(0, (d_scoring, summing_v, summing_k, used, d_scores))
        release(ring, base + step - 1, True)
        used, d_scores = _as_operand(weights), _as_operand(weights * (d_weights - mean))
    summing_v = warpgroup_mma(used, buffer(d_out, stage), dv, is_async=True)
    summing_k = warpgroup_mma(d_scores, buffer(queries, stage), dk, is_async=True)
    dv, dk = warpgroup_mma_wait(0, (summing_v, summing_k))
    return dk * SIZE**-0.5, dv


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
    scale: gl.tensor, log_sums: gl.tensor, spans: Reach, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    targets = (out,) if scale is None else (out, fp8_out, flipped)
    run((q,), (k, v), targets, (log_sums,), scale, None, spans, _mix, _store_output, GROUPS)


@gluon.jit
def hopper_attention_dq_kernel(
    q: Descriptor, do: Descriptor, out: Descriptor, k: Descriptor, v: Descriptor, d_qkv: Descriptor,
    flipped: Descriptor, scale: gl.tensor, partials: gl.tensor, log_sums: gl.tensor, means: gl.tensor, spans: Reach,
    GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    owned, targets = (q, do, out), (d_qkv,) if scale is None else (d_qkv, flipped)
    run(owned, (k, v), targets, (log_sums, means), scale, partials, spans, _query_gradient, _store_gradients, GROUPS)


@gluon.jit
def hopper_attention_dkv_kernel(
    k: Descriptor, v: Descriptor, q: Descriptor, do: Descriptor, d_qkv: Descriptor, flipped: Descriptor,
    scale: gl.tensor, partials: gl.tensor, log_sums: Descriptor, means: Descriptor, spans: Reach, GROUPS: gl.constexpr,
) -> None:  # fmt: skip
    streamed, targets = (q, do, log_sums, means), (d_qkv, d_qkv) if scale is None else (d_qkv, flipped, d_qkv, flipped)
    run((k, v), streamed, targets, (), scale, partials, spans, _key_value_gradients, _store_gradients, GROUPS)


_KERNELS = (hopper_attention_kernel, hopper_attention_dq_kernel, hopper_attention_dkv_kernel)
GROUPS = (4, 2, 2)  # as many as have registers enough


def launch(
    context: Context,
    which: int,
    matrices: list[Tensor | None],
    flipped: Tensor | None,
    rest: tuple[Any, ...],
    spans: Reach,
) -> None:
    """`matrices`, `flipped` and `rest` are the kernel's arguments, in order."""
    assert matrices[0] is not None
    kernel, groups = _KERNELS[which], GROUPS[which]
    described = [None if x is None else descriptor(x, BLOCK.value, SIZE.value) for x in (*matrices, flipped)]
    if kernel is hopper_attention_dkv_kernel:  # it streams the statistics too
        rest = (*rest[:2], *(descriptor(x[:, None], 1, BLOCK.value) for x in rest[2:]))
    context.launch(
        kernel, (context.resident_grid(len(matrices[0]) * len(spans.order)),), *described, *rest, spans, groups,
        num_warps=4, maxnreg=512 // (groups + 1) // 8 * 8,
    )  # fmt: skip
