"""What `hotloop.train` returns and the command prints: how the run went, and what to run next."""

import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hotloop.training.config_file import CONFIG
from hotloop.training.describing import describe_weights
from hotloop.training.recipe import Data, Recipe, opening
from hotloop.words import counted


@dataclass(frozen=True)
class Run:
    """A run that has ended, with all that it did before it was resumed."""

    out: Path
    recipe: Recipe = field(repr=False)
    steps: int
    tokens: int
    seconds: float
    loss: float  # of the last step
    saved_step: int  # whose weights `out` holds
    val_loss: float | None  # of those weights
    skipped: int  # steps that made no update
    stopped_by: Literal["patience", "callback"] | None  # if it ended before its last step
    rank: int = field(repr=False)  # of this process, under torchrun
    profile: str | None = field(repr=False)  # the table, if it was asked for
    prompt: tuple[str, ...] = field(repr=False)  # arguments of `hotloop generate` that suit the model

    def __str__(self) -> str:
        skipped = f" {self.skipped:,} of the steps were skipped." if self.skipped else ""
        early = {None: "", "patience": " It stopped early, by --patience.", "callback": " The callback stopped it."}
        return (
            f"Trained {counted(self.steps, 'step')} ({self.tokens:,} tokens) in {self.seconds:.1f} s, "
            f"at {self.tokens / self.seconds:,.0f} tokens/s. "
            f"The last loss was {self.loss:.4f}.{skipped}{early[self.stopped_by]}\n"
            f"{self.out} holds {describe_weights(self.saved_step, self.val_loss)}.\n\n"
            + (f"{self.profile}\n\n" if self.profile else "")
            + "\n".join(f"{purpose:<14}hotloop {shlex.join(words)}" for purpose, words in self._next().items())
        )

    def _repr_pretty_(self, printer: Any, _cycle: bool) -> None:
        """What IPython shows."""
        printer.text(str(self))

    def _next(self) -> dict[str, list[str]]:
        out = f"./{self.out}" if str(self.out).startswith("-") else str(self.out)
        commands = {"Try it:": ["generate", out, *self.prompt], "Serve it:": ["serve", out]}
        if (self.out / CONFIG).exists() and self.stopped_by != "patience":
            again = ["train", "--config", f"{out}/{CONFIG}"]
            longer = [*again, "--steps", str(2 * self.steps)]
            commands |= {"Resume it:": again} if self.stopped_by else {"Train longer:": longer}
        return commands


def suitable_prompt(data: Data, context: int) -> tuple[str, ...]:
    """A question for a model that learnt to answer. Otherwise the data's first words, which its tokenizer must know."""
    tokenizer = data.tokenizer
    if data.teaches_answers:
        return ("Who are you?",)
    text = tokenizer.decode([x for x in opening(data.training, min(24, context // 2)) if x != tokenizer.end_of_text])
    words = re.search(r"\w[\w ,:']*", text)
    return (" ".join(words[0].split()[:3]) if words else "", *data.generate_options)
