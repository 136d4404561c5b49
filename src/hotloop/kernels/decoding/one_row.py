"""One row times a matrix, as `columns.py` lays out. For one row, tensor cores would only add latency."""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import vector
from hotloop.kernels.decoding.chain import begin, launch_chained, take_turn
from hotloop.kernels.decoding.columns import Columns, Layer, by_column, finished, load_values, tiny, widened
from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.runtime.context import Context

DEEPEST = 8192  # a column must fit in registers


@triton.jit
def _in_eights(x: tl.tensor) -> tl.tensor:
    """With a thread's own values along the last axis."""
    return x.reshape(x.shape[0], x.shape[1] // 8, 8)


@triton.jit
def _load_parts(
    x: tl.tensor, log_sums: tl.tensor, k: tl.tensor, first: int, K: tl.constexpr, PARTS: tl.constexpr
) -> tl.tuple:
    eights = first // 8 + tl.arange(0, k.shape[1] // 8)[None, :]
    parts: tl.tuple = ()
    for part in tl.static_range(PARTS):
        values = tl.load(x + part * K + first + k, first + k < K, 0.0)
        parts += ((values, 0.0 if PARTS == 1 else vector(log_sums + part * (K // 8), eights, K // 8)),)
    return parts


@triton.jit
def _merged(parts: tl.tuple) -> tl.tensor:
    """Attention may come in parts, each the result for some positions with the log2 of their summed weights."""
    if len(parts) == 1:
        y = _in_eights(widened(parts[0][0]))
    else:
        top, y, total = parts[0][1], 0.0, 0.0
        for part in tl.static_range(1, len(parts)):
            top = tl.maximum(top, parts[part][1])
        for part in tl.static_range(len(parts)):
            share = tl.exp2(parts[part][1] - top)
            y, total = y + share[:, :, None] * _in_eights(widened(parts[part][0])), total + share
        y *= (1 / total)[:, :, None]
    return y


@triton.jit
def one_row_kernel(
    x: tl.tensor,  # (PARTS, K)
    log_sums: tl.tensor,  # (PARTS, K / 8), if there are several
    layer: Layer,
    epsilon: float,
    extra: tl.tensor,  # (N,), for an epilogue that reads it
    out: tl.tensor,  # (N,)
    EPILOGUE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    PARTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # of a chunk of k: eight values a thread
    CHAINED: tl.constexpr,
) -> None:
    begin(CHAINED)
    columns, k = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS), tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]
    matrix: tl.tuple = ()
    for first in tl.static_range(0, K, DEPTH):
        matrix += (load_values(layer, columns[:, None], first + k, N, K),)
    numbers = by_column(layer, columns, N)
    take_turn(CHAINED)

    given = vector(extra, columns, N)
    row: tl.tuple = ()
    for first in tl.static_range(0, K, DEPTH):
        row += ((_load_parts(x, log_sums, k, first, K, PARTS), vector(layer.gain, first + k, K, 1.0)),)

    product, total, squares = 0.0, 0.0, 0.0
    for chunk in tl.static_range(len(matrix)):
        y = _merged(row[chunk][0])
        total, squares = total + tl.sum(y, 2), squares + tl.sum(y * y, 2)
        if layer.gain is not None:
            y *= _in_eights(row[chunk][1])
        if layer.units is None:
            product += tl.sum(_in_eights(widened(matrix[chunk])) * y, 2)
        else:
            product += tl.sum(_in_eights(tiny(matrix[chunk])) * (y * 2.0**100), 2) * 2.0**49 - 128 * tl.sum(y, 2)
    if layer.gained is None:
        result = finished(tl.sum(product, 1), None, numbers, epsilon, given, EPILOGUE, K)
    else:
        result = finished(tl.sum(product, 1), (tl.sum(total), tl.sum(squares)), numbers, epsilon, given, EPILOGUE, K)
    tl.store(out + columns, result, columns < N)


def one_row(
    context: Context,
    x: Tensor,
    log_sums: Tensor | None,
    layer: Columns,
    epsilon: float,
    epilogue: Epilogue,
    extra: Tensor | None,
    out: Tensor,
) -> None:
    """out = epilogue(layer(x)). With `log_sums`, the rows of `x` are parts of one."""
    n, k = layer.matrix.shape
    columns, warps = (8, 4) if len(x) > 1 else (4, 1 if k <= 2048 else 4)  # each program adds up the parts anew
    launch_chained(
        context, one_row_kernel, (triton.cdiv(n, columns),), x, log_sums, layer, epsilon, extra, out,
        epilogue.function, n, k, len(x), columns, 256 * warps, num_warps=warps,
    )  # fmt: skip
