"""Copies between host and device that keep neither waiting."""

import torch
from torch import Tensor


def send(values: Tensor, target: Tensor) -> Tensor:
    """From pinned memory the copy is only queued, so the host goes on."""
    return target.copy_(values.pin_memory() if target.is_cuda else values, non_blocking=True)


class Arriving:
    """Tensors on their way to the host. Reading them waits for the work that made them, but not for later work."""

    def __init__(self, *tensors: Tensor) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._arrived = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None

    def read(self) -> list[Tensor]:
        if self._arrived:
            self._arrived.synchronize()
        return self._copies
