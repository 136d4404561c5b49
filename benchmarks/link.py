"""The cast kernel beside plain copies, and three ways to update weights whose state is on the host. Needs a GPU.

python -m benchmarks.link
"""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import hotloop
from hotloop.kernels.elementwise import copy, elementwise
from hotloop.model.config import ModelConfig
from hotloop.model.layout import MATRICES
from hotloop.model.parameters import Parameters
from hotloop.ops.fused import FusedOps
from hotloop.ops.protocol import Update
from hotloop.runtime.transfer import host_zeros
from hotloop.training.optimizer import Optimizer
from hotloop.training.options import SIZES


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The median of three rounds, after one that prepares."""
    rounds = []
    for _ in range(4):
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - began) / repeats)
    return statistics.median(rounds[1:])


def casts(ops: FusedOps, size: int = 2**28 + 1) -> None:
    wide, spare = (torch.randn(size, device=ops.context.device) for _ in range(2))
    narrow, target, pinned = wide.bfloat16(), wide.bfloat16(), host_zeros((size,), wide.dtype, True).copy_(wide)
    arrive = partial(spare.copy_, pinned, non_blocking=True)
    on_device = {
        "PyTorch's copy on the device": (lambda: spare.copy_(wide), 8),
        "float32 to bf16": (lambda: ops.cast(wide, target), 6),
        "float32 to fp16": (lambda: ops.cast(wide, target.view(torch.float16)), 6),
        "16 bits as they are": (lambda: ops.cast(narrow, target), 4),
        "float32 to bf16, unaligned": (lambda: ops.cast(wide[1:], target[1:]), 6),
        "16 bits, unaligned": (lambda: ops.cast(narrow[1:], target[1:]), 4),
    }
    from_host = {
        "PyTorch's copy from pinned memory": (arrive, 4),
        "The kernel reads pinned memory": (lambda: elementwise(ops.context, copy, [pinned], target), 4),
        "Copies in pieces, each followed by the kernel": (lambda: ops.cast(pinned, target), 4),
    }
    for cases, repeats in (on_device, 20), (from_host, 2):
        rates = {name: size * each / seconds(work, repeats) / 1e9 for name, (work, each) in cases.items()}
        for name, rate in rates.items():
            print(f"| {name} | {rate:,.1f} GB/s | {rate / next(iter(rates.values())):.0%} |")


def updates(ops: FusedOps, layers: int = 8) -> None:
    p = Parameters(replace(ModelConfig(*SIZES["1558m"], 128), layers=layers), ops, offload=True)
    p.initialise(0)
    p.gradient.matrices.normal_()
    optimizer, one = Optimizer(p, 0.1, 1.0), p.master.common.new_ones(())
    master = p.master.matrices
    master.grad = host_zeros(master.shape, master.dtype, True)
    on_cpu = torch.optim.AdamW([master], fused=True)

    def in_place() -> None:
        for name in MATRICES:
            stack, mean, variance = (buffer.stacked(name) for buffer in optimizer.buffers.values())
            ops.adamw(p.stack(name, p.own, stack), mean, variance, Update(one, one * 1e-4, optimizer.updates, 0.1))

    def on_host() -> None:
        master.grad.copy_(p.gradient.matrices)
        on_cpu.step()
        ops.cast(master, p.working.matrices)

    ways = {
        "Streamed through two buffers": lambda: optimizer.update(one * 1e-4, one, one),
        "The update kernel on pinned memory": in_place,
        "PyTorch's fused AdamW on the CPU, with both copies": on_host,
    }
    for name, work in ways.items():
        print(f"| {name} | {1e3 * seconds(work) / layers:.1f} ms a layer of 1558M |", flush=True)


if __name__ == "__main__":
    with hotloop.Context("cuda") as context:
        casts(FusedOps(context))
        updates(FusedOps(context))
