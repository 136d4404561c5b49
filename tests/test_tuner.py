"""The tuner's choices and its cache. Only the clock and the kernels are made up."""

from dataclasses import dataclass, field
from unittest.mock import MagicMock

import pytest

from hotloop.errors import DeviceError
from hotloop.runtime import tuner
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.tuner import Trial, Tuner

pytest.importorskip("triton")

MICROSECONDS = {"wrong": 1.0, "broken": 2.0, "fast": 3.0, "slow": 4.0}
GPU = Facts("a GPU", 90)


@dataclass(frozen=True)
class Problem:
    name: str = "product"
    offered: tuple = ("slow", "wrong", "fast", "broken")
    checked: list = field(default_factory=list, compare=False)

    def candidates(self, facts):
        return list(self.offered)

    def trial(self, context):
        def is_right(candidate):
            self.checked.append(candidate)
            if candidate == "broken":
                raise DeviceError("it does not compile")
            return candidate != "wrong"

        return Trial(lambda candidate: None, is_right)


@pytest.fixture(autouse=True)
def empty_cache_and_fixed_clock(tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuner, "time_in_turns", lambda runs: {name: MICROSECONDS[name] for name in runs})


def tune(problem, facts=GPU, sources=()):
    """As a new process would."""
    context = Context("cpu", facts=facts)

    def work():
        if problem.name not in context.plan:
            context.untuned.add(problem)

    made = Tuner(context, sources)
    made.prepare(work)
    return made


def was_measured(problem, **circumstances):
    assert tune(problem, **circumstances).context.plan[problem.name] == "fast"
    return bool(problem.checked)


def test_fastest_right_candidate_is_chosen_and_the_faulty_are_reported(caplog):
    assert tune(Problem()).context.plan == {"product": "fast"}
    wrong, broken = (record.message for record in caplog.records if record.levelname == "WARNING")
    assert "wrong" in wrong and "differs" in wrong
    assert "broken" in broken and "does not compile" in broken


def test_problem_without_a_right_candidate_is_an_error():
    with pytest.raises(DeviceError, match="No candidate works for product"):
        tune(Problem(offered=("wrong", "broken")))


def test_cache_is_reused_and_added_to():
    assert [was_measured(Problem(name)) for name in "abab"] == [True, True, False, False]


def test_cache_is_not_reused_for_another_gpu():
    assert was_measured(Problem())
    assert was_measured(Problem(), facts=Facts("another GPU", 90))


def test_cache_is_not_reused_after_a_kernel_changes(tmp_path):
    source = tmp_path / "kernel.py"
    for text in "before", "after":
        source.write_text(text)
        assert was_measured(Problem(), sources=[source])


@pytest.mark.parametrize("damage", [b"", b'{"product": {"slow": 4', b"\xff\xfe", b"null", b"[1]", b'{"product": 3}'])
def test_damaged_cache_is_measured_again_and_mended(damage, caplog):
    tune(Problem()).path.write_bytes(damage)
    assert was_measured(Problem())
    assert "damaged" in caplog.text
    assert not was_measured(Problem())


def test_preparing_launches_none_of_the_work_and_takes_no_random_numbers():
    context, kernel = Context("cpu", facts=GPU), MagicMock()

    def work():
        context.untuned.add(Problem())
        context.reserve(5)
        context.launch(kernel, (1,))

    Tuner(context, []).prepare(work)
    launch = kernel.__getitem__.return_value
    launch.assert_not_called()
    assert context.reserve(1).tolist() == [[0, 0]]
    work()
    launch.assert_called_once()
