"""One text that is being generated, and the pieces in which it is handed over. No tensors."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hotloop.data.tokenizer import Tokenizer
from hotloop.inference.options import Sampling
from hotloop.inference.text import TextStream


class Question(list[int]):
    """A prompt that is answered, not continued: what follows is decoded as the start of a text."""


class Likelihood(NamedTuple):
    """Of one token, under the model itself: before temperature, top-k and top-p."""

    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens in its place, and theirs


@dataclass
class Piece:
    """Some more of a continuation, or all of it. Text may lag behind tokens. End-of-text is in neither."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    likelihoods: list[Likelihood] = field(default_factory=list)  # if asked for: one a token, and end-of-text's
    finish_reason: str | None = None  # on the last piece: "stop", "length", or "error" if the engine failed

    @classmethod
    def joined(cls, pieces: Iterable["Piece"]) -> "Piece":
        pieces = list(pieces)
        return cls(
            "".join(piece.text for piece in pieces),
            [token for piece in pieces for token in piece.tokens],
            [each for piece in pieces for each in piece.likelihoods],
            pieces[-1].finish_reason,
        )


class Request:
    """`copy` tells apart requests with the same prompt and seed. `top` asks for likelihoods, with that many rivals."""

    def __init__(
        self,
        prompt: list[int],
        sampling: Sampling,
        tokenizer: Tokenizer,
        context: int,
        deliver: Callable[[Piece], object],
        copy: int = 0,
        top: int | None = None,
    ) -> None:
        self.prompt, self.sampling, self.top, self._deliver = prompt, sampling, top, deliver
        self.budget = min(sampling.max_tokens, context + 1 - len(prompt))  # the last token is never read
        self.launched = 0  # tokens that the device has been asked for
        self.finished = False
        self._received = 0
        self._end_of_text = tokenizer.end_of_text
        self._text = TextStream(tokenizer, () if isinstance(prompt, Question) else prompt, sampling.stops)
        self._random = random.Random(None if sampling.seed is None else f"{sampling.seed} {copy} {prompt}")

    def draws(self, count: int) -> bytes:
        """32 random bits for each of the next tokens. They do not depend on how many are taken at a time."""
        return self._random.randbytes(4 * count)

    def receive(self, tokens: list[int], likelihoods: Sequence[Likelihood] = ()) -> None:
        """The device does not know where a text ends, so some of `tokens` may lie beyond that."""
        tokens, likelihoods = tokens[: self.budget - self._received], likelihoods[: self.budget - self._received]
        self._received += len(tokens)
        reason = "length" if self._received == self.budget else None
        if ended := self._end_of_text is not None and self._end_of_text in tokens:
            tokens, reason = tokens[: tokens.index(self._end_of_text)], "stop"
        text, taken, stride = "", 0, 1 if self.sampling.stops else len(tokens)
        while not self._text.stopped and taken < len(tokens):
            text += self._text.add(tokens[taken : taken + stride])
            taken += stride
        if reason and not self._text.stopped:
            text += self._text.add([], last=True)
        stopped = self._text.stopped
        reported = list(likelihoods[: taken + (ended and not stopped)])
        self._hand_over(Piece(text, tokens[:taken], reported, "stop" if stopped else reason))

    def fail(self) -> None:
        self._hand_over(Piece(finish_reason="error"))

    def _hand_over(self, piece: Piece) -> None:
        if piece.finish_reason:
            self.finished = True
        self._deliver(piece)
