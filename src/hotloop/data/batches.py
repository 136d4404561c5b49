"""Cuts a corpus into windows, and windows into batches of one fixed shape."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotloop.data.corpus import Corpus
from hotloop.errors import UserError

IGNORE = -1


@dataclass(frozen=True)
class Batch:
    """A window in each row. Positions run 0..context-1 in every row; padding is token 0 with target IGNORE."""

    array: NDArray[np.int32]  # (3, rows * context): tokens, positions, targets
    count: int  # targets that are not IGNORE


def windows_per_epoch(corpus: Corpus, context: int) -> int:
    """Enough windows for every target, and half a window to spare, which lets their boundaries move."""
    targets = target_count(corpus)
    return 1 if targets <= context else -(-(targets + context // 2) // context)


def training_batch(
    corpus: Corpus, context: int, rows: int, seed: int, step: int, total_windows: int | None = None, lag: int = 0
) -> Batch:
    """`rows` windows, from step * rows - lag on, of an endless run of epochs; padding from `total_windows` on.

    In an epoch every token but the corpus's first is a target exactly once, and no window is empty. The windows' order
    and the offset of their boundaries depend on `seed` and the epoch alone.
    """
    per_epoch = windows_per_epoch(corpus, context)
    spare = per_epoch * context - target_count(corpus)
    # The first window gives up `shift` slots and the last one the other spare slots. Each keeps at least one.
    shifts = range(max(spare - context + 1, 0), min(spare, context - 1) + 1)
    first = step * rows - lag
    spans = []
    for window in range(first, first + rows if total_windows is None else min(first + rows, total_windows)):
        epoch, index = divmod(window, per_epoch)
        key = f"{seed} {epoch}"
        start = _shuffled(index, per_epoch, key) * context - shifts[_random(key) % len(shifts)]
        spans.append((max(start, 0), start + context))
    return _batch(corpus, context, rows, spans)


def validation_batches(corpus: Corpus, context: int, rows: int) -> Iterator[Batch]:
    """Consecutive windows from the start, so that every token but the first is a target exactly once."""
    starts = range(0, target_count(corpus), context)
    return (
        _batch(corpus, context, rows, [(start, start + context) for start in starts[first : first + rows]])
        for first in range(0, len(starts), rows)
    )


def target_count(corpus: Corpus) -> int:
    if len(corpus) < 2:
        raise UserError(f"The data needs at least 2 tokens, one to read and one to predict, but has {len(corpus)}.")
    return len(corpus) - 1


def _batch(corpus: Corpus, context: int, rows: int, spans: Sequence[tuple[int, int]]) -> Batch:
    """A row for each span [start, stop) of input tokens, cut short at the corpus's end. Other rows are padding."""
    array = np.zeros((3, rows, context), np.int32)
    tokens, positions, targets = array
    positions[:] = np.arange(context, dtype=np.int32)
    targets[:] = IGNORE
    count = 0
    for row, (start, stop) in enumerate(spans):
        window = corpus.read(start, min(stop + 1, len(corpus)))
        length = len(window) - 1
        tokens[row, :length] = window[:-1]
        targets[row, :length] = window[1:]
        count += length
    return Batch(array.reshape(3, -1), count)


def _shuffled(index: int, count: int, key: str) -> int:
    """Element `index` of the permutation of range(count) that `key` picks, without building the permutation.

    A Feistel network permutes the cells of a square that holds the range. Applying it until the result is back inside
    the range is a permutation too, and seldom takes a second pass.
    """
    side = math.isqrt(count - 1) + 1
    while True:
        left, right = divmod(index, side)
        for turn in range(4):
            left, right = right, (left + _random(f"{key} {turn} {right}")) % side
        index = left * side + right
        if index < count:
            return index


def _random(key: str) -> int:
    """64 bits that depend on `key` alone. NumPy's generators may change between releases, and so change a run."""
    return int.from_bytes(hashlib.blake2b(key.encode(), digest_size=8).digest(), "little")
