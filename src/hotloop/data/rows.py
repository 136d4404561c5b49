"""Rows of JSON Lines files."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotloop.data.sources import read_lines
from hotloop.errors import UserError


@dataclass(frozen=True)
class Row:
    fields: dict[str, Any]  # by names in lower case
    place: str

    def field(self, name: str, kind: Any) -> Any:
        if not isinstance(self.fields.get(name), kind):
            found = ", ".join(self.fields) or "nothing"
            raise UserError(f"'{name}' is missing or of the wrong kind; the row has {found}. Check --task.")
        return self.fields[name]

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Puts the row's place before any UserError."""
        try:
            yield
        except UserError as error:
            raise UserError(f"{self.place}: {error}") from error


def read_rows(files: Sequence[Path]) -> Iterator[Row]:
    """Blank lines are passed over. A file without any row is an error."""
    if not files:
        raise UserError("No data was given. Name a file of JSON Lines.")
    for file in files:
        row = None
        for number, line in enumerate(read_lines(file), 1):
            if line.strip():
                place = f"{file}, line {number}"
                try:
                    row = Row({name.strip().lower(): value for name, value in json.loads(line).items()}, place)
                except (ValueError, AttributeError, RecursionError) as error:
                    raise UserError(
                        f"{place}: this is not a JSON object. Give JSON Lines, an object a line."
                    ) from error
                yield row
        if row is None:
            raise UserError(f"{file} is empty. Give JSON Lines, an object a line.")
