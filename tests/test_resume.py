"""Stopping, killing, damaging and extending runs."""

import gc
import json
import math
import random
import resource
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import hotloop
from hotloop.training import building, memory, saving
from hotloop.training import checkpoints as checkpoint_files
from hotloop.training import run as training_run
from processes import exit_codes, start, steps_logged, wait_until
from support import QUICK_RUN, last_checkpoint, read_metrics, trace

RUN = QUICK_RUN | {"layers": 2, "dropout": 0.1, "steps": 20, "val_every": 6, "batch_tokens": 512}
ON_GPU = {"device": "cuda", "heads": 2, "width": 128, "context": 128, "backend": "kernels"}


@pytest.fixture(scope="module")
def text(text_file, tmp_path_factory):
    """Twenty steps cross two ends of an epoch."""
    path = tmp_path_factory.mktemp("short") / "text.txt"
    path.write_bytes(text_file.read_bytes()[:4000])
    return path


@pytest.fixture
def train(text, out):
    return lambda data=text, out=out, **options: hotloop.train(data, out=out, **RUN | options)


@pytest.fixture
def interrupted(train, before_step):
    def run(number, by=signal.SIGINT, **options):
        before_step(number, lambda _: signal.raise_signal(by))
        with pytest.raises(KeyboardInterrupt):
            train(**options)

    return run


def everything(folder):
    return trace(folder), last_checkpoint(folder)


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def checkpoints(folder):
    return sorted(int(path.name.removeprefix("step-")) for path in (folder / "checkpoints").iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"optimizer": "adamw"},
        {"optimizer": "muon", "precision": "bf16", "micro_batch_tokens": 192},
        {"precision": "fp16", "val": "none"},
        {"precision": "fp8", "optimizer": "adamw"},
        {"precision": "bf16", "offload": True, "recompute": True},
        pytest.param(ON_GPU | {"optimizer": "adamw"}, marks=pytest.mark.gpu),
        pytest.param(ON_GPU | {"optimizer": "adamw", "precision": "fp8"}, marks=pytest.mark.gpu),
        pytest.param(ON_GPU | {"optimizer": "muon", "precision": "fp8", "offload": True}, marks=pytest.mark.gpu),
        pytest.param(
            ON_GPU | {"precision": "fp16", "backend": "auto", "context": 512, "dropout": 0}, marks=pytest.mark.gpu
        ),
    ],
    ids=str,
)
def test_stopped_run_resumes_to_the_same_bits(train, interrupted, out, tmp_path, options, monkeypatch):
    if options.get("precision") == "fp8" and "device" not in options:  # emulated
        monkeypatch.setattr(training_run, "choose_precision", lambda *_: torch.bfloat16)
        monkeypatch.setattr(building, "check_fp8", lambda *_: None)
    expected = everything(train(out=tmp_path / "undisturbed", **options).out)
    interrupted(3, **options)
    assert checkpoints(out) == [3] and hotloop.load(out, device="cpu")
    interrupted(7, signal.SIGTERM, **options)
    run = train(**options)
    assert (run.steps, checkpoints(out)) == (20, [10, 20])
    assert everything(out) == expected
    seconds = [line["seconds"] for line in read_metrics(out)]
    assert seconds == sorted(seconds)


@pytest.mark.parametrize(
    ("where", "kills"), [({}, 30), pytest.param(ON_GPU, 1, marks=pytest.mark.gpu)], ids=["cpu", "gpu"]
)
def test_run_that_is_killed_again_and_again_ends_with_the_same_bits(text, out, tmp_path, where, kills):
    options, generator = (
        RUN | where | {"steps": 150, "save_every": 2, "batch_tokens": 128 * (4 if where else 1)},
        random.Random(0),
    )
    assert exit_codes([start(text, tmp_path / "undisturbed", options | {"save_every": 1000})]) == [0]
    for _ in range(kills):
        goal, process = steps_logged(out) + generator.randrange(3) + 20 * bool(where), start(text, out, options)
        wait_until(lambda: steps_logged(out) >= goal or not process.is_alive())  # noqa: B023
        time.sleep(generator.random() * 0.02)
        process.kill()
        assert exit_codes([process]) in ([-signal.SIGKILL], [0])
    assert exit_codes([start(text, out, options)]) == [0]
    assert everything(out) == everything(tmp_path / "undisturbed")
    assert not [path for path in out.rglob(".*") if path.name != ".lock"]


@pytest.mark.parametrize("name", ["master.safetensors", "scalars.safetensors", "state.json", "SHA256SUMS"])
@pytest.mark.parametrize("damage", [lambda x: x[:-1], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:], None])
def test_damaged_checkpoint_is_passed_over(train, out, caplog, name, damage):
    expected = everything(train(steps=4, save_every=2).out)
    file = out / "checkpoints" / "step-0000004" / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    train(steps=4, save_every=2)
    assert "step-0000004 is damaged" in caplog.text
    assert (everything(out), checkpoints(out)) == (expected, [2, 4])


@pytest.mark.parametrize("name", ["hotloop.json", "config.json", "model.safetensors", "metrics.jsonl"])
@pytest.mark.parametrize("emptied", [False, True])
def test_run_goes_on_without_any_one_file_beside_its_checkpoints(train, out, name, emptied):
    train(steps=2)
    (out / name).write_bytes(b"") if emptied else (out / name).unlink()
    assert train(steps=4).steps == read_metrics(out)[-1]["step"] == 4
    assert hotloop.load(out, device="cpu") and json.loads((out / "hotloop.json").read_text())["recipe"]


def test_weights_that_another_program_saved_are_not_overwritten(train, out):
    train(steps=1)
    save_file({"mine": torch.ones(1)}, out / "model.safetensors")
    with pytest.raises(hotloop.UserError, match="another program"):
        train(steps=2)


def test_run_is_not_shortened_to_before_its_best_weights(train, out):
    train(steps=6, save_every=2)
    shutil.rmtree(out / "checkpoints" / "step-0000006")
    with pytest.raises(hotloop.UserError, match="weights of step 6"):
        train(steps=5)


def test_fine_tune_knows_its_base_by_the_weights_and_not_the_path(train, tmp_path):
    base, other = (train(out=tmp_path / str(seed), steps=1, seed=seed).out for seed in (1, 2))
    train(from_=base, steps=2)
    assert train(from_=base.rename(tmp_path / "moved"), steps=3).steps == 3
    with pytest.raises(hotloop.UserError, match="model of --from differs"):
        train(from_=other, steps=4)


def test_sample_that_does_not_fit_is_left_out_and_the_run_goes_on(train, tmp_path, monkeypatch, caplog):
    base = train(out=tmp_path / "base", steps=1).out
    monkeypatch.setattr("hotloop.inference.decoder.available_memory", lambda _: 0)
    with caplog.at_level("INFO", "hotloop"):
        assert train(from_=base, steps=2).saved_step == 2
    assert "No sample is shown" in caplog.text


def test_offload_needs_no_compiler_or_toolkit(text, out):
    assert exit_codes([start(text, out, RUN | {"steps": 2, "offload": True}, PATH="", CUDA_HOME="/absent")]) == [0]


def test_second_sigterm_does_not_cut_the_save_short(train, out, before_step):
    before_step(2, lambda _: [signal.raise_signal(signal.SIGTERM) for _ in range(2)])
    with pytest.raises(KeyboardInterrupt):
        train()
    assert checkpoints(out) == [2]


def test_run_without_a_whole_checkpoint_is_not_overwritten(train, out):
    train(steps=2)
    shutil.rmtree(out / "checkpoints")
    before = files(out)
    with pytest.raises(hotloop.UserError, match=r"no whole checkpoint.*--from"):
        train(steps=2)
    assert files(out) == before


def test_finished_run_is_reported_again_and_lost_weights_come_back(train, out):
    run, before = train(steps=3, val="none"), files(out)
    assert train(steps=3, val="none") == run and files(out) == before
    weights = trace(out)
    (out / "model.safetensors").unlink()
    assert train(steps=3, val="none") == run and trace(out) == weights


def test_more_steps_extend_a_run_and_fewer_are_refused(train, out):
    train(steps=4)
    first = read_metrics(out)
    assert train(steps=9).steps == 9
    assert read_metrics(out)[:4] == first and [line["step"] for line in read_metrics(out)] == list(range(1, 10))
    with pytest.raises(hotloop.UserError, match="already at step 9"):
        train(steps=4)


def test_more_epochs_see_every_token_once_more(train):
    once, thrice = train(steps=None, epochs=1), train(steps=None, epochs=3)
    assert once.recipe.windows % once.recipe.rows and thrice.tokens == 3 * once.tokens


def test_changed_data_or_settings_are_refused_and_moved_data_is_not(train, text, out, tmp_path):
    train(steps=2, lr=0.01)
    before, other = files(out), tmp_path / "other.txt"
    other.write_bytes(b"X" + text.read_bytes()[1:])
    for changes, cause in [
        ({"data": other}, "training data differs"),
        ({"val": other}, "data differs"),
        ({"tokenizer": "chars"}, "tokenizer differs"),
        ({"lr": 0.02}, "with --lr 0.01, and this command has --lr 0.02"),
        ({"lr": None}, "has no --lr"),
        ({"width": 64}, "--width 32"),
    ]:
        with pytest.raises(hotloop.UserError, match=cause):
            train(**{"steps": 4, "lr": 0.01} | changes)
    assert files(out) == before
    shutil.copy(text, other)
    assert train(other, steps=4, lr=0.01, precision="bf16", micro_batch_tokens=64).steps == 4


def test_newer_format_is_refused(train, out):
    train(steps=1)
    (out / "hotloop.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(hotloop.UserError, match="newer hotloop"):
        train(steps=2)


def test_second_process_on_a_folder_is_refused(train, out, before_step):
    def intrude(_):
        with pytest.raises(hotloop.UserError, match="Another process"):
            train(steps=5)

    before_step(3, intrude)
    assert train(steps=5).steps == len(read_metrics(out)) == 5


def test_full_disk_spares_the_last_checkpoint(train, interrupted, out, tmp_path):
    options = {"width": 128, "steps": 5, "val_every": 100}
    interrupted(2, **options)
    before, limits = last_checkpoint(out), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(hotloop.UserError, match=r"Cannot write .*resumes"):
            train(**options, save_every=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (last_checkpoint(out), checkpoints(out)) == (before, [2])
    assert everything(train(**options).out) == everything(train(out=tmp_path / "undisturbed", **options).out)


def test_checkpoint_does_not_count_without_the_weights_before_it(train, out, monkeypatch):
    begun, save = threading.Event(), checkpoint_files.save_tensors

    def fail(*_):
        assert begun.wait(60), "the two are written at the same time"
        raise OSError("No space left")

    monkeypatch.setattr(checkpoint_files, "save_tensors", lambda *given: begun.set() or save(*given))
    monkeypatch.setattr("hotloop.training.folder.write_weights", fail)
    with pytest.raises(hotloop.UserError, match="Cannot write"):
        train(steps=2)
    assert not list((out / "checkpoints").iterdir())


def test_disk_without_room_is_refused_before_training(train, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**5))
    with pytest.raises(hotloop.UserError, match="another disk"):
        train()
    assert not out.exists()


def test_on_a_tight_disk_the_older_checkpoint_goes_before_the_next_is_written(train, out, before_step, monkeypatch):
    seen, save = [], checkpoint_files.save_tensors
    monkeypatch.setattr(
        checkpoint_files, "save_tensors", lambda *given: (seen.append(len(list(out.glob("*/step-*")))), save(*given))
    )
    before_step(1, lambda _: monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0)))
    assert checkpoints(train(steps=4, save_every=1).out) == [3, 4] and set(seen) == {0, 1}


def test_divergence_leaves_the_last_good_checkpoint(train, out, before_step):
    before_step(5, lambda step: step.optimizer.parameters.master.common.fill_(math.nan))
    with pytest.raises(hotloop.UserError, match="diverged"):
        train(steps=100, save_every=2)
    assert checkpoints(out) == [2, 4]
    assert math.isfinite(train(steps=6).loss)


def test_checkpoints_come_by_the_clock_by_default(train, out, before_step, monkeypatch):
    monkeypatch.setattr(saving, "SECONDS_BETWEEN_CHECKPOINTS", 0)
    monkeypatch.setattr(saving, "_MOST_TIME_SAVING", math.inf)
    assert checkpoints(train(steps=5).out) == [4, 5]


def test_patience_stops_a_run_for_good_unless_it_is_raised(train, tmp_path, caplog):
    val = tmp_path / "cyrillic.txt"  # learning English does it harm
    val.write_text("".join(map(chr, range(0x400, 0x450))), encoding="utf-8")
    run = train(val=val, val_every=2, patience=2, lr=0.01)
    assert run.steps == run.saved_step + 4 < 20 and "stopped early" in str(run)
    with caplog.at_level("INFO", "hotloop"):
        assert train(val=val, val_every=2, patience=2, lr=0.01) == run
    assert "To extend it, raise --patience." in caplog.text
    assert train(val=val, val_every=2, patience=3, lr=0.01).steps == run.steps + 2


def test_state_is_saved_in_place_where_a_copy_does_not_fit(train, out, tmp_path, monkeypatch):
    expected = everything(train(out=tmp_path / "copied", steps=4, save_every=3).out)
    assert everything(train(out=tmp_path / "saved only at the end", steps=4).out) == expected
    monkeypatch.setattr(memory.Budget, "on_host", lambda _, fit: 0 if fit.save_in_place else math.inf)
    assert everything(train(steps=4, save_every=3).out) == expected


@pytest.mark.gpu
def test_resuming_keeps_its_plan_and_takes_no_more_memory(train, interrupted, out, tmp_path, monkeypatch, caplog):
    def peak(work):
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # or a run is spared one where its stream has served an earlier test
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        work()
        return torch.cuda.max_memory_allocated() - before

    interrupted(3, **ON_GPU)
    fresh = peak(lambda: train(out=tmp_path / "fresh", **ON_GPU))
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "empty"))
    assert peak(lambda: train(**ON_GPU)) <= fresh
    assert not (tmp_path / "empty" / "plans").exists()
    assert everything(out) == everything(tmp_path / "fresh")
