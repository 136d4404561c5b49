"""Finds the user's data files, and tells by their names what they hold and which are for validation."""

import codecs
import glob
import logging
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hotloop.data.reading import is_compressed, read_blocks, reading, unpacked
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

PREPARED = "hotloop-data.json"  # marks a folder that `hotloop prepare` wrote
RUN_RECORD = "hotloop.json"  # marks a run folder
CHARACTER_TABLE = "meta.pkl"  # nanoGPT's
_ROW_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_TOKEN_FORMATS = (".bin", ".npy", ".examples")
_REFUSED = {
    (".arrow", ".feather", ".xlsx", ".xls", ".ods"): "this format is not read. Save it as CSV, JSON Lines or Parquet",
    (".bz2", ".xz", ".lz4", ".zip", ".7z", ".tar", ".tgz", ".npz"): "only .gz and .zst are read as they are. Unpack it",
    (".pkl", ".pickle"): "pickles are not read. Save the data as text or JSON Lines",
}
_TRAINING, _VALIDATION, TEST = (
    re.compile(f"(?<![a-z])({words})(?![a-z])") for words in ("train|training", "val|valid|validation|dev|eval", "test")
)


def as_list(paths: Paths) -> list[str]:
    listed = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    for path in listed:
        if not isinstance(path, str | os.PathLike):
            raise UserError(f"Data must be a path or a list of paths, not {type(path).__name__}.")
    return [os.fspath(path) for path in listed]


def file_format(path: Path) -> str:
    """The suffix in lower case, or for a compressed file the one before it."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def is_token_file(path: Path) -> bool:
    return file_format(path) in _TOKEN_FORMATS


def is_row_file(path: Path) -> bool:
    return file_format(path) in _ROW_FORMATS


def split_validation(files: Sequence[Path], words: re.Pattern[str] = _VALIDATION) -> tuple[list[Path], list[Path]]:
    """The training files, and those whose name (or else whose folder's) has one of `words`.

    Names count only where another file is called train in the same way: "val-d-isere.txt" among essays is an essay.
    """
    data = [file for file in files if file_format(file) in (".txt", *_ROW_FORMATS, *_TOKEN_FORMATS)]  # not train.py
    for labels in ({file: file.name.lower() for file in data}, {file: file.parent.name.lower() for file in data}):
        training = {file for file in data if _TRAINING.search(labels[file])}
        held = dict.fromkeys(file for file in data if words.search(labels[file]) and file not in training)
        if training and held:
            return [file for file in files if file not in held], list(held)
    return list(files), []


def find_splits(data: Paths, val: Paths | None) -> tuple[list[Path], list[Path]]:
    """The training and the validation files, for DATA and --val: other data, "none", or None to go by names.

    A file that is named as validation or test data is not trained on, whatever `val` is.
    """
    files, named = split_validation(find_files(as_list(data)))
    files, tests = split_validation(files, TEST)
    asked = None if val is None else as_list(val)
    chosen = named if asked is None else [] if asked == ["none"] else find_files(asked)
    held = {file.resolve() for file in chosen}
    if unused := [file for file in named + tests if file.resolve() not in held]:
        log.info(f"Left out, being named as validation or test data: {unused[0]} ({len(unused):,} in all).")
    if not (training := [file for file in files if file.resolve() not in held]):
        log.warning("--val names the training data, so the validation loss will not show overfitting.")
    return training or files, chosen


def find_files(patterns: Sequence[str | Path]) -> list[Path]:
    """The files that `patterns` (files, folders, globs) name: in the patterns' order, then by name, each once.

    An empty or binary file is an error if it is named, and is skipped with a warning if a folder or a glob holds it.
    Only the start of a file is checked here; `read_blocks` checks the rest.
    """
    if not patterns:
        raise UserError("No data was given. Name a file of text, rows or tokens, a folder or a glob.")
    found: dict[Path, Path] = {}
    for pattern in patterns:
        for file in _usable_files(pattern):
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _usable_files(pattern: str | Path) -> list[Path]:
    path = Path(pattern).expanduser()
    with reading(path):
        # A name that exists is never a glob: "notes [draft].txt" is a common one. Path("") would be this folder.
        named = bool(pattern) and path.exists()
    matches = [path] if named else sorted(map(Path, glob.glob(str(path), recursive=True)))  # noqa: PTH207
    if not pattern or not matches:
        raise UserError(f"No file matches '{pattern}'. Check the path; data is a file, a folder or a glob.")

    usable, skipped = [], []
    visited: set[Path] = set()
    for file in _outside_runs([file for match in matches for file in _walk(match, visited)], path):
        if file.name == CHARACTER_TABLE:  # it is read with the token files beside it
            continue
        flaw = _flaw(file)
        if flaw is None:
            usable.append(file)
        elif file == path:
            raise UserError(f"{file} is {flaw}. Give a file of UTF-8 text, rows or tokens.")
        else:
            skipped.append(f"{file} ({flaw})")
    # nanoGPT keeps its script, notes and the raw text beside the tokens that it made of them.
    made = {file.parent for file in usable if file.name == "train.bin"}
    beside = dict.fromkeys(file for file in usable if file.parent in made and not is_token_file(file))
    usable = [file for file in usable if file not in beside]
    skipped += [f"{file} (beside train.bin)" for file in beside]
    if skipped:
        listed = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        log.warning(f"Skipped {len(skipped):,} of the files in {pattern}: {listed}")
    if not usable:
        raise UserError(f"{pattern} holds no data. Give files of UTF-8 text, rows or tokens.")
    return usable


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    """`path`, or the visible files under it. Links are followed; `visited` stops those that loop."""
    with reading(path):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            prepared = (path / PREPARED).exists()
            for child in sorted(path.iterdir()):
                if not child.name.startswith(".") and (is_token_file(child) or not prepared):
                    yield from _walk(child, visited)


def _outside_runs(files: list[Path], pattern: Path) -> list[Path]:
    """Each once. A run may be saved among its data, and must not become part of it. A pattern may lead into one."""
    folders = {parent for folder in {file.parent for file in files} for parent in (folder, *folder.parents)}
    runs = {folder for folder in folders.difference(pattern.parents) if os.path.lexists(folder / RUN_RECORD)}
    for run in sorted(runs):
        log.info(f"Left out, being a run folder: {run}")
    return [file for file in dict.fromkeys(files) if not runs or runs.isdisjoint(file.parents)]


def _flaw(path: Path) -> str | None:
    """Why `path` holds nothing to train on, if so. Raises where it does hold data, but in a form that is not read."""
    for suffixes, reason in _REFUSED.items():
        if file_format(path) in suffixes:
            raise UserError(f"{path}: {reason}, or leave it out with a glob such as '*.txt'.")
    with reading(path):
        if not path.is_file():  # opening a pipe could block for ever
            return "not a regular file"
        if is_token_file(path) and is_compressed(path):
            raise UserError(f"{path}: token files are used in place, so they cannot be compressed. Unpack it.")
        if is_token_file(path) or file_format(path) == ".parquet":
            return None if path.stat().st_size else "empty"
    with unpacked(path) as file:
        head = file.read(8192)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} is UTF-16 or UTF-32 text. Save the file as UTF-8.")
    if b"\0" in head:
        return "binary: it holds a NUL byte"
    return None if next(read_blocks(path), "") else "empty"
