"""`--config`: a command's data, folder and options as TOML. Paths in it are relative to the file."""

import glob
import json
import os
import tomllib
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

from hotloop.data.reading import read_blocks
from hotloop.data.sources import Paths, as_list
from hotloop.data.tokenizer_sources import is_tokenizer_word
from hotloop.errors import UserError
from hotloop.training.options import Options

CONFIG = "train.toml"  # in a run folder
_HEADING = "# `hotloop train --config` with this file resumes the run, and with another --out repeats it.\n"
_KINDS = {"data": list, "out": str} | {each.name: each.metadata["kind"] for each in fields(Options)}


def with_config(config: str | os.PathLike[str] | None, given: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of the file, if there is one, overridden by those that were `given`."""
    stored = {} if config is None else _read(Path(config).expanduser())
    if given.get("steps") or given.get("epochs"):  # two ways to say one thing
        stored = {name: value for name, value in stored.items() if name not in ("steps", "epochs")}
    return stored | {_keyword(name): value for name, value in given.items()}


def config_text(data: Paths, options: Options) -> str:
    """For the run's own folder. What was left to hotloop is left out, so that the file names the very same run."""
    chosen = _anchored({"data": data} | options.given(), Path.cwd())
    lines = [f"{name.removesuffix('_')} = {_as_toml(value)}\n" for name, value in ({"out": "."} | chosen).items()]
    return "".join([_HEADING, *lines]).encode(errors="replace").decode()  # a path need not be Unicode, but TOML must


def _as_toml(value: Any) -> str:
    """JSON's strings, finite numbers, booleans and lists are TOML's too, but for one control character."""
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", r"\u007f")


def _keyword(name: str) -> str:
    return "from_" if name == "from" else name.replace("-", "_")


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = {_keyword(name): value for name, value in tomllib.loads("".join(read_blocks(path))).items()}
    except tomllib.TOMLDecodeError as error:
        raise UserError(f'{path} is not valid TOML: {error}. Write a line an option, as in size = "124m".') from error
    try:
        for name, value in stored.items():
            _check_kind(name, value)
        Options.of({name: value for name, value in stored.items() if name not in ("data", "out")})
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error
    if "out" in stored:
        stored["out"] = path.parent / Path(stored["out"]).expanduser()
    return _anchored(stored, path.absolute().parent)


def _check_kind(name: str, value: Any) -> None:
    """Those of numbers and switches are checked with the options."""
    kind = _KINDS.get(name)
    if isinstance(value, dict):
        raise UserError(f"[{name}] is a table. Put all options at the top level.")
    texts = value if kind is list and isinstance(value, list) else [value]
    if kind in (str, list) and not all(isinstance(text, str) for text in texts):
        wanted = "a text in quotes" + " or a list of them" * (kind is list)
        raise UserError(f"{name.removesuffix('_')} must be {wanted}, not {value!r}.")


def _anchored(keywords: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """With the paths of all inputs made absolute. A model or tokenizer that is not in `base` keeps its name."""
    found = dict(keywords)
    for name, value in keywords.items():
        if name == "data" or (name == "val" and as_list(value) != ["none"]):
            found[name] = [_anchored_pattern(pattern, base) for pattern in as_list(value)]
        elif name in ("from_", "tokenizer") and _is_local(name, os.fspath(value), base):
            found[name] = str(base / Path(value).expanduser())
    return found


def _anchored_pattern(pattern: str, base: Path) -> str:
    """A glob's base is not part of the glob, whatever characters it has."""
    path = Path(pattern).expanduser()
    plain = os.path.exists(base / path) or glob.escape(pattern) == pattern  # noqa: PTH110, Path's may raise
    return pattern and str((base if plain else Path(glob.escape(str(base)))) / path)


def _is_local(option: str, value: str, base: Path) -> bool:
    if option == "tokenizer" and is_tokenizer_word(value, base):
        return False
    return value.startswith(".") or (bool(value) and os.path.exists(base / value))  # noqa: PTH110
