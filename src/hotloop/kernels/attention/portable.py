"""Flash attention in plain Triton, for every GPU, head sizes to 128, and dropout. A program owns one block."""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.attention import rectangles
from hotloop.kernels.attention.softmax import LOWEST, softmax_step, weights_again
from hotloop.kernels.attention.spans import BLOCK, EARLIER, LATER, Reach, Spans, masked, walk
from hotloop.kernels.dropout import MaskKey, pair_factors
from hotloop.kernels.fp8 import note_peak
from hotloop.kernels.tiles import Tiles, load_tile, store_result, store_tile, tiles
from hotloop.runtime.context import Context
from hotloop.runtime.shapes import padded_tokens


@triton.jit
def _own_block(spans: Reach, WALK: tl.constexpr, WAY: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first token, where its head's statistics are, and its walk."""
    block = tl.program_id(1) if WAY == LATER else tl.num_programs(1) - 1 - tl.program_id(1)  # light work comes last
    origin, steps, span = WALK(spans, block, WAY)
    return block * BLOCK, tl.program_id(0).to(tl.int64) * spans.padded, origin, steps, span


@triton.jit
def _store_gradient(
    d_qkv: Tiles,
    flipped: Tiles,
    scale: tl.tensor,
    partials: tl.tensor,
    PART: tl.constexpr,
    first: int,
    tile: tl.tensor,
    SIZE: tl.constexpr,
) -> None:
    """Stores a tile of dQ, dK or dV (PART 0, 1, 2), and its column sums, from which the bias gradient is made."""
    heads = tl.num_programs(0)
    matrix = PART * heads + tl.program_id(0)
    store_result(d_qkv, flipped, scale, matrix, first, 0, tile)
    note_peak(scale, tile)
    if partials is not None:
        columns = tl.arange(0, tile.shape[1])
        tl.store(partials + (first // BLOCK * 3 * heads + matrix) * SIZE + columns, tl.sum(tile, 0), columns < SIZE)


@triton.jit
def attention_kernel(
    queries: Tiles,  # (heads, tokens, SIZE), like the next three
    keys: Tiles,
    values: Tiles,
    out: Tiles,
    fp8_out: Tiles,  # the same again for an FP8 product, or None
    flipped: Tiles,
    scale: tl.tensor,
    log_sums: tl.tensor,  # out: (heads, padded tokens)
    spans: Reach,
    key: MaskKey,
    SIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    WALK: tl.constexpr,  # who sees whom: this and the next are from `spans.py` or `rectangles.py`
    MASKED: tl.constexpr,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    first, statistics, origin, steps, span = _own_block(spans, WALK, EARLIER)
    q = load_tile(queries, head, first, 0)
    top = tl.full((BLOCK,), LOWEST, tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for step in range(steps):
        at = origin - step * BLOCK
        scores = MASKED(tl.dot(q, load_tile(keys, head, at, 0).T), step, span, EARLIER)
        weights, shrink, top = softmax_step(scores, top, FACTOR)
        total = total * shrink + tl.sum(weights, 1)
        if key is not None:
            weights *= pair_factors(key, first + offsets, head, at, BLOCK)
        mixed = tl.dot(weights.to(q.dtype), load_tile(values, head, at, 0), mixed * shrink[:, None])
    mixed *= (1 / total)[:, None]
    store_tile(out, head, first, 0, mixed)
    if scale is not None:
        store_result(fp8_out, flipped, scale, head, first, 0, mixed)
        note_peak(scale, mixed)
    tl.store(log_sums + statistics + first + offsets, top + tl.log2(total))


@triton.jit
def attention_dq_kernel(
    queries: Tiles,
    d_out: Tiles,
    out: Tiles,
    keys: Tiles,
    values: Tiles,
    d_qkv: Tiles,  # out: (3 * heads, tokens, SIZE)
    flipped: Tiles,
    scale: tl.tensor,
    partials: tl.tensor,  # out: (blocks, 3 * width), or None
    log_sums: tl.tensor,
    means: tl.tensor,  # out: (heads, padded tokens), the mean of a row's dWeights under its weights
    spans: Reach,
    key: MaskKey,
    SIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    WALK: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    first, statistics, origin, steps, span = _own_block(spans, WALK, EARLIER)
    q, do = load_tile(queries, head, first, 0), load_tile(d_out, head, first, 0)
    log_sum = tl.load(log_sums + statistics + first + offsets)[:, None]
    mean = tl.sum(do.to(tl.float32) * load_tile(out, head, first, 0).to(tl.float32), 1)
    tl.store(means + statistics + first + offsets, mean)
    dq = tl.zeros(q.shape, tl.float32)
    for step in range(steps):
        at = origin - step * BLOCK
        k = load_tile(keys, head, at, 0)
        weights = weights_again(MASKED(tl.dot(q, k.T), step, span, EARLIER), log_sum, FACTOR)
        d_weights = tl.dot(do, load_tile(values, head, at, 0).T)
        if key is not None:
            d_weights *= pair_factors(key, first + offsets, head, at, BLOCK)
        dq = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, dq)
    _store_gradient(d_qkv, flipped, scale, partials, 0, first, dq * FACTOR, SIZE)


@triton.jit
def attention_dkv_kernel(
    keys: Tiles,
    values: Tiles,
    queries: Tiles,
    d_out: Tiles,
    d_qkv: Tiles,
    flipped: Tiles,
    scale: tl.tensor,
    partials: tl.tensor,
    log_sums: tl.tensor,
    means: tl.tensor,
    spans: Reach,
    key: MaskKey,
    SIZE: tl.constexpr,
    FACTOR: tl.constexpr,
    WALK: tl.constexpr,
    MASKED: tl.constexpr,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    first, statistics, origin, steps, span = _own_block(spans, WALK, LATER)
    k, v = load_tile(keys, head, first, 0), load_tile(values, head, first, 0)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    # Everything is transposed (keys by queries), so that the weights feed the next products straight from registers.
    for step in range(steps):
        at = origin + step * BLOCK
        q, do = load_tile(queries, head, at, 0), load_tile(d_out, head, at, 0)
        log_sum = tl.load(log_sums + statistics + at + offsets)[None, :]
        weights = weights_again(MASKED(tl.dot(k, q.T), step, span, LATER), log_sum, FACTOR)
        used, d_weights = weights, tl.dot(v, do.T)
        if key is not None:
            factors = pair_factors(key, at + offsets, head, first, BLOCK).T
            used, d_weights = weights * factors, d_weights * factors
        dv = tl.dot(used.to(do.dtype), do, dv)
        mean = tl.load(means + statistics + at + offsets)[None, :]
        dk = tl.dot((weights * (d_weights - mean)).to(q.dtype), q, dk)
    _store_gradient(d_qkv, flipped, scale, partials, 1, first, dk * FACTOR, SIZE)
    _store_gradient(d_qkv, flipped, scale, partials, 2, first, dv, SIZE)


_KERNELS = (attention_kernel, attention_dq_kernel, attention_dkv_kernel)


def launch(
    context: Context,
    which: int,
    matrices: list[Tensor | None],
    flipped: Tensor | None,
    rest: tuple[object, ...],
    spans: Reach,
    key: MaskKey,
    factor: float,
) -> None:
    """`matrices`, `flipped` and `rest` are the kernel's arguments, in order."""
    assert matrices[0] is not None
    kernel, (heads, tokens, size) = _KERNELS[which], matrices[0].shape
    columns = max(16, triton.next_power_of_2(size))  # the extra ones read as zeros
    # With wide heads, a third stage in backward would leave room for only one program on a multiprocessor.
    stages = 3 if columns <= 64 else 1 if context.facts.shared_memory < 150_000 else (3, 2, 2)[which]
    described = [None if x is None else tiles(context, x, BLOCK.value, columns) for x in matrices]
    described.append(None if flipped is None else tiles(context, flipped, columns, BLOCK.value))
    sight = (walk, masked) if isinstance(spans, Spans) else (rectangles.walk, rectangles.masked)
    grid = (heads, padded_tokens(tokens) // BLOCK.value)
    context.launch(kernel, grid, *described, *rest, spans, key, size, factor, *sight, num_stages=stages)
