"""Tokenises conversations into a file of examples, and maps such a file.

The file holds, little-endian: the ids; for each answer three uint32 (the length of the prompt before it, its own
length, and 1 if it is the first of an example); the chat template in UTF-8; and _FOOTER.
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop.data.cache import cached
from hotloop.data.encoding import encode_all, report
from hotloop.data.fields import Fields, read_contents
from hotloop.data.prompts import Chain, Prompter
from hotloop.data.reading import reading
from hotloop.data.token_files import Tokens, check_ids, count, id_type
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError

_MAGIC = b"hotloop1"
_FOOTER = struct.Struct("<5Q8s")  # bytes an id, ids, answers, bytes of template, blank rows, _MAGIC


class Conversations(NamedTuple):
    ids: Tokens
    turns: NDArray[np.uint32]  # (answers, 3), as in the file
    template: str
    blank: int  # rows that were left out


def tokenize_conversations(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields) -> Path:
    """The file of examples, in the cache. It does not depend on the context length."""
    prompter = Prompter(tokenizer)
    recipe = f"{fields}{prompter.template!r}{tokenizer.special_tokens}{tokenizer.digest}"
    return cached("examples", recipe, files, lambda: _file_bytes(files, tokenizer, fields, prompter))


def open_conversations(path: Path, vocabulary_size: int) -> Conversations:
    damaged = UserError(f"{path} is not a whole file of examples. Remove it, and prepare the data again.")
    with reading(path):
        if path.stat().st_size < _FOOTER.size:
            raise damaged
        raw = np.asarray(np.memmap(path, np.uint8, mode="r"))
    width, ids, answers, template, blank, magic = _FOOTER.unpack(raw[-_FOOTER.size :].tobytes())
    ends = [width * ids, width * ids + 12 * answers, width * ids + 12 * answers + template]
    if magic != _MAGIC or width not in (2, 4) or ends[-1] + _FOOTER.size != len(raw):
        raise damaged
    tokens, table, text, _ = np.split(raw, ends)
    turns = table.view("<u4").reshape(-1, 3)
    if turns[:, :2].sum(dtype=np.int64) != ids or not turns[:, :2].all() or not turns[:1, 2].all():
        raise damaged
    check_ids(path, tokens.view(f"<u{width}"), vocabulary_size)
    try:
        return Conversations(tokens.view(f"<u{width}"), turns, text.tobytes().decode(), blank)
    except UnicodeDecodeError as error:
        raise damaged from error


def _file_bytes(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields, prompter: Prompter) -> Iterator[bytes]:
    dtype = np.dtype(id_type(tokenizer.size))
    turns: list[NDArray[np.uint32]] = []
    total = blank = markers = unknown = 0

    def chains() -> Iterator[tuple[Chain, Chain]]:
        """Each with the texts to tokenise: its parts, and its last prompt as a whole if that is not the first part."""
        nonlocal blank, markers
        for row, contents in read_contents(files, fields):
            if isinstance(contents, str):
                raise row.error("this row is plain text, but the first is an example. Give each kind its own run.")
            try:
                found = prompter.chains(contents)
            except UserError as error:
                raise row.error(error) from error
            blank += not found
            for _, text in contents:
                markers += text.count(prompter.marker)
            for chain in found:
                yield chain, chain if len(chain) == 2 else [*chain, "".join(chain[:-1])]

    for batch, encoded in encode_all(chains(), tokenizer, files, fields):
        only_pairs = len(encoded) == 2 * len(batch)
        parts, firsts = (encoded, [True] * len(batch)) if only_pairs else _parts(batch, encoded, tokenizer)
        lengths = np.fromiter(map(len, parts), np.uint32, len(parts))
        turns.append(np.column_stack([lengths.reshape(-1, 2), firsts]).astype("<u4"))
        joined = array("I")
        for part in parts:
            joined.fromlist(part)
        ids = np.asarray(joined, dtype)
        total, unknown = total + len(ids), unknown + count(ids, tokenizer.unknown)
        yield ids.tobytes()
    template = prompter.template.encode()
    yield from (each.tobytes() for each in turns)
    yield template + _FOOTER.pack(dtype.itemsize, total, sum(map(len, turns)), len(template), blank, _MAGIC)
    report(markers, unknown)


def _parts(chains: list[Chain], encoded: list[list[int]], tokenizer: Tokenizer) -> tuple[list[list[int]], list[bool]]:
    """The ids of prompts and answers in turn, and for each answer whether it is the first of an example."""
    parts: list[list[int]] = []
    firsts, texts = [], iter(encoded)
    for chain in chains:
        own = list(islice(texts, len(chain)))
        # A token may span a join in the history. Each answer then gets the prompt that generating would see.
        apart = len(chain) > 2 and next(texts) != [token for part in own[:-1] for token in part]
        for at in range(0, len(chain), 2):
            parts += tokenizer.encode("".join(chain[: at + 1])) if apart else own[at], own[at + 1]
            firsts.append(apart or not at)
    return parts, firsts
