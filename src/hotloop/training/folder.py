"""The run folder: a Hugging Face model, its metrics, its checkpoints, and a record of how it was made."""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple, Self

from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from hotloop.checkpoint.huggingface import WEIGHTS, write_description, write_weights
from hotloop.data.sources import RUN_RECORD
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.files import sync, write_text
from hotloop.model.config import ModelConfig
from hotloop.training.card import Card
from hotloop.training.chart import CHART, Chart
from hotloop.training.checkpoints import FORMAT_VERSION, KEPT, Checkpoints, Files, Record, check_format
from hotloop.training.config_file import CONFIG
from hotloop.training.metrics import Metrics

log = logging.getLogger("hotloop")

SECONDS_BETWEEN_WRITES = 60  # writing the weights takes far longer than a step
SECONDS_BETWEEN_CHARTS = 10
_METRICS, _LOCK = "metrics.jsonl", ".lock"
_LEFT_BY_A_KILL = ".*.partial", ".tmp??????"  # the second is safetensors' own


class Kept(NamedTuple):
    """Which weights the folder holds."""

    step: int = 0
    val_loss: float | None = None


class Papers(NamedTuple):
    """What describes a run, and does not change while it trains."""

    record: Record
    model: ModelConfig
    tokenizer: Tokenizer
    config: str
    card: Card


class RunFolder:
    """A new one is not made until a step has finished, so a run that dies before then is not in the next one's way.

    All that is slow to write is written by one thread, in order, except that another starts on a checkpoint at once.
    Until `wait`, they read the tensors that they were given.
    """

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints, self.kept = path, Checkpoints(path / "checkpoints"), Kept()
        self._record: Record = {}
        self._closing, self._lock = ExitStack(), FileLock(path / _LOCK, thread_local=False)
        self._metrics: Metrics | None = None
        self._card: Card | None = None
        self._writer, self._checkpointer = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
        self._writing: list[Future[None]] = []
        self._saving: Future[None] | None = None
        self._written_at = self._drawn_at = time.monotonic()
        self._unwritten: Callable[[], None] | None = None
        self._undrawn: Chart | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._closing, self._checkpointer, self._writer:
            self._write_weights()
            self._draw()
            self.wait()

    def inspect(self) -> Record | None:
        """The record of the run that is there, whose folder is then held. Refuses one that holds anything else."""
        nearest = next(place for place in (self.path, *self.path.parents) if os.path.lexists(place))
        used = self.path.is_dir() and bool((self.path / RUN_RECORD).exists() or self.checkpoints.present())
        if nearest == self.path and not used:
            self._check_empty()
        try:
            tempfile.TemporaryFile(dir=nearest).close()
        except OSError as error:
            raise UserError(f"Cannot write in {nearest}: {error.strerror}. Choose another --out.") from error
        if not used:
            return None
        self._hold()
        self._record, self.kept = self._read_record(), self._read_kept()
        return {name: self._record.get(name) for name in ("identity", "checkpointed", "wandb_id")}

    def _read_record(self) -> Record:
        with suppress(OSError, ValueError, TypeError, KeyError):
            record = check_format(json.loads((self.path / RUN_RECORD).read_bytes()), self.path)
            if {"options", "contents"} <= set(record["identity"]) and "checkpointed" in record:
                return record
        if self.checkpoints.latest is None:
            raise UserError(f"{self.path / RUN_RECORD} is missing or damaged. Restore it, or choose another --out.")
        return {"identity": self.checkpoints.latest["identity"], "checkpointed": True}

    def _read_kept(self) -> Kept:
        """The weights' file is the authority on itself: it may be newer than any record."""
        try:
            with safe_open(self.path / WEIGHTS, "pt") as weights:
                return Kept(*(json.loads((weights.metadata() or {})[name]) for name in Kept._fields))
        except (KeyError, ValueError) as error:
            raise UserError(
                f"{self.path / WEIGHTS} was saved by another program. Move it away, or choose another --out."
            ) from error
        except (FileNotFoundError, SafetensorError):
            if self._record.get("step"):
                log.warning(f"{self.path / WEIGHTS} is missing or damaged. The weights from here on take its place.")
            return Kept()

    def _check_empty(self) -> None:
        ours = (_LOCK, *_LEFT_BY_A_KILL)
        if not self.path.is_dir() or not all(any(map(file.match, ours)) for file in self.path.iterdir()):
            raise UserError(f"{self.path} is not an empty folder, and would be overwritten. Choose another --out.")

    def _hold(self) -> None:
        try:
            self._closing.enter_context(self._lock.acquire(blocking=False))
        except Timeout as error:
            raise UserError(
                f"Another process is training into {self.path}. Stop it, or choose another --out."
            ) from error

    def check_room(self, model: int, checkpoint: int, checkpoints: int) -> None:
        """In bytes, and how many will be made. Each file is written beside the one that it replaces."""
        replaced = [self.path / WEIGHTS, *self.checkpoints.folder.rglob("*.safetensors")]
        needed = 2 * model + min(KEPT, checkpoints + len(self.checkpoints.present())) * checkpoint
        needed -= sum(file.stat().st_size for file in replaced if file.exists())
        free = shutil.disk_usage(next(place for place in (self.path, *self.path.parents) if place.exists())).free
        if needed > free:
            raise UserError(
                f"The weights and checkpoints need {needed / 2**30:,.1f} GiB more in {self.path}, and its disk has "
                f"{free / 2**30:,.1f} free. Make room, or choose an --out on another disk."
            )

    def begin(self, papers: Papers, step: int) -> None:
        """Takes the folder for a run that goes on after `step`."""
        if not self._record:
            self.path.mkdir(parents=True, exist_ok=True)
            self._hold()
            self._check_empty()
        for pattern in _LEFT_BY_A_KILL:
            for left in self.path.glob(pattern):
                left.unlink()
        self._note({"checkpointed": False} | self._record | papers.record | self.kept._asdict())
        write_description(self.path, papers.model, papers.tokenizer)
        write_text(self.path / CONFIG, papers.config)
        self._metrics = self._closing.enter_context(closing(Metrics(self.path / _METRICS, step)))
        self._card = papers.card
        if self.kept.step:
            papers.card.write(self.path, *self.kept)

    def _note(self, changes: Record) -> None:
        self._record = {"format": FORMAT_VERSION} | self._record | changes
        write_text(self.path / RUN_RECORD, json.dumps(self._record, indent=2) + "\n")

    def wait(self, block: bool = True) -> None:
        """Raises what writing met."""
        while self._writing and (block or self._writing[0].done()):
            self._writing.pop(0).result()

    def log(self, metrics: Record) -> None:
        assert self._metrics
        self._metrics.add(metrics)
        self._undrawn = self._metrics.chart
        if time.monotonic() - self._drawn_at >= SECONDS_BETWEEN_CHARTS:
            self._draw()
        self.wait(block=False)
        if time.monotonic() - self._written_at >= SECONDS_BETWEEN_WRITES:
            self._write_weights()

    def release_weights(self) -> None:
        """Call it before changing the tensors that `keep` was given. A copy that is cut short must not be written."""
        self.wait()
        self._unwritten = None

    def keep(self, weights: Mapping[str, Tensor], kept: Kept, now: bool) -> None:
        """Unless `now`, they are written when that is due, before a checkpoint, or at the end."""

        def write() -> None:
            write_weights(self.path, weights, *kept)
            self._note(kept._asdict())
            assert self._card
            self._card.write(self.path, *kept)

        self.kept, self._unwritten = kept, write
        if now:
            self._write_weights()

    def _write_weights(self) -> None:
        if self._unwritten:
            self._writing.append(self._writer.submit(self._unwritten))
            self._unwritten, self._written_at = None, time.monotonic()

    def _draw(self) -> None:
        if self._undrawn:
            self._writing.append(self._writer.submit(write_text, self.path / CHART, self._undrawn.svg()))
            self._undrawn, self._drawn_at = None, time.monotonic()

    def release_state(self) -> None:
        """Call it before changing the tensors that `save` was given."""
        if self._saving:
            self._saving.result()

    def save(self, step: int, record: Record, files: Files) -> None:
        """A checkpoint. Resuming will not make the weights and metrics before it again, so those come first."""
        self._write_weights()
        earlier = list(self._writing)

        def finish_earlier() -> None:
            for each in earlier:
                each.result()
            sync(self.path / _METRICS)

        def note() -> None:
            for each in *earlier, written:  # the first failure is the one to report
                each.result()
            self._note({"checkpointed": True})

        written = self._checkpointer.submit(self.checkpoints.write, step, record, files, finish_earlier)
        self._saving = self._writer.submit(note)
        self._writing.append(self._saving)
        self._draw()
