"""Dropout masks, computed from Philox wherever they are needed and never stored.

One Philox call gives 128 bits: a 16-bit draw for each of eight neighbouring columns. Its counter is (column // 8,
the token's index in the whole batch, head, offset), so a mask depends on no tile size and no micro-batch.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.random import PHILOX_ROUNDS, Dropout

_ROUNDS = tl.constexpr(PHILOX_ROUNDS)

MaskKey: TypeAlias = tl.tuple  # what `mask_key` makes


class _MaskKey(NamedTuple):
    state: Tensor
    first_token: Tensor | int
    threshold: int
    gain: float
    whole_groups: tl.constexpr  # whether the micro-batch starts on a multiple of eight


@triton.jit
def _first_token(key: MaskKey) -> tl.tensor:
    return tl.load(key.first_token) if key.first_token.dtype.is_ptr() else key.first_token


@triton.jit
def _philox(key: MaskKey, tokens: tl.tensor, head: tl.tensor, groups: tl.tensor) -> tuple[tl.tensor, ...]:
    groups, tokens = tl.broadcast(groups[None, :], _first_token(key) + tokens[:, None])
    offset = tl.load(key.state + 1).to(tl.int32)
    return tl.philox(tl.load(key.state), groups, tokens, tl.cast(head, tl.int32), offset, _ROUNDS)


@triton.jit
def kept(key: MaskKey, tokens: tl.tensor, head: tl.tensor, first: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """Which elements survive, (len(tokens), COLUMNS), from column `first` on. That is a multiple of eight."""
    a, b, c, d = _philox(key, tokens, head, first // 8 + tl.arange(0, COLUMNS // 8))
    words = tl.join(tl.join(a, c), tl.join(b, d))  # the last two axes hold a, b, c, d in this order
    draws = tl.join(words & 0xFFFF, words >> 16)
    return draws.reshape(tokens.shape[0], COLUMNS) >= key.threshold


@triton.jit
def kept_pairs(key: MaskKey, queries: tl.tensor, head: tl.tensor, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The same for attention weights. Their columns are tokens too, and so count from the start of the whole batch."""
    if key.whole_groups:
        survivors = kept(key, queries, head, _first_token(key) + first, KEYS)
    else:  # tiles cut through the groups: one call an element
        columns = _first_token(key) + first + tl.arange(0, KEYS)
        a, b, c, d = _philox(key, queries, head, columns // 8)
        lane = columns[None, :] % 8
        word = tl.where(lane < 4, tl.where(lane < 2, a, b), tl.where(lane < 6, c, d))
        survivors = tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16) >= key.threshold
    return survivors


def mask_key(dropout: Dropout | None) -> MaskKey:
    if dropout is None:
        return None
    return _MaskKey(dropout.state, dropout.first_token, dropout.threshold, dropout.gain, tl.constexpr(dropout.aligned))
