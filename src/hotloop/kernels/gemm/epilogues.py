"""What a matrix product does to its result while that is still in registers.

An epilogue is an elementwise function, passed to whichever kernel computes the product:

    function(product, extra, at, arguments) -> (result, second result)

`product` is a float32 tile, and `at` says where: (matrix in the stack, rows (R, 1), columns (1, C), m, n, the first
column). `extra` is the same tile of another matrix, for epilogues that read one. Beside each function stands the same
in PyTorch, against which the tuner checks every candidate.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.gelu import gelu_exact, gelu_tanh

Tile: TypeAlias = tl.tensor


@dataclass(frozen=True, eq=False)
class Epilogue:
    name: str
    function: Any
    twin: Callable[..., tuple[Tensor, ...]]  # (some rows of the products, the same of extra, their indices, *arguments)
    extra: Literal["read", "written"] | None = None  # what happens to a second matrix of the result's shape
    sum_axis: int | None = None  # partial sums of the result along this axis are returned too
    shifted: bool = False  # the function gets (product - the first argument's number for the row) * LOG2_E


@triton.jit
def _by_row(vector: tl.tensor, at: tl.tuple) -> Tile:
    _, rows, _, m, _, _ = at
    return tl.load(vector + rows, rows < m, 0)


@triton.jit
def _biased(product: Tile, bias: tl.tensor, at: tl.tuple) -> Tile:
    if bias is not None:
        _, _, columns, _, n, _ = at
        product += tl.load(bias + columns, columns < n, 0.0).to(tl.float32)
    return product


def _biased_twin(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product + bias


@triton.jit
def _plain(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return product, product


PLAIN = Epilogue("plain", _plain, lambda product, extra, rows: (product,))


@triton.jit
def _bias(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return _biased(product, arguments[0], at), product


BIAS = Epilogue("bias", _bias, lambda product, extra, rows, bias: (product + bias,))


@triton.jit
def _residual(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return _biased(product, arguments[0], at) + extra.to(tl.float32), product


RESIDUAL = Epilogue("residual", _residual, lambda product, extra, rows, b: (_biased_twin(product, b) + extra,), "read")


@triton.jit
def _accumulate(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return product + extra, product


# Its extra matrix is the result itself.
ACCUMULATE = Epilogue("accumulate", _accumulate, lambda product, extra, rows: (product + extra,), "read")


@triton.jit
def _scaled(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return arguments[0] * product, product


SCALED = Epilogue("scaled", _scaled, lambda product, extra, rows, alpha: (alpha * product,))


@triton.jit
def _blend(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return arguments[0] * product + arguments[1] * extra.to(tl.float32), product


BLEND = Epilogue("blend", _blend, lambda product, extra, rows, alpha, beta: (alpha * product + beta * extra,), "read")


# GELU stores its slope too, which leaves backward one multiplication.
@triton.jit
def _gelu_tanh(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return gelu_tanh(_biased(product, arguments[0], at), True)


@triton.jit
def _gelu_exact(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return gelu_exact(_biased(product, arguments[0], at), True)


def _gelu_twin(approximate: str) -> Callable[..., tuple[Tensor, ...]]:
    def twin(product: Tensor, extra: Tensor, rows: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        x = _biased_twin(product, bias)
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return F.gelu(x, approximate=approximate), slope

    return twin


GELU_TANH = Epilogue("gelu_tanh", _gelu_tanh, _gelu_twin("tanh"), "written")
GELU_EXACT = Epilogue("gelu_exact", _gelu_exact, _gelu_twin("none"), "written")
# Where no backward follows, the slope is not stored, and so the compiler does not compute it.
GELU_TANH_ALONE, GELU_EXACT_ALONE = (replace(x, name=f"{x.name} alone", extra=None) for x in (GELU_TANH, GELU_EXACT))


def gelu(exact: bool, with_slope: bool) -> Epilogue:
    return ((GELU_TANH_ALONE, GELU_TANH), (GELU_EXACT_ALONE, GELU_EXACT))[exact][with_slope]


@triton.jit
def _times_slope(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    return product * extra.to(tl.float32), product


# The column sums are the gradient of the bias that went into GELU.
TIMES_SLOPE = Epilogue("slope", _times_slope, lambda product, extra, rows: (product * extra,), "read", sum_axis=0)


@triton.jit
def _odds(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    """exp(logit - the row's shift). Zero in the vocabulary's padding, and zero or a given value at the target."""
    _, targets, vocabulary, at_targets = arguments
    _, _, columns, _, _, first_column = at
    odds = tl.exp2(product)
    if first_column + product.shape[1] > vocabulary:
        odds = tl.where(columns < vocabulary, odds, 0.0)
    is_target = columns == _by_row(targets, at)
    return tl.where(is_target, 0.0 if at_targets is None else _by_row(at_targets, at), odds), product


def _odds_twin(
    product: Tensor, extra: None, rows: Tensor, shifts: Tensor, targets: Tensor, vocabulary: int, given: Tensor | None
) -> tuple[Tensor, ...]:
    columns = torch.arange(product.shape[-1], device=product.device)
    odds = (product - shifts[rows, None]).exp() * (columns < vocabulary)
    return (torch.where(columns == targets[rows, None], 0.0 if given is None else given[rows, None], odds),)


# See `loss.py` for both.
ODDS = Epilogue("odds", _odds, _odds_twin, sum_axis=1, shifted=True)
LOGIT_GRADIENT = Epilogue("logit_gradient", _odds, _odds_twin, shifted=True)


@triton.jit
def _quadratic(product: Tile, extra: Tile, at: tl.tuple, arguments: tl.tuple) -> tuple[Tile, Tile]:
    """For the product A @ A: c0 I + c1 A + c2 A @ A, with three coefficients for each matrix."""
    matrix, rows, columns, _, _, _ = at
    c = arguments[0] + 3 * matrix
    linear = tl.where(rows == columns, tl.load(c), 0.0) + tl.load(c + 1) * extra.to(tl.float32)
    return linear + tl.load(c + 2) * product, product


def _quadratic_twin(product: Tensor, extra: Tensor, rows: Tensor, coefficients: Tensor) -> tuple[Tensor, ...]:
    c0, c1, c2 = coefficients.T[..., None, None]
    return (c0 * (rows[:, None] == torch.arange(product.shape[-1], device=rows.device)) + c1 * extra + c2 * product,)


QUADRATIC = Epilogue("quadratic", _quadratic, _quadratic_twin, "read")
