"""From files to what a run trains on."""

from collections.abc import Sequence
from itertools import groupby
from pathlib import Path

from hotloop.data.corpus import Corpus, load_corpus
from hotloop.data.example_files import open_conversations, tokenize_conversations
from hotloop.data.examples import Examples, from_conversations, from_documents
from hotloop.data.fields import BY_NAME, Fields, holds_conversations
from hotloop.data.origins import check_tokenizer, prepared_record
from hotloop.data.prompts import end_of_text
from hotloop.data.sources import file_format, is_row_file
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError


def load_data(
    files: Sequence[Path], tokenizer: Tokenizer, context: int, fields: Fields = BY_NAME, isolate: bool = False
) -> Corpus | Examples:
    """Examples for rows of prompts and answers or of messages; a Corpus for text, tokens and rows of text.

    With `isolate`, data that has rows of text gives Examples too, so that no document sees another.
    """
    if paths := conversation_files(files, tokenizer, fields):
        parts = [open_conversations(path, tokenizer.size) for path in paths]
        if len({part.template for part in parts}) > 1:
            raise UserError("Parts of the data were prepared with different chat templates. Prepare them together.")
        return from_conversations(parts, context)
    if isolate and holds_rows(files):
        end = end_of_text(tokenizer)
        return from_documents(load_corpus(files, tokenizer, fields), end, context)
    return load_corpus(files, tokenizer, fields)


def conversation_files(files: Sequence[Path], tokenizer: Tokenizer, fields: Fields) -> list[Path]:
    """The files of examples that `files` are or give, or none if `files` hold documents. Refuses what does not fit."""
    check_tokenizer(files, tokenizer)
    if fields != BY_NAME and not holds_rows(files):
        raise UserError("Fields were named, but the data has no rows. Give JSON Lines, JSON, CSV, TSV or Parquet.")
    kinds = {file_format(file) == ".examples" or holds_conversations(file, fields): file for file in files}
    if len(kinds) > 1:
        raise UserError(
            f"{kinds[True]} holds examples, but {kinds[False]} holds plain text or tokens. "
            f"Give one kind, as with the glob '*{kinds[True].suffix}'."
        )
    paths: list[Path] = []
    for rows, group in groupby(files if True in kinds else (), is_row_file):
        own = list(group)
        paths += [tokenize_conversations(own, tokenizer, fields)] if rows else own
    return paths


def holds_rows(files: Sequence[Path]) -> bool:
    """Whether any of `files` has rows, or was prepared from rows."""
    folders = dict.fromkeys(file.parent for file in files)
    return any(map(is_row_file, files)) or any(prepared_record(folder).get("rows") for folder in folders)
