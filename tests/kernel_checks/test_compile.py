"""Every kernel and candidate compiles, for each GPU, without a GPU."""

import json
import os
import re
import subprocess
import sys

import pytest

pytest.importorskip("triton")

from kernel_checks import cases

# The slowest is in three parts, which parallel workers can share: the cases, and the candidates in each precision.
# The last two have one architecture, so the second finds most of its kernels in Triton's cache.
PARTS = {
    "H100, cases": (["H100"], r"^\D"),
    "H100, bf16": (["H100"], r"^\d\S* \w+ bfloat16"),
    "H100, fp8": (["H100"], r"^\d\S* \w+ (?!bfloat16)"),
    "RTX_4090": (["RTX_4090"], ""),
    "A100+SMALL_MEMORY": (["A100", "SMALL_MEMORY"], ""),
}


@pytest.mark.parametrize("part", PARTS)
def test_kernels_compile_and_fit(part):
    gpus, only = PARTS[part]
    for gpu in gpus:
        assert_compile_and_fit(gpu, only)


def assert_compile_and_fit(gpu, only):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    # These save time. What is checked here is settled before the assembler runs.
    environment |= {"DISABLE_PTXAS_OPT": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "kernel_checks.compile_all", gpu, only]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]

    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    products = [kernel for kernel in kernels if re.search("gemm|attention|few_rows", kernel["kernel"])]
    assert products
    assert [kernel for kernel in kernels if kernel["shared"] > getattr(cases, gpu).shared_memory] == []
    assert [kernel for kernel in kernels if kernel["float_atomics"]] == []
    assert [kernel for kernel in products if not kernel["tensor_cores"]] == []
