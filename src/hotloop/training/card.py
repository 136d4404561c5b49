"""The run folder's README.md: a model card for people, and for the Hugging Face Hub."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hotloop.data.hub import is_hub_name
from hotloop.data.sources import Paths, as_list
from hotloop.files import write_text
from hotloop.training.chart import CHART
from hotloop.training.describing import describe_weights

_MOST_NAMED = 5  # of the data's paths

_TEXT = """---
library_name: transformers
pipeline_tag: text-generation
tags: [gpt2, hotloop]
{base_model}---

# {name}

A GPT-2 that was {origin} on {data}, with hotloop. {behaviour}

{facts}

These are {weights}.

![Loss by step]({chart})

## Use

With this model's folder or name as `MODEL`:

```sh
hotloop generate MODEL {arguments}
```

```python
from transformers import pipeline

pipeline("text-generation", model="MODEL")({given}, max_new_tokens=20)
```

## Limits

What it writes may be false, and may repeat its training data word for word. No licence has been chosen for it here:
those of the data, and of any model that it started from, apply.

"""


@dataclass(frozen=True)
class Card:
    """Of a path it shows only the last part, since a card is made to be published."""

    data: Paths
    start: str | os.PathLike[str] | None  # the model that was fine-tuned
    chat: bool
    facts: Mapping[str, str]
    generate_options: tuple[str, ...] = ()

    def write(self, folder: Path, step: int, val_loss: float | None) -> None:
        """Unless the file that is there was written or changed by someone else."""
        path = folder / "README.md"
        if os.path.lexists(path):
            present = path.read_bytes().decode(errors="replace") if path.is_file() else ""
            if present != _sealed(present.rpartition("<!--")[0]):
                return
        write_text(path, _sealed(self._text(folder, step, val_loss)))

    def _text(self, folder: Path, step: int, val_loss: float | None) -> str:
        start, names = self.start and os.fspath(self.start), list(dict.fromkeys(map(_name, as_list(self.data))))
        published = bool(start and is_hub_name(start) and not Path(start).expanduser().exists())
        prompt = "Who are you?" if self.chat else "The"
        return _TEXT.format(
            base_model=f"base_model: {json.dumps(start)}\n" * published,
            name=_name(folder),
            origin=f"fine-tuned from {_literal(start) if published else _name(start)}" if start else "trained anew",
            data=", ".join(names[:_MOST_NAMED]) + " and more" * (len(names) > _MOST_NAMED),
            behaviour="It answers messages, in the format of its chat template." if self.chat else "It continues text.",
            facts="\n".join(f"- **{label}:** {text}" for label, text in self.facts.items()),
            weights=describe_weights(step, val_loss),
            chart=CHART,
            arguments=" ".join([f'"{prompt}"', *self.generate_options]),
            given=json.dumps([{"role": "user", "content": prompt}] if self.chat else prompt),
        )


def _sealed(text: str) -> str:
    digest = hashlib.sha256(text.encode()).hexdigest()[:16]
    return f"{text}<!-- hotloop keeps this file current until you edit it. {digest} -->\n"


def _name(path: str | Path) -> str:
    return _literal(Path(os.path.normpath(Path(path).expanduser().absolute())).name)


def _literal(text: str) -> str:
    """A code span, in which no character is markup."""
    line = "".join(character if character.isprintable() else " " for character in text)
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
