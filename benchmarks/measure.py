"""Runs a worker, and reads its figures from outside."""

import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measurement:
    first_step_seconds: float  # from the start of the process
    memory: dict[str, float]
    metrics: list[dict[str, Any]]

    @property
    def tokens_per_second(self) -> float:
        """Over the last two thirds of the run, by when the GPU has settled at its power limit."""
        first, last = self.metrics[len(self.metrics) // 3], self.metrics[-1]
        return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])


def measure(system: str, data: str, options: dict[str, Any], caches: Path | None = None) -> Measurement:
    """With `caches`, everything that is tokenised, compiled or tuned is kept there, instead of in the usual places."""
    names = ("HOTLOOP_CACHE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH") if caches else ()
    environment = os.environ | {name: f"{caches}/{name.lower()}" for name in names}
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run", "metrics.jsonl")
        command = [sys.executable, "-m", "benchmarks.worker", system, metrics.parent, data, json.dumps(options)]
        began = time.perf_counter()
        with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as worker:
            while worker.poll() is None and not (metrics.exists() and metrics.stat().st_size):
                time.sleep(0.02)
            first_step = time.perf_counter() - began
            output, _ = worker.communicate()
        if worker.returncode:
            raise SystemExit(f"{system} failed with {options}")
        lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    return Measurement(first_step, json.loads(output.splitlines()[-1]), lines)
