"""Every op on hotloop's kernels.

Parameter gradients are not needed until the update. Their sums, and in small batches their products too, go to the
side stream, where they fill the multiprocessors that the main chain leaves idle.
"""

from collections.abc import Callable
from contextlib import nullcontext

import torch
from torch import Tensor

from hotloop import kernels
from hotloop.kernels import embedding, layer_norm, loss, optimizer
from hotloop.kernels.attention import launch as attention
from hotloop.kernels.attention.problem import Attention
from hotloop.kernels.elementwise import copy, elementwise
from hotloop.kernels.gemm import epilogues
from hotloop.kernels.gemm.matmul import matmul
from hotloop.kernels.sorting import sort_ids
from hotloop.kernels.sums import add_partials
from hotloop.ops.protocol import BETAS, EPSILON, SMALL_BATCH, Affine, Saved, Stream, StreamGradient, Update, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import BACKWARD, FORWARD, Fp8, Operand
from hotloop.runtime.random import Dropout
from hotloop.runtime.shapes import logit_chunks
from hotloop.runtime.tuner import Tuner

_STAGED_AT_ONCE = 1 << 23


def _working(weight: Weight | None) -> Tensor | None:
    return weight.working if weight else None


class FusedOps:
    dtype = torch.bfloat16
    narrow_gradients = True
    name = "hotloop's kernels"
    fixed_shapes = True

    def __init__(self, context: Context) -> None:
        self.context = context

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        context = self.context
        Tuner(context, kernels.SOURCES).prepare(lambda: [work() for work in works])
        if context.checked:
            return list(works)
        torch.cuda.empty_cache()  # the workspace cannot use what the rehearsal left in the allocator
        return [context.graph(work) for work in works]

    def _empty(self, *shape: int) -> Tensor:
        return self.context.empty(*shape, dtype=self.dtype)

    def _fp8(self, tokens: int, width: int, scale: Tensor | None, dtype: torch.dtype) -> Fp8 | None:
        return None if scale is None else Fp8.empty(self.context, tokens, width, scale, dtype)

    def _input_of(self, reader: Weight, tokens: int, width: int) -> Operand:
        return self._fp8(tokens, width, reader.input_scale, FORWARD) or self._empty(tokens, width)

    def _gradient_of(self, source: Weight, tokens: int) -> Operand:
        width = source.master.shape[1]
        return self._fp8(tokens, width, source.gradient_scale, BACKWARD) or self._empty(tokens, width)

    def _store_sums(self, partials: Tensor, weights: list[Weight]) -> None:
        with self.context.aside(partials):
            add_partials(self.context, partials, [weight.gradient for weight in weights], weights[0].accumulate)

    def _store_bias_gradient(self, partials: Tensor | None, layer: Affine) -> None:
        if layer.bias and partials is not None:
            self._store_sums(partials[None], [layer.bias])

    def _store_weight_gradient(self, d_out: Operand, x: Operand, weight: Weight) -> None:
        epilogue = epilogues.ACCUMULATE if weight.accumulate else epilogues.PLAIN
        with self.context.aside(x, d_out) if len(x) <= SMALL_BATCH else nullcontext():
            matmul(self.context, x.T, d_out, weight.gradient, epilogue)

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor:
        return embedding.embed(self.context, tokens, positions, token_table.master, position_table.master, self.dtype)

    def index(self, tokens: Tensor, positions: Tensor) -> Saved:
        with self.context.aside():
            return sort_ids(self.context, tokens), sort_ids(self.context, positions)

    def embed_backward(self, d_out: Tensor, index: Saved, token_table: Weight, position_table: Weight) -> None:
        tokens, positions = index
        with self.context.aside(d_out):
            embedding.embed_backward(self.context, d_out, positions, position_table.gradient, position_table.accumulate)
        embedding.embed_backward(self.context, d_out, tokens, token_table.gradient, accumulate=True)

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float, reader: Weight) -> tuple[Tensor, Operand, Saved]:
        normed = self._input_of(reader, *stream.branch.shape)
        added = (stream.residual, stream.branch, stream.pending_bias, stream.dropout)
        bias = norm.bias.master if norm.bias else None
        total, moments = layer_norm.add_norm(self.context, *added, norm.weight.master, bias, epsilon, normed)
        return total, normed, (total, moments, norm, stream.source, stream.dropout)

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        total, moments, norm, source, dropout = saved
        assert norm.bias or not (source and source.bias), "the kernel's sums come in a fixed order"
        weights = [weight for weight in (norm.weight, norm.bias, source and source.bias) if weight]
        d_residual = self._empty(*total.shape)
        d_branch = self._fp8(len(total), total.shape[1], source and source.weight.gradient_scale, BACKWARD)
        gradient = StreamGradient(d_residual, d_branch or (self._empty(*total.shape) if dropout else d_residual))
        partials = layer_norm.add_norm_backward(
            self.context, d_normed, d_sum, total, moments, norm.weight.master, dropout, len(weights),
            gradient.residual, gradient.branch,
        )  # fmt: skip
        self._store_sums(partials, weights)
        return gradient

    def linear(self, x: Operand, layer: Affine) -> Tensor:
        out = self._empty(len(x), layer.weight.master.shape[1])
        if layer.bias:
            matmul(self.context, x, layer.weight.operand, out, epilogues.BIAS, layer.bias.working)
        else:
            matmul(self.context, x, layer.weight.operand, out)
        return out

    def linear_add(self, x: Operand, layer: Affine, residual: Tensor, dropout: Dropout | None) -> Stream:
        # Adding in the epilogue saves a fifth of the traffic, but rules out cuBLAS, whose odd tiles win small batches.
        if dropout or len(x) <= SMALL_BATCH or not self.context.facts.hopper:
            return Stream(residual, self.linear(x, Affine(layer.weight, None)), layer, dropout)
        total = self._empty(*residual.shape)
        matmul(self.context, x, layer.weight.operand, total, epilogues.RESIDUAL, _working(layer.bias), extra=residual)
        return Stream(None, total, layer, None)

    def linear_gelu(self, x: Operand, layer: Affine, exact: bool, reader: Weight) -> tuple[Operand, Saved]:
        shape = (len(x), layer.weight.master.shape[1])
        out = self._input_of(reader, *shape)
        # The slope lies near 0 to 1, so in FP8 it needs no scale.
        slope = self.context.empty(*shape, dtype=out.dtype) if layer.weight.trained else None
        epilogue = epilogues.gelu(exact, layer.weight.trained)
        matmul(self.context, x, layer.weight.operand, out, epilogue, _working(layer.bias), extra=slope)
        return out, (slope, layer)

    def linear_backward(self, d_out: Operand, x: Operand, weight: Weight) -> Tensor:
        self._store_weight_gradient(d_out, x, weight)
        d_x = self._empty(*x.shape)
        matmul(self.context, d_out, weight.operand.T, d_x)
        return d_x

    def linear_backward_gelu(self, d_out: Operand, x: Operand, weight: Weight, saved: Saved) -> Operand:
        slope, source = saved
        self._store_weight_gradient(d_out, x, weight)
        d_before = self._gradient_of(source.weight, len(x))
        partials = matmul(self.context, d_out, weight.operand.T, d_before, epilogues.TIMES_SLOPE, extra=slope)
        self._store_bias_gradient(partials, source)
        return d_before

    def pack(self, positions: Tensor) -> Saved:
        return attention.pack(self.context, positions)

    def attention(
        self, qkv: Tensor, packing: Saved, heads: int, scale: float, dropout: Dropout | None, reader: Weight
    ) -> tuple[Operand, Saved]:
        fp8_out = self._fp8(len(qkv), qkv.shape[1] // 3, reader.input_scale, FORWARD)
        problem = Attention(len(qkv), heads, fp8_out is not None)
        version = problem.version(self.context, qkv.shape[1] // (3 * heads), dropout)
        return attention.attention(self.context, qkv, packing, heads, scale, dropout, fp8_out, version)

    def attention_backward(self, d_out: Tensor, saved: Saved, source: Affine) -> Operand:
        d_qkv = self._gradient_of(source.weight, len(d_out))
        partials = attention.attention_backward(self.context, d_out, saved, d_qkv, source.bias is not None)
        self._store_bias_gradient(partials, source)
        return d_qkv

    def head(self, x: Tensor, table: Weight, out: Tensor) -> None:
        torch.mm(x, table.working.T, out_dtype=out.dtype, out=out)

    def head_loss(self, x: Operand, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        losses = self.context.empty(len(x))
        for rows in logit_chunks(len(x), len(table.master)):
            loss.cross_entropy(self.context, x[rows], table.operand, vocabulary, targets[rows], losses[rows])
        return losses

    def head_loss_backward(
        self, x: Operand, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, d_x = self.context.empty(len(x)), self._empty(*x.shape)
        for rows in logit_chunks(len(x), len(table.master)):
            arguments = (x[rows], table.operand, vocabulary, targets[rows], scale.expand(len(x))[rows])
            epilogue = epilogues.ACCUMULATE if table.accumulate or rows.start else epilogues.PLAIN
            factors = loss.cross_entropy_backward(self.context, *arguments, losses[rows], d_x[rows])
            if table.trained:
                matmul(self.context, *factors, table.gradient, epilogue)
            del factors  # or two chunks' odds would be held at once
        return losses, d_x

    def cast(self, source: Tensor, target: Tensor) -> None:
        size = source.numel() if source.device == target.device else _STAGED_AT_ONCE
        # The kernel could read pinned memory itself, but the copy engine fills the link a little better.
        for piece, into in zip(*(x.view(-1).split(max(size, 1)) for x in (source, target)), strict=True):
            elementwise(self.context, copy, [piece.to(into.device, non_blocking=True)], into)

    def squares(self, x: Tensor) -> Tensor:
        return optimizer.squares(self.context, x)

    def _sweep(self, kernel: object, weight: Weight, *rest: object) -> None:
        optimizer.sweep(self.context, kernel, weight.master, weight.operand, weight.middle, *rest)

    def adamw(self, weight: Weight, mean: Tensor, variance: Tensor, update: Update) -> None:
        changing = (update.clipping, update.rate, update.count)
        constants = optimizer.adamw_constants(BETAS, EPSILON)
        self._sweep(
            optimizer.adamw_kernel, weight, weight.gradient, mean, variance, *changing, update.decay, *constants
        )

    def nesterov(self, weight: Weight, momentum: Tensor, beta: float, update: Update, direction: Tensor) -> None:
        rest = (weight.gradient, momentum, update.clipping, beta, direction, *direction.stride()[:2])
        optimizer.sweep(self.context, optimizer.nesterov_kernel, weight.master, None, None, *rest)

    def descend(self, weight: Weight, direction: Tensor, gain: float, update: Update) -> None:
        rest = (update.clipping, update.rate, gain, update.decay, direction, *direction.stride()[:2])
        self._sweep(optimizer.descend_kernel, weight, *rest)

    def batched_matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        matmul(self.context, a, b, out)

    def quadratic(self, a: Tensor, coefficients: Tensor) -> Tensor:
        out = self._empty(*a.shape)
        matmul(self.context, a, a, out, epilogues.QUADRATIC, coefficients, extra=a)
        return out
