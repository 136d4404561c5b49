"""Where a tokenizer comes from: a file, a model's folder or name, or the data itself."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

from hotloop.data.cache import cached
from hotloop.data.fields import BY_NAME, Fields
from hotloop.data.hub import Repository, is_hub_name
from hotloop.data.reading import read_blocks
from hotloop.data.sources import is_token_file
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.vocabulary import (
    bpe_vocabulary,
    byte_vocabulary,
    character_vocabulary,
    gpt2_vocabulary,
)
from hotloop.errors import UserError

log = logging.getLogger("hotloop")

_CHOICES = "Give --tokenizer the path of a tokenizer.json, or bytes, chars or bpe:N, which need no download."
_LARGEST_BPE = 1_000_000
_USUAL = "gpt2"  # a new run's folder may well be called so, and must not hide it


def load_tokenizer(spec: str, files: Sequence[Path], fields: Fields = BY_NAME) -> Tokenizer:
    """`spec` is `bytes`, `chars`, `bpe:N`, a tokenizer.json, a tokenizer's folder, or a Hugging Face name.

    `chars` and `bpe:N` are learnt from the text and rows of `files`.
    """
    if make := _maker(spec):
        return make(spec, files, fields)
    path = Path(spec).expanduser()
    if spec and (found := _stored(path)):
        return found
    if spec == _USUAL or (is_hub_name(spec) and not path.is_dir()):
        try:
            if found := read_tokenizer(Repository(spec)):
                return found
        except UserError as error:
            raise UserError(f"{error}\n{_CHOICES}") from error
    raise UserError(f"There is no tokenizer.json at '{spec}'. {_CHOICES}")


def is_tokenizer_word(spec: str, base: Path) -> bool:
    """Whether `load_tokenizer`, working in `base`, would pass over a file or folder that is called `spec`."""
    return bool(_maker(spec)) or (spec == _USUAL and not _stored(base / spec))


def _maker(spec: str) -> Callable[[str, Sequence[Path], Fields], Tokenizer] | None:
    """For the tokenizers that are made here, not read."""
    if spec == "bytes":
        return lambda *_: Tokenizer(byte_vocabulary())
    if spec == "chars":
        return partial(_learn, vocabulary=character_vocabulary)
    return _learn_bpe if spec.partition(":")[0] == "bpe" else None


def _stored(path: Path) -> Tokenizer | None:
    if path.is_file():
        return _read(path)
    return read_tokenizer(Repository(path)) if path.is_dir() else None


def read_tokenizer(repository: Repository) -> Tokenizer | None:
    """As transformers puts it together from its several files. None if there are none."""
    path = repository.find("tokenizer.json")
    pair = [] if path else [found for name in ("vocab.json", "merges.txt") if (found := repository.find(name))]
    if not path and len(pair) < 2:
        return None
    config = repository.json("tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # which replaced these two files
        config |= repository.json("special_tokens_map.json")
        config["added_tokens_decoder"] = {
            str(token): {"content": text}
            for text, token in ({} if path else repository.json("added_tokens.json")).items()
        }
    if template := repository.find("chat_template.jinja"):
        config["chat_template"] = "".join(read_blocks(template))
    definition = "".join(read_blocks(path)) if path else None
    try:
        if definition is None:
            definition = gpt2_vocabulary(pair[0], pair[1], bool(config.get("add_prefix_space")))
        return _configured(definition, config)
    except Exception as error:  # tokenizers raises no narrower class
        raise UserError(f"{path or pair[0]} is not a valid tokenizer ({error}). {_CHOICES}") from error


def _configured(definition: str, config: dict[str, Any]) -> Tokenizer:
    """With the added tokens, special tokens and template of a tokenizer_config.json."""
    given = {name: x for name, x in config.items() if name.endswith("_token") and x and isinstance(x, str | dict)}
    named = {name: token if isinstance(token, str) else token["content"] for name, token in given.items()}
    listed = {int(token): fields for token, fields in config["added_tokens_decoder"].items()}
    wanted = [tokenizers.AddedToken(**listed[token]) for token in sorted(listed)]
    wanted += [tokenizers.AddedToken(text, special=True) for text in named.values()]
    template = config.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if not isinstance(template, str | None):
        raise ValueError("its chat_template is not text")
    tokenizer = Tokenizer(definition, named, template)
    if missing := [token for token in wanted if tokenizer.id_of(token.content) not in tokenizer.added]:
        tokenizer = tokenizer.with_tokens(missing)
    for token, fields in listed.items():
        if tokenizer.id_of(fields["content"]) != token:
            raise ValueError(f"the added token {fields['content']!r} does not get its id, {token}")
    return tokenizer.with_plain_end(bool(config.get("plain_end_of_text") or config.get("split_special_tokens")))


def _read(path: Path) -> Tokenizer:
    definition = "".join(read_blocks(path))
    try:
        return Tokenizer(definition)
    except Exception as error:  # tokenizers raises no narrower class
        raise UserError(f"{path} is not a valid tokenizer.json ({error}). {_CHOICES}") from error


def _learn(
    spec: str, files: Sequence[Path], fields: Fields, vocabulary: Callable[[Sequence[Path], Fields], str]
) -> Tokenizer:
    texts = [file for file in files if not is_token_file(file)]
    if not texts:
        raise UserError(
            f"--tokenizer {spec} is learnt from text, and the data has none. Name the tokenizer that wrote the tokens."
        )
    return _read(cached("tokenizers", f"{spec} {fields}", texts, lambda: [vocabulary(texts, fields).encode()]))


def _learn_bpe(spec: str, files: Sequence[Path], fields: Fields) -> Tokenizer:
    digits = spec.removeprefix("bpe:")
    if not digits.isdecimal() or not 257 <= int(digits) <= _LARGEST_BPE:
        raise UserError(f"--tokenizer {spec}: the N of bpe:N is a number from 257 to {_LARGEST_BPE}, as in bpe:4096.")
    size = int(digits)
    tokenizer = _learn(spec, files, fields, partial(bpe_vocabulary, size=size))
    if tokenizer.size < size:
        log.warning(f"The text is too small for {spec}: the vocabulary has {tokenizer.size:,} tokens.")
    return tokenizer
