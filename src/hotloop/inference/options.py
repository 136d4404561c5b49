"""The options of loading, generating and evaluating."""

from dataclasses import dataclass
from typing import Any

from hotloop.data.options import FieldOptions, MarkerOptions
from hotloop.errors import UserError
from hotloop.options import Checked, DeviceOptions, count, option

MOST_STOPS, LONGEST_STOP = 16, 1000


@dataclass(frozen=True, kw_only=True)
class Loading(MarkerOptions, DeviceOptions):
    tokenizer: str | None = option("model", str, "a Hugging Face name or a path; default: the model's own")
    gelu: str | None = option("model", str, "default: the model's; exact for nanoGPT", choices=("tanh", "exact"))
    weight_bits: int | None = option("model", int, "8 rounds the blocks' matrices, to generate faster", choices=(8,))
    slots: int | None = option(
        "device", int, "texts that are generated at once; default: 64, or what fits", least=1, most=1024
    )


@dataclass(frozen=True, kw_only=True)
class Sampling(Checked):
    max_tokens: int = option("sampling", int, "default: 100. The model's context is a limit too", 100, least=0)
    temperature: float = option("sampling", float, "0 is greedy; default: 0.8", 0.8, least=0, most=1e30)
    top_k: int | None = option("sampling", int, "keep only the likeliest N tokens; default, or 0: all", least=0)
    top_p: float = option(
        "sampling", float, "keep the likeliest tokens up to this share; default: 1", 1.0, least=0, most=1
    )
    stop: Any = option("sampling", list, "end before this text; may be given again", (), repeated="TEXT")
    seed: int | None = option("sampling", int, "repeats a result; default: a new one each time")
    raw: bool = option("sampling", bool, "continue the prompt as it is, without the model's chat template", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        stops = self.stops
        if len(stops) > MOST_STOPS or not all(isinstance(x, str) and 0 < len(x) <= LONGEST_STOP for x in stops):
            raise UserError(f"--stop takes up to {MOST_STOPS} texts, each of 1 to {LONGEST_STOP:,} characters.")

    @property
    def stops(self) -> tuple[str, ...]:
        return tuple(self.stop) if isinstance(self.stop, list | tuple) else () if self.stop is None else (self.stop,)


@dataclass(frozen=True, kw_only=True)
class Evaluation(FieldOptions):
    task: str = option(
        "evaluation", str, "default: perplexity", "perplexity", choices=("perplexity", "lambada", "hellaswag")
    )
    limit: int | None = count("evaluation", "only the first N windows or examples")
    context: int | None = count("evaluation", "tokens that the model sees at once; default: the model's")
    stride: int | None = count("evaluation", "tokens from one window to the next; default: the context")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stride and self.task != "perplexity":
            raise UserError(f"--stride has no effect on {self.task}. Leave it out.")
