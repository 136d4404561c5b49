"""Every op in plain PyTorch: the CPU path, the path for what the kernels do not cover, and the tests' oracle.

FP8 is emulated: operands are rounded to it as the kernels round them, and widened again for each product.
"""

from collections.abc import Callable, Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.ops.philox import drop, kept
from hotloop.ops.protocol import BETAS, EPSILON, Affine, Saved, Stream, StreamGradient, Update, Weight
from hotloop.ops.sampling import pick
from hotloop.runtime.context import Context
from hotloop.runtime.flags import CUDNN_ATTENTION, DETERMINISTIC
from hotloop.runtime.fp8 import BACKWARD, FORWARD, Fp8, Operand, narrowed, probability_scale
from hotloop.runtime.random import Dropout

_LOGITS_AT_ONCE = 1 << 26
_LOGITS_KEPT = 1 << 25  # on a CPU


def _store(weight: Weight, gradient: Tensor) -> None:
    if weight.accumulate:
        weight.gradient.add_(gradient)
    else:
        weight.gradient.copy_(gradient)


def _store_bias(bias: Weight | None, d_out: Tensor) -> None:
    if bias is not None:
        _store(bias, d_out.sum(0, dtype=bias.gradient.dtype))


def _store_product(gradient: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    if a.dtype == gradient.dtype:
        gradient.addmm_(a, b, beta=int(accumulate))
    elif accumulate:
        gradient.add_(a @ b)
    else:
        gradient.copy_(a @ b)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    with CUDNN_ATTENTION.held(False, when=q.is_cuda):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)


def _attend(qkv: Tensor, first: int, length: int, heads: int, scale: float, dropout: Dropout | None) -> Tensor:
    """Causal attention within documents of one `length`, which start at token `first`."""
    q, k, v = (x.transpose(1, 2) for x in qkv.view(len(qkv) // length, length, 3, heads, -1).unbind(2))
    if dropout is None:
        mixed = _fused_attention(q, k, v, scale, causal=True)
    else:  # PyTorch's fused attention would draw a mask of its own
        wide = torch.promote_types(q.dtype, torch.float32)
        future = torch.full((length, length), -torch.inf, dtype=wide, device=q.device).triu(1)
        weights = ((q.to(wide) * scale) @ k.to(wide).mT + future).softmax(-1)
        tokens = torch.arange(first, first + len(qkv), device=q.device).view(-1, 1, length)
        head = torch.arange(heads, device=q.device)[:, None]
        survivors = kept(dropout, tokens, head, dropout.first_token + tokens[..., :1], length)
        mixed = (weights * survivors).to(v.dtype) @ v * dropout.gain
    return mixed.transpose(1, 2).reshape(len(qkv), -1)


class TwinOps:
    """Activations are stored in `dtype`. Norms, the loss and the update are computed in the masters' type."""

    fixed_shapes = False
    name = "plain PyTorch"
    narrow_gradients = False

    def __init__(self, context: Context, dtype: torch.dtype) -> None:
        self.context = context
        self.dtype = dtype
        self._kept: dict[torch.dtype, Tensor] = {}

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        return list(works)

    def _operand(self, x: Tensor, scale: Tensor | None, dtype: torch.dtype = FORWARD) -> Operand:
        return x.to(self.dtype) if scale is None else narrowed(x, scale, dtype)

    def _gradient_of(self, source: Affine | None, d_out: Tensor) -> Operand:
        """The gradient of a layer's output, ready for its products. Stores that of its bias."""
        operand = self._operand(d_out, source.weight.gradient_scale if source else None, BACKWARD)
        _store_bias(source.bias if source else None, self._plain(operand))
        return operand

    def _plain(self, x: Operand) -> Tensor:
        return x.widened(self.dtype) if isinstance(x, Fp8) else x

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor:
        return (F.embedding(tokens, token_table.master) + F.embedding(positions, position_table.master)).to(self.dtype)

    def index(self, tokens: Tensor, positions: Tensor) -> Saved:
        return tokens, positions

    def embed_backward(self, d_out: Tensor, index: Saved, token_table: Weight, position_table: Weight) -> None:
        if not position_table.accumulate:
            position_table.gradient.zero_()
        for ids, table in zip(index, (token_table, position_table), strict=True):
            rows = d_out.to(table.gradient.dtype)
            if self.context.on_gpu:  # each of these two adds in a fixed order only on its own kind of device
                table.gradient.index_put_((ids,), rows, accumulate=True)
            else:
                table.gradient.index_add_(0, ids, rows)

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float, reader: Weight) -> tuple[Tensor, Operand, Saved]:
        weight, bias = norm.weight.master, norm.bias.master if norm.bias else None
        total = stream.branch.to(weight.dtype)
        total = drop(total if stream.pending_bias is None else total + stream.pending_bias, stream.dropout)
        total = (total if stream.residual is None else total + stream.residual).to(self.dtype)
        normed, *moments = torch.native_layer_norm(total.to(weight.dtype), weight.shape, weight, bias, epsilon)
        return total, self._operand(normed, reader.input_scale), (total, moments, norm, stream.source, stream.dropout)

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        total, moments, norm, source, dropout = saved
        weight = norm.weight.master
        d_total, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_normed.to(weight.dtype), total.to(weight.dtype), weight.shape, *moments, weight, None, [True, True, False]
        )
        if d_sum is not None:
            d_total += d_sum
        _store(norm.weight, d_weight)
        _store_bias(norm.bias, d_normed)
        return StreamGradient(d_total.to(self.dtype), self._gradient_of(source, drop(d_total, dropout)))

    def linear(self, x: Operand, layer: Affine) -> Tensor:
        return F.linear(self._plain(x), self._plain(layer.weight.operand).T, layer.bias.working if layer.bias else None)

    def linear_add(self, x: Operand, layer: Affine, residual: Tensor, dropout: Dropout | None) -> Stream:
        return Stream(residual, self.linear(x, Affine(layer.weight, None)), layer, dropout)

    def linear_gelu(self, x: Operand, layer: Affine, exact: bool, reader: Weight) -> tuple[Operand, Saved]:
        before, approximate = self.linear(x, layer), "none" if exact else "tanh"
        return self._operand(F.gelu(before, approximate=approximate), reader.input_scale), (before, approximate, layer)

    def linear_backward(self, d_out: Operand, x: Operand, weight: Weight) -> Tensor:
        d_out = self._plain(d_out)
        _store_product(weight.gradient, self._plain(x).T, d_out, weight.accumulate)
        return d_out @ self._plain(weight.operand).T

    def linear_backward_gelu(self, d_out: Operand, x: Operand, weight: Weight, saved: Saved) -> Operand:
        before, approximate, source = saved
        d_x = self.linear_backward(d_out, x, weight)
        return self._gradient_of(source, torch.ops.aten.gelu_backward(d_x, before, approximate=approximate))

    def pack(self, positions: Tensor) -> Saved:
        """Runs of equally long documents, as (a document's tokens, the run's tokens)."""
        starts = (positions == 0).nonzero().flatten()
        lengths = starts.diff(append=starts.new_tensor([len(positions)])).tolist()
        return [(length, length * len(list(documents))) for length, documents in groupby(lengths)]

    def attention(
        self, qkv: Tensor, packing: Saved, heads: int, scale: float, dropout: Dropout | None, reader: Weight
    ) -> tuple[Operand, Saved]:
        """The one op that uses autograd, which is the public way to PyTorch's fused attention backward."""
        with torch.enable_grad(), DETERMINISTIC.held(True, when=self.context.on_gpu and reader.trained):
            leaf = qkv.detach().requires_grad_()
            first, mixed = 0, []
            runs = leaf.split([size for _, size in packing]) if len(packing) > 1 else [leaf]
            for (length, size), run in zip(packing, runs, strict=True):
                mixed.append(_attend(run, first, length, heads, scale, dropout))
                first += size
            out = torch.cat(mixed) if len(mixed) > 1 else mixed[0]  # pretraining has one run, and is spared the copies
        return self._operand(out.detach(), reader.input_scale), (out, leaf)

    def attention_backward(self, d_out: Tensor, saved: Saved, source: Affine) -> Operand:
        out, leaf = saved
        with DETERMINISTIC.held(True, when=self.context.on_gpu):
            return self._gradient_of(source, *torch.autograd.grad(out, leaf, d_out))

    def attend_cached(self, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, scale: float) -> Tensor:
        by_head, mixed = qkv.view(len(qkv), 3, cache.shape[2], 1, -1), []
        for row, slot, position in zip(by_head, slots.tolist(), positions.tolist(), strict=True):
            seen = cache[slot, :, :, : position + 1]
            seen[:, :, position:] = row[1:]
            mixed.append(_fused_attention(row[:1], seen[:1], seen[1:], scale, causal=False))
        return torch.cat(mixed).flatten(1)

    def head(self, x: Tensor, table: Weight, out: Tensor) -> None:
        if x.dtype == out.dtype:
            torch.mm(x, table.working.T, out=out)
        else:
            out.copy_(F.linear(x, table.working))

    def sample(self, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
        rows = zip(logits, settings.T.tolist(), draws.tolist(), strict=True)
        out.copy_(torch.stack([pick(row, draw, *setting) for row, setting, draw in rows]))

    def _room(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        """The same host memory every time. Fresh pages cost about as much as the logits that fill them."""
        if dtype not in self._kept or len(self._kept[dtype]) < rows * columns:
            self._kept[dtype] = torch.empty(rows * columns, dtype=dtype, device="cpu")
        return self._kept[dtype][: rows * columns].view(rows, columns)

    def _log_probabilities(self, x: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
        if not x.is_cpu:
            return (x @ matrix.T).log_softmax(1, dtype=dtype)
        logits = torch.mm(x, matrix.T, out=self._room(len(x), len(matrix), x.dtype))
        if x.dtype != dtype:
            logits = self._room(len(x), len(matrix), dtype).copy_(logits)
        return torch.log_softmax(logits, 1, out=logits)

    def _scored(self, x: Operand, table: Weight, vocabulary: int, targets: Tensor) -> Iterator[tuple[Tensor, ...]]:
        """For some tokens at a time: their inputs, targets, log-probabilities (until the next ones) and losses."""
        most = _LOGITS_KEPT if targets.is_cpu else _LOGITS_AT_ONCE
        rows, matrix = max(1, most // vocabulary), self._plain(table.operand)[:vocabulary]
        for chunk, wanted in zip(self._plain(x).split(rows), targets.clamp(min=-1).long().split(rows), strict=True):
            scores = self._log_probabilities(chunk, matrix, table.master.dtype)
            yield chunk, wanted, scores, F.nll_loss(scores, wanted, ignore_index=-1, reduction="none")

    def head_loss(self, x: Operand, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        return torch.cat([losses for *_, losses in self._scored(x, table, vocabulary, targets)])

    def head_loss_backward(
        self, x: Operand, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        losses, d_x, matrix = [], [], self._plain(table.operand)[:vocabulary]
        table.gradient[vocabulary:] = 0
        weights, done = scale * (targets >= 0), 0
        for chunk, wanted, scores, loss in self._scored(x, table, vocabulary, targets):
            d_logits = scores.exp_().scatter_(1, wanted.clamp(min=0)[:, None], torch.expm1(-loss)[:, None])
            if table.fp8:
                d_logits = narrowed(d_logits, probability_scale(torch.ones_like(scale)), BACKWARD).widened(scale.dtype)
            d_logits = d_logits.mul_(weights[done : done + len(chunk), None]).to(self.dtype)
            if table.trained:
                _store_product(table.gradient[:vocabulary], d_logits.T, chunk, table.accumulate or done > 0)
            done += len(chunk)
            losses.append(loss)
            d_x.append(d_logits @ matrix)
        return torch.cat(losses), torch.cat(d_x)

    def cast(self, source: Tensor, target: Tensor) -> None:
        for row, copy in zip(*(torch.atleast_2d(x) for x in (source, target)), strict=True):
            copy.copy_(row)  # a row at a time, since a copy to a GPU may take room for its source there

    def squares(self, x: Tensor) -> Tensor:
        # In pieces: on a CPU, one long float32 sum loses its small terms.
        return torch.stack([piece.square().sum() for piece in x.split(1 << 22)]).sum()

    def adamw(self, weight: Weight, mean: Tensor, variance: Tensor, update: Update) -> None:
        if update.clipping > 0:
            first, second = BETAS
            clipping, rate, count = float(update.clipping), float(update.rate), int(update.count)
            # On a CPU, a piece stays in cache for all these passes.
            rows = max(1, (1 << (26 if self.context.on_gpu else 18)) // (len(mean) * mean.shape[2]))
            pieces = (x.split(rows, dim=1) for x in (weight.master, weight.gradient, mean, variance))
            for w, g, m, v in zip(*pieces, strict=True):
                g = g * clipping
                m.lerp_(g, 1 - first)
                v.mul_(second).addcmul_(g, g, value=1 - second)
                spread = (v / (1 - second**count)).sqrt_().add_(EPSILON)
                w.mul_(1 - rate * update.decay).addcdiv_(m, spread, value=-rate / (1 - first**count))
        self._publish(weight)

    def nesterov(self, weight: Weight, momentum: Tensor, beta: float, update: Update, direction: Tensor) -> None:
        gradient = weight.gradient * update.clipping
        moved = gradient.add(momentum, alpha=beta)
        if update.clipping > 0:
            momentum.copy_(moved)
        direction.copy_(gradient.add_(moved, alpha=beta))

    def descend(self, weight: Weight, direction: Tensor, gain: float, update: Update) -> None:
        if update.clipping > 0:
            rate = float(update.rate)
            weight.master.mul_(1 - rate * update.decay).add_(direction, alpha=-rate * gain)
        self._publish(weight)

    def batched_matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        out.copy_(a @ b)

    def quadratic(self, a: Tensor, coefficients: Tensor) -> Tensor:
        c0, c1, c2 = coefficients.T[..., None, None]
        result: Tensor = c0 * torch.eye(a.shape[1], device=a.device) + c1 * a + c2 * (a @ a)
        return result.to(a.dtype)

    def _publish(self, weight: Weight) -> None:
        values = weight.master if weight.middle is None else weight.master - weight.middle
        if weight.fp8:
            fp8 = narrowed(values, weight.fp8.scale, FORWARD)
            weight.fp8.rows.copy_(fp8.rows)
            weight.fp8.flipped.copy_(fp8.flipped)
        elif weight.working.data_ptr() != weight.master.data_ptr():
            weight.working.copy_(values)
