"""Every kernel against the twin: on the GPU if there is one, and in Triton's interpreter otherwise."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from hotloop.kernels.attention.problem import Attention
from hotloop.ops import fused
from hotloop.ops.fused import FusedOps
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from kernel_checks import cases, interpreter

ON_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, about the overflows that are under test


@pytest.fixture(params=["copy engine", "pointers"])
def context(request, monkeypatch):
    """Hopper can also run what older GPUs would."""
    if ON_GPU:
        facts = Context().facts
        if request.param == "copy engine" and not facts.hopper:
            pytest.skip("needs Hopper")
        facts = replace(facts, capability=89) if request.param == "pointers" else facts
    else:
        facts = interpreter.facts(cases.H100 if request.param == "copy engine" else cases.RTX_4090)
        interpreter.stand_in(monkeypatch)
        monkeypatch.setattr(fused, "SMALL_BATCH", 100)
    with cases.Poisoned(facts=facts) as context:
        yield context


def error(values, exact):
    return ((values.double() - exact).norm() / exact.double().norm().clamp(min=1e-30)).item()


def assert_matches_twin(case, context, fp8=False):
    """The kernels may be twice as far from float64 as PyTorch is in the same types, or than one rounding."""
    made = cases.run(case, FusedOps(context), fp8)
    twin = cases.run(case, TwinOps(context, torch.bfloat16), fp8)
    exact = cases.run(case, TwinOps(context, torch.float64), False)
    for name, values in made.items():
        assert values.dtype == twin[name].dtype
        allowed = 2 * max(
            error(twin[name], exact[name]), torch.finfo(values.dtype).eps / (4 if values.itemsize == 2 else 1)
        )
        assert error(values, exact[name]) <= allowed, name


@pytest.mark.parametrize("name", cases.SMALL)
def test_small(name, context):
    if "Gluon" in name and not ON_GPU:
        pytest.skip("Gluon does not run in the interpreter")
    assert_matches_twin(cases.SMALL[name], context)


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.LARGE)
def test_large(name, context):
    assert_matches_twin(cases.LARGE[name], context)


@pytest.mark.parametrize("name", cases.SMALL_FP8)
def test_small_fp8(name, context):
    assert_matches_twin(cases.SMALL_FP8[name], context, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("name", cases.LARGE_FP8)
def test_large_fp8(name, context):
    assert_matches_twin(cases.LARGE_FP8[name], context, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize("fp8", [False, True])
def test_both_attention_versions_pass_the_tuner(fp8, context):
    if not context.facts.hopper:
        pytest.skip("only Hopper has two")
    trial = Attention(2064, 3, fp8).trial(context)
    assert trial.is_right("gluon") and trial.is_right("triton")


@pytest.mark.parametrize(
    "product", cases.products(4496, 400, 5001) if ON_GPU else cases.products(144, 48, 300), ids=lambda p: p.name
)
def test_every_candidate(product, context):
    trial = product.trial(context)
    candidates = product.candidates(context.facts)
    assert candidates
    assert [name for name in candidates if not trial.is_right(name)] == []
