"""Compiling many kernels at once."""

import gc
import os
import signal
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from multiprocessing.connection import wait
from typing import Any

CORES = min(os.cpu_count() or 1, 16)
_PATIENCE = 300  # seconds


class Postponed(Executor):
    """Collects Triton's compilations, to be run when all are known."""

    def __init__(self) -> None:
        self.jobs: list[tuple[Callable[[], Any], Future[Any]]] = []

    def submit(self, job: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        self.jobs.append((job, Future()))
        return self.jobs[-1][1]

    def run_on(self, threads: Executor) -> None:
        def run(job: Callable[[], Any], future: Future[Any]) -> None:
            try:
                future.set_result(job())
            except Exception as error:
                future.set_exception(error)

        for entry in self.jobs:
            threads.submit(run, *entry)


def fill_cache(jobs: Sequence[Callable[[], Any]]) -> None:
    """Runs compilations in forked processes, since much of Triton's compiler holds the GIL.

    The results come back only through Triton's cache on disk, so whatever a process fails to do is merely done later.
    """
    if not jobs:
        return
    to_do, offer = os.pipe()
    ended, running = os.pipe()  # reads as closed once every process has ended
    children = []
    for _ in range(min(CORES, len(jobs))):
        if child := os.fork():
            children.append(child)
            continue
        try:
            gc.disable()  # freeing one of the parent's tensors would call CUDA, which does not survive a fork
            os.close(offer)
            while index := os.read(to_do, 4):
                jobs[int.from_bytes(index)]()
        finally:
            os._exit(0)
    try:
        os.close(running)
        with open(offer, "wb") as queue:  # noqa: PTH123
            queue.write(b"".join(index.to_bytes(4) for index in range(len(jobs))))
        wait([ended], _PATIENCE)
    finally:
        for child in children:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
        os.close(to_do)
        os.close(ended)
