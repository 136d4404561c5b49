import os
from itertools import count
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

pytest.register_assert_rewrite("support")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOTLOOP_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("HOTLOOP_TEST_DATA")
    if not folder:
        pytest.skip("HOTLOOP_TEST_DATA does not name the folder of public test files")
    return Path(folder)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    """12,000 characters of English, which every Python has."""
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text("\n".join(topics.values())[:12000], encoding="utf-8")
    return path


@pytest.fixture
def out(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def before_step(monkeypatch):
    """Arranges for `action(step)` to happen once, just before step `number`."""

    from hotloop.training.step import Step

    def arrange(number, action):
        numbers, train = count(1), Step.train

        def disturbed(step, *arguments):
            if next(numbers) == number:
                action(step)
            return train(step, *arguments)

        monkeypatch.setattr(Step, "train", disturbed)

    return arrange
