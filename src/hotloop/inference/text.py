"""Turning tokens into text as they come, so that the pieces add up to what decoding them all at once gives."""

from collections.abc import Sequence

from hotloop.data.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what the first bytes of a character decode to
_LONGEST_CHARACTER = 4  # tokens


class TextStream:
    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = (), stops: Sequence[str] = ()) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        # Some tokenizers drop a space at the very start, so new tokens are decoded behind ones that are already text.
        self._anchor = [] if _BROKEN in self._decode(before[-1:]) else list(before[-1:])
        self._undecoded: list[int] = []
        self._held = ""  # decoded, but it may be the start of a stop
        self.length = 0  # of all that has been decoded
        self.stopped = False

    @property
    def is_between_characters(self) -> bool:
        """Some text has come, and none of it waits for the rest of a character."""
        return bool(self._anchor) and not self._undecoded

    def add(self, tokens: Sequence[int], last: bool = False) -> str:
        """The text that is now certain. After a stop, which is not part of the text, `stopped` is set."""
        self._undecoded += tokens
        new, settled = self._behind_anchor(self._undecoded), len(self._undecoded)
        if new.endswith(_BROKEN) and not last:
            # The end may yet become a character. What lies further back is settled, if a cut there changes nothing.
            settled = max(settled - _LONGEST_CHARACTER, 0)
            start = self._behind_anchor(self._undecoded[:settled])
            new, settled = (start, settled) if start + self._decode(self._undecoded[settled:]) == new else ("", 0)
        if settled:
            self._anchor, self._undecoded = self._undecoded[:settled], self._undecoded[settled:]
        self.length += len(new)
        text = self._held + new
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        self.stopped = bool(found)
        end = min(found) if found else len(text) if last else self._first_doubt(text)
        self._held = text[end:]
        return text[:end]

    def _behind_anchor(self, tokens: list[int]) -> str:
        return self._decode(self._anchor + tokens)[len(self._decode(self._anchor)) :]

    def _first_doubt(self, text: str) -> int:
        starts = range(len(text)) if self._stops else ()
        return next((at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text))
