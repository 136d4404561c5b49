"""Choosing the fastest correct candidate for each problem, and remembering the choice on disk."""

import hashlib
import json
import logging
import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import torch

from hotloop.errors import DeviceError
from hotloop.files import cache_folder, write_text
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.graphs import capture

log = logging.getLogger("hotloop")


@dataclass(frozen=True)
class Trial:
    """One problem set up on scratch buffers, so that tuning cannot touch a real tensor."""

    run: Callable[[str], object]  # launches the named candidate
    is_right: Callable[[str], bool]  # launches it, and compares what it wrote with PyTorch's result


class Problem(Protocol):
    @property
    def name(self) -> str:
        """The key of the choice: shape, layout, types and epilogue."""

    def candidates(self, facts: Facts) -> Iterable[str]: ...

    def trial(self, context: Context) -> Trial: ...


class Sized(ABC):
    """A problem that is named by its sizes, whose product is about its multiplications, and by all the rest."""

    @property
    @abstractmethod
    def sizes(self) -> tuple[int, ...]: ...

    @property
    @abstractmethod
    def kind(self) -> str: ...

    @property
    def name(self) -> str:
        return f"{'x'.join(map(str, self.sizes))} {self.kind}"


class Tuner:
    """Fills a context's plan. Timings are kept in one file for each GPU model, library release and kernel source."""

    def __init__(self, context: Context, sources: Iterable[Path]) -> None:
        import triton

        self.context = context
        key = hashlib.sha256(f"{context.facts} {torch.__version__} {triton.__version__}".encode())
        for source in sorted(sources):
            key.update(source.read_bytes())
        self.path = cache_folder() / "plans" / f"{key.hexdigest()[:24]}.json"
        self._adopt(self.timings())

    def timings(self) -> dict[str, dict[str, float]]:
        """Microseconds by problem and candidate, as cached on disk."""
        try:
            cached = json.loads(self.path.read_text())
            return {problem: {name: float(times[name]) for name in times} for problem, times in cached.items() if times}
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError, AttributeError):
            log.warning("%s is damaged, and will be measured again.", self.path)
            return {}

    def _adopt(self, timings: dict[str, dict[str, float]]) -> None:
        for problem, times in timings.items():
            self.context.plan.setdefault(problem, min(times, key=times.__getitem__))

    def prepare(self, work: Callable[[], object]) -> None:
        """Compiles and tunes everything that `work` launches. `work` is rehearsed, never run."""
        context = self.context

        def work_and_candidates() -> None:
            work()
            if context.untuned:
                torch.cuda.empty_cache()  # or scratch buffers would come on top of the memory that the work used
            for problem in list(context.untuned):
                trial = problem.trial(context)
                for candidate in problem.candidates(context.facts):
                    trial.run(candidate)
            torch.cuda.empty_cache()  # kernels are loaded next, into memory that is not the allocator's

        context.rehearse(work_and_candidates)
        if not context.untuned:
            return
        log.info("Tuning %d kernels for this GPU. The choices are kept for later runs.", len(context.untuned))
        measured = {problem.name: self._measure(problem) for problem in sorted(context.untuned, key=lambda p: p.name)}
        context.untuned.clear()
        timings = measured | self.timings()  # if another process chose meanwhile, agree with it
        write_text(self.path, json.dumps(timings, indent=1))
        self._adopt(timings)

    def _measure(self, problem: Problem) -> dict[str, float]:
        torch.cuda.empty_cache()  # graphs and cuBLAS's handles need memory that the allocator would sit on
        trial = problem.trial(self.context)
        runs = {}
        for candidate in problem.candidates(self.context.facts):
            try:
                # Autograd's own thread starts without a CUDA context, and PyTorch would warn the user of that.
                with torch.autograd.set_multithreading_enabled(False):
                    if not trial.is_right(candidate):
                        raise DeviceError("its result differs from PyTorch's")
                runs[candidate] = partial(trial.run, candidate)
            except torch.OutOfMemoryError:
                raise
            except torch.AcceleratorError as error:  # after a fault, the device takes no more work
                raise DeviceError(f"{candidate} failed for {problem.name}: {error}") from error
            except RuntimeError as error:
                # cuBLAS may round a long sum's parts to 16 bits, which is no cause for alarm.
                say = log.info if candidate == "cublas" else log.warning
                say("Not using %s for %s: %s", candidate, problem.name, str(error).splitlines()[0])
        if not runs:
            raise DeviceError(f"No candidate works for {problem.name}. Use --backend torch, and please report this.")
        return time_in_turns(runs)


def time_in_turns(runs: Mapping[str, Callable[[], object]], rounds: int = 7) -> dict[str, float]:
    """The median microseconds of each run.

    Graphs keep Python's launch cost out of the figures, and taking turns gives all runs the same clock speeds.
    """
    repeats = 3

    def repeat(run: Callable[[], object]) -> None:
        for _ in range(repeats):
            run()

    graphs = {name: capture(partial(repeat, run)) for name, run in runs.items()}
    spans: dict[str, list[list[torch.cuda.Event]]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, graph in graphs.items():
            start, end = span = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            start.record()
            graph.replay()
            end.record()
            spans[name].append(span)
    torch.cuda.synchronize()
    return {
        name: round(1000 * statistics.median(start.elapsed_time(end) for start, end in pairs) / repeats, 1)
        for name, pairs in spans.items()
    }
