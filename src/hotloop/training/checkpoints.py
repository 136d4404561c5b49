"""Checkpoints on disk: a folder each, which appears whole or not at all, with checksums to notice later damage."""

import hashlib
import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from hotloop.checkpoint.huggingface import save_tensors
from hotloop.errors import UserError
from hotloop.files import sync

log = logging.getLogger("hotloop")

FORMAT_VERSION = 1
KEPT = 2
_RECORD, _SUMS = "state.json", "SHA256SUMS"

Record = dict[str, Any]
Files = Mapping[str, Mapping[str, Tensor]]


def check_format(record: Record, path: Path) -> Record:
    if record["format"] > FORMAT_VERSION:
        raise UserError(f"{path} was written by a newer hotloop. Upgrade hotloop, or choose another --out.")
    return record


def _sums(folder: Path) -> str:
    """As `sha256sum` prints them."""

    def line(path: Path) -> str:
        with path.open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {path.name}\n"

    with ThreadPoolExecutor() as threads:
        return "".join(threads.map(line, [folder / _RECORD, *sorted(folder.glob("[!.]*.safetensors"))]))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._whole: list[Path] = []  # as far as is known, the latest last

    def present(self) -> list[Path]:
        """Whole or not, the latest last."""
        found = (path for path in self.folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name))
        return sorted(found, key=lambda path: int(path.name.removeprefix("step-")))

    @cached_property
    def latest(self) -> Record | None:
        """The record of the last whole one that was there before any was written."""
        for path in reversed(self.present()):
            try:
                whole = (path / _SUMS).read_bytes() == _sums(path).encode()
            except OSError:
                whole = False
            if whole:
                self._whole = [path]
                return check_format(json.loads((path / _RECORD).read_bytes()), path)
            log.warning(f"{path} is damaged, and is passed over.")
        return None

    def tensors(self, name: str) -> dict[str, Tensor]:
        """Mapped from one file of the checkpoint that `latest` found."""
        return load_file(self._whole[-1] / f"{name}.safetensors")

    def write(self, step: int, record: Record, files: Files, before_it_counts: Callable[[], None]) -> None:
        """Older ones are removed once this one is safely there. Only on a tight disk does one of two go first."""
        path, aside = self.folder / f"step-{step:07d}", self.folder / ".partial"
        shutil.rmtree(aside, ignore_errors=True)
        aside.mkdir(parents=True)
        sizes = [sum(x.nbytes for x in file.values()) for file in files.values()]
        if shutil.disk_usage(aside).free < 1.01 * (sum(sizes) + max(sizes)):  # the model may be written meanwhile
            self._prune(KEPT - 1)
        try:
            (aside / _RECORD).write_text(json.dumps({"format": FORMAT_VERSION} | record, indent=1))
            with ThreadPoolExecutor() as threads:
                list(threads.map(lambda name: save_tensors(files[name], aside / f"{name}.safetensors"), files))
                syncing = threads.map(sync, list(aside.iterdir()))
                (aside / _SUMS).write_text(_sums(aside))
                list(syncing)
            sync(aside / _SUMS, aside)
            before_it_counts()
            shutil.rmtree(path, ignore_errors=True)  # a damaged one
            aside.rename(path)
        finally:
            shutil.rmtree(aside, ignore_errors=True)
        sync(self.folder)
        self._whole.append(path)
        self._prune(KEPT)

    def _prune(self, kept: int) -> None:
        self._whole = self._whole[-kept:]
        for old in set(self.present()) - set(self._whole):
            shutil.rmtree(old)
