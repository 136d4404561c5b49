"""Reads a file's text, compressed or not. What cannot be read is a UserError that names the file."""

import gzip
import importlib
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from hotloop.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".zst": "zstd"}
BLOCK_CHARACTERS = 1 << 16
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() in COMPRESSIONS


def read_blocks(path: Path) -> Iterator[str]:
    """The text of a UTF-8 file, compressed or not, in blocks, with no byte-order mark and LF as line ending."""
    line = 1
    # surrogateescape keeps a bad byte in its place, which lets the error name its line.
    with unpacked(path) as raw, io.TextIOWrapper(raw, "utf-8-sig", "surrogateescape") as file:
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
        if ended:
            ended[0], open_line = "".join([*open_line, ended[0]]), []
        yield from ended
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


@contextmanager
def unpacked(path: Path) -> Iterator[BinaryIO]:
    with reading(path), path.open("rb") as file:
        if not is_compressed(path):
            yield file
            return
        zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
        try:
            yield (gzip if path.suffix.lower() == ".gz" else zstd).open(file)
        except (EOFError, gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            raise UserError(f"{path} cannot be unpacked ({error}). Write or fetch it again.") from error
