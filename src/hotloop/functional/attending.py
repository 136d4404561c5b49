"""`attention`: its arguments, and the choice between the fused kernels (`flash.py`) and three steps (`weighing.py`)."""

import math
from typing import Literal, overload

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.functional.arguments import FLOATS, as_rate, broadcast, check, flag, given, number, operands, wrong_shapes
from hotloop.functional.devices import NARROW, largest_head, note
from hotloop.functional.flash import flash_attention
from hotloop.functional.pointwise import draw_state, dropout
from hotloop.functional.products import product
from hotloop.functional.weighing import attention_weights
from hotloop.runtime.shapes import MAX_KEYS, MAX_TOKENS


@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., scale: float | None = ..., enable_gqa: bool = ..., *, need_weights: Literal[False] = ...,
) -> Tensor: ...  # fmt: skip
@overload
def attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = ..., dropout_p: float = ...,
    is_causal: bool = ..., scale: float | None = ..., enable_gqa: bool = ..., *, need_weights: Literal[True],
) -> tuple[Tensor, Tensor]: ...  # fmt: skip
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    need_weights: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """As `F.scaled_dot_product_attention`, on (..., heads, length, size).

    With `need_weights` it also returns the weights, (..., heads, queries, keys), after any dropout. That, or a mask,
    makes it run in three steps, whose memory grows with queries * keys.
    """
    q, k, v = operands("attention", query=query, key=key, value=value)
    check("attention", (torch.bool, *FLOATS), q, **given(attn_mask=attn_mask))
    dropout_p = as_rate("attention", "dropout_p", dropout_p)
    is_causal = flag("attention", "is_causal", is_causal)
    if enable_gqa and min(q.dim(), k.dim(), v.dim()) > 2:
        k, v = [x.repeat_interleave(max(1, q.shape[-3] // max(1, x.shape[-3])), -3) for x in (k, v)]
    batch = broadcast(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    if min(q.dim(), k.dim(), v.dim()) < 2 or batch is None or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        rule = "query must be (..., queries, size), key (..., keys, size) and value (..., keys, any size)"
        raise wrong_shapes("attention", rule, query=query, key=key, value=value)
    scores = (*batch, q.shape[-2], k.shape[-2])
    if attn_mask is not None and broadcast(attn_mask.shape, scores) != scores:
        raise wrong_shapes("attention", f"attn_mask must broadcast to {scores}", attn_mask=attn_mask)

    scale = max(1, q.shape[-1]) ** -0.5 if scale is None else number("attention", "scale", scale)
    q, k, v = [_four_axes(x, batch) for x in (q, k, v)]
    if attn_mask is None and not need_weights and dropout_p < 1:
        return _with_axes(_fused(q, k, v, dropout_p, is_causal, scale), batch)
    if k.shape[2] > MAX_KEYS:
        note(q.device, "attention", f"the softmax kernel takes up to {MAX_KEYS} keys")
    q, k, v = [x.flatten(0, 1).unflatten(0, x.shape[:2]) for x in (q, k, v)]  # if that copies, backward need not
    mask = None if attn_mask is None else _four_axes(attn_mask.expand(scores), batch)
    weights = dropout(attention_weights(q, k, mask, is_causal, scale), dropout_p)
    out = _with_axes(product(weights, v, False, False, 1.0, 0.0, None), batch)
    return (out, _with_axes(weights, batch)) if need_weights else out


def _four_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if x.dim() == 4 and x.shape[:-2] == batch:
        return x
    return x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch[:-1]), math.prod(batch[-1:]), *x.shape[-2:])


def _with_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    return x if len(batch) == 2 else x.reshape(*batch, *x.shape[-2:])


def _fused(q: Tensor, k: Tensor, v: Tensor, rate: float, causal: bool, scale: float) -> Tensor:
    size, largest = -(-max(q.shape[3], v.shape[3]) // 8) * 8, largest_head(q.device)
    if not (q.numel() and k.numel() and v.numel()):
        return attention(q, k, v, scale=scale, need_weights=True)[0]
    if largest:
        covered = q.dtype in NARROW and size <= largest and q.shape[0] * max(q.shape[2], k.shape[2]) <= MAX_TOKENS
    else:
        covered = q.is_cpu and not rate
    if not covered:
        note(
            q.device, "attention", f"the kernels take bf16 and fp16, head sizes up to {largest} and {MAX_TOKENS} tokens"
        )
        return F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=causal, scale=scale)
    if scale <= 0:  # the kernels take the maximum before they scale
        q, scale = q * scale, 1.0
    q, k, values = [x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (q, k, v)]
    state = draw_state(q.device) if rate else None
    out: Tensor = flash_attention(q, k, values, state, rate, causal, scale, bool(q.stride(1) < q.stride(2)))[0]
    return out if v.shape[3] == size else out[..., : v.shape[3]]
