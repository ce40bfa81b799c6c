"""STOW-RS to a peer (PS3.18 10.5)."""

import uuid
from contextlib import suppress
from typing import Any

import httpx
from pydicom import Dataset
from pydicom.uid import UID, ImplicitVRLittleEndian

from gateway.connecting import Busy, Unreachable
from gateway.dicom import storing, web_client
from gateway.dicom.commands import PROCESSING_FAILURE
from gateway.dicom.storing import Caveat, NotUnderstood
from gateway.errors import Outage
from gateway.settings import Peer

# The Store Instances Response module, PS3.18 annex I.
_STORED, _FAILED, _OTHER_FAILURES = "00081199", "00081198", "0008119A"
_INSTANCE, _FAILURE, _WARNING = "00081155", "00081197", "00081196"
_ORIGINAL, _MODIFIED = "04000561", "04000550"


def syntaxes(dataset: Dataset) -> list[UID]:
    """DICOMweb does not carry implicit VR."""
    offered = storing.offered(dataset.file_meta.TransferSyntaxUID)
    return [syntax for syntax in offered if syntax != ImplicitVRLittleEndian]


def store(client: httpx.Client, peer: Peer, dataset: Dataset, syntax: UID) -> Caveat | None:
    """Only a response that lists the instance counts: a proxy's login page also comes with 200."""
    reply = _post(client, peer, storing.encoded(dataset, syntax))
    if reply.status_code == httpx.codes.UNSUPPORTED_MEDIA_TYPE:
        raise NotUnderstood(f"{peer.name} answered HTTP 415 to {syntax.name}")
    uid, answer = dataset.SOPInstanceUID, _answer(reply)
    try:
        for item in _values(answer, _FAILED) + _values(answer, _OTHER_FAILURES):
            if _values(item, _INSTANCE) in ([uid], []):
                raise storing.failure(peer, dataset, _status(item, _FAILURE, PROCESSING_FAILURE))
        web_client.check(peer, reply)
        for item in _values(answer, _STORED):
            if _values(item, _INSTANCE) == [uid]:
                changes = (m for o in _values(item, _ORIGINAL) for m in _values(o, _MODIFIED))
                changed = {int(tag, 16) for modified in changes for tag in modified}
                return storing.verdict(peer, dataset, _status(item, _WARNING, 0), changed)
    except (TypeError, ValueError):
        answer = None
    said = f"{peer.name} answered HTTP {reply.status_code}"
    if answer is None:
        raise Busy(f"{said}, but not in DICOM JSON; check dicomweb.url")
    raise Outage(f"{said}, but does not list the instance as stored")


def probe(peer: Peer) -> None:
    """A request with no instance stores nothing, yet passes the same checks of URL and account."""
    with web_client.connected(peer) as client:
        reply = _post(client, peer)
    if reply.status_code not in (400, 409):
        web_client.check(peer, reply)
    if reply.is_success and reply.content and _answer(reply) is None:
        raise Unreachable(f"{peer.name} does not answer in DICOM JSON; check dicomweb.url")


def _post(client: httpx.Client, peer: Peer, *files: bytes) -> httpx.Response:
    boundary = uuid.uuid4().hex
    opening = f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode()
    body = b"".join([*(opening + file + b"\r\n" for file in files), f"--{boundary}--".encode()])
    kind = f'multipart/related; type="application/dicom"; boundary={boundary}'
    try:
        return client.post(
            "studies", content=body, headers={"Content-Type": kind, "Accept": web_client.DICOM_JSON}
        )
    except httpx.RequestError as error:
        raise web_client.broken(peer, error) from None


def _answer(reply: httpx.Response) -> dict[str, Any] | None:
    """Some servers wrap it in a list."""
    with suppress(ValueError, RecursionError):
        match reply.json():
            case dict(answer) | [dict(answer)]:
                return answer
    return None


def _values(item: object, tag: str) -> list[Any]:
    element = item.get(tag) if isinstance(item, dict) else None
    values = element.get("Value") if isinstance(element, dict) else None
    return values if isinstance(values, list) else []


def _status(item: object, tag: str, default: int) -> int:
    return int(next(iter(_values(item, tag)), default)) & 0xFFFF
