"""What the two skinny products share: the form of a layer, and what happens to a sum once it is complete.

All their time goes into waiting. So a program takes a few whole columns, and has them in its registers before its turn
comes. A layer norm before it is not applied to the row, which would take two more rounds of sums, but to the result:

    norm(x) @ matrix = (x @ (gain * matrix) - mean * (gain @ matrix)) / deviation + shift @ matrix
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.arithmetic import INTERPRETED, vector

Layer: TypeAlias = tl.tuple  # `Columns`, inside a kernel


class Columns(NamedTuple):
    """A linear layer with any norm before it."""

    matrix: Tensor  # (n, k): bf16 with the norm's gain multiplied in, or integers with 128 added
    units: Tensor | None = None  # (n,): what 1 stands for, if the matrix holds integers
    gain: Tensor | None = None  # (k,), if it does
    bias: Tensor | None = None  # (n,), with shift @ matrix added
    gained: Tensor | None = None  # (n,): gain @ matrix


@triton.jit
def load_values(layer: Layer, columns: tl.tensor, k: tl.tensor, N: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """They are not needed again until the next token, and must not push anything else out of the L2 cache."""
    inside = (columns < N) & (k < K)
    return tl.load(layer.matrix + columns.to(tl.int64) * K + k, inside, 0, eviction_policy="evict_first")


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    """bf16 to float32 in one instruction a value. The compiler takes two for every second one."""
    if INTERPRETED:
        x = x.to(tl.float32)
    else:
        x = tl.inline_asm_elementwise(
            "{ .reg .b32 x; mov.b32 x, $2; shl.b32 $0, x, 16; and.b32 $1, x, 0xFFFF0000; }",
            "=r,=r,r", [x], tl.float32, is_pure=False, pack=2,
        )  # fmt: skip
    return x


@triton.jit
def tiny(integers: tl.tensor) -> tl.tensor:
    """Converting integers is slow. But read as a float, a byte is exactly itself times 2^-149.

    Callers undo that with 2^100 and then 2^49, since 2^149 is too large for float32.
    """
    return integers.to(tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def by_column(layer: Layer, columns: tl.tensor, N: tl.constexpr) -> tl.tuple:
    """What `finished` needs."""
    return vector(layer.units, columns, N, 1.0), vector(layer.bias, columns, N), vector(layer.gained, columns, N)


@triton.jit
def finished(
    product: tl.tensor,
    moments: tl.tuple,  # each row's sum and sum of squares, or None without a norm
    numbers: tl.tuple,
    epsilon: float,
    extra: tl.tensor,
    EPILOGUE: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    product *= numbers[0]
    if moments is not None:
        mean = moments[0] / K
        product = (product - mean * numbers[2]) * tl.rsqrt(tl.maximum(moments[1] / K - mean * mean, 0.0) + epsilon)
    return EPILOGUE(product + numbers[1], extra, None, (None,))[0]
