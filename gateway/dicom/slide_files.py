"""Pairs the slide files in a folder with the links that its tables declare."""

import hashlib
import os
import time
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path

from gateway.dicom import links
from gateway.dicom.headers import Header
from gateway.dicom.layers import Linked
from gateway.dicom.links import Link, Scanned
from gateway.dicom.tiffs import open_tiff
from gateway.errors import UsageError

SUFFIXES = (".svs", ".ndpi", ".tif", ".tiff")
TABLES = ("links.csv", "links.tsv", "links.xlsx")
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 14
Rows = list[tuple[str, Link | UsageError]]


class Cause(StrEnum):
    NO_LINK = "no_link"
    BAD_LINK = "bad_link"
    BAD_TABLE = "bad_table"
    BAD_FILE = "bad_file"


@dataclass(frozen=True)
class Entry:
    """A slide file with its `header`, or with the `cause` and `reason` that it has none.

    A reason may quote the link, so it is shown to an operator and never logged.
    """

    path: Path
    stamp: str
    header: Header | None = None
    cause: Cause | None = None
    reason: str = ""

    @property
    def place(self) -> str:
        """An opaque id for its path."""
        return hashlib.sha256(os.fsencode(self.path)).hexdigest()[:16]

    def refused(self, cause: Cause, reason: str) -> "Entry":
        return replace(self, header=None, cause=cause, reason=reason)


def stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}"


def is_slide(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES and not _hidden(path)


def is_table(path: Path) -> bool:
    return path.name.lower().endswith(TABLES) and not _hidden(path)


def files_under(root: Path) -> list[Path]:
    """Raises OSError for a folder that cannot be listed, since it may hold a correction."""

    def fail(error: OSError) -> None:
        raise error

    found = []
    for folder, folders, names in os.walk(root, onerror=fail):
        folders[:] = [name for name in folders if not _hidden(Path(name))]
        found += [Path(folder, name) for name in names]
    return sorted(path for path in found if is_slide(path) or is_table(path))


class Survey:
    """Reads a file again only when it has changed, and a slide only once it has stopped."""

    def __init__(self, quiet_s: float = 0) -> None:
        self._quiet_s = quiet_s
        self._since: dict[tuple[Path, str], float] = {}
        self._tables: dict[tuple[Path, str], Rows | UsageError] = {}
        self._scans: dict[tuple[Path, str], Scanned | str] = {}

    def __call__(self, files: Iterable[Path]) -> list[Entry]:
        """A slide is left out while it, or a table that may name it, is being written."""
        stamps, states, now = {}, {}, time.monotonic()
        for path in files:
            with suppress(FileNotFoundError):
                # A copier may fix the size and the time of a file before it writes the content.
                states[path], stamps[path] = f"{stamp(path)}:{path.stat().st_ctime_ns}", stamp(path)
        self._since = {key: self._since.get(key, now) for key in states.items()}
        self._tables = {key: rows for key, rows in self._tables.items() if key in self._since}
        self._scans = {key: scan for key, scan in self._scans.items() if key in self._since}
        busy = {path for (path, _), since in self._since.items() if now - since < self._quiet_s}
        slides = [path for path in stamps if is_slide(path)]
        named: dict[str, list[Link | UsageError]] = defaultdict(list)
        unread: dict[Path, UsageError] = {}
        waiting = {_key(path) for path in busy}
        for table in filter(is_table, stamps):
            rows = self._rows(table, states[table])
            if isinstance(rows, UsageError):
                beneath = [path for path in slides if path.is_relative_to(table.parent)]
                unread |= dict.fromkeys(beneath, rows)
                waiting.update(map(_key, beneath) if table in busy else ())
                continue
            for name, link in rows:
                key = _key(table.parent / name.replace("\\", "/"))
                named[key].append(link)
                waiting.update([key] if table in busy else ())
        alike: dict[str, list[Path]] = defaultdict(list)
        for path in slides:
            alike[_key(path)].append(path)
        entries = []
        for key, paths in alike.items():
            for entry in (Entry(path, stamps[path]) for path in paths if key not in waiting):
                if entry.path in unread:
                    entries.append(entry.refused(Cause.BAD_TABLE, str(unread[entry.path])))
                elif len(paths) > 1:
                    reason = "another file's name differs from its own only in letter case"
                    entries.append(entry.refused(Cause.BAD_LINK, reason))
                else:
                    entries.append(self._paired(entry, states[entry.path], named[key]))
        return entries

    def _rows(self, path: Path, state: str) -> Rows | UsageError:
        if (path, state) not in self._tables:
            try:
                self._tables[path, state] = list(links.read_links(path))
            except UsageError as error:
                self._tables[path, state] = error
            except OSError as error:
                return UsageError(f"{path}: {error.strerror}")
            except Exception as error:
                self._tables[path, state] = UsageError(
                    f"{path} is damaged ({type(error).__name__})"
                )
        return self._tables[path, state]

    def _paired(self, entry: Entry, state: str, declared: Sequence[Link | UsageError]) -> Entry:
        if not declared:
            return entry.refused(Cause.NO_LINK, "no links.csv or links.xlsx names it")
        if error := next((link for link in declared if isinstance(link, UsageError)), None):
            return entry.refused(Cause.BAD_LINK, str(error))
        link, *others = {link for link in declared if isinstance(link, Link)}
        if others:
            return entry.refused(Cause.BAD_LINK, f"{len(others) + 1} rows give it different links")
        key, ndpi = (entry.path, state), entry.path.suffix.lower() == ".ndpi"
        try:
            if key not in self._scans:
                self._scans[key] = _scan(entry.path, ndpi)
        except OSError as failed:
            return entry.refused(Cause.BAD_FILE, failed.strerror or "it cannot be read")
        if isinstance(scanned := self._scans[key], str):
            return entry.refused(Cause.BAD_FILE, scanned)
        linked = Linked(ndpi=ndpi, place=entry.place, stamp=entry.stamp)
        try:
            return replace(entry, header=links.header(link, scanned, linked))
        except ValueError as fault:
            return entry.refused(Cause.BAD_LINK, str(fault))


def reconciled(entries: Sequence[Entry]) -> Iterator[Entry]:
    """Copies of one scan are one slide. If their links differ, none of them is believed."""
    copies = defaultdict(list)
    for entry in entries:
        if entry.header and entry.header.layer:
            layer = entry.header.layer.model_copy(update={"linked": None})
            declared = entry.header.model_copy(update={"layer": layer})
            copies[entry.header.sop_uid].append((entry, declared))
        else:
            yield entry
    for same in copies.values():
        if len({declared for _, declared in same}) == 1:
            yield same[0][0]
            continue
        names = " and ".join(entry.path.name for entry, _ in same)
        reason = f"{names} are the same scan, but have different links"
        yield from (entry.refused(Cause.BAD_LINK, reason) for entry, _ in same)


def _scan(path: Path, ndpi: bool) -> Scanned | str:
    """Or why it is no slide. Blocks from all over the file stand for it, which is too large for
    every command to read whole."""
    try:
        with open_tiff(path, ndpi) as tiff:
            finest = tiff.levels[0]
    except ValueError as error:
        return str(error)
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        digest = hashlib.sha256(str(size).encode())
        for index in range(_SAMPLES + 1):
            start = max(size - _SAMPLE_BYTES, 0) * index // _SAMPLES
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
    return Scanned(digest.hexdigest(), finest.width, finest.height, tiff.microns)


def _key(path: Path) -> str:
    """As Windows and macOS compare names."""
    return unicodedata.normalize("NFC", os.path.normpath(path)).casefold()


def _hidden(path: Path) -> bool:
    """Such as the companions that macOS and Excel leave beside a file."""
    return path.name.startswith((".", "~$"))
