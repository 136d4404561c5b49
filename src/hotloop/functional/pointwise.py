"""The ops that treat each element by itself: `add`, `gelu`, `dropout` and `cast`."""

from numbers import Real
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.errors import TensorError
from hotloop.functional.arguments import (
    FLOATS,
    as_rate,
    broadcast,
    check,
    gelu_form,
    is_exact,
    number,
    wide,
    wrong_shapes,
)
from hotloop.functional.devices import COVERED, kernels_for
from hotloop.functional.operators import operator
from hotloop.ops.philox import drop
from hotloop.runtime.random import FLAT_ROW, Dropout


def _alike(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape)


def add(input: Tensor, other: Tensor | float, *, alpha: float = 1) -> Tensor:
    """input + alpha * other, with broadcasting and type promotion, as `torch.add`."""
    check("add", FLOATS, input=input)
    if isinstance(other, float | int | Real):
        return torch.add(input, other, alpha=alpha)
    check("add", FLOATS, input, other=other)
    if input.shape != other.shape and broadcast(input.shape, other.shape) is None:
        raise wrong_shapes("add", "the shapes must broadcast", input=input, other=other)
    return _add(input, other, number("add", "alpha", alpha))


@operator("add")
def _add(x: Tensor, other: Tensor, alpha: float) -> Tensor:
    # For other layouts, PyTorch's strided kernel makes one pass where a copy and ours would make two.
    if x.shape == other.shape and x.is_contiguous() and other.is_contiguous() and (kernels := kernels_for(x, other)):
        return kernels.add(x, other, alpha)
    return torch.add(x, other, alpha=alpha, out=_sum_of(x, other, alpha))


def _sum_of(x: Tensor, other: Tensor, alpha: float) -> Tensor:
    return x.new_empty(torch.broadcast_tensors(x, other)[0].shape, dtype=torch.result_type(x, other))


def _add_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.alpha = inputs[2]


def _add_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    return d_out, d_out if ctx.alpha == 1 else d_out * ctx.alpha, None  # autograd sums over what was broadcast


_add.register_fake(_sum_of)
_add.register_autograd(_add_backward, setup_context=_add_setup)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """As `F.gelu`. GPT-2 has `approximate="tanh"`."""
    check("gelu", FLOATS, input=input)
    return _gelu(input, is_exact("gelu", approximate))


@operator("gelu")
def _gelu(x: Tensor, exact: bool) -> Tensor:
    if kernels := kernels_for(x):
        return kernels.gelu(exact, x)
    return F.gelu(x, approximate=gelu_form(exact)).contiguous()


@operator("gelu_backward")
def gelu_gradient(d_out: Tensor, x: Tensor, exact: bool) -> Tensor:
    if kernels := kernels_for(x):
        return kernels.gelu(exact, x, d_out)
    d_x: Tensor = torch.ops.aten.gelu_backward(d_out, x, approximate=gelu_form(exact))
    return d_x.contiguous()


def _gelu_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.exact = inputs[1]


_gelu.register_fake(_alike)
gelu_gradient.register_fake(_alike)
_gelu.register_autograd(
    lambda ctx, d_out: (gelu_gradient(d_out, *ctx.saved_tensors, ctx.exact), None), setup_context=_gelu_setup
)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """As `F.dropout`, but backward computes the mask again, so none is stored."""
    check("dropout", FLOATS, input=input)
    p = as_rate("dropout", "p", p)
    if p == 0 or not training:
        return input
    dropped = input * 0 if p == 1 else _dropout(input, draw_state(input.device), p)
    return input.copy_(dropped) if inplace else dropped


def draw_state(device: torch.device) -> Tensor:
    """A Philox seed and offset, from PyTorch's generator: `manual_seed`, checkpointing and graphs all know that one."""
    return torch.randint(2**62, (2,), device=device)


@operator("dropout")
def _dropout(x: Tensor, state: Tensor, rate: float) -> Tensor:
    if kernels := kernels_for(x):
        return kernels.dropout(x, state, rate)
    rows = F.pad(x.flatten(), (0, -x.numel() % FLAT_ROW)).view(-1, FLAT_ROW)
    return drop(rows, Dropout(rate, state)).flatten()[: x.numel()].view(x.shape).clone()


def _dropout_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.rate = inputs[2]


_dropout.register_fake(_alike)
_dropout.register_autograd(
    lambda ctx, d_out: (_dropout(d_out, *ctx.saved_tensors, ctx.rate), None, None), setup_context=_dropout_setup
)


def cast(input: Tensor, dtype: torch.dtype) -> Tensor:
    """As `input.to(dtype)`, between floating-point types."""
    check("cast", FLOATS, input=input)
    if dtype not in FLOATS:
        raise TensorError(f"cast: dtype must be torch.float32, bfloat16, float16 or float64, not {dtype!r}.")
    return input if input.dtype == dtype else _cast(input, dtype)


@operator("cast")
def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype in COVERED and x.is_contiguous() and (kernels := kernels_for(x)):
        return kernels.cast(x, dtype)
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


def _cast_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.dtype = inputs[0].dtype


_cast.register_fake(lambda x, dtype: x.new_empty(x.shape, dtype=dtype))
_cast.register_autograd(lambda ctx, d_out: (_cast(d_out, ctx.dtype), None), setup_context=_cast_setup)


@operator("times")
def times(x: Tensor, factor: Tensor) -> Tensor:
    """x * factor, in one pass. PyTorch would first round the factor to the type of `x`."""
    if kernels := kernels_for(x):
        return kernels.times(x, factor)
    return (x.to(wide(x.dtype)) * factor).to(x.dtype).contiguous()


times.register_fake(_alike)
