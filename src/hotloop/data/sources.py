"""Finds the user's data files and reads the text ones."""

import codecs
import glob
import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hotloop.errors import UserError

log = logging.getLogger("hotloop")

Paths = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

BLOCK_CHARACTERS = 1 << 16
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")
_REFUSED = {
    (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".arrow"): (
        "files of rows are not supported. Write the text to a .txt file"
    ),
    (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip", ".7z", ".tar", ".tgz", ".npz"): (
        "compressed files and archives are not supported. Unpack it"
    ),
    (".pkl", ".pickle"): "pickles are not read. For nanoGPT's character data, use its text with --tokenizer chars",
}


def as_list(paths: Paths) -> list[str]:
    return [os.fspath(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() in (".bin", ".npy")


def find_files(patterns: Sequence[str | Path]) -> list[Path]:
    """The files that `patterns` (files, folders, globs) name: in the patterns' order, then by name, each once.

    An empty or binary file is an error if it is named, and is skipped with a warning if a folder or a glob holds it.
    Only the start of a file is checked here; `read_blocks` checks the rest.
    """
    if not patterns:
        raise UserError("No data was given. Name a text file, a token file, a folder or a glob.")
    found: dict[Path, Path] = {}
    for pattern in patterns:
        for file in _usable_files(pattern):
            found.setdefault(file.resolve(), file)
    return list(found.values())


def read_blocks(path: Path) -> Iterator[str]:
    """The text of a UTF-8 file in blocks, without a byte-order mark and with every line ending as LF."""
    line = 1
    # surrogateescape keeps a bad byte in its place, which lets the error name its line.
    with reading(path), path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        while block := file.read(BLOCK_CHARACTERS):
            if not block.isascii() and (bad := _UNDECODED_BYTE.search(block)):
                line += block.count("\n", 0, bad.start())
                raise UserError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8, or leave it out.")
            line += block.count("\n")
            yield block


def read_lines(path: Path) -> Iterator[str]:
    """The same text, line by line, without the line endings."""
    open_line: list[str] = []
    for block in read_blocks(path):
        *ended, rest = block.split("\n")
        for line in ended:
            yield "".join([*open_line, line])
            open_line.clear()
        open_line.append(rest)
    if last := "".join(open_line):
        yield last


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the system's refusal to read `path` into a UserError."""
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path and its permissions.") from error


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
    for file in dict.fromkeys(file for match in matches for file in _walk(match, visited)):
        flaw = _flaw(file)
        if flaw is None:
            usable.append(file)
        elif file == path:
            raise UserError(f"{file} is {flaw}. Give a file of UTF-8 text or a token file (.bin, .npy).")
        else:
            skipped.append(f"{file} ({flaw})")
    if skipped:
        listed = ", ".join(skipped[:5]) + (", ..." if len(skipped) > 5 else "")
        log.warning(f"Skipped {len(skipped):,} of the files in {pattern}: {listed}")
    if not usable:
        raise UserError(f"{pattern} holds no data. Put UTF-8 text or token files (.bin, .npy) there.")
    return usable


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    """`path`, or the visible files under it. Links are followed; `visited` stops those that loop."""
    with reading(path):
        if not path.is_dir():
            yield path
        elif path.resolve() not in visited:
            visited.add(path.resolve())
            for child in sorted(path.iterdir()):
                if not child.name.startswith("."):
                    yield from _walk(child, visited)


def _flaw(path: Path) -> str | None:
    """Why `path` holds nothing to train on, if so. Raises where it does hold data, but in a form that is not read."""
    for suffixes, reason in _REFUSED.items():
        if path.suffix.lower() in suffixes:
            raise UserError(f"{path}: {reason}, or leave it out with a glob such as '*.txt'.")
    with reading(path):
        if not path.is_file():  # opening a pipe could block for ever
            return "not a regular file"
        with path.open("rb") as file:
            head = file.read(8192)
    if is_token_file(path):
        return None if head else "empty"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UserError(f"{path} is UTF-16 or UTF-32 text. Save the file as UTF-8.")
    if b"\0" in head:
        return "binary: it holds a NUL byte"
    return None if next(read_blocks(path), "") else "empty"
