"""Reading a model: a Hugging Face folder or repository (a run folder is one too), or a file of nanoGPT or llm.c."""

import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from hotloop.checkpoint.huggingface import WEIGHTS
from hotloop.checkpoint.llmc import is_llmc, read_llmc
from hotloop.checkpoint.nanogpt import read_nanogpt
from hotloop.checkpoint.pickles import SIGNATURES, as_tensors, read_pickle
from hotloop.checkpoint.stored import GPT2_VOCABULARY, checked_config, checked_tensors, plain_names
from hotloop.data.fields import BY_NAME, Fields
from hotloop.data.hub import Repository, is_hub_name, read_json
from hotloop.data.origins import read_character_table
from hotloop.data.reading import reading
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer, read_tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig

log = logging.getLogger("hotloop")

MOST_PADDING = 1024  # rows that a token table may have beyond its tokenizer's, for alignment


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        with reading(path):
            return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Copy or download it again.") from error


_READERS: dict[str, Callable[[Path], dict[str, Tensor]]] = {
    WEIGHTS: _read_safetensors,
    "pytorch_model.bin": lambda path: as_tensors(read_pickle(path), path),
}


def named_tokenizer(spec: str | os.PathLike[str], files: Sequence[Path] = (), fields: Fields = BY_NAME) -> Tokenizer:
    """The value of --tokenizer: what `load_tokenizer` takes, or the meta.pkl that goes with a nanoGPT model."""
    if Path(spec).suffix != ".pkl":
        return load_tokenizer(os.fspath(spec), files, fields)
    if tokenizer := read_character_table(Path(spec).expanduser()):
        return tokenizer
    raise UserError(f"{spec} lists no characters. Give --tokenizer the one that wrote the tokens, such as gpt2.")


class Source:
    """Where a model's files are. A folder of the same name comes before a repository."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name, path = os.fspath(name), Path(name).expanduser()
        self._file: tuple[ModelConfig, dict[str, Tensor]] | None = None
        with reading(path):
            self._is_folder = bool(self.name) and path.is_dir()
            self._repository = Repository(path if self._is_folder else self.name)
            if self._is_folder and (path / "ckpt.pt").is_file() and not (path / "config.json").exists():
                self._file = self._read_file(path / "ckpt.pt")
            elif path.is_file():
                self._file = self._read_file(path)
            elif not self._is_folder and (path.exists() or not is_hub_name(self.name)):
                raise self._no_model()

    def _no_model(self) -> UserError:
        return UserError(
            f"'{self.name}' is not a model. Give a run folder, a Hugging Face folder or name, "
            "nanoGPT's ckpt.pt or llm.c's model file."
        )

    def _read_file(self, path: Path) -> tuple[ModelConfig, dict[str, Tensor]]:
        with path.open("rb") as file:
            start = file.read(4)
        if is_llmc(start):
            return read_llmc(path)
        if start in SIGNATURES:
            return read_nanogpt(path)
        raise self._no_model()

    def _find(self, file: str) -> Path | None:
        try:
            return self._repository.find(file)
        except UserError as error:
            raise UserError(error if self._is_folder else f"There is no folder '{self.name}'. {error}") from error

    def _missing(self, file: str) -> UserError:
        if self._is_folder:
            return UserError(f"{self.name} has no {file}. Give a run folder, or one that `save_pretrained` wrote.")
        return UserError(f"There is no folder '{self.name}', nor a {file} under that name on Hugging Face. Check it.")

    def _need(self, file: str) -> Path:
        if path := self._find(file):
            return path
        raise self._missing(file)

    def config(self) -> ModelConfig:
        return self._file[0] if self._file else checked_config(self.name, read_json(self._need("config.json")))

    def _weight_files(self, name: str) -> list[Path]:
        """`save_pretrained` splits a large model into shards, and lists them in an index."""
        if path := self._find(name):
            return [path]
        if not (index := self._find(f"{name}.index.json")):
            return []
        shards = read_json(index).get("weight_map")
        if not (shards and isinstance(shards, dict) and all(isinstance(file, str) for file in shards.values())):
            raise UserError(f"{index} does not list the files of weights. Restore it from the model's origin.")
        return [self._need(file) for file in dict.fromkeys(shards.values())]

    def tensors(self, config: ModelConfig) -> dict[str, Tensor]:
        """Mapped from the files, under the names of `parameter_shapes`. `config` is the model's own."""
        tensors = self._read_tensors(config)
        if not all(tensor.sum(dtype=torch.float32).isfinite() for tensor in tensors.values()):
            raise UserError(f"{self.name} has weights that are not finite. Use an earlier copy of the model.")
        return tensors

    def _read_tensors(self, config: ModelConfig) -> dict[str, Tensor]:
        if self._file:
            return dict(self._file[1])
        for name, read in _READERS.items():
            if paths := self._weight_files(name):
                found = plain_names({key: tensor for path in paths for key, tensor in read(path).items()})
                return checked_tensors(self.name, config, found, sum(path.stat().st_size for path in paths))
        raise self._missing(" or ".join(_READERS))

    def own_tokenizer(self) -> Tokenizer | None:
        return None if self._file else read_tokenizer(self._repository)

    def assumed_tokenizer(self, config: ModelConfig) -> Tokenizer:
        """For a model that has none of its own."""
        if not 0 <= config.vocabulary - GPT2_VOCABULARY <= MOST_PADDING:
            raise UserError(
                f"{self.name} has no tokenizer.json. Name its tokenizer with --tokenizer: for nanoGPT's characters, "
                "that is meta.pkl."
            )
        log.warning(f"{self.name} comes without a tokenizer. Using GPT-2's, which fits its size.")
        return load_tokenizer("gpt2", [])

    def tokenizer(self, config: ModelConfig, instead: str | None = None) -> Tokenizer:
        """To generate and evaluate with."""
        given = named_tokenizer(instead) if instead else self.own_tokenizer()
        tokenizer = given or self.assumed_tokenizer(config)
        if tokenizer.size > config.vocabulary:
            raise UserError(
                f"The tokenizer has {tokenizer.size:,} tokens, but {self.name} only {config.vocabulary:,}. "
                "Name the one that it was trained with, with --tokenizer."
            )
        if tokenizer.size + MOST_PADDING < config.vocabulary:
            log.warning(
                f"The tokenizer has only {tokenizer.size:,} tokens, and {self.name} has {config.vocabulary:,}. "
                "If it was trained with another, name that one with --tokenizer."
            )
        return tokenizer
