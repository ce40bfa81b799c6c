"""A list of accession numbers, as a RIS exports it or a person types it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gateway import spreadsheets
from gateway.errors import UsageError

_HEADING = re.compile(r"acc(ession)?\.?_?(numbers?|num|no|nr|id|#)?\.?|accessions")
_ID = "patient_id"
_PATIENT = (_ID, "patientid", "mrn")
# What a spreadsheet leaves of a long number.
_ROUNDED = re.compile(r"\d[.,]\d+E\+\d+", re.IGNORECASE)


@dataclass(frozen=True)
class Accession:
    """With a `patient`, only that ID's study is meant."""

    number: str
    patient: str | None = None
    line: int = 0


def read(path: Path) -> list[Accession]:
    """A table with a column of them, or a text file with one to a line."""
    cells = spreadsheets.every_cell(path)
    keys = set(map(spreadsheets.key, cells))
    # A title above the table may look like a heading too.
    headings = sorted(filter(_HEADING.fullmatch, keys), key=lambda k: (k == "accessions", k))
    numbers = _column(path, headings[0]) if headings else _lines(path, cells)
    named = [name for name in _PATIENT if name in keys and headings]
    patients = _column(path, named[0]) if named else {}
    found: dict[tuple[str, str | None], Accession] = {}
    for line, number in numbers.items():
        if _ROUNDED.fullmatch(number):
            problem = "a spreadsheet has rounded it; format the column as text, and export again"
            raise UsageError(f"{path}, line {line}: {number!r}: {problem}")
        found.setdefault((number, patients.get(line)), Accession(number, patients.get(line), line))
    if not found:
        raise UsageError(f"{path} has no accession numbers")
    return list(found.values())


def _column(path: Path, heading: str) -> dict[int, str]:
    """By line. It is read as the ID column, where nothing is taken for a number or a date."""
    renamed = {"another_id": _ID, _ID: heading}
    table = spreadsheets.read_file(path, [_ID], renamed)
    return {row.line: row.cells[_ID] for row in table.rows if _ID in row.cells}


def _lines(path: Path, cells: set[str]) -> dict[int, str]:
    if not any(re.search(r"[,;\t|]", cell) for cell in cells):
        with suppress(UnicodeDecodeError):
            lines = enumerate(map(str.strip, path.read_text("utf-8-sig").splitlines()), 1)
            return {line: text.strip('"') for line, text in lines if text}
    raise UsageError(f"{path}: no column is headed accession or accession number")
