"""`embedding`: rows of a table, with a gradient that has the same bits on every run."""

from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from hotloop.errors import TensorError
from hotloop.functional.arguments import FLOATS, IDS, as_rows, check, check_ids, wide, wrong_shapes
from hotloop.functional.devices import kernels_for, note
from hotloop.functional.operators import operator
from hotloop.runtime.shapes import MAX_WIDTH


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """As `F.embedding`. The row `padding_idx` gets no gradient."""
    check("embedding", FLOATS, weight=weight)
    check("embedding", IDS, weight, input=input)
    if weight.dim() != 2 or (input.numel() and not weight.shape[0]):
        raise wrong_shapes("embedding", "weight must be (rows, width), with at least one row", weight=weight)
    rows = weight.shape[0]
    if padding_idx is not None and not (isinstance(padding_idx, int | Integral) and -rows <= padding_idx < rows):
        raise TensorError(f"embedding: padding_idx must be one of the table's {rows} rows, not {padding_idx!r}.")
    if weight.shape[1] > MAX_WIDTH:
        note(weight.device, "embedding", f"the kernel takes widths up to {MAX_WIDTH}")
    return _embedding(input, weight, -1 if padding_idx is None else padding_idx % rows)


@operator("embedding")
def _embedding(ids: Tensor, table: Tensor, padding: int) -> Tensor:
    check_ids("embedding", ids, len(table))
    if ids.numel() and table.shape[1] <= MAX_WIDTH and (kernels := kernels_for(table)):
        return kernels.embedding(ids, table)
    out = _empty_rows(ids, table, padding)  # a view, as F.embedding returns, could not be changed in place
    torch.index_select(table, 0, ids.flatten(), out=as_rows(out))
    return out


@operator("embedding_backward")
def _embedding_gradient(d_out: Tensor, ids: Tensor, rows: int, padding: int) -> Tensor:
    d_out, ids = as_rows(d_out), ids.flatten()
    if d_out.shape[1] <= MAX_WIDTH and (kernels := kernels_for(d_out)):
        d_table = kernels.embedding_backward(d_out, ids, rows)
    else:
        sums = torch.ops.aten.embedding_dense_backward(d_out.to(wide(d_out.dtype)), ids, rows, -1, False)
        d_table = sums.to(d_out.dtype)
    if padding >= 0:
        d_table[padding].zero_()
    return d_table


def _empty_rows(ids: Tensor, table: Tensor, padding: int) -> Tensor:
    return table.new_empty(*ids.shape, table.shape[1])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.rows, ctx.padding = inputs[1].shape[0], inputs[2]


def _backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return None, _embedding_gradient(d_out, *ctx.saved_tensors, ctx.rows, ctx.padding), None


_embedding.register_fake(_empty_rows)
_embedding_gradient.register_fake(lambda d_out, ids, rows, padding: d_out.new_empty(rows, d_out.shape[-1]))
_embedding.register_autograd(_backward, setup_context=_setup)
