"""Cross-entropy without a pass over the logits.

The target's logit is computed first, from one row of the table. The head's matrix product then stores each rival's
odds against the target, p = exp(logit - target's logit), and leaves partial row sums S. From those alone,

    loss = log(1 + S)        and        d loss / d logits = (p, with -S at the target) / (1 + S).

The division is by a number a row, so it is applied to the small matrices beside p in the two backward products. The
odds are written once and never revisited. bfloat16 has the range for them up to a loss of about 88; the rare row that
comes near is computed again, relative to its largest logit.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.gemm.epilogues import ODDS
from hotloop.kernels.gemm.matmul import matmul
from hotloop.runtime.context import Context

_LARGEST_SUM = tl.constexpr(2.0**64)  # leaves room for the backward products, and keeps x / (1 + S) from underflow
_ROWS = tl.constexpr(16)
_BLOCK = tl.constexpr(64)


@triton.jit
def target_logits_kernel(
    x: tl.tensor, table: tl.tensor, targets: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    target = tl.load(targets + row).to(tl.int64)
    weights = tl.load(table + target * WIDTH + columns, (columns < WIDTH) & (target >= 0), 0.0).to(tl.float32)
    logit = tl.sum(tl.load(x + row * WIDTH + columns, columns < WIDTH, 0.0).to(tl.float32) * weights)
    tl.store(out + row, tl.where(target >= 0, logit, float("inf")))  # without a target, all odds come out as zero


@triton.jit
def _rival_logits(
    x_rows: tl.tensor, table: tl.tensor, ids: tl.tensor, targets: tl.tensor, vocabulary: int, WIDTH: tl.constexpr
) -> tl.tensor:
    logits = tl.zeros((_ROWS, _BLOCK), tl.float32)
    for first in tl.range(0, WIDTH, _BLOCK, num_stages=1):
        k = first + tl.arange(0, _BLOCK)
        weights = tl.load(table + ids.to(tl.int64) * WIDTH + k[:, None], (ids < vocabulary) & (k[:, None] < WIDTH), 0.0)
        logits = tl.dot(tl.load(x_rows + k[None, :], k[None, :] < WIDTH, 0.0), weights, logits)
    return tl.where((ids < vocabulary) & (ids != targets[:, None]), logits, float("-inf"))


@triton.jit
def loss_kernel(
    x: tl.tensor,  # (tokens, WIDTH)
    table: tl.tensor,  # (padded, WIDTH)
    targets: tl.tensor,
    target_logits: tl.tensor,
    partials: tl.tensor,  # (parts, tokens)
    odds: tl.tensor,  # (tokens, padded); gets its entries at the targets
    losses: tl.tensor,  # out: (tokens,)
    scale: tl.tensor,  # scalar: the weight of one token's loss. None if no gradient is wanted
    factors: tl.tensor,  # out: (tokens,), scale / (1 + S)
    scaled_x: tl.tensor,  # out: x * factors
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
    x_rows, odds_rows = x + rows[:, None] * WIDTH, odds + rows * padded

    running = tl.zeros((_BLOCK, _ROWS), tl.float32)
    for first in range(0, parts, _BLOCK):
        part = first + tl.arange(0, _BLOCK)[:, None]
        running += tl.load(partials + part * tokens + rows[None, :], part < parts, 0.0)
    rivals = tl.sum(running, 0)

    shift = target_logit
    if tl.max((rivals > _LARGEST_SUM).to(tl.int32)) > 0:  # slow, and almost never taken
        for first in range(0, vocabulary, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)[None, :]
            shift = tl.maximum(shift, tl.max(_rival_logits(x_rows, table, ids, target, vocabulary, WIDTH), 1))
        rivals = tl.zeros((_ROWS,), tl.float32)
        for first in range(0, vocabulary, _BLOCK):
            ids = first + tl.arange(0, _BLOCK)[None, :]
            again = tl.exp(_rival_logits(x_rows, table, ids, target, vocabulary, WIDTH) - shift[:, None])
            tl.store(odds_rows[:, None] + ids, again, inside[:, None] & (ids < vocabulary) & (ids != target[:, None]))
            rivals += tl.sum(again, 1)

    gap = tl.where(target >= 0, shift - target_logit, 0.0)  # zero unless the row was computed again
    total = tl.exp(-gap) + rivals
    tl.store(losses + rows, gap + tl.log(total), inside)
    if scale is not None:
        tl.store(odds_rows + target, -rivals, inside & (target >= 0))
        factor = tl.load(scale) / total
        tl.store(factors + rows, factor, inside)
        for first in range(0, WIDTH, 256):
            columns = first + tl.arange(0, 256)[None, :]
            values = tl.load(x_rows + columns, columns < WIDTH).to(tl.float32) * factor[:, None]
            tl.store(scaled_x + rows[:, None] * WIDTH + columns, values, inside[:, None] & (columns < WIDTH))


@triton.jit
def scale_rows_kernel(x: tl.tensor, factors: tl.tensor, WIDTH: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, COLUMNS)
    values = tl.load(x + row * WIDTH + columns, columns < WIDTH).to(tl.float32)
    tl.store(x + row * WIDTH + columns, values * tl.load(factors + row), columns < WIDTH)


def cross_entropy(
    context: Context, x: Tensor, table: Tensor, vocabulary: int, targets: Tensor, losses: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills `losses` for the logits x @ table.T. Returns odds, factors and x * factors.

    Given `scale`, the gradient of scale * sum(losses) with respect to the logits is odds * factors[:, None].
    """
    (tokens, width), padded = x.shape, len(table)
    target_logits, factors = context.empty(tokens), context.empty(tokens)
    odds, scaled_x = context.empty(tokens, padded, dtype=x.dtype), context.empty(tokens, width, dtype=x.dtype)
    columns = triton.next_power_of_2(width)
    context.launch(target_logits_kernel, (tokens,), x, table, targets, target_logits, width, columns, num_warps=2)
    partials = matmul(context, x, table.T, odds, ODDS, target_logits, targets, vocabulary)
    assert partials is not None
    context.launch(
        loss_kernel, (triton.cdiv(tokens, _ROWS.value),),
        x, table, targets, target_logits, partials, odds, losses, scale, factors, scaled_x,
        tokens, len(partials), vocabulary, padded, width,
    )  # fmt: skip
    return odds, factors, scaled_x


def scale_rows(context: Context, x: Tensor, factors: Tensor) -> None:
    """x *= factors[:, None]"""
    tokens, width = x.shape
    context.launch(scale_rows_kernel, (tokens,), x, factors, width, triton.next_power_of_2(width), num_warps=2)
