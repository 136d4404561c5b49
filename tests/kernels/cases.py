"""One table of kernel cases, for three runners: Triton's interpreter, a compile-only pass, and a real GPU.

A case draws its inputs from a `Maker`, calls some ops and returns what they made. Run on the kernels and on the twin,
it draws the same values.
"""

from dataclasses import dataclass, field
from functools import partial

import torch

from hotloop.kernels.gemm import epilogues
from hotloop.kernels.gemm.matmul import Blank, Product
from hotloop.ops.protocol import AdamW, Affine, Stream, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.random import Dropout

H100 = Facts("H100", 90, 132, 232_448)
A100 = Facts("A100", 80, 108, 166_912)
RTX_4090 = Facts("RTX 4090", 89, 128, 101_376)
SMALL_MEMORY = Facts("64 KiB", 80, 108, 65_536)


class Poisoned(Context):
    """Fresh memory holds NaN, so an element that a kernel fails to write cannot pass."""

    def empty(self, *shape, dtype=torch.float32):
        memory = super().empty(*shape, dtype=dtype)
        return memory.fill_(torch.nan) if dtype.is_floating_point else memory


@dataclass
class Maker:
    ops: object
    generator: torch.Generator = field(default_factory=lambda: torch.Generator().manual_seed(0))

    @property
    def wide(self):
        return torch.promote_types(self.ops.dtype, torch.float32)

    def put(self, values, dtype=None):
        """Rounded to bf16 first, so that every precision starts from the same numbers."""
        return values.bfloat16().to(self.ops.context.device, dtype or self.ops.dtype)

    def normal(self, *shape, scale=1.0, mean=0.0, dtype=None):
        return self.put(mean + scale * torch.randn(shape, generator=self.generator), dtype)

    def weight(self, *shape, scale=1.0, mean=0.0, accumulate=False):
        master = self.normal(*shape, scale=scale, mean=mean, dtype=self.wide)
        gradient = self.normal(*shape, dtype=self.wide) if accumulate else torch.full_like(master, torch.nan)
        return Weight(master, master.to(self.ops.dtype), gradient, accumulate)

    def ids(self, count, limit):
        return torch.randint(limit, (count,), generator=self.generator).int().to(self.ops.context.device)

    def positions(self, lengths):
        return torch.cat([torch.arange(length) for length in lengths]).int().to(self.ops.context.device)

    def scalar(self, value, dtype=None):
        return torch.tensor(value, dtype=dtype or self.wide, device=self.ops.context.device)

    def dropout(self, rate, first_token=0):
        return Dropout(rate, self.scalar([2**40 + 7, 5], torch.int64), first_token) if rate else None


def gradients(**weights):
    return {f"d_{name}": weight.gradient for name, weight in weights.items() if weight}


def embedding(make, lengths, width, vocabulary, common=0.0, accumulate=False):
    tokens, positions = make.ids(sum(lengths), vocabulary), make.positions(lengths)
    tokens[make.ids(len(tokens), 100) < 100 * common] = 3
    table, places = (
        make.weight(vocabulary, width, accumulate=True),
        make.weight(max(lengths) + 1, width, accumulate=accumulate),
    )
    out = make.ops.embed(tokens, positions, table, places)
    make.ops.embed_backward(make.normal(*out.shape), tokens, positions, table, places)
    return {"out": out} | gradients(table=table, places=places)


def add_norm(make, tokens, width, bias=True, rate=0.0, ends=False, accumulate=False, outlier=0.0):
    """With `ends`, there is no residual, as in the first norm, and no gradient of the sum, as in the last."""
    weight, *biases = (make.weight(width, mean=1, accumulate=accumulate) for _ in range(3))
    norm, branch_bias = Affine(weight, biases[0] if bias else None), biases[1] if bias and not ends else None
    residual = make.normal(tokens, width, mean=0.5)
    residual[0, 5] += outlier
    stream = Stream(None if ends else residual, make.normal(tokens, width), branch_bias, make.dropout(rate, 50))
    total, normed, saved = make.ops.add_norm(stream, norm, 1e-5)
    d = make.ops.add_norm_backward(None if ends else make.normal(tokens, width), make.normal(tokens, width), saved)
    made = {"total": total, "normed": normed, "d_residual": d.residual, "d_branch": d.branch}
    return made | gradients(weight=weight, bias=norm.bias, branch_bias=branch_bias)


def mlp(make, tokens, width, exact=False, bias=True, accumulate=False):
    ops, x = make.ops, make.normal(tokens, width)
    up, down = (
        make.weight(*shape, scale=2 * width**-0.5, accumulate=accumulate)
        for shape in ((width, 4 * width), (4 * width, width))
    )
    up_bias, down_bias = (make.weight(size, accumulate=accumulate) if bias else None for size in (4 * width, width))
    hidden, saved = ops.linear_gelu(x, Affine(up, up_bias), exact)
    out = ops.linear(hidden, down, down_bias)
    d_up = ops.linear_backward_gelu(make.normal(tokens, width), hidden, down, saved)
    d_x = ops.linear_backward(d_up, x, up)
    return {"hidden": hidden, "out": out, "d_before": d_up, "d_x": d_x} | gradients(up=up, down=down, bias=up_bias)


def attention(make, lengths, heads, size, rate=0.0, first_token=0, scale=1.0, bias=True):
    qkv = make.normal(sum(lengths), 3 * heads * size, scale=scale)
    packing, bias = make.ops.pack(make.positions(lengths)), make.weight(qkv.shape[1]) if bias else None
    out, saved = make.ops.attention(qkv, packing, heads, make.dropout(rate, first_token))
    d_q, d_k, d_v = make.ops.attention_backward(make.normal(*out.shape), saved, bias).chunk(3, 1)
    return {"out": out, "d_q": d_q, "d_k": d_k, "d_v": d_v} | gradients(bias=bias)


def head(make, tokens, width, vocabulary, gap=0.0, accumulate=False):
    table = make.weight(-(-vocabulary // 128) * 128, width, scale=2 * width**-0.5, accumulate=accumulate)
    x, targets = make.normal(tokens, width), make.ids(tokens, vocabulary)
    targets[1::7] = -1
    if gap:  # in some rows a rival leads by about `gap`, and in one the target does
        x[2::19] = make.put(table.master[:1].double() * gap / 4)
        targets[2::19], targets[2] = 1, 0
    forward_only = make.ops.head_loss(x, table, vocabulary, targets)
    losses, d_x = make.ops.head_loss_backward(x, table, vocabulary, targets, make.scalar(1 / 64))
    return {"forward_only": forward_only, "losses": losses, "d_x": d_x, "d_table": table.gradient[:vocabulary]}


def update(make, size):
    weight = make.weight(size, accumulate=True)
    moments = make.normal(2, size, dtype=make.wide).square()
    norm = make.ops.norm(weight.gradient)
    make.ops.adamw(weight, moments, 0.1, AdamW(make.scalar(0.25), make.scalar(2**-5), make.scalar(30, torch.int32)))
    centred = make.normal(5, 72)
    make.ops.centre(make.normal(5, 72, dtype=make.wide), make.normal(72, dtype=make.wide), centred)
    return {"norm": norm, "master": weight.master, "working": weight.working, "moments": moments, "centred": centred}


# Small enough for the interpreter.
SMALL = {
    "embedding": partial(embedding, lengths=[50, 50, 1, 49], width=136, vocabulary=65),
    "embedding, one id in most places": partial(
        embedding, lengths=[100] * 60, width=16, vocabulary=300, common=0.8, accumulate=True
    ),
    "norm": partial(add_norm, tokens=50, width=768, outlier=2950),
    "norm at the ends": partial(add_norm, tokens=1, width=1600, ends=True, accumulate=True),
    "norm with dropout, no biases": partial(add_norm, tokens=23, width=72, bias=False, rate=0.3),
    "mlp": partial(mlp, tokens=150, width=80),
    "mlp, exact, no biases": partial(mlp, tokens=50, width=24, exact=True, bias=False, accumulate=True),
    "attention": partial(attention, lengths=[256, 256], heads=2, size=64),
    "attention, packed": partial(attention, lengths=[1, 50, 200, 5, 1, 63, 130], heads=3, size=24, bias=False),
    "attention, packed, head size 64": partial(
        attention, lengths=[1, 50, 200, 5, 1, 63, 130], heads=2, size=64, bias=False
    ),
    "attention, huge scores": partial(attention, lengths=[150], heads=2, size=64, scale=9.0),
    "attention, wide heads": partial(attention, lengths=[70, 100], heads=1, size=128),
    "attention with dropout": partial(attention, lengths=[50, 150], heads=2, size=64, rate=0.2, first_token=1024),
    "attention with dropout, odd start": partial(
        attention, lengths=[50, 50], heads=2, size=16, rate=0.2, first_token=150
    ),
    "head": partial(head, tokens=150, width=80, vocabulary=300, accumulate=True),
    "head, gaps of 300": partial(head, tokens=50, width=64, vocabulary=65, gap=300),
    "update": partial(update, size=10_048),
}

LARGE = {
    "embedding, 124m": partial(embedding, lengths=[1024] * 32, width=768, vocabulary=50257, common=0.3),
    "norm, 124m": partial(add_norm, tokens=8192, width=768, outlier=2950),
    "norm, 1558m": partial(add_norm, tokens=4000, width=1600, rate=0.1),
    "mlp, 124m": partial(mlp, tokens=16384, width=768),
    "mlp, 1558m": partial(mlp, tokens=1023, width=1600, accumulate=True),
    "attention, 124m": partial(attention, lengths=[1024] * 8, heads=12, size=64),
    "attention, 1558m": partial(attention, lengths=[1023, 1, 50, 4000], heads=25, size=64),
    "attention, long with dropout": partial(attention, lengths=[1024] * 2, heads=12, size=64, rate=0.1),
    "head, 124m": partial(head, tokens=2048, width=768, vocabulary=50257, gap=300),
}


def products(tokens, width, vocabulary):
    """One product of each kind that training needs."""
    narrow, wide = (torch.bfloat16, torch.bfloat16), (torch.bfloat16, torch.float32)
    forward, backward, gradient = (False, False), (False, True), (True, False)
    bias = (Blank(4 * width, torch.bfloat16),)
    targets = (Blank(tokens, torch.float32), Blank(tokens, torch.int32), vocabulary)
    padded = -(-vocabulary // 128) * 128
    return [
        Product(tokens, width, 4 * width, forward, narrow, epilogues.PLAIN, ()),
        Product(tokens, 4 * width, width, forward, narrow, epilogues.BIAS, bias),
        Product(tokens, 4 * width, width, forward, narrow, epilogues.GELU_TANH, bias),
        Product(tokens, 4 * width, width, forward, narrow, epilogues.GELU_EXACT, (None,)),
        Product(tokens, width, 4 * width, backward, narrow, epilogues.PLAIN, ()),
        Product(tokens, 4 * width, width, backward, narrow, epilogues.TIMES_SLOPE, ()),
        Product(tokens, padded, width, backward, narrow, epilogues.ODDS, targets),
        Product(width, 3 * width, tokens, gradient, wide, epilogues.PLAIN, ()),
        Product(padded, width, tokens, gradient, wide, epilogues.ADD, ()),
    ]
