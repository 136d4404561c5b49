"""Every op on hotloop's kernels.

Parameter gradients are not needed until the update, so their products and sums go to the side stream, where they fill
the multiprocessors that the main chain leaves idle.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from hotloop import kernels
from hotloop.kernels import embedding, layer_norm, loss, optimizer
from hotloop.kernels.attention import launch as attention
from hotloop.kernels.gemm.epilogues import ADD, BIAS, GELU_EXACT, GELU_TANH, PLAIN, TIMES_SLOPE
from hotloop.kernels.gemm.matmul import matmul
from hotloop.kernels.sums import add_partials
from hotloop.ops.protocol import AdamW, Affine, Saved, Stream, StreamGradient, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout
from hotloop.runtime.tuner import Tuner

LOGITS_AT_ONCE = 16384 * 51200
ASIDE_TOKENS = 8192


class FusedOps:
    dtype = torch.bfloat16
    name = "hotloop's kernels"

    def __init__(self, context: Context) -> None:
        self.context = context

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        context = self.context
        Tuner(context, Path(kernels.__file__).parent.rglob("*.py")).prepare(lambda: [work() for work in works])
        if context.checked:
            return list(works)
        torch.cuda.empty_cache()  # the workspace cannot use what the rehearsal left in the allocator
        return [context.graph(work) for work in works]

    def _activation(self, tokens: int, width: int) -> Tensor:
        return self.context.empty(tokens, width, dtype=self.dtype)

    def _store_sums(self, partials: Tensor, weights: list[Weight]) -> None:
        with self.context.aside(partials):
            add_partials(self.context, partials, [weight.gradient for weight in weights], weights[0].accumulate)

    def _store_weight_gradient(self, d_out: Tensor, x: Tensor, weight: Weight) -> None:
        from contextlib import nullcontext

        with self.context.aside(x, d_out) if len(x) <= ASIDE_TOKENS else nullcontext():
            matmul(self.context, x.T, d_out, weight.gradient, ADD if weight.accumulate else PLAIN)

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor:
        return embedding.embed(self.context, tokens, positions, token_table.master, position_table.master, self.dtype)

    def embed_backward(
        self, d_out: Tensor, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight
    ) -> None:
        with self.context.aside(d_out):
            if not position_table.accumulate:
                position_table.gradient.zero_()
            embedding.embed_backward(self.context, d_out, *positions.sort(stable=True), position_table.gradient)
        embedding.embed_backward(self.context, d_out, *tokens.sort(stable=True), token_table.gradient)

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float) -> tuple[Tensor, Tensor, Saved]:
        total, normed, moments = layer_norm.add_norm(
            self.context, stream.residual, stream.branch, stream.bias.master if stream.bias else None, stream.dropout,
            norm.weight.master, norm.bias.master if norm.bias else None, epsilon,
        )  # fmt: skip
        return total, normed, (total, moments, norm, stream.bias, stream.dropout)

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        total, moments, layer, branch_bias, dropout = saved
        weights = [weight for weight in (layer.weight, layer.bias, branch_bias) if weight]
        d_residual, d_branch, partials = layer_norm.add_norm_backward(
            self.context, d_normed, d_sum, total, moments, layer.weight.master, dropout, len(weights)
        )
        self._store_sums(partials, weights)
        return StreamGradient(d_residual, d_branch)

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        out = self._activation(len(x), weight.working.shape[1])
        if bias:
            matmul(self.context, x, weight.working, out, BIAS, bias.working)
        else:
            matmul(self.context, x, weight.working, out)
        return out

    def linear_backward(self, d_out: Tensor, x: Tensor, weight: Weight) -> Tensor:
        self._store_weight_gradient(d_out, x, weight)
        d_x = self._activation(*x.shape)
        matmul(self.context, d_out, weight.working.T, d_x)
        return d_x

    def linear_gelu(self, x: Tensor, layer: Affine, exact: bool) -> tuple[Tensor, Saved]:
        weight, bias = layer.weight.working, layer.bias.working if layer.bias else None
        out, slope = (self._activation(len(x), weight.shape[1]) for _ in range(2))
        matmul(self.context, x, weight, out, GELU_EXACT if exact else GELU_TANH, bias, extra=slope)
        return out, (slope, layer.bias)

    def linear_backward_gelu(self, d_out: Tensor, x: Tensor, weight: Weight, saved: Saved) -> Tensor:
        slope, bias = saved
        self._store_weight_gradient(d_out, x, weight)
        d_before = self._activation(*x.shape)
        partials = matmul(self.context, d_out, weight.working.T, d_before, TIMES_SLOPE, extra=slope)
        if bias and partials is not None:
            self._store_sums(partials[None], [bias])
        return d_before

    def pack(self, positions: Tensor) -> Saved:
        return attention.Packing(positions)

    def attention(self, qkv: Tensor, packing: Saved, heads: int, dropout: Dropout | None) -> tuple[Tensor, Saved]:
        out, log_sums = attention.attention(self.context, qkv, packing, heads, dropout)
        return out, (qkv, packing, dropout, out, log_sums)

    def attention_backward(self, d_out: Tensor, saved: Saved, bias: Weight | None) -> Tensor:
        d_qkv, partials = attention.attention_backward(self.context, d_out, *saved, column_sums=bias is not None)
        if bias and partials is not None:
            self._store_sums(partials[None], [bias])
        return d_qkv

    def _chunks(self, tokens: int, table: Weight) -> list[slice]:
        """Equal runs of tokens, few enough at a time to bound the memory that their logits take."""
        count = -(-tokens * len(table.working) // LOGITS_AT_ONCE)
        size = -(-tokens // (128 * count)) * 128
        return [slice(first, first + size) for first in range(0, tokens, size)]

    def head_loss(self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        losses = self.context.empty(len(x))
        for rows in self._chunks(len(x), table):
            loss.cross_entropy(self.context, x[rows], table.working, vocabulary, targets[rows], losses[rows], None)
        return losses

    def head_loss_backward(
        self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        context = self.context
        losses, d_x = context.empty(len(x)), self._activation(*x.shape)
        for rows in self._chunks(len(x), table):
            odds, factors, scaled_x = loss.cross_entropy(
                context, x[rows], table.working, vocabulary, targets[rows], losses[rows], scale
            )
            matmul(context, odds, table.working, d_x[rows])
            loss.scale_rows(context, d_x[rows], factors)
            matmul(context, odds.T, scaled_x, table.gradient, ADD if table.accumulate or rows.start else PLAIN)
            del odds  # so that the next chunk takes its memory
        return losses, d_x

    def norm(self, x: Tensor) -> Tensor:
        return optimizer.norm(self.context, x)

    def adamw(self, weight: Weight, moments: Tensor, decay: float, step: AdamW) -> None:
        optimizer.adamw(
            self.context, weight.master, None if weight.working is weight.master else weight.working, weight.gradient, moments,
            step.clipping, step.rate, step.updates, decay, step.betas, step.epsilon,
        )  # fmt: skip

    def centre(self, table: Tensor, middle: Tensor, out: Tensor) -> None:
        optimizer.centre(self.context, table, middle, out)
