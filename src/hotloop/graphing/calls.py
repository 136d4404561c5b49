"""Tells calls apart, and decides for each whether to warm up, to capture or to replay."""

import logging
from collections.abc import Callable, Hashable
from enum import Enum
from functools import update_wrapper
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from hotloop.errors import TensorError
from hotloop.graphing.replaying import Graph, handed_out
from hotloop.graphing.surroundings import Modes
from hotloop.runtime.context import Context

log = logging.getLogger("hotloop")

MOST_GRAPHS = 64
_MOST_REMEMBERED = 4096  # kinds of call that have come only once
_PLAIN = (NoneType, bool, int, float, str, bytes, Enum, torch.dtype, torch.device)


def graphed[**Arguments, Result](
    fn: Callable[Arguments, Result], context: Context | None = None
) -> Callable[Arguments, Result]:
    """`fn`, run as one CUDA graph. Every call does the work of `fn` on the GPU exactly once.

    The first call with given shapes is an ordinary one, and serves as the warm-up. The second is captured, and from
    then on Python is skipped: tensor arguments are copied in, the graph is replayed, and results are copied out. On a
    CPU it is a plain call. `context` is needed only if `fn` neither takes nor returns a tensor on the GPU.
    """
    graphs = _Graphs(fn, context)

    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        return graphs.call(args, kwargs)

    return update_wrapper(call, fn, updated=())


class _Graphs[Result]:
    def __init__(self, fn: Callable[..., Result], context: Context | None) -> None:
        self._fn, self._context = fn, context
        self._graphs: dict[Hashable, Graph] = {}
        self._seen: set[Hashable] = set()
        self._modes: Modes | None = None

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
            self._graphs[key] = Graph(self._context, self._fn, leaves, structure)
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
        self._modes = self._modes or Modes()
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return structure, described, self._modes.switched(), torch.is_grad_enabled(), autocast

    def _warm_up(self, key: Hashable, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Result:
        """On the stream of the capture, since autograd and cuBLAS tie what they set up to the stream."""
        context = self._context or Context(tensors[0].device if tensors and tensors[0].is_cuda else None)
        if strays := [x.device for x in tensors if x.device != context.device]:
            raise TensorError(
                f"A function graphed on {context.device} got a tensor on {strays[0]}. Move it there first."
            )
        given = pytree.tree_leaves((args, kwargs))
        with context:
            result = self._fn(*args, **kwargs)
        returned = pytree.tree_leaves(result)
        if not (self._context or tensors or any(isinstance(x, Tensor) and x.is_cuda for x in returned)):
            return result  # nothing shows that it works on the GPU
        if list(map(id, given)) != list(map(id, pytree.tree_leaves((args, kwargs)))):
            raise TensorError("A graphed function changed a list or dict that it was given. Return the new values.")
        for x in returned:
            if not (x.is_cuda if isinstance(x, Tensor) else isinstance(x, _PLAIN)):
                kind = "CPU tensor" if isinstance(x, Tensor) else type(x).__name__
                raise TensorError(
                    f"A graphed function cannot return a {kind}. Return GPU tensors, or lists and dicts of them."
                )
        if len(self._seen) >= _MOST_REMEMBERED:
            self._seen.clear()
        self._context = context
        self._seen.add(key)
        handed: Result = pytree.tree_map_only(Tensor, lambda x: handed_out(x, x.requires_grad), result)
        return handed


def _value(x: Any) -> tuple[Any, Any]:
    """An argument that is no tensor is built into the graph, so it must not be able to change unseen."""
    if isinstance(x, torch.nn.Module):
        return x, x.training
    if isinstance(x, (*_PLAIN, torch.optim.Optimizer)) or callable(x):
        return type(x), x
    raise TensorError(
        f"A graphed function cannot take a {type(x).__name__}. Give it tensors, numbers, strings and modules, or "
        "lists, tuples and dicts of them."
    )
