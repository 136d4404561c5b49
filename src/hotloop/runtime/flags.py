"""PyTorch's process-wide flags, changed for the length of a block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch

_TURN = threading.RLock()


class Flag(NamedTuple):
    read: Callable[[], bool]
    write: Callable[[bool], None]

    @contextmanager
    def held(self, value: bool, when: bool = True) -> Iterator[None]:
        """Threads take turns, or one would put the flag back while another relies on it."""
        if not when:
            yield
            return
        with _TURN:
            if self.read() == value:
                yield
                return
            self.write(value)
            try:
                yield
            finally:
                self.write(not value)


# On a GPU, the backward of PyTorch's attention adds in any order unless it is told not to.
DETERMINISTIC = Flag(torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms)

# cuDNN's attention builds a plan for each new length: when generating, for every token.
CUDNN_ATTENTION = Flag(torch.backends.cuda.cudnn_sdp_enabled, torch.backends.cuda.enable_cudnn_sdp)
