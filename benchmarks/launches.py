"""What a CUDA graph saves: the same kernels launched from Python, and replayed.

python -m benchmarks.launches [--tokenizer NAME]
"""

import argparse
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

import hotloop
from benchmarks.generation import write_random_model
from benchmarks.library import from_python
from hotloop import functional
from hotloop.data.batches import Batch
from hotloop.model.config import ModelConfig
from hotloop.model.parameters import Parameters
from hotloop.ops.fused import FusedOps
from hotloop.training.optimizer import Optimizer
from hotloop.training.options import SIZES
from hotloop.training.step import Step

_NEW_TOKENS = 64


def show(name: str, plain: float, graph: float) -> None:
    print(f"{name:<52}{plain:10,.1f}{graph:10,.1f}{plain / graph:8.2f}", flush=True)


def attention(length: int) -> None:
    """Forward, not causal. The inputs stay in place; each replay's result is copied out."""
    q, k, v = torch.randn(3, 1, 32, length, 128, dtype=torch.bfloat16, device="cuda")
    ways = {
        "three steps in PyTorch": lambda: (q @ k.mT * 128**-0.5).softmax(3) @ v,
        "three steps": lambda: functional.attention(q, k, v, need_weights=True)[0],
        "fused": lambda: functional.attention(q, k, v),
    }
    for name, work in ways.items():
        show(f"Attention, length {length:,}, {name}", *from_python([work, hotloop.graphed(work)], 100))


def training_step(tokens: int) -> float:
    config = ModelConfig(*SIZES["124m"], vocabulary=50257)
    ids = np.random.default_rng(0).integers(config.vocabulary, size=tokens + 1)
    batch = Batch(np.stack([ids[:-1], np.arange(tokens) % config.context, ids[1:]]).astype(np.int32), tokens)
    with hotloop.Context() as context:
        parameters = Parameters(config, FusedOps(context), one_pass=True)
        parameters.initialise(seed=0)
        step = Step(Optimizer(parameters, 0.1, 1.0, False), tokens, tokens)
        return from_python([partial(step.train, batch, 1e-4)], 4)[0]


def decoding_step(folder: Path) -> float:
    model = hotloop.load(folder, slots=1)
    return from_python([partial(model.complete, [[1]], max_tokens=_NEW_TOKENS, temperature=0)], 1)[0] / _NEW_TOKENS


def without_and_with(measure: Callable[[], float]) -> list[float]:
    """`--no-graph` would also wait for each kernel, which flatters the graph."""
    times = []
    for arrangement in patch.object(hotloop.Context, "graph", lambda _, work: work), nullcontext():
        with arrangement:
            times.append(measure())
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="gpt2")
    arguments = parser.parse_args()
    print(f"{'Microseconds':<52}{'launched':>10}{'graph':>10}{'gain':>8}")
    for length in 1024, 64:
        attention(length)
    for tokens in 32768, 4096:
        show(f"Training step, 124M, {tokens:,} tokens", *without_and_with(partial(training_step, tokens)))
    with tempfile.TemporaryDirectory() as folder:
        model = write_random_model(Path(folder), "124m", arguments.tokenizer)
        show("Decoding step, 124M, one text", *without_and_with(partial(decoding_step, model)))


if __name__ == "__main__":
    main()
