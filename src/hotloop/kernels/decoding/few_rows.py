"""A few rows times a matrix, as `columns.py` lays out, on the tensor cores.

The result is too small to share out among warps, so each takes a slice of k, and they meet once, at the end. Both
operands are loaded straight into the registers from which the tensor cores take them, which is why this is Gluon.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from hotloop.kernels.arithmetic import vector
from hotloop.kernels.decoding.chain import begin, launch_chained, take_turn
from hotloop.kernels.decoding.columns import Columns, Layer, by_column, finished, load_values, tiny, widened
from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.kernels.gluon import along
from hotloop.runtime.context import Context

MOST_ROWS = 64
_REGISTERS = 192  # of a thread, for the operands. A chunk takes half of one for each of its rows and columns
_SLICE = gl.constexpr(32)  # of k, for one warp in one chunk: 16 bytes a thread


@gluon.jit
def _weights(layer: Layer, columns: gl.tensor, k: gl.tensor, N: gl.constexpr, K: gl.constexpr) -> gl.tensor:
    values = load_values(layer, columns, k, N, K)
    if layer.units is not None:
        values = ((tiny(values) * 2.0**100 * 2.0**49 - 128) * vector(layer.gain, k, K, 1.0)).to(gl.bfloat16)
    return values


@gluon.jit(do_not_specialize=["count"])
def few_rows_kernel(
    x: gl.tensor,  # (count, K)
    layer: Layer,
    epsilon: float,
    extra: gl.tensor,  # (count, N), for an epilogue that reads it
    out: gl.tensor,  # (count, N)
    count: int,
    EPILOGUE: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    HELD: gl.constexpr,  # as much of k as registers hold at once
    CHAINED: gl.constexpr,
) -> None:
    begin(CHAINED)
    WARPS: gl.constexpr = gl.num_warps()
    DEPTH: gl.constexpr = WARPS * _SLICE
    # The product is (warps, columns, k) @ (warps, k, rows). In SUMMED, one thread has all warps' shares of an element.
    PRODUCT: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, PRODUCT, k_width=8)
    RIGHT: gl.constexpr = gl.DotOperandLayout(1, PRODUCT, k_width=8)
    SUMMED: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    first_row, first_column = gl.program_id(0) * ROWS, gl.program_id(1) * COLUMNS
    left_columns, right_rows = first_column + along(1, COLUMNS, LEFT, 3), first_row + along(2, ROWS, RIGHT, 3)
    left_k = along(0, WARPS, LEFT, 3) * _SLICE + along(2, _SLICE, LEFT, 3)
    right_k = along(0, WARPS, RIGHT, 3) * _SLICE + along(1, _SLICE, RIGHT, 3)
    columns = first_column + along(0, COLUMNS, gl.SliceLayout(0, SUMMED), 2)
    rows = first_row + along(1, ROWS, gl.SliceLayout(0, SUMMED), 2)
    inside = (rows < count) & (columns < N)
    numbers = by_column(layer, columns, N)

    product, total, squares = gl.zeros((WARPS, COLUMNS, ROWS), gl.float32, PRODUCT), 0.0, 0.0
    for start in gl.static_range(0, K, HELD):
        matrix: gl.tuple = ()
        for first in gl.static_range(start, min(start + HELD, K), DEPTH):
            matrix += (_weights(layer, left_columns, first + left_k, N, K),)
        if start == 0:
            take_turn(CHAINED)
            given = 0.0 if extra is None else gl.load(extra + rows * N + columns, inside, 0.0)
        ys: gl.tuple = ()
        for first in gl.static_range(start, min(start + HELD, K), DEPTH):
            ys += (gl.load(x + right_rows * K + first + right_k, (right_rows < count) & (first + right_k < K), 0.0),)
        for chunk in gl.static_range(len(matrix)):
            product = mma_v2(matrix[chunk], ys[chunk], product)
            if layer.gained is not None:
                y = widened(ys[chunk]).reshape(WARPS, _SLICE // 8, 8, ROWS)  # a thread's own are along axis 2
                total, squares = total + gl.sum(y, 2), squares + gl.sum(y * y, 2)

    product = gl.sum(gl.convert_layout(product, SUMMED), 0)
    if layer.gained is None:
        result = finished(product, None, numbers, epsilon, given, EPILOGUE, K)
    else:
        BOTH: gl.constexpr = gl.BlockedLayout([WARPS, 1, 1, 2], [1, 16, 2, 1], [1, 1, WARPS, 1], [3, 1, 2, 0])
        both = gl.convert_layout(gl.join(gl.sum(total, 1), gl.sum(squares, 1)), gl.SliceLayout(1, BOTH))
        total, squares = gl.convert_layout(
            gl.sum(both, 0)[None, :, :], gl.SliceLayout(0, BOTH), assert_trivial=True
        ).split()
        moments = gl.convert_layout(total, rows.type.layout), gl.convert_layout(squares, rows.type.layout)
        result = finished(product, moments, numbers, epsilon, given, EPILOGUE, K)
    gl.store(out + rows * N + columns, result, inside)


def _tiling(count: int, n: int, k: int) -> tuple[int, int, int]:
    """Rows, columns and warps of a program. Large tiles load less twice, and small ones reach more multiprocessors."""
    if count <= 32:
        return 8 if count <= 8 else 16, 32 if n > k else 16, 8
    return (32, 32, 4) if n > k else (16, 16, 4) if n == k else (16, 32, 8)


def few_rows(
    context: Context, x: Tensor, layer: Columns, epsilon: float, epilogue: Epilogue, extra: Tensor | None, out: Tensor
) -> None:
    """out = epilogue(layer(x))"""
    n, k = layer.matrix.shape
    rows, columns, warps = _tiling(len(x), n, k)
    held = 2 * _REGISTERS // (rows + columns) * warps * _SLICE.value
    launch_chained(
        context, few_rows_kernel, (triton.cdiv(len(x), rows), triton.cdiv(n, columns)), x, layer, epsilon, extra, out,
        len(x), epilogue.function, n, k, rows, columns, held, num_warps=warps,
    )  # fmt: skip
