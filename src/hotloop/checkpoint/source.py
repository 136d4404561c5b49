"""Reading a model from a Hugging Face folder or repository. A run folder is one too."""

import json
import logging
import os
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hotloop.checkpoint.huggingface import WEIGHTS
from hotloop.data.hub import Repository, is_hub_name, read_json
from hotloop.data.sources import reading
from hotloop.data.tokenizer import Tokenizer, load_tokenizer, read_tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.parameters import parameter_shapes

log = logging.getLogger("hotloop")

# The keys of config.json, with transformers' defaults, in the order of `ModelConfig`.
_SHAPE = {"n_layer": 12, "n_head": 12, "n_embd": 768, "n_positions": 1024, "vocab_size": 50257}
_MOST_PADDING = 1024  # rows that a token table may have beyond its tokenizer's, for alignment
# Options that change the maths, and the values that hotloop computes.
_SUPPORTED: dict[str, tuple[Any, ...]] = {
    "model_type": ("gpt2",),
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "tie_word_embeddings": (True,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}


class Source:
    """Where a model's files are. A folder of the same name comes before a repository."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, path = os.fspath(name), Path(name).expanduser()
        with reading(path):
            self._folder = path if self.name and path.is_dir() else None
            if not self._folder and (path.exists() or not is_hub_name(self.name)):
                raise UserError(f"'{name}' is not a model. Give a run folder, or a Hugging Face folder or name.")
        self._repository = Repository(self._folder or self.name)

    def _find(self, file: str) -> Path | None:
        try:
            return self._repository.find(file)
        except UserError as error:
            raise UserError(f"There is no folder '{self.name}'. {error}") from error

    def _need(self, file: str) -> Path:
        if path := self._find(file):
            return path
        if self._folder:
            raise UserError(f"{self.name} has no {file}. Give a run folder, or one that `save_pretrained` wrote.")
        raise UserError(f"There is no folder '{self.name}', nor a {file} under that name on Hugging Face. Check it.")

    def config(self) -> ModelConfig:
        fields = read_json(self._need("config.json"))
        shape = _SHAPE | {key: fields[key] for key in _SHAPE if key in fields}
        epsilon = fields.get("layer_norm_epsilon", 1e-5)
        for key, size in shape.items():
            if type(size) is not int or size < 1:
                raise UserError(f"{self.name}: {key} is not a positive whole number. Mend it in config.json.")
        if type(epsilon) not in (int, float) or not epsilon > 0:
            raise UserError(f"{self.name}: layer_norm_epsilon is not a positive number. Mend it in config.json.")
        for key, values in (_SUPPORTED | {"n_inner": (None, 4 * shape["n_embd"])}).items():
            if fields.get(key, values[0]) not in values:
                raise UserError(
                    f"{self.name} has {key} = {json.dumps(fields[key])}, and hotloop runs only "
                    f"{' or '.join(map(json.dumps, values))}. Use transformers for this model."
                )
        layers, heads, width, context, vocabulary = shape.values()
        if width % heads:
            raise UserError(f"{self.name}: n_embd is not a multiple of n_head. Mend them in config.json.")
        exact = fields.get("activation_function") == "gelu"
        return ModelConfig(layers, heads, width, context, vocabulary, exact, epsilon=epsilon)

    def _weight_files(self) -> list[Path]:
        """`save_pretrained` splits a large model into shards, and lists them in an index."""
        if self._find(WEIGHTS) or not (index := self._find(f"{WEIGHTS}.index.json")):
            return [self._need(WEIGHTS)]
        shards = read_json(index).get("weight_map")
        if not (isinstance(shards, dict) and all(isinstance(file, str) for file in shards.values())):
            raise UserError(f"{index} does not list the files of weights. Restore it from the model's origin.")
        return [self._need(file) for file in dict.fromkeys(shards.values())]

    def tensors(self, config: ModelConfig) -> dict[str, Tensor]:
        """Mapped from the files, under the names of `parameter_shapes`."""
        found: dict[str, Tensor] = {}
        for path in self._weight_files():
            try:
                with reading(path):
                    found |= {name.removeprefix("transformer."): tensor for name, tensor in load_file(path).items()}
            except SafetensorError as error:
                raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error
        if f"h.{config.layers}.ln_1.weight" in found:
            raise UserError(f"{self.name} has more layers than its config.json says. Use the files of one model.")
        for name, shape in parameter_shapes(config).items():
            if name not in found or found[name].shape != shape:
                raise UserError(
                    f"{self.name} has no {name} of shape {shape}, as its config.json asks. Use the files of one model."
                )
        return found

    def tokenizer(self, config: ModelConfig, instead: str | None = None) -> Tokenizer:
        if not (own := load_tokenizer(os.fspath(instead), []) if instead else read_tokenizer(self._repository)):
            if config.vocabulary != _SHAPE["vocab_size"]:
                raise UserError(f"{self.name} has no tokenizer.json. Name its tokenizer with --tokenizer.")
            log.warning(f"{self.name} has no tokenizer.json. Using GPT-2's, which has the same size.")
        tokenizer = own or load_tokenizer("gpt2", [])
        if tokenizer.size > config.vocabulary:
            raise UserError(
                f"The tokenizer has {tokenizer.size:,} tokens, but {self.name} only {config.vocabulary:,}. "
                "Name the one that it was trained with, with --tokenizer."
            )
        if tokenizer.size + _MOST_PADDING < config.vocabulary:
            log.warning(
                f"The tokenizer has only {tokenizer.size:,} tokens, and {self.name} has {config.vocabulary:,}. "
                "If it was trained with another, name that one with --tokenizer."
            )
        return tokenizer
