"""Which backend and precision a machine gets, and what it is told when that is not the kernels."""

import sys
from unittest.mock import MagicMock

import pytest
import torch

from hotloop.errors import UserError
from hotloop.ops.choice import choose_ops, choose_precision, machine_obstacle, model_obstacle
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.training.options import SIZES

CPU, T4, A100 = Facts("CPU"), Facts("Tesla T4", 75), Facts("A100", 80, 108, 166_912)


def triton(release="3.6.0", failure=None):
    module = MagicMock(__version__=release)
    module.runtime.driver.active.get_current_target.side_effect = failure
    return module


# The GPU, its Triton, the model's type, width and heads; and what the user must be told.
OBSTACLES = {
    "old GPU": (T4, triton(), (torch.float32, 768, 12), "compute capability 8.0"),
    "no Triton": (A100, None, (torch.bfloat16, 768, 12), "reinstall torch"),
    "old Triton": (A100, triton("3.5.1"), (torch.bfloat16, 768, 12), "upgrade torch"),
    "no compiler": (A100, triton(failure=RuntimeError("No C compiler.\nMore.")), (torch.bfloat16, 768, 12), "gcc"),
    "no libcuda": (A100, triton(failure=AssertionError()), (torch.bfloat16, 768, 12), "TRITON_LIBCUDA_PATH"),
    "fp32": (A100, triton(), (torch.float32, 768, 12), "--precision bf16"),
    "head size 11": (A100, triton(), (torch.bfloat16, 275, 25), "not 11"),
    "head size 256": (A100, triton(), (torch.bfloat16, 512, 2), "not 256"),
    "too wide": (A100, triton(), (torch.bfloat16, 16384, 128), "not 16384"),
}


@pytest.fixture(params=OBSTACLES)
def obstacle(request, monkeypatch):
    facts, module, model, advice = OBSTACLES[request.param]
    monkeypatch.setitem(sys.modules, "triton", module)
    context = Context("cpu", facts=facts)
    context.on_gpu = True
    return context, model, advice


def test_obstacle_leads_to_plain_pytorch_and_one_line_that_says_why(obstacle, caplog):
    context, model, advice = obstacle
    assert isinstance(choose_ops(context, *model), TwinOps)
    (record,) = caplog.records
    assert record.levelname == "WARNING"
    assert advice in record.message and "\n" not in record.message


def test_obstacle_is_an_error_when_the_kernels_were_asked_for(obstacle):
    context, model, advice = obstacle
    with pytest.raises(UserError, match=advice):
        choose_ops(context, *model, backend="kernels")


def test_cpu_needs_neither_triton_nor_a_warning(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert isinstance(choose_ops(Context("cpu"), torch.float32, 768, 12), TwinOps)
    assert not caplog.records


@pytest.mark.parametrize("release", ["3.6.0", "3.9.0+git1234", "3.10.0"])
def test_healthy_machine_has_no_obstacle(release, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", triton(release))
    assert machine_obstacle(A100) is None


@pytest.mark.parametrize("size", SIZES)
def test_kernels_cover_every_named_size(size):
    _, heads, width, _ = SIZES[size]
    assert model_obstacle(A100, torch.bfloat16, width, heads) is None


def test_default_precision_is_one_that_the_device_has():
    assert [choose_precision(facts, None) for facts in (CPU, T4, A100)] == [
        torch.float32,
        torch.float16,
        torch.bfloat16,
    ]
    with pytest.raises(UserError, match="Tesla T4 has no bf16"):
        choose_precision(T4, "bf16")
