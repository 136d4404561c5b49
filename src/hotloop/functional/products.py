"""Matrix products: `batched_matmul` and `linear_gelu`."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.errors import TensorError
from hotloop.functional.arguments import (
    as_rows,
    broadcast,
    flag,
    gelu_form,
    given,
    is_exact,
    number,
    operands,
    refuse_second_order,
    wrong_shapes,
)
from hotloop.functional.devices import NARROW, kernels_for
from hotloop.functional.operators import operator
from hotloop.functional.pointwise import gelu


def batched_matmul(
    a: Tensor,
    b: Tensor,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1.0,
    beta: float = 0.0,
    c: Tensor | None = None,
) -> Tensor:
    """alpha * a @ b + beta * c, as a new tensor. The axes before the last two broadcast, and so does `c`.

    Matrices and their rows may lie at any distances in memory: they are read in place. Several batch axes are
    merged into one, which takes a copy if no view can do it.
    """
    a, b, *added = operands("batched_matmul", a=a, b=b, **given(c=c))
    alpha, beta = number("batched_matmul", "alpha", alpha), number("batched_matmul", "beta", beta)
    transpose_a = flag("batched_matmul", "transpose_a", transpose_a)
    transpose_b = flag("batched_matmul", "transpose_b", transpose_b)
    batch = broadcast(a.shape[:-2], b.shape[:-2])
    if (
        min(a.dim(), b.dim()) < 2
        or batch is None
        or a.shape[-2 if transpose_a else -1] != b.shape[-1 if transpose_b else -2]
    ):
        rule = "after any transposing, a must be (..., m, k) and b (..., k, n)"
        raise wrong_shapes("batched_matmul", rule, a=a, b=b)
    if beta and not added:
        raise TensorError(f"batched_matmul: beta is {beta}, but there is no c to multiply by it. Give c.")
    shape = _shape(batch, a, b, transpose_a, transpose_b)
    if added and broadcast(added[0].shape, shape) != shape:
        raise wrong_shapes("batched_matmul", f"c must broadcast to the result's shape {shape}", c=c)
    c = added[0].expand(shape) if added else None
    if a.dim() > 2 and b.dim() == 2 and a.is_contiguous() and not transpose_a:  # one product, as is then b's gradient
        return product(as_rows(a), b, False, transpose_b, alpha, beta, c if c is None else as_rows(c)).view(shape)
    a, b = [x if x.shape[:-2] == batch else x.expand(*batch, *x.shape[-2:]) for x in (a, b)]
    return product(a, b, transpose_a, transpose_b, alpha, beta, c)


def _shape(batch: tuple[int, ...], a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> tuple[int, ...]:
    return *batch, a.shape[-1 if flip_a else -2], b.shape[-2 if flip_b else -1]


def stacked(x: Tensor, flip: bool = False) -> Tensor:
    x = x if x.dim() == 3 else x.reshape(math.prod(x.shape[:-2]), *x.shape[-2:])
    return x.mT if flip else x


@operator("batched_matmul")
def product(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, alpha: float, beta: float, c: Tensor | None) -> Tensor:
    out = _empty_product(a, b, flip_a, flip_b)
    a, b, c = stacked(a, flip_a), stacked(b, flip_b), stacked(c) if c is not None and beta else None
    # A caller who allows TF32 wants cuBLAS's speed in it. The kernel keeps all of float32's bits.
    if (a.dtype in NARROW or torch.backends.cuda.matmul.fp32_precision != "tf32") and (kernels := kernels_for(a, b)):
        kernels.product(a, b, c, alpha, beta, stacked(out))
    else:
        torch.baddbmm(stacked(out) if c is None else c, a, b, alpha=alpha, beta=beta, out=stacked(out))
    return out


def _empty_product(a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, *_: Any) -> Tensor:
    return a.new_empty(_shape(a.shape[:-2], a, b, flip_a, flip_b))


def product_gradients(
    d_out: Tensor, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool, alpha: float, wanted: tuple[bool, ...]
) -> tuple[Tensor | None, Tensor | None]:
    """Each comes out as its operand is stored, and is a problem of its own for the tuner."""
    of_a = (b, d_out, flip_b, True) if flip_a else (d_out, b, False, not flip_b)
    of_b = (d_out, a, True, flip_a) if flip_b else (a, d_out, not flip_a, False)
    d_a = product(*of_a, alpha, 0.0, None) if wanted[0] else None
    d_b = product(*of_b, alpha, 0.0, None) if wanted[1] else None
    return d_a, d_b


def _product_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.form, ctx.beta = inputs[2:5], inputs[5]


def _product_backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
    (a, b), (flip_a, flip_b, alpha), wanted = ctx.saved_tensors, ctx.form, ctx.needs_input_grad
    d_c = (d_out if ctx.beta == 1 else d_out * ctx.beta) if wanted[6] else None
    return *product_gradients(d_out, a, b, flip_a, flip_b, alpha, wanted), None, None, None, None, d_c


product.register_fake(_empty_product)
product.register_autograd(_product_backward, setup_context=_product_setup)


def linear_gelu(input: Tensor, weight: Tensor, bias: Tensor | None = None, approximate: str = "none") -> Tensor:
    """As `F.gelu(F.linear(input, weight, bias), approximate)`, with GELU in the product's epilogue."""
    exact = is_exact("linear_gelu", approximate)
    x, weight, *added = tensors = operands("linear_gelu", input=input, weight=weight, **given(bias=bias))
    bias = added[0] if added else None
    if weight.dim() != 2 or x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
        rule = "input must be (..., in), weight (out, in) and bias (out,)"
        raise wrong_shapes("linear_gelu", rule, input=x, weight=weight, bias=bias)
    if x.dtype not in NARROW or not x.shape[-1]:  # the epilogue's GELU is only as exact as 16 bits need
        before = batched_matmul(as_rows(x), weight, transpose_b=True, beta=len(added), c=bias)
        return gelu(before, approximate).view(*x.shape[:-1], weight.shape[0])
    trained = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    return _linear_gelu(x, weight, bias, exact, trained)[0]


@operator("linear_gelu")
def _linear_gelu(x: Tensor, weight: Tensor, bias: Tensor | None, exact: bool, trained: bool) -> tuple[Tensor, Tensor]:
    """The result and, if `trained`, GELU's slope."""
    out, slope = _empty_results(x, weight, bias, exact, trained)
    if kernels := kernels_for(x, weight):
        kernels.linear_gelu(as_rows(x), weight, bias, exact, as_rows(out), slope if trained else None)
        return out, slope
    before, form = F.linear(x, weight, bias), gelu_form(exact)
    if trained:
        torch.ops.aten.gelu_backward(slope.fill_(1), as_rows(before), approximate=form, grad_input=slope)
    return F.gelu(before, approximate=form).contiguous(), slope


@operator("linear_gelu_backward")
def _through_gelu(d_out: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the linear layer's output and of its bias."""
    d_before, d_bias = _empty_gradients(d_out, slope)
    if kernels := kernels_for(slope):
        kernels.linear_gelu_backward(as_rows(d_out), slope, d_before, d_bias)
    else:
        torch.sum(torch.mul(as_rows(d_out), slope, out=d_before), 0, out=d_bias)
    return d_before, d_bias


def _empty_results(x: Tensor, weight: Tensor, bias: Any, exact: bool, trained: bool) -> tuple[Tensor, Tensor]:
    rows, width = math.prod(x.shape[:-1]), weight.shape[0]
    return x.new_empty((*x.shape[:-1], width)), x.new_empty(rows if trained else 0, width)


def _empty_gradients(d_out: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    return slope.new_empty(slope.shape), slope.new_empty(slope.shape[1])


def _linear_gelu_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _linear_gelu_backward(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    if d_out is None:
        return (None,) * 5
    refuse_second_order("linear_gelu")
    (x, weight, slope), wanted = ctx.saved_tensors, ctx.needs_input_grad
    d_before, d_bias = _through_gelu(d_out, slope)
    d_x, d_weight = product_gradients(d_before, as_rows(x), weight, False, True, 1.0, wanted)
    return None if d_x is None else d_x.view(x.shape), d_weight, d_bias if wanted[2] else None, None, None


_linear_gelu.register_fake(_empty_results)
_through_gelu.register_fake(_empty_gradients)
_linear_gelu.register_autograd(_linear_gelu_backward, setup_context=_linear_gelu_setup)
