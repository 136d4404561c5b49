"""Tokenises text files into the cache."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from tqdm import tqdm

from hotloop.data.cache import cached
from hotloop.data.pieces import Piece, cut
from hotloop.data.sources import read_blocks
from hotloop.data.token_files import Tokens, map_tokens
from hotloop.data.tokenizer import Tokenizer, UnknownCharacterError
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

# tokenizers holds some 100 bytes for each token until a batch is done.
BATCH_CHARACTERS = 1 << 22
BATCH_PIECES = 1 << 13


def tokenize_files(files: Sequence[Path], tokenizer: Tokenizer) -> Tokens:
    """The ids of `files`, with end-of-text between them where the tokenizer has it, mapped from the cache."""
    dtype = "<u2" if tokenizer.size <= 1 << 16 else "<u4"
    try:
        path = cached("tokens", tokenizer.definition, files, lambda: _token_bytes(files, tokenizer, dtype))
    except UnknownCharacterError as error:
        culprit = next(file for file in files if any(error.character in block for block in read_blocks(file)))
        raise UserError(f"{culprit}: {error}") from error
    return map_tokens(path, dtype)


def _token_bytes(files: Sequence[Path], tokenizer: Tokenizer, dtype: str) -> Iterator[bytes]:
    separator = np.array([] if tokenizer.end_of_text is None else [tokenizer.end_of_text], dtype).tobytes()
    document = markers = unknown = 0
    total = sum(file.stat().st_size for file in files)
    with tqdm(desc="Tokenising", total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        for batch in _batches(files, tokenizer):
            encodings = tokenizer.encode_batch([piece.text for _, piece in batch])
            for (index, piece), encoded in zip(batch, encodings, strict=True):
                if index != document:
                    document = index
                    yield separator
                ids = np.array(encoded, dtype)[piece.repeated :]
                markers += _count(ids, tokenizer.end_of_text)
                unknown += _count(ids, tokenizer.unknown)
                yield ids.tobytes()
                bar.update(min(len(piece.text.encode()), total - bar.n))
    if markers:
        log.info(f"End-of-text markers in the text, each read as the end-of-text token: {markers:,}.")
    if unknown:
        log.warning(f"The tokenizer's unknown token stands for {unknown:,} parts of the text. bpe:N covers any text.")


def _batches(files: Sequence[Path], tokenizer: Tokenizer) -> Iterator[list[tuple[int, Piece]]]:
    """Pieces with the index of their file. A batch spans files, so that small ones keep every core busy too."""
    batch, characters = [], 0
    for index, file in enumerate(files):
        for piece in cut(read_blocks(file), tokenizer):
            batch.append((index, piece))
            characters += len(piece.text)
            if characters >= BATCH_CHARACTERS or len(batch) >= BATCH_PIECES:
                yield batch
                batch, characters = [], 0
    yield batch


def _count(ids: Tokens, token: int | None) -> int:
    return 0 if token is None else int(np.count_nonzero(ids == token))
