"""What lies beside token files and tells how they were made: a prepared folder's record, or nanoGPT's meta.pkl."""

import io
import json
import pickle
import pickletools
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NoReturn

from hotloop.data.reading import read_blocks, reading
from hotloop.data.sources import CHARACTER_TABLE, PREPARED, is_token_file
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.data.vocabulary import character_vocabulary
from hotloop.errors import UserError

PREPARED_VERSION = 1
_LARGEST_TABLE = 64 << 20
# All that dictionaries and lists of numbers and strings need. None of these imports or calls anything.
_OPCODES = {
    *("PROTO", "FRAME", "STOP", "MARK", "MEMOIZE", "PUT", "BINPUT", "LONG_BINPUT", "GET", "BINGET", "LONG_BINGET"),
    *("EMPTY_DICT", "DICT", "SETITEM", "SETITEMS", "EMPTY_LIST", "LIST", "APPEND", "APPENDS", "NONE", "NEWTRUE"),
    *("NEWFALSE", "INT", "BININT", "BININT1", "BININT2", "BINFLOAT", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE"),
}


def implied_tokenizer(files: Sequence[Path]) -> Tokenizer | None:
    """The tokenizer that wrote the token files among `files`, if their folders tell. They must agree."""
    found = list(_tokenizers(files).items())
    for folder, other in found[1:]:
        if other.vocabulary() != found[0][1].vocabulary():
            raise UserError(f"{found[0][0]} and {folder} were made with different tokenizers. Use one of them.")
    return found[0][1] if found else None


def check_tokenizer(files: Sequence[Path], tokenizer: Tokenizer) -> None:
    """Refuses a tokenizer to which the ids of `files` mean something else. Tokens that were added later do no harm."""
    for folder, own in _tokenizers(files).items():
        if not own.vocabulary().items() <= tokenizer.vocabulary().items():
            raise UserError(
                f"The tokens in {folder} were made with another tokenizer ({own.size:,} ids) than the one in use "
                f"({tokenizer.size:,} ids). Give the text itself, or prepare it with this tokenizer."
            )
        if own.plain_end != tokenizer.plain_end and own.end_of_text is not None:
            flag = f"--{'' if own.plain_end else 'no-'}plain-end-of-text"
            raise UserError(f"{folder} was prepared with {flag}. Give that option here too, or prepare it again.")


def prepared_record(folder: Path) -> dict[str, Any]:
    """What `hotloop prepare` noted about the folder; nothing if it did not write it."""
    path = folder / PREPARED
    if not path.exists():
        return {}
    try:
        record = dict(json.loads("".join(read_blocks(path))))
        version = record["format"]
        missing = (
            [name for name in record["files"] if not (folder / name).exists()] if version == PREPARED_VERSION else []
        )
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise UserError(f"{path} is damaged. Prepare the data again, into a new folder.") from error
    if version != PREPARED_VERSION:
        raise UserError(
            f"{folder} has format {version!r}, and this hotloop reads format {PREPARED_VERSION}. "
            "Update hotloop, or prepare the data again."
        )
    if missing:
        raise UserError(f"{folder} lacks {missing[0]}. Prepare the data again, into a new folder.")
    return record


def read_character_table(path: Path) -> Tokenizer | None:
    """The characters of nanoGPT's meta.pkl, or None if it lists none. The file is read as data and never run."""
    with reading(path), path.open("rb") as file:
        raw = file.read(_LARGEST_TABLE)
    try:
        for opcode, argument, _ in pickletools.genops(raw):
            # The unpickler sets aside memory for any index or frame that it is given.
            huge = opcode.name.endswith(("PUT", "FRAME")) and not 0 <= int(argument or 0) <= len(raw)
            if huge or opcode.name not in _OPCODES:
                raise ValueError(f"it holds {opcode.name}")
        meta = _DataUnpickler(io.BytesIO(raw)).load()
        if "itos" not in meta.keys():  # noqa: SIM118
            return None
        characters = [meta["itos"][token] for token in range(len(meta["itos"]))]
        ids = {character: token for token, character in enumerate(characters)}
        if not ids or len(ids) < len(characters) or any(len(character) != 1 for character in ids):
            raise ValueError("'itos' is not a table of single characters")
        definition = json.loads(character_vocabulary([]))
        definition["model"]["vocab"] = ids
        "".join(ids).encode()  # refuses what is not text
    except (pickle.UnpicklingError, ValueError, LookupError, TypeError, AttributeError, EOFError) as error:
        raise UserError(
            f"{path} is not nanoGPT's plain table of characters ({error}). Remove it, and give --tokenizer."
        ) from error
    return Tokenizer(json.dumps(definition))


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _versions(folder: Path) -> frozenset[object]:
    """Changes with any file of the folder's tokenizer, which are JSON and Jinja."""
    return frozenset((x.name, x.stat().st_size, x.stat().st_mtime_ns) for x in folder.glob("*.j*") if x.is_file())


@lru_cache(4)
def _prepared_tokenizer(folder: Path, versions: object) -> Tokenizer:
    """A run asks for it to choose its own, and again to check each split."""
    return load_tokenizer(str(folder), [])


def _tokenizers(files: Sequence[Path]) -> dict[Path, Tokenizer]:
    found = {}
    for folder in dict.fromkeys(file.parent for file in files if is_token_file(file)):
        if prepared_record(folder):
            found[folder] = _prepared_tokenizer(folder.absolute(), _versions(folder))
        elif (folder / CHARACTER_TABLE).is_file() and (tokenizer := read_character_table(folder / CHARACTER_TABLE)):
            found[folder] = tokenizer
    return found
