"""A `torch.library` op with a short way in, for the ordinary call on a GPU.

The dispatcher's trips into Python take about as long as a memory-bound kernel at GPT-2's sizes. They are needed only
when something looks on: a compiler, a tracer, a mode or a tensor subclass. Both ways run the same functions.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.functional import devices

_ORDINARY = (Tensor, torch.nn.Parameter)


def _is_watched() -> bool:
    state = torch._C
    return bool(state._len_torch_dispatch_stack() or state._are_functorch_transforms_active() or state._is_tracing())


class Operator:
    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function = name, function
        self._registered = torch.library.custom_op(f"hotloop::{name}", function, mutates_args=())
        self._with_autograd: Callable[..., Any] = self._registered

    def register_fake(self, function: Callable[..., Any]) -> None:
        self._registered.register_fake(function)

    def register_autograd(self, backward: Callable[..., Any], setup_context: Callable[..., None]) -> None:
        def forward(ctx: Any, *args: Any) -> Any:
            output = self._function(*args)
            setup_context(ctx, args, output)
            return output

        self._registered.register_autograd(backward, setup_context=setup_context)
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        direct: Any = type(f"hotloop_{self._name}", (torch.autograd.Function,), methods)
        self._with_autograd = direct.apply

    def __call__(self, *args: Any) -> Any:
        if torch.compiler.is_compiling() or not devices.KERNELS.get(args[0].device) or _is_watched():
            return self._registered(*args)
        needs_grad = False
        for x in args:
            if isinstance(x, Tensor):
                if type(x) not in _ORDINARY or x.is_neg():
                    return self._registered(*args)
                needs_grad |= x.requires_grad
        return self._with_autograd(*args) if needs_grad and torch.is_grad_enabled() else self._function(*args)


def operator(name: str) -> Callable[[Callable[..., Any]], Operator]:
    """The function's first argument is a tensor. It changes none, and returns new ones."""
    return lambda function: Operator(name, function)
