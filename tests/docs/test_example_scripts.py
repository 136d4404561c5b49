"""The scripts of examples/, as a user runs them, with options that make each a toy."""

import subprocess
import sys
from pathlib import Path

from support import read_metrics

EXAMPLES = Path(__file__).parents[2] / "examples"
TOY = "--layers 1 --heads 2 --width 16 --context 32 --batch-tokens 64"


def output(command):
    name, *arguments = command.split()
    process = subprocess.run([sys.executable, EXAMPLES / name, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


def test_shakespeare_holds_out_the_last_tenth():
    said = output(f"shakespeare.py tinyshakespeare.txt --out run {TOY} --steps 2")
    assert "2,196 tokens for training, 244 for validation" in said
    assert "val_loss" in read_metrics(Path("run"))[-1]


def test_assistant_answers_through_the_client():
    assert "> What is the capital of France?" in output("assistant.py instruction-data.json --out run --steps 2")


def test_pretraining_is_killed_and_finished_on_fewer_ranks():
    said = output(f"pretrain.py fineweb10B --out run {TOY} --steps 60 --save-every 15")
    assert all(text in said for text in ("2 x CPU", "Killed", "the validation files only", "In transformers"))
    assert [line["step"] for line in read_metrics(Path("run"))] == list(range(1, 61))
