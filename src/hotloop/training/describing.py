"""A run's model, data, schedule and device in words, a line each."""

import torch

from hotloop.model.config import ModelConfig
from hotloop.model.layout import count_parameters
from hotloop.training.memory import Budget, Fit
from hotloop.training.recipe import Data, Recipe
from hotloop.words import counted

_PRECISIONS = {torch.float32: "fp32", torch.float16: "fp16", torch.bfloat16: "bf16"}


def describe(budget: Budget, fit: Fit, data: Data | None) -> dict[str, str]:
    """By label. Without `data`, only what does not depend on it."""
    recipe, ops, processes = budget.recipe, budget.ops, budget.group.size
    lines = {"Model": _model(recipe.model)}
    if data:
        held_out = f"{len(data.validation):,} for validation" if data.validation else "no validation"
        lines |= {"Data": f"{len(data.training):,} tokens for training, {held_out}", "Run": _schedule(recipe)}
    else:
        lines["Step"] = f"{recipe.batch_tokens:,} tokens, with {'AdamW' if recipe.muon_lr is None else 'Muon'}"
    precision = "fp8" if budget.fp8 else _PRECISIONS[ops.dtype]
    means = ", activations computed again in backward" * fit.recompute + ", optimizer's state on the host" * fit.offload
    return lines | {
        "Device": f"{f'{processes} x ' * (processes > 1)}{ops.context.facts.name}, {precision}, {ops.name}",
        "Memory": f"{fit.rows * recipe.model.context:,} tokens at a time{means}",
    }


def describe_weights(step: int, val_loss: float | None) -> str:
    best = "" if val_loss is None else f", which have the best validation loss, {val_loss:.4f}"
    return f"the weights of step {step:,}{best}"


def as_text(lines: dict[str, str]) -> str:
    return "\n".join(f"{label}: {text}" for label, text in lines.items())


def _model(model: ModelConfig) -> str:
    count = count_parameters(model)
    size = f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"
    return (
        f"{size} parameters; {counted(model.layers, 'layer')}, {counted(model.heads, 'head')}, "
        f"width {model.width}, context {model.context:,}, vocabulary {model.vocabulary:,}"
    )


def _schedule(recipe: Recipe) -> str:
    rates = "" if recipe.muon_lr is None else f"Muon at {recipe.muon_lr:.2g} and "
    return f"{counted(recipe.steps, 'step')} of {recipe.batch_tokens:,} tokens, with {rates}AdamW at {recipe.lr:.2g}"
