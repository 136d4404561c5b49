"""Several processes on the CPU, and one on a GPU."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import hotloop
from hotloop.training import joining
from hotloop.training.step import Step
from processes import exit_codes, start_ranks, steps_logged, wait_until
from support import QUICK_RUN, as_flags, flat, read_metrics, relative_error, trace

# Five windows and two layers divide evenly among neither two nor three.
RUN = QUICK_RUN | {"layers": 2, "dropout": 0.1, "steps": 8, "val_every": 4, "batch_tokens": 160, "lr": 0.003}


def figures(out):
    return [line.get(name, 0) for line in read_metrics(out) for name in ("loss", "grad_norm", "val_loss", "tokens")]


def assert_agree(out, expected):
    assert figures(out) == pytest.approx(figures(expected), rel=2e-5)
    weights, expected_weights = (flat(load_file(each / "model.safetensors")) for each in (out, expected))
    assert relative_error(weights, expected_weights) < 1e-4


@pytest.mark.parametrize(
    ("ranks", "options"),
    [(1, {}), (2, {"optimizer": "adamw", "micro_batch_tokens": 64, "offload": True}), (3, {"optimizer": "muon"})],
    ids=str,
)
def test_number_of_ranks_changes_only_rounding(text_file, tmp_path, ranks, options):
    alone = hotloop.train(text_file, out=tmp_path / "alone", **RUN | options)
    assert exit_codes(start_ranks(ranks, text_file, tmp_path / "run", RUN | options)) == [0] * ranks
    assert_agree(tmp_path / "run", alone.out)


def test_shares_of_an_epoch_are_disjoint_and_complete(tmp_path):
    """At a rate of 0 the model stays as it is, so an epoch's summed loss says which tokens it saw. Some ranks idle."""
    data, options = (
        tmp_path / "counting.txt",
        RUN | {"steps": None, "epochs": 1, "lr": 0, "optimizer": "adamw", "dropout": 0},
    )
    data.write_text(" ".join(map(str, range(70))))
    alone = hotloop.train(data, out=tmp_path / "alone", **options)
    assert exit_codes(start_ranks(3, data, tmp_path / "run", options)) == [0] * 3
    assert alone.tokens == len(data.read_text()) - 1 and alone.recipe.windows % alone.recipe.rows < 3
    assert_agree(tmp_path / "run", alone.out)


def test_run_resumes_on_another_number_of_ranks(text_file, tmp_path):
    for steps, ranks in (3, 2), (5, 3), (8, 1):
        alone = hotloop.train(text_file, out=tmp_path / "alone", **RUN | {"steps": steps})
        assert exit_codes(start_ranks(ranks, text_file, tmp_path / "run", RUN | {"steps": steps})) == [0] * ranks
    assert_agree(tmp_path / "run", alone.out)


def test_signal_to_one_rank_saves_all_and_a_kill_ends_all(text_file, tmp_path):
    out, options = tmp_path / "run", RUN | {"steps": 60, "precision": "bf16", "val_every": 30}
    for number, goal, codes in (signal.SIGTERM, 3, [1, 1]), (signal.SIGKILL, 25, [1, -signal.SIGKILL]):
        ranks = start_ranks(2, text_file, out, options)
        wait_until(lambda: steps_logged(out) >= goal)  # noqa: B023
        os.kill(ranks[1].pid, number)
        assert exit_codes(ranks) == codes
        assert len(list((out / "checkpoints").iterdir())) == 1
    for folder in out, tmp_path / "undisturbed":
        assert exit_codes(start_ranks(2, text_file, folder, options)) == [0, 0]
    assert trace(out) == trace(tmp_path / "undisturbed")


def test_refusal_ends_every_rank(text_file, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert exit_codes(start_ranks(2, text_file, tmp_path, RUN)) == [1, 1]
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("difference", [{"precision": "bf16"}, {"patience": 1}], ids=str)
def test_ranks_with_different_options_are_refused(text_file, tmp_path, difference):
    assert exit_codes(start_ranks(2, text_file, tmp_path / "run", RUN | {"by_rank": {1: difference}})) == [1, 1]
    assert not (tmp_path / "run").exists()


def hang_in_validation():
    """As a host does that waits for a graph whose collectives cannot finish."""
    joining._SECONDS_TO_LEAVE, Step.evaluate = 0.1, lambda *_: time.sleep(1000)


def test_rank_that_is_stuck_ends_when_another_dies(text_file, tmp_path):
    ranks = start_ranks(2, text_file, tmp_path, RUN | {"first": hang_in_validation})
    wait_until(lambda: steps_logged(tmp_path) == 3)
    time.sleep(0.3)
    ranks[1].kill()
    assert exit_codes(ranks) == [1, -signal.SIGKILL]


def test_ranks_agree_on_a_fresh_store_whatever_the_dead_left_in_it():
    store = torch.distributed.HashStore()
    for attempt in range(2):
        with ThreadPoolExecutor(3) as threads:
            parts = list(threads.map(lambda rank: joining._fresh_store(store, rank, 3), range(3)))
        assert not parts[0].check(["address"])
        parts[0].set("address", str(attempt))
        assert [int(part.get("address")) for part in parts] == [attempt] * 3


def torchrun(ranks, data, out, options):
    launcher = ["--nproc-per-node", str(ranks), "--max-restarts", "1", "--rdzv-backend", "c10d"]
    launcher += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launcher, "-m", "hotloop", "train", str(data)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--out", str(out), *as_flags(options)], env=environment, **pipes)


def test_torchrun_restarts_a_killed_rank_and_the_run_carries_on(text_file, tmp_path):
    out, options = tmp_path / "run", RUN | {"steps": 100, "save_every": 5, "val_every": 50}
    with torchrun(2, text_file, out, options) as launcher:
        wait_until(lambda: steps_logged(out) >= 17 or launcher.poll() is not None)
        workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        os.kill(int(workers[-1]), signal.SIGKILL)
        printed, notes = launcher.communicate(timeout=120)
    assert launcher.returncode == 0, notes
    assert printed.count("Trained 100 steps") == notes.count("Resuming after step") == 1
    assert exit_codes(start_ranks(2, text_file, tmp_path / "undisturbed", options)) == [0, 0]
    assert trace(out) == trace(tmp_path / "undisturbed")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{"optimizer": "adamw"}, {"precision": "fp8", "micro_batch_tokens": 128}], ids=str)
def test_nccl_under_capture_gives_the_bits_of_the_plain_path(text_file, tmp_path, options):
    options = (
        RUN | {"device": "cuda", "width": 128, "context": 128, "batch_tokens": 512, "backend": "kernels"} | options
    )
    for steps in 4, 8:
        plain = hotloop.train(text_file, out=tmp_path / "plain", **options | {"steps": steps})
        assert exit_codes(start_ranks(1, text_file, tmp_path / "run", options | {"steps": steps})) == [0]
    assert trace(tmp_path / "run") == trace(plain.out)
