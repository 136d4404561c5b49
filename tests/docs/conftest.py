"""A working folder with small made-up files, under the names that the docs and the examples use."""

import importlib
import json
import pickle
import shutil
import string
import sys
from pathlib import Path

import numpy as np
import pytest

from checkpoint.test_readers import write_llmc, write_nanogpt
from hotloop.model.config import ModelConfig
from support import write_model

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

TEXT = b"ROMEO: Once upon a time, there was a word.\nAnd then another.\n" * 40
ROW = {"prompt": "One?", "completion": "Un.", "text": "One word", "ctx": "One", "endings": ["a", "b"], "label": 0}
ROWS = f"{json.dumps(ROW)}\n".encode() * 8
TOKENS = np.frombuffer(TEXT, np.uint8).astype("<u2").tobytes()
SHARD = np.array([20240520, 1, len(TEXT), *[0] * 253], "<i4").tobytes() + TOKENS

FILES = {
    TEXT: "tinyshakespeare.txt notes.txt held-out.txt books/a.txt more/part/a.md data/a.txt",
    b"Once\nTwice\n": "prompts.txt",
    ROWS: "my.jsonl questions.jsonl lambada_test.jsonl instruction-data.json",
    zstd.compress(ROWS): "crawl/a.jsonl.zst",
    b"english,french\none,un\ntwo,deux\n": "pairs.csv",
    SHARD: "fineweb_val_000000.bin fineweb/a_train_1.bin fineweb10B/a_train_1.bin fineweb10B/a_val_0.bin",
    TOKENS: "data/shakespeare/train.bin data/shakespeare/val.bin",
    pickle.dumps({"itos": dict(enumerate(string.printable))}): "data/shakespeare_char/meta.pkl",
}


def made(path):
    path.mkdir(parents=True, exist_ok=True)
    return path


@pytest.fixture(scope="session")
def originals(tmp_path_factory):
    """A folder comes before a name on the hub, so `gpt2` is a toy over bytes."""
    folder = tmp_path_factory.mktemp("originals")
    for contents, names in FILES.items():
        for name in names.split():
            (made((folder / name).parent) / Path(name).name).write_bytes(contents)
    write_model(folder / "gpt2", ModelConfig(layers=1, heads=2, width=16, context=1024, vocabulary=257))
    for name in "out", "out-shakespeare-char":
        write_nanogpt(made(folder / name))
    write_llmc(made(folder / "log124M")).rename(folder / "log124M/model_00018865.bin")
    return folder


@pytest.fixture(autouse=True)
def working_folder(originals, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(originals, tmp_path / "work"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("HOTLOOP_API_KEY", raising=False)
