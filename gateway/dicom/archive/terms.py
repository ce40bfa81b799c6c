"""What the two ways of asking an archive have in common."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

from pydicom import Dataset

from gateway.errors import Outage
from gateway.store.spool import Partial, Spool

Level = Literal["STUDY", "SERIES", "IMAGE"]
# Takes keys by keyword. An empty value asks for the attribute, and any other must match.
Find = Callable[[Level, Mapping[str, str]], Iterator[Dataset]]

MAX_MATCHES = 100_000
# How long a retrieval may go without a byte.
RETRIEVE_TIMEOUT_S = 120


class Truncated(Outage):
    """The matches that came are right, but there are more."""


class NotRetrieved(Outage):
    """The archive is there, but did not give all of this one request."""


@dataclass(frozen=True)
class Request:
    """No instances is the whole series. Its `classes` and its size are as far as they are known."""

    study: str
    series: str
    instances: tuple[str, ...] = ()
    classes: frozenset[str] = frozenset()
    expected: int = 0
    # The archive names no maker, so it may be a result of ours, which intake does not keep.
    maybe_ours: bool = False


@dataclass(frozen=True)
class Sink:
    """Where instances go. `take` gets a DICOM file of up to `limit` bytes, or raises `Refused`."""

    spool: Spool
    take: Callable[[bytes | Partial], object]
    limit: int


class Service(Protocol):
    """Every failure is an `Outage`, and never an empty answer."""

    def finding(self, timeout_s: float) -> AbstractContextManager[Find]: ...

    def retrieve(self, request: Request, sink: Sink) -> None: ...
