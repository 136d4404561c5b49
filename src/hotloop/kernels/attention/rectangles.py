"""Who sees whom in a batch of equally long sequences, causal or not. Queries and keys may differ in length.

The sequences lie end to end, so each token meets one unbroken range of the others. That takes only arithmetic. `walk`
and `masked` do for the portable kernels what their namesakes in `spans.py` do.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from hotloop.kernels.attention.spans import BLOCK, EARLIER, HIDDEN
from hotloop.runtime.shapes import padded_tokens

Sight: TypeAlias = tl.tuple  # a `Rectangles`, inside a kernel


class Rectangles(NamedTuple):
    own: int  # the length of the sequences whose tokens a kernel owns
    other: int  # and of those that it streams
    count: int  # of the owned tokens
    padded: int  # of the queries
    causal: tl.constexpr  # whether query i sees only keys 0 to i


def rectangles(batch: int, queries: int, keys: int, causal: bool) -> tuple[Rectangles, ...]:
    """For the three kernels: forward, dQ, and dK with dV."""
    shared = padded_tokens(batch * queries), tl.constexpr(causal)
    of_queries = Rectangles(queries, keys, batch * queries, *shared)
    return of_queries, of_queries, Rectangles(keys, queries, batch * keys, *shared)


@triton.jit
def walk(sight: Sight, block: int, WAY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    tokens = tl.minimum(block * BLOCK + tl.arange(0, BLOCK), sight.count - 1)  # padding sees what the last token sees
    low, position = tokens // sight.own * sight.other, tokens % sight.own
    high = low + sight.other - 1
    if sight.causal and WAY == EARLIER:
        high = tl.minimum(high, low + position)
    elif sight.causal:
        low += position
    first, last = tl.min(low) // BLOCK, tl.max(high) // BLOCK
    origin = (last if WAY == EARLIER else first) * BLOCK
    return origin, last - first + 1, (origin, low, high, tl.max(low), tl.min(high))


@triton.jit
def masked(scores: tl.tensor, step: int, span: tl.tuple, WAY: tl.constexpr) -> tl.tensor:
    origin, low, high, shared_low, shared_high = span
    at = origin + WAY * step * BLOCK
    if (at < shared_low) | (at + BLOCK - 1 > shared_high):
        columns = at + tl.arange(0, BLOCK)[None, :]
        scores = tl.where((low[:, None] <= columns) & (columns <= high[:, None]), scores, HIDDEN)
    return scores
