"""Compiles every case and every candidate for a GPU that need not be there: `compile_all.py H100`.

Prints a line of JSON for each kernel. It is a program of its own because a process either interprets or compiles.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from hotloop.functional import devices
from hotloop.functional.launching import Kernels
from hotloop.ops.choice import largest_head_size
from hotloop.ops.fused import FusedOps
from hotloop.runtime.context import Context
from kernel_checks import cases
from library import calls


class AbsentDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class Compiling(Context):
    label, products = "", False

    def capturing(self):
        return True  # so that nothing is taped, and then played

    def launch(self, kernel, grid, *args, **options):
        if "gemm" in kernel.__name__ and not self.products:  # they take longest, and every kind comes up below
            return
        compiled = kernel.warmup(*args, grid=grid, enable_fp_fusion=True, **options)
        ptx = compiled.asm["ptx"]
        facts = {
            "kernel": kernel.__name__,
            "case": self.label,
            "shared": compiled.metadata.shared,
            "tensor_cores": "mma." in ptx,
            "float_atomics": bool(re.search(r"\b(atom|red|cp\.reduce)\.\S*(add)\S*\.(f16|bf16|f32)", ptx)),
        }
        print(json.dumps(facts), flush=True)


def main(gpu, only=""):
    facts = getattr(cases, gpu)
    triton.runtime.driver.set_active(AbsentDriver(facts.capability))
    torch.mm = torch.baddbmm = torch.addmm = torch.bmm = torch._scaled_mm = lambda *args, **options: (
        None
    )  # cuBLAS is not under test
    context = Compiling("cpu", facts=facts)
    tables = {False: cases.SMALL, True: cases.SMALL_FP8 if facts.capability >= 89 else {}}
    for fp8, table in tables.items():
        for name, case in table.items():
            context.label = f"fp8 {name}" if fp8 else name
            if re.search(only, context.label) and case.keywords.get("size", 0) <= largest_head_size(facts):
                case(cases.Maker(FusedOps(context), fp8))
    devices.KERNELS[context.device] = Kernels(context)
    for name, dtype in calls.COMPILED.items():
        context.label, call = f"library {name}", (calls.CALLS | calls.RANDOM)[name]
        if re.search(only, context.label):
            call.results(call.inputs(dtype))
    context.products = True
    for product in cases.products(2048, 256, 5001):
        if product.fp8 and not tables[True]:
            continue
        trial = product.trial(context)
        for candidate in product.candidates(facts):
            context.label = f"{product.name}: {candidate}"
            if re.search(only, context.label):
                trial.run(candidate)


if __name__ == "__main__":
    main(*sys.argv[1:])
