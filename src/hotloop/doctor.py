"""`hotloop doctor`: what this machine has, what will run on it, and how to mend what is missing."""

import platform
import shutil
from importlib import metadata

import torch

from hotloop.errors import DeviceError
from hotloop.files import cache_folder
from hotloop.ops.choice import TRITON_RELEASES, largest_head_size, machine_obstacle
from hotloop.runtime.context import Context
from hotloop.words import counted


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _why_no_gpu() -> str:
    if torch.cuda.is_available():
        return "the CPU was asked for"
    if not shutil.which("nvidia-smi"):
        return "there is no NVIDIA driver, so no GPU to run them on"
    if torch.version.cuda is None:
        return "this build of PyTorch is for CPUs only (install a CUDA build: see pytorch.org)"
    return (
        f"PyTorch, built for CUDA {torch.version.cuda}, sees no GPU (check CUDA_VISIBLE_DEVICES, and that nvidia-smi "
        "shows that CUDA version or a later one)"
    )


def _kernels(context: Context) -> str:
    if obstacle := machine_obstacle(context.facts) if context.on_gpu else _why_no_gpu():
        return f"no, plain PyTorch will run: {obstacle}"
    from hotloop.ops.fused import FusedOps

    try:
        works = FusedOps(context).squares(torch.ones(4, device=context.device)).item() == 4
    except DeviceError as error:
        return f"broken: {error} (train with --backend torch)"
    if not works:
        return "broken: a test kernel gave a wrong result (train with --backend torch)"
    kinds = "Triton, and Gluon for Hopper" if context.facts.hopper else "Triton (the Gluon kernels are for Hopper only)"
    return f"yes: {kinds}; in bf16, for head sizes that are multiples of 8 up to {largest_head_size(context.facts)}"


def report(device: str | None = None) -> str:
    context = Context(device)
    facts = context.facts
    lines = {"Python": f"{platform.python_version()} on {platform.system()} {platform.machine()}"}
    lines |= {name: _version(name) for name in ("hotloop", "torch", "triton", "tokenizers", "safetensors", "numpy")}
    lines["triton"] += " (tested: {}.{} to {}.{})".format(*TRITON_RELEASES[0], *TRITON_RELEASES[1])
    if context.on_gpu:
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(context.device))
        lines["Device"] = (
            f"{context.device}, {facts.name}, compute capability {facts.capability / 10}, "
            f"{facts.multiprocessors} multiprocessors, {free:.1f} of {total:.1f} GiB free"
        )
    else:
        lines["Device"] = f"CPU, {counted(torch.get_num_threads(), 'thread')}"
    lines["Kernels"] = _kernels(context)
    lines["Cache"] = str(cache_folder())
    return "\n".join(f"{name:<12}{text}" for name, text in lines.items())
