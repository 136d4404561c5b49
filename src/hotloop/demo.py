"""`hotloop demo`: a small model of text that every Python has, and a sample of what it learnt."""

import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from safetensors.torch import load_file

from hotloop.checkpoint.huggingface import WEIGHTS
from hotloop.data.tokenizer import load_tokenizer
from hotloop.model.gpt2 import GPT2
from hotloop.model.parameters import Parameters
from hotloop.ops.twin import TwinOps
from hotloop.runtime.context import Context
from hotloop.training.loop import Run, train

_MODULES = ("argparse", "calendar", "difflib", "inspect", "pprint", "random", "shutil", "statistics", "textwrap")
_PROMPT = "The following"


def sample(model: GPT2, prompt: list[int], count: int, temperature: float, seed: int = 0) -> list[int]:
    """Continues `prompt` by `count` tokens, running the whole window again for each."""
    generator = torch.Generator().manual_seed(seed)
    ids = list(prompt)
    for _ in range(count):
        window = torch.tensor(ids[-model.config.context :])
        logits = model.logits(window, torch.arange(len(window)))[-1]
        ids.append(int((logits / temperature).softmax(0).multinomial(1, generator=generator)))
    return ids


def _continue_prompt(run: Run) -> str:
    config, ops = run.recipe.model, TwinOps(Context("cpu"), torch.float32)
    parameters = Parameters(config, ops)
    parameters.load({name.removeprefix("transformer."): value for name, value in load_file(run.out / WEIGHTS).items()})
    tokenizer = load_tokenizer(str(run.out), [])
    return tokenizer.decode(sample(GPT2(ops, config, parameters.weights()), tokenizer.encode(_PROMPT), 150, 0.7))


def demo(**options: Any) -> str:
    library = Path(sysconfig.get_path("stdlib"))
    texts = [(library / f"{name}.py").read_text(encoding="utf-8") for name in _MODULES] + sorted(set(topics.values()))
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "python.txt")
        data.write_text("\n".join(texts), encoding="utf-8")
        run = train(
            data,
            out=Path(folder, "run"),
            size="tiny",
            layers=3,
            context=64,
            batch_tokens=1024,
            **options,
        )
        return f"A sample from the model:\n\n{_continue_prompt(run)}"
