"""Tokenises documents, which are text files and the texts of rows, into the cache."""

import logging
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from hotloop.data.cache import cached
from hotloop.data.encoding import encode_all, report
from hotloop.data.fields import Fields, blocks, read_contents
from hotloop.data.pieces import cut
from hotloop.data.reading import BLOCK_CHARACTERS, read_blocks
from hotloop.data.sources import is_row_file
from hotloop.data.token_files import Tokens, count, id_type, map_tokens
from hotloop.data.tokenizer import Tokenizer
from hotloop.words import counted

log = logging.getLogger("hotloop")

_STARTS = -1  # a document


def tokenize_files(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields) -> Tokens:
    """The ids of the documents, with end-of-text between them where the tokenizer has it, mapped from the cache."""
    path = cached("tokens", f"{fields}{tokenizer.digest}", files, lambda: _token_bytes(files, tokenizer, fields))
    return map_tokens(path, id_type(tokenizer.size))


def _token_bytes(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields) -> Iterator[bytes]:
    started, markers, unknown = False, 0, 0
    for notes, encoded in encode_all(_pieces(files, tokenizer, fields), tokenizer, files, fields):
        joined = array("I")
        for repeated, own in zip(notes, encoded, strict=True):
            if repeated == _STARTS and started and tokenizer.end_of_text is not None:
                joined.append(tokenizer.end_of_text)
                markers -= 1
            joined.fromlist(own[repeated:] if repeated > 0 else own)
            started = True
        ids = np.asarray(joined, id_type(tokenizer.size))
        markers += count(ids, tokenizer.end_of_text)
        unknown += count(ids, tokenizer.unknown)
        yield ids.tobytes()
    report(markers, unknown)


def _pieces(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields) -> Iterator[tuple[int, tuple[str]]]:
    """Each with the number of ids that it repeats from the piece before it, or _STARTS."""

    def long(text: Iterator[str]) -> Iterator[tuple[int, tuple[str]]]:
        return ((piece.repeated if at else _STARTS, (piece.text,)) for at, piece in enumerate(cut(text, tokenizer)))

    for file in files:
        if not is_row_file(file):
            yield from long(read_blocks(file))
            continue
        empty = 0
        for row, contents in read_contents([file], fields):
            if not isinstance(contents, str):
                raise row.error("this row is an example, but the first is plain text. Give each kind its own run.")
            text = contents.removesuffix(tokenizer.marker)
            if not text or text.isspace():
                empty += 1
            elif len(text) <= BLOCK_CHARACTERS:
                yield _STARTS, (text,)
            else:
                yield from long(blocks(text))
        if empty:
            log.warning(f"Skipped {counted(empty, 'row')} of {file} without text.")
