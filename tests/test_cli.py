"""The `hotloop` command, as a user meets it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import hotloop
from hotloop.cli import main
from support import QUICK_RUN, as_flags, read_metrics, trace

QUICK_FLAGS = as_flags(QUICK_RUN)


@pytest.fixture(autouse=True)
def workplace(tmp_path, text_file, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(hotloop.__file__).parents[1]), prepend=":")
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_bytes(text_file.read_bytes())
    Path("empty.txt").touch()
    Path("one.txt").write_text("x")
    np.array([1, 2, 257, 3], np.uint16).tofile("tokens.bin")


def test_command_does_what_the_function_does(capsys):
    assert main(["train", "text.txt", "--out", "run", *QUICK_FLAGS, "--steps", "3", "--no-bias", "--lr", "1e-2"]) == 0
    result, notes = capsys.readouterr()
    assert "run holds the weights of step 3" in result and "step 3/3" not in result
    assert "step 3/3" in notes and "tokens/s" in notes and "plain PyTorch" in notes
    hotloop.train("text.txt", out="same", **QUICK_RUN, steps=3, bias=False, lr=1e-2)
    assert trace(Path("run")) == trace(Path("same"))


def test_data_may_stand_on_both_sides_of_an_option(capsys):
    assert main(["prepare", "one.txt", "--out", "tokens", "--tokenizer", "bytes", "text.txt"]) == 0
    assert f"Prepared {Path('text.txt').stat().st_size + 2:,} train tokens" in capsys.readouterr().out


MISTAKES = {
    "missing.txt": "No file matches 'missing.txt'",
    "empty.txt": "empty.txt is empty",
    "one.txt": "at least 2 tokens",
    "tokens.bin": "holds the id 257",
    "text.txt --val missing.txt": "No file matches 'missing.txt'",
    "text.txt --val one.txt": "validation data",
    "text.txt --tokenizer missing.json": "no tokenizer.json",
    "text.txt --width 100 --heads 3": "multiple of --heads",
    "text.txt --width 1000000": "GiB",
    "text.txt --layers 0": "--layers must be at least 1",
    "text.txt --batch-tokens 8": "less than one window",
    "text.txt --batch-tokens 2000000000": "Lower --batch-tokens",
    "text.txt --micro-batch-tokens 8": "less than one window",
    "text.txt --steps 2 --epochs 1": "Give one of them",
    "text.txt --steps many": "--steps",
    "text.txt --dropout 1": "--dropout must be below 1",
    "text.txt --lr nan": "--lr must be a finite number",
    "text.txt --size huge": "124m",
    "text.txt --step 3": "--step. Did you mean --steps? See `hotloop train --help`",
    "text.txt --batch-size=8": "Did you mean --batch-tokens?",
    "text.txt --resume": "no option --resume. See",
    "text.txt --device tpu": "Unknown device",
    "text.txt --device cuda:99": "hotloop doctor",
    "text.txt --backend kernels": "NVIDIA GPU",
    "text.txt --out .": "not an empty folder",
    "text.txt --out one.txt": "not an empty folder",
    "missing.txt --out one.txt/run": "Cannot write in one.txt",  # found before the data is looked at
    "": "Give DATA",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_gets_a_short_message_and_leaves_nothing(mistake, capsys):
    before = set(Path().iterdir())
    assert main(["train", "--out", "run", *QUICK_FLAGS, *mistake.split()]) == 2
    result, message = capsys.readouterr()
    assert result == ""
    assert message.startswith("hotloop: ") and len(message.splitlines()) <= 2
    assert MISTAKES[mistake] in message
    assert set(Path().iterdir()) == before


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_process_ends_with_status_2_and_no_traceback():
    ended = python("-m", "hotloop", "train", "missing.txt", "--out", "run", "--device", "cpu")
    assert ended.returncode == 2
    assert len(ended.stderr.splitlines()) == 1


@pytest.mark.parametrize("command", [[], ["train"], ["prepare"], ["tune"], ["doctor"], ["demo"]], ids=str)
def test_help_imports_nothing_heavy(command):
    ended = python("-X", "importtime", "-m", "hotloop", *command, "--help")
    assert ended.returncode == 0 and ended.stdout.startswith(" ".join(["usage: hotloop", *command]))
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "hotloop.cli" in imported
    assert not imported & {"torch", "triton", "numpy", "tokenizers", "duckdb"}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_termination_saves_and_ends_with_status_130(stop):
    command = [sys.executable, "-m", "hotloop", "train", "text.txt", "--out", "run", "--steps", "20000", *QUICK_FLAGS]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and not Path("run/metrics.jsonl").exists():
            time.sleep(0.05)
        process.send_signal(stop)
        _, notes = process.communicate()
    assert process.returncode == 130
    assert f"Stopped at step {len(read_metrics(Path('run'))):,}." in notes and "Traceback" not in notes
    assert Path("run/model.safetensors").exists()


def test_version_needs_no_command():
    ended = python("-m", "hotloop", "--version")
    assert (ended.returncode, ended.stdout) == (0, f"hotloop {hotloop.__version__}\n")


def test_doctor_names_the_device_the_libraries_and_what_will_run(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    report = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert torch.__version__.startswith(report["torch"])
    assert report["Device"].startswith("CPU")
    assert report["Kernels"].startswith("no, plain PyTorch will run: ")


@pytest.mark.parametrize(("cuda", "fix"), [(None, "install a CUDA build"), ("13.0", "CUDA_VISIBLE_DEVICES")])
def test_doctor_says_why_pytorch_does_not_see_the_gpu(cuda, fix, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda program: program)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", cuda)
    assert main(["doctor"]) == 0
    assert fix in capsys.readouterr().out


def test_demo_prints_a_sample(capsys):
    assert main(["demo", "--steps", "3"]) == 0
    result, notes = capsys.readouterr()
    assert "step 3/3" in notes
    assert len(result.partition("A sample from the model:")[2]) > 100


def test_one_of_a_thing_is_not_a_plural(capsys):
    Path("row.jsonl").write_text('{"prompt": "a", "answer": "b"}')
    hotloop.train("text.txt", out="run", **QUICK_RUN | {"layers": 1, "heads": 1, "steps": 1})
    main(["train", "text.txt", "--from", "run", "--out", "other", "--layers", "3"])
    for data in "text.txt", "row.jsonl":
        main(["eval", "run", data, "--limit", "1", "--device", "cpu"])
    said = "".join(capsys.readouterr())
    assert all(text in said for text in ("1 layer, 1 head,", "1 window of", "1 example,", "1 row kept"))
