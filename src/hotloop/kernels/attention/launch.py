"""The entry to attention: sets out the arrays, and runs the version that the tuner has found right and fastest."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.attention import hopper, portable
from hotloop.kernels.attention.spans import BLOCK, Spans, find_spans
from hotloop.kernels.dropout import mask_key
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import BACKWARD, FORWARD, Fp8, Operand, parts
from hotloop.runtime.random import Dropout
from hotloop.runtime.tuner import Trial

Packing = tuple[Spans, ...]
_FORWARD, _DQ, _DKV = range(3)


class Attended(NamedTuple):
    """What forward leaves for backward."""

    qkv: Tensor
    packing: Packing
    factor: float
    dropout: Dropout | None
    out: Tensor
    log_sums: Tensor  # (heads, padded tokens)
    version: str


def pack(context: Context, positions: Tensor) -> Packing:
    return find_spans(context, positions, hopper.GROUPS)


def suits_hopper(context: Context, head_size: int, dropout: Dropout | None) -> bool:
    return context.facts.hopper and head_size == hopper.SIZE.value and dropout is None


def _by_head(x: Tensor, size: int) -> Tensor:
    """(tokens, heads * size) as (heads, tokens, size)."""
    return x.unflatten(1, (-1, size)).transpose(0, 1)


def _launch(
    context: Context, which: int, inputs: list[Tensor], result: Operand | None, rest: tuple[Any, ...], saved: Attended
) -> None:
    size = inputs[0].shape[2]
    rows, flipped, scale = (None, None, None) if result is None else parts(result)
    matrices = [*inputs, None if rows is None else _by_head(rows, size)]
    flipped = None if flipped is None else flipped.unflatten(0, (-1, size))
    arguments = (context, which, matrices, flipped, (scale, *rest), saved.packing[which])
    if saved.version == "gluon":
        hopper.launch(*arguments, saved.factor)
    else:
        portable.launch(*arguments, mask_key(saved.dropout), saved.factor)


def attention(
    context: Context,
    qkv: Tensor,
    packing: Packing,
    heads: int,
    factor: float,
    dropout: Dropout | None,
    fp8_out: Fp8 | None,
    version: str | None = None,
) -> Attended:
    """The mixed values are the result's `out`, (tokens, width). They also fill `fp8_out`, if that is given."""
    tokens, size = len(qkv), qkv.shape[1] // (3 * heads)
    if version is None and suits_hopper(context, size, dropout):
        version = context.choose(Attention(tokens, heads, fp8_out is not None))
    out, log_sums = context.empty(tokens, heads * size, dtype=qkv.dtype), context.empty(heads, packing[_FORWARD].padded)
    saved = Attended(qkv, packing, factor, dropout, out, log_sums, version or "triton")
    _launch(context, _FORWARD, [*_by_head(qkv, size).chunk(3), _by_head(out, size)], fp8_out, (log_sums,), saved)
    return saved


def attention_backward(
    context: Context, d_out: Tensor, saved: Attended, d_qkv: Operand, column_sums: bool
) -> Tensor | None:
    """Fills `d_qkv`. Returns partial sums over its rows, if asked."""
    heads, padded = saved.log_sums.shape
    size = d_out.shape[1] // heads
    (q, k, v), do = _by_head(saved.qkv, size).chunk(3), _by_head(d_out, size)
    partials = context.empty(padded // BLOCK.value, 3 * heads * size) if column_sums else None
    rest = (partials, saved.log_sums, context.empty(heads, padded))
    _launch(context, _DQ, [q, do, _by_head(saved.out, size), k, v], d_qkv, rest, saved)
    _launch(context, _DKV, [k, v, q, do], d_qkv, rest, saved)
    return partials


@dataclass(frozen=True)
class Attention:
    """Forward and backward together, as a problem for the tuner, where both versions apply."""

    tokens: int
    heads: int
    fp8: bool

    @property
    def name(self) -> str:
        return f"attention {self.tokens}x{self.heads}" + " fp8" * self.fp8

    def candidates(self, facts: Facts) -> list[str]:
        return ["gluon", "triton"]

    def trial(self, context: Context) -> Trial:
        tokens, size, document = self.tokens, hopper.SIZE.value, 1024
        generator = torch.Generator(context.device).manual_seed(0)
        qkv, d_out = (
            context.empty(tokens, count * self.heads * size, dtype=torch.bfloat16).normal_(generator=generator)
            for count in (3, 1)
        )
        positions = torch.arange(tokens, dtype=torch.int32, device=context.device) % document
        scale = torch.tensor([1 / 16, 16, 0, 0], device=context.device)

        def run(candidate: str) -> tuple[Operand, Operand, Tensor | None]:
            fp8_out = Fp8.empty(context, tokens, d_out.shape[1], scale, FORWARD) if self.fp8 else None
            d_qkv = Fp8.empty(context, tokens, qkv.shape[1], scale, BACKWARD) if self.fp8 else torch.empty_like(qkv)
            saved = attention(context, qkv, pack(context, positions), self.heads, size**-0.5, None, fp8_out, candidate)
            return fp8_out or saved.out, d_qkv, attention_backward(context, d_out, saved, d_qkv, column_sums=True)

        def expected(rows: slice) -> tuple[Tensor, Tensor]:
            leaf = qkv[rows].float().requires_grad_()
            with torch.enable_grad():
                q, k, v = _by_head(leaf, size).chunk(3)
                out = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(0, 1).flatten(1)
            return out.detach(), torch.autograd.grad(out, leaf, d_out[rows].float())[0]

        def is_right(candidate: str) -> bool:
            out, d_qkv, partials = run(candidate)
            assert partials is not None
            checks = []
            for first in {0, (tokens - 1) // document * document}:  # the first document and the last
                rows, blocks = (
                    slice(first, first + document),
                    slice(first // BLOCK.value, (first + document) // BLOCK.value),
                )
                wanted_out, wanted_d = expected(rows)
                checks.append(_close(partials[blocks].sum(0), wanted_d.sum(0), d_qkv.dtype))
                for got, wanted in (out[rows], wanted_out), (d_qkv[rows], wanted_d):
                    layouts = (
                        [got.widened(torch.float32), got.T.widened(torch.float32).T] if isinstance(got, Fp8) else [got]
                    )
                    checks += [_close(x, wanted, got.dtype) for x in layouts]
            for x in *parts(out)[:2], *parts(d_qkv)[:2], partials:
                if x is not None:
                    x.fill_(torch.nan)  # the next candidate gets this memory, and must not find the answer in it
            return all(checks)

        return Trial(run, is_right)


def _close(got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
    """Within one step of `dtype` on the whole, which is about four times the error of one rounding."""
    return bool((got - wanted).norm() <= torch.finfo(dtype).eps * wanted.norm())
