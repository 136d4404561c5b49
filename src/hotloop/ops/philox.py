"""Dropout masks in plain PyTorch, bit for bit those of `kernels/dropout.py`."""

import torch
from torch import Tensor

from hotloop.runtime.random import PHILOX_ROUNDS, Dropout

_LOW = 0xFFFFFFFF


def philox(seed: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor) -> tuple[Tensor, ...]:
    """Philox-4x32 on int64 tensors that hold 32-bit words. The counter's four words broadcast."""
    low_key, high_key = seed, seed >> 32
    for _ in range(PHILOX_ROUNDS):
        # Products may wrap past the sign bit, and words carry rubbish above bit 31: the masks take care of both.
        first, second = (a & _LOW) * 0xD2511F53, (c & _LOW) * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low_key, second, (first >> 32) ^ d ^ high_key, first
        low_key, high_key = low_key + 0x9E3779B9, high_key + 0xBB67AE85
    return a, b, c, d


def kept(dropout: Dropout, tokens: Tensor, heads: Tensor, first_columns: Tensor, columns: int) -> Tensor:
    """Which elements survive. The three index tensors broadcast, and the result has one more axis, of `columns`."""
    groups = first_columns[..., None] // 8 + torch.arange((columns + 14) // 8, device=tokens.device)
    seed, offset = dropout.state
    words = philox(seed, groups, dropout.first_token + tokens[..., None], heads[..., None], offset)
    halves = [(word >> shift) & 0xFFFF >= dropout.threshold for word in words for shift in (0, 16)]
    survivors = torch.stack(halves, dim=-1).flatten(-2)
    wanted = first_columns[..., None] % 8 + torch.arange(columns, device=tokens.device)
    return survivors.gather(-1, wanted.expand(*survivors.shape[:-1], columns))


def drop(x: Tensor, dropout: Dropout | None) -> Tensor:
    """Dropout on (tokens, width). It is its own backward."""
    if dropout is None:
        return x
    tokens = torch.arange(len(x), device=x.device)
    zero = tokens.new_zeros(())
    return x * kept(dropout, tokens, zero, zero, x.shape[1]) * dropout.gain
