"""Flash attention in plain Triton: for every GPU and head size, and with dropout. A program does one tile of one head."""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.attention.softmax import NO_MAXIMUM, softmax_step, weights_again
from hotloop.kernels.attention.spans import masked, reach
from hotloop.kernels.dropout import MaskKey, kept_pairs, mask_key
from hotloop.kernels.tiles import Tiles, load_tile, store_tile, tiles
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout

_TILE = tl.constexpr(64)  # tokens


@triton.jit
def _own_tile(spans: tl.tensor, BACKWARDS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first token, where its statistics are, each token's span, and the tiles that it streams."""
    padded = tl.num_programs(1) * _TILE
    first = padded - (tl.program_id(1) + 1) * _TILE if BACKWARDS else tl.program_id(1) * _TILE  # light work last
    rows = first + tl.arange(0, _TILE)
    start, stop, clear = reach(spans, padded, first, _TILE, _TILE)
    return first, tl.program_id(0) * padded, (tl.load(spans + rows), tl.load(spans + padded + rows)), clear, start, stop


@triton.jit
def _store_gradient(
    out: Tiles, partials: tl.tensor, PART: tl.constexpr, first: int, tile: tl.tensor, SIZE: tl.constexpr
) -> None:
    """Stores a tile of dQ, dK or dV (PART 0, 1, 2), and its column sums, from which the bias gradient is made."""
    head, heads = tl.program_id(0), tl.num_programs(0)
    store_tile(out, head, first, 0, tile)
    if partials is not None:
        columns = tl.arange(0, tile.shape[1])
        tl.store(
            partials + ((first // _TILE * 3 + PART) * heads + head) * SIZE + columns, tl.sum(tile, 0), columns < SIZE
        )


@triton.jit
def attention_kernel(
    queries: Tiles,  # (heads, tokens, head size), like the next three
    keys: Tiles,
    values: Tiles,
    out: Tiles,
    log_sums: tl.tensor,  # out: (heads, padded tokens)
    spans: tl.tensor,
    key: MaskKey,
    scale: float,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, _TILE)
    first, statistics, span, clear, start, stop = _own_tile(spans, True)
    q = load_tile(queries, head, first, 0)
    top = tl.full((_TILE,), NO_MAXIMUM, tl.float32)
    total = tl.zeros((_TILE,), tl.float32)
    mixed = tl.zeros(q.shape, tl.float32)
    for step in range(start, stop):
        at = step * _TILE
        scores = masked(tl.dot(q, load_tile(keys, head, at, 0).T), at, offsets, span, clear)
        weights, shrink, top, total = softmax_step(scores, top, total, scale)
        if key is not None:
            weights = tl.where(kept_pairs(key, first + offsets, head, at, _TILE), weights * key.gain, 0.0)
        mixed = tl.dot(weights.to(q.dtype), load_tile(values, head, at, 0), mixed * shrink[:, None])
    store_tile(out, head, first, 0, mixed * (1 / total)[:, None])
    tl.store(log_sums + statistics + first + offsets, top + tl.log2(total))


@triton.jit
def attention_dq_kernel(
    queries: Tiles,
    keys: Tiles,
    values: Tiles,
    out: Tiles,
    d_out: Tiles,
    d_queries: Tiles,
    log_sums: tl.tensor,
    means: tl.tensor,  # out: (heads, padded tokens), the mean of a row's dWeights under its weights
    partials: tl.tensor,  # out: (tiles, 3 * width), or None
    spans: tl.tensor,
    key: MaskKey,
    scale: float,
    SIZE: tl.constexpr,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, _TILE)
    first, statistics, span, clear, start, stop = _own_tile(spans, True)
    q, do = load_tile(queries, head, first, 0), load_tile(d_out, head, first, 0)
    log_sum = tl.load(log_sums + statistics + first + offsets)[:, None]
    mean = tl.sum(do.to(tl.float32) * load_tile(out, head, first, 0).to(tl.float32), 1)
    tl.store(means + statistics + first + offsets, mean)
    dq = tl.zeros(q.shape, tl.float32)
    for step in range(start, stop):
        at = step * _TILE
        k = load_tile(keys, head, at, 0)
        weights = weights_again(masked(tl.dot(q, k.T), at, offsets, span, clear), log_sum, scale)
        d_weights = tl.dot(do, load_tile(values, head, at, 0).T)
        if key is not None:
            d_weights = tl.where(kept_pairs(key, first + offsets, head, at, _TILE), d_weights * key.gain, 0.0)
        dq = tl.dot((weights * (d_weights - mean[:, None])).to(k.dtype), k, dq)
    _store_gradient(d_queries, partials, 0, first, dq * scale, SIZE)


@triton.jit
def attention_dkv_kernel(
    queries: Tiles,
    keys: Tiles,
    values: Tiles,
    d_out: Tiles,
    d_keys: Tiles,
    d_values: Tiles,
    log_sums: tl.tensor,
    means: tl.tensor,
    partials: tl.tensor,
    spans: tl.tensor,
    key: MaskKey,
    scale: float,
    SIZE: tl.constexpr,
) -> None:
    head, offsets = tl.program_id(0), tl.arange(0, _TILE)
    first, statistics, span, clear, start, stop = _own_tile(spans, False)
    k, v = load_tile(keys, head, first, 0), load_tile(values, head, first, 0)
    dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
    # Everything is transposed (keys by queries), so that the weights feed the next products straight from registers.
    for step in range(start, stop):
        at = step * _TILE
        q, do = load_tile(queries, head, at, 0), load_tile(d_out, head, at, 0)
        log_sum = tl.load(log_sums + statistics + at + offsets)[None, :]
        weights = weights_again(masked(tl.dot(k, q.T), at, offsets, span, clear), log_sum, scale)
        used, d_weights = weights, tl.dot(v, do.T)
        if key is not None:
            survivors = kept_pairs(key, at + offsets, head, first, _TILE).T
            used, d_weights = (
                tl.where(survivors, weights * key.gain, 0.0),
                tl.where(survivors, d_weights * key.gain, 0.0),
            )
        dv = tl.dot(used.to(do.dtype), do, dv)
        mean = tl.load(means + statistics + at + offsets)[None, :]
        dk = tl.dot((weights * (d_weights - mean)).to(q.dtype), q, dk)
    _store_gradient(d_keys, partials, 1, first, dk * scale, SIZE)
    _store_gradient(d_values, partials, 2, first, dv, SIZE)


def _launch(
    context: Context, kernel: object, matrices: list[Tensor], log_sums: Tensor, *rest: object, stages: int
) -> None:
    heads, padded = log_sums.shape
    size = max(16, triton.next_power_of_2(matrices[0].shape[2]))  # the extra columns read as zeros
    if size > 64 and context.facts.shared_memory < 150_000:
        stages = 1
    described = [tiles(context, x, _TILE.value, size) for x in matrices]
    context.launch(kernel, (heads, padded // _TILE.value), *described, log_sums, *rest, num_stages=stages)


def forward(
    context: Context, qkv: list[Tensor], out: Tensor, log_sums: Tensor, spans: Tensor, dropout: Dropout | None
) -> None:
    _launch(context, attention_kernel, [*qkv, out], log_sums, spans, mask_key(dropout), out.shape[2] ** -0.5, stages=3)


def backward(
    context: Context,
    qkv: list[Tensor],
    out: Tensor,
    d_out: Tensor,
    d_qkv: list[Tensor],
    statistics: tuple[Tensor, Tensor, Tensor | None],
    spans: tuple[Tensor, Tensor],
    dropout: Dropout | None,
) -> None:
    rest = (mask_key(dropout), out.shape[2] ** -0.5, out.shape[2])
    _launch(context, attention_dq_kernel, [*qkv, out, d_out, d_qkv[0]], *statistics, spans[0], *rest, stages=3)
    _launch(context, attention_dkv_kernel, [*qkv, d_out, *d_qkv[1:]], *statistics, spans[1], *rest, stages=2)
