"""`hotloop tune`."""

import json
import logging

import pytest

import hotloop
from hotloop import tuning
from hotloop.cli import main
from hotloop.model.config import ModelConfig
from hotloop.ops.twin import TwinOps
from hotloop.training import building
from support import QUICK_RUN, as_flags, write_model


def test_table_marks_the_winners_and_counts_those_of_cublas():
    timings = {
        "small plain": {"gluon in turns": 12.0, "cublas": 10.0},
        "large plain": {"cublas": 1500.0, "gluon together": 1200.0, "triton 128x256": 1320.0},
        "attention 512x2": {"gluon": 20.0, "triton": 30.0},
    }
    plan = {"small plain": "cublas", "large plain": "gluon together", "attention 512x2": "gluon", "not met": "cublas"}
    lines = tuning.table(timings, plan).splitlines()
    assert lines[:8] == [
        "Problem            Candidate       Time, us  Ratio",
        "large plain      * gluon together   1,200.0   1.00",
        "                   triton 128x256   1,320.0   1.10",
        "                   cublas           1,500.0   1.25",
        "attention 512x2  * gluon               20.0   1.00",
        "                   triton              30.0   1.50",
        "small plain      * cublas              10.0   1.00",
        "                   gluon in turns      12.0   1.20",
    ]
    assert lines[-1] == "Of 3 problems, cuBLAS can do 2, and won 1."


def test_cpu_has_nothing_to_tune_and_says_why(capsys):
    assert main(["tune", "--device", "cpu"]) == 0
    assert "Nothing to tune, since plain PyTorch would run: the kernels need an NVIDIA GPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("--tokenizer chars", "Give --data"),
        ("--tokenizer bytes --vocabulary 300", "Leave out --vocabulary"),
        ("--data a.txt --vocabulary 300", "Leave out --vocabulary"),
        ("--batch-tokens 8", "less than one window"),
        ("/no/such/model", "is not a model"),
    ],
)
def test_mistake_is_refused(mistake, message, capsys):
    assert main(["tune", "--device", "cpu", *mistake.split()]) == 2
    assert message in capsys.readouterr().err


class Built(Exception):
    pass


@pytest.mark.parametrize("case", ["new", "stored", "by the data"])
def test_step_is_built_as_train_builds_it(case, text_file, tmp_path, monkeypatch):
    def stop(optimizer, *sizes):
        p = optimizer.parameters
        raise Built(p.config, p.gradient.common.dtype, p.offload, bool(optimizer.muon), sizes)

    monkeypatch.setattr(building, "Step", stop)
    monkeypatch.setattr(tuning, "TwinOps", type("Other", (TwinOps,), {}))  # so that it takes these for the kernels
    stored = write_model(tmp_path / "model", ModelConfig(1, 2, 32, 32, 257, dropout=0.1))
    options, only_tune = {
        "new": (QUICK_RUN | {"micro_batch_tokens": 96, "dropout": 0.2, "gelu": "exact", "add_token": "<x>"}, {}),
        "stored": ({"from_": stored, "context": 16, "batch_tokens": 64, "device": "cpu"}, {}),
        "by the data": ({"tokenizer": "chars", "device": "cpu"}, {"data": text_file}),
    }[case]
    with pytest.raises(Built) as tuned:
        tuning.tune(**options, **only_tune)
    with pytest.raises(Built) as trained:
        hotloop.train(text_file, out=tmp_path / "run", **options)
    assert tuned.value.args == trained.value.args


@pytest.mark.gpu
@pytest.mark.parametrize("more", [{"optimizer": "muon"}, {"optimizer": "adamw", "micro_batch_tokens": 256}], ids=str)
def test_train_tunes_nothing_after_tune(more, text_file, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    options = {"layers": 2, "heads": 2, "width": 128, "context": 128, "tokenizer": "bytes", "batch_tokens": 512} | more
    assert main(["tune", *as_flags(options)]) == 0
    table, notes = capsys.readouterr()
    assert "Tuning" in notes
    caplog.clear()
    with caplog.at_level(logging.INFO, "hotloop"):
        run = hotloop.train(text_file, out=tmp_path / "run", steps=2, **options)
    assert "Tuning" not in caplog.text
    shown = {line.partition("* ")[0].strip() for line in table.splitlines() if "  * " in line}
    assert shown == set(json.loads((run.out / "hotloop.json").read_text())["plan"])
