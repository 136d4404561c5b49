"""A job's pieces as OpenAI's objects, whole or as server-sent events."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any, ClassVar

from pydantic_core import to_json
from starlette.concurrency import run_in_threadpool

from hotloop.inference.request import Piece
from hotloop.serving.errors import ApiError
from hotloop.serving.job import Job
from hotloop.serving.logprobs import Spelling, Transcript, chat_logprobs

Json = dict[str, Any]


def _encode(value: Json) -> bytes:
    return to_json(value, inf_nan_mode="null")


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % _encode(value)


class Reply(ABC):
    _prefix: ClassVar[str]
    _whole_object: ClassVar[str]
    _chunk_object: ClassVar[str]

    def __init__(self, job: Job, name: str, spelling: Spelling) -> None:
        self.job, self._spelling, self._generated = job, spelling, 0
        self._head = {"id": f"{self._prefix}-{secrets.token_hex(12)}", "created": int(time.time()), "model": name}
        self._begun: set[int] = set()

    @abstractmethod
    def _content(self, index: int, piece: Piece, first: bool, streamed: bool) -> Json: ...

    def _choice(self, index: int, piece: Piece, streamed: bool) -> Json:
        content = self._content(index, piece, index not in self._begun, streamed)
        self._begun.add(index)
        self._generated += len(piece.tokens)
        return {"index": index, **content, "finish_reason": piece.finish_reason}

    def _usage(self) -> Json:
        read = sum(map(len, self.job.prompts))
        return {"prompt_tokens": read, "completion_tokens": self._generated, "total_tokens": read + self._generated}

    async def _written(self, write: Callable[[], bytes]) -> bytes:
        """Likelihoods can be many, and would hold up the event loop."""
        return write() if self.job.top is None else await run_in_threadpool(write)

    def _write_whole(self, pieces: list[Piece]) -> bytes:
        choices = [self._choice(index, piece, False) for index, piece in enumerate(pieces)]
        return _encode({**self._head, "object": self._whole_object, "choices": choices, "usage": self._usage()})

    def _write_events(self, head: Json, pieces: dict[int, Piece]) -> bytes:
        return b"".join([_event({**head, "choices": [self._choice(*each, True)]}) for each in pieces.items()])

    async def whole(self) -> bytes:
        return await self._written(partial(self._write_whole, await self.job.whole()))

    async def events(self, with_usage: bool) -> AsyncIterator[bytes]:
        """Events that are ready together are sent together."""
        head = {**self._head, "object": self._chunk_object, **({"usage": None} if with_usage else {})}
        try:
            async for pieces in self.job.pieces():
                yield await self._written(partial(self._write_events, head, pieces))
        except ApiError as error:  # too late for a status
            yield _event(error.body)
        else:
            usage = _event({**head, "choices": [], "usage": self._usage()}) if with_usage else b""
            yield usage + b"data: [DONE]\n\n"


class CompletionReply(Reply):
    _prefix, _whole_object, _chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, job: Job, name: str, spelling: Spelling) -> None:
        super().__init__(job, name, spelling)
        self._transcripts: dict[int, Transcript] = {}

    def _content(self, index: int, piece: Piece, first: bool, streamed: bool) -> Json:
        job, logprobs = self.job, None
        prompt = job.prompts[index // job.n]
        echoed = prompt if first and job.echo else []
        if job.top is not None:
            if first:
                self._transcripts[index] = Transcript(self._spelling, [] if echoed else prompt)
            transcript = self._transcripts[index]
            if echoed:
                transcript.add_prompt(prompt, job.prompt_scores[index // job.n])
            transcript.add(piece)
            logprobs = transcript.take()
        text = self._spelling.tokenizer.decode(echoed) + piece.text if echoed else piece.text
        return {"text": text, "logprobs": logprobs}


class ChatReply(Reply):
    _prefix, _whole_object, _chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, piece: Piece, first: bool, streamed: bool) -> Json:
        message = {"role": "assistant", "content": piece.text, "refusal": None} if first else {"content": piece.text}
        logprobs = None if self.job.top is None else chat_logprobs(self._spelling, piece)
        return {"delta" if streamed else "message": message, "logprobs": logprobs}
