"""The entry to attention: sets out the arrays, and picks the version."""

from functools import cached_property

from torch import Tensor

from hotloop.kernels.attention import hopper, portable
from hotloop.kernels.attention.spans import Spans, balanced_order
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout


class Packing:
    def __init__(self, positions: Tensor) -> None:
        spans = Spans.of(positions)
        self.spans = (spans.of_queries, spans.of_keys)

    @cached_property
    def orders(self) -> tuple[Tensor, Tensor]:
        return balanced_order(self.spans[0], 64 * hopper.DQ[0]), balanced_order(self.spans[1], 64 * hopper.DKV[0])


def _by_head(x: Tensor, heads: int, parts: int) -> list[Tensor]:
    """(tokens, parts * width) as `parts` views of shape (heads, tokens, head size)."""
    return list(x.view(len(x), parts, heads, -1).permute(1, 2, 0, 3))


def suits_hopper(context: Context, head_size: int, dropout: Dropout | None) -> bool:
    return context.facts.hopper and head_size == hopper.SIZE.value and dropout is None


def attention(
    context: Context, qkv: Tensor, packing: Packing, heads: int, dropout: Dropout | None
) -> tuple[Tensor, Tensor]:
    """Returns the mixed values (tokens, width), and the log-sums that backward needs."""
    out = context.empty(len(qkv), qkv.shape[1] // 3, dtype=qkv.dtype)
    log_sums = context.empty(heads, packing.spans[0].shape[1])
    arrays = (_by_head(qkv, heads, 3), _by_head(out, heads, 1)[0], log_sums, packing.spans[0])
    if suits_hopper(context, out.shape[1] // heads, dropout):
        hopper.forward(context, *arrays, packing.orders[0])
    else:
        portable.forward(context, *arrays, dropout)
    return out, log_sums


def attention_backward(
    context: Context,
    d_out: Tensor,
    qkv: Tensor,
    packing: Packing,
    dropout: Dropout | None,
    out: Tensor,
    log_sums: Tensor,
    column_sums: bool,
) -> tuple[Tensor, Tensor | None]:
    """Returns the gradient of `qkv` and, if asked, partial sums over its rows."""
    heads, padded = log_sums.shape
    d_qkv = context.empty(*qkv.shape, dtype=qkv.dtype)
    partials = context.empty(padded // 64, qkv.shape[1]) if column_sums else None
    arrays = (
        _by_head(qkv, heads, 3),
        _by_head(out, heads, 1)[0],
        _by_head(d_out, heads, 1)[0],
        _by_head(d_qkv, heads, 3),
        (log_sums, context.empty(heads, padded), partials),
        packing.spans,
    )
    if suits_hopper(context, out.shape[1] // heads, dropout):
        hopper.backward(context, *arrays, packing.orders)
    else:
        portable.backward(context, *arrays, dropout)
    return d_qkv, partials
