"""Likelihoods in the two forms that the API has for them."""

from functools import cache
from typing import Any

from hotloop.data.tokenizer import Tokenizer
from hotloop.inference.request import Piece
from hotloop.inference.scoring import Scores
from hotloop.inference.text import TextStream


class Spelling:
    """The text of single tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.text, self.name = cache(self._text), cache(self._name)

    def _text(self, token: int) -> str | None:
        """None for a token that holds part of a character."""
        text = TextStream(self.tokenizer, before=[token]).add([token], last=True)  # keeps a leading space
        return text if text and "\ufffd" not in text else None

    def _name(self, token: int) -> str:
        return self.text(token) or f"token_id:{token}"


class Transcript:
    """The `logprobs` of one choice of a completion, piece by piece. Offsets count from the start of the prompt."""

    def __init__(self, spelling: Spelling, unlisted: list[int]) -> None:
        self._spelling, self._text = spelling, TextStream(spelling.tokenizer)
        if unlisted:
            self._text.add(unlisted)
        self._passed_over = 0  # characters of the tokens that needed no decoding
        self._tokens: list[int] = []
        self._logprobs: list[float | None] = []
        self._tops: list[dict[str, float] | None] = []

    def add_prompt(self, tokens: list[int], scores: Scores | None) -> None:
        """Its first token has no likelihood."""
        self._tokens, self._logprobs, self._tops = tokens[:1], [None], [None]
        if scores:
            self._add(tokens[1:], scores.logprobs.tolist(), scores.top_ids.T.tolist(), scores.top_logprobs.T.tolist())

    def add(self, piece: Piece) -> None:
        """A likelihood beyond the tokens is that of end-of-text."""
        if not piece.likelihoods:
            return
        tokens, end_of_text = piece.tokens, self._spelling.tokenizer.end_of_text
        if len(piece.likelihoods) > len(tokens) and end_of_text is not None:
            # Clients that score a prompt ask for one more token, and drop the last entry unseen. It must be there.
            tokens = [*tokens, end_of_text]
        places = list(zip(*(each.top for each in piece.likelihoods), strict=True))
        ids, values = [[token for token, _ in x] for x in places], [[value for _, value in x] for x in places]
        self._add(tokens, [each.logprob for each in piece.likelihoods], ids, values)

    def _add(self, tokens: list[int], logprobs: list[float], ids: list[list[int]], values: list[list[float]]) -> None:
        """`ids` and `values` have a list for each place among the likeliest, which spares making one for each token."""
        first, *others = (
            zip(map(self._spelling.name, column), own, strict=True)
            for column, own in zip([*ids, tokens], [*values, logprobs], strict=True)
        )
        tops = [{name: logprob} for name, logprob in first]
        for place in others:
            for top, (name, logprob) in zip(tops, place, strict=True):
                if name not in top:
                    top[name] = logprob
        self._tokens += tokens
        self._logprobs += logprobs
        self._tops += tops

    def take(self) -> dict[str, Any]:
        """What has been added since the last time."""
        taken = {
            "tokens": list(map(self._spelling.name, self._tokens)),
            "token_logprobs": self._logprobs,
            "top_logprobs": self._tops,
            "text_offset": self._offsets(self._tokens),
        }
        self._tokens, self._logprobs, self._tops = [], [], []
        return taken

    def _offsets(self, tokens: list[int]) -> list[int]:
        offsets, stream = [], self._text
        offset, between = stream.length + self._passed_over, stream.is_between_characters
        for token, text in zip(tokens, map(self._spelling.text, tokens), strict=True):
            offsets.append(offset)
            if between and text:
                offset += len(text)
            else:
                before = stream.length
                stream.add([token])
                offset, between = offset + stream.length - before, stream.is_between_characters
        self._passed_over = offset - stream.length
        return offsets


def chat_logprobs(spelling: Spelling, piece: Piece) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = spelling.text(token)
        return {"token": spelling.name(token), "logprob": logprob, "bytes": list(text.encode()) if text else None}

    content = [
        {**entry(token, logprob), "top_logprobs": [entry(*rival) for rival in top]}
        for token, (logprob, top) in zip(piece.tokens, piece.likelihoods, strict=False)  # end-of-text is not content
    ]
    return {"content": content, "refusal": None}
