"""The first two of attention's three steps as an op: a batched product, and a softmax.

The scores between them are float32. Released GPT-2's reach 280, where bfloat16 has steps of 2.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop.functional.arguments import wide
from hotloop.functional.devices import kernels_for
from hotloop.functional.operators import operator
from hotloop.functional.products import product_gradients, stacked
from hotloop.runtime.shapes import MAX_KEYS

_SCORES_A_STRIP = 2**26  # at least, so that what a strip leaves out is worth its launch


def _strips(q: Tensor, k: Tensor, scores: Tensor, causal: bool) -> list[tuple[Tensor, Tensor, Tensor]]:
    """Writing the scores bounds their product. So causal ones are made in strips of rows that stop at the diagonal."""
    queries, count = scores.shape[1], min(scores.numel() // _SCORES_A_STRIP, 4)
    if not causal or count < 2:
        return [(q, k, scores)]
    rows = -(-queries // (128 * count)) * 128  # whole tiles, which also cover all that the softmax reads
    spans = [(slice(top, top + rows), slice(top + rows)) for top in range(0, queries, rows)]
    return [(q[:, own], k[:, :, seen], scores[:, own, seen]) for own, seen in spans]


@operator("attention_weights")
def attention_weights(q: Tensor, k: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """(batch, heads, queries, keys), which is the mask's shape too. A query that sees no key gets zeros."""
    weights = _empty_weights(q, k)
    scores = q.new_empty(weights.shape, dtype=wide(q.dtype))
    if k.shape[2] <= MAX_KEYS and (kernels := kernels_for(q, k)):
        for a, b, out in _strips(stacked(q), stacked(k, flip=True), stacked(scores), causal):
            kernels.product(a, b, None, 1.0, 0.0, out)
        kernels.softmax(scores, mask, scale, causal, weights)
        return weights
    torch.bmm(stacked(q).to(scores.dtype), stacked(k, flip=True).to(scores.dtype), out=stacked(scores)).mul_(scale)
    if mask is not None:
        scores = scores.add_(mask) if mask.is_floating_point() else scores.masked_fill_(~mask, -torch.inf)
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool, device=q.device).triu_(1), -torch.inf)
    return weights.copy_(scores.softmax(3)).masked_fill_(scores.isneginf().all(3, keepdim=True), 0)


@operator("softmax_backward")
def _score_gradient(d_weights: Tensor, weights: Tensor, causal: bool) -> Tensor:
    d_scores = weights.new_empty(weights.shape)
    if weights.shape[3] <= MAX_KEYS and (kernels := kernels_for(weights)):
        kernels.softmax_backward(d_weights, weights, causal, d_scores)
        return d_scores
    d, w = (x.to(wide(x.dtype)) for x in (d_weights, weights))
    return d_scores.copy_(w * (d - (w * d).sum(3, keepdim=True)))


def _empty_weights(q: Tensor, k: Tensor, *_: Any) -> Tensor:
    return q.new_empty(*q.shape[:3], k.shape[2])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2], output)
    ctx.causal, ctx.scale = inputs[3:]


def _backward(ctx: Any, d_weights: Tensor) -> tuple[Tensor | None, ...]:
    (q, k, weights), wanted = ctx.saved_tensors, ctx.needs_input_grad
    d_scores = _score_gradient(d_weights, weights, ctx.causal)
    return (
        *product_gradients(d_scores, q, k, False, True, ctx.scale, wanted),
        d_scores if wanted[2] else None,
        None,
        None,
    )


attention_weights.register_fake(_empty_weights)
_score_gradient.register_fake(lambda d_weights, weights, causal: weights.new_empty(weights.shape))
attention_weights.register_autograd(_backward, setup_context=_setup)
