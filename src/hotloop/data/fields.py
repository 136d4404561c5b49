"""What a row means: which of its fields hold a document, or the turns of a conversation."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from hotloop.data.reading import BLOCK_CHARACTERS, read_blocks
from hotloop.data.rows import Row, field_name, read_rows
from hotloop.data.sources import is_row_file, is_token_file
from hotloop.errors import UserError

Messages = list[tuple[str, str]]  # role and content
SHOWN = "shown"  # the role of an assistant's turn that is read, but not learnt

_CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question")
_DETAILS = ("input", "context")  # they follow the prompt, as in Alpaca
_ANSWERS = ("completion", "output", "response", "answer")
_SYSTEMS = ("system", "system_prompt")
_ROLES = {"system": "system", "developer": "system", "user": "user", "human": "user"}
_ROLES |= {"assistant": "assistant", "gpt": "assistant", "model": "assistant"}


@dataclass(frozen=True)
class Fields:
    """The values of --text-field, --prompt-field and --completion-field. None finds a field by its usual names."""

    text: str | None = None
    prompt: str | None = None
    completion: str | None = None

    def __post_init__(self) -> None:
        if self.text and (self.prompt or self.completion):
            raise UserError("--text-field excludes --prompt-field and --completion-field. Give one kind.")

    @property
    def names(self) -> frozenset[str]:
        """Those that mark a row as one with data."""
        given = frozenset(field_name(name) for name in astuple(self) if name)
        return given or frozenset(("text", "input", *_CONVERSATIONS, *_PROMPTS, *_ANSWERS))


BY_NAME = Fields()


class _Shape(NamedTuple):
    """Either `whole`, a document or a list of messages, or the rest."""

    whole: str | None = None
    system: tuple[str, ...] = ()
    prompt: tuple[str, ...] = ()
    answer: str = ""


def read_contents(files: Sequence[Path], fields: Fields) -> Iterator[tuple[Row, str | Messages]]:
    """Each row of the row files, with its document or its conversation. Either may be empty."""
    columns, shape = None, _Shape()
    for row in read_rows(files, fields.names):
        try:
            if row.fields.keys() != columns:
                columns, shape = row.fields.keys(), _shape(tuple(row.fields), fields)
            contents = _contents(row.fields, shape)
        except UserError as error:
            raise row.error(error) from error
        yield row, contents


def holds_conversations(file: Path, fields: Fields) -> bool:
    """Going by its first row."""
    return is_row_file(file) and not isinstance(next(read_contents([file], fields))[1], str)


def read_texts(files: Sequence[Path], fields: Fields = BY_NAME) -> Iterator[str]:
    """All text of the text and row files, in pieces of at most BLOCK_CHARACTERS, to learn a tokenizer from."""
    for file in files:
        if is_row_file(file):
            for _, contents in read_contents([file], fields):
                yield from blocks(contents if isinstance(contents, str) else "\n".join(text for _, text in contents))
        elif not is_token_file(file):
            yield from read_blocks(file)


def blocks(text: str) -> Iterator[str]:
    return (text[at : at + BLOCK_CHARACTERS] for at in range(0, len(text), BLOCK_CHARACTERS))


@lru_cache(256)
def _shape(columns: tuple[str, ...], fields: Fields) -> _Shape:
    def present(names: Sequence[str], given: str | None = None) -> list[str]:
        return [name for name in ([field_name(given)] if given else names) if name in columns]

    def refusal(cause: str) -> UserError:
        listed = ", ".join(repr(name[:40]) for name in columns[:20] if name) or "none"
        return UserError(
            f"{cause}; the fields are {listed}.\n"
            "Name them with --prompt-field and --completion-field, or with --text-field for plain text."
        )

    for given in filter(None, astuple(fields)):
        if field_name(given) not in columns:
            raise refusal(f"there is no field '{given}'")
    system = tuple(present(_SYSTEMS))
    if not (fields.prompt or fields.completion) and (whole := present(_CONVERSATIONS, fields.text)):
        return _Shape(whole[0], system)
    answers = [name for name in present(_ANSWERS, fields.completion) if name not in present((), fields.prompt)]
    prompts = [name for name in present(_PROMPTS, fields.prompt) or present(["input"]) if name not in answers]
    if len(prompts) == len(answers) == 1:
        details = [name for name in present(_DETAILS) if name not in prompts + answers]
        return _Shape(None, system, (*prompts, *details), answers[0])
    if "text" in columns and not prompts + answers:
        return _Shape("text")
    raise refusal("it is not clear which fields to train on")


def _contents(cells: dict[str, Any], shape: _Shape) -> str | Messages:
    if shape.whole in _CONVERSATIONS or (shape.whole and isinstance(cells[shape.whole], list)):
        messages = _messages(cells[shape.whole], shape.whole)
    elif shape.whole:
        return _text(cells[shape.whole], shape.whole)
    else:
        messages = _turns(cells, shape.prompt, "user") + _turns(cells, (shape.answer,), "assistant")
    return [turn for turn in _turns(cells, shape.system, "system") if turn[1]] + messages if shape.system else messages


def _turns(cells: dict[str, Any], names: Sequence[str], role: str) -> Messages:
    """One turn of the fields' texts, or the messages that the first field lists."""
    first = cells[names[0]]
    if isinstance(first, list):
        listed = _messages(first, names[0])
        return [(SHOWN if (role, own) == ("user", "assistant") else own, text) for own, text in listed]
    text = first if isinstance(first, str) else _text(first, names[0])
    for name in names[1:]:
        if cells[name] and text.strip() and (detail := _text(cells[name], name)).strip():  # alone, it is no prompt
            text += "\n\n" + detail
    return [(role, text)]


def _messages(value: Any, name: str) -> Messages:
    try:
        listed = json.loads(value) if value and isinstance(value, str) else value or []  # a CSV cell holds it as JSON
        turns = [{field_name(key): x for key, x in message.items()} for message in listed]
        pairs = [(x["role"], x.get("content")) if "role" in x else (x["from"], x["value"]) for x in turns]
    except (ValueError, TypeError, AttributeError, KeyError, RecursionError) as error:
        raise UserError(f"'{name}' must be a list of objects with 'role' and 'content'. Mend or remove it.") from error
    messages = []
    for turn, (given, content) in zip(turns, pairs, strict=True):
        if not (role := _ROLES.get(str(given).lower())):
            raise UserError(f"the role {given!r} is not known. Use system, user or assistant.")
        if turn.get("tool_calls") or turn.get("function_call"):
            raise UserError("tool calls are not read. Write them into the message's content, or remove the row.")
        shown = role == "assistant" and turn.get("weight") in (0, "0", "0.0")  # as in OpenAI's files
        messages.append((SHOWN if shown else role, _text(content, "content")))
    return messages


def _text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if isinstance(value, list) and all(isinstance(x, dict) and isinstance(x.get("text"), str) for x in value):
        return "".join(part["text"] for part in value)  # OpenAI's parts
    raise UserError(f"'{name}' holds a list or an object, not text. Mend or remove it.")
