"""Picking the next token without a sort. A program takes one row of logits, and each of its warps a span of that.

Top-k comes down to a floor that kept logits exceed, which bisection finds. Top-p needs no search: a token is drawn, and
one more pass weighs the likelier ones. Only if those alone reach top-p is it drawn again, from among them.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import LOG2_E
from hotloop.kernels.decoding.chain import begin, launch_chained, take_turn
from hotloop.runtime.context import Context
from hotloop.runtime.random import DRAWS, REDRAW

_INFINITY = tl.constexpr(float("inf"))
_SPANS, _STRIDE = tl.constexpr(32), tl.constexpr(128)  # a warp reads 16 bytes a thread
_DRAWS, _REDRAW = tl.constexpr(DRAWS), tl.constexpr(REDRAW)

# In every function, `how` is (the largest logit, 1 / temperature).


@triton.jit
def _read(row: tl.tensor, ids: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """The first mask ends on a round number, so that loads can be wide."""
    return tl.where(ids < COUNT, tl.load(row + ids, ids < (COUNT + 15) // 16 * 16), -_INFINITY)


@triton.jit
def _starts(SPAN: tl.constexpr) -> tl.tensor:
    return tl.arange(0, _SPANS)[:, None] * SPAN + tl.arange(0, _STRIDE)[None, :]


@triton.jit
def _weights(logits: tl.tensor, floor: tl.tensor, how: tl.tuple) -> tl.tensor:
    return tl.where(logits > floor, tl.exp2((logits - how[0]) * how[1]), 0.0)


@triton.jit
def _span_weights(
    row: tl.tensor, floor: tl.tensor, how: tl.tuple, COUNT: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    weights = tl.zeros((_SPANS, _STRIDE), tl.float32)
    for first in tl.range(0, SPAN, _STRIDE, loop_unroll_factor=min(SPAN // _STRIDE, 16)):
        weights += _weights(_read(row, _starts(SPAN) + first, COUNT), floor, how)
    return tl.sum(weights, 1)


@triton.jit
def _survey(row: tl.tensor, least: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr) -> tuple[tl.tensor, ...]:
    """How many logits reach `least`, the smallest of them, and the largest of the others."""
    count = tl.zeros((_SPANS, _STRIDE), tl.float32)
    above, below = count + _INFINITY, count - _INFINITY
    for first in tl.range(0, SPAN, _STRIDE, loop_unroll_factor=min(SPAN // _STRIDE, 16)):
        logits = _read(row, _starts(SPAN) + first, COUNT)
        count = tl.where(logits >= least, count + 1, count)
        above = tl.where(logits >= least, tl.minimum(above, logits), above)
        below = tl.where(logits >= least, below, tl.maximum(below, logits))
    return tl.sum(count), tl.min(above), tl.max(below)


@triton.jit
def _top_k_floor(
    row: tl.tensor, top_k: tl.tensor, high: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """The k-th largest logit lies from `low` to `high`, and `floor` is the next one below `low`."""
    _, low, floor = _survey(row, -3e38, COUNT, SPAN)
    while low < high:
        middle = 0.5 * low + 0.5 * high
        count, above, below = _survey(row, tl.where(middle > low, middle, high), COUNT, SPAN)
        low, floor = tl.where(count >= top_k, above, low), tl.where(count >= top_k, below, floor)
        high = tl.where(count > top_k, high, below)
    return floor


@triton.jit
def _falls_to(weights: tl.tensor, point: tl.tensor) -> tl.tensor:
    """The last one of any weight that starts at or before `point`. So rounding cannot pick one that is not kept."""
    reached = (weights > 0) & (tl.cumsum(weights) <= point + weights)
    return tl.max(tl.where(reached, tl.arange(0, weights.shape[0]), 0))


@triton.jit
def sample_kernel(
    logits: tl.tensor,
    logits_stride: int,
    settings: tl.tensor,
    settings_stride: int,
    draws: tl.tensor,
    out: tl.tensor,
    COUNT: tl.constexpr,
    SPAN: tl.constexpr,
    WHOLE_SPAN: tl.constexpr,  # the next power of two
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    index = tl.program_id(0)
    row, settings = logits + index.to(tl.int64) * logits_stride, settings + index
    temperature, top_k = tl.load(settings), tl.load(settings + settings_stride)
    top_p, draw = tl.load(settings + 2 * settings_stride), (tl.load(draws + index) * _DRAWS).to(tl.int32)
    take_turn(CHAINED)

    tops, firsts = tl.full((_SPANS, _STRIDE), -_INFINITY, tl.float32), tl.zeros((_SPANS, _STRIDE), tl.int32)
    for first in tl.range(0, SPAN, _STRIDE, loop_unroll_factor=min(SPAN // _STRIDE, 16)):
        some = _read(row, _starts(SPAN) + first, COUNT)
        tops, firsts = tl.maximum(tops, some), tl.where(some > tops, first, firsts)
    top = tl.max(tops)
    token = tl.minimum(tl.min(tl.where(tops == top, _starts(SPAN) + firsts, COUNT)), COUNT - 1)

    if temperature > 0:
        how, floor = (top, LOG2_E / tl.maximum(temperature, 1e-30)), tl.full((), -_INFINITY, tl.float32)
        if top_k < COUNT:
            floor = _top_k_floor(row, top_k, top, COUNT, SPAN)
        spans = _span_weights(row, floor, how, COUNT, SPAN)
        weight = tl.sum(spans)
        enough = top_p * weight
        while (weight >= enough) & (weight > 0):
            point = weight * draw / _DRAWS
            span, places = _falls_to(spans, point), tl.arange(0, WHOLE_SPAN)
            point = tl.maximum(point - tl.sum(tl.where(tl.arange(0, _SPANS) < span, spans, 0.0)), 0.0)
            weights = _weights(_read(row, span * SPAN + places, COUNT), floor, how)
            token = span * SPAN + _falls_to(tl.where(places < SPAN, weights, 0.0), point)
            weight, draw = 0.0, (draw * _REDRAW + 1) & (_DRAWS - 1)
            if top_p < 1:
                floor = tl.load(row + token)
                spans = _span_weights(row, floor, how, COUNT, SPAN)
                weight = tl.sum(spans)
    tl.store(out + index, token)


def sample(context: Context, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
    """Rows of `logits` are read up to the next multiple of 16."""
    rows, count = logits.shape
    span = triton.cdiv(count, _SPANS.value * _STRIDE.value) * _STRIDE.value
    arguments = (logits, logits.stride(0), settings, settings.stride(0), draws, out)
    launch_chained(context, sample_kernel, (rows,), *arguments, count, span, triton.next_power_of_2(span), num_warps=32)
