"""The Python objects that a training step reads or changes without taking them as arguments.

A replay skips Python, so left alone it would ignore `eval()`, keep an old learning rate, and write gradients that no
parameter points to any more. Modules and parameters are found through the garbage collector: a hook would make
`torch.compile` start again in the middle of a capture.
"""

import gc
import weakref
from typing import Any, Self

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hotloop.errors import UserError


def _living[Kind](kind: type[Kind]) -> list[Kind]:
    return [x for x in gc.get_objects() if issubclass(type(x), kind)]


class Modes:
    """Which modules have been switched between training and evaluation since this was made."""

    def __init__(self) -> None:
        self._modules = [(weakref.ref(x), vars(x).get("training")) for x in _living(torch.nn.Module)]

    def switched(self) -> tuple[int, ...]:
        modules = ((reference(), training) for reference, training in self._modules)
        return tuple(i for i, (x, was) in enumerate(modules) if x is not None and vars(x).get("training") != was)


class Gradients:
    """Notes what the capture inside `with` does to each `.grad`, and leaves them as they were before it."""

    def __enter__(self) -> Self:
        leaves = (x for x in _living(Tensor) if x.is_leaf and x.requires_grad)
        self._before = [(x, x.grad, x.grad is not None and x.grad._version) for x in leaves]
        return self

    def __exit__(self, *_: object) -> None:
        self._needed: list[tuple[Tensor, Tensor | None]] = []
        self._made: list[tuple[Tensor, Tensor | None]] = []
        for x, before, version in self._before:
            if x.grad is not before:
                self._made.append((x, x.grad))
                x.grad = before
                if before is None:  # the graph overwrites, where backward would add to one that is there
                    self._needed.append((x, None))
            elif before is not None and before._version != version:  # the graph adds to this very tensor
                self._needed.append((x, before))
        del self._before

    def check(self) -> None:
        if any(x.grad is not needed for x, needed in self._needed):
            raise UserError(
                "A graphed function finds other gradients than when it was captured. Call zero_grad() before every "
                "call or inside the function. To accumulate gradients, use zero_grad(set_to_none=False)."
            )

    def bind(self) -> None:
        for x, made in self._made:
            if x.grad is not made:
                x.grad = made


class Optimizers:
    """Notes the settings of those that step inside `with`."""

    def __enter__(self) -> Self:
        self._noted: dict[torch.optim.Optimizer, tuple[object, list[Any]]] = {}
        self._hook = register_optimizer_step_pre_hook(self._note)
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()

    def _note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._noted.setdefault(optimizer, (optimizer.state, _settings(optimizer)))

    def check(self) -> None:
        for optimizer, (state, settings) in self._noted.items():
            if optimizer.state is not state:
                raise UserError("An optimizer's state was loaded after its step was captured. Call graphed() anew.")
            if _settings(optimizer) != settings:
                raise UserError(
                    "An optimizer's settings have changed since its step was captured. For a schedule, make the "
                    "learning rate a tensor on the GPU, as in lr=torch.tensor(1e-3, device='cuda')."
                )


def _settings(optimizer: torch.optim.Optimizer) -> list[Any]:
    values = (group.get(name) for group in optimizer.param_groups for name in optimizer.defaults)
    return [id(x) if isinstance(x, Tensor) else x for x in values]
