"""Whether the kernels run on a tensor. Triton is imported only once the answer is yes."""

import logging
from functools import cache
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hotloop.ops.choice import largest_head_size, machine_obstacle
from hotloop.runtime.device import Facts

if TYPE_CHECKING:
    from hotloop.functional.launching import Kernels

log = logging.getLogger("hotloop")

NARROW = (torch.bfloat16, torch.float16)
COVERED = (*NARROW, torch.float32)

KERNELS: dict[torch.device, "Kernels | None"] = {}


def _kernels_on(device: torch.device) -> "Kernels | None":
    if device not in KERNELS:
        if device.type != "cuda":
            KERNELS[device] = None
        elif obstacle := machine_obstacle(Facts.of(device)):
            log.warning("hotloop.functional is using plain PyTorch: %s.", obstacle)
            KERNELS[device] = None
        else:
            from hotloop.functional.launching import Kernels
            from hotloop.functional.tuning import TuningContext

            KERNELS[device] = Kernels(TuningContext(device))
    return KERNELS[device]


def kernels_for(*tensors: Tensor) -> "Kernels | None":
    """None on a CPU, for float64, and where there is nothing to compute."""
    for x in tensors:
        if x.dtype not in COVERED or not x.numel():
            return None
    return _kernels_on(tensors[0].device)


@cache
def _say_once(op: str, reason: str) -> None:
    log.warning("hotloop.functional.%s is using plain PyTorch: %s.", op, reason)


# `torch.compile` calls the next two as they are, and keeps their results.
@torch.compiler.assume_constant_result
def note(device: torch.device, op: str, reason: str) -> bool:
    """Says, once, why an op leaves out kernels that the device could run."""
    if _kernels_on(device):
        _say_once(op, reason)
    return True


@torch.compiler.assume_constant_result
def largest_head(device: torch.device) -> int:
    """Zero where there are no kernels."""
    kernels = _kernels_on(device)
    return largest_head_size(kernels.context.facts) if kernels else 0
