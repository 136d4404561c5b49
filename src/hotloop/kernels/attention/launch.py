"""The entry to attention: sets out the arrays, and picks the version."""

from typing import Any

from torch import Tensor

from hotloop.kernels.attention import hopper, portable
from hotloop.kernels.attention.spans import BLOCK, Spans, find_spans
from hotloop.kernels.dropout import mask_key
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8, Operand, parts
from hotloop.runtime.random import Dropout

Packing = tuple[Spans, ...]
_FORWARD, _DQ, _DKV = range(3)


def pack(context: Context, positions: Tensor) -> Packing:
    return find_spans(context, positions, hopper.GROUPS)


def suits_hopper(context: Context, head_size: int, dropout: Dropout | None) -> bool:
    return context.facts.hopper and head_size == hopper.SIZE.value and dropout is None


def _by_head(x: Tensor, size: int) -> Tensor:
    """(tokens, heads * size) as (heads, tokens, size)."""
    return x.unflatten(1, (-1, size)).transpose(0, 1)


def _launch(
    context: Context,
    which: int,
    inputs: list[Tensor],
    result: Operand | None,
    rest: tuple[Any, ...],
    packing: Packing,
    dropout: Dropout | None,
) -> None:
    size = inputs[0].shape[2]
    rows, flipped, scale = (None, None, None) if result is None else parts(result)
    matrices = [*inputs, None if rows is None else _by_head(rows, size)]
    arguments = (
        matrices,
        None if flipped is None else flipped.unflatten(0, (-1, size)),
        (scale, *rest),
        packing[which],
    )
    if suits_hopper(context, size, dropout):
        hopper.launch(context, which, *arguments)
    else:
        portable.launch(context, which, *arguments, mask_key(dropout))


def attention(
    context: Context,
    qkv: Tensor,
    packing: Packing,
    heads: int,
    dropout: Dropout | None,
    out: Tensor,
    fp8_out: Fp8 | None,
) -> Tensor:
    """Fills `out` (tokens, width) with the mixed values, and `fp8_out` too. Returns log-sums for backward."""
    size, log_sums = out.shape[1] // heads, context.empty(heads, packing[_FORWARD].padded)
    inputs = [*_by_head(qkv, size).chunk(3), _by_head(out, size)]
    _launch(context, _FORWARD, inputs, fp8_out, (log_sums,), packing, dropout)
    return log_sums


def attention_backward(
    context: Context,
    d_out: Tensor,
    d_qkv: Operand,
    column_sums: bool,
    qkv: Tensor,
    packing: Packing,
    dropout: Dropout | None,
    out: Tensor,
    log_sums: Tensor,
) -> Tensor | None:
    """Fills `d_qkv`. Returns partial sums over its rows, if asked."""
    heads, padded = log_sums.shape
    size = out.shape[1] // heads
    (q, k, v), do = _by_head(qkv, size).chunk(3), _by_head(d_out, size)
    partials = context.empty(padded // BLOCK.value, qkv.shape[1]) if column_sums else None
    rest = (partials, log_sums, context.empty(heads, padded))
    _launch(context, _DQ, [q, do, _by_head(out, size), k, v], d_qkv, rest, packing, dropout)
    _launch(context, _DKV, [k, v, q, do], d_qkv, rest, packing, dropout)
    return partials
