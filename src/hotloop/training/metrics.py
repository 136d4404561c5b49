"""`metrics.jsonl`: a line a step."""

import json
import math
from contextlib import suppress
from pathlib import Path

from hotloop.training.chart import Chart
from hotloop.training.checkpoints import Record


class Metrics:
    """The open file, and the chart of all that it holds."""

    def __init__(self, path: Path, step: int) -> None:
        """Lines after that of `step` are dropped, since those steps will be made again."""
        self.chart, end = Chart(), 0
        with path.open("a+b") as file:
            file.seek(0)
            while (line := file.readline()).endswith(b"\n"):
                with suppress(ValueError, TypeError, KeyError):  # not ours, or damaged: it stays
                    if (metrics := json.loads(line))["step"] > step:
                        break
                    self.chart.add(metrics)
                end += len(line)
            file.truncate(end)
        self._file = path.open("a", buffering=1)

    def add(self, metrics: Record) -> None:
        """JSON has no NaN or infinity, so a figure that is not finite is written as null."""
        self._file.write(json.dumps({name: x if math.isfinite(x) else None for name, x in metrics.items()}) + "\n")
        self.chart.add(metrics)

    def close(self) -> None:
        self._file.close()
