"""Capturing work as a CUDA graph."""

from collections.abc import Callable

import torch

from hotloop.runtime.context import Context


def capture(context: Context, work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    """Records the launches that `work` makes, without running them. Call it inside `with context`.

    The graphs of a context share its workspace, which is sound because they are replayed on one stream and keep
    nothing there: `work` must read its inputs from, and leave its results in, tensors that were made beforehand.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(context.workspace, capture_error_mode="thread_local")
    try:
        work()
    finally:
        graph.capture_end()
    return graph
