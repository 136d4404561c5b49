"""A few rows times a matrix, with the layer norm before it and an epilogue after it.

All the time goes into waiting. So a program takes a few whole columns, and has them in its registers before its turn
comes. The norm is not applied to the row, which would take two more rounds of sums, but to the result:

    norm(x) @ matrix = ((x * gain) @ matrix - mean * (gain @ matrix)) / deviation + shift @ matrix
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.decoding.chain import launch_chained, take_turn
from hotloop.kernels.gemm.epilogues import Epilogue
from hotloop.runtime.context import Context

MOST_ROWS = 64
DEEPEST = 8192  # a column must fit in registers


class Columns(NamedTuple):
    """A linear layer with any norm before it, as `skinny` reads them."""

    values: Tensor  # (n, k)
    units: Tensor | None = None  # (n,): what 1 stands for, if the values are integers
    bias: Tensor | None = None  # (n,), with shift @ matrix added
    gain: Tensor | None = None  # (k,)
    gained: Tensor | None = None  # (n,): gain @ matrix

    def behind_norm(self, gain: Tensor, shift: Tensor | None) -> "Columns":
        matrix = self.values.float() if self.units is None else self.values * self.units[:, None]
        bias = self.bias if shift is None else matrix @ shift + (0 if self.bias is None else self.bias)
        return self._replace(bias=bias, gain=gain, gained=matrix @ gain)


@triton.jit
def _vector(pointer: tl.tensor, indices: tl.tensor, COUNT: tl.constexpr, ABSENT: tl.constexpr = 0.0) -> tl.tensor:
    return ABSENT if pointer is None else tl.load(pointer + indices, indices < COUNT, 0.0).to(tl.float32)


@triton.jit
def _tile(pointer: tl.tensor, rows: tl.tensor, count: int, k: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + rows.to(tl.int64) * K + k, (rows < count) & (k < K), 0)


@triton.jit
def _one_row(x: tl.tensor, matrix: tl.tensor, gains: tl.tensor, k: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The product, and the row's sum and sum of squares. With one row, tensor cores would only add latency."""
    y = _vector(x, k, K)
    return tl.sum(matrix.to(tl.float32) * (y * gains), 1)[None, :], tl.sum(y), tl.sum(y * y)


@triton.jit
def _some_rows(
    x: tl.tensor, matrix: tl.tuple, gains: tl.tuple, rows: tl.tensor, count: int, k: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The same on the tensor cores. The result is too small to share out, so each warp takes a slice of k."""
    product = tl.zeros((k.shape[0], rows.shape[0], matrix[0].shape[1]), tl.float32)
    total = tl.zeros((k.shape[0], rows.shape[0]), tl.float32)
    squares = total
    for chunk in tl.static_range(len(matrix)):
        y = _tile(x, rows[None, :, :], count, chunk * k.shape[0] * k.shape[2] + k, K).to(tl.float32)
        right = matrix[chunk].to(tl.float32).to(tl.bfloat16).permute(0, 2, 1)
        product = tl.dot((y * gains[chunk]).to(tl.bfloat16), right, product)
        total, squares = total + tl.sum(y, 2), squares + tl.sum(y * y, 2)
    return tl.sum(product, 0), tl.sum(total, 0)[:, None], tl.sum(squares, 0)[:, None]


@triton.jit(do_not_specialize=["count"])
def skinny_kernel(
    x: tl.tensor,  # (count, K)
    values: tl.tensor,  # with the next four, a `Columns`
    units: tl.tensor,
    bias: tl.tensor,
    gain: tl.tensor,
    gained: tl.tensor,
    epsilon: float,
    extra: tl.tensor,  # (count, N), for an epilogue that reads it
    out: tl.tensor,  # (count, N)
    count: int,
    EPILOGUE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,  # of a chunk of k
    WARPS: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if ROWS == 1:
        k = tl.max_contiguous(tl.arange(0, DEPTH), 8)[None, :]  # eight a thread, whatever their type
    else:
        k = tl.arange(0, WARPS)[:, None, None] * (DEPTH // WARPS) + tl.arange(0, DEPTH // WARPS)[None, None, :]
    matrix: tl.tuple = ()
    gains: tl.tuple = ()
    for first in tl.static_range(0, K, DEPTH):
        matrix += (_tile(values, columns[:, None], N, first + k, K),)
        gains += (_vector(gain, first + k, K, 1.0),)
    columns = columns[None, :]
    unit, added, per_mean = _vector(units, columns, N, 1.0), _vector(bias, columns, N), _vector(gained, columns, N)
    take_turn(CHAINED)

    given = None if extra is None else _tile(extra, rows, count, columns, N)
    if ROWS == 1:
        product, total, squares = _one_row(x, matrix[0], gains[0], k, K)
    else:
        product, total, squares = _some_rows(x, matrix, gains, rows, count, k, K)
    product *= unit
    if gain is not None:
        mean = total / K
        product = (product - mean * per_mean) * tl.rsqrt(tl.maximum(squares / K - mean * mean, 0.0) + epsilon)
    result = EPILOGUE(product + added, given, (0, rows, columns, count, N), (None,))[0]
    tl.store(out + rows * N + columns, result, (rows < count) & (columns < N))


def tiling(count: int, n: int, k: int) -> tuple[int, int, int, int]:
    """Rows, columns, depth and warps of a program."""
    depth = triton.next_power_of_2(k)
    if count > 1:
        return 16, 16, min(max(depth, 64), 1024 if k <= 1024 else 512), 4
    return (1, 4 if n <= 1024 else 8, depth, max(depth // 256, 1)) if depth <= 1024 else (1, 4, depth, depth // 512)


def skinny(
    context: Context, x: Tensor, layer: Columns, epsilon: float, epilogue: Epilogue, extra: Tensor | None, out: Tensor
) -> None:
    """out = epilogue(layer(x))"""
    n, k = layer.values.shape
    rows, columns, depth, warps = tiling(len(x), n, k)
    launch_chained(
        context, skinny_kernel, (triton.cdiv(n, columns), triton.cdiv(len(x), rows)), x, *layer, epsilon, extra, out,
        len(x), epilogue.function, n, k, rows, columns, depth, warps, num_warps=warps,
    )  # fmt: skip
