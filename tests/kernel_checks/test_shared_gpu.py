"""When another process uses the GPU, kernels are interrupted at any instruction and resumed later."""

import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.epilogues import PLAIN
from hotloop.kernels.gemm.product import Product
from hotloop.runtime.context import Context

RIVAL = """
import torch
a = torch.randn(4096, 4096, device="cuda")
print((a @ a).sum().item(), flush=True)
while True:
    (a @ a).sum().item()
"""


@pytest.mark.gpu
def test_long_products_give_the_same_bits_on_a_shared_gpu():
    with Context() as context, subprocess.Popen([sys.executable, "-c", RIVAL], stdout=subprocess.PIPE) as rival:
        try:
            a, b = (
                torch.randn(1, *shape, dtype=torch.bfloat16, device="cuda") for shape in ((16384, 50304), (50304, 768))
            )
            calls = [Call(a, b, a.new_empty(1, 16384, 768), PLAIN) for _ in range(20)]
            assert rival.stdout.readline()
            for name, candidate in Product.of(calls[0]).candidates(context.facts).items():
                for call in calls:
                    candidate.run(context, call)
                assert all(torch.equal(call.out, calls[0].out) for call in calls), name
        finally:
            rival.kill()
