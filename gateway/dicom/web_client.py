"""Requests to a peer's DICOMweb."""

from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from gateway.errors import Outage
from gateway.settings import Peer


@contextmanager
def connected(peer: Peer) -> Iterator[httpx.Client]:
    """Paths are relative to the peer's `dicomweb.url`. A failed connection is an `Outage`."""
    assert peer.dicomweb
    try:
        with httpx.Client(base_url=peer.dicomweb.url, timeout=60, trust_env=False) as client:
            yield client
    except httpx.TransportError as error:
        raise Outage(f"{peer.name} does not answer DICOMweb ({type(error).__name__})") from None
