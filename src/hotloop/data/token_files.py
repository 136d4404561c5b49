"""Maps files of token ids into memory: nanoGPT's and llm.c's .bin, and NumPy's .npy."""

import struct
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop.data.reading import reading
from hotloop.errors import UserError

Tokens = NDArray[np.integer[Any]]

LLMC_HEADER_BYTES = 1024
LLMC_SHARDS = {20240520: (1, "<u2"), 20240801: (7, "<u4")}  # by magic number: the version and the type
OTHER_LLMC_FILES = {
    20240326: "model",
    20240327: "debug state",
    20240328: "tokenizer",
    20240522: "multiple-choice set",
    20240527: "training state",
}


def open_token_file(path: Path, vocabulary_size: int) -> Tokens:
    """The file's ids, flat and read-only. One pass over them checks that all are in [0, vocabulary_size)."""
    with reading(path):
        tokens = _open_npy(path) if path.suffix.lower() == ".npy" else _open_bin(path)
    check_ids(path, tokens, vocabulary_size)
    return tokens


def id_type(vocabulary_size: int) -> str:
    return "<u2" if vocabulary_size <= 1 << 16 else "<u4"


def count(ids: Tokens, token: int | None) -> int:
    return 0 if token is None else int(np.count_nonzero(ids == token))


def check_ids(path: Path, tokens: Tokens, vocabulary_size: int) -> None:
    lowest = tokens.min(initial=0) if tokens.dtype.kind == "i" else 0
    for token in (int(lowest), int(tokens.max(initial=0))):
        if not 0 <= token < vocabulary_size:
            raise UserError(
                f"{path} holds the id {token}, but the tokenizer's ids run from 0 to {vocabulary_size - 1}. "
                "Give --tokenizer the tokenizer that wrote the file."
            )


def map_tokens(path: Path, dtype: str, offset: int = 0) -> Tokens:
    """The ids from byte `offset` to the end of the file."""
    if path.stat().st_size == offset:  # nothing can be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, mode="r", offset=offset))


def _open_npy(path: Path) -> Tokens:
    try:
        # Unlike np.load, this reads the .npy format alone, and refuses the arrays of objects that pickles hide in.
        array = np.lib.format.open_memmap(path, mode="r")  # type: ignore[no-untyped-call, unused-ignore]
    except (ValueError, TypeError, OverflowError, SyntaxError, TokenError) as error:  # the header is a Python literal
        raise UserError(f"{path} is not a whole .npy array of numbers ({error}). Write or fetch it again.") from error
    if array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} values. Save token ids as an array of integers.")
    return np.asarray(array).reshape(-1)


def _open_bin(path: Path) -> Tokens:
    size = path.stat().st_size
    with path.open("rb") as file:
        head = file.read(LLMC_HEADER_BYTES).ljust(LLMC_HEADER_BYTES, b"\0")
    magic, version, length = struct.unpack_from("<3i", head)
    if magic in OTHER_LLMC_FILES:
        raise UserError(f"{path} is an llm.c {OTHER_LLMC_FILES[magic]}, not tokens. Leave it out of the data.")
    if magic in LLMC_SHARDS:
        known_version, dtype = LLMC_SHARDS[magic]
        expected = LLMC_HEADER_BYTES + length * np.dtype(dtype).itemsize
        if size != expected or length < 0:
            raise UserError(
                f"{path} has {size:,} bytes, but its header promises {expected:,}. Write or fetch it again."
            )
        if version != known_version:
            raise UserError(f"{path} is an llm.c shard of version {version}. Write it as version {known_version}.")
        return map_tokens(path, dtype, LLMC_HEADER_BYTES)

    # With no header, other files pass for tokens. These checks catch the usual ones.
    if head.startswith(b"version https://git-lfs"):
        raise UserError(f"{path} is a Git LFS pointer. Fetch the tokens with `git lfs pull`.")
    if size % 2:
        raise UserError(f"{path} has an odd number of bytes, so it is not whole uint16 ids. Write or fetch it again.")
    tokens = map_tokens(path, "<u2")
    start = tokens[:4096]
    if len(np.unique(start[::2])) > 8 and start[1::2].max() <= 3 and np.median(start[1::2]) == 0:
        raise UserError(f"{path} looks like 32- or 64-bit ids, but a bare .bin holds uint16. Save it with numpy.save.")
    return tokens
