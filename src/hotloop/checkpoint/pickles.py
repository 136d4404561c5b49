"""Reading what `torch.save` wrote, as data only."""

import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from hotloop.data.reading import reading
from hotloop.errors import UserError

_OLD = b"\x80\x02\x8a\x0a"
SIGNATURES = (b"PK\x03\x04", _OLD)  # how the files start: since PyTorch 1.6, and before


class Fields:
    """Takes the place of build-nanogpt's configuration class: it receives the fields, and has no code."""


def read_pickle(path: Path) -> Any:
    """PyTorch's restricted reader builds only tensors and containers, and never imports what a file names."""
    with reading(path), path.open("rb") as file:
        if file.read(4) == _OLD:
            raise UserError(
                f"{path} has the format from before PyTorch 1.6, which PyTorch no longer reads without running its "
                "code. Get the model as safetensors or, if you trust the file, load and save it again with PyTorch."
            )
    stand_ins: list[Any] = [(Fields, f"{module}.GPTConfig") for module in ("__main__", "train_gpt2")]
    try:
        with torch.serialization.safe_globals(stand_ins), warnings.catch_warnings(action="ignore"):
            return torch.load(path, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # damage shows as any class, and PyTorch's message advises running the file
        raise UserError(
            f"{path} is damaged, or holds more than tensors and plain values, and hotloop runs no code from a file. "
            "Copy it again, or save the weights alone."
        ) from error


def as_tensors(state: Any, path: Path) -> dict[str, Tensor]:
    """Checked to be a state dict."""
    if not isinstance(state, dict) or not all(isinstance(k, str) and isinstance(v, Tensor) for k, v in state.items()):
        raise UserError(f"{path} does not hold a model's weights by name. Restore it from the model's origin.")
    return {name: tensor.detach() for name, tensor in state.items()}
