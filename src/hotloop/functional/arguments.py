"""Checking arguments before any kernel sees them, and giving them the types and shapes that kernels take."""

import math
from collections.abc import Sequence
from numbers import Real

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hotloop.errors import TensorError

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
IDS = (torch.int64, torch.int32)


def check(op: str, dtypes: Sequence[torch.dtype], beside: Tensor | None = None, /, **named: object) -> None:
    """Each is a dense tensor of one of `dtypes`, on the device of `beside`, or else of the first."""
    for name, x in named.items():
        if not isinstance(x, Tensor):
            raise TensorError(f"{op}: {name} must be a tensor, not {type(x).__name__}.")
        if x.layout != torch.strided or x.is_nested:
            raise TensorError(f"{op}: {name} is sparse or nested. Make it a dense tensor.")
        if unpack_dual(x).tangent is not None:  # PyTorch would pass on a tangent of zero
            raise TensorError(f"{op}: forward-mode gradients are not supported. Use PyTorch's own op for them.")
        if x.dtype not in dtypes:
            raise TensorError(
                f"{op}: {name} is {x.dtype}. Convert it to {' or '.join([str(each) for each in dtypes])}."
            )
        beside = x if beside is None else beside
        if x.device != beside.device:
            raise TensorError(f"{op}: {name} is on {x.device}, but another argument is on {beside.device}. Move one.")


def given(**named: Tensor | None) -> dict[str, Tensor]:
    return {name: x for name, x in named.items() if x is not None}


def operands(op: str, **named: Tensor) -> list[Tensor]:
    """Those of a matrix product, which must have one type. Autocast gives them its own."""
    check(op, FLOATS, **named)
    tensors = list(named.values())
    if autocasting(tensors[0]):
        narrow = torch.get_autocast_dtype(tensors[0].device.type)
        tensors = [x if x.dtype == torch.float64 else x.to(narrow) for x in tensors]
    for name, x in zip(named, tensors, strict=True):
        if x.dtype != tensors[0].dtype:
            first = next(iter(named))
            raise TensorError(
                f"{op}: {first} is {tensors[0].dtype}, but {name} is {x.dtype}. Convert one, or use autocast."
            )
    return tensors


def autocasting(x: Tensor) -> bool:
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)


def wrong_shapes(op: str, rule: str, **named: Tensor | None) -> TensorError:
    shapes = ", ".join([f"{name} is {tuple(x.shape)}" for name, x in given(**named).items()])
    return TensorError(f"{op}: {rule}, but {shapes}.")


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """The shape that all of them expand to, if there is one."""
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                return None
    return tuple(result)


def number(op: str, name: str, x: float) -> float:
    """PyTorch would take a tensor's value, and drop its gradient."""
    if not isinstance(x, float | int | Real):
        raise TensorError(f"{op}: {name} must be a plain number, not {type(x).__name__}.")
    return float(x)


def flag(op: str, name: str, x: bool) -> bool:
    """Any word would count as true, BLAS's "N" too."""
    if not isinstance(x, bool | int):
        raise TensorError(f"{op}: {name} must be True or False, not {x!r}.")
    return bool(x)


def as_rate(op: str, name: str, x: float) -> float:
    if not 0 <= (rate := number(op, name, x)) <= 1:
        raise TensorError(f"{op}: {name} must be a number from 0 to 1, not {rate}.")
    return rate


def refuse_second_order(op: str) -> None:
    """For a backward that uses results of forward of which autograd knows nothing."""
    if torch.is_grad_enabled():
        raise TensorError(f"{op}: second derivatives (create_graph=True) are not supported. Use PyTorch's own op.")


def is_exact(op: str, approximate: str) -> bool:
    if approximate not in ("none", "tanh"):
        raise TensorError(f"{op}: approximate must be 'none' or 'tanh', not {approximate!r}.")
    return approximate == "none"


def gelu_form(exact: bool) -> str:
    return "none" if exact else "tanh"


def check_ids(op: str, ids: Tensor, limit: int) -> None:
    """On a GPU the host would have to wait for the answer, so there the kernels assert it."""
    if ids.is_cpu and len(outside := ids[(ids < 0) | (ids >= limit)]):
        raise TensorError(f"{op}: {int(outside[0])} is not a row of a table of {limit:,}. Check the tokenizer.")


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type in which sums of `dtype` are kept."""
    return torch.promote_types(dtype, torch.float32)


def as_rows(x: Tensor) -> Tensor:
    """All axes but the last as one."""
    return x if x.dim() == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def end_to_end(x: Tensor, interleaved: bool) -> Tensor:
    """(batch, heads, length, size) as (heads, batch * length, size), which for the two usual layouts is a view.

    Attention treats all sequences alike, so unless heads are interleaved, a "head" is just some consecutive ones.
    """
    return (x.transpose(0, 1) if interleaved else x).reshape(x.shape[1], -1, x.shape[3])
