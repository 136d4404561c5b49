"""Layer norm, fused with the residual add before it.

Both directions are bound by memory, so each makes one pass and does everything that touches these rows while they
are in registers. Forward: bias, dropout, residual add, norm. Backward: the norm's gradient, the residual add, dropout
again, and partial sums for three parameter gradients. A program loops over rows, loading ahead.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import vector
from hotloop.kernels.dropout import MaskKey, factors, mask_key
from hotloop.kernels.fp8 import flip_rows, narrow, note_peak
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Operand, parts
from hotloop.runtime.random import Dropout


@triton.jit
def _dropped(x: tl.tensor, key: MaskKey, rows: tl.tensor) -> tl.tensor:
    if key is not None:
        x *= factors(key, rows, x.shape[1])
    return x


@triton.jit
def _offsets(rows: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Eight elements a thread in every type. For FP8 the compiler would take 16, and compute everything twice."""
    return tl.max_contiguous(rows[:, None].to(tl.int64) * WIDTH + columns[None, :], (1, 8))


@triton.jit
def _own_rows(tokens: int, run: int, scale: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's first row, how far it moves each time, and how many times.

    Programs sweep from the last rows, which the product before has left in L2, to the first, which the next one wants.
    For FP8 each needs one unbroken run instead.
    """
    program, programs = tl.program_id(0), tl.num_programs(0)
    if scale is None:
        groups = tl.cdiv(tokens, ROWS) - program
        first, stride, count = (groups - 1) * ROWS, -programs * ROWS, tl.cdiv(groups, programs)
    else:
        first, stride, count = program * run, ROWS, tl.minimum(run, tokens - program * run) // ROWS
    return first, stride, count


@triton.jit
def add_norm_kernel(
    residual: tl.tensor,  # (tokens, WIDTH), or None
    branch: tl.tensor,  # (tokens, WIDTH)
    branch_bias: tl.tensor,  # (WIDTH,), or None
    key: MaskKey,
    weight: tl.tensor,  # (WIDTH,), or None
    bias: tl.tensor,  # (WIDTH,), or None
    total: tl.tensor,  # out: (tokens, WIDTH); None if there is nothing to add
    moments: tl.tensor,  # out: (2, tokens), the mean and 1 / deviation
    normed: tl.tensor,  # out: (tokens, WIDTH)
    flipped: tl.tensor,  # out, for FP8: (WIDTH, tokens)
    scale: tl.tensor,
    epsilon: float,
    tokens: int,
    run: int,  # rows for each program
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    FLIPPED_ROWS: tl.constexpr,
) -> None:
    first, stride, count = _own_rows(tokens, run, scale, ROWS)
    columns = tl.arange(0, COLUMNS)
    added, gain, shift = (
        vector(branch_bias, columns, WIDTH),
        vector(weight, columns, WIDTH, 1.0),
        vector(bias, columns, WIDTH),
    )
    peaks = tl.zeros((COLUMNS,), tl.float32)

    for step in tl.range(count, num_stages=STAGES):
        rows = first + step * stride + tl.arange(0, ROWS)
        offsets = _offsets(rows, columns, WIDTH)
        inside = (rows[:, None] < tokens) & (columns[None, :] < WIDTH)
        x = tl.load(branch + offsets, inside, 0.0).to(tl.float32)
        if total is not None:
            x = _dropped(x + added, key, rows)
            if residual is not None:
                x += tl.load(residual + offsets, inside, 0.0).to(tl.float32)
            tl.store(total + offsets, x, inside)
            x = x.to(total.dtype.element_ty).to(tl.float32)  # normalise what is stored, since backward will see that

        mean = tl.sum(x, 1) / WIDTH
        centred = tl.where(inside, x - mean[:, None], 0.0)
        inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1) / WIDTH + epsilon)
        y = centred * inverse_deviation[:, None] * gain + shift
        tl.store(normed + offsets, narrow(y, scale, normed.dtype.element_ty), inside)
        tl.store(moments + rows, mean, rows < tokens)
        tl.store(moments + tokens + rows, inverse_deviation, rows < tokens)
        peaks = tl.maximum(peaks, tl.max(tl.abs(y), 0))  # the compiler drops what nothing reads

    if scale is not None:
        note_peak(scale, peaks)
        flip_rows(normed, flipped, first, first + count * ROWS, tokens, WIDTH, FLIPPED_ROWS)


@triton.jit
def _add_pairs(a: tl.tensor, b: tl.tensor, c: tl.tensor, d: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two sums in one reduction make the warps wait for each other only once."""
    return a + c, b + d


@triton.jit
def add_norm_backward_kernel(
    d_normed: tl.tensor,  # (tokens, WIDTH)
    d_total: tl.tensor,  # (tokens, WIDTH), or None
    total: tl.tensor,
    moments: tl.tensor,
    weight: tl.tensor,
    key: MaskKey,
    partials: tl.tensor,  # out: (SUMS, programs, WIDTH) for the weight, the bias and the branch's bias
    d_residual: tl.tensor,  # out: (tokens, WIDTH)
    d_branch: tl.tensor,  # out: (tokens, WIDTH); None if it would equal d_residual
    flipped: tl.tensor,  # out, for FP8: (WIDTH, tokens)
    scale: tl.tensor,
    SUMS: tl.constexpr,
    tokens: int,
    run: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
    FLIPPED_ROWS: tl.constexpr,
) -> None:
    first, stride, count = _own_rows(tokens, run, scale, ROWS)
    columns = tl.arange(0, COLUMNS)
    gain = vector(weight, columns, WIDTH, 1.0)
    d_weight = tl.zeros((COLUMNS,), tl.float32)
    d_bias, d_branch_bias, peaks = d_weight, d_weight, d_weight

    for step in tl.range(count, num_stages=STAGES):
        rows = first + step * stride + tl.arange(0, ROWS)
        offsets = _offsets(rows, columns, WIDTH)
        inside = (rows[:, None] < tokens) & (columns[None, :] < WIDTH)
        dy = tl.load(d_normed + offsets, inside, 0.0).to(tl.float32)
        x = tl.load(total + offsets, inside, 0.0).to(tl.float32)
        dx = tl.load(d_total + offsets, inside, 0.0).to(tl.float32) if d_total is not None else 0.0
        mean = tl.load(moments + rows, rows < tokens, 0.0)[:, None]
        inverse_deviation = tl.load(moments + tokens + rows, rows < tokens, 0.0)[:, None]

        # A row's gradient loses its components along the ones vector and along the row: the norm ignores both.
        unit = (x - mean) * inverse_deviation
        d_unit = dy * gain
        along_ones, along_unit = tl.reduce((d_unit, d_unit * unit), 1, _add_pairs, keep_dims=True)
        dx += (d_unit - along_ones * (1 / WIDTH) - unit * (along_unit * (1 / WIDTH))) * inverse_deviation
        tl.store(d_residual + offsets, dx, inside)
        if d_branch is not None:
            dx = _dropped(dx, key, rows)
            tl.store(d_branch + offsets, narrow(dx, scale, d_branch.dtype.element_ty), inside)

        d_weight += tl.sum(dy * unit, 0)
        d_bias += tl.sum(dy, 0)
        d_branch_bias += tl.sum(dx, 0)
        peaks = tl.maximum(peaks, tl.max(tl.abs(dx), 0))

    sums = (d_weight, d_bias, d_branch_bias)
    for index in tl.static_range(SUMS):
        tl.store(
            partials + (index * tl.num_programs(0) + tl.program_id(0)) * WIDTH + columns, sums[index], columns < WIDTH
        )
    if scale is not None:
        note_peak(scale, tl.where(columns < WIDTH, peaks, 0.0))
        flip_rows(d_branch, flipped, first, first + count * ROWS, tokens, WIDTH, FLIPPED_ROWS)


def _launch(context: Context, kernel: object, run: int, read: Tensor, *arguments: object, brief: bool = False) -> None:
    """A `brief` program takes its whole run at once."""
    tokens, width = read.shape
    programs, columns = triton.cdiv(tokens, run), max(8, triton.next_power_of_2(width))
    # Small programs synchronise less. Where there are only a few for each multiprocessor, they must be larger.
    few = tokens <= 8192 or programs <= 2 * context.facts.multiprocessors
    rows, warps = (run, columns // 1024) if brief else (4, columns // 256) if few else (2, columns // 512)
    stage_bytes = 3 * read.itemsize * rows * columns  # of up to three inputs
    stages = 3 if not brief and 3 * stage_bytes < context.facts.shared_memory else 1
    context.launch(
        kernel, (programs,), *arguments, tokens, run, width, rows, columns, stages, 16 if run % 32 else 32,
        num_warps=min(max(warps, 1), 16),
    )  # fmt: skip


def _run_length(context: Context, tokens: int, per_multiprocessor: int, result: Operand) -> int:
    # 32 rows of FP8 fill a sector of the flipped layout. Small batches stay in L2, and need more programs instead.
    multiple = 4 if isinstance(result, Tensor) else 32 if tokens > 8192 else 16
    return int(triton.cdiv(tokens, multiple * context.resident_grid(tokens, per_multiprocessor)) * multiple)


def add_norm(
    context: Context,
    residual: Tensor | None,
    branch: Tensor,
    branch_bias: Tensor | None,
    dropout: Dropout | None,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    normed: Operand,
) -> tuple[Tensor, Tensor]:
    """Fills `normed` with the norm of residual + dropout(branch + branch_bias). Returns that sum, and its moments."""
    tokens, width = branch.shape
    adding = any(x is not None for x in (residual, branch_bias, dropout))
    total = context.empty(tokens, width, dtype=branch.dtype) if adding else None
    moments = context.empty(2, tokens)
    # With one input and no second layout, programs that end after two rows keep more loads in flight than loops do.
    brief = not adding and isinstance(normed, Tensor) and tokens >= 8192
    run = 2 if brief else _run_length(context, tokens, 8 if tokens > 8192 else 4, normed)
    arguments = (
        residual,
        branch,
        branch_bias,
        mask_key(dropout),
        weight,
        bias,
        total,
        moments,
        *parts(normed),
        epsilon,
    )
    _launch(context, add_norm_kernel, run, branch, *arguments, brief=brief)
    return branch if total is None else total, moments


def add_norm_backward(
    context: Context,
    d_normed: Tensor,
    d_total: Tensor | None,
    total: Tensor,
    moments: Tensor,
    weight: Tensor | None,
    dropout: Dropout | None,
    sums: int,
    d_residual: Tensor,
    d_branch: Operand,
) -> Tensor:
    """Fills `d_residual` and `d_branch`, which without dropout may be one tensor.

    Returns partial sums (sums, count, width) for the first `sums` of: the weight, the bias, the branch's bias.
    """
    tokens, width = total.shape
    # Few programs leave few partial sums. With long rows, one has enough loads in flight for a multiprocessor.
    alone = isinstance(d_branch, Tensor) and width * total.itemsize > 2048
    run = _run_length(context, tokens, 1 if alone else 2, d_branch)
    partials = context.empty(sums, triton.cdiv(tokens, run), width)
    branch = (None, None, None) if d_branch is d_residual else parts(d_branch)
    arguments = (d_normed, d_total, total, moments, weight, mask_key(dropout), partials, d_residual, *branch, sums)
    _launch(context, add_norm_backward_kernel, run, d_normed, *arguments)
    return partials
