"""`hotloop.graphed`: the capture and replay of the training step, for any function."""

import logging
import warnings
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from enum import Enum
from functools import update_wrapper
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hotloop.errors import TensorError, UserError
from hotloop.runtime.context import Context

log = logging.getLogger("hotloop")

MOST_GRAPHS = 64
_MOST_REMEMBERED = 4096  # kinds of call that have come only once

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def graphed(fn: Callable[Arguments, Result], context: Context | None = None) -> Callable[Arguments, Result]:
    """`fn`, run as one CUDA graph. Every call does the work of `fn` on the GPU exactly once.

    The first call with given shapes is an ordinary one, and serves as the warm-up. The second is captured, and from
    then on Python is skipped: tensor arguments are copied in, the graph is replayed, and results are copied out. On a
    CPU it is a plain call. `context` is needed only if `fn` neither takes nor returns a tensor on the GPU.
    """
    graphs = _Graphs(fn, context)

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return graphs.call(args, kwargs)

    return update_wrapper(call, fn, updated=())


class _NoWayBack(torch.autograd.Function):
    """Stands where a result's history was, so that a late backward fails, and does not quietly miss gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise UserError("Gradients do not flow into a graphed function. Call backward() inside the function.")


def _handed_out(x: Tensor, had_history: bool) -> Tensor:
    return _NoWayBack.apply(x.detach().requires_grad_()) if had_history else x.clone()  # type: ignore[no-untyped-call]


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


class _Graph:
    """One capture, with the tensors that it reads and writes."""

    def __init__(self, context: Context, fn: Callable[..., Any], leaves: list[Any], structure: Any) -> None:
        with torch.inference_mode(False), torch.no_grad():  # so that they count the writes to them
            copies = {id(x): torch.empty_like(x) for x in leaves if isinstance(x, Tensor)}
        self._inputs = list(copies.values())
        args, kwargs = pytree.tree_unflatten([copies.get(id(x), x) for x in leaves], structure)

        def work() -> None:
            results, self._structure = pytree.tree_flatten(fn(*args, **kwargs))
            self._results = [(x.detach(), x.requires_grad) if isinstance(x, Tensor) else (x, None) for x in results]

        with context, _guarded():
            self._replay = context.graph(work)
        self._written = [index for index, x in enumerate(self._inputs) if x._version]

    def run(self, tensors: list[Tensor]) -> Any:
        for own, given in zip(self._inputs, tensors, strict=True):
            own.copy_(given.detach() if given.requires_grad else given)
        self._replay()
        for index in self._written:
            tensors[index].copy_(self._inputs[index])
        results = [x if history is None else _handed_out(x, history) for x, history in self._results]
        return pytree.tree_unflatten(results, self._structure)


class _Graphs(Generic[Result]):
    def __init__(self, fn: Callable[..., Result], context: Context | None) -> None:
        self._fn, self._context = fn, context
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        leaves, structure = pytree.tree_flatten((args, kwargs))
        tensors = list({id(x): x for x in leaves if isinstance(x, Tensor)}.values())
        on_gpu = any(x.is_cuda for x in tensors) if tensors else torch.cuda.is_initialized()
        if not on_gpu or (self._context and not self._context.on_gpu) or torch.cuda.is_current_stream_capturing():
            return self._fn(*args, **kwargs)
        key = self._key(leaves, structure, tensors)
        if key not in self._graphs:
            if key not in self._seen or len(self._graphs) >= MOST_GRAPHS:
                return self._warm_up(key, tensors, args, kwargs)
            assert self._context
            self._graphs[key] = _Graph(self._context, self._fn, leaves, structure)
            if len(self._graphs) == MOST_GRAPHS:
                log.warning(
                    "A graphed function has met %d kinds of call. New ones will run without a graph.", MOST_GRAPHS
                )
        result: Result = self._graphs[key].run(tensors)
        return result

    def _key(self, leaves: list[Any], structure: Any, tensors: list[Tensor]) -> Hashable:
        """All that a capture depends on and that can be seen from outside."""
        if torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            raise TensorError(
                "An argument of a graphed function requires a gradient, which its copy would get. Detach it, or let "
                "the function use it without taking it as an argument."
            )
        places = {id(x): index for index, x in enumerate(tensors)}  # one tensor may be given twice
        described = tuple(
            (places[id(x)], x.shape, x.dtype, x.device) if isinstance(x, Tensor) else _value(x) for x in leaves
        )
        owner = getattr(self._fn, "__self__", self._fn)
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return structure, described, getattr(owner, "training", None), torch.is_grad_enabled(), autocast

    def _warm_up(self, key: Hashable, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        """On the stream of the capture, since autograd and cuBLAS tie what they set up to the stream."""
        context = self._context or Context(tensors[0].device if tensors and tensors[0].is_cuda else None)
        if strays := [x.device for x in tensors if x.device != context.device]:
            raise TensorError(
                f"A function graphed on {context.device} got a tensor on {strays[0]}. Move it there first."
            )
        with context:
            result = self._fn(*args, **kwargs)
        returned = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if not (self._context or tensors or any(x.is_cuda for x in returned)):
            return result  # nothing shows that it works on the GPU
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._context = context
        self._seen.add(key)
        handed: Result = pytree.tree_map_only(Tensor, lambda x: _handed_out(x, x.requires_grad), result)
        return handed


def _value(x: Any) -> tuple[Any, Any]:
    """An argument that is no tensor is built into the graph, so it must not be able to change unseen."""
    if isinstance(x, torch.nn.Module):
        return x, x.training
    if (
        x is None
        or isinstance(x, bool | int | float | str | bytes | Enum | torch.dtype | torch.device | torch.optim.Optimizer)
        or callable(x)
    ):
        return type(x), x
    raise TensorError(
        f"A graphed function cannot take a {type(x).__name__}. Give it tensors, numbers, strings and modules, or "
        "lists, tuples and dicts of them."
    )
