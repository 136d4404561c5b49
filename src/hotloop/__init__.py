"""Train, evaluate and serve GPT-2 on GPU kernels written in Python."""

import importlib
from typing import TYPE_CHECKING, Any

from hotloop.errors import DeviceError, TensorError, UserError

if TYPE_CHECKING:
    from hotloop import functional
    from hotloop.graphing.calls import graphed
    from hotloop.inference.model import Model, load
    from hotloop.preparing import prepare
    from hotloop.runtime.context import Context
    from hotloop.training.run import train
    from hotloop.training.summary import Run

__version__ = "0.1.0"
__all__ = [
    "Context",
    "DeviceError",
    "Model",
    "Run",
    "TensorError",
    "UserError",
    "functional",
    "graphed",
    "load",
    "prepare",
    "train",
]

# Imported on first use: PyTorch takes seconds to load, and `hotloop --help` does not need it.
_HOMES = {
    "Context": "runtime.context",
    "Model": "inference.model",
    "Run": "training.summary",
    "graphed": "graphing.calls",
    "load": "inference.model",
    "prepare": "preparing",
    "train": "training.run",
}


def __getattr__(name: str) -> Any:
    if name == "functional":
        return importlib.import_module("hotloop.functional")
    if name not in _HOMES:
        raise AttributeError(f"module 'hotloop' has no attribute '{name}'")
    return getattr(importlib.import_module(f"hotloop.{_HOMES[name]}"), name)
