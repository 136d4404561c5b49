"""The middle of attention in three steps: a softmax over whole rows of stored scores, and its backward.

This is for callers who want the weights themselves, or have a mask of their own. Each is one pass, bound by memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.attention.spans import HIDDEN
from hotloop.runtime.context import Context


@triton.jit
def _own_rows(count: int, keys: int, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, COLUMNS)[None, :]
    return rows, columns, rows * keys + columns, (rows < count) & (columns < keys)


@triton.jit
def _worth_reading(query: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """For a causal row: not the future, but enough of it to keep loads 16 bytes wide."""
    return columns < (query + 8) // 8 * 8


@triton.jit
def softmax_kernel(
    scores: tl.tensor,  # (batch, heads, queries, keys), in float32
    mask: tl.tensor,  # the same with any strides, or None: true where a key is seen, or a number to add
    strides: tl.tuple,
    weights: tl.tensor,
    factor: float,
    heads: int,
    queries: int,
    CAUSAL: tl.constexpr,
    count: int,  # of rows
    keys: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, offsets, inside = _own_rows(count, keys, ROWS, COLUMNS)
    query, seen, read = rows % queries, inside, inside
    if CAUSAL:
        seen, read = inside & (columns <= query), inside & _worth_reading(query, columns)
    x = tl.load(scores + offsets, read, 0.0) * factor
    if mask is not None:
        place = rows // queries // heads * strides[0] + rows // queries % heads * strides[1] + query * strides[2]
        given = tl.load(mask + place + columns.to(tl.int64) * strides[3], read, 0)
        if given.dtype.is_floating():
            x += given.to(tl.float32)
        else:
            seen &= given != 0
    x = tl.where(seen, x, HIDDEN)
    top = tl.max(x, 1)[:, None]
    odds = tl.exp(x - tl.where(top == HIDDEN, 0.0, top))
    total = tl.sum(odds, 1)[:, None]
    tl.store(weights + offsets, odds * tl.where(total == 0, 0.0, 1 / total), inside)  # a row that sees nothing: zeros


@triton.jit
def softmax_backward_kernel(
    d_weights: tl.tensor,
    weights: tl.tensor,
    d_scores: tl.tensor,
    queries: int,
    CAUSAL: tl.constexpr,
    count: int,
    keys: int,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows, columns, offsets, inside = _own_rows(count, keys, ROWS, COLUMNS)
    read = inside & _worth_reading(rows % queries, columns) if CAUSAL else inside
    w = tl.load(weights + offsets, read, 0.0).to(tl.float32)
    d = tl.load(d_weights + offsets, read, 0.0).to(tl.float32)
    tl.store(d_scores + offsets, w * (d - tl.sum(w * d, 1)[:, None]), inside)


def _launch(context: Context, kernel: object, *arguments: object, like: Tensor) -> None:
    keys = like.shape[-1]
    count, columns = like.numel() // keys, triton.next_power_of_2(keys)
    rows, warps = max(1, 2048 // columns), min(16, max(4, columns // 512))
    context.launch(kernel, (triton.cdiv(count, rows),), *arguments, count, keys, rows, columns, num_warps=warps)


def softmax(context: Context, scores: Tensor, mask: Tensor | None, factor: float, causal: bool, out: Tensor) -> None:
    strides = None if mask is None else mask.stride()
    _launch(context, softmax_kernel, scores, mask, strides, out, factor, *out.shape[1:3], causal, like=out)


def softmax_backward(context: Context, d_weights: Tensor, weights: Tensor, causal: bool, d_scores: Tensor) -> None:
    _launch(context, softmax_backward_kernel, d_weights, weights, d_scores, weights.shape[2], causal, like=weights)
