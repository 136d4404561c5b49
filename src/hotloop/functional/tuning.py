"""A context for callers whose shapes are not known in advance: it tunes each problem when it first meets it."""

import logging
import math
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import torch

from hotloop import kernels
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.tuner import Tuner

log = logging.getLogger("hotloop")

_WORTH_TUNING = 2**27  # multiplications. Fewer take about as long as a launch, whoever does them


@lru_cache(4096)
def _family(problem: Any, facts: Facts) -> Hashable:
    """Problems of about one size share a choice, or a model with ever new lengths would never stop tuning."""
    return problem.kind, *(round(2 * math.log2(size)) for size in problem.sizes), *problem.candidates(facts)


class TuningContext(Context):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._chosen: dict[Hashable, str] = {}
        self._tuner: Tuner | None = None

    def choose(self, problem: Any) -> str:
        family = _family(problem, self.facts)
        if family not in self._chosen:
            candidates = list(problem.candidates(self.facts))
            if math.prod(problem.sizes) < _WORTH_TUNING:  # the last is plain Triton, which compiles soonest
                return "cublas" if "cublas" in candidates else str(candidates[-1])
            if self.capturing():  # nothing can be timed now
                return str(candidates[0])
            # Another thread is free of the caller's autocast, gradient mode, dispatch modes and memory pool.
            try:
                with ThreadPoolExecutor(1) as thread:
                    self._chosen[family] = thread.submit(self._tune, problem).result()
            except (torch.OutOfMemoryError, OSError) as error:
                log.warning("Could not tune %s, and using %s: %s", problem.name, candidates[0], str(error)[:200])
                self._chosen[family] = candidates[0]
        return self._chosen[family]

    def _tune(self, problem: Any) -> str:
        """On a context of its own, since this one may be launching for other threads meanwhile."""
        self._tuner = self._tuner or Tuner(Context(self.device), kernels.SOURCES)
        context = self._tuner.context
        if problem.name not in context.plan:
            torch.cuda.synchronize(self.device)  # the caller's work would be in the timings
            # The thread that runs backward on this device may be the one that is waiting for this.
            with context, torch.autograd.set_multithreading_enabled(False):
                context.untuned = {problem}
                self._tuner.prepare(lambda: None)
        return context.choose(problem)
