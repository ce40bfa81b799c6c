"""Reads gene sets: a GMT file, as Reactome publishes, or a table of names and genes."""

import gzip
import re
from pathlib import Path

from gateway import spreadsheets
from gateway.errors import UsageError
from inference.terms import gene_symbol


def read(path: Path) -> dict[str, frozenset[str]]:
    """A name that is on several lines has the genes of all of them."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    try:
        if ".gmt" in suffixes:
            lines = [line.split("\t") for line in _content(path).decode("utf-8-sig").splitlines()]
            sets = [(cells[0].strip(), " ".join(cells[2:])) for cells in lines]
        else:
            columns = ("name", "genes")
            table = (
                spreadsheets.read(str(path), _content(path), columns)
                if suffixes[-1:] == [".gz"]
                else spreadsheets.read_file(path, columns)
            )
            sets = [(table.parse(r, "name", str), r.cells.get("genes", "")) for r in table.rows]
    except (OSError, EOFError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} cannot be read: {error}") from None
    found: dict[str, frozenset[str]] = {}
    for name, genes in sets:
        if members := frozenset(map(gene_symbol, re.findall(r"[^\s,;|]+", genes))):
            found[name] = found.get(name, frozenset()) | members
    if not found:
        raise UsageError(f"{path} lists no pathway with genes")
    return found


def _content(path: Path) -> bytes:
    return gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
