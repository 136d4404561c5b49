"""`hotloop demo`: a small model of text that every Python has, and a sample of what it learnt."""

import sysconfig
import tempfile
from operator import add
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from hotloop.inference.model import load
from hotloop.training.run import train

_MODULES = ("argparse", "calendar", "difflib", "inspect", "pprint", "random", "shutil", "statistics", "textwrap")
_PROMPTS = ("The following", "def ", "A class")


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
        model = load(run.out, device="cpu")
        samples = model.generate(list(_PROMPTS), max_tokens=60, temperature=0.7, seed=0)
        return "A sample from the model:\n\n" + "\n\n".join(map(add, _PROMPTS, samples))
