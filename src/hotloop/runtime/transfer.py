"""Copies between host and device that keep neither waiting."""

import math
import mmap
import weakref

import numpy as np
import torch
from torch import Tensor

from hotloop.errors import UserError


def host_zeros(shape: tuple[int, ...], dtype: torch.dtype, pinned: bool) -> Tensor:
    """For large buffers. PyTorch's own pinned memory comes in powers of two, which wastes up to half of it."""
    size = math.prod(shape) * dtype.itemsize
    if not (pinned and size):
        return torch.zeros(shape, dtype=dtype)
    pages, runtime = mmap.mmap(-1, size), torch.cuda.cudart()
    array = np.frombuffer(pages, np.uint8)
    if int(runtime.cudaHostRegister(array.ctypes.data, size, 0)):
        raise UserError(f"Cannot pin {size / 2**30:,.1f} GiB of host memory. Free some, or use a smaller model.")
    weakref.finalize(array, lambda address, _: runtime.cudaHostUnregister(address), array.ctypes.data, pages)
    return torch.from_numpy(array).view(dtype).view(shape)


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
