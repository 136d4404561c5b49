"""Layer norm, fused with the residual add before it.

Both directions are bound by memory, so each makes one pass and does everything that touches these rows while they
are in registers. Forward: bias, dropout, residual add, norm. Backward: the norm's gradient, the residual add, dropout
again, and partial sums for three parameter gradients.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.dropout import MaskKey, kept, mask_key
from hotloop.runtime.context import Context
from hotloop.runtime.random import Dropout


@triton.jit
def _dropped(x: tl.tensor, key: MaskKey, rows: tl.tensor) -> tl.tensor:
    return tl.where(kept(key, rows, 0, 0, x.shape[1]), x * key.gain, 0.0)


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,  # (tokens, WIDTH), or None
    branch: tl.tensor,  # (tokens, WIDTH)
    branch_bias: tl.tensor,  # (WIDTH,), or None
    key: MaskKey,
    weight: tl.tensor,  # (WIDTH,)
    bias: tl.tensor,  # (WIDTH,), or None
    total: tl.tensor,  # out: (tokens, WIDTH)
    normed: tl.tensor,  # out: (tokens, WIDTH)
    moments: tl.tensor,  # out: (2, tokens), the mean and 1 / deviation
    tokens: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = rows[:, None].to(tl.int64) * WIDTH + columns
    inside = (rows[:, None] < tokens) & (columns < WIDTH)

    x = tl.load(branch + offsets, inside, 0.0).to(tl.float32)
    if branch_bias is not None:
        x += tl.load(branch_bias + columns, columns < WIDTH, 0.0)
    if key is not None:
        x = _dropped(x, key, rows)
    if residual is not None:
        x += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
    x = x.to(total.dtype.element_ty)  # normalise what is stored, since that is what backward will see
    tl.store(total + offsets, x, inside)

    mean = tl.sum(x.to(tl.float32), 1) / WIDTH
    centred = tl.where(columns < WIDTH, x.to(tl.float32) - mean[:, None], 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + epsilon)
    y = centred * inverse_deviation[:, None] * tl.load(weight + columns, columns < WIDTH)
    if bias is not None:
        y += tl.load(bias + columns, columns < WIDTH)
    tl.store(normed + offsets, y, inside)
    tl.store(moments + rows, mean, rows < tokens)
    tl.store(moments + tokens + rows, inverse_deviation, rows < tokens)


@triton.jit
def add_norm_backward_kernel(
    d_normed: tl.tensor,  # (tokens, WIDTH)
    d_total: tl.tensor,  # (tokens, WIDTH), or None
    total: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    key: MaskKey,
    d_residual: tl.tensor,  # out: (tokens, WIDTH)
    d_branch: tl.tensor,  # out, with dropout only: (tokens, WIDTH)
    partials: tl.tensor,  # out: (SUMS, programs, WIDTH) for the weight, the bias and the branch's bias
    tokens: int,
    SUMS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # Few programs, each looping over many rows, leave few partial sums.
    program, programs = tl.program_id(0), tl.num_programs(0)
    columns = tl.arange(0, COLUMNS)
    gain = tl.load(weight + columns, columns < WIDTH, 0.0)[None, :]
    d_weight = tl.zeros((COLUMNS,), tl.float32)
    d_bias = tl.zeros((COLUMNS,), tl.float32)
    d_branch_bias = tl.zeros((COLUMNS,), tl.float32)

    for first in tl.range(program * ROWS, tokens, programs * ROWS, num_stages=STAGES):
        rows = first + tl.arange(0, ROWS)
        offsets = rows[:, None].to(tl.int64) * WIDTH + columns[None, :]
        inside = (rows[:, None] < tokens) & (columns[None, :] < WIDTH)
        dy = tl.load(d_normed + offsets, inside, 0.0).to(tl.float32)
        x = tl.load(total + offsets, inside, 0.0).to(tl.float32)
        dx = tl.load(d_total + offsets, inside, 0.0).to(tl.float32) if d_total is not None else 0.0
        mean = tl.load(moments + rows, rows < tokens, 0.0)[:, None]
        inverse_deviation = tl.load(moments + tokens + rows, rows < tokens, 0.0)[:, None]

        # A row's gradient loses its components along the ones vector and along the row: the norm ignores both.
        unit = (x - mean) * inverse_deviation
        d_unit = dy * gain
        along_ones = tl.sum(d_unit, 1)[:, None] / WIDTH
        along_unit = tl.sum(d_unit * unit, 1)[:, None] / WIDTH
        dx += (d_unit - along_ones - unit * along_unit) * inverse_deviation
        tl.store(d_residual + offsets, dx, inside)
        if key is not None:
            dx = _dropped(dx, key, rows)
            tl.store(d_branch + offsets, dx, inside)

        d_weight += tl.sum(dy * unit, 0)
        d_bias += tl.sum(dy, 0)
        d_branch_bias += tl.sum(dx, 0)

    sums = (d_weight, d_bias, d_branch_bias)
    for index in tl.static_range(SUMS):
        tl.store(partials + (index * programs + program) * WIDTH + columns, sums[index], columns < WIDTH)


FORWARD = (1, 1024)  # rows, elements a warp
BACKWARD = (4, 256, 1, 4)  # rows, columns a warp, stages, programs per SM


def add_norm(
    context: Context,
    residual: Tensor | None,
    branch: Tensor,
    branch_bias: Tensor | None,
    dropout: Dropout | None,
    weight: Tensor,
    bias: Tensor | None,
    epsilon: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns total = residual + dropout(branch + branch_bias), its layer norm, and the moments for backward."""
    tokens, width = branch.shape
    total, normed = (context.empty(tokens, width, dtype=branch.dtype) for _ in range(2))
    moments = context.empty(2, tokens)
    columns = triton.next_power_of_2(width)
    rows = max(1, FORWARD[0] * 1024 // columns)
    context.launch(
        add_norm_kernel, (triton.cdiv(tokens, rows),),
        residual, branch, branch_bias, mask_key(dropout), weight, bias, total, normed, moments, tokens, epsilon,
        WIDTH=width, ROWS=rows, COLUMNS=columns, num_warps=rows * columns // FORWARD[1],
    )  # fmt: skip
    return total, normed, moments


def add_norm_backward(
    context: Context,
    d_normed: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    moments: Tensor,
    weight: Tensor,
    dropout: Dropout | None,
    sums: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the residual and of the branch, and partial sums (sums, count, width).

    The partial sums are for the first `sums` of: the weight, the bias, the branch's bias.
    """
    tokens, width = total.shape
    d_residual = context.empty(tokens, width, dtype=total.dtype)
    d_branch = context.empty(tokens, width, dtype=total.dtype) if dropout else d_residual
    columns = triton.next_power_of_2(width)
    rows, warps = BACKWARD[0], min(max(columns // BACKWARD[1], 1), 16)
    programs = context.resident_grid(triton.cdiv(tokens, rows), max(1, BACKWARD[3] * 1024 // max(columns, 1024)))
    partials = context.empty(sums, programs, width)
    context.launch(
        add_norm_backward_kernel, (programs,),
        d_normed, d_total, total, moments, weight, mask_key(dropout), d_residual, d_branch, partials, tokens,
        SUMS=sums, WIDTH=width, ROWS=rows, COLUMNS=columns, STAGES=BACKWARD[2], num_warps=warps,
    )  # fmt: skip
    return d_residual, d_branch, partials
