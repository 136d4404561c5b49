"""One capture of a function, with the tensors that it reads and writes."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hotloop.errors import TensorError, UserError
from hotloop.graphing.surroundings import Gradients, Optimizers
from hotloop.runtime.context import Context


class _NoWayBack(torch.autograd.Function):
    """Stands where a result's history was, so that a late backward fails, and does not quietly miss gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise UserError("Gradients do not flow into a graphed function. Call backward() inside the function.")


def handed_out(x: Tensor, had_history: bool) -> Tensor:
    return _NoWayBack.apply(x.detach().requires_grad_()) if had_history else x.clone()  # type: ignore[no-untyped-call, unused-ignore]


@contextmanager
def _guarded() -> Iterator[None]:
    """For a capture. Waiting for the GPU becomes an ordinary error, which leaves CUDA usable.

    Autocast must not use its cache: the graph would go on reading copies of the weights as they are now.
    """
    mode, caching = torch.cuda.get_sync_debug_mode(), torch.is_autocast_cache_enabled()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    except RuntimeError as error:
        if not any(word in str(error).lower() for word in ("synchronizing", "captur")):
            raise
        raise UserError(
            "The function cannot be captured. It must not wait for the GPU, as .item() and printing a tensor do, and "
            f"an optimizer in it needs capturable=True. PyTorch says: {str(error).splitlines()[0]}"
        ) from error
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        torch.set_autocast_cache_enabled(caching)


class Graph:
    def __init__(self, context: Context, fn: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():  # so that they count the writes to them
            copies = {id(x): torch.empty_like(x) for x in leaves if isinstance(x, Tensor)}
        self._inputs = list(copies.values())
        args, kwargs = pytree.tree_unflatten([copies.get(id(x), x) for x in leaves], structure)

        def work() -> None:
            results, self._structure = pytree.tree_flatten(fn(*args, **kwargs))
            self._results = [(x.detach(), x.requires_grad) if isinstance(x, Tensor) else (x, None) for x in results]

        with Gradients() as self._gradients, Optimizers() as self._optimizers, context, _guarded():
            self._replay = context.graph(work)
        self._written = [index for index, x in enumerate(self._inputs) if x._version]

    def run(self, tensors: list[Tensor]) -> Any:
        if self._written:
            storages = [x.untyped_storage().data_ptr() for x in tensors]
            if any(storages.count(storages[index]) > 1 for index in self._written):
                raise TensorError(
                    "A graphed function writes to an argument that shares memory with another. Clone one."
                )
        self._optimizers.check()
        self._gradients.check()
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given.detach() if given.requires_grad else given)
        self._replay()
        self._gradients.bind()
        for index in self._written:
            tensors[index].copy_(self._inputs[index])
        results = [x if history is None else handed_out(x, history) for x, history in self._results]
        return pytree.tree_unflatten(results, self._structure)
