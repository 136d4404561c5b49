"""Cuts a long text into pieces that can be tokenised apart, and still give the ids of the whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from hotloop.data.tokenizer import Tokenizer

# How much text on each side of a cut the tokenizer is shown. It must exceed the longest added token.
MARGIN = 128
_TRIES = 16
_WORD_END = re.compile(r"(?<=\S)(?=[ \t\n])|(?<=[^\W_])(?=[,.;:!?\u3001\u3002\uff0c])")
_ANYWHERE = re.compile("")


class Piece(NamedTuple):
    """`text` starts with the end of the piece before it, whose ids, the first `repeated`, are to be dropped.

    The overlap is for tokenizers that treat the start of a text specially, such as by putting a space there.
    """

    text: str
    repeated: int


def cut(blocks: Iterable[str], tokenizer: Tokenizer) -> Iterator[Piece]:
    """About a piece for each block of one text. A block with no safe place to cut is joined to the next."""
    held: list[str] = []
    repeated = 0
    for block in blocks:
        if held and (place := _find_cut(block, tokenizer)):
            at, overlap_ids = place
            yield Piece("".join([*held, block[:at]]), repeated)
            held, repeated = [block[at - MARGIN :]], overlap_ids
        else:
            held.append(block)
    yield Piece("".join(held), repeated)


def _find_cut(block: str, tokenizer: Tokenizer) -> tuple[int, int] | None:
    """An early index at which a token ends whatever follows, and how many ids the margin before it has."""
    # Inside a word, merges can depend on text any distance away ("aaaa..."), so no margin would prove a cut safe.
    places = _WORD_END if tokenizer.joins_characters else _ANYWHERE
    for match in islice(places.finditer(block, MARGIN, max(len(block) - MARGIN, 0)), _TRIES):
        at = match.start()
        before = tokenizer.encode(block[at - MARGIN : at])
        if tokenizer.encode(block[at - MARGIN : at + MARGIN])[: len(before)] == before:
            return at, len(before)
    return None
