"""From PyTorch's conventions to the launchers that training uses. Arguments are checked, and no tensor is empty."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from hotloop.functional.arguments import end_to_end
from hotloop.functional.tape import taped
from hotloop.kernels import elementwise, embedding, layer_norm
from hotloop.kernels.attention import launch as attention
from hotloop.kernels.attention.problem import Attention
from hotloop.kernels.attention.weights import softmax, softmax_backward
from hotloop.kernels.dropout import mask_key
from hotloop.kernels.gemm import epilogues
from hotloop.kernels.gemm.matmul import matmul
from hotloop.kernels.ids import checked_targets
from hotloop.kernels.slope import times_slope
from hotloop.kernels.sorting import sort_ids
from hotloop.kernels.sums import add_partials
from hotloop.kernels.tiles import is_aligned
from hotloop.ops.fused import FusedOps
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout


def _dense(matrices: Tensor) -> Tensor:
    """Products read rows or columns at any distance, but one of the two must be unbroken."""
    return matrices if 1 in matrices.stride()[-2:] else matrices.contiguous()


def _flat(vector: Tensor | None) -> Tensor | None:
    return None if vector is None else vector.contiguous()


def _by_head(x: Tensor, interleaved: bool) -> Tensor:
    x = end_to_end(x, interleaved)
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


class Kernels:
    def __init__(self, context: Context) -> None:
        self.context, self.ops = context, FusedOps(context)

    def _elementwise(self, function: Any, sources: list[Tensor], dtype: torch.dtype, *arguments: Any) -> Tensor:
        out = self.context.empty(*sources[0].shape, dtype=dtype)
        return elementwise.elementwise(self.context, function, [x.contiguous() for x in sources], out, *arguments)

    @taped
    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self._elementwise(elementwise.copy, [x], dtype)

    @taped
    def add(self, x: Tensor, other: Tensor, alpha: float) -> Tensor:
        return self._elementwise(elementwise.add, [x, other], torch.promote_types(x.dtype, other.dtype), alpha)

    @taped
    def times(self, x: Tensor, factor: Tensor) -> Tensor:
        return self._elementwise(elementwise.times, [x], x.dtype, factor)

    @taped
    def gelu(self, exact: bool, x: Tensor, *d_out: Tensor) -> Tensor:
        return self._elementwise(elementwise.gelu, [x, *d_out], x.dtype, tl.constexpr(exact))

    @taped
    def dropout(self, x: Tensor, state: Tensor, rate: float) -> Tensor:
        return self._elementwise(elementwise.drop, [x], x.dtype, mask_key(Dropout(rate, state)))

    @taped
    def embedding(self, ids: Tensor, table: Tensor) -> Tensor:
        return embedding.embed(self.context, ids.contiguous(), None, table.contiguous(), None, table.dtype, check=True)

    @taped
    def embedding_backward(self, d_out: Tensor, ids: Tensor, rows: int) -> Tensor:
        d_table = self.context.empty(rows, d_out.shape[1], dtype=d_out.dtype)
        ordered = sort_ids(self.context, ids.contiguous())
        embedding.embed_backward(self.context, d_out.contiguous(), ordered, d_table, accumulate=False)
        return d_table

    @taped
    def layer_norm(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, out: Tensor) -> Tensor:
        return layer_norm.add_norm(
            self.context, None, x.contiguous(), None, None, _flat(weight), _flat(bias), eps, out
        )[1]

    @taped
    def layer_norm_backward(
        self, d_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None, d_x: Tensor, *sums: Tensor
    ) -> None:
        partials = layer_norm.add_norm_backward(
            self.context, d_out.contiguous(), None, x.contiguous(), moments, _flat(weight), None, len(sums), d_x, d_x
        )
        add_partials(self.context, partials, sums, accumulate=False)

    @taped
    def product(self, a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float, out: Tensor) -> None:
        operands = (self.context, _dense(a), _dense(b), out)
        if c is not None:
            matmul(*operands, epilogues.BLEND, alpha, beta, extra=c if c.stride(2) == 1 else c.contiguous())
        elif alpha != 1:
            matmul(*operands, epilogues.SCALED, alpha)
        else:
            matmul(*operands)

    @taped
    def linear_gelu(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool, out: Tensor, slope: Tensor | None
    ) -> None:
        epilogue = epilogues.gelu(exact, slope is not None)
        matmul(self.context, _dense(x), _dense(weight).T, out, epilogue, _flat(bias), extra=slope)

    @taped
    def linear_gelu_backward(self, d_out: Tensor, slope: Tensor, d_before: Tensor, d_bias: Tensor) -> None:
        partials = times_slope(self.context, d_out.contiguous(), slope.contiguous(), d_before)
        add_partials(self.context, partials[None], [d_bias], accumulate=False)

    @taped
    def targets(self, given: Tensor, limit: int, ignored: int) -> Tensor:
        return checked_targets(self.context, given.contiguous(), limit, ignored)

    @taped
    def softmax(self, scores: Tensor, mask: Tensor | None, factor: float, causal: bool, out: Tensor) -> None:
        softmax(self.context, scores, mask, factor, causal, out)

    @taped
    def softmax_backward(self, d_weights: Tensor, weights: Tensor, causal: bool, d_scores: Tensor) -> None:
        softmax_backward(self.context, d_weights.contiguous(), weights.contiguous(), causal, d_scores)

    def _attended(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, log_sums: Tensor, state: Tensor | None,
        rate: float, causal: bool, factor: float, interleaved: bool,
    ) -> attention.Attended:  # fmt: skip
        batch, queries, keys, dropout = len(q), q.shape[2], k.shape[2], None if state is None else Dropout(rate, state)
        q, k, v, out = (_by_head(x, interleaved) for x in (q, k, v, out))
        problem = Attention(q.shape[1], len(q), fp8=False, dtype=q.dtype)
        version = problem.version(self.context, q.shape[2], dropout) if causal and queries == keys else "triton"
        packing = attention.pack_evenly(self.context, batch, queries, keys, causal, version)
        return attention.Attended(q, k, v, out, log_sums, packing, factor, dropout, version)

    @taped
    def attention(self, *shared: Any) -> None:
        """`shared` are the arguments of `_attended`."""
        attention.forward(self.context, self._attended(*shared))

    @taped
    def attention_backward(self, d_out: Tensor, d_qkv: Tensor, *shared: Any) -> None:
        attention.backward(self.context, self._attended(*shared), _by_head(d_out, shared[-1]), (d_qkv, None, None))
