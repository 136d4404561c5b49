"""`linear_cross_entropy`: a language model's head and loss, without ever holding all the logits.

Logits are too large to keep for backward. So where the loss is one number, forward computes the gradients too, and
backward only scales them. Where each token has a gradient of its own, backward computes the logits again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hotloop.errors import TensorError
from hotloop.functional.arguments import (
    IDS,
    as_rows,
    check,
    check_ids,
    given,
    operands,
    refuse_second_order,
    wide,
    wrong_shapes,
)
from hotloop.functional.devices import kernels_for, note
from hotloop.functional.operators import operator
from hotloop.functional.pointwise import times
from hotloop.ops.protocol import Ops, Weight
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from hotloop.runtime.shapes import MAX_WIDTH, logit_chunks

_NAME = "linear_cross_entropy"


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
) -> Tensor:
    """As `F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, but in float32 for 16-bit inputs.

    `input` is (..., width), `linear_weight` (classes, width), and `target` (...) holds class numbers.
    """
    x, table, *bias = operands(_NAME, input=input, linear_weight=linear_weight, **given(linear_bias=linear_bias))
    check(_NAME, IDS, x, target=target)
    fitting = table.dim() == 2 and table.numel() > 0 and x.shape == (*target.shape, table.shape[1])
    if not fitting or (bias and bias[0].shape != table.shape[:1]):
        rule = "input must be (..., width), linear_weight (classes, width), target (...) and linear_bias (classes,)"
        raise wrong_shapes(_NAME, rule, input=x, linear_weight=table, target=target, linear_bias=linear_bias)
    if reduction not in ("mean", "sum", "none"):
        raise TensorError(f"{_NAME}: reduction must be 'mean', 'sum' or 'none', not {reduction!r}.")
    if bias:  # it is the weight of one more input, which is always 1
        x, table = F.pad(x, (0, 1), value=1.0), torch.cat([table, bias[0][:, None]], 1)
    if missing := -x.shape[-1] % 8:  # rows must start on 16 bytes
        x, table = F.pad(x, (0, missing)), F.pad(table, (0, missing))
    if not _suits_kernels(x):
        note(x.device, _NAME, f"the kernels take bf16, in widths up to {MAX_WIDTH}")

    arguments = (as_rows(x), table, target.flatten(), -100 if ignore_index is None else int(ignore_index))
    if reduction == "none":
        return _token_losses(*arguments).view(target.shape)
    ones = x.new_ones((), dtype=wide(x.dtype))
    count = (target != arguments[3]).sum(dtype=ones.dtype) if reduction == "mean" else ones
    scale = 1 / count.clamp(min=1)
    # In fp16, gradients would underflow without the factor that a GradScaler brings to backward.
    if torch.is_grad_enabled() and (x.requires_grad or table.requires_grad) and x.dtype != torch.float16:
        total = _total(*arguments, scale, table.requires_grad)[0]
    else:
        total = _token_losses(*arguments).sum() * scale
    return total + 0 / count  # as in PyTorch, the mean of no targets is NaN, and has a gradient of zero


def _suits_kernels(x: Tensor) -> bool:
    return x.dtype == torch.bfloat16 and x.shape[-1] <= MAX_WIDTH


def _set_up(x: Tensor, table: Tensor, targets: Tensor, ignored: int, trained: bool) -> tuple[Ops, Weight, Tensor]:
    """The backend, and the table and targets as the model would give them to it."""
    check_ids(_NAME, targets.masked_fill(targets == ignored, 0) if targets.is_cpu else targets, len(table))
    master = table.new_empty((), dtype=wide(table.dtype)).expand(table.shape)  # only its type and shape are read
    ops: Ops
    if _suits_kernels(x) and (kernels := kernels_for(x)):
        ops, targets = kernels.ops, kernels.targets(targets, len(table), ignored)
    else:  # any other negative target is sent past the table's end, where PyTorch objects to it
        ops = TwinOps(Context("cpu"), x.dtype)
        targets = targets.masked_fill(targets < 0, len(table)).masked_fill(targets == ignored, -1)
    at_once = not isinstance(ops, TwinOps) and len(logit_chunks(len(x), len(table))) == 1  # or else, parts are added up
    gradient = table.new_empty(table.shape if trained else 0, dtype=table.dtype if at_once else master.dtype)
    return ops, Weight(master, table.contiguous(), gradient, trained=trained), targets


@operator("token_losses")
def _token_losses(x: Tensor, table: Tensor, targets: Tensor, ignored: int) -> Tensor:
    ops, weight, targets = _set_up(x, table, targets, ignored, trained=False)
    with torch.autocast(x.device.type, enabled=False):
        return ops.head_loss(x.contiguous(), weight, len(table), targets)


@operator("linear_cross_entropy")
def _total(
    x: Tensor, table: Tensor, targets: Tensor, ignored: int, scale: Tensor, trained: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """The sum of scale * losses, and its gradients for `x` and, if `trained`, for `table`."""
    ops, weight, targets = _set_up(x, table, targets, ignored, trained)
    with torch.autocast(x.device.type, enabled=False):
        losses, d_x = ops.head_loss_backward(x.contiguous(), weight, len(table), targets, scale)
    return (losses * scale).sum(), d_x, weight.gradient.to(table.dtype)


def _empty_total(
    x: Tensor, table: Tensor, targets: Any, ignored: int, scale: Tensor, trained: bool
) -> tuple[Tensor, ...]:
    return scale.new_empty(()), x.new_empty(x.shape), table.new_empty(table.shape if trained else 0)


def _total_setup(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _total_backward(ctx: Any, d_total: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    refuse_second_order(_NAME)
    pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=False)
    return *(times(x, d_total) if wanted and d_total is not None else None for x, wanted in pairs), *[None] * 4


def _losses_setup(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])
    ctx.ignored = inputs[3]


def _losses_backward(ctx: Any, d_losses: Tensor) -> tuple[Tensor | None, ...]:
    refuse_second_order(_NAME)
    trained = ctx.needs_input_grad[1]
    _, d_x, d_table = _total(*ctx.saved_tensors, ctx.ignored, d_losses, trained)
    return d_x, d_table if trained else None, None, None


_total.register_fake(_empty_total)
_total.register_autograd(_total_backward, setup_context=_total_setup)
_token_losses.register_fake(lambda x, *_: x.new_empty(x.shape[0], dtype=wide(x.dtype)))
_token_losses.register_autograd(_losses_backward, setup_context=_losses_setup)
