"""Running a system in a process of its own, and reading its figures."""

import json
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import worker
from hotloop.data.sources import Paths
from hotloop.doctor import report
from hotloop.options import flag

_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(["benchmarks.worker", "torch._dynamo"])  # saves each run some seconds of importing


@dataclass(frozen=True)
class Measurement:
    metrics: list[dict[str, Any]]
    gib: float

    @property
    def tokens_per_second(self) -> float:
        """Over the last two thirds of the run, by when the GPU has settled at its power limit.

        The last step is left out. A host that waits for room in the launch queue sees each step late, but not that one.
        """
        first, last = self.metrics[len(self.metrics) // 3], self.metrics[-2]
        return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])

    @property
    def seconds(self) -> float:
        """From the end of the first step, so without compiling, to the end of the last."""
        return self.metrics[-1]["seconds"] - self.metrics[0]["seconds"]

    @property
    def losses(self) -> list[float]:
        return [math.nan if line["loss"] is None else line["loss"] for line in self.metrics]

    @property
    def val_loss(self) -> float:
        """The best, which is the one whose weights a run keeps."""
        return min(line["val_loss"] for line in self.metrics if "val_loss" in line)

    @property
    def skipped(self) -> int:
        return sum("skipped" in line for line in self.metrics)


class Contender:
    """A run in a process of its own. It compiles at once, beside others, but trains only when it is measured."""

    def __init__(self, system: str, data: Paths, options: dict[str, Any]) -> None:
        self._pipe, theirs = _PROCESSES.Pipe()
        self._process = _PROCESSES.Process(target=worker.run, args=(theirs, system, data, options), daemon=True)
        with theirs:
            self._process.start()

    def wait_until_ready(self) -> None:
        self._pipe.poll(None)

    def measure(self) -> Measurement:
        self._pipe.recv()
        self._pipe.send("go")
        result = Measurement(*self._pipe.recv())
        self._process.join()
        return result


def machine() -> str:
    with ProcessPoolExecutor(1, _PROCESSES) as process:
        return process.submit(report).result()


def command_line(*arguments: object, **options: Any) -> list[str]:
    flags = [flag(name) if value is True else f"{flag(name)}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "hotloop", *map(str, arguments), *flags]


def first_steps(
    data: str, options: dict[str, Any], steps: int, caches: str | None = None, torchrun: bool = False
) -> tuple[float, list[dict[str, Any]]]:
    """Runs the command until it has logged `steps`. Returns the seconds from its launch, and its metrics.

    Whatever is tokenised, compiled or tuned is kept in `caches`, if that is given.
    """
    names = ("HOTLOOP_CACHE", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH") if caches else ()
    environment = os.environ | {name: f"{caches}/{name.lower()}" for name in names}
    if torchrun:  # what it sets for one process
        environment |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    with tempfile.TemporaryDirectory() as out:
        metrics, began = Path(out, "metrics.jsonl"), time.perf_counter()
        command = command_line("train", data, out=out, **options)
        with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as process:
            while not (metrics.exists() and metrics.read_bytes().count(b"\n") >= steps):
                if process.poll() is not None:
                    raise SystemExit(f"{' '.join(command)} ended early")
                time.sleep(0.02)
            seconds = time.perf_counter() - began
            process.kill()
        return seconds, [json.loads(line) for line in metrics.read_text().splitlines()[:steps]]
