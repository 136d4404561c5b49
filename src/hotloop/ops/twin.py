"""Every op in plain PyTorch: the CPU path, the path for what the kernels do not cover, and the tests' oracle."""

from collections.abc import Callable
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.ops.philox import drop, kept
from hotloop.ops.protocol import AdamW, Affine, Saved, Stream, StreamGradient, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout

_LOGITS_AT_ONCE = 1 << 26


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


def _attend(qkv: Tensor, first: int, length: int, heads: int, dropout: Dropout | None) -> Tensor:
    """Causal attention within documents of one `length`, which start at token `first`."""
    q, k, v = qkv.view(len(qkv) // length, length, 3, heads, -1).permute(2, 0, 3, 1, 4)
    if dropout is None:
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    else:  # PyTorch's fused attention would draw a mask of its own
        wide = torch.promote_types(q.dtype, torch.float32)
        future = torch.full((length, length), -torch.inf, dtype=wide, device=q.device).triu(1)
        weights = ((q.to(wide) * q.shape[-1] ** -0.5) @ k.to(wide).mT + future).softmax(-1)
        tokens = torch.arange(first, first + len(qkv), device=q.device).view(-1, 1, length)
        head = torch.arange(heads, device=q.device)[:, None]
        survivors = kept(dropout, tokens, head, dropout.first_token + tokens[..., :1], length)
        mixed = (weights * survivors).to(v.dtype) @ v * dropout.gain
    return mixed.transpose(1, 2).reshape(len(qkv), -1)


class TwinOps:
    """Activations are stored in `dtype`. Norms, the loss and the update are computed in the masters' type."""

    name = "plain PyTorch"

    def __init__(self, context: Context, dtype: torch.dtype) -> None:
        self.context = context
        self.dtype = dtype

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        return list(works)

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor:
        return (F.embedding(tokens, token_table.master) + F.embedding(positions, position_table.master)).to(self.dtype)

    def embed_backward(
        self, d_out: Tensor, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight
    ) -> None:
        if not position_table.accumulate:
            position_table.gradient.zero_()
        for ids, table in (tokens, token_table), (positions, position_table):
            rows = d_out.to(table.gradient.dtype)
            if self.context.on_gpu:  # each of these two adds in a fixed order only on its own kind of device
                table.gradient.index_put_((ids,), rows, accumulate=True)
            else:
                table.gradient.index_add_(0, ids, rows)

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float) -> tuple[Tensor, Tensor, Saved]:
        weight, bias = norm.weight.master, norm.bias.master if norm.bias else None
        total = stream.branch.to(weight.dtype)
        total = drop(total + stream.bias.master if stream.bias else total, stream.dropout)
        total = (total if stream.residual is None else total + stream.residual).to(self.dtype)
        normed, mean, inverse_deviation = torch.native_layer_norm(
            total.to(weight.dtype), weight.shape, weight, bias, epsilon
        )
        return total, normed.to(self.dtype), (total, mean, inverse_deviation, norm, stream.bias, stream.dropout)

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        total, mean, inverse_deviation, norm, branch_bias, dropout = saved
        weight = norm.weight.master
        d_total, d_weight, _ = torch.ops.aten.native_layer_norm_backward(
            d_normed.to(weight.dtype), total.to(weight.dtype), weight.shape, mean, inverse_deviation, weight, None,
            [True, True, False],
        )  # fmt: skip
        if d_sum is not None:
            d_total += d_sum
        d_branch = drop(d_total, dropout)
        _store(norm.weight, d_weight)
        _store_bias(norm.bias, d_normed)
        _store_bias(branch_bias, d_branch)
        return StreamGradient(d_total.to(self.dtype), d_branch.to(self.dtype))

    def linear(self, x: Tensor, weight: Weight, bias: Weight | None = None) -> Tensor:
        return F.linear(x, weight.working.T, bias.working if bias else None)

    def linear_backward(self, d_out: Tensor, x: Tensor, weight: Weight) -> Tensor:
        _store_product(weight.gradient, x.T, d_out, weight.accumulate)
        return d_out @ weight.working.T

    def linear_gelu(self, x: Tensor, layer: Affine, exact: bool) -> tuple[Tensor, Saved]:
        before, approximate = self.linear(x, layer.weight, layer.bias), "none" if exact else "tanh"
        return F.gelu(before, approximate=approximate), (before, approximate, layer.bias)

    def linear_backward_gelu(self, d_out: Tensor, x: Tensor, weight: Weight, saved: Saved) -> Tensor:
        before, approximate, bias = saved
        d_x = self.linear_backward(d_out, x, weight)
        d_before: Tensor = torch.ops.aten.gelu_backward(d_x, before, approximate=approximate)
        _store_bias(bias, d_before)
        return d_before

    def pack(self, positions: Tensor) -> Saved:
        """Runs of equally long documents, as (a document's tokens, the run's tokens)."""
        starts = (positions == 0).nonzero().flatten()
        lengths = starts.diff(append=starts.new_tensor([len(positions)])).tolist()
        return [(length, length * len(list(documents))) for length, documents in groupby(lengths)]

    def attention(self, qkv: Tensor, packing: Saved, heads: int, dropout: Dropout | None) -> tuple[Tensor, Saved]:
        """The one op that uses autograd, which is the public way to PyTorch's fused attention backward."""
        with torch.enable_grad():
            leaf = qkv.detach().requires_grad_()
            first, mixed = 0, []
            for (length, size), run in zip(packing, leaf.split([size for _, size in packing]), strict=True):
                mixed.append(_attend(run, first, length, heads, dropout))
                first += size
            out = torch.cat(mixed)
        return out.detach(), (out, leaf)

    def attention_backward(self, d_out: Tensor, saved: Saved, bias: Weight | None) -> Tensor:
        out, leaf = saved
        (d_qkv,) = torch.autograd.grad(out, leaf, d_out)
        _store_bias(bias, d_qkv)
        return d_qkv

    def _scored(self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's loss, and the log-probabilities."""
        scores = (x @ table.working[:vocabulary].T).log_softmax(1, dtype=table.master.dtype)
        return F.nll_loss(scores, targets.clamp(min=-1).long(), ignore_index=-1, reduction="none"), scores

    def head_loss(self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        rows = max(1, _LOGITS_AT_ONCE // vocabulary)
        chunks = zip(x.split(rows), targets.split(rows), strict=True)
        return torch.cat([self._scored(chunk, table, vocabulary, wanted)[0] for chunk, wanted in chunks])

    def head_loss_backward(
        self, x: Tensor, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        rows = max(1, _LOGITS_AT_ONCE // vocabulary)
        losses, d_x = [], []
        table.gradient[vocabulary:] = 0
        for index, (chunk, wanted) in enumerate(zip(x.split(rows), targets.split(rows), strict=True)):
            loss, scores = self._scored(chunk, table, vocabulary, wanted)
            d_logits = scores.exp_().scatter_(1, wanted.clamp(min=0).long()[:, None], torch.expm1(-loss)[:, None])
            d_logits = d_logits.mul_((scale * (wanted >= 0))[:, None]).to(self.dtype)
            _store_product(table.gradient[:vocabulary], d_logits.T, chunk, table.accumulate or index > 0)
            losses.append(loss)
            d_x.append(d_logits @ table.working[:vocabulary])
        return torch.cat(losses), torch.cat(d_x)

    def norm(self, x: Tensor) -> Tensor:
        # In pieces: on a CPU, one long float32 norm loses its small terms.
        return torch.stack([piece.square().sum() for piece in x.split(1 << 22)]).sum().sqrt()

    def adamw(self, weight: Weight, moments: Tensor, decay: float, step: AdamW) -> None:
        if not step.clipping > 0:
            return
        (first, second), (mean, variance) = step.betas, moments
        clipping, rate, updates = float(step.clipping), float(step.rate), int(step.updates)
        at_once = 1 << (26 if self.context.on_gpu else 18)  # on a CPU, a piece stays in cache for all these passes
        for w, g, m, v in zip(
            *(x.split(at_once) for x in (weight.master, weight.gradient, mean, variance)), strict=True
        ):
            g = g * clipping
            m.lerp_(g, 1 - first)
            v.mul_(second).addcmul_(g, g, value=1 - second)
            spread = (v / (1 - second**updates)).sqrt_().add_(step.epsilon)
            w.mul_(1 - rate * decay).addcdiv_(m, spread, value=-rate / (1 - first**updates))
        if weight.working.dtype != weight.master.dtype:
            weight.working.copy_(weight.master)

    def centre(self, table: Tensor, middle: Tensor, out: Tensor) -> None:
        out.copy_(table - middle)
