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
    """The four words for each token and group, which broadcast. Triton's own takes two instructions for a product."""
    a, b = tl.broadcast(groups.to(tl.uint32), (_first_token(key) + tokens).to(tl.uint32))
    c, d = tl.full(a.shape, head, tl.uint32), tl.load(key.state + 1).to(tl.uint32)
    seed = tl.load(key.state)
    low_key, high_key = seed.to(tl.uint32), (seed >> 32).to(tl.uint32)
    for _ in tl.static_range(_ROUNDS):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, c = (second >> 32).to(tl.uint32) ^ b ^ low_key, (first >> 32).to(tl.uint32) ^ d ^ high_key
        b, d = second.to(tl.uint32), first.to(tl.uint32)
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


@triton.jit
def factors(key: MaskKey, tokens: tl.tensor, COLUMNS: tl.constexpr) -> tl.tensor:
    """What dropout multiplies by, (len(tokens), COLUMNS): its gain, or zero."""
    a, b, c, d = _philox(key, tokens[:, None], 0, tl.arange(0, COLUMNS // 8)[None, :])
    words = tl.join(tl.join(a, c), tl.join(b, d))  # the last two axes hold a, b, c, d in this order
    draws = tl.join(words & 0xFFFF, words >> 16).reshape(tokens.shape[0], COLUMNS)
    return tl.where(draws >= key.threshold, key.gain, 0.0)


@triton.jit
def _kept_groups(key: MaskKey, queries: tl.tensor, head: tl.tensor, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The tensor cores spread a group's eight columns over four threads.

    So each thread draws for 32 columns of one row, and hands them round as the bits of one word.
    """
    group = tl.arange(0, 4)[:, None, None]
    words = _philox(key, queries[None, :, None], head, first // 8 + group + 4 * tl.arange(0, KEYS // 32)[None, None, :])
    byte = tl.zeros(words[0].shape, tl.uint32)
    for index in tl.static_range(8):
        on_top = words[index // 2] if index % 2 else words[index // 2] << 16
        byte = tl.where(on_top >= tl.cast(key.threshold, tl.uint32) << 16, byte | 1 << index, byte)
    bits = tl.sum(byte << 8 * group.to(tl.uint32), 0)
    spread = tl.broadcast_to(bits[:, :, None], (queries.shape[0], KEYS // 32, 32)).reshape(queries.shape[0], KEYS)
    return spread & (1 << tl.arange(0, KEYS) % 32).to(tl.uint32)[None, :] != 0


@triton.jit
def pair_factors(key: MaskKey, queries: tl.tensor, head: tl.tensor, first: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The same for attention weights. Their columns are tokens too, and so count from the start of the whole batch."""
    if key.whole_groups:
        survivors = _kept_groups(key, queries, head, _first_token(key) + first, KEYS)
    else:  # tiles cut through the groups: one call an element
        columns = _first_token(key) + first + tl.arange(0, KEYS)[None, :]
        a, b, c, d = _philox(key, queries[:, None], head, columns // 8)
        lane = columns % 8
        word = tl.where(lane < 4, tl.where(lane < 2, a, b), tl.where(lane < 6, c, d))
        survivors = tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16) >= key.threshold
    return tl.where(survivors, key.gain, 0.0)


def mask_key(dropout: Dropout | None) -> MaskKey:
    if dropout is None:
        return None
    return _MaskKey(dropout.state, dropout.first_token, dropout.threshold, dropout.gain, tl.constexpr(dropout.aligned))
