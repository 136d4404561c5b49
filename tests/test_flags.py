"""PyTorch's process-wide flags hold for a whole block, and are put back after it."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from hotloop.runtime.flags import CUDNN_ATTENTION, DETERMINISTIC


def both():
    return DETERMINISTIC.read(), CUDNN_ATTENTION.read()


def test_threads_do_not_undo_each_others_flags():
    def within(number):
        with DETERMINISTIC.held(True), CUDNN_ATTENTION.held(False):
            time.sleep(0.001 * (1 + number % 3))
            return both()

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(within, range(20))) == {(True, False)}
    assert both() == (False, True)


def test_an_error_puts_a_flag_back():
    with pytest.raises(KeyError), DETERMINISTIC.held(True):
        raise KeyError
    assert not DETERMINISTIC.read()


def test_a_flag_that_was_already_set_stays_set():
    with DETERMINISTIC.held(True):
        with DETERMINISTIC.held(True), DETERMINISTIC.held(False, when=False):
            assert DETERMINISTIC.read()
        assert DETERMINISTIC.read()
