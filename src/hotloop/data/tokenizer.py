"""The one tokenizer class."""

import copy
import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Self

import numpy as np
import tokenizers
from numpy.typing import NDArray

from hotloop.data.vocabulary import END_OF_TEXT, NO_UNKNOWN_TOKEN
from hotloop.errors import UserError

_END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_STAND_IN = "<|hotloop-end-of-text-5f0c9e|>"


class UnknownCharacterError(UserError):
    def __init__(self, character: str) -> None:
        super().__init__(
            f"The tokenizer has no token for {character!r} (U+{ord(character):04X}). "
            "Remove that character, or use a tokenizer that covers all text: gpt2, bytes or bpe:N."
        )
        self.character = character


class Tokenizer:
    """Text to ids and back. It never adds, pads or truncates.

    An end-of-text marker written in the text is the end-of-text token, as it is in transformers, unless `plain_end` is
    set. Either way, `marker` is the text that encodes to that token, and `end_name` the text that it decodes to.
    """

    def __init__(
        self, definition: str, special_tokens: Mapping[str, str] | None = None, chat_template: str | None = None
    ) -> None:
        """`definition` is the text of a tokenizer.json. `special_tokens` are by transformers' names: `eos_token`..."""
        fields = json.loads(definition)
        # A post-processor adds start or end tokens: transformers would add them to prompts, though training saw none.
        fields.update(truncation=None, padding=None, post_processor=None)
        model = fields["model"]
        if model.get("dropout"):
            model["dropout"] = None
        self.definition = json.dumps(fields, ensure_ascii=False)
        self._backend = self._encoder = _backend(self.definition)

        added = {token.content: at for at, token in self._backend.get_added_tokens_decoder().items()}
        ends = (*_END_OF_TEXT_NAMES, (special_tokens or {}).get("eos_token"), "[SEP]")
        end = next((name for name in ends if name in added), None)
        self.special_tokens = ({"bos_token": end, "eos_token": end} if end else {}) | dict(special_tokens or {})
        self.chat_template = chat_template
        learnt = model["vocab"]  # Unigram has a list
        self.size: int = (
            max([*(learnt.values() if isinstance(learnt, dict) else [len(learnt) - 1]), *added.values()]) + 1
        )
        self.end_of_text: int | None = added[end] if end else None
        self.end_name = self.marker = end or ""
        self.added: set[int] = set(added.values())
        self.unknown: int | None = self.id_of(model["unk_token"]) if model.get("unk_token") else model.get("unk_id")
        self.joins_characters: bool = model.get("merges") != []

    @property
    def plain_end(self) -> bool:
        return self.marker != self.end_name

    @property
    def digest(self) -> str:
        return hashlib.sha256((self.marker + self.definition).encode()).hexdigest()

    def with_plain_end(self, plain: bool | None) -> Self:
        """None changes nothing. The encoder knows the token by another name, and so spells its own name in pieces."""
        if plain in (None, self.plain_end) or self.end_of_text is None:
            return self
        other = copy.copy(self)
        other.marker = _STAND_IN if plain else self.end_name
        names = (json.dumps(name, ensure_ascii=False) for name in (self.end_name, other.marker))
        other._encoder = _backend(self.definition.replace(next(names), next(names)))
        return other

    def with_template(self, chat_template: str | None) -> Self:
        other = copy.copy(self)
        other.chat_template = chat_template
        return other

    def with_tokens(self, tokens: Sequence[str | tokenizers.AddedToken]) -> "Tokenizer":
        """A copy that never splits any of `tokens`. Those that it had no id for get the next ones."""
        if not tokens:
            return self
        backend = tokenizers.Tokenizer.from_str(self.definition)
        backend.add_tokens(list(tokens))
        return Tokenizer(backend.to_str(), self.special_tokens, self.chat_template).with_plain_end(self.plain_end)

    def vocabulary(self) -> dict[str, int]:
        return dict(self._backend.get_vocab())

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes on all cores. A character that the tokenizer has no id for is an UnknownCharacterError."""
        try:
            return [encoding.ids for encoding in self._encoder.encode_batch_fast(texts, add_special_tokens=False)]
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
        if self._lengths is None:
            return len(self.decode(ids[ids != self.end_of_text].tolist()).encode())
        return int(self._lengths[ids].sum())

    @cached_property
    def _lengths(self) -> NDArray[np.int32] | None:
        """Of each token in bytes, unless a token's text depends on its neighbours."""
        # Such a vocabulary spells each byte with one character. Decoding would miscount a character cut in two.
        byte_level = isinstance(self._backend.decoder, tokenizers.decoders.ByteLevel)
        if not byte_level and not isinstance(self._backend.decoder, tokenizers.decoders.Fuse):
            return None
        lengths = np.zeros(self.size, np.int32)
        for spelling, token in self.vocabulary().items():
            lengths[token] = len(spelling if byte_level else spelling.encode())
        for token, added in self._backend.get_added_tokens_decoder().items():
            lengths[token] = 0 if token == self.end_of_text else len(added.content.encode())
        return lengths

    def files(self) -> dict[str, str]:
        """File names and contents (to be written as UTF-8) from which transformers loads this very tokenizer."""
        config = {
            # GPT2Tokenizer would rebuild the pipeline from the vocabulary. This class takes the file as it is.
            "tokenizer_class": "PreTrainedTokenizerFast",
            **self.special_tokens,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if self.plain_end:  # transformers' own switch would also split the tokens that a template writes
            config |= {"plain_end_of_text": True, "split_special_tokens": not self.chat_template}
        files = {"tokenizer.json": self.definition, "tokenizer_config.json": json.dumps(config, indent=2) + "\n"}
        return files | ({"chat_template.jinja": self.chat_template} if self.chat_template else {})

    def _knows(self, character: str) -> bool:
        try:
            self._encoder.encode(character)
        except Exception:
            return False
        return True


def _backend(definition: str) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer.from_str(definition)
    if isinstance(backend.model, tokenizers.models.BPE) and backend.model.unk_token is None:
        backend.model.unk_token = NO_UNKNOWN_TOKEN
    return backend
