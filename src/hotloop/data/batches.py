"""Cuts a corpus into windows, or packs examples into them, and makes batches of one fixed shape."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from hotloop.data.corpus import Corpus
from hotloop.data.examples import Examples
from hotloop.errors import UserError

IGNORE = -1


@dataclass(frozen=True)
class Batch:
    """A window in each row. Positions start at 0 in each row and each example; padding is token 0, target IGNORE."""

    array: NDArray[np.int32]  # (3, rows * context): tokens, positions, targets
    count: int  # targets that are not IGNORE
    tokens: int = -1  # that are not padding, prompts included; by default `count`

    def __post_init__(self) -> None:
        if self.tokens < 0:
            object.__setattr__(self, "tokens", self.count)


def windows_per_epoch(corpus: Corpus | Examples, context: int) -> int:
    """For a corpus: enough for every target, and half a window to spare, which lets their boundaries move."""
    if isinstance(corpus, Examples):
        return len(corpus.windows(context))
    targets = target_count(corpus)
    return 1 if targets <= context else -(-(targets + context // 2) // context)


def training_batch(
    corpus: Corpus | Examples,
    context: int,
    rows: int,
    seed: int,
    step: int,
    total_windows: int | None = None,
    lag: int = 0,
) -> Batch:
    """`rows` windows, from step * rows - lag on, of an endless run of epochs; padding from `total_windows` on.

    An epoch holds every example once, or has every token of a corpus but the first as a target once. No window is
    empty. The windows' order, and in a corpus the offset of their boundaries, depend on `seed` and the epoch alone.
    """
    per_epoch = windows_per_epoch(corpus, context)
    first = step * rows - lag
    chosen = []
    for window in range(first, first + rows if total_windows is None else min(first + rows, total_windows)):
        epoch, index = divmod(window, per_epoch)
        key = f"{seed} {epoch}"
        chosen.append((_shuffled(index, per_epoch, key), key))
    if isinstance(corpus, Examples):
        return _packed_batch(corpus, context, rows, [index for index, _ in chosen])
    spare = per_epoch * context - target_count(corpus)
    # The first window gives up `shift` slots and the last one the other spare slots. Each keeps at least one.
    shifts = range(max(spare - context + 1, 0), min(spare, context - 1) + 1)
    starts = [index * context - shifts[_random(key) % len(shifts)] for index, key in chosen]
    return _batch(corpus, context, rows, [(max(start, 0), start + context) for start in starts])


def validation_batches(corpus: Corpus | Examples, context: int, rows: int) -> Iterator[Batch]:
    """Every example once; or consecutive windows from a corpus's start, with every token but the first a target."""
    if isinstance(corpus, Examples):
        windows = range(windows_per_epoch(corpus, context))
        return (_packed_batch(corpus, context, rows, windows[first : first + rows]) for first in windows[::rows])
    starts = range(0, target_count(corpus), context)
    return (
        _batch(corpus, context, rows, [(start, start + context) for start in starts[first : first + rows]])
        for first in range(0, len(starts), rows)
    )


def target_count(corpus: Corpus) -> int:
    if len(corpus) < 2:
        raise UserError(f"The data needs at least 2 tokens, one to read and one to predict, but has {len(corpus)}.")
    return len(corpus) - 1


def _padding(rows: int, context: int) -> NDArray[np.int32]:
    array = np.zeros((3, rows, context), np.int32)
    array[1], array[2] = np.arange(context, dtype=np.int32), IGNORE
    return array


def _packed_batch(examples: Examples, context: int, rows: int, windows: Sequence[int]) -> Batch:
    """A row for each of `windows`. What is left of a row is one document of padding, as are the other rows."""
    array = _padding(rows, context)
    tokens, positions, targets = array
    counting = np.arange(context, dtype=np.int32)
    real = 0
    for row, window in enumerate(windows):
        at = 0
        for index in examples.windows(context)[window]:
            ids, supervised = examples.read(index)
            start, at = at, at + len(ids) - 1
            tokens[row, start:at], positions[row, start:at] = ids[:-1], counting[: at - start]
            np.copyto(targets[row, start:at], ids[1:], where=supervised[1:])
        positions[row, at:] = counting[: context - at]
        real += at
    return Batch(array.reshape(3, -1), int(np.count_nonzero(targets != IGNORE)), real)


def _batch(corpus: Corpus, context: int, rows: int, spans: Sequence[tuple[int, int]]) -> Batch:
    """A row for each span [start, stop) of input tokens, cut short at the corpus's end. Other rows are padding."""
    array = _padding(rows, context)
    tokens, _, targets = array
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
