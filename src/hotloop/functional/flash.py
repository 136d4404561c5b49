"""Fused attention as an op, on (batch, heads, length, size).

Results are laid out as the queries are. `interleaved` means (batch, length, heads, size) in memory, which is what a
linear layer writes and reads, so a model needs no copies around the op.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop.functional.arguments import end_to_end, wide
from hotloop.functional.devices import kernels_for
from hotloop.functional.operators import operator
from hotloop.runtime.shapes import padded_tokens

_ON_CPU = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_ON_CPU_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@operator("attention")
def flash_attention(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor | None, rate: float, causal: bool, scale: float, interleaved: bool
) -> tuple[Tensor, Tensor]:
    """The result, and the logarithms of the softmax's denominators, in whatever order backward wants them."""
    out, log_sums = _empty_results(q, k, v, state, rate, causal, scale, interleaved)
    if kernels := kernels_for(q):
        kernels.attention(q, k, v, out, log_sums, state, rate, causal, scale, interleaved)
    else:
        mixed, sums = _ON_CPU(*(x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v)), 0.0, causal, scale=scale)
        out.copy_(mixed)
        _leading(log_sums.zero_(), q).copy_(sums)
    return out, log_sums


@operator("attention_backward")
def _gradients(
    d_out: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, state: Tensor | None,
    rate: float, causal: bool, scale: float, interleaved: bool,
) -> Tensor:  # fmt: skip
    """All three in one array, which `_apart` takes apart."""
    d_qkv = _empty_gradients(q, k, interleaved)
    d_out = d_out if d_out.stride() == out.stride() else torch.empty_like(out).copy_(d_out)
    if q.shape != k.shape:
        d_qkv.zero_()  # the shorter ones leave a gap
    if kernels := kernels_for(q):
        kernels.attention_backward(d_out, d_qkv, q, k, v, out, log_sums, state, rate, causal, scale, interleaved)
    else:
        dense = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
        gradients = _ON_CPU_BACKWARD(d_out, *dense, out, _leading(log_sums, q), 0.0, causal, scale=scale)
        for part, gradient in zip(d_qkv.chunk(3), gradients, strict=True):
            laid = end_to_end(gradient, interleaved)
            part[:, : laid.shape[1]] = laid
    return d_qkv


def _leading(log_sums: Tensor, q: Tensor) -> Tensor:
    return log_sums.view(-1)[: q.shape[:3].numel()].view(q.shape[:3])


def _empty_results(q: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    (batch, heads, length, size), interleaved = q.shape, rest[-1]
    strides = (length * heads * size, *((size, heads * size) if interleaved else (length * size, size)), 1)
    return q.new_empty_strided(q.shape, strides), q.new_empty(heads, padded_tokens(batch * length), dtype=wide(q.dtype))


def _empty_gradients(q: Tensor, k: Tensor, interleaved: bool) -> Tensor:
    """(3 * heads, tokens, size), as the kernels write it."""
    count, tokens, size = 3 * q.shape[1], q.shape[0] * torch.sym_max(q.shape[2], k.shape[2]), q.shape[3]
    return q.new_empty_strided(
        (count, tokens, size), (size, count * size, 1) if interleaved else (tokens * size, size, 1)
    )


def _apart(d_qkv: Tensor, q: Tensor, k: Tensor, interleaved: bool) -> list[Tensor]:
    if q.shape == k.shape:  # the usual case, in fewer calls
        batch, heads, length, size = q.shape
        whole = d_qkv.view(3, heads, batch, length, size).transpose(1, 2) if interleaved else d_qkv.view(3, *q.shape)
        return list(whole.unbind())
    parts = []
    for part, (batch, heads, length, size) in zip(d_qkv.chunk(3), (q.shape, k.shape, k.shape), strict=True):
        used = part[:, : batch * length]
        parts.append(
            used.view(heads, batch, length, size).transpose(0, 1)
            if interleaved
            else used.reshape(batch, heads, length, size)
        )
    return parts


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, inputs[3])
    ctx.how = inputs[4:]
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 8
    saved = ctx.saved_tensors
    return *_apart(_gradients(d_out, *saved, *ctx.how), saved[0], saved[1], ctx.how[-1]), *[None] * 5


flash_attention.register_fake(_empty_results)
_gradients.register_fake(lambda d_out, q, k, *rest: _empty_gradients(q, k, rest[-1]))
flash_attention.register_autograd(_backward, setup_context=_setup)
