"""`hotloop.train` from text to run folder, on the CPU."""

import json
import math
import resource
import signal

import pytest
import torch
from safetensors import safe_open

import hotloop
from hotloop.training import folder as run_folder
from support import QUICK_RUN, read_metrics, trace, transformers_loss


@pytest.fixture
def out(tmp_path):
    return tmp_path / "runs" / "run"


@pytest.fixture
def train(text_file, out):
    return lambda data=text_file, out=out, **options: hotloop.train(data, out=out, **QUICK_RUN | options)


def saved_step(folder):
    with safe_open(folder / "model.safetensors", "pt") as weights:
        step = int(weights.metadata()["step"])
    assert json.loads((folder / "hotloop.json").read_text())["step"] == step
    return step


@pytest.mark.parametrize(
    "options", [{}, {"bias": False}, {"gelu": "exact"}, {"dropout": 0.1, "tokenizer": "bpe:300"}], ids=str
)
def test_transformers_loads_the_folder_and_gives_the_validation_loss(train, text_file, tmp_path, options):
    text, val = text_file.read_text(encoding="utf-8")[5000:5500], tmp_path / "val.txt"
    val.write_text(text, encoding="utf-8")
    run = train(val=val, steps=30, lr=0.01, **options)
    assert run.val_loss == read_metrics(run.out)[-1]["val_loss"]
    assert transformers_loss(run.out, text) == pytest.approx(run.val_loss, abs=2e-6)
    # The two GELUs are too alike for a loss to tell them apart.
    activation = json.loads((run.out / "config.json").read_text())["activation_function"]
    assert activation == ("gelu" if "gelu" in options else "gelu_new")


def test_metrics_have_a_line_for_each_step(train):
    run = train(steps=25, val_every=10, warmup_steps=4, lr=0.01)
    lines = read_metrics(run.out)
    column = {name: [line[name] for line in lines] for name in ("step", "loss", "lr", "grad_norm", "tokens", "seconds")}
    assert column["step"] == list(range(1, 26))
    assert [line["step"] for line in lines if "val_loss" in line] == [10, 20, 25]
    assert column["lr"][:5] == pytest.approx([0.0025, 0.005, 0.0075, 0.01, 0.01])
    assert column["lr"][4:] == sorted(column["lr"][4:], reverse=True) and 0 < column["lr"][-1] < 0.001
    assert column["loss"][0] == pytest.approx(math.log(257), abs=0.1)
    assert column["loss"][-1] == run.loss < column["loss"][0] - 1
    assert min(column["grad_norm"]) > 0
    assert column["tokens"] == sorted(set(column["tokens"])) and column["tokens"][-1] == run.tokens <= 25 * 128
    assert column["seconds"] == sorted(column["seconds"])


def test_folder_keeps_the_best_weights_and_not_the_last(train, tmp_path):
    text, val = "".join(map(chr, range(0x400, 0x450))), tmp_path / "cyrillic.txt"  # learning English does it harm
    val.write_text(text, encoding="utf-8")
    run = train(val=val, steps=12, val_every=2, lr=0.01)
    best = min((line for line in read_metrics(run.out) if "val_loss" in line), key=lambda line: line["val_loss"])
    assert best["step"] == run.saved_step == saved_step(run.out) < 12
    assert transformers_loss(run.out, text) == pytest.approx(best["val_loss"], abs=2e-6)
    assert f"step {best['step']}," in str(run)


def test_without_validation_the_folder_keeps_the_last_weights(train):
    run = train(val="none", steps=5, val_every=2)
    assert (saved_step(run.out), run.val_loss) == (5, None)


def test_same_seed_gives_the_same_bits(train, tmp_path):
    first, again, other = (
        trace(train(out=tmp_path / str(index), steps=5, dropout=0.1, seed=seed).out)
        for index, seed in enumerate((3, 3, 4))
    )
    assert first == again
    assert first[1] != other[1]


@pytest.mark.parametrize("tokens", [2, 32, 33, 50])
def test_data_smaller_than_a_batch_is_trained_on_once_an_epoch(train, tmp_path, tokens):
    data = tmp_path / "short.txt"
    data.write_text("x" * tokens)
    run = train(data, epochs=3)
    assert run.tokens == 3 * (tokens - 1)
    assert math.isfinite(run.loss)


def test_ctrl_c_finishes_the_step_and_saves_it(train, out, before_step):
    handler = signal.getsignal(signal.SIGINT)
    before_step(3, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        train(steps=1000)
    assert saved_step(out) == len(read_metrics(out)) == 3
    assert signal.getsignal(signal.SIGINT) is handler


def test_used_folder_is_refused_and_left_alone(train, out):
    out.mkdir(parents=True)  # an empty one is not in use
    run = train(steps=1)
    before = trace(run.out)
    with pytest.raises(hotloop.UserError, match="holds a run with no --seed, and this command has --seed 1"):
        train(steps=2, seed=1)
    assert trace(run.out) == before


def test_of_two_runs_on_one_folder_the_slower_is_refused(train, out, before_step):
    before_step(1, lambda _: train(steps=2))
    with pytest.raises(hotloop.UserError, match="not an empty folder"):
        train(steps=1)
    assert saved_step(out) == len(read_metrics(out)) == 2


def test_run_that_dies_before_its_first_step_can_be_started_again(train, out, before_step):
    def exhaust_memory(_):
        raise torch.OutOfMemoryError

    before_step(1, exhaust_memory)
    with pytest.raises(hotloop.UserError, match="--micro-batch-tokens"):
        train(steps=1)
    assert not out.parent.exists()
    assert train(steps=1).saved_step == 1


def test_lasting_divergence_stops_the_run_and_spares_the_saved_weights(train, out, before_step, caplog):
    before_step(3, lambda step: step.optimizer.parameters.master.common.fill_(math.nan))
    with pytest.raises(hotloop.UserError, match="diverged"):
        train(steps=1000, val_every=2)
    assert saved_step(out) == 2
    assert read_metrics(out)[2]["loss"] is None
    assert "step 3: skipped" in caplog.text


@pytest.mark.parametrize("val", [None, "none"])
def test_weights_that_overflow_in_the_last_update_are_not_saved(train, out, val):
    with pytest.raises(hotloop.UserError, match="diverged"):
        train(steps=1, lr=1e300, val=val)
    assert not (out / "model.safetensors").exists()


def test_failure_to_write_the_weights_is_reported_and_leaves_no_part_of_them(train, out):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**21, limits[1]))
    try:
        with pytest.raises(hotloop.UserError, match=r"Cannot write .*model\.safetensors"):
            train(steps=1, width=256)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(out.glob("*safetensors*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": 3}, "no option 'step'. Did you mean 'steps'"),
        ({"xyz": 3}, "no option 'xyz'. The options are .*batch_tokens"),
        ({"steps": "3"}, "must be a whole number"),
        ({"bias": "no"}, "must be True or False"),
    ],
)
def test_bad_keyword_is_explained(train, options, message):
    with pytest.raises(hotloop.UserError, match=message):
        train(**options)


@pytest.mark.parametrize(
    ("options", "interval", "steps"),
    [
        ({}, 3600, [8]),
        ({}, 0, [2, 4, 6, 8]),
        ({"val": "none"}, 0, [8]),
        ({"val": "none", "save_every": 3}, 0, [3, 6, 8]),
    ],
)
def test_weights_are_written_now_and_then_and_at_the_end(train, out, monkeypatch, options, interval, steps):
    written, write_weights = [], run_folder.write_weights
    monkeypatch.setattr(run_folder, "SECONDS_BETWEEN_WRITES", interval)
    monkeypatch.setattr(run_folder, "write_weights", lambda *given: (written.append(given[2]), write_weights(*given)))
    train(steps=8, val_every=2, **options)
    assert written == steps
    assert saved_step(out) == 8


@pytest.mark.parametrize(
    ("options", "muon"),
    [
        ({"batch_tokens": 512}, True),
        ({"batch_tokens": 32}, False),
        ({"batch_tokens": 32, "muon_lr": 0.01}, True),
        ({"batch_tokens": 32, "optimizer": "muon"}, True),
        ({"batch_tokens": 512, "optimizer": "adamw"}, False),
    ],
    ids=str,
)
def test_muon_is_the_default_where_it_pays(train, options, muon):
    assert (train(steps=1, **options).recipe.muon_lr is not None) == muon


def test_summary_counts_skipped_steps(train, before_step):
    before_step(3, lambda step: step.optimizer.parameters.master.common.fill_(math.nan))
    assert "3 of the steps were skipped" in str(train(steps=5, val_every=2))
