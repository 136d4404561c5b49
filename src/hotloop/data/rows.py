"""Rows of JSON Lines, JSON, CSV, TSV and Parquet files, all parsed by DuckDB."""

import glob
import json
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from hotloop.data.sources import COMPRESSIONS, file_format, is_compressed, read_blocks, read_lines
from hotloop.errors import UserError

LARGEST_JSON_VALUE = 256 << 20
LARGEST_CSV_ROW = 16 << 20
_LINES_ABOVE_HEADER = 100
_DELIMITERS = "\x1f,;\t|"  # the first is for a header of one column, and is not found in text
_SETTINGS: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "threads": 1,  # the tokenizer has the other cores
    "temp_directory": "",
}
# A number keeps its spelling, and the NaN that pandas writes for an empty cell is no value.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None)


class Row(NamedTuple):
    fields: dict[str, Any]  # by `field_name`. Numbers are text
    number: int  # in its file, from 0
    place: Callable[[int], str]  # slow: it may read the file again

    def field(self, name: str, kind: Any) -> Any:
        if not isinstance(self.fields.get(name), kind):
            found = ", ".join(self.fields) or "nothing"
            raise UserError(f"'{name}' is missing or of the wrong kind; the row has {found}. Check --task.")
        return self.fields[name]

    def error(self, cause: object) -> UserError:
        return UserError(f"{self.place(self.number)}: {cause}")

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the row's place before any UserError."""
        try:
            yield
        except UserError as error:
            raise self.error(error) from error


class _UnreadableError(Exception):
    """DuckDB's refusal of a file."""


@lru_cache(1024)
def field_name(name: str) -> str:
    return name.strip().lower()


def read_rows(files: Sequence[Path], names: Collection[str]) -> Iterator[Row]:
    """Blank rows are passed over, and a file without any row is an error. An unknown suffix means JSON Lines.

    `names` are the fields that the caller looks for. They tell a header from a title, and a row from a wrapper.
    """
    for file in files:
        read = {".csv": _table, ".tsv": _table, ".json": _json, ".parquet": _parquet}.get(file_format(file), _lines)
        row = None
        for row in read(file, names):
            yield row
        if is_compressed(file) and read is not _parquet:  # DuckDB takes a truncated stream for a shorter file
            deque(read_blocks(file), 0)
        if row is None:
            raise UserError(f"{file} has no rows. Add some, or leave it out.")


def _query(file: Path, select: str, **options: Any) -> Iterator[tuple[Any, ...]]:
    """`select` has {} for a reader's arguments. The path is absolute, escaped and bound: never a URL, glob or SQL."""
    import duckdb

    arguments = ", ".join(["$file", "hive_partitioning = false", *(f"{name} = ${name}" for name in options)])
    try:
        with duckdb.connect(config=_SETTINGS) as connection:
            connection.execute("SET enable_progress_bar = false")
            connection.execute(select.format(arguments), {"file": glob.escape(str(file.absolute())), **options})
            while rows := connection.fetchmany(256):
                yield from rows
    except (duckdb.Error, UnicodeDecodeError) as error:
        raise _UnreadableError(error) from error


def _compression(file: Path) -> str:
    return COMPRESSIONS.get(file.suffix.lower(), "uncompressed")


def _refusal(file: Path, error: Exception, fix: str) -> UserError:
    return UserError(f"{file} cannot be read ({str(error).strip().splitlines()[0][:200]}). {fix}")


def _objects(file: Path, **options: Any) -> Iterator[Any]:
    options |= {"compression": _compression(file), "maximum_object_size": LARGEST_JSON_VALUE}
    return (_decoded(text) for (text,) in _query(file, "FROM read_json_objects({})", **options))


def _decoded(text: str | None) -> Any:
    try:
        return text and _JSON.raw_decode(text)[0]
    except (ValueError, RecursionError):
        return None


def _as_rows(values: Iterator[Any], place: Callable[[int], str]) -> Iterator[Row]:
    for number, value in enumerate(values):
        if not isinstance(value, dict):
            raise UserError(f"{place(number)}: this is not a JSON object with valid text. Mend or remove it.")
        yield Row({field_name(name): cell for name, cell in value.items()}, number, place)


def _by_number(file: Path, number: int) -> str:
    return f"{file}, row {number + 1}"


def _parquet(file: Path, _: Collection[str]) -> Iterator[Row]:
    texts = _query(file, "SELECT to_json(hotloop_row) FROM read_parquet({}) hotloop_row")
    try:
        yield from _as_rows((_decoded(text) for (text,) in texts), partial(_by_number, file))
    except _UnreadableError as error:
        raise _refusal(file, error, "Write or fetch it again.") from error


def _lines(file: Path, _: Collection[str]) -> Iterator[Row]:
    def place(number: int) -> str:
        filled = (at for at, line in enumerate(read_lines(file), 1) if line.strip(" \t\v\f"))
        return f"{file}, line {next(islice(filled, number, None))}"

    try:  # a bad line comes as NULL, in its place
        yield from _as_rows(_objects(file, format="newline_delimited", ignore_errors=True), place)
    except _UnreadableError as error:
        raise _refusal(file, error, f"Give an object a line, each under {LARGEST_JSON_VALUE >> 20} MiB.") from error


def _json(file: Path, names: Collection[str]) -> Iterator[Row]:
    def unwrapped(value: Any) -> Any:
        if not isinstance(value, dict) or any(field_name(name) in names for name in value):
            return [value]
        lists = [name for name, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
        if len(lists) > 1:
            raise UserError(f"{file} has rows under {' and '.join(lists[:5])}. Save each list as a file of its own.")
        return value[lists[0]] if lists else [value]

    try:
        rows = (row for value in _objects(file, format="auto") for row in unwrapped(value))
        yield from _as_rows(rows, partial(_by_number, file))
    except _UnreadableError as error:
        if "maximum_object_size" not in str(error):
            _name_bad_line(file)
        raise _refusal(file, error, "Save it as JSON Lines.") from error


def _name_bad_line(file: Path) -> None:
    """DuckDB counts a JSON file's values, not its lines."""
    text, at, filled = "".join(read_blocks(file)), 0, re.compile(r"\S")
    try:
        while start := filled.search(text, at):
            at = _JSON.raw_decode(text, start.start())[1]
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}). Mend it.") from error


def _table(file: Path, names: Collection[str]) -> Iterator[Row]:
    """The header is the first line that has one of `names`. It sets the delimiter, and what is above is a title.

    DuckDB's own detection takes a title for the header, and drops the rows above one that has a cell too many.
    """
    top = list(islice(read_lines(file), _LINES_ABOVE_HEADER))
    cells = ([field_name(cell.strip(' "')) for cell in re.split(f"[{_DELIMITERS}]", line)] for line in top)
    skip = next((at for at, line in enumerate(cells) if not set(line).isdisjoint(names)), None)
    if skip is None:  # the fullest line gives the best message about the fields
        skip = max(range(len(top[:5])), key=lambda at: len(re.findall(f"[^{_DELIMITERS}]+", top[at])), default=0)
    header = "".join(top[skip : skip + 1])
    delimiter = max(_DELIMITERS, key=header.count)
    records = partial(
        _query,
        file,
        "FROM read_csv({})",
        auto_detect=False,
        header=False,
        skip=skip,
        delim=delimiter,
        quote='"',
        escape='"',
        columns={f"c{at}": "VARCHAR" for at in range(header.count(delimiter) + 1)},
        compression=_compression(file),
        max_line_size=LARGEST_CSV_ROW,
        buffer_size=2 * LARGEST_CSV_ROW,
    )

    def place(number: int) -> str:
        return _by_number(file, number + skip)

    try:
        found = enumerate(records())
        columns = [field_name(cell or "") for cell in next(found, (0, ()))[1]]
        if twice := next((name for name in names if columns.count(name) > 1), None):
            raise UserError(f"{file} has two columns called '{twice}'. Rename one.")
        for number, record in found:
            if any(record):
                texts = (cell and cell.replace("\r\n", "\n").replace("\r", "\n") for cell in record)
                yield Row(dict(zip(columns, texts, strict=True)), number, place)
    except _UnreadableError as error:
        raise _refusal(file, error, "Put quotes around cells that hold the delimiter.") from error
