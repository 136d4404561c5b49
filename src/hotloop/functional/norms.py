"""`layer_norm`: one pass forward, and one backward that also sums the parameters' gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.functional.arguments import FLOATS, as_rows, autocasting, check, given, number, wide, wrong_shapes
from hotloop.functional.devices import COVERED, kernels_for, note
from hotloop.functional.operators import operator
from hotloop.runtime.shapes import MAX_WIDTH


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """As `F.layer_norm`. The parameters may be float32 beside a 16-bit input."""
    check("layer_norm", FLOATS, input=input)
    parameters = given(weight=weight, bias=bias)
    check("layer_norm", COVERED if input.dtype in COVERED else FLOATS, input, **parameters)
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if not shape or input.shape[-len(shape) :] != shape or any(x.shape != shape for x in parameters.values()):
        rule = f"the parameters' shape, and the end of the input's, must be normalized_shape {shape}"
        raise wrong_shapes("layer_norm", rule, input=input, **parameters)
    if len(shape) > 1:
        weight, bias = [None if x is None else x.flatten() for x in (weight, bias)]
        rows = input.flatten(-len(shape))
        return layer_norm(rows, rows.shape[-1], weight, bias, eps).view(input.shape)
    if shape[0] > MAX_WIDTH:
        note(input.device, "layer_norm", f"the kernels take widths up to {MAX_WIDTH}")
    dtype = wide(input.dtype) if input.is_cuda and autocasting(input) else input.dtype  # as PyTorch's autocast has it
    return _layer_norm(input, weight, bias, number("layer_norm", "eps", eps), dtype)[0]


@operator("layer_norm")
def _layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The result, and the moments: (2, rows), each row's mean and 1 / deviation."""
    if x.shape[-1] <= MAX_WIDTH and (kernels := kernels_for(x)):
        out = x.new_empty(x.shape, dtype=dtype)
        return out, kernels.layer_norm(as_rows(x), weight, bias, eps, out)
    rows, weight, bias = (each if each is None else each.to(wide(x.dtype)) for each in (x, weight, bias))
    assert rows is not None
    out, *moments = torch.native_layer_norm(rows, x.shape[-1:], weight, bias, eps)
    return out.to(dtype).contiguous(), torch.stack([each.flatten() for each in moments])


@operator("layer_norm_backward")
def _layer_norm_gradients(
    d_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Of the input, the weight and the bias."""
    if x.shape[-1] <= MAX_WIDTH and (kernels := kernels_for(x)):
        d_x, d_weight, d_bias = gradients = _empty_gradients(d_out, x, moments, weight)
        kernels.layer_norm_backward(as_rows(d_out), as_rows(x), moments, weight, d_x, d_weight, d_bias)
        return gradients
    gain = moments.new_ones(x.shape[-1]) if weight is None else weight.to(moments.dtype)
    inputs = (as_rows(each).to(moments.dtype) for each in (d_out, x))
    d_x, d_weight, d_bias = torch.ops.aten.native_layer_norm_backward(
        *inputs, gain.shape, *moments[..., None], gain, gain, [True, True, True]
    )
    dtype = moments.dtype if weight is None else weight.dtype
    return d_x.to(x.dtype).view(x.shape), d_weight.to(dtype), d_bias.to(dtype)


def _empty_results(x: Tensor, weight: Any, bias: Any, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=dtype), x.new_empty(2, as_rows(x).shape[0], dtype=wide(x.dtype))


def _empty_gradients(d_out: Tensor, x: Tensor, moments: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    like = moments if weight is None else weight
    return x.new_empty(x.shape), like.new_empty(x.shape[-1]), like.new_empty(x.shape[-1])


def _setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[1], inputs[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    gradients = [None] * 3 if d_out is None else _layer_norm_gradients(d_out, *ctx.saved_tensors)
    return *(x if wanted else None for x, wanted in zip(gradients, ctx.needs_input_grad, strict=False)), None, None


_layer_norm.register_fake(_empty_results)
_layer_norm_gradients.register_fake(_empty_gradients)
_layer_norm.register_autograd(_backward, setup_context=_setup)
