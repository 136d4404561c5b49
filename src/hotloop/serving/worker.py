"""The one thread that runs the model. Jobs reach it through a queue, and it wakes the event loop once a step."""

import asyncio
import logging
import math
import threading
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from queue import SimpleQueue

from hotloop.inference.model import Model
from hotloop.inference.request import Piece, Request
from hotloop.inference.scoring import Passage
from hotloop.serving.errors import ApiError
from hotloop.serving.job import Job

log = logging.getLogger("hotloop")

# An event costs the same whatever its size, and the event loop shares the interpreter's lock with this thread.
# So between a text's first piece and its last, a job is woken no more often than this.
_SECONDS_BETWEEN_EVENTS = 0.025


@dataclass
class _Progress:
    requests: list[Request] = field(default_factory=list)
    woken: float = -math.inf


class Worker:
    """Call the public methods on the event loop. All others run on the thread."""

    def __init__(self, model: Model, queue: int) -> None:
        self._model, self._queue, self._tokens_a_pass = model, queue, model.tokens_a_pass
        self.texts = 0  # of the jobs that are not answered yet
        self.healthy = True  # whether the latest step succeeded
        self._inbox: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self._jobs: dict[Job, _Progress] = {}
        self._scoring: deque[Job] = deque()
        self._new: list[Request] = []
        self._made: list[tuple[Job, int, Piece]] = []

    @contextmanager
    def started(self) -> Iterator[None]:
        thread = threading.Thread(target=self._run, args=(asyncio.get_running_loop(),), name="engine", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._inbox.put(None)
            thread.join()

    @contextmanager
    def working_on(self, job: Job) -> Iterator[None]:
        """However the block is left, the job's slots and its place in the queue are freed."""
        if self.texts + job.choices > self._queue:
            raise ApiError(429, f"The queue of {self._queue:,} texts is full. Try again shortly.", code="queue_full")
        self.texts += job.choices
        self._inbox.put(partial(self._accept, job))
        try:
            yield
        finally:
            self.texts -= job.choices
            self._inbox.put(partial(self._withdraw, job))

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        busy = False
        while True:
            while not (self._inbox.empty() and (busy or self._new or self._scoring)):
                if (order := self._inbox.get()) is None:
                    return
                order()
            if self._scoring:
                self._score()
            busy = self._step()
            if due := self._hand_over():
                loop.call_soon_threadsafe(_wake, due)

    def _accept(self, job: Job) -> None:
        self._jobs[job] = _Progress()
        self._advance(job)

    def _advance(self, job: Job) -> None:
        if job.unscored:
            self._scoring.append(job)
            return
        if not job.sampling.max_tokens:
            self._made += [(job, index, Piece(finish_reason="length")) for index in range(job.choices)]
            return
        prompts = [ids for ids in job.prompts for _ in range(job.n)]
        requests = self._model.requests(prompts, job.sampling, partial(self._deliver, job), job.top)
        self._jobs[job].requests = requests
        self._new += requests

    def _deliver(self, job: Job, index: int, piece: Piece) -> None:
        self._made.append((job, index, piece))

    def _withdraw(self, job: Job) -> None:
        for request in self._jobs.pop(job).requests:
            request.finished = True
        if job in self._scoring:
            self._scoring.remove(job)

    @contextmanager
    def _failing(self, jobs: Collection[Job]) -> Iterator[None]:
        """An error ends these jobs, and not the thread."""
        try:
            yield
        except Exception:
            log.exception("The model failed.")
            self._made += [(job, 0, Piece(finish_reason="error")) for job in jobs]

    def _step(self) -> bool:
        new, self._new, busy, succeeded = self._new, [], False, False
        with self._failing(self._jobs):
            busy, succeeded = self._model.step(new), True
        self.healthy = succeeded
        return busy

    def _next_to_score(self) -> dict[Job, list[list[int]]]:
        """As many prompts as one pass takes, from the jobs in their turn."""
        taken: dict[Job, list[list[int]]] = {}
        room = self._tokens_a_pass
        while self._scoring and len(self._scoring[0].unscored[0]) <= room:
            job = self._scoring.popleft()
            ends = list(accumulate(map(len, job.unscored)))
            taken[job] = job.unscored[: bisect_right(ends, room)]
            room -= ends[len(taken[job]) - 1]
        return taken

    def _score(self) -> None:
        taken = self._next_to_score()
        with self._failing(taken):
            passages = [Passage(ids, len(ids) - 1) for prompts in taken.values() for ids in prompts if len(ids) > 1]
            scores = iter(self._model.scores(passages, max(job.top or 0 for job in taken)))
            for job, prompts in taken.items():
                job.prompt_scores += [next(scores).with_top(job.top or 0) if len(ids) > 1 else None for ids in prompts]
                self._advance(job)

    def _hand_over(self) -> set[Job]:
        """Returns the jobs to wake."""
        due, now = set(), time.monotonic()
        made, self._made = self._made, []
        for job, index, piece in made:
            progress = self._jobs[job]
            job.made.append((index, piece))
            if piece.finish_reason or now - progress.woken >= _SECONDS_BETWEEN_EVENTS:
                progress.woken = now
                due.add(job)
        return due


def _wake(jobs: set[Job]) -> None:
    for job in jobs:
        job.news.set()
