"""The options of `hotloop train` and `hotloop.train`, declared once. Imports nothing heavy, to keep --help quick."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from hotloop.errors import UserError

# Layers, heads, width, context.
SIZES = {
    "tiny": (4, 4, 128, 256),
    "124m": (12, 12, 768, 1024),
    "350m": (24, 16, 1024, 1024),
    "774m": (36, 20, 1280, 1024),
    "1558m": (48, 25, 1600, 1024),
}


def _option(group: str, kind: type, text: str, default: Any = None, **rules: Any) -> Any:
    """`rules`: `choices`, or the bounds `least`, `above` and `below`."""
    return field(default=default, metadata={"group": group, "kind": kind, "help": text, **rules})


def _count(group: str, text: str) -> Any:
    return _option(group, int, text, least=1, below=2**31)


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to hotloop, which prints what it chose."""

    size: str | None = _option("model", str, "default: 124m from 100 MB of data on, tiny below", choices=tuple(SIZES))
    layers: int | None = _option("model", int, "overrides the size's", least=1, below=1024)
    heads: int | None = _count("model", "overrides the size's")
    width: int | None = _count("model", "overrides the size's")
    context: int | None = _count("model", "tokens that the model sees at once; default: 1024, and 256 for tiny")
    gelu: str = _option("model", str, "default: tanh, as released", "tanh", choices=("tanh", "exact"))
    bias: bool = _option("model", bool, "biases in the linear layers and norms; default: on", True)
    dropout: float = _option("model", float, "default: 0", 0.0, least=0, below=1)

    tokenizer: str | None = _option(
        "data", str, "a Hugging Face name, a path, bytes, chars or bpe:N; default: gpt2, and bpe:2048 for tiny on text"
    )
    val: Any = _option("data", list, "validation data, or 'none'; default: the last 5%% of DATA, at most 1M tokens")

    steps: int | None = _count("training", "default: 20 tokens a parameter, but at most 8 epochs")
    epochs: float | None = _option("training", float, "passes over the data, instead of --steps", above=0)
    batch_tokens: int | None = _count("training", "tokens in one step; default: 4096 to 524288, by the data's size")
    micro_batch_tokens: int | None = _count("training", "tokens in one pass; default: what fits in memory")
    optimizer: str = _option(
        "training", str, "for the blocks' matrices; default: muon", "muon", choices=("adamw", "muon")
    )
    lr: float | None = _option("training", float, "AdamW's peak rate; default: by the width and optimizer", least=0)
    muon_lr: float | None = _option("training", float, "Muon's peak rate; default: 0.01", least=0)
    warmup_steps: int | None = _option("training", int, "default: 5%% of the steps, at most 700", least=0)
    weight_decay: float = _option("training", float, "on matrices and embeddings; default: 0.1", 0.1, least=0)
    clip: float = _option("training", float, "the largest gradient norm; default: 1", 1.0, above=0)
    val_every: int | None = _count("training", "steps between validations; default: a tenth of the run, 50 to 1000")
    seed: int = _option(
        "training", int, "for the weights, the data order and dropout; default: 0", 0, least=0, below=2**63
    )

    device: str | None = _option("device", str, "cpu, cuda or cuda:N; default: the GPU if there is one")
    precision: str | None = _option(
        "device", str, "default: bf16 on a GPU that has it, else fp32", choices=("fp32", "bf16", "fp16", "fp8")
    )
    backend: str = _option(
        "device",
        str,
        "default: auto, which is the kernels where they can run",
        "auto",
        choices=("auto", "kernels", "torch"),
    )
    graph: bool = _option(
        "device", bool, "run a step as one CUDA graph; without, each kernel is checked; default: on", True
    )
    profile: bool = _option("device", bool, "after the run, show where a step's time goes", False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if (value is not None or option.default is not None) and (wanted := _unmet(value, option.metadata)):
                raise UserError(f"{flag(option.name)} must be {wanted}, not {value!r}.")
        if self.muon_lr is not None and self.optimizer != "muon":
            raise UserError("--muon-lr has no effect on AdamW. Leave out --optimizer adamw, or use --lr.")
        if self.steps and self.epochs:
            raise UserError("--steps and --epochs both set the run's length. Give one of them.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _unmet(value: Any, rules: Any) -> str | None:
    """What `value` should have been, if it breaks a rule."""
    kind = rules["kind"]
    if "choices" in rules:
        return None if value in rules["choices"] else "one of " + ", ".join(rules["choices"])
    if kind is bool:
        return None if isinstance(value, bool) else "True or False"
    if kind not in (int, float):
        return None
    if isinstance(value, bool) or not isinstance(value, int | kind) or not -math.inf < value < math.inf:
        return "a whole number" if kind is int else "a finite number"
    if value < rules.get("least", value):
        return f"at least {rules['least']}"
    if value <= rules.get("above", -math.inf):
        return f"above {rules['above']}"
    return f"below {rules['below']}" if value >= rules.get("below", math.inf) else None
