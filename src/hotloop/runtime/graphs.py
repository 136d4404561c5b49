"""Capturing work as a CUDA graph."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records the launches that `work` makes on the current stream, without running them.

    What `work` allocates comes from `pool`, or from a new one, and keeps its address for every replay.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        work()
    except BaseException:
        with suppress(RuntimeError):  # a capture cut short does not end cleanly, and that would hide the cause
            graph.capture_end()
        raise
    graph.capture_end()
    return graph
