"""Likelihoods in the two forms that the API has for them."""

from collections.abc import Sequence
from functools import cache
from typing import Any

from hotloop.data.tokenizer import Tokenizer
from hotloop.inference.request import Likelihood, Piece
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
        self._text.add(unlisted)
        self._passed_over = 0  # characters of the tokens that needed no decoding

    def logprobs(self, tokens: list[int], likelihoods: Sequence[Likelihood | None]) -> dict[str, Any]:
        """A prompt's first token has no likelihood. One beyond the tokens is that of end-of-text."""
        end_of_text = self._spelling.tokenizer.end_of_text
        if len(likelihoods) > len(tokens) and end_of_text is not None:
            # Clients that score a prompt ask for one more token, and drop the last entry unseen. It must be there.
            tokens = [*tokens, end_of_text]
        offsets = []
        for token in tokens:
            offsets.append(self._text.length + self._passed_over)
            if self._text.is_between_characters and (text := self._spelling.text(token)):
                self._passed_over += len(text)
            else:
                self._text.add([token])
        return {
            "tokens": list(map(self._spelling.name, tokens)),
            "token_logprobs": [each.logprob if each else None for each in likelihoods],
            "top_logprobs": [
                self._top(token, each) if each else None for token, each in zip(tokens, likelihoods, strict=True)
            ],
            "text_offset": offsets,
        }

    def _top(self, token: int, likelihood: Likelihood) -> dict[str, float]:
        top: dict[str, float] = {}
        for each, logprob in *likelihood.top, (token, likelihood.logprob):
            top.setdefault(self._spelling.name(each), logprob)
        return top


def chat_logprobs(spelling: Spelling, piece: Piece) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        text = spelling.text(token)
        return {"token": spelling.name(token), "logprob": logprob, "bytes": list(text.encode()) if text else None}

    content = [
        {**entry(token, logprob), "top_logprobs": [entry(*rival) for rival in top]}
        for token, (logprob, top) in zip(piece.tokens, piece.likelihoods, strict=False)  # end-of-text is not content
    ]
    return {"content": content, "refusal": None}
