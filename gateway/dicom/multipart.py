"""Splits a multipart/related body (RFC 2387) as it arrives, for STOW-RS and WADO-RS."""

import math
from collections.abc import Iterable, Iterator
from email.message import Message

from python_multipart import MultipartParser

from gateway.dicom.refusals import past
from gateway.store.spool import Partial, Spool


def media_type(header: str) -> tuple[str, dict[str, str]]:
    """A Content-Type's type, in lower case, and its parameters."""
    message = Message()
    message["Content-Type"] = header
    parameters = {name: str(value) for name, value in (message.get_params() or ())[1:]}
    return message.get_content_type(), parameters


class Splitter:
    """Raises ValueError, whose message may quote the body, for what is not multipart.

    The parts' own headers are passed over: a DICOM file says what it is.
    """

    def __init__(self, content_type: str) -> None:
        if not (boundary := media_type(content_type)[1].get("boundary")):
            raise ValueError("no boundary")
        self.ended = False
        self._found: list[memoryview | None] = []
        self._parser = MultipartParser(
            boundary,
            {
                "on_part_data": lambda data, a, b: self._found.append(memoryview(data)[a:b]),
                "on_part_end": lambda: self._found.append(None),
                "on_end": lambda: setattr(self, "ended", True),
            },
        )

    def feed(self, chunk: bytes) -> Iterator[memoryview | None]:
        """Pieces of the parts, with None after each part's last."""
        try:
            if not self.ended:
                self._parser.write(chunk)
        finally:
            # The parts before a fault are whole.
            found, self._found = self._found, []
            yield from found


def parts(
    content_type: str, chunks: Iterable[bytes], spool: Spool, most: float = math.inf
) -> Iterator[Partial]:
    """Each is removed, unless it was kept, when the next is asked for.

    Raises ValueError for a body that is malformed or cut short, OSError for a full disk, and
    `Refused` for a part of over `most` bytes.
    """
    splitter = Splitter(content_type)
    pieces = (piece for chunk in chunks for piece in splitter.feed(chunk))
    for piece in pieces:
        with spool.begin() as partial:
            while piece is not None:
                partial.write(piece)
                if partial.size > most:
                    raise past("instance_size")
                if (following := next(pieces, ...)) is ...:
                    raise ValueError("cut short")
                piece = following
            yield partial
    if not splitter.ended:
        raise ValueError("cut short")
