"""What one HTTP request asks of the model, and the pieces on their way back from the engine's thread."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncIterator

from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece
from hotloop.inference.scoring import Scores
from hotloop.serving.errors import failure


class Job:
    """Choice `i` continues prompt `i // n`. `top` asks for likelihoods, and with `echo` for the prompts' too."""

    def __init__(self, prompts: list[list[int]], n: int, sampling: Sampling, top: int | None, echo: bool) -> None:
        self.prompts, self.n, self.sampling, self.top, self.echo = prompts, n, sampling, top, echo
        self.choices = len(prompts) * n
        # The engine's thread appends to these two. The first is complete before there is any piece.
        self.prompt_scores: list[Scores | None] = []  # a prompt of one token has none
        self.made: deque[tuple[int, Piece]] = deque()
        self.news = asyncio.Event()

    @property
    def unscored(self) -> list[list[int]]:
        return self.prompts[len(self.prompt_scores) :] if self.echo and self.top is not None else []

    def logprobs_at_most(self, context: int) -> int:
        if self.top is None:
            return 0
        ends = [min(len(ids) + self.sampling.max_tokens, context + 1) for ids in self.prompts]
        return (sum(ends) - (0 if self.echo else sum(map(len, self.prompts)))) * self.n * (self.top + 1)

    async def pieces(self) -> AsyncIterator[dict[int, Piece]]:
        """By choice, all that has piled up since the last time, joined."""
        unfinished = self.choices
        while unfinished:
            await self.news.wait()
            self.news.clear()
            piled: dict[int, list[Piece]] = defaultdict(list)
            while self.made:
                index, piece = self.made.popleft()
                if piece.finish_reason == "error":
                    raise failure()
                unfinished -= piece.finish_reason is not None
                piled[index].append(piece)
            if piled:
                yield {index: Piece.joined(own) for index, own in piled.items()}

    async def whole(self) -> list[Piece]:
        gathered: list[list[Piece]] = [[] for _ in range(self.choices)]
        async for pieces in self.pieces():
            for index, piece in pieces.items():
                gathered[index].append(piece)
        return [Piece.joined(own) for own in gathered]
