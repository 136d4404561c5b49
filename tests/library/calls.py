"""One table of calls to `hotloop.functional`, each beside the same in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from hotloop import functional

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def _attention(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False, need_weights=False):
    if is_causal and attn_mask is not None:
        attn_mask, is_causal = attn_mask & torch.ones(q.shape[-2], k.shape[-2], device=q.device).tril().bool(), False
    scores = q @ k.repeat_interleave(q.shape[-3] // k.shape[-3] if enable_gqa else 1, 0 if k.dim() < 3 else -3).mT
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], device=q.device).tril().bool()
    if attn_mask is not None:
        scores = scores + attn_mask if attn_mask.is_floating_point() else scores.masked_fill(~attn_mask, -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    out = weights @ (v.repeat_interleave(q.shape[-3] // v.shape[-3], -3) if enable_gqa else v)
    return (out, weights) if need_weights else out


def _batched_matmul(a, b, transpose_a=False, transpose_b=False, alpha=1.0, beta=0.0, c=None):
    product = alpha * ((a.mT if transpose_a else a) @ (b.mT if transpose_b else b))
    return product if c is None else product + beta * c


def _loss(x, weight, target, linear_bias=None, **options):
    logits = F.linear(x, weight, linear_bias).flatten(0, -2)
    loss = F.cross_entropy(logits.to(torch.promote_types(logits.dtype, FP32)), target.flatten().long(), **options)
    return loss.view(target.shape) if loss.dim() else loss


PLAIN = SimpleNamespace(
    add=torch.add,
    attention=_attention,
    batched_matmul=_batched_matmul,
    cast=lambda x, dtype: x.to(dtype),
    embedding=F.embedding,
    gelu=F.gelu,
    layer_norm=F.layer_norm,
    linear_cross_entropy=_loss,
    linear_gelu=lambda x, weight, bias=None, approximate="none": F.gelu(
        F.linear(x, weight, bias), approximate=approximate
    ),
)


@dataclass(frozen=True)
class Ids:
    shape: tuple
    limit: int
    least: int = 0


class Call:
    """`function(ops, *tensors)`. Each tensor is given as its shape, or as `Ids`."""

    def __init__(self, function: Callable, *tensors, dtypes=(BF16,)):
        self.function, self.tensors, self.dtypes = function, tensors, dtypes

    def inputs(self, dtype, device="cpu", seed=0):
        generator, made = torch.Generator().manual_seed(seed), []
        for each in self.tensors:
            if isinstance(each, Ids):
                made.append(torch.randint(each.least, each.limit, each.shape, generator=generator).to(device))
            else:
                made.append(torch.randn(each, generator=generator).to(dtype).to(device).requires_grad_())
        return made

    def results(self, inputs, ops=functional):
        return with_gradients(partial(self.function, ops), inputs)


def with_gradients(function, inputs):
    """The outputs, and then the gradients of the inputs that have one."""
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    slopes = [
        torch.arange(x.numel(), device=x.device).mul(7).remainder(17).sub(7.5).div(8).view(x.shape) for x in outputs
    ]
    leaves = [x for x in inputs if x.requires_grad]
    gradients = torch.autograd.grad(outputs, leaves, [s.to(x.dtype) for s, x in zip(slopes, outputs, strict=True)])
    return [x.detach() for x in (*outputs, *gradients)]


def packed(ops, qkv, **options):
    """As a model has them: views of one linear layer's output."""
    return ops.attention(*qkv.permute(2, 0, 3, 1, 4), **options)


def op(name, *first, **options):
    return lambda ops, *tensors: getattr(ops, name)(*tensors, *first, **options)


ALL, NARROW = (BF16, FP16, FP32), (BF16, FP16)

CALLS = {
    "add": Call(op("add", alpha=-0.5), (3, 1367), (3, 1367), dtypes=ALL),
    "add, broadcast": Call(lambda ops, x, y: ops.add(x.mT, y), (2, 5, 3), (3, 1)),
    "add, empty": Call(op("add"), (0, 3), (0, 3)),
    "gelu": Call(lambda ops, x: ops.gelu(4 * x), (5, 411), dtypes=ALL),
    "gelu, tanh, strided": Call(lambda ops, x: ops.gelu(4 * x[1:, ::2].T, approximate="tanh"), (9, 601), dtypes=ALL),
    "gelu, scalar": Call(op("gelu"), ()),
    "cast": Call(
        lambda ops, x: ops.cast(x[1:], FP32 if x.itemsize == 2 else x.dtype if x.itemsize == 8 else BF16),
        (1031,),
        dtypes=ALL,
    ),
    "embedding": Call(op("embedding"), Ids((11, 101), 9), (9, 24), dtypes=ALL),
    "embedding, frozen padding": Call(op("embedding", padding_idx=-2), Ids((20,), 3), (3, 24)),
    "embedding, strided": Call(lambda ops, ids, table: ops.embedding(ids.T.int(), table.T), Ids((5, 7), 50), (13, 50)),
    "embedding, empty": Call(op("embedding"), Ids((2, 0), 5), (5, 8)),
    "layer_norm": Call(lambda ops, x, w, b: ops.layer_norm(x + 1, (72,), w, b), (3, 7, 72), (72,), (72,), dtypes=ALL),
    "layer_norm, odd and bare": Call(lambda ops, x: ops.layer_norm(x.permute(2, 0, 1), (5, 55), eps=0.1), (5, 55, 3)),
    "layer_norm, narrow": Call(lambda ops, x, b: ops.layer_norm(x, [3], None, b), (9, 3), (3,)),
    "layer_norm, empty": Call(lambda ops, x, w: ops.layer_norm(x, (8,), w), (0, 8), (8,)),
    "batched_matmul": Call(op("batched_matmul", transpose_b=True), (3, 136, 40), (3, 24, 40), dtypes=ALL),
    "batched_matmul, odd": Call(
        lambda ops, a, b, c: ops.batched_matmul(a[1:, :, 1:], b, transpose_a=True, alpha=0.5, beta=-2, c=c),
        (3, 13, 8),
        (2, 13, 5),
        (7, 1),
        dtypes=ALL,
    ),
    "batched_matmul, broadcast": Call(op("batched_matmul", alpha=2), (2, 1, 8, 16), (3, 16, 8)),
    "batched_matmul, one matrix": Call(op("batched_matmul"), (2, 8, 16), (16, 8)),
    "batched_matmul, empty sum": Call(op("batched_matmul"), (2, 3, 0), (2, 0, 4)),
    "linear_gelu": Call(
        lambda ops, x, w, b: ops.linear_gelu(x, w / 4, b, "tanh"), (3, 50, 48), (80, 48), (80,), dtypes=ALL
    ),
    "linear_gelu, odd": Call(lambda ops, x, w: ops.linear_gelu(x[:, ::2], w / 4), (9, 26), (11, 13)),
    "linear_gelu, empty": Call(op("linear_gelu"), (0, 8), (4, 8), (4,)),
    "attention, causal": Call(partial(packed, is_causal=True), (2, 150, 3, 2, 64), dtypes=ALL),
    "attention, causal, apart": Call(op("attention", is_causal=True), *[(3, 2, 70, 64)] * 3),
    "attention": Call(packed, (2, 100, 3, 2, 16), dtypes=NARROW),
    "attention, wide heads": Call(op("attention", scale=0.05), *[(1, 130, 128)] * 3),
    "attention, more keys": Call(
        op("attention", is_causal=True, scale=-0.2), (3, 2, 40, 20), (3, 2, 150, 20), (3, 2, 150, 9)
    ),
    "attention, more queries": Call(
        op("attention", is_causal=True, enable_gqa=True), (2, 4, 90, 32), *[(2, 2, 33, 32)] * 2
    ),
    "attention, one query": Call(op("attention"), (2, 3, 1, 32), *[(1, 3, 77, 32)] * 2),
    "attention, empty": Call(op("attention"), (2, 2, 0, 16), *[(2, 2, 5, 16)] * 2),
    "attention, weights": Call(partial(packed, is_causal=True, need_weights=True), (2, 48, 3, 2, 16), dtypes=ALL),
    "attention, mask": Call(
        lambda ops, q, k, v, mask: ops.attention(q, k, v, mask > 0, is_causal=True),
        *[(2, 3, 21, 16)] * 3,
        Ids((2, 1, 21, 21), 2),
    ),
    "attention, learnt mask": Call(op("attention"), (2, 3, 9, 16), *[(2, 3, 24, 16)] * 2, (3, 1, 24)),
    "linear_cross_entropy": Call(
        lambda ops, x, w, t: ops.linear_cross_entropy(x, w / 4, t, ignore_index=-1),
        (3, 50, 48),
        (301, 48),
        Ids((3, 50), 301, -1),
        dtypes=ALL,
    ),
    "linear_cross_entropy, by token": Call(
        lambda ops, x, w, t, b: ops.linear_cross_entropy(x, w / 4, t, linear_bias=b, reduction="none", ignore_index=2),
        (19, 13),
        (3, 13),
        Ids((19,), 3),
        (3,),
    ),
    "linear_cross_entropy, frozen": Call(
        lambda ops, x, t: ops.linear_cross_entropy(x.T, x[:, :65].T.detach() / 4, t.int(), reduction="sum"),
        (16, 70),
        Ids((70,), 65),
    ),
    "linear_cross_entropy, empty": Call(op("linear_cross_entropy", reduction="sum"), (0, 8), (5, 8), Ids((0,), 5)),
}

# Their masks are hotloop's own, so PyTorch has nothing to compare with.
RANDOM = {
    "dropout": Call(op("dropout", 0.25), (3, 1367), dtypes=ALL),
    "attention with dropout": Call(partial(packed, dropout_p=0.25), (2, 70, 3, 2, 16)),
}

# For a GPU only. These are large enough to be tuned, and to reach the Gluon kernels.
LARGE = {
    "embedding": Call(op("embedding"), Ids((8, 1023), 50257), (50257, 768), dtypes=(FP32,)),
    "layer_norm": Call(
        lambda ops, x, w, b: ops.layer_norm(x, (1600,), w, b), (9001, 1600), (1600,), (1600,), dtypes=ALL
    ),
    "layer_norm, widest": Call(lambda ops, x, w: ops.layer_norm(x, (8192,), w), (300, 8192), (8192,), dtypes=(FP32,)),
    "linear_gelu": Call(
        lambda ops, x, w, b: ops.linear_gelu(x, w / 32, b), (2047, 768), (3072, 768), (3072,), dtypes=NARROW
    ),
    "attention, causal": Call(partial(packed, is_causal=True), (5, 1000, 3, 12, 64), dtypes=NARROW),
    "attention, causal, apart": Call(op("attention", is_causal=True), *[(3, 12, 1023, 64)] * 3),
    "attention": Call(op("attention"), *[(1, 32, 1024, 128)] * 3),
    "attention, weights": Call(op("attention", is_causal=True, need_weights=True), *[(11, 12, 1024, 64)] * 3),
    "linear_cross_entropy": Call(
        lambda ops, x, w, t: ops.linear_cross_entropy(x, w / 16, t), (2047, 768), (50257, 768), Ids((2047,), 50257)
    ),
}

# The calls that reach kernels, or forms of them, that training does not. These are compiled without a GPU too.
COMPILED = {
    "add": FP16,
    "gelu": BF16,
    "dropout": BF16,
    "embedding": FP32,
    "layer_norm": FP32,
    "attention": FP16,
    "attention, mask": BF16,
}
