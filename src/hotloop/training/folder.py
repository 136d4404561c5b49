"""The run folder: a Hugging Face model, its metrics, and a record of how it was made."""

import json
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from hotloop.checkpoint.huggingface import write_description, write_weights
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.files import write_text
from hotloop.model.parameters import Parameters
from hotloop.training.recipe import Recipe

FORMAT_VERSION = 1


def check_unused(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise UserError(f"{path} is not an empty folder, and would be overwritten. Choose another --out, or remove it.")


class RunFolder:
    def __init__(self, path: Path, recipe: Recipe, tokenizer: Tokenizer) -> None:
        self.path, self._recipe = path, recipe
        path.mkdir(parents=True, exist_ok=True)
        # Created first and exclusively: of two runs that start on one folder, only one gets it.
        self._metrics = (path / "metrics.jsonl").open("x", buffering=1)
        write_description(path, recipe.model, tokenizer)
        self._writer = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._metrics.close()
        self._writer.shutdown()
        self._wait()

    def _wait(self) -> None:
        if self._writing:
            self._writing.result()

    def log(self, metrics: dict[str, Any]) -> None:
        """JSON has no NaN or infinity, so a figure that is not finite is written as null."""
        line = {name: value if value - value == 0 else None for name, value in metrics.items()}
        self._metrics.write(json.dumps(line) + "\n")

    def save(self, parameters: Parameters, step: int, val_loss: float | None, plan: dict[str, Any]) -> None:
        """Copies the weights as they are now, and writes them while training goes on."""
        self._wait()
        tensors = {name: view.to("cpu", copy=True) for name, view in parameters.named(parameters.master).items()}
        record = {"format": FORMAT_VERSION, "step": step, "val_loss": val_loss, "recipe": asdict(self._recipe), **plan}

        def write() -> None:
            write_weights(self.path, tensors, step)
            write_text(self.path / "hotloop.json", json.dumps(record, indent=2) + "\n")

        self._writing = self._writer.submit(write)
