import pytest
import torch

from hotloop.functional import devices


@pytest.fixture
def kernels(monkeypatch):
    """The device on which the ops launch kernels: the GPU if there is one, or else the CPU, through the interpreter."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return "cuda"
    from hotloop.functional.launching import Kernels
    from kernel_checks import cases, interpreter

    interpreter.stand_in(monkeypatch)
    cpu = torch.device("cpu")
    monkeypatch.setitem(devices.KERNELS, cpu, Kernels(cases.Poisoned("cpu", facts=interpreter.facts(cases.H100))))
    return "cpu"


@pytest.fixture(params=["plain", "kernels"])
def device(request):
    return request.getfixturevalue("kernels") if request.param == "kernels" else "cpu"
