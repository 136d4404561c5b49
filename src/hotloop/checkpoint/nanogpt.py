"""Reading nanoGPT's ckpt.pt, and build-nanogpt's checkpoints."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor

from hotloop.checkpoint.huggingface import HEAD
from hotloop.checkpoint.pickles import Fields, as_tensors, read_pickle
from hotloop.checkpoint.stored import checked_config, checked_tensors, plain_names, same_table
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.layout import parameter_shapes


def read_nanogpt(path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
    saved = read_pickle(path)
    saved = saved if isinstance(saved, dict) else {}
    if isinstance(arguments := saved.get("model_args"), dict):
        activation = "gelu"  # since June 2023. The file does not say
    elif isinstance(saved.get("config"), Fields):
        arguments, activation = vars(saved["config"]), "gelu_new"
    elif any(".attn.c_q." in str(name) for name in saved):
        raise UserError(f"{path} is a nanochat model, whose architecture is another. hotloop runs only GPT-2.")
    else:
        raise UserError(
            f"{path} is not a nanoGPT checkpoint: it has no model_args. For a Hugging Face model, give its folder."
        )
    found = plain_names(as_tensors(saved.get("model"), path))
    fields = {key: arguments.get(key) for key in ("n_layer", "n_head", "n_embd", "vocab_size")}
    fields |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), arguments.get("dropout", 0))
    fields |= {"n_positions": arguments.get("block_size"), "activation_function": activation}
    config = checked_config(str(path), fields | {"tie_word_embeddings": HEAD not in found}, bias="ln_f.bias" in found)
    found = {name: x.t() if name.startswith("h.") and x.ndim == 2 else x for name, x in found.items()}
    tensors = checked_tensors(str(path), config, found, path.stat().st_size)
    if not config.tied and same_table(tensors[HEAD], tensors["wte.weight"]):  # only the earliest had its own head
        config = replace(config, tied=True)
    return config, {name: tensors[name] for name in parameter_shapes(config)}
