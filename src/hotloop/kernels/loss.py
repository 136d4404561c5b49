"""Cross-entropy without a pass over the logits.

The target's logit is computed first, from one row of the table. The head's matrix product then makes each rival's
odds against the target, p = exp(logit - target's logit), and leaves partial row sums S. From those alone,

    loss = log(1 + S)        and        d loss / d logits = (p, with -S at the target) / (1 + S).

In bfloat16 the odds are stored as they are, once. The division is by a number a row, so it is applied to the small
matrices beside p in the two backward products. The range ends at a loss of 88. The rare row above 44 is
computed again, relative to its largest logit.

FP8 has no such range. There the first product stores nothing, and a second one stores the gradient, already divided.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.fp8 import unscaling
from hotloop.kernels.gemm.epilogues import LOGIT_GRADIENT, ODDS
from hotloop.kernels.gemm.matmul import matmul
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import BACKWARD, Fp8, Operand, parts, probability_scale

_LARGEST_SUM = tl.constexpr(2.0**64)  # leaves room for the backward products, and keeps x / (1 + S) from underflow
_ROWS = tl.constexpr(16)
_BLOCK = tl.constexpr(64)


@triton.jit
def target_logits_kernel(
    x: tl.tensor,
    table: tl.tensor,
    scales: tl.tuple,  # of the two, if they are FP8
    targets: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    target = tl.load(targets + row).to(tl.int64)
    weights = tl.load(table + target * WIDTH + columns, (columns < WIDTH) & (target >= 0), 0.0).to(tl.float32)
    logit = tl.sum(tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * weights) * unscaling(
        scales
    )
    tl.store(out + row, tl.where(target >= 0, logit, float("inf")))  # without a target, all odds come out as zero


@triton.jit
def _rival_logits(
    x_rows: tl.tensor,
    table: tl.tensor,
    scales: tl.tuple,
    ids: tl.tensor,
    targets: tl.tensor,
    vocabulary: int,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    logits = tl.zeros((_ROWS, _BLOCK), tl.float32)
    for first in tl.range(0, WIDTH, _BLOCK, num_stages=1):
        k = first + tl.arange(0, _BLOCK)
        weights = tl.load(table + ids.to(tl.int64) * WIDTH + k[:, None], (ids < vocabulary) & (k[:, None] < WIDTH), 0.0)
        logits = tl.dot(tl.load(x_rows + k[None, :], k[None, :] < WIDTH, 0.0), weights, logits)
    return tl.where((ids < vocabulary) & (ids != targets[:, None]), logits * unscaling(scales), float("-inf"))


@triton.jit
def loss_kernel(
    x: tl.tensor,  # (tokens, WIDTH)
    table: tl.tensor,  # (at least `vocabulary`, WIDTH)
    scales: tl.tuple,
    targets: tl.tensor,
    target_logits: tl.tensor,
    partials: tl.tensor,  # (parts, tokens)
    odds: tl.tensor,  # (tokens, padded), or None; gets its entries at the targets
    losses: tl.tensor,  # out: (tokens,)
    totals: tl.tensor,  # out: (tokens,), 1 + S in the units of the row's odds
    tokens: int,
    parts: int,
    vocabulary: int,
    padded: int,
    WIDTH: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    inside = rows < tokens
    rows = tl.minimum(rows, tokens - 1).to(tl.int64)
    target = tl.load(targets + rows)
    target_logit = tl.load(target_logits + rows)

    running = tl.zeros((_BLOCK, _ROWS), tl.float32)
    for first in range(0, parts, _BLOCK):
        part = first + tl.arange(0, _BLOCK)[:, None]
        running += tl.load(partials + part * tokens + rows[None, :], part < parts, 0.0)
    rivals = tl.sum(running, 0)

    shift = target_logit
    if tl.max((rivals > _LARGEST_SUM).to(tl.int32)) > 0:  # slow, and almost never taken
        x_rows = x + rows[:, None] * WIDTH
        for first in range(0, vocabulary, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)[None, :]
            shift = tl.maximum(shift, tl.max(_rival_logits(x_rows, table, scales, ids, target, vocabulary, WIDTH), 1))
        rivals = tl.zeros((_ROWS,), tl.float32)
        for first in range(0, vocabulary, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)[None, :]
            again = tl.exp(_rival_logits(x_rows, table, scales, ids, target, vocabulary, WIDTH) - shift[:, None])
            rivals += tl.sum(again, 1)
            if odds is not None:
                is_rival = inside[:, None] & (ids < vocabulary) & (ids != target[:, None])
                tl.store(odds + rows[:, None] * padded + ids, again, is_rival)

    gap = tl.where(target >= 0, shift - target_logit, 0.0)  # zero unless the row was computed again
    total = tl.exp(-gap) + rivals
    tl.store(losses + rows, tl.where(target >= 0, gap + tl.log(total), 0.0), inside)
    tl.store(totals + rows, total, inside)
    if odds is not None:
        tl.store(odds + rows * padded + target, -rivals, inside & (target >= 0))


@triton.jit
def scale_rows_kernel(
    x: tl.tensor, factors: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(out + row * WIDTH + columns, values * tl.load(factors + row), columns < WIDTH)


class Scored(NamedTuple):
    target_logits: Tensor
    totals: Tensor


def cross_entropy(
    context: Context,
    x: Operand,
    table: Operand,
    vocabulary: int,
    targets: Tensor,
    losses: Tensor,
    odds: Tensor | None = None,
) -> Scored:
    """Fills `losses` for the logits x @ table.T and, if given, `odds`."""
    (tokens, width), padded = x.shape, 0 if odds is None else odds.stride(0)
    scored = Scored(context.empty(tokens), context.empty(tokens))
    operands = (parts(x)[0], parts(table)[0], (parts(x)[2], parts(table)[2]), targets, scored.target_logits)
    context.launch(target_logits_kernel, (tokens,), *operands, width, triton.next_power_of_2(width), num_warps=2)
    partials = matmul(context, x, table.T, odds, ODDS, scored.target_logits, targets, vocabulary, None)
    assert partials is not None
    rest = (partials, odds, losses, scored.totals, tokens, len(partials), vocabulary, padded, width)
    context.launch(loss_kernel, (triton.cdiv(tokens, _ROWS.value),), *operands, *rest)
    return scored


def cross_entropy_backward(
    context: Context,
    x: Operand,
    table: Operand,
    vocabulary: int,
    targets: Tensor,
    scale: Tensor,
    losses: Tensor,
    d_x: Tensor,
) -> tuple[Operand, Operand]:
    """Fills `losses`, and `d_x` with the gradient of the sum of scale * them. Returns the two factors of the table's.

    `scale` has a number for each token. In FP8 they are all the same.
    """
    (tokens, width), columns = x.shape, len(table)
    if isinstance(x, Fp8):
        log_sums = cross_entropy(context, x, table, vocabulary, targets, losses).target_logits + losses
        d_logits = Fp8.empty(context, tokens, columns, probability_scale(scale[0]), BACKWARD)
        matmul(context, x, table.T, d_logits, LOGIT_GRADIENT, log_sums, targets, vocabulary, torch.expm1(-losses))
        matmul(context, d_logits, table, d_x)
        return d_logits.T, x

    odds = context.empty(tokens, triton.cdiv(columns, 64) * 64, dtype=x.dtype)[:, :columns]  # rows start on 128 bytes
    factors = scale / cross_entropy(context, x, table, vocabulary, targets, losses, odds).totals
    matmul(context, odds, table, d_x)
    divided_x = context.empty(tokens, width, dtype=x.dtype)
    for rows, out in (d_x, d_x), (x, divided_x):
        context.launch(
            scale_rows_kernel, (tokens,), rows, factors, out, width, triton.next_power_of_2(width), num_warps=2
        )
    return odds.T, divided_x
