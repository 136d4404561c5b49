"""Train, evaluate and serve GPT-2 on GPU kernels written in Python."""

import importlib
from typing import TYPE_CHECKING, Any

from hotloop.errors import DeviceError, UserError

if TYPE_CHECKING:
    from hotloop.inference.model import Model, load
    from hotloop.preparing import prepare
    from hotloop.runtime.context import Context
    from hotloop.training.run import Run, train

__all__ = ["Context", "DeviceError", "Model", "Run", "UserError", "load", "prepare", "train"]

# Imported on first use: PyTorch takes seconds to load, and `hotloop --help` does not need it.
_HOMES = {
    "Context": "runtime.context",
    "Model": "inference.model",
    "Run": "training.run",
    "load": "inference.model",
    "prepare": "preparing",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hotloop' has no attribute '{name}'")
    return getattr(importlib.import_module(f"hotloop.{_HOMES[name]}"), name)
