"""The one tokenizer class, and the ways to name one."""

import json
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from numpy.typing import NDArray

from hotloop.data.cache import cached
from hotloop.data.hub import fetch, is_hub_name
from hotloop.data.sources import is_token_file, read_blocks
from hotloop.data.vocabulary import END_OF_TEXT, NO_UNKNOWN_TOKEN, bpe_vocabulary, byte_vocabulary, character_vocabulary
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

_END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_CHOICES = "Give --tokenizer the path of a tokenizer.json, or bytes, chars or bpe:N, which need no download."
_LARGEST_BPE = 1_000_000


class UnknownCharacterError(UserError):
    def __init__(self, character: str) -> None:
        super().__init__(
            f"The tokenizer has no token for {character!r} (U+{ord(character):04X}). "
            "Remove that character, or use a tokenizer that covers all text: gpt2, bytes or bpe:N."
        )
        self.character = character


class Tokenizer:
    """Text to ids and back. It never adds, pads or truncates.

    An end-of-text marker written in the text is the end-of-text token, as it is in transformers.
    """

    def __init__(self, definition: str) -> None:
        """`definition` is the text of a tokenizer.json."""
        fields = json.loads(definition)
        # A post-processor adds start or end tokens: transformers would add them to prompts, though training saw none.
        fields.update(truncation=None, padding=None, post_processor=None)
        model = fields["model"]
        if model.get("dropout"):
            model["dropout"] = None
        self.definition = json.dumps(fields, ensure_ascii=False)
        self._backend = tokenizers.Tokenizer.from_str(self.definition)
        if isinstance(self._backend.model, tokenizers.models.BPE) and model.get("unk_token") is None:
            self._backend.model.unk_token = NO_UNKNOWN_TOKEN

        ids: dict[str, int] = self._backend.get_vocab()
        added = {token["content"] for token in fields.get("added_tokens", [])}
        self._end_of_text_name = next((name for name in _END_OF_TEXT_NAMES if name in added), None)
        self.size: int = max(ids.values()) + 1
        self.end_of_text: int | None = ids[self._end_of_text_name] if self._end_of_text_name else None
        self.unknown: int | None = ids.get(model.get("unk_token"), model.get("unk_id"))
        self.joins_characters: bool = model.get("merges") != []

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes on all cores. A character that the tokenizer has no id for is an UnknownCharacterError."""
        try:
            return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]
        except Exception as error:  # tokenizers raises no narrower class
            for character in dict.fromkeys("".join(texts)):
                if not self._knows(character):
                    raise UnknownCharacterError(character) from error
            raise

    def decode(self, ids: Sequence[int]) -> str:
        """The text of `ids`, end-of-text markers included."""
        return str(self._backend.decode(list(ids), skip_special_tokens=False))

    def count_bytes(self, ids: NDArray[np.int32]) -> int:
        """The length of their text in UTF-8. End-of-text is not text."""
        ids = ids[ids != self.end_of_text]
        if not isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel):
            return len(self.decode(ids.tolist()).encode())
        # Such a vocabulary spells each byte with one character. Decoding would miscount a character cut in two.
        added = self._backend.get_added_tokens_decoder()
        counted = zip(*(column.tolist() for column in np.unique(ids, return_counts=True)), strict=True)
        return sum(
            times * len(added[token].content.encode() if token in added else self._backend.id_to_token(token) or "")
            for token, times in counted
        )

    def files(self) -> dict[str, str]:
        """File names and contents (to be written as UTF-8) from which transformers loads this very tokenizer."""
        config = {
            # GPT2Tokenizer would rebuild the pipeline from the vocabulary. This class takes the file as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self._end_of_text_name,
            "eos_token": self._end_of_text_name,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        return {"tokenizer.json": self.definition, "tokenizer_config.json": json.dumps(config, indent=2) + "\n"}

    def _knows(self, character: str) -> bool:
        try:
            self._backend.encode(character)
        except Exception:
            return False
        return True


def load_tokenizer(spec: str, files: Sequence[Path]) -> Tokenizer:
    """`spec` is `bytes`, `chars`, `bpe:N`, a tokenizer.json, a folder that holds one, or a Hugging Face name.

    `chars` and `bpe:N` are learnt from the text files among `files`.
    """
    if spec == "bytes":
        return Tokenizer(byte_vocabulary())
    if spec == "chars":
        return _learn(spec, files, character_vocabulary)
    if spec.partition(":")[0] == "bpe":
        return _learn_bpe(spec, files)
    path = Path(spec).expanduser()
    if (path / "tokenizer.json").is_file():
        return _read(path / "tokenizer.json")
    if path.is_file():
        return _read(path)
    # A new run's folder may well be called gpt2, and must not hide the default tokenizer.
    if spec != "gpt2" and (path.is_dir() or not is_hub_name(spec)):
        raise UserError(f"There is no tokenizer.json at '{spec}'. {_CHOICES}")
    return _read(_download(spec))


def _read(path: Path) -> Tokenizer:
    definition = "".join(read_blocks(path))
    try:
        return Tokenizer(definition)
    except Exception as error:  # tokenizers raises no narrower class
        raise UserError(f"{path} is not a valid tokenizer.json ({error}). {_CHOICES}") from error


def _learn(spec: str, files: Sequence[Path], vocabulary: Callable[[Sequence[Path]], str]) -> Tokenizer:
    texts = [file for file in files if not is_token_file(file)]
    if not texts:
        raise UserError(
            f"--tokenizer {spec} is learnt from text, and the data has none. Name the tokenizer that wrote the tokens."
        )
    return _read(cached("tokenizers", spec, texts, lambda: [vocabulary(texts).encode()]))


def _learn_bpe(spec: str, files: Sequence[Path]) -> Tokenizer:
    digits = spec.removeprefix("bpe:")
    if not digits.isdecimal() or not 257 <= int(digits) <= _LARGEST_BPE:
        raise UserError(f"--tokenizer {spec}: the N of bpe:N is a number from 257 to {_LARGEST_BPE}, as in bpe:4096.")
    size = int(digits)
    tokenizer = _learn(spec, files, lambda texts: bpe_vocabulary(texts, size))
    if tokenizer.size < size:
        log.warning(f"The text is too small for {spec}: the vocabulary has {tokenizer.size:,} tokens.")
    return tokenizer


def _download(name: str) -> Path:
    try:
        return fetch(name, "tokenizer.json")
    except UserError as error:
        raise UserError(f"{error}\n{_CHOICES}") from error
