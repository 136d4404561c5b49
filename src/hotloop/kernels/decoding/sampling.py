"""Picking the next token without a sort. A program takes one row of logits, which stays in its L1 cache.

Top-k and top-p each come down to a least logit that is kept. Bisection finds it in about a dozen passes.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.decoding.chain import launch_chained, take_turn
from hotloop.runtime.context import Context

_INFINITY = tl.constexpr(float("inf"))

# In every function, `row` is (its logits, their number, a block's offsets), and `how` (the largest, 1 / temperature).


@triton.jit
def _block(row: tl.tuple, first: int) -> tl.tensor:
    return tl.load(row[0] + first + row[2], first + row[2] < row[1], -_INFINITY)


@triton.jit
def _weights(logits: tl.tensor, least: tl.tensor, how: tl.tuple) -> tl.tensor:
    return tl.where(logits >= least, tl.exp((logits - how[0]) * how[1]), 0.0)


@triton.jit
def _survey(row: tl.tuple, least: tl.tensor, how: tl.tuple) -> tuple[tl.tensor, ...]:
    """The weight of the logits from `least` up, the smallest of them, and the largest of the others."""
    weight = tl.zeros(row[2].shape, tl.float32)
    above, below = weight + _INFINITY, weight - _INFINITY
    for first in range(0, row[1], row[2].shape[0]):
        logits = _block(row, first)
        weight += _weights(logits, least, how)
        above = tl.minimum(above, tl.where(logits >= least, logits, _INFINITY))
        below = tl.maximum(below, tl.where(logits >= least, -_INFINITY, logits))
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _least_kept(row: tl.tuple, low: tl.tensor, goal: tl.tensor, how: tl.tuple) -> tl.tensor:
    """The largest logit, from `low` up, that weighs `goal` together with those above it."""
    high = how[0]
    while low < high:
        middle = 0.5 * low + 0.5 * high
        weight, above, below = _survey(row, tl.where(middle > low, middle, high), how)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@triton.jit
def _falls_to(row: tl.tuple, least: tl.tensor, point: tl.tensor, how: tl.tuple) -> tl.tensor:
    """The last token of any weight that starts at or before `point`. So rounding cannot pick one that is not kept."""
    start, left, rest = 0, point, point
    for first in range(0, row[1], row[2].shape[0]):
        weight = tl.sum(_weights(_block(row, first), least, how))
        reached = (rest >= 0) & (weight > 0)
        start, left, rest = tl.where(reached, first, start), tl.where(reached, rest, left), rest - weight
    weights = _weights(_block(row, start), least, how)
    return start + tl.max(tl.where((weights > 0) & (tl.cumsum(weights) - weights <= left), row[2], 0))


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    logits_stride: int,
    vocabulary: int,
    settings: tl.tensor,
    settings_stride: int,
    draws: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row, settings = (logits + index.to(tl.int64) * logits_stride, vocabulary, tl.arange(0, BLOCK)), settings + index
    temperature, top_k = tl.load(settings), tl.load(settings + settings_stride)
    top_p, draw = tl.load(settings + 2 * settings_stride), tl.load(draws + index)
    take_turn(CHAINED)

    tops, firsts = tl.full((BLOCK,), -_INFINITY, tl.float32), tl.zeros((BLOCK,), tl.int32)
    for first in range(0, vocabulary, BLOCK):
        block = _block(row, first)
        tops, firsts = tl.maximum(tops, block), tl.where(block > tops, first, firsts)
    top = tl.max(tops)
    token = tl.minimum(tl.min(tl.where(tops == top, firsts + row[2], vocabulary)), vocabulary - 1)

    if temperature > 0:
        how = (top, 1 / tl.maximum(temperature, 1e-30))
        total, least, _ = _survey(row, -3e38, how)
        if top_k < vocabulary:
            least = _least_kept(row, least, top_k, (top, 0.0))  # at an infinite temperature, weights count tokens
            total = _survey(row, least, how)[0]
        if top_p < 1:
            least = _least_kept(row, least, top_p * total, how)
            total = _survey(row, least, how)[0]
        token = _falls_to(row, least, draw * total, how)
    tl.store(out + index, token)


def sample(context: Context, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
    rows, vocabulary = logits.shape
    arguments = (logits, logits.stride(0), vocabulary, settings, settings.stride(0), draws, out, 8192)
    launch_chained(context, sample_kernel, (rows,), *arguments, num_warps=32)
