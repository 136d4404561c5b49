"""The entry to attention: sets out the arrays, and runs one of its two versions."""

from typing import Any, NamedTuple

from torch import Tensor

from hotloop.kernels.attention import hopper, portable
from hotloop.kernels.attention.rectangles import Rectangles, rectangles
from hotloop.kernels.attention.spans import BLOCK, Spans, find_spans
from hotloop.kernels.dropout import mask_key
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8, Operand, parts
from hotloop.runtime.random import Dropout

Packing = tuple[Spans, ...] | tuple[Rectangles, ...]  # one for each kernel
Result = tuple[Tensor | None, ...]  # (heads, tokens, size), and for FP8 its flipped copy and its scale
_FORWARD, _DQ, _DKV = range(3)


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


def by_head(x: Tensor, size: int) -> Tensor:
    """(tokens, heads * size) as (heads, tokens, size)."""
    return x.unflatten(1, (-1, size)).transpose(0, 1)


def _result_by_head(result: Operand | None, size: int) -> Result:
    rows, flipped, scale = parts(result)
    return (
        None if rows is None else by_head(rows, size),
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
    version: str,
) -> tuple[Operand, Attended]:
    """The mixed values, (tokens, width), are in `fp8_out` if that is given."""
    tokens, size = len(qkv), qkv.shape[1] // (3 * heads)
    q, k, v = by_head(qkv, size).chunk(3)
    out, log_sums = context.empty(tokens, heads * size, dtype=qkv.dtype), context.empty(heads, packing[_FORWARD].padded)
    saved = Attended(q, k, v, by_head(out, size), log_sums, packing, factor, dropout, version)
    forward(context, saved, _result_by_head(fp8_out, size))
    return fp8_out or out, saved


def attention_backward(
    context: Context, d_out: Tensor, saved: Attended, d_qkv: Operand, column_sums: bool
) -> Tensor | None:
    """Fills `d_qkv`. Returns partial sums over its rows, if asked."""
    size, blocks = saved.q.shape[2], saved.log_sums.shape[1] // BLOCK.value
    partials = context.empty(blocks, 3 * d_out.shape[1]) if column_sums else None
    backward(context, saved, by_head(d_out, size), _result_by_head(d_qkv, size), partials)
    return partials
