"""A list of accession numbers, as a RIS exports it or a person types it."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gateway import spreadsheets
from gateway.errors import UsageError

_HEADING = re.compile(r"acc(ession)?\.?_?(numbers?|num|no|nr|id|#)?\.?|accessions")
_PATIENT = ("patient_id", "patientid", "mrn")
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
    table, column, shift = _table(path)
    found: dict[tuple[str, str | None], Accession] = {}
    for row in (row for row in table.rows if column in row.cells):
        number, line = row.cells[column], row.line - shift
        if _ROUNDED.fullmatch(number):
            problem = "a spreadsheet has rounded it; format the column as text, and export again"
            raise UsageError(f"{path}, line {line}: {number!r}: {problem}")
        patient = next((row.cells[name] for name in _PATIENT if name in row.cells), None)
        found.setdefault((number, patient), Accession(number, patient, line))
    if not found:
        raise UsageError(f"{path} has no accession numbers")
    return list(found.values())


def _table(path: Path) -> tuple[spreadsheets.Table, str, int]:
    """With the column, and by how much the table's lines are ahead of the file's."""
    cells = spreadsheets.every_cell(path)
    headings = {key for cell in cells if _HEADING.fullmatch(key := spreadsheets.key(cell))}
    # A title above the table may look like a heading too, but is seldom the longer one.
    for heading in sorted(headings, key=lambda key: (key == "accessions", -len(key), key))[:1]:
        return spreadsheets.read_file(path, [heading]), heading, 0
    if not any(re.search(r"[,;\t|]", cell) for cell in cells):
        with suppress(UnicodeDecodeError):
            content = f"accession\n{path.read_bytes().decode('utf-8-sig')}".encode()
            return spreadsheets.read(str(path), content, ["accession"]), "accession", 1
    raise UsageError(f"{path}: no column is headed accession or accession number")
