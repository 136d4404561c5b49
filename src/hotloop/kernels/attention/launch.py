"""The entry to attention: sets out the arrays, and runs the version that the tuner has found right and fastest."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.kernels.attention import hopper, portable
from hotloop.kernels.attention.rectangles import Rectangles, rectangles
from hotloop.kernels.attention.spans import BLOCK, Spans, find_spans
from hotloop.kernels.dropout import mask_key
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import BACKWARD, FORWARD, Fp8, Operand, parts
from hotloop.runtime.random import Dropout
from hotloop.runtime.tuner import Sized, Trial

Packing = tuple[Spans, ...] | tuple[Rectangles, ...]  # one for each kernel
Result = tuple[Tensor | None, ...]  # (heads, tokens, size), and for FP8 its flipped copy and its scale
_FORWARD, _DQ, _DKV = range(3)
_DOCUMENT = 1024  # tokens, in the tuner's trials


class Attended(NamedTuple):
    """What forward and backward share. The first four are (heads, tokens, size)."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    log_sums: Tensor  # (heads, padded tokens)
    packing: Packing
    factor: float
    dropout: Dropout | None
    version: str


def suits_hopper(context: Context, head_size: int, dropout: Dropout | None) -> bool:
    return context.facts.hopper and head_size == hopper.SIZE.value and dropout is None


def choose_version(context: Context, q: Tensor, dropout: Dropout | None, fp8: bool = False) -> str:
    """For causal attention within documents."""
    heads, tokens, size = q.shape
    return context.choose(Attention(tokens, heads, fp8, q.dtype)) if suits_hopper(context, size, dropout) else "triton"


def _by_head(x: Tensor, size: int) -> Tensor:
    """(tokens, heads * size) as (heads, tokens, size)."""
    return x.unflatten(1, (-1, size)).transpose(0, 1)


def _result_by_head(result: Operand | None, size: int) -> tuple[Tensor | None, ...]:
    rows, flipped, scale = (None, None, None) if result is None else parts(result)
    return (
        None if rows is None else _by_head(rows, size),
        None if flipped is None else flipped.unflatten(0, (-1, size)),
        scale,
    )


def _launch(context: Context, which: int, saved: Attended, inputs: list[Tensor], result: Result, *rest: Any) -> None:
    rows, flipped, scale = result
    arguments = (context, which, [*inputs, rows], flipped, (scale, *rest), saved.packing[which])
    if saved.version == "gluon":
        hopper.launch(*arguments, saved.factor)
    else:
        portable.launch(*arguments, mask_key(saved.dropout), saved.factor)


def forward(context: Context, saved: Attended, fp8_out: Result = (None, None, None)) -> None:
    """Fills `out` and `log_sums`."""
    _launch(context, _FORWARD, saved, [saved.q, saved.k, saved.v, saved.out], fp8_out, saved.log_sums)


def backward(context: Context, saved: Attended, d_out: Tensor, d_qkv: Result, partials: Tensor | None = None) -> None:
    """Fills `d_qkv`, which has three times the heads."""
    rest = (d_qkv, partials, saved.log_sums, context.empty(*saved.log_sums.shape))
    _launch(context, _DQ, saved, [saved.q, d_out, saved.out, saved.k, saved.v], *rest)
    _launch(context, _DKV, saved, [saved.k, saved.v, saved.q, d_out], *rest)


def pack_evenly(context: Context, batch: int, queries: int, keys: int, causal: bool, version: str) -> Packing:
    if version == "gluon":
        return find_spans(context, None, batch * queries, queries, hopper.GROUPS)
    return rectangles(batch, queries, keys, causal)


# The next three are for the model's flat arrays.
def pack(context: Context, positions: Tensor) -> Packing:
    return find_spans(context, positions, len(positions), len(positions), hopper.GROUPS)


def attention(
    context: Context,
    qkv: Tensor,
    packing: Packing,
    heads: int,
    factor: float,
    dropout: Dropout | None,
    fp8_out: Fp8 | None,
    version: str | None = None,
) -> tuple[Operand, Attended]:
    """The mixed values, (tokens, width), are in `fp8_out` if that is given."""
    tokens, size = len(qkv), qkv.shape[1] // (3 * heads)
    q, k, v = _by_head(qkv, size).chunk(3)
    version = version or choose_version(context, q, dropout, fp8_out is not None)
    out, log_sums = context.empty(tokens, heads * size, dtype=qkv.dtype), context.empty(heads, packing[_FORWARD].padded)
    saved = Attended(q, k, v, _by_head(out, size), log_sums, packing, factor, dropout, version)
    forward(context, saved, _result_by_head(fp8_out, size))
    return fp8_out or out, saved


def attention_backward(
    context: Context, d_out: Tensor, saved: Attended, d_qkv: Operand, column_sums: bool
) -> Tensor | None:
    """Fills `d_qkv`. Returns partial sums over its rows, if asked."""
    size, blocks = saved.q.shape[2], saved.log_sums.shape[1] // BLOCK.value
    partials = context.empty(blocks, 3 * d_out.shape[1]) if column_sums else None
    backward(context, saved, _by_head(d_out, size), _result_by_head(d_qkv, size), partials)
    return partials


@dataclass(frozen=True)
class Attention(Sized):
    """Forward and backward together, as a problem for the tuner, where both versions apply."""

    tokens: int
    heads: int
    fp8: bool
    dtype: torch.dtype = torch.bfloat16

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.heads, self.tokens, _DOCUMENT, hopper.SIZE.value

    @property
    def kind(self) -> str:
        return "attention " + ("fp8" if self.fp8 else str(self.dtype).removeprefix("torch."))

    def candidates(self, facts: Facts) -> list[str]:
        return ["gluon", "triton"]

    def trial(self, context: Context) -> Trial:
        tokens, size, document = self.tokens, hopper.SIZE.value, _DOCUMENT
        generator = torch.Generator(context.device).manual_seed(0)
        qkv, d_out = (
            context.empty(tokens, count * self.heads * size, dtype=self.dtype).normal_(generator=generator)
            for count in (3, 1)
        )
        positions = torch.arange(tokens, dtype=torch.int32, device=context.device) % document
        scale = torch.tensor([1 / 16, 16, 0, 0], device=context.device)

        def run(candidate: str) -> tuple[Operand, Operand, Tensor | None]:
            fp8_out = Fp8.empty(context, tokens, d_out.shape[1], scale, FORWARD) if self.fp8 else None
            d_qkv = Fp8.empty(context, tokens, qkv.shape[1], scale, BACKWARD) if self.fp8 else torch.empty_like(qkv)
            packing = pack(context, positions)
            out, saved = attention(context, qkv, packing, self.heads, size**-0.5, None, fp8_out, candidate)
            return out, d_qkv, attention_backward(context, d_out, saved, d_qkv, column_sums=True)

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
