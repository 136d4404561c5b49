"""Writing a model as a Hugging Face folder. `source.py` reads one."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from hotloop.data.chat_template import turn_ends
from hotloop.data.tokenizer import Tokenizer
from hotloop.files import replacing, write_text
from hotloop.model.config import ModelConfig

WEIGHTS = "model.safetensors"
HEAD = "lm_head.weight"


def write_description(folder: Path, config: ModelConfig, tokenizer: Tokenizer) -> None:
    """Everything but the weights: the configuration and the tokenizer."""
    others = [token for end in turn_ends(tokenizer) for token in tokenizer.encode(end)]
    fields = {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        "n_layer": config.layers,
        "n_head": config.heads,
        "n_embd": config.width,
        "n_positions": config.context,
        "vocab_size": config.vocabulary,
        "activation_function": "gelu" if config.exact_gelu else "gelu_new",
        "layer_norm_epsilon": config.epsilon,
        "n_inner": config.inner,
        "scale_attn_weights": config.scale_by_size,
        "scale_attn_by_inverse_layer_idx": config.scale_by_layer,
        "embd_pdrop": config.dropout_rates[0],
        "attn_pdrop": config.dropout_rates[1],
        "resid_pdrop": config.dropout,
        "bos_token_id": tokenizer.end_of_text,
        "eos_token_id": [tokenizer.end_of_text, *others] if others else tokenizer.end_of_text,
        "tie_word_embeddings": config.tied,
        "dtype": "float32",
    }
    for name, text in ({"config.json": json.dumps(fields, indent=2) + "\n"} | tokenizer.files()).items():
        write_text(folder / name, text)


def write_weights(folder: Path, tensors: Mapping[str, Tensor], step: int, val_loss: float | None = None) -> None:
    """Replaces the weights atomically. transformers' GPT-2 always has biases, so absent ones are written as zeros."""
    zeros = {
        name.removesuffix("weight") + "bias": torch.zeros(tensor.shape[-1])
        for name, tensor in tensors.items()
        if name.endswith("weight") and not name.startswith(("wte", "wpe", HEAD))
    }
    named = {
        name if name == HEAD else f"transformer.{name}": tensor for name, tensor in (zeros | dict(tensors)).items()
    }
    with replacing(folder / WEIGHTS) as aside:
        try:
            save_tensors(named, aside, step=str(step), val_loss=json.dumps(val_loss))
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(folder / WEIGHTS)) from error


def save_tensors(tensors: Mapping[str, Tensor], path: Path, **metadata: str) -> None:
    path.touch()
    usual = path.stat().st_mode  # safetensors writes for its owner only
    try:
        save_file(dict(tensors), path, metadata={"format": "pt"} | metadata)
    except SafetensorError as error:  # its class for a full disk too
        raise OSError(None, str(error), str(path)) from error
    path.chmod(usual)
