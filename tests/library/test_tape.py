"""A call that is played from a tape gives the bits of one that is worked out."""

import gc
import weakref

import pytest
import torch

from hotloop import functional
from hotloop.functional import devices
from library.calls import BF16, CALLS, RANDOM

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter

PLAYED = ["add", "batched_matmul", "layer_norm", "embedding, frozen padding", "dropout", "attention with dropout"]
WITH_COPIES = ["gelu, tanh, strided", "linear_gelu, odd"]


@pytest.fixture
def launches(kernels, monkeypatch):
    """The names of the kernels that go the long way."""
    real, names = devices.kernels_for(torch.ones(1, device=kernels)), []
    monkeypatch.setitem(devices.KERNELS, real.context.device, type(real)(real.context))  # it has no tapes yet
    launch = real.context.launch
    monkeypatch.setattr(real.context, "launch", lambda k, *a, **o: names.append(k.__name__) or launch(k, *a, **o))
    return names


@pytest.mark.parametrize("name", PLAYED + WITH_COPIES)
def test_same_bits_on_other_tensors(name, kernels, launches):
    call, results = (CALLS | RANDOM)[name], []
    for seed in 0, 1, 0:
        launches.clear()
        torch.manual_seed(seed)
        results.append(call.results(call.inputs(BF16, kernels, seed)))
    assert bool(launches) == (name in WITH_COPIES)
    torch.testing.assert_close(results[2], results[0], rtol=0, atol=0)
    assert not torch.equal(results[1][0], results[0][0])


def test_tensor_given_twice_or_unaligned_has_a_tape_of_its_own(kernels, launches):
    x = torch.arange(17.0, device=kernels)
    for first, second in (x[:8], x[:8]), (x[:8], x[8:16]), (x[1:9], x[9:]), (x[8:16], x[:8]):
        assert torch.equal(functional.add(first, second, alpha=2), first + 2 * second)
    assert len(launches) == 3


def test_tape_keeps_no_tensor_alive(kernels, launches):
    x = torch.ones(8, 16, dtype=BF16, device=kernels)
    storages = [weakref.ref(each.untyped_storage()) for each in (x, functional.linear_gelu(x, x))]
    del x
    gc.collect()  # the interpreter leaves cycles
    assert [storage() for storage in storages] == [None, None]
