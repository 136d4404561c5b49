"""The options of `hotloop train`, `hotloop.train` and `hotloop tune`."""

import os
from dataclasses import dataclass, fields
from typing import Any, Self

from hotloop.data.options import FieldOptions, MarkerOptions
from hotloop.errors import UserError
from hotloop.options import DeviceOptions, count, option

# Layers, heads, width, context.
SIZES = {
    "tiny": (4, 4, 128, 256),
    "124m": (12, 12, 768, 1024),
    "350m": (24, 16, 1024, 1024),
    "774m": (36, 20, 1280, 1024),
    "1558m": (48, 25, 1600, 1024),
}


@dataclass(frozen=True, kw_only=True)
class Options(MarkerOptions, FieldOptions, DeviceOptions):
    """None leaves a choice to hotloop, which prints what it chose."""

    from_: Any = option("model", str, "fine-tune this model; default: train a new one", metavar="MODEL")
    size: str | None = option("model", str, "default: 124m from 100 MB of data on, tiny below", choices=tuple(SIZES))
    layers: int | None = option("model", int, "overrides the size's", least=1, below=1024)
    heads: int | None = count("model", "overrides the size's")
    width: int | None = count("model", "overrides the size's")
    context: int | None = count("model", "tokens that the model sees at once; default: --from's, 1024, or 256 for tiny")
    gelu: str | None = option("model", str, "default: --from's, or tanh, as released", choices=("tanh", "exact"))
    bias: bool | None = option("model", bool, "biases in the linear layers and norms; default: --from's, or on")
    dropout: float | None = option("model", float, "default: --from's, or 0", least=0, below=1)

    tokenizer: str | None = option(
        "data",
        str,
        "a Hugging Face name, a path, bytes, chars or bpe:N; default: the model's or the data's, "
        "else gpt2, and bpe:2048 for tiny on text",
    )
    add_token: Any = option("data", list, "give this text a token of its own; may be given again", repeated="TEXT")
    val: Any = option("data", list, "validation data, or 'none'; default: the files named val, or 5%% of DATA")

    steps: int | None = count(
        "training", "default: 20 tokens a parameter, but at most 8 epochs; with --from, 1 to 3 epochs"
    )
    epochs: float | None = option("training", float, "passes over the data, instead of --steps", above=0)
    batch_tokens: int | None = count("training", "tokens in one step; default: 1024 to 524288, by the data's size")
    micro_batch_tokens: int | None = count("training", "tokens in one pass; default: what fits in memory")
    optimizer: str | None = option(
        "training",
        str,
        "default: muon, unless a step is too small for it to pay; with --from, adamw",
        choices=("adamw", "muon"),
    )
    lr: float | None = option(
        "training", float, "AdamW's peak rate (with Muon, for embeddings and vectors); default: by the width", least=0
    )
    muon_lr: float | None = option("training", float, "Muon's peak rate; default: 0.02", least=0)
    warmup_steps: int | None = option("training", int, "default: 5%% of the steps, at most 700", least=0)
    weight_decay: float = option("training", float, "on matrices and embeddings; default: 0.1", 0.1, least=0)
    clip: float = option("training", float, "the largest gradient norm; default: 1", 1.0, above=0)
    val_every: int | None = count(
        "training", "steps between validations; default: a tenth of the run, 50 (--from: 10) to 1000"
    )
    patience: int | None = count("training", "stop after N validations without a new best; default: never")
    save_every: int | None = count("training", "steps between checkpoints; default: one every five minutes")
    seed: int = option(
        "training", int, "for the weights, the data order and dropout; default: 0", 0, least=0, below=2**63
    )

    recompute: bool | None = option(
        "device", bool, "compute activations again in backward; default: if memory needs it"
    )
    offload: bool | None = option("device", bool, "keep the optimizer's state on the host; default: if memory needs it")

    tensorboard: bool = option("reports", bool, "also write each step's metrics to DIR/tensorboard", False)
    wandb: str | None = option("reports", str, "also send them to this Weights & Biases project", metavar="PROJECT")
    profile: bool = option("reports", bool, "after the run, show where a step's time goes", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.muon_lr is not None and self.optimizer == "adamw":
            raise UserError("--muon-lr has no effect on AdamW. Leave out --optimizer adamw, or use --lr.")
        if self.steps and self.epochs:
            raise UserError("--steps and --epochs both set the run's length. Give one of them.")
        if not all(isinstance(token, str) and token.strip() for token in self.added_tokens):
            raise UserError("--add-token takes a text that is not blank, or in Python a list of them.")
        if not isinstance(self.wandb, str | None):
            raise UserError(f"--wandb must be the name of a project, not {self.wandb!r}.")
        if self.from_ is not None and not isinstance(self.from_, str | os.PathLike):
            raise UserError(f"--from must be a model's name or path, not {type(self.from_).__name__}.")

    @classmethod
    def of(cls, keywords: dict[str, Any]) -> Self:
        """`from` is a word of Python's, and so is also spelt `from_`."""
        return super().of({"from_" if name == "from" else name: value for name, value in keywords.items()})

    def given(self) -> dict[str, Any]:
        """Those that are not at their defaults."""
        return {x.name: getattr(self, x.name) for x in fields(self) if getattr(self, x.name) != x.default}

    @property
    def added_tokens(self) -> list[str]:
        given = self.add_token
        return list(given) if isinstance(given, list | tuple) else [] if given is None else [given]


@dataclass(frozen=True, kw_only=True)
class Tuning(Options):
    vocabulary: int | None = count("model", "the number of tokens, instead of --tokenizer")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.vocabulary and (self.tokenizer or self.from_ is not None):
            raise UserError("A model or a tokenizer has its own vocabulary. Leave out --vocabulary.")
