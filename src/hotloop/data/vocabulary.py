"""Builds the text of a tokenizer.json: for `bytes`, `chars` and `bpe:N`, and from GPT-2's two files."""

import math
import string
from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from hotloop.data.fields import BY_NAME, Fields, read_texts
from hotloop.data.sources import is_row_file

END_OF_TEXT = "<|endoftext|>"
# BPE drops a character that it does not know, unless it has an unknown token. Naming one that no vocabulary holds
# makes it raise instead.
NO_UNKNOWN_TOKEN = "<|character not in the vocabulary|>"
SAMPLE_BYTES = 32 << 20


def byte_vocabulary() -> str:
    """Ids 0 to 255 are the bytes of UTF-8, and 256 is end-of-text."""
    # ByteLevel spells a printable byte as itself, and the others, in order, as the characters from U+0100 on.
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    ids = {chr(byte) if chr(byte) in alphabet else next(stand_ins): byte for byte in range(256)}
    return _with_end_of_text(_byte_level(models.BPE(ids, [])))


def character_vocabulary(files: Sequence[Path], fields: Fields = BY_NAME) -> str:
    """One id for each character in `files`, in code point order. Rows also need end-of-text, and the names of roles."""
    rows = any(map(is_row_file, files))
    characters = set(string.ascii_letters + ":\n" if rows else "")
    for block in read_texts(files, fields):
        characters.update(block)
    ids = {character: index for index, character in enumerate(sorted(characters))}
    backend = tokenizers.Tokenizer(models.BPE(ids, [], unk_token=NO_UNKNOWN_TOKEN))
    backend.decoder = decoders.Fuse()
    return _with_end_of_text(backend) if rows else str(backend.to_str())


def bpe_vocabulary(files: Sequence[Path], fields: Fields, size: int) -> str:
    """Byte-level BPE of at most `size` ids, the last of them end-of-text."""
    backend = _byte_level(models.BPE())
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size - 1, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(_sample(files, fields), trainer)
    return _with_end_of_text(backend)


def gpt2_vocabulary(vocabulary: Path, merges: Path, add_prefix_space: bool) -> str:
    """From vocab.json and merges.txt."""
    backend = _byte_level(models.BPE.from_file(str(vocabulary), str(merges)))
    backend.pre_tokenizer.add_prefix_space = add_prefix_space
    return str(backend.to_str()) if backend.token_to_id(END_OF_TEXT) is None else _with_end_of_text(backend)


def _sample(files: Sequence[Path], fields: Fields) -> Iterator[str]:
    """About SAMPLE_BYTES of text from evenly spaced blocks, or all of it, less the end-of-text markers."""
    stride = math.ceil(sum(file.stat().st_size for file in files) / SAMPLE_BYTES)
    for index, block in enumerate(read_texts(files, fields)):
        if index % stride == 0:
            yield from block.split(END_OF_TEXT)


def _byte_level(model: models.BPE) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    return backend


def _with_end_of_text(backend: tokenizers.Tokenizer) -> str:
    backend.add_special_tokens([END_OF_TEXT])
    return str(backend.to_str())
