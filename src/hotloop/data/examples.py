"""Examples: short sequences that must not see each other, with loss on part of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from hashlib import sha256
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hotloop.data.corpus import Corpus
from hotloop.data.example_files import Conversations
from hotloop.data.packing import Indices, Windows, pack, permutation
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.words import counted

_SHOWN_CHARACTERS = 400  # of each part of a preview
_UNPRINTED = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}


class Counts(NamedTuple):
    """Of the rows as they were loaded, before any split."""

    kept: int  # the cut ones included
    cut: int  # longer than the context: an answer loses its end, and plain text goes on in another example
    too_long: int  # skipped, as the prompt leaves no room for any of the answer
    blank: int  # skipped, as there is no answer or a turn is empty

    @property
    def skipped(self) -> int:
        return self.too_long + self.blank

    def __str__(self) -> str:
        reasons = {"with a prompt longer than the context": self.too_long, "with an empty prompt or answer": self.blank}
        why = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
        skipped = f"{self.skipped:,} skipped{why and f' ({why})'}"
        return f"{counted(self.kept, 'row')} kept, {self.cut:,} of them cut; {skipped}"


@dataclass(frozen=True, eq=False)
class Examples:
    """Example i reads `lengths[i]` ids from `starts[i]` on. Its last id, one more, is only a target."""

    ids: Corpus
    bounds: Indices  # where in `ids` loss starts, stops, starts...
    starts: Indices
    lengths: Indices
    counts: Counts
    template: str | None  # the chat template that renders the prompts; None for plain text

    def __len__(self) -> int:
        """The real tokens that the model reads in an epoch."""
        return int(self.lengths.sum())

    @property
    def rows(self) -> int:
        """The number of examples."""
        return len(self.starts)

    def read(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
        """An example's ids, and whether each carries loss as a target."""
        start = int(self.starts[index])
        stop = start + int(self.lengths[index]) + 1
        first, last = self.bounds.searchsorted((start, stop), "right").tolist()
        supervised = np.full(stop - start, first % 2, bool)
        for at in range(first, last):
            supervised[self.bounds[at] - start :] = at % 2 == 0
        supervised[0] = False
        return self.ids.read(start, stop), supervised

    def windows(self, context: int) -> Windows:
        if context not in self._packings:
            if self.lengths.max(initial=0) > context:
                raise ValueError(f"these examples were loaded for a context longer than {context}")
            self._packings[context] = pack(self.lengths, context)
        return self._packings[context]

    @cached_property
    def _packings(self) -> dict[int, Windows]:
        return {}

    def fingerprint(self) -> str:
        """Changes with any token, with what carries loss, and with the choice of examples."""
        tables = b"".join(sha256(table.tobytes()).digest() for table in (self.bounds, self.starts, self.lengths))
        return sha256(self.ids.fingerprint().encode() + tables).hexdigest()

    def hold_out(self, rows: int) -> tuple["Examples", "Examples"]:
        """The other examples, and `rows` of them at random, always the same. Both keep their order."""
        held = permutation(self.rows, 1) < rows
        rest, chosen = (replace(self, starts=self.starts[x], lengths=self.lengths[x]) for x in (~held, held))
        return rest, chosen

    def prompts(self, count: int) -> list[list[int]]:
        """The ids before the first answer of the first `count` examples. Plain text has none."""
        examples = map(self.read, range(min(count, self.rows) if self.template else 0))
        return [ids[: supervised.argmax()].tolist() for ids, supervised in examples]

    def preview(self, tokenizer: Tokenizer, index: int = 0) -> str:
        """An example's text for a terminal, with what carries loss between [[ and ]]. Long parts lose their middle."""
        ids, supervised = self.read(index)
        shown = ""
        for marked, part in groupby(zip(ids.tolist(), supervised, strict=True), lambda pair: pair[1]):
            text, half = tokenizer.decode([token for token, _ in part]), _SHOWN_CHARACTERS // 2
            text = text if len(text) <= _SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
            shown += f"[[{text}]]" if marked else text
        return shown.translate(_UNPRINTED)


def from_conversations(parts: Sequence[Conversations], context: int) -> Examples:
    """An example that is too long loses its end, so that no answer is learnt without its whole prompt."""
    turns = np.concatenate([part.turns for part in parts])
    bounds = turns[:, :2].cumsum(dtype=np.int64)
    first = np.flatnonzero(turns[:, 2])
    prompts = turns[first, 0]
    starts = bounds[2 * first] - prompts
    lengths = np.diff(starts, append=bounds[-1:]) - 1
    fits = prompts <= context
    kept, cut = int(fits.sum()), int((fits & (lengths > context)).sum())
    counts = Counts(kept, cut, len(fits) - kept, sum(part.blank for part in parts))
    if not kept:
        fix = f"Shorten the prompts, or raise --context from {context:,}." if len(fits) else "Check the fields."
        raise UserError(f"No example is left: {counts}. {fix}")
    ids = Corpus([part.ids for part in parts])
    return Examples(ids, bounds, starts[fits], np.minimum(lengths[fits], context), counts, parts[0].template)


def from_documents(corpus: Corpus, end_of_text: int, context: int) -> Examples:
    """Each document with its end-of-text, a long one in pieces. Every token but a document's first is a target once."""
    ids = Corpus([*corpus.pieces(), np.array([end_of_text])])
    found, at = [], 0
    for piece in ids.pieces():
        found.append(np.flatnonzero(piece == end_of_text) + at)
        at += len(piece)
    ends = np.concatenate(found)
    sizes = np.diff(ends, prepend=-1) - 1
    pieces = -(-sizes // context)
    if not pieces.any():
        raise UserError("No example is left: no row has any text. Check the fields.")
    within = np.arange(pieces.sum()) - (pieces.cumsum() - pieces).repeat(pieces)
    starts = (ends - sizes).repeat(pieces) + within * context
    counts = Counts(int((pieces > 0).sum()), int((pieces > 1).sum()), 0, 0)
    return Examples(ids, np.zeros(1, np.int64), starts, np.minimum(ends.repeat(pieces) - starts, context), counts, None)
