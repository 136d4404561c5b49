"""What the user sees during a run: a bar on a terminal or in a notebook, and a line now and then elsewhere."""

import logging
import sys
from typing import Any

from tqdm import tqdm

from hotloop.notes import in_notebook
from hotloop.runtime.device import Facts
from hotloop.training.parallel import Group
from hotloop.training.recipe import Recipe
from hotloop.training.resume import Standing

log = logging.getLogger("hotloop")

_SECONDS_BETWEEN_LINES = 10


class Progress:
    def __init__(self, recipe: Recipe, facts: Facts, group: Group, standing: Standing) -> None:
        self._recipe, self._peak_flops = recipe, (facts.peak_flops or 0) * group.size
        layout = "{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}"
        self._bar = tqdm(
            total=recipe.steps,
            initial=standing.step,
            bar_format=layout,
            disable=bool(group.rank) or not (in_notebook() or sys.stderr.isatty()),
            leave=False,
            dynamic_ncols=True,
        )
        self._last_line = -float(_SECONDS_BETWEEN_LINES)

    @property
    def is_heard(self) -> bool:
        return log.isEnabledFor(logging.INFO)

    def show(self, metrics: dict[str, Any]) -> None:
        step, seconds = metrics["step"], metrics["seconds"]
        speed = metrics["tokens"] / seconds
        text = f"loss {metrics['loss']:.4f}, {speed:,.0f} tokens/s"
        if self._peak_flops:
            text += f" ({speed * self._recipe.model.flops_per_token / self._peak_flops:.0%} of bf16 peak)"
        self._bar.set_postfix_str(text, refresh=False)
        self._bar.update()
        if "val_loss" in metrics or (self._bar.disable and seconds - self._last_line >= _SECONDS_BETWEEN_LINES):
            self._last_line = seconds
            left = tqdm.format_interval(seconds / step * (self._recipe.steps - step))
            validation = f", validation loss {metrics['val_loss']:.4f}" if "val_loss" in metrics else ""
            self.note(f"step {step}/{self._recipe.steps}: {text}, {left} left{validation}")

    def note(self, text: str, level: int = logging.INFO) -> None:
        with tqdm.external_write_mode(sys.stderr):
            log.log(level, text)

    def close(self) -> None:
        self._bar.close()
