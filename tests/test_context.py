"""The context's random state, grids and launches."""

from contextlib import contextmanager
from unittest.mock import MagicMock

import pytest
import torch

import hotloop
from hotloop.runtime.device import Facts


def kernel_that(action):
    kernel = MagicMock(__name__="norm_kernel")
    kernel.__getitem__.return_value.side_effect = action
    return kernel


def test_reserve_starts_at_the_offset_from_before_the_increment():
    context = hotloop.Context("cpu", seed=7)
    first, second = context.reserve(3), context.reserve(2)
    assert first.tolist() == [[7, 0], [7, 1], [7, 2]]
    assert second.tolist() == [[7, 3], [7, 4]]


def test_contexts_do_not_share_random_state():
    hotloop.Context("cpu").reserve(3)
    assert hotloop.Context("cpu").reserve(1).tolist() == [[0, 0]]


def test_resident_grid_is_bounded_by_the_device_and_by_the_work():
    context = hotloop.Context("cpu", facts=Facts("a GPU", 80, multiprocessors=10))
    assert [context.resident_grid(1000), context.resident_grid(1000, 4), context.resident_grid(3, 4)] == [10, 40, 3]


def test_failed_launch_names_the_kernel():
    cause = RuntimeError("out of shared memory")
    with pytest.raises(hotloop.DeviceError, match=r"norm_kernel.*out of shared memory") as raised:
        hotloop.Context("cpu").launch(kernel_that(cause), (1,))
    assert raised.value.__cause__ is cause


@pytest.fixture
def current_devices(monkeypatch):
    """Stands in for CUDA's current device, which is the list's last."""
    devices = [torch.device("cuda", 0)]

    @contextmanager
    def switch(device):
        devices.append(device)
        try:
            yield
        finally:
            devices.pop()

    monkeypatch.setattr(torch.cuda, "device", switch)
    return devices


def context_on_second_gpu(**options):
    context = hotloop.Context("cpu", **options)
    context.device, context.on_gpu = torch.device("cuda", 1), True
    return context


def test_launch_happens_on_the_contexts_device(current_devices):
    seen = []
    context_on_second_gpu().launch(kernel_that(lambda **_: seen.append(current_devices[-1].index)), (1,))
    assert seen == [1]
    assert current_devices[-1].index == 0


def test_checked_launch_names_the_kernel_of_a_fault_that_shows_later(current_devices, monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", MagicMock(side_effect=RuntimeError("illegal memory access")))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    with pytest.raises(hotloop.DeviceError, match=r"norm_kernel.*cuda:1.*illegal memory access"):
        context_on_second_gpu(checked=True).launch(kernel_that(None), (1,))
