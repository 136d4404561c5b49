"""Capturing work as a CUDA graph."""

import gc
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch


def capture(work: Callable[[], object], pool: Any = None) -> torch.cuda.CUDAGraph:
    """Records the launches that `work` makes on the current stream, without running them.

    What `work` allocates comes from `pool`, or from a new one, and keeps its address for every replay.
    """
    graph, collecting = torch.cuda.CUDAGraph(), gc.isenabled()
    graph.capture_begin(pool, capture_error_mode="thread_local")
    gc.disable()  # freeing an old graph or pinned buffer would spoil the capture
    try:
        work()
    except BaseException:
        with suppress(RuntimeError):  # a capture cut short does not end cleanly, and that would hide the cause
            graph.capture_end()
        raise
    else:
        graph.capture_end()
    finally:
        if collecting:
            gc.enable()
    return graph
