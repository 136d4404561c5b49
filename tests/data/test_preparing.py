"""Folders that are used in place: those of `prepare`, and nanoGPT's. Also what damage does to binary files."""

import pickle
import random
from pathlib import Path

import duckdb
import numpy as np
import pytest

from hotloop import preparing
from hotloop.data.fields import read_texts
from hotloop.data.loading import load_data
from hotloop.data.origins import implied_tokenizer, read_character_table
from hotloop.data.sources import find_files, find_splits, split_validation
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError
from hotloop.preparing import prepare

BYTES = load_tokenizer("bytes", [])
PAIRS = [{"prompt": "q" * at, "completion": "a" * at} for at in range(1, 30)]
META = {"vocab_size": 3, "itos": dict(enumerate("bé\n")), "stoi": {"b": 0, "é": 1, "\n": 2}}


@pytest.mark.parametrize("isolate", [False, True])
@pytest.mark.parametrize(
    ("suffix", "contents"), [("jsonl", PAIRS), ("jsonl", [{"text": "one"}, {"text": "two"}]), ("txt", b"some text")]
)
def test_a_prepared_folder_gives_what_its_files_give(write, tmp_path, monkeypatch, suffix, contents, isolate):
    sources = [write(f"raw/train.{suffix}", contents), write(f"raw/val.{suffix}", contents[:2])]
    direct = [load_data([source], BYTES, 40, isolate=isolate) for source in sources]
    assert "val tokens" in str(prepare(tmp_path / "raw", out=tmp_path / "out", tokenizer="bytes"))
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    monkeypatch.setenv("HOTLOOP_CACHE", str(sources[0]))  # unusable
    for files, wanted in zip(find_splits(moved, None), direct, strict=True):
        loaded = load_data(files, implied_tokenizer(files), 40, isolate=isolate)
        assert loaded.fingerprint() == wanted.fingerprint()
        assert getattr(loaded, "template", None) == getattr(wanted, "template", None)


def test_a_tokenizer_is_learnt_from_the_named_fields(write, tmp_path):
    prepare(write("a.jsonl", [{"body": "é1", "note": "2"}]), out=tmp_path / "out", tokenizer="chars", text_field="body")
    known = implied_tokenizer(find_files([tmp_path / "out"])).vocabulary()
    assert "é" in known and "1" in known and "2" not in known


def test_prepare_overwrites_nothing_and_leaves_nothing_when_it_fails(write, tmp_path, monkeypatch):
    text, other = write("a.txt", b"text"), write("out/notes", b"mine")
    for out in (other.parent, other):
        with pytest.raises(UserError, match="would be overwritten"):
            prepare(text, out=out, tokenizer="bytes")
    assert other.read_bytes() == b"mine"

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(preparing, "_save", full_disk)
    with pytest.raises(UserError, match="No space left"):
        prepare(text, out=tmp_path / "new", tokenizer="bytes")
    assert not any((tmp_path / "new").iterdir())


def test_another_tokenizer_a_missing_file_and_a_newer_format_are_refused(write, tmp_path):
    text, out = write("a.txt", b"text"), tmp_path / "out"
    prepare(text, out=out, tokenizer="chars", val=text)
    with pytest.raises(UserError, match=r"another tokenizer \(3 ids\)"):
        load_data(find_files([out]), BYTES, 8)
    (out / "val.npy").unlink()
    with pytest.raises(UserError, match=r"lacks val\.npy"):
        implied_tokenizer(find_files([out]))
    write("out/hotloop-data.json", b'{"format": 2}')
    with pytest.raises(UserError, match="has format 2"):
        implied_tokenizer(find_files([out]))


@pytest.mark.parametrize("protocol", [0, 3, 5])
def test_a_nanogpt_folder_works_in_place(write, tmp_path, protocol):
    write("meta.pkl", pickle.dumps(META, protocol))
    wanted = [write(name, np.array([1, 0, 2], "<u2").tobytes()) for name in ("train.bin", "val.bin")]
    write("input.txt", b"b"), write("prepare.py", b"import os"), write("readme.md", b"# Shakespeare")
    files, held = find_splits(tmp_path, None)
    tokenizer = implied_tokenizer(files)
    assert files + held == wanted and len(held) == 1
    assert tokenizer.decode(load_data(files, tokenizer, 8).read(0, 3).tolist()) == "éb\n"
    assert tokenizer.encode("\nb") == [2, 0]
    with pytest.raises(UserError, match="another tokenizer"):
        load_data(files, BYTES, 8)


def test_a_pickle_is_never_run(write, tmp_path):
    class Touch:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(UserError, match="not nanoGPT's plain table"):
        read_character_table(write("meta.pkl", pickle.dumps(META | {"extra": Touch()})))
    assert not (tmp_path / "ran").exists()
    assert read_character_table(write("meta.pkl", pickle.dumps({"vocab_size": 50304}))) is None


@pytest.mark.parametrize(
    ("training", "validation"),
    [
        (["fineweb_train_000001.bin"], ["fineweb_val_000000.bin"]),
        (["train-00000-of-00001.parquet"], ["Validation-00000-of-00001.parquet"]),
        (["d/train/a.txt"], ["d/valid/a.txt"]),
        (["train.csv", "device.csv"], ["dev.csv", "eval.csv"]),
        (["val.bin"], []),
        (["train.py", "val.py"], []),
        (["essay.txt", "val-d-isere.txt"], []),
        (["train.jsonl", "interval.jsonl", "values.jsonl", "train_val.jsonl"], []),
    ],
)
def test_validation_files_are_told_by_name(training, validation):
    training, validation = [*map(Path, training)], [*map(Path, validation)]
    assert split_validation(validation + training) == (training, validation)


def test_the_val_option_replaces_the_named_files_but_they_are_not_trained_on(write, tmp_path, caplog):
    train, val, other, _ = (write(name, b"text") for name in ("train.txt", "val.txt", "z.txt", "test.txt"))
    assert find_splits(tmp_path, None) == ([train, other], [val])
    assert find_splits(tmp_path, other) == ([train], [other])
    assert find_splits(tmp_path, "none") == ([train, other], [])
    assert find_splits(train, train) == ([train], [train]) and "--val names the training data" in caplog.text


def damaged(path, altered):
    """Rewrites `path` in turn: cut short at seeded places, or with one byte changed there."""
    whole, draw = path.read_bytes(), random.Random(path.name)
    edges = [*range(min(len(whole), 12)), *range(len(whole))[-12:]]
    for at in edges + draw.choices(range(len(whole)), k=60):
        changed = bytes([whole[at] ^ draw.randrange(1, 256)]) + whole[at + 1 :]
        path.unlink()  # an earlier copy may still be mapped
        path.write_bytes(whole[:at] + changed * altered)
        yield


@pytest.fixture(params=["a.npy", "shard.bin", "a.examples", "meta.pkl", "a.parquet"])
def binary(request, write, tmp_path):
    """A file, and a function that reads all of it and checks what holds for any result."""
    path = tmp_path / request.param
    if path.suffix == ".pkl":
        return write(path.name, pickle.dumps(META)), lambda: getattr(read_character_table(path), "size", 0)
    if path.suffix == ".parquet":
        duckdb.sql("SELECT 'row ' || range AS text FROM range(20)").write_parquet(str(path))
        return path, lambda: list(read_texts([path]))
    if path.suffix == ".examples":
        prepare(write("a.jsonl", PAIRS[:3]), out=tmp_path / "out", tokenizer="bytes")
        next(tmp_path.glob("out/*.examples")).rename(path)
    elif path.suffix == ".npy":
        np.save(path, np.arange(40, dtype="<u2"))
    else:
        write(
            path.name, np.array([20240520, 1, 40] + [0] * 253, "<i4").tobytes() + np.arange(40, dtype="<u2").tobytes()
        )

    def read():
        data = load_data([path], BYTES, 64)
        parts = [data.read(at)[0] for at in range(data.rows)] if hasattr(data, "rows") else [data.read(0, len(data))]
        assert all(0 <= token < BYTES.size for part in parts for token in part)
        return len(data)

    return path, read


def test_a_truncated_file_is_refused(binary):
    path, read = binary
    assert read()
    for _ in damaged(path, altered=False):
        if path.suffix != ".bin" or path.stat().st_size >= 4:  # without its magic number, it is a bare file
            with pytest.raises(UserError, match=path.name):
                read()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")
def test_an_altered_file_is_refused_or_read_but_never_crashes(binary):
    path, read = binary
    refusals = []
    for _ in damaged(path, altered=True):
        try:
            read()
        except UserError as error:
            refusals.append(str(error))
    assert refusals and all(path.name in message for message in refusals)
