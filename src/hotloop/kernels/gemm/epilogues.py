"""What a matrix product does to its result while that is still in registers.

An epilogue is an elementwise function, passed to whichever kernel computes the product:

    function(product, extra, rows, columns, inside, arguments) -> (result, second result)

`product` is a float32 tile. `rows` (R, 1) and `columns` (1, C) are its indices, and `inside` says for each of the two
which indices exist. `extra` is the same tile of another matrix, for epilogues that read one. Beside each function
stands the same in PyTorch, against which the tuner checks every candidate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_LOG2_E = tl.constexpr(math.log2(math.e))
_GELU_LINEAR = tl.constexpr(math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(0.044715 * math.sqrt(2 / math.pi))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))

Tile: TypeAlias = tl.tensor
Pair: TypeAlias = tl.tuple


@dataclass(frozen=True)
class Epilogue:
    name: str
    function: Any
    twin: Callable[..., tuple[Tensor, ...]]  # (product's rows, the same rows of extra, their indices, *arguments)
    extra: Literal["read", "written"] | None = None  # what happens to a second matrix of the result's shape
    sum_axis: int | None = None  # partial sums of the result along this axis are returned too


@triton.jit
def _plain(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    return product, product


PLAIN = Epilogue("plain", _plain, lambda product, extra, rows: (product,))


@triton.jit
def _add(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    return product + extra.to(tl.float32), product


ADD = Epilogue("add", _add, lambda product, extra, rows: (product + extra,), extra="read")


@triton.jit
def _biased(product: Tile, bias: tl.tensor, columns: Tile, inside: Pair) -> Tile:
    if bias is not None:
        product += tl.load(bias + columns, inside[1], 0.0).to(tl.float32)
    return product


@triton.jit
def _bias(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    return _biased(product, arguments[0], columns, inside), product


BIAS = Epilogue("bias", _bias, lambda product, extra, rows, bias: (product + bias,))


@triton.jit
def _tanh(x: Tile) -> Tile:
    if _INTERPRETED:
        y = 2 * tl.sigmoid(2 * x) - 1
    else:  # one instruction, and four times as exact as bfloat16
        y = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    return y


# GELU returns its slope too. That shares the tanh, and leaves backward one multiplication.
@triton.jit
def _gelu_tanh(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    x = _biased(product, arguments[0], columns, inside)
    square = x * x
    gate = 0.5 + 0.5 * _tanh(x * (_GELU_LINEAR + _GELU_CUBIC * square))
    y = x * gate
    return y, gate + (y - y * gate) * (2 * _GELU_LINEAR + 6 * _GELU_CUBIC * square)


@triton.jit
def _gelu_exact(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    x = _biased(product, arguments[0], columns, inside)
    gate = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    return x * gate, gate + x * _NORMAL_PEAK * tl.exp2(x * x * (-0.5 * _LOG2_E))


def _gelu_twin(approximate: str) -> Callable[..., tuple[Tensor, ...]]:
    def twin(product: Tensor, extra: Tensor, rows: Tensor, bias: Tensor | None) -> tuple[Tensor, ...]:
        x = product if bias is None else product + bias
        slope = torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=approximate)
        return F.gelu(x, approximate=approximate), slope

    return twin


GELU_TANH = Epilogue("gelu_tanh", _gelu_tanh, _gelu_twin("tanh"), extra="written")
GELU_EXACT = Epilogue("gelu_exact", _gelu_exact, _gelu_twin("none"), extra="written")


@triton.jit
def _times_slope(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    return product * extra.to(tl.float32), product


# The column sums are the gradient of the bias that went into GELU.
TIMES_SLOPE = Epilogue("slope", _times_slope, lambda product, extra, rows: (product * extra,), "read", sum_axis=0)


@triton.jit
def _odds(product: Tile, extra: Tile, rows: Tile, columns: Tile, inside: Pair, arguments: tl.tuple) -> Pair:
    """exp(logit - the target's logit), and zero at the target and in the vocabulary's padding. See `loss.py`."""
    target_logits, targets, vocabulary = arguments
    odds = tl.exp2(product * _LOG2_E - tl.load(target_logits + rows, inside[0], 0.0) * _LOG2_E)
    return tl.where((columns < vocabulary) & (columns != tl.load(targets + rows, inside[0], 0)), odds, 0.0), product


def _odds_twin(
    product: Tensor, extra: None, rows: Tensor, target_logits: Tensor, targets: Tensor, vocabulary: int
) -> tuple[Tensor, ...]:
    columns = torch.arange(product.shape[1], device=product.device)
    rivals = (columns < vocabulary) & (columns != targets[rows, None])
    return ((product - target_logits[rows, None]).exp() * rivals,)


ODDS = Epilogue("odds", _odds, _odds_twin, sum_axis=1)
