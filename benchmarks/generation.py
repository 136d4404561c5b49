"""Tokens per second of generating and evaluating, through `hotloop.load`, with text decoding included.

    python -m benchmarks.generation TEXT [--model NAME] [--cases NAME...] [--peer transformers|compiled]

A size as the model, such as 1558m, gives random weights.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import hotloop
from benchmarks.inference_peers import PEERS
from hotloop.checkpoint.huggingface import write_description, write_weights
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.model.config import ModelConfig
from hotloop.model.layout import parameter_shapes
from hotloop.training.options import SIZES


class Case(NamedTuple):
    texts: int
    prompt: int = 128
    new: int = 256
    top_p: float | None = None  # None is greedy


CASES = {
    "batch-1": Case(1),
    "batch-8": Case(8),
    "batch-64": Case(64),
    "top-p": Case(1, top_p=0.9),
    "context-1000": Case(1, prompt=768),
    "evaluation": Case(0),
}


def write_random_model(
    folder: Path, size: str, tokenizer: str, device: str | None = None, dtype: torch.dtype = torch.bfloat16
) -> Path:
    """End-of-text gets a row of zeros, and so is hardly ever picked."""
    config, place = ModelConfig(*SIZES[size], vocabulary=50257), hotloop.Context(device).device
    weights = {
        name: (torch.randn(shape, device=place) * 0.02 + (len(shape) == 1 and "weight" in name)).to(dtype).cpu()
        for name, shape in parameter_shapes(config).items()
    }
    weights["wte.weight"][-1] = 0
    write_description(folder, config, load_tokenizer(tokenizer, []))
    write_weights(folder, weights, step=0)
    return folder


def rate(work: Callable[[], int], rounds: int) -> float:
    """The median of several rounds, after one that prepares. `work` returns its tokens."""
    rates = []
    for _ in range(1 + rounds):
        began = time.perf_counter()
        rates.append(work() / (time.perf_counter() - began))
    return statistics.median(rates[1:])


def ours(model: hotloop.Model, case: Case, text: Path, prompts: list[list[int]], windows: int) -> int:
    if not case.texts:
        return model.evaluate(text, limit=windows)["tokens"]
    options = {"temperature": 1.0, "top_p": case.top_p, "seed": 0} if case.top_p else {"temperature": 0}
    return sum(len(each.tokens) for each in model.complete(prompts, max_tokens=case.new, **options))


@torch.no_grad()
def theirs(peer: Any, decode: Callable[[list[int]], str], case: Case, ids: torch.Tensor) -> int:
    if not case.texts:
        peer.loss(ids).item()
        return ids.numel()
    return sum(len(row) for row in peer.generate(ids, case.new, case.top_p).tolist() if decode(row))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="124m")
    parser.add_argument("--tokenizer", default="gpt2", help="for random weights")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--windows", type=int, default=256, help="to evaluate; default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--weight-bits", type=int)
    parser.add_argument("--peer", choices=PEERS, help="to time beside hotloop")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        name = arguments.model
        name = write_random_model(Path(folder), name, arguments.tokenizer) if name in SIZES else name
        model, device = hotloop.load(name, weight_bits=arguments.weight_bits), hotloop.Context().device
        dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
        peer = PEERS[arguments.peer](name, device, dtype) if arguments.peer else None
    ids = model.tokenizer.encode(arguments.text.read_text(encoding="utf-8"))

    print(f"{'case':<14}{'hotloop':>12}" + f"{arguments.peer!s:>14}{'ratio':>8}" * bool(peer))
    for label in arguments.cases:
        case = CASES[label]
        count, length = (case.texts, case.prompt) if case.texts else (arguments.windows, model.config.context)
        prompts = [ids[index * length :][:length] for index in range(count)]
        speed = rate(partial(ours, model, case, arguments.text, prompts, arguments.windows), arguments.rounds)
        work = partial(theirs, peer, model.tokenizer.decode, case, torch.tensor(prompts, device=device))
        other = rate(work, arguments.rounds) if peer else None
        print(f"{label:<14}{speed:12,.1f}" + (f"{other:14,.1f}{speed / other:8.2f}" if other else ""), flush=True)


if __name__ == "__main__":
    main()
