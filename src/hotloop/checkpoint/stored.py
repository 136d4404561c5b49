"""What a model's files say, in transformers' terms whatever their format, and the checks that it must pass."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hotloop.checkpoint.huggingface import HEAD
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.layout import count_parameters, parameter_shapes

GPT2_VOCABULARY = 50257

# The keys of config.json, with transformers' defaults, in the order of `ModelConfig`.
_SHAPE = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": GPT2_VOCABULARY}
_SWITCHES = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False, "tie_word_embeddings": True}
_DROPOUTS = {"resid_pdrop": 0.1, "embd_pdrop": 0.1, "attn_pdrop": 0.1}
_ALIASES = {
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
}
_EXACT_GELUS = ("gelu", "gelu_python")
# Options that change the maths, and the values that hotloop computes. The first is the default.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": (
        "gelu_new",
        "gelu_pytorch_tanh",
        "gelu_python_tanh",
        "gelu_fast",
        "gelu_accurate",
        *_EXACT_GELUS,
    ),
    "add_cross_attention": (False,),
    "pruned_heads": ({}, None),
    "quantization_config": (None,),
}
_MASKS = (".attn.bias", ".attn.masked_bias")  # with the dot: c_attn.bias is a parameter
_TYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def checked_config(name: str, fields: Mapping[str, Any], bias: bool = True) -> ModelConfig:
    """`fields` are those of a config.json."""
    for key, values in _SUPPORTED.items():
        if fields.get(key, values[0]) not in values:
            raise UserError(
                f"{name} has {key} = {json.dumps(fields[key])[:80]}, and hotloop runs only "
                f"{' or '.join(map(json.dumps, values))}. Use transformers for this model."
            )
    given = {**_SHAPE, **_SWITCHES, **_DROPOUTS, "layer_norm_epsilon": 1e-5, "n_inner": None, **fields}
    given |= {key: fields[alias] for alias, key in _ALIASES.items() if alias in fields}

    def take(key: str, wanted: str, kinds: tuple[type, ...], least: float, below: float) -> Any:
        if type(given[key]) not in kinds or not least <= given[key] < below:
            raise UserError(f"{name}: {key} is not {wanted}. Mend it, or restore the model from its origin.")
        return given[key]

    sizes = [*_SHAPE, *["n_inner"] * (given["n_inner"] is not None)]
    layers, heads, width, context, vocabulary, *_ = (take(key, "a usable size", (int,), 1, 2**31) for key in sizes)
    by_size, by_layer, tied = (bool(take(key, "true or false", (bool, int), 0, 2)) for key in _SWITCHES)
    dropout, *others = (float(take(key, "at least 0 and below 1", (int, float), 0, 1)) for key in _DROPOUTS)
    on_embeddings, on_attention = (None if rate == dropout else rate for rate in others)
    if width % heads:
        raise UserError(f"{name}: n_embd is not a multiple of n_head. Mend them, or restore the model from its origin.")
    return ModelConfig(
        layers,
        heads,
        width,
        context,
        vocabulary,
        exact_gelu=fields.get("activation_function") in _EXACT_GELUS,
        bias=bias,
        dropout=dropout,
        epsilon=take("layer_norm_epsilon", "a small positive number", (float,), 1e-30, 1),
        inner=None if given["n_inner"] == 4 * width else given["n_inner"],
        scale_by_size=by_size,
        scale_by_layer=by_layer,
        tied=tied,
        embedding_dropout=on_embeddings,
        attention_dropout=on_attention,
    )


def plain_names(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without attention's masks, and without the prefixes of torch.compile and of the wrapping model."""
    return {
        name.removeprefix("_orig_mod.").removeprefix("transformer."): tensor
        for name, tensor in tensors.items()
        if not name.endswith(_MASKS)
    }


def checked_tensors(name: str, config: ModelConfig, found: Mapping[str, Tensor], file_bytes: int) -> dict[str, Tensor]:
    """Exactly those of `parameter_shapes`. Nothing is allocated by a size that the files only claim."""
    fix = "Use the files of one model, or restore them from its origin."
    if config.layers > len(found):
        raise UserError(f"{name} has too few tensors for the {config.layers:,} layers of its configuration. {fix}")
    if config.tied and HEAD in found:  # a file may hold a shared table under either name, or both
        found = {"wte.weight": found[HEAD], **found}
    shapes = parameter_shapes(config)
    for key, tensor in found.items():
        if key in shapes or key == HEAD:
            if tensor.dtype not in _TYPES or tensor.layout != torch.strided or not tensor.is_cpu:
                raise UserError(f"{name}: {key} is not a plain tensor of floats. Use a model that is not quantised.")
        elif key.startswith(f"h.{config.layers}."):
            raise UserError(f"{name} has more layers than its configuration says. {fix}")
        elif key.startswith(("h.", "ln_f.", "lm_head.")):
            raise UserError(f"{name} has a tensor {key[:80]!r}, which GPT-2 has not. hotloop runs only GPT-2.")
    for key, shape in shapes.items():
        if key not in found or found[key].shape != shape:
            raise UserError(f"{name} has no {key} of shape {shape}, as its configuration asks. {fix}")
    if count_parameters(config) > file_bytes:  # a pickle's tensors can repeat one value, or overlap
        raise UserError(f"{name} is too small for its {count_parameters(config):,} parameters. {fix}")
    if config.tied and HEAD in found and not same_table(found[HEAD], found["wte.weight"]):
        raise UserError(f"{name} has a head of its own. Set tie_word_embeddings to false in its config.json.")
    return {key: found[key] for key in shapes}


def same_table(head: Tensor, table: Tensor) -> bool:
    return head.is_set_to(table) or torch.equal(head, table)
