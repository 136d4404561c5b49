"""The run folder: a Hugging Face model, its metrics, and a record of how it was made."""

import json
import os
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self, TextIO

import torch
from torch import Tensor

from hotloop.checkpoint.huggingface import write_description, write_weights
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.files import write_text
from hotloop.model.parameters import Parameters
from hotloop.training.recipe import Recipe

FORMAT_VERSION = 1
SECONDS_BETWEEN_WRITES = 60  # writing the weights takes far longer than a step


def _occupied(path: Path) -> UserError:
    return UserError(f"{path} is not an empty folder, and would be overwritten. Choose another --out, or remove it.")


def check_usable(path: Path) -> None:
    """Refuses a folder that holds something or cannot be written. Leaves no trace."""
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if nearest == path and (not path.is_dir() or any(path.iterdir())):
        raise _occupied(path)
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UserError(f"Cannot write in {nearest}: {error.strerror}. Choose another --out.") from error


class RunFolder:
    """Writes nothing until a step has finished, so a run that dies before then is not in the next one's way."""

    def __init__(self, path: Path, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self.path, self._recipe, self._tokenizer = path, recipe, tokenizer
        self._metrics: TextIO | None = None
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None
        self._written_at = time.monotonic()
        self._copy: Tensor | None = None  # of the masters, on the host
        self._unwritten: tuple[dict[str, Tensor], dict[str, Any]] | None = None  # its views, and their record

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._write()
        self._writer.shutdown()
        if self._metrics:
            self._metrics.close()
        self._wait()

    def _claim(self) -> TextIO:
        """The metrics file. It is created first and exclusively: of two runs on one folder, only one gets it."""
        if self._metrics is None:
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self._metrics = (self.path / "metrics.jsonl").open("x", buffering=1)
            except FileExistsError as error:
                raise _occupied(self.path) from error
        return self._metrics

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def log(self, metrics: dict[str, Any]) -> None:
        """JSON has no NaN or infinity, so a figure that is not finite is written as null."""
        line = {name: value if value - value == 0 else None for name, value in metrics.items()}
        self._claim().write(json.dumps(line) + "\n")
        if self.write_is_due:
            self._write()

    @property
    def write_is_due(self) -> bool:
        return time.monotonic() - self._written_at >= SECONDS_BETWEEN_WRITES

    def keep(self, parameters: Parameters, step: int, val_loss: float | None, plan: dict[str, Any]) -> None:
        """Copies the weights as they are now. They are written in the background when that is due, or at the end."""
        self._claim()
        self._wait()
        self._unwritten = None  # a copy that is cut short must not be written
        master = parameters.master
        if self._copy is None:  # into pinned memory, a copy takes about as long as a small step
            self._copy = torch.empty_like(master, device="cpu", pin_memory=master.is_cuda)
        record = {"format": FORMAT_VERSION, "step": step, "val_loss": val_loss, "recipe": asdict(self._recipe)}
        self._unwritten = parameters.named(self._copy.copy_(master)), record | plan

    def _write(self) -> None:
        if self._unwritten is None:
            return
        (weights, record), first = self._unwritten, self._writing is None

        def write() -> None:
            if first:
                write_description(self.path, self._recipe.model, self._tokenizer)
            write_weights(self.path, weights, record["step"])
            write_text(self.path / "hotloop.json", json.dumps(record, indent=2) + "\n")

        self._unwritten, self._written_at, self._writing = None, time.monotonic(), self._writer.submit(write)
