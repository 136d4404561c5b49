"""The rows of a file, whatever its format.

DuckDB streams JSON and Parquet. Python's own parsers read JSON Lines, CSV and TSV, and can name a bad line. DuckDB
takes longer to start than a small file takes to read; of CSV, its strict mode refuses mixed line endings, and its
lenient mode drops text without a word.
"""

import csv
import glob
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from hotloop.data.reading import COMPRESSIONS, read_blocks, read_lines
from hotloop.data.sources import file_format
from hotloop.errors import UserError

LARGEST_ROW = 16 << 20  # DuckDB's buffers are a multiple of this
LARGEST_WRAPPER = 256 << 20  # a JSON object that holds the rows in a field, and so is read whole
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
_SURROGATE = re.compile(r"\\u[dD]")


class Row(NamedTuple):
    fields: dict[str, Any]  # by `field_name`. Numbers are text
    number: int
    place: Callable[[int], str]  # of that number, in words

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
        if read is _lines and _starts_array(file):
            read = _json
        row = None
        for row in read(file, names):
            yield row
        if row is None:
            raise UserError(f"{file} has no rows. Add some, or leave it out.")


def _starts_array(file: Path) -> bool:
    return bool(re.match(r"\s*\[\s*\{", next(read_blocks(file), "")))


@cache
def _duckdb() -> tuple[Any, type[Exception]]:
    """One empty database, since opening it takes longer than reading a small file; and the class of its errors."""
    try:
        import duckdb
    except ImportError as error:
        raise UserError("JSON and Parquet are read with DuckDB. Run `pip install duckdb`.") from error
    return duckdb.connect(config=_SETTINGS), duckdb.Error


def _query(file: Path, select: str, **options: Any) -> Iterator[str | None]:
    """`select` has {} for a reader's arguments. The path is absolute, escaped and bound: never a URL, glob or SQL."""
    database, failure = _duckdb()
    arguments = ", ".join(["$file", "hive_partitioning = false", *(f"{name} = ${name}" for name in options)])
    try:
        with database.cursor() as cursor:
            cursor.execute("SET enable_progress_bar = false")
            cursor.execute(select.format(arguments), {"file": glob.escape(str(file.absolute())), **options})
            while rows := cursor.fetchmany(256):
                yield from chain.from_iterable(rows)
    except (failure, UnicodeDecodeError) as error:
        _duckdb.cache_clear()  # some errors leave the database unusable
        raise _UnreadableError(error) from error


def _refusal(file: Path, error: Exception, fix: str) -> UserError:
    return UserError(f"{file} cannot be read ({str(error).strip().splitlines()[0][:200]}). {fix}")


def _objects(file: Path, largest: int) -> Iterator[Any]:
    compression = COMPRESSIONS.get(file.suffix.lower(), "uncompressed")
    options = {"format": "auto", "maximum_object_size": largest, "compression": compression}
    return map(_decoded, _query(file, "FROM read_json_objects({})", **options))


def _decoded(text: str | None) -> Any:
    """None unless `text` is JSON, and its strings are text: an escape can also spell half a character."""
    try:
        value = text and _JSON.decode(text)
        if text and _SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        return None
    return value


def _as_rows(numbered: Iterable[tuple[int, Any]], place: Callable[[int], str]) -> Iterator[Row]:
    names = None
    for number, value in numbered:
        if not isinstance(value, dict):
            raise UserError(f"{place(number)}: this is not a JSON object with valid text. Mend or remove it.")
        if value.keys() != names:  # or else they are the last row's, and in the right form already
            value = {field_name(name): cell for name, cell in value.items()}
            names = value.keys()
        yield Row(value, number, place)


def _by_number(file: Path, number: int) -> str:
    return f"{file}, row {number + 1}"


def _by_line(file: Path, number: int) -> str:
    return f"{file}, line {number}"


def _parquet(file: Path, _: Collection[str]) -> Iterator[Row]:
    # Some writers store text as bytes, which to_json would escape.
    cell = "if(typeof(COLUMNS(*)) = 'BLOB', to_json(try(decode(try_cast(COLUMNS(*) AS BLOB)))), to_json(COLUMNS(*)))"
    table = rf"SELECT {cell} AS '\0' FROM read_parquet({{}})"
    texts = _query(file, f"SELECT to_json(hotloop_row) FROM ({table}) hotloop_row")
    try:
        yield from _as_rows(enumerate(map(_decoded, texts)), partial(_by_number, file))
    except _UnreadableError as error:
        raise _refusal(file, error, "Write or fetch it again.") from error


def _lines(file: Path, _: Collection[str]) -> Iterator[Row]:
    values = ((number, _decoded(line)) for number, line in enumerate(read_lines(file), 1) if line.strip())
    return _as_rows(values, partial(_by_line, file))


def _json(file: Path, names: Collection[str]) -> Iterator[Row]:
    def unwrapped(value: Any) -> Any:
        if isinstance(value, dict) and value and all(isinstance(x, dict) for x in value.values()):  # as pandas writes
            keys = dict.fromkeys(key for column in value.values() for key in column)
            return ({name: column.get(key) for name, column in value.items()} for key in keys)
        if not isinstance(value, dict) or any(field_name(name) in names for name in value):
            return [value]
        lists = [name for name, x in value.items() if isinstance(x, list) and x and isinstance(x[0], dict)]
        if len(lists) > 1:
            raise UserError(f"{file} has rows under {' and '.join(lists[:5])}. Save each list as a file of its own.")
        return value[lists[0]] if lists else [value]

    largest = LARGEST_ROW if _starts_array(file) else LARGEST_WRAPPER
    rows = (row for value in _objects(file, largest) for row in unwrapped(value))
    try:
        yield from _as_rows(enumerate(rows), partial(_by_number, file))
    except _UnreadableError as error:
        if "maximum_object_size" in str(error):
            raise UserError(f"{file} has an object of over {largest >> 20} MiB. Save it as JSON Lines.") from error
        _name_bad_line(file)
        raise _refusal(file, error, "Mend it, or save it as JSON Lines.") from error
    # This pass also notices a wrong gzip checksum, and a zstd stream that is cut short, which DuckDB overlooks.
    ends = (text[-1] for block in read_blocks(file) if (text := block.rstrip()))
    if "".join(ends).endswith((",", "[")):  # DuckDB takes an array that is cut short after a row for a whole one
        _name_bad_line(file)


def _name_bad_line(file: Path) -> None:
    """DuckDB counts a JSON file's values, not its lines."""
    text, at, filled = "".join(read_blocks(file)), 0, re.compile(r"\S")
    try:
        while start := filled.search(text, at):
            at = _JSON.raw_decode(text, start.start())[1]
    except json.JSONDecodeError as error:
        raise UserError(f"{file}, line {error.lineno}: this is not valid JSON ({error.msg}). Mend it.") from error


def _header(file: Path, names: Collection[str]) -> tuple[int, str]:
    """The index and text of the first line that has some of `names`. What stands above it is a title."""
    top = list(islice(read_lines(file), _LINES_ABOVE_HEADER))
    widths = [1]
    for at, line in enumerate(top):
        cells = [name for cell in re.split(f"[{_DELIMITERS}]", line) if (name := field_name(cell.strip(' "')))]
        known = sum(cell in names for cell in cells)
        # One such word under a line as full as its own is more likely a value, under a header of other names.
        if known > 1 or (known and max(widths) < max(len(cells), 2)):
            return at, line
        widths.append(len(cells))
    # For the message that lists the fields: the first line of several cells. Rows may well have more commas than it.
    several = [min(len(re.findall(f'(?:"[^"]*"?|[^"{_DELIMITERS}])+', line.strip())), 2) for line in top[:5]]
    at = max(range(len(several)), key=several.__getitem__, default=0)
    return at, "".join(top[at : at + 1])


def _table(file: Path, names: Collection[str]) -> Iterator[Row]:
    skip, header = _header(file, names)
    delimiter = max(_DELIMITERS, key=header.count)
    csv.field_size_limit(max(csv.field_size_limit(), LARGEST_ROW))
    lines = (line + "\n" for line in islice(read_lines(file), skip, None))
    records = csv.reader(lines, delimiter=delimiter, skipinitialspace=f"{delimiter} " in header, strict=True)
    line, place = skip + 1, partial(_by_line, file)
    try:
        columns = [field_name(cell) for cell in next(records, [])]
        if twice := next((name for name in names if columns.count(name) > 1), None):
            raise UserError(f"{file} has two columns called '{twice}'. Rename one.")
        line = skip + records.line_num + 1
        for record in records:
            if any(map(str.strip, record)):
                if any(map(str.strip, record[len(columns) :])) or any(x in names for x in columns[len(record) :]):
                    raise csv.Error(f"the header has {len(columns)} cells, and the row {len(record)}")
                yield Row(dict(zip_longest(columns, record[: len(columns)])), line, place)
            line = skip + records.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{place(line)}: this row cannot be read ({error}).\n"
            "Put quotes around a cell that holds the delimiter, a line break or a quote, and double the quotes in it."
        ) from error
