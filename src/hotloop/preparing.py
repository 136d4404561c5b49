"""`hotloop prepare`: tokenises data into a folder that `hotloop train` uses in place, with its tokenizer."""

import json
import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotloop.data.batches import target_count
from hotloop.data.corpus import Corpus, load_corpus
from hotloop.data.example_files import open_conversations
from hotloop.data.examples import from_conversations
from hotloop.data.fields import Fields
from hotloop.data.loading import conversation_files, holds_rows
from hotloop.data.options import Preparing
from hotloop.data.origins import PREPARED_VERSION, implied_tokenizer
from hotloop.data.sources import PREPARED, Paths, find_splits
from hotloop.data.token_files import id_type
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError
from hotloop.files import replacing, write_text

log = logging.getLogger("hotloop")

_ANY_LENGTH = 1 << 40  # examples are cut when they are loaded for training


@dataclass(frozen=True)
class Prepared:
    folder: Path
    tokens: dict[str, int]  # of "train", and of "val" if there is any

    def __str__(self) -> str:
        sizes = " and ".join(f"{count:,} {split} tokens" for split, count in self.tokens.items())
        return f"Prepared {sizes} in {self.folder}. Give that folder to `hotloop train`."


def prepare(data: Paths, *, out: str | os.PathLike[str], **options: Any) -> Prepared:
    """`options` are those of the command. `out` must be new or empty, and is left so if anything fails."""
    chosen, folder = Preparing.of(options), Path(out).expanduser()
    _check_free(folder)
    files, val_files = find_splits(data, chosen.val)
    implied = None if chosen.tokenizer else implied_tokenizer(files)
    tokenizer = implied or load_tokenizer(os.fspath(chosen.tokenizer or "gpt2"), files, chosen.fields)
    tokenizer = tokenizer.with_plain_end(chosen.plain_end_of_text)
    contents: dict[str, Corpus | Path] = {}
    tokens = {}
    for split, own in {"train": files, "val": val_files}.items():
        if own:
            tokens[split], parts = _tokenize(split, own, tokenizer, chosen.fields)
            contents |= parts
    record = {"format": PREPARED_VERSION, "rows": holds_rows(files), "files": list(contents)}
    try:
        _write(folder, record, tokenizer, contents)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from error
    return Prepared(folder, tokens)


def _check_free(folder: Path) -> None:
    if os.path.lexists(folder) and not (os.access(folder, os.R_OK) and folder.is_dir() and not any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder, and would be overwritten. Choose another --out.")


def _tokenize(
    split: str, files: Sequence[Path], tokenizer: Tokenizer, fields: Fields
) -> tuple[int, Mapping[str, Corpus | Path]]:
    """The number of tokens, and by file name what is to be written or copied."""
    if paths := conversation_files(files, tokenizer, fields):
        examples = from_conversations([open_conversations(path, tokenizer.size) for path in paths], _ANY_LENGTH)
        log.info(f"{split}: {examples.counts}. Loss falls on what is in [[ ]]:\n{examples.preview(tokenizer)}")
        return len(examples), {f"{split}-{at:05}.examples": path for at, path in enumerate(paths)}
    corpus = load_corpus(files, tokenizer, fields)
    target_count(corpus)
    return len(corpus), {f"{split}.npy": corpus}


def _write(folder: Path, record: dict[str, Any], tokenizer: Tokenizer, contents: dict[str, Corpus | Path]) -> None:
    """The record comes first. It claims the folder, and lists the files, so one that a crash left out is missed."""
    _check_free(folder)
    folder.mkdir(parents=True, exist_ok=True)
    texts, claim = tokenizer.files(), (folder / PREPARED).open("x")
    try:
        with claim:
            claim.write(json.dumps(record, indent=2) + "\n")
        for name, text in texts.items():
            write_text(folder / name, text)
        for name, source in contents.items():
            with replacing(folder / name) as aside:
                if isinstance(source, Path):
                    shutil.copyfile(source, aside)
                else:
                    _save(source, id_type(tokenizer.size), aside)
    except BaseException:
        for name in (*contents, *texts, PREPARED):
            (folder / name).unlink(missing_ok=True)
        raise


def _save(corpus: Corpus, dtype: str, path: Path) -> None:
    with path.open("wb") as file:
        header = {"descr": dtype, "fortran_order": False, "shape": (len(corpus),)}
        np.lib.format.write_array_header_1_0(file, header)  # type: ignore[no-untyped-call, unused-ignore]
        file.writelines(piece.astype(dtype, copy=False).data for piece in corpus.pieces())
