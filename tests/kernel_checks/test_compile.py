"""Every kernel and candidate compiles, for each GPU and Triton release, without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")

from kernel_checks import cases

# Folders that each hold a Triton. By default, the installed one.
RELEASES = os.environ.get("HOTLOOP_TEST_TRITONS", "").split(os.pathsep)


# The last two have one architecture, so the second finds most of its kernels in Triton's cache.
@pytest.mark.parametrize("gpus", [["H100"], ["RTX_4090"], ["A100", "SMALL_MEMORY"]], ids="+".join)
@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: Path(folder).name or "installed")
def test_kernels_compile_and_fit(release, gpus):
    for gpu in gpus:
        assert_compile_and_fit(release, gpu)


def assert_compile_and_fit(release, gpu):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [release, *sys.path]))}
    environment["DISABLE_PTXAS_OPT"] = "1"  # saves time; what is checked here is settled before the assembler runs
    environment.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-m", "kernel_checks.compile_all", gpu]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr[-3000:]

    kernels = [json.loads(line) for line in process.stdout.splitlines()]
    products = [kernel for kernel in kernels if re.search("gemm|attention|few_rows", kernel["kernel"])]
    assert products
    assert [kernel for kernel in kernels if kernel["shared"] > getattr(cases, gpu).shared_memory] == []
    assert [kernel for kernel in kernels if kernel["float_atomics"]] == []
    assert [kernel for kernel in products if not kernel["tensor_cores"]] == []
