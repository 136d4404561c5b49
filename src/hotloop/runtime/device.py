"""Choosing a device, and the facts about it that launch grids and tiles are sized from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import torch

from hotloop.errors import UserError

# Dense bf16 FLOP/s from the makers' data sheets, by the name that the driver reports.
_PEAK_FLOPS = {
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H200": 989e12,
    "NVIDIA A100-SXM4-40GB": 312e12,
    "NVIDIA A100-SXM4-80GB": 312e12,
}
_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True)
class Facts:
    name: str
    capability: int = 0  # 90 for compute capability 9.0; 0 on anything but an NVIDIA GPU
    multiprocessors: int = 1
    shared_memory: int = 0  # the most bytes that one block may use

    @classmethod
    def of(cls, device: torch.device) -> "Facts":
        if device.type == "cpu":
            return cls("CPU")
        gpu: Any = torch.cuda.get_device_properties(device)
        if torch.version.hip:
            return cls(gpu.name)
        return cls(gpu.name, 10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)

    @property
    def hopper(self) -> bool:
        return self.capability == 90

    @property
    def peak_flops(self) -> float | None:
        """The dense bf16 peak, or None where it is not known. Never a guess."""
        return _PEAK_FLOPS.get(self.name)


def find_device(name: str | torch.device | None = None) -> torch.device:
    """The named device, with its index filled in. By default the current GPU if there is one, or else the CPU."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() else "cpu"
    kind, _, index = str(name).partition(":")
    if str(name) == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or (index and not index.isdecimal()):
        raise UserError(f"Unknown device '{name}'. Use cpu, cuda or cuda:N.")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(index or 0) >= count:
        raise UserError(
            f"There is no device {name}: PyTorch sees {count} GPUs. Run `hotloop doctor`, or use --device cpu."
        )
    return torch.device("cuda", int(index) if index else torch.cuda.current_device())


def available_memory(device: torch.device) -> int:
    """In bytes: what PyTorch may still take on a GPU, or what the host can spare, within its container's limit."""
    if device.type == "cpu":
        limits = [file.read_text().strip() for file in map(Path, _CONTAINER_LIMITS) if file.exists()]
        return min([int(psutil.virtual_memory().available), *map(int, filter(str.isdigit, limits))])
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return int(allowed) - torch.cuda.memory_allocated(device)
