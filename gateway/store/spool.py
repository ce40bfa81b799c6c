"""Files named by the SHA-256 of their content, so that no received text ever becomes a path."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Self

LEAST_FREE_BYTES = 1 << 30


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Durably, and for this user only."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(mode=0o700, exist_ok=True)
        sync_folder(folder.parent)


class Spool:
    def __init__(self, root: Path) -> None:
        self._root, self._incoming = root, root / "incoming"

    def prepare(self) -> None:
        """Makes the folders, and removes what a crash left half written."""
        make_folder(self._incoming)
        for prefix in range(256):
            (self._root / f"{prefix:02x}").mkdir(mode=0o700, exist_ok=True)
        sync_folder(self._root)
        for partial in self._incoming.iterdir():
            partial.unlink()

    def path(self, digest: str) -> Path:
        return self._root / digest[:2] / digest

    def begin(self) -> "Partial":
        return Partial(self, self._incoming)

    def put(self, content: bytes) -> str:
        """Returns the digest once file and folder would survive a power cut."""
        with self.begin() as partial:
            partial.write(content)
            return partial.keep()


class Partial:
    """A file on its way into the spool. Leaving its context removes it, unless it was kept."""

    def __init__(self, spool: Spool, folder: Path) -> None:
        descriptor, name = tempfile.mkstemp(dir=folder)
        self._spool, self._path, self._file = spool, Path(name), os.fdopen(descriptor, "wb")
        self._hash = hashlib.sha256()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.discard()

    def write(self, content: bytes) -> None:
        self._file.write(content)
        self._hash.update(content)

    def open(self) -> BinaryIO:
        self._file.flush()
        return self._path.open("rb")

    def keep(self) -> str:
        """Returns the digest once file and folder would survive a power cut."""
        self._file.flush()
        os.fsync(self._file.fileno())
        self._file.close()
        target = self._spool.path(digest := self._hash.hexdigest())
        self._path.replace(target)
        sync_folder(target.parent)
        return digest

    def discard(self) -> None:
        # Closing writes what is buffered, which a full disk refuses.
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)
