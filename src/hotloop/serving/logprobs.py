"""Likelihoods in the two forms that the API has for them."""

from collections.abc import Sequence
from typing import Any

from hotloop.data.tokenizer import Tokenizer
from hotloop.inference.request import Likelihood, Piece
from hotloop.inference.text import TextStream


class Spelling:
    """The text of single tokens."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._texts: dict[int, str | None] = {}

    def text(self, token: int) -> str | None:
        """None for a token that holds part of a character."""
        if token not in self._texts:
            text = TextStream(self.tokenizer, before=[token]).add([token], last=True)  # keeps a leading space
            self._texts[token] = text if text and "\ufffd" not in text else None
        return self._texts[token]

    def name(self, token: int) -> str:
        return self.text(token) or f"token_id:{token}"


class Transcript:
    """The `logprobs` of one choice of a completion, piece by piece. Offsets count from the start of the prompt."""

    def __init__(self, spelling: Spelling, unlisted: list[int]) -> None:
        self._spelling, self._text = spelling, TextStream(spelling.tokenizer)
        self._text.add(unlisted)

    def logprobs(self, tokens: list[int], likelihoods: Sequence[Likelihood | None]) -> dict[str, Any]:
        """A prompt's first token has no likelihood. One beyond the tokens is that of end-of-text."""
        end_of_text = self._spelling.tokenizer.end_of_text
        if len(likelihoods) > len(tokens) and end_of_text is not None:
            # Clients that score a prompt ask for one more token, and drop the last entry unseen. It must be there.
            tokens = [*tokens, end_of_text]
        offsets = []
        for token in tokens:
            offsets.append(self._text.length)
            self._text.add([token])
        return {
            "tokens": [self._spelling.name(token) for token in tokens],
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
