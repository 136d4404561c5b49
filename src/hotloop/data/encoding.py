"""Streams texts through a tokenizer, keeping all cores busy in bounded memory."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tqdm import tqdm

from hotloop.data.fields import Fields, read_texts
from hotloop.data.reading import is_compressed
from hotloop.data.sources import file_format
from hotloop.data.tokenizer import Tokenizer, UnknownCharacterError
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

# tokenizers holds some 100 bytes for each token until a batch is done, and three batches are alive at once.
BATCH_CHARACTERS = 1 << 20
BATCH_TEXTS = 1 << 11


def encode_all[Note](
    items: Iterable[tuple[Note, Sequence[str]]], tokenizer: Tokenizer, files: Sequence[Path], fields: Fields
) -> Iterator[tuple[list[Note], list[list[int]]]]:
    """For a batch of `items` at a time, in order: their notes, and the ids of all their texts in one list.

    `items` come from `files`, which size the progress bar and are searched for a character that has no token.
    """
    packed = any(is_compressed(file) or file_format(file) == ".parquet" for file in files)
    total = None if packed else sum(file.stat().st_size for file in files)
    running: deque[tuple[list[Note], int, Future[list[list[int]]]]] = deque()
    bar = tqdm(desc="Tokenising", total=total, unit="B", unit_scale=True, leave=False, disable=None)

    def oldest() -> tuple[list[Note], list[list[int]]]:
        notes, size, future = running.popleft()
        encoded = future.result()
        bar.update(min(size, total - bar.n) if total else size)
        return notes, encoded

    # The tokenizer releases the GIL. While it works on one batch, Python reads the next and unpacks the last.
    with _naming_the_file(files, fields), bar, ThreadPoolExecutor(2) as threads:
        for notes, texts, size in _batches(items):
            running.append((notes, size, threads.submit(tokenizer.encode_batch, texts)))
            if len(running) > 2:
                yield oldest()
        while running:
            yield oldest()


@contextmanager
def _naming_the_file(files: Sequence[Path], fields: Fields) -> Iterator[None]:
    try:
        yield
    except UnknownCharacterError as error:
        for file in files:
            if any(error.character in text for text in read_texts([file], fields)):
                raise UserError(f"{file}: {error}") from error
        raise


def encode_each(texts: Iterable[str], tokenizer: Tokenizer) -> Iterator[list[int]]:
    """As `map(tokenizer.encode, texts)`, but on all cores."""
    for _, batch, _ in _batches((None, (text,)) for text in texts):
        try:
            yield from tokenizer.encode_batch(batch)
        except UnknownCharacterError:  # so that it is raised in its text's turn
            yield from map(tokenizer.encode, batch)


def _batches[Note](items: Iterable[tuple[Note, Sequence[str]]]) -> Iterator[tuple[list[Note], list[str], int]]:
    notes: list[Note] = []
    texts: list[str] = []
    size = 0
    for note, own in items:
        notes.append(note)
        texts += own
        size += sum(map(len, own))
        if size >= BATCH_CHARACTERS or len(texts) >= BATCH_TEXTS:
            yield notes, texts, size
            notes, texts, size = [], [], 0
    if notes:
        yield notes, texts, size


def report(markers: int, unknown: int) -> None:
    if markers:
        log.info(f"End-of-text markers in the text, each read as the token: {markers:,}. See --plain-end-of-text.")
    if unknown:
        log.warning(f"The tokenizer's unknown token stands for {unknown:,} parts of the text. bpe:N covers any text.")
