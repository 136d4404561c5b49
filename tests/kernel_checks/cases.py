"""One table of kernel cases, for three runners: Triton's interpreter, a compile-only pass, and a real GPU.

A case draws its inputs from a `Maker`, calls some ops and returns what they made. Run on the kernels and on the twin,
it draws the same values.
"""

from dataclasses import dataclass, field, replace
from functools import partial

import torch

from hotloop.kernels.gemm import epilogues
from hotloop.kernels.gemm.product import Blank, Product
from hotloop.ops.choice import choose_decoding_ops
from hotloop.ops.integers import round_to_8_bits
from hotloop.ops.protocol import Affine, Stream, Update, Weight
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import BACKWARD, FORWARD, PEAK, Fp8, narrowed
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

    def launch(self, kernel, grid, *arguments, **options):
        if compiled := super().launch(kernel, grid, *arguments, **options):
            return compiled
        from kernel_checks.interpreter import Compiled

        return Compiled(kernel, arguments)


@dataclass
class Maker:
    ops: object
    fp8: bool = False
    one_pass: bool = False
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
        narrow = self.one_pass and self.ops.narrow_gradients
        return Weight(
            master, master.to(self.ops.dtype), gradient.to(self.ops.dtype) if narrow else gradient, accumulate
        )

    def scale(self):
        return torch.tensor([1 / 16, 16, 0, 0], device=self.ops.context.device) if self.fp8 else None

    def operand(self, values, dtype=FORWARD):
        if not self.fp8:
            return values
        scale = self.scale().expand(*values.shape[:-2], 4).contiguous()
        rows = narrowed(values, scale.clone(), dtype).rows
        return Fp8(rows, rows.mT.contiguous(), scale)

    def matrix(self, *shape, **options):
        plain = self.weight(*shape, **options)
        return (
            replace(plain, fp8=self.operand(plain.master), input_scale=self.scale(), gradient_scale=self.scale())
            if self.fp8
            else plain
        )

    def layer(self, rows, columns, bias=True, accumulate=False):
        weight = self.matrix(rows, columns, scale=2 * rows**-0.5, accumulate=accumulate)
        return Affine(weight, self.weight(columns, accumulate=accumulate) if bias else None)

    def ids(self, count, limit):
        return torch.randint(limit, (count,), generator=self.generator).int().to(self.ops.context.device)

    def positions(self, lengths):
        return torch.cat([torch.arange(length) for length in lengths]).int().to(self.ops.context.device)

    def scalar(self, value, dtype=None):
        return torch.tensor(value, dtype=dtype or self.wide, device=self.ops.context.device)

    def dropout(self, rate, first_token=0):
        state, first = self.scalar([2**40 + 7, 5], torch.int64), self.scalar(first_token, torch.int32)
        return Dropout(rate, state, first, first_token % 8 == 0) if rate else None


def gradients(**weights):
    return {f"d/{name}": weight.gradient for name, weight in weights.items() if weight}


def in_one_pass(make, case, **options):
    """The kernels store their gradients in bf16. The twin's are rounded to that afterwards."""
    made = case(replace(make, one_pass=True), **options)
    return {name: x.to(make.ops.dtype) if name.startswith("d/") else x for name, x in made.items()}


def embedding(make, lengths, width, vocabulary, common=0.0, accumulate=False):
    tokens, positions = make.ids(sum(lengths), vocabulary), make.positions(lengths)
    tokens[make.ids(len(tokens), 100) < 100 * common] = 3
    table, places = (
        make.weight(vocabulary, width, accumulate=True),
        make.weight(max(lengths) + 1, width, accumulate=accumulate),
    )
    out = make.ops.embed(tokens, positions, table, places)
    index = make.ops.index(tokens, positions)
    make.ops.context.join()
    make.ops.embed_backward(make.normal(*out.shape), index, table, places)
    return {"out": out} | gradients(table=table, places=places)


def add_norm(make, tokens, width, bias=True, rate=0.0, ends=False, accumulate=False, outlier=0.0):
    """With `ends`, there is no residual, as in the first norm, and no gradient of the sum, as in the last."""
    weight, shift = (make.weight(width, mean=0.5, scale=0.5, accumulate=accumulate) for _ in range(2))
    norm, source = Affine(weight, shift if bias else None), None if ends else make.layer(16, width, bias, accumulate)
    residual = make.normal(tokens, width, mean=0.5)
    residual[0, 5] += outlier
    stream = Stream(None if ends else residual, make.normal(tokens, width), source, make.dropout(rate, 50))
    total, normed, saved = make.ops.add_norm(stream, norm, 1e-5, make.matrix(width, 16))
    d = make.ops.add_norm_backward(None if ends else make.normal(tokens, width), make.normal(tokens, width), saved)
    made = {"total": total, "normed": normed, "d_residual": d.residual, "d_branch": d.branch}
    return made | gradients(weight=weight, bias=norm.bias, source_bias=source and source.bias)


def mlp(make, tokens, width, exact=False, bias=True, accumulate=False):
    ops, x, residual = make.ops, make.operand(make.normal(tokens, width)), make.normal(tokens, width)
    up, down = make.layer(width, 4 * width, bias, accumulate), make.layer(4 * width, width, bias, accumulate)
    hidden, saved = ops.linear_gelu(x, up, exact, down.weight)
    stream = ops.linear_add(hidden, down, residual, None)
    total = ops.add_norm(stream, Affine(make.weight(width), None), 1e-5, make.weight(1, 1))[0]
    d_up = ops.linear_backward_gelu(make.operand(make.normal(tokens, width), BACKWARD), hidden, down.weight, saved)
    d_x = ops.linear_backward(d_up, x, up.weight)
    made = {"linear": ops.linear(x, up), "hidden": hidden, "total": total, "d_before": d_up, "d_x": d_x}
    return made | gradients(up=up.weight, down=down.weight, bias=up.bias)


def attention(make, lengths, heads, size, rate=0.0, first_token=0, scale=1.0, bias=True, layer=0):
    width, source = heads * size, make.layer(16, 3 * heads * size, bias)
    qkv, packing = make.normal(sum(lengths), 3 * width, scale=scale), make.ops.pack(make.positions(lengths))
    factor, dropout = size**-0.5 / (layer + 1), make.dropout(rate, first_token)
    out, saved = make.ops.attention(qkv, packing, heads, factor, dropout, make.matrix(width, 16))
    d_qkv = make.ops.attention_backward(make.normal(*out.shape), saved, source)
    return {"out": out, "d_qkv": d_qkv} | gradients(bias=source.bias)


def head(make, tokens, width, vocabulary, gap=0.0, accumulate=False):
    table = make.matrix(-(-vocabulary // 128) * 128, width, scale=2 * width**-0.5, accumulate=accumulate)
    x, targets = make.normal(tokens, width), make.ids(tokens, vocabulary)
    targets[1::7] = -1
    if gap:  # in some rows a rival leads by about `gap`, and in one the target does
        x[2::19] = make.put(table.master[:1].double() * gap / 4)
        targets[2::19], targets[2] = 1, 0
    x = make.operand(x)
    forward_only = make.ops.head_loss(x, table, vocabulary, targets)
    losses, d_x = make.ops.head_loss_backward(x, table, vocabulary, targets, make.scalar(1 / 64))
    return {"forward_only": forward_only, "losses": losses, "d_x": d_x, "d/table": table.gradient[:vocabulary]}


def update(make, shape, clipping=0.25):
    ops, step = make.ops, Update(make.scalar(clipping), make.scalar(2**-5), make.scalar(30, torch.int32), 0.1)
    weights = {name: make.matrix(*shape, accumulate=True) for name in ("adamw", "muon")}
    mean, variance, momentum = make.normal(3, *shape, dtype=make.wide).square()
    direction = make.normal(shape[1], shape[0], shape[2]).transpose(0, 1)
    ops.adamw(replace(weights["adamw"], middle=make.normal(shape[2], dtype=make.wide)), mean, variance, step)
    ops.descend(weights["muon"], direction, 2.0, step)
    ops.nesterov(weights["muon"], momentum, 0.75, step, direction)
    made = {
        "norm": ops.squares(weights["muon"].gradient.flatten()).sqrt(),
        "mean": mean,
        "variance": variance,
        "momentum": momentum,
    }
    for name, weight in weights.items():
        made |= {name: weight.master, f"{name} operand": weight.operand}
    return made | {"direction": direction}


def casts(make, size):
    """From the host, which is pinned where there is a GPU, and from the device; aligned or not."""
    values, made = torch.randn(size + 1, generator=make.generator), {}
    sources = {
        "device": values.to(make.ops.context.device),
        "host": values.pin_memory() if make.ops.context.on_gpu else values,
    }
    for (place, source), dtype, first in [
        *((each, dtype, 0) for each in sources.items() for dtype in (torch.bfloat16, torch.float16)),
        (("device", sources["device"]), torch.bfloat16, 1),
        (("16 bits", sources["device"].bfloat16()), torch.bfloat16, 0),
        (("16 bits", sources["device"].half()), torch.float16, 1),
    ]:
        target = made[f"{place} to {dtype} from {first}"] = torch.ones(
            size + 2, dtype=dtype, device=make.ops.context.device
        )
        make.ops.cast(source[first : first + size], target[first : first + size])
    return made


def stacks(make, count, rows, columns):
    x = make.normal(rows, count, columns).transpose(0, 1)
    gram, tall_gram, out = make.normal(count, rows, rows), make.normal(count, columns, columns), torch.empty_like(x)
    make.ops.batched_matmul(x, x.mT, gram)
    make.ops.batched_matmul(x.mT, x, tall_gram)
    make.ops.batched_matmul(gram, x, out)
    quadratic = make.ops.quadratic(make.normal(count, rows, rows), make.normal(count, 3, dtype=make.wide))
    return {"gram": gram, "tall_gram": tall_gram, "out": out, "quadratic": quadratic}


def decoding_ops(make, layers=(), in_8_bits=False, head=None):
    return choose_decoding_ops(make.ops, [*layers, head or (None, Affine(make.weight(8, 8), None))], in_8_bits)


def skinny(make, rows, width, exact=False, in_8_bits=False):
    x, norm = make.normal(rows, width, mean=0.5), Affine(make.weight(width, mean=0.5, scale=0.5), make.weight(width))
    x[0, 5] += 2950
    up, down, table = make.layer(width, 4 * width), make.layer(4 * width, width), make.weight(384, width)
    for weight in (up.weight, down.weight) if in_8_bits else ():
        weight.working.copy_(weight.master.copy_(round_to_8_bits(weight.master.float())))
    table.working.copy_(table.master - table.master.mean(0))
    ops = decoding_ops(make, [(norm, up), (None, down)], in_8_bits, (norm, Affine(table, None)))
    normed = ops.add_norm(Stream(None, x, None, None), norm, 1e-5, up.weight)[1]
    hidden = ops.linear_gelu(normed, up, exact, down.weight)[0]
    total, last, _ = ops.add_norm(ops.linear_add(hidden, down, make.normal(rows, width), None), norm, 1e-5, table)
    logits = make.normal(rows, 384, dtype=make.wide)
    ops.head(last, table, logits) if rows <= 8 else logits.zero_()  # for more rows it is cuBLAS
    return {"linear": ops.linear(normed, up), "hidden": hidden, "total": total, "logits": logits}


def cached_attention(make, positions, heads, size, scale=1.0):
    """Seen through the product that reads it, since for one text that adds up its parts."""
    cache = make.normal(len(positions) + 1, 2, heads, max(positions) + 1, size, scale=scale)
    projection = make.layer(heads * size, heads * size)
    slots, ops = make.scalar(range(len(positions), 0, -1), torch.int32), decoding_ops(make, [(None, projection)])
    for slot, position in zip(range(len(positions), 0, -1), positions, strict=True):
        cache[slot, :, :, position:] = torch.nan
    qkv, places = make.normal(len(positions), 3 * heads * size, scale=scale), make.scalar(positions, torch.int32)
    first, again = (ops.linear(ops.attend_cached(qkv, cache, slots, places, size**-0.5), projection) for _ in range(2))
    return {"first": first, "again": again, "cache": cache.nan_to_num()}


def sampling(make, vocabulary):
    """Logits in bf16 have many ties. Few tokens matter, so that no draw is within rounding of a border between two."""
    everything = vocabulary
    settings = [
        (0, everything, 1),
        (1e-8, everything, 1),
        (1, everything, 1),
        (0.7, 40, 1),
        (1, 1, 1),
        (2, everything, 0),
    ]
    settings += [(1, everything, 0.9), (1.5, 50, 0.5), (1e30, 3, 1)]
    logits, out = make.normal(len(settings), vocabulary + 47, scale=2, dtype=make.wide), make.ids(len(settings), 1)
    logits[:, make.ids(vocabulary + 47, vocabulary) >= 200] -= 64
    logits[:, vocabulary:], picked = 100, {}
    for draw in 0.3125, 0.8125, 0.96875:
        draws = make.scalar([draw] * len(settings))
        decoding_ops(make).sample(logits[:, :vocabulary], make.scalar(settings).T.contiguous(), draws, out)
        picked[f"draw {draw}"] = out.to(make.wide)
    return picked


def run(case, ops, fp8):
    """What `case` makes, as plain tensors. An FP8 result gives both its layouts."""
    made = case(Maker(ops, fp8))
    ops.context.join()
    plain = {}
    for name, x in made.items():
        plain[name] = x.widened(ops.dtype) if isinstance(x, Fp8) else x
        if isinstance(x, Fp8):
            assert torch.equal(x.T.widened(ops.dtype).mT, plain[name]), name
            assert torch.allclose(x.scale[..., PEAK], x.widened(torch.float32).abs().amax((-2, -1)), rtol=2**-3), name
    return plain


# Small enough for the interpreter.
SMALL = {
    "embedding": partial(in_one_pass, case=embedding, lengths=[50, 50, 1, 49], width=136, vocabulary=65),
    "embedding, one id in most places": partial(
        embedding, lengths=[100] * 60, width=16, vocabulary=300, common=0.8, accumulate=True
    ),
    "norm": partial(add_norm, tokens=50, width=768, outlier=2950),
    "norm at the ends": partial(add_norm, tokens=1, width=1600, ends=True, accumulate=True),
    "norm with dropout, no biases": partial(add_norm, tokens=23, width=72, bias=False, rate=0.3),
    "mlp": partial(in_one_pass, case=mlp, tokens=150, width=80),
    "mlp, exact, no biases": partial(mlp, tokens=50, width=24, exact=True, bias=False, accumulate=True),
    "attention": partial(attention, lengths=[256, 256], heads=2, size=64),
    "attention, packed": partial(attention, lengths=[1, 50, 200, 5, 1, 63, 130], heads=3, size=24, bias=False, layer=2),
    "attention, packed, head size 64": partial(
        attention, lengths=[1, 50, 200, 5, 1, 63, 130], heads=2, size=64, bias=False, layer=1
    ),
    "attention, huge scores": partial(attention, lengths=[150], heads=2, size=64, scale=9.0),
    "attention, wide heads": partial(attention, lengths=[70, 100], heads=1, size=128),
    "attention with dropout": partial(attention, lengths=[50, 150], heads=2, size=64, rate=0.2, first_token=1024),
    "attention with dropout, odd start": partial(
        attention, lengths=[50, 50], heads=2, size=16, rate=0.2, first_token=150
    ),
    "head": partial(in_one_pass, case=head, tokens=150, width=80, vocabulary=300, accumulate=True),
    "head, gaps of 300": partial(head, tokens=50, width=64, vocabulary=65, gap=300),
    "update": partial(update, shape=(3, 40, 144)),
    "update after one pass": partial(in_one_pass, case=update, shape=(3, 40, 144)),
    "update, skipped": partial(update, shape=(3, 40, 144), clipping=0.0),
    "casts": partial(casts, size=4099),
    "stacks": partial(stacks, count=3, rows=72, columns=288),
    "decoding, one row": partial(skinny, rows=1, width=80),
    "decoding, one row in 8 bits": partial(skinny, rows=1, width=80, in_8_bits=True),
    "decoding in Gluon, few rows in 8 bits": partial(skinny, rows=2, width=80, exact=True, in_8_bits=True),
    "decoding in Gluon, attention in parts": partial(cached_attention, positions=[400], heads=1, size=64, scale=9.0),
    "decoding in Gluon, attention": partial(cached_attention, positions=[0, 1, 63, 64, 200], heads=2, size=24),
    "decoding, sampling": partial(sampling, vocabulary=9001),
}

# FP8 needs multiples of 16 tokens.
SMALL_FP8 = {
    "norm": partial(add_norm, tokens=80, width=768),
    "norm with dropout": partial(add_norm, tokens=48, width=80, rate=0.1),
    "mlp": partial(mlp, tokens=144, width=80, accumulate=True),
    "attention": partial(attention, lengths=[1, 50, 157], heads=2, size=64),
    "attention with dropout": partial(attention, lengths=[50, 62], heads=2, size=48, rate=0.2),
    "head": partial(head, tokens=144, width=80, vocabulary=300, gap=20),
    "update": partial(update, shape=(3, 48, 144)),
}

LARGE = {
    "embedding, 124m": partial(embedding, lengths=[1024] * 32, width=768, vocabulary=50257, common=0.3),
    "embedding, past the sort's limit": partial(embedding, lengths=[1024] * 65, width=64, vocabulary=50257),
    "norm, 124m": partial(add_norm, tokens=8192, width=768, outlier=2950),
    "norm, 1558m": partial(add_norm, tokens=4000, width=1600, rate=0.1),
    "mlp, 124m": partial(in_one_pass, case=mlp, tokens=16384, width=768),
    "mlp, 1558m": partial(mlp, tokens=1023, width=1600, accumulate=True),
    "attention, 124m": partial(attention, lengths=[1024] * 8, heads=12, size=64),
    "attention, 1558m": partial(attention, lengths=[1023, 1, 50, 4000], heads=25, size=64),
    "attention, long with dropout": partial(attention, lengths=[1024] * 2, heads=12, size=64, rate=0.1),
    "head, 124m": partial(head, tokens=2048, width=768, vocabulary=50257, gap=300),
    "decoding, products, 1558m": partial(skinny, rows=4, width=1600, in_8_bits=True),
    "decoding, one row, 1558m": partial(skinny, rows=1, width=1600, in_8_bits=True),
    "decoding, products, 8 rows": partial(skinny, rows=8, width=768),
    "decoding, products, 50 rows": partial(skinny, rows=50, width=768),
    "decoding, attention, empty parts": partial(cached_attention, positions=[3], heads=3, size=128),
    "decoding, products, 124m": partial(skinny, rows=1, width=768),
    "decoding, attention, one text": partial(cached_attention, positions=[1023], heads=12, size=64),
    "decoding, attention, many texts": partial(cached_attention, positions=range(0, 1024, 32), heads=12, size=64),
    "decoding, sampling, 124m": partial(sampling, vocabulary=50257),
}


LARGE_FP8 = {name: LARGE[name] for name in ("mlp, 124m", "attention, 124m")} | {
    "norm, 124m": partial(add_norm, tokens=32768, width=768),
    "norm, 774m": partial(in_one_pass, case=add_norm, tokens=4112, width=1280),
    "head, 124m": partial(head, tokens=2048, width=768, vocabulary=50257),
}


def products(tokens, width, vocabulary):
    """One product of each kind that training needs, and two that only the library does."""
    bf16, fp16, fp32, e = torch.bfloat16, torch.float16, torch.float32, epilogues
    plain, flipped, gradient = (False, False), (False, True), (True, False)
    padded = -(-vocabulary // 128) * 128
    up, down, head = (tokens, 4 * width, width), (tokens, width, 4 * width), (tokens, padded, width)
    bias, by_token = (Blank((4 * width,), bf16),), Blank((tokens,), fp32)
    odds = (by_token, Blank((tokens,), torch.int32), vocabulary)
    return [
        Product(up, plain, (bf16, bf16, bf16), e.BIAS, bias),
        Product(up, plain, (bf16, bf16, bf16), e.GELU_TANH, bias),
        Product(up, plain, (bf16, bf16, bf16), e.GELU_TANH_ALONE, bias),
        Product(up, plain, (bf16, bf16, bf16), e.GELU_EXACT, (None,)),
        Product(down, plain, (bf16, bf16, bf16), e.RESIDUAL, (Blank((width,), bf16),)),
        Product(down, flipped, (bf16, bf16, bf16), e.PLAIN),
        Product(up, flipped, (bf16, bf16, bf16), e.TIMES_SLOPE),
        Product(head, flipped, (bf16, bf16, bf16), e.ODDS, (*odds, None)),
        Product((width, 3 * width, tokens), gradient, (bf16, bf16, fp32), e.PLAIN),
        Product((padded, width, tokens), gradient, (bf16, bf16, fp32), e.ACCUMULATE),
        Product((padded, width, tokens), gradient, (bf16, bf16, bf16), e.ACCUMULATE),
        Product((width, width, width), plain, (bf16, bf16, bf16), e.QUADRATIC, (Blank((3, 3), fp32),), count=3),
        Product(up, flipped, (fp16, fp16, fp16), e.BLEND, (0.5, -2.0), count=2),
        Product((tokens, width - 3, 77), gradient, (fp32, fp32, fp32), e.PLAIN, aligned=(True, False, False)),
        Product(up, flipped, (FORWARD, FORWARD, bf16), e.BIAS, bias),
        Product(up, flipped, (FORWARD, FORWARD, FORWARD), e.GELU_TANH, bias),
        Product(up, flipped, (BACKWARD, FORWARD, BACKWARD), e.TIMES_SLOPE),
        Product(head, flipped, (FORWARD, FORWARD, None), e.ODDS, (*odds, None)),
        Product(head, flipped, (FORWARD, FORWARD, BACKWARD), e.LOGIT_GRADIENT, (*odds, by_token)),
        Product((width, 3 * width, tokens), flipped, (FORWARD, BACKWARD, fp32), e.ACCUMULATE),
    ]
