"""Walks an encoded instance (PS3.5 7) to see that it is whole and within the limits.

pydicom would build every item and inflate a deflated file in memory before a limit could be
applied. This holds one window of the file, and hands pydicom only what a header is read from.
"""

import os
import struct
import zlib
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

from pydicom import Dataset
from pydicom.charset import convert_encodings
from pydicom.dataelem import RawDataElement
from pydicom.dataset import FileMetaDataset
from pydicom.tag import BaseTag
from pydicom.uid import DeflatedExplicitVRLittleEndian, ExplicitVRBigEndian
from pydicom.valuerep import EXPLICIT_VR_LENGTH_32

from gateway.dicom.refusals import CANNOT_UNDERSTAND, PAST_A_LIMIT, Refused, past
from gateway.settings.limits import Limits

# Of the attributes that describe an instance, such as a slide's colour profile.
MAX_HEADER_BYTES = 64 << 20
ATTRIBUTES_FOR_A_FRAME = 32
_ITEM, _ITEM_END, _SEQUENCE_END, _UNDEFINED = 0xFFFEE000, 0xFFFEE00D, 0xFFFEE0DD, 0xFFFFFFFF
_SYNTAX, _FRAMES, _DOCUMENT, _PIXELS = 0x00020010, 0x00280008, 0x00420011, 0x7FE00010
_AFTER_META, _AFTER_HEADER, _SHARED_GROUPS = 0x00030000, 0x00500000, 0x52009229
_LONG = {vr.encode() for vr in EXPLICIT_VR_LENGTH_32}
_WINDOW, _BLOCK = 1 << 14, 1 << 20
_Kept = dict[int, RawDataElement]


class _Cut(Exception):
    pass


class _Malformed(Exception):
    pass


def outline(file: IO[bytes], limits: Limits, scratch: Path) -> Dataset:
    """A PS3.10 file's top-level attributes, less private and bulky ones. Raises `Refused`."""
    try:
        meta, start = _meta(file, limits)
        syntax = (meta[_SYNTAX].value or b"").strip(b"\0 ") if _SYNTAX in meta else b""
        if syntax != DeflatedExplicitVRLittleEndian.encode():
            dataset = _Walk(file, limits, syntax != ExplicitVRBigEndian.encode()).read(start)
        else:
            with SpooledTemporaryFile(8 * _BLOCK, dir=str(scratch)) as inflated:
                file.seek(start)
                _inflate(file, inflated, limits)
                dataset = _Walk(inflated, limits).read(0)
    except _Cut:
        raise Refused(CANNOT_UNDERSTAND, "The instance is cut short") from None
    except (_Malformed, zlib.error):
        raise Refused(CANNOT_UNDERSTAND, "The instance is not encoded as DICOM") from None
    dataset.file_meta = FileMetaDataset({raw.tag: raw for raw in meta.values()})
    return dataset


def named(start: IO[bytes], limits: Limits) -> tuple[str, str] | None:
    """The class and instance UID in the meta information of a file that was refused."""
    try:
        meta, _ = _meta(start, limits)
        values = [(meta[tag].value or b"").strip(b"\0 ") for tag in (0x00020002, 0x00020003)]
    except (_Cut, _Malformed, Refused, KeyError):
        return None
    return (values[0].decode("latin-1"), values[1].decode("latin-1")) if all(values) else None


def _meta(file: IO[bytes], limits: Limits) -> tuple[_Kept, int]:
    walk = _Walk(file, limits)
    if walk.value(128, 4) != b"DICM":
        raise _Malformed
    return walk.kept, walk.elements(132, walk.size, walk.is_implicit(132), 0, until=_AFTER_META)


def _inflate(source: IO[bytes], target: IO[bytes], limits: Limits) -> None:
    inflater = zlib.decompressobj(-zlib.MAX_WBITS)
    while not inflater.eof:
        deflated = inflater.unconsumed_tail or source.read(_WINDOW)
        if not target.write(inflater.decompress(deflated, _BLOCK)) and not deflated:
            raise _Cut
        if target.tell() > limits.inflated_size:
            raise past("inflated_size")


class _Walk:
    """As lenient as pydicom, so that nothing is refused that it would go on to read rightly."""

    def __init__(self, file: IO[bytes], limits: Limits, little: bool = True) -> None:
        self._file, self._limits, self._little = file, limits, little
        self.size = file.seek(0, os.SEEK_END)
        self.kept: _Kept = {}
        self._base, self._window = 0, b""
        self._left, self._room, self._frames, self._done = (
            limits.attributes,
            MAX_HEADER_BYTES,
            0,
            False,
        )
        order = "<" if little else ">"
        self._head = struct.Struct(order + "HH2sH").unpack_from
        self._length = struct.Struct(order + "I").unpack_from
        self._item = struct.Struct(order + "HHI").unpack
        self._item_tag = struct.pack(order + "HH", 0xFFFE, 0xE000)

    def read(self, start: int) -> Dataset:
        implicit = self.is_implicit(start)
        try:
            self.elements(start, self.size, implicit, 0)
        except (_Cut, _Malformed):
            # Some writers leave rubbish after the pixels.
            if not self._done:
                raise
        dataset = Dataset({raw.tag: raw for raw in self.kept.values()})
        sets = self.kept.get(0x00080005)
        terms = ((sets and sets.value) or b"").decode("latin-1").rstrip("\0 ").split("\\")
        dataset.set_original_encoding(implicit, self._little, convert_encodings(terms))
        return dataset

    def is_implicit(self, at: int) -> bool:
        """Files are met that state one encoding and use the other."""
        vr = self.value(at + 4, 2)
        return not (vr.isalpha() and vr.isupper())

    def value(self, at: int, length: int) -> bytes:
        offset = at - self._base
        if offset < 0 or offset + length > len(self._window):
            self._file.seek(at)
            if length > _WINDOW:
                return self._file.read(length)
            self._base, self._window, offset = at, self._file.read(_WINDOW), 0
        return self._window[offset : offset + length]

    def elements(self, at: int, end: int, implicit: bool, depth: int, until: int = 1 << 32) -> int:
        """Returns where they stop: at `end`, after an item's delimiter, or at the tag `until`."""
        while at < end:
            self._count()
            head = self.value(at, 12)
            if end - at < 8:
                raise _Cut
            group, element, vr, length = self._head(head)
            if (tag := group << 16 | element) >= until:
                return at
            at += 8
            if group == 0xFFFE:
                if tag == _ITEM_END and depth:
                    return at
                raise _Malformed
            if implicit or not b"AA" <= vr <= b"ZZ":
                vr, (length,) = None, self._length(head, 4)
            elif vr in _LONG:
                if (at := at + 4) > end:
                    raise _Cut
                (length,) = self._length(head, 8)
            if length == _UNDEFINED:
                items = tag != _PIXELS and vr in (None, b"SQ", b"UN")
                after = (
                    self._items(at, end, implicit, depth, False) if items else self._parts(at, end)
                )
                vr, length = b"SQ" if items else vr, after - 8 - at
            elif (after := at + length) > end:
                raise _Cut
            elif vr == b"SQ" or (vr in (None, b"UN") and self.value(at, 4) == self._item_tag):
                # Its length is known, so a fault inside harms only what reads it.
                try:  # noqa: SIM105 - the faster form
                    self._items(at, after, implicit, depth, True)
                except (_Cut, _Malformed):
                    pass
            if not depth and not group & 1:
                self._keep(tag, vr, at, length)
            at = after
        return at

    def _items(self, at: int, end: int, implicit: bool, depth: int, defined: bool) -> int:
        if depth >= self._limits.nesting:
            raise past("nesting")
        while not (defined and at == end):
            tag, length = self._next_item(at, end)
            at += 8
            if tag == _SEQUENCE_END:
                break
            inner = implicit or self.is_implicit(at)
            stop = end if length == _UNDEFINED else min(at + length, end)
            at = self.elements(at, stop, inner, depth + 1)
        return at

    def _parts(self, at: int, end: int) -> int:
        """The fragments of encapsulated pixels (PS3.5 A.4)."""
        while True:
            tag, length = self._next_item(at, end)
            if tag == _SEQUENCE_END:
                return at + 8
            at += 8 + length

    def _next_item(self, at: int, end: int) -> tuple[int, int]:
        self._count()
        if end - at < 8:
            raise _Cut
        group, element, length = self._item(self.value(at, 8))
        if (tag := group << 16 | element) not in (_ITEM, _SEQUENCE_END):
            raise _Malformed
        return tag, length

    def _count(self) -> None:
        self._left -= 1
        if self._left + self._frames * ATTRIBUTES_FOR_A_FRAME < 0:
            raise past("attributes")

    def _keep(self, tag: int, vr: bytes | None, at: int, length: int) -> None:
        if tag == _DOCUMENT or (tag >= _AFTER_HEADER and tag != _SHARED_GROUPS):
            self._done |= tag == _PIXELS
            return
        # An element costs memory even when it is empty.
        self._room -= length + 256
        if self._room < 0:
            raise Refused(PAST_A_LIMIT, f"Its header is over {MAX_HEADER_BYTES >> 20} MiB")
        value, name = self.value(at, length), vr and vr.decode("latin-1")
        self.kept[tag] = RawDataElement(
            BaseTag(tag), name or None, length, value, at, not vr, self._little
        )
        if tag == _FRAMES and (digits := value[:32].strip(b"\0 +")).isdigit():
            self._frames = int(digits)
            if self._frames > self._limits.frames:
                raise past("frames")
