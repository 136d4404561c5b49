"""All of a run's tokens as one sequence."""

import logging
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from itertools import accumulate, groupby
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hotloop.data.fields import BY_NAME, Fields
from hotloop.data.sources import is_token_file
from hotloop.data.text_files import tokenize_files
from hotloop.data.token_files import Tokens, open_token_file
from hotloop.data.tokenizer import Tokenizer

log = logging.getLogger("hotloop")

_AT_ONCE = 1 << 24


class Corpus:
    """Flat arrays of ids, usually memory-mapped, read as if they were joined end to end."""

    def __init__(self, shards: Sequence[Tokens]) -> None:
        self._shards = list(shards)
        self._starts = [0, *accumulate(map(len, shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, start: int, stop: int) -> NDArray[np.int32]:
        """A copy of tokens [start, stop), which must lie inside the corpus."""
        return np.concatenate([np.empty(0, np.int32), *self._views(start, stop)], dtype=np.int32)

    def pieces(self) -> Iterator[Tokens]:
        """All tokens, in views of a size that is safe to compute on."""
        return (shard[at : at + _AT_ONCE] for shard in self._shards for at in range(0, len(shard), _AT_ONCE))

    def fingerprint(self) -> str:
        """Changes with any token. It reads them all, on all cores."""
        with ThreadPoolExecutor() as threads:
            return sha256(b"".join(threads.map(lambda piece: sha256(piece.data).digest(), self.pieces()))).hexdigest()

    def split(self, at: int) -> tuple["Corpus", "Corpus"]:
        """The first `at` tokens and the rest. Nothing is copied."""
        return Corpus(list(self._views(0, at))), Corpus(list(self._views(at, len(self))))

    def _views(self, start: int, stop: int) -> Iterator[Tokens]:
        if not 0 <= start <= stop <= len(self):
            raise IndexError(f"tokens [{start}, {stop}) are outside a corpus of {len(self)}")
        while start < stop:
            index = bisect_right(self._starts, start) - 1
            view = self._shards[index][start - self._starts[index] : stop - self._starts[index]]
            yield view
            start += len(view)


def load_corpus(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields = BY_NAME) -> Corpus:
    """The tokens of `files`, in order.

    A text file or a row's text is a document, parted from its neighbours by end-of-text where the tokenizer has it.
    Token files are joined as they are, since a document may span two of them.
    """
    groups = [(tokenised, list(group)) for tokenised, group in groupby(files, is_token_file)]
    if len(groups) > 1:
        log.warning("The data mixes text and token files. If the tokens were made from that text, it is used twice.")
    shards: list[Tokens] = []
    for tokenised, group in groups:
        if shards and tokenizer.end_of_text is not None:
            shards.append(np.array([tokenizer.end_of_text]))
        if tokenised:
            shards.extend(open_token_file(file, tokenizer.size) for file in group)
        else:
            shards.append(tokenize_files(group, tokenizer, fields))
    return Corpus(shards)
