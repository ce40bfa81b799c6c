"""The C-ECHO and C-STORE service, for configured peers only."""

import ipaddress
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from io import BytesIO

from pydicom import Dataset
from pynetdicom import AE, _config, evt
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]

from gateway.dicom.frames import read_attributes
from gateway.dicom.headers import Header, read_header
from gateway.dicom.streaming import Body, Receiver
from gateway.errors import UsageError
from gateway.logs import failure, log
from gateway.settings import Dicom, Peer
from gateway.store.spool import Partial, Spool

SUCCESS, OUT_OF_RESOURCES, CANNOT_UNDERSTAND = 0x0000, 0xA700, 0xC000
MAX_ASSOCIATIONS = 32
MAX_PDU = 1 << 20

# Returns once the bytes would survive a power cut.
Store = Callable[[Peer, Header, bytes | Partial], None]

# Any storage class is taken, private ones too, so that a sender's job does not fail on one.
_config.UNRESTRICTED_STORAGE_SERVICE = True
_config.LOG_HANDLER_LEVEL = "none"


@contextmanager
def listening(
    settings: Dicom,
    store: Store,
    spool: Spool | None = None,
    finished: Callable[[Peer, set[str]], None] = lambda *_: None,
    reported: Callable[[Peer, Dataset], int] = lambda *_: 0x0110,
) -> Iterator[None]:
    """With a `spool`, a large instance goes into it as it arrives, and is never in memory."""
    peers = {peer.ae_title: peer for peer in settings.peers}
    studies: dict[object, set[str]] = {}

    def on_released(event: evt.Event) -> None:
        if uids := studies.pop(event.assoc, None):
            finished(peers[event.assoc.requestor.ae_title.strip()], uids)

    def on_report(event: evt.Event) -> tuple[int, None]:
        return reported(
            peers[event.assoc.requestor.ae_title.strip()], event.event_information
        ), None

    def on_request(event: evt.Event) -> None:
        request, address = event.assoc.requestor.primitive, event.assoc.requestor.address
        peer = peers.get(request.calling_ae_title.strip())  # type: ignore[union-attr]
        if peer is None or not _comes_from(peer, address):
            log.warning("association.refused", address=address, known_ae_title=bool(peer))
            # PS3.8 table 9-21: permanent, by the service user, calling AE title not recognised.
            event.assoc.acse.send_reject(0x01, 0x01, 0x03)
            event.assoc.kill()

    def on_open(event: evt.Event) -> None:
        no_delay(event)
        if spool:
            event.assoc.dimse = receiver = Receiver(event.assoc, spool)
            event.assoc.bind(evt.EVT_CONN_CLOSE, lambda _: receiver.close())
            # An association that times out is aborted, whether or not its peer ever closes.
            event.assoc.bind(evt.EVT_ABORTED, lambda _: receiver.close())

    def on_store(event: evt.Event) -> int | Dataset:
        peer = peers[event.assoc.requestor.ae_title.strip()]
        body = getattr(event.request, "DataSet", None)

        def noting(peer: Peer, header: Header, content: bytes | Partial) -> None:
            store(peer, header, content)
            if not header.ours:
                studies.setdefault(event.assoc, set()).add(header.study_uid)

        try:
            spilled = body.spilled() if isinstance(body, Body) else None
            with spilled or nullcontext():
                return _stored(noting, peer, spilled or event.encoded_dataset())
        except Exception as error:
            log.error("instance.not_stored", peer=peer.name, **failure(error))
            return _status(OUT_OF_RESOURCES, "Not stored; send it again")

    entity = AE(settings.ae_title)
    entity.add_supported_context(Verification)
    entity.add_supported_context("1.2.840.10008.1.20.1", scu_role=False, scp_role=True)
    entity.require_called_aet = True
    entity.maximum_associations = MAX_ASSOCIATIONS
    entity.maximum_pdu_size = MAX_PDU
    handlers: list[evt.EventHandlerType] = [
        (evt.EVT_CONN_OPEN, on_open),
        (evt.EVT_REQUESTED, on_request),
        (evt.EVT_C_STORE, on_store),
        (evt.EVT_RELEASED, on_released),
        (evt.EVT_N_EVENT_REPORT, on_report),
    ]
    try:
        entity.start_server((settings.host, settings.port), block=False, evt_handlers=handlers)
    except OSError as error:
        where = f"{settings.host}:{settings.port}"
        raise UsageError(f"dicom.host, dicom.port: cannot listen on {where}: {error}") from None
    try:
        yield
    finally:
        entity.shutdown()


def _stored(store: Store, peer: Peer, content: bytes | Partial) -> int | Dataset:
    with BytesIO(content) if isinstance(content, bytes) else content.open() as file:
        try:
            header = read_header(read_attributes(file))
        except Exception as error:
            log.warning("instance.unreadable", peer=peer.name, **failure(error))
            return _status(CANNOT_UNDERSTAND, "Unreadable, or lacks a study, series or SOP UID")
    store(peer, header, content)
    return SUCCESS


def no_delay(event: evt.Event) -> None:
    """Nagle's algorithm would hold each small reply back for the peer's delayed ACK."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _comes_from(peer: Peer, address: str) -> bool:
    with suppress(OSError, ValueError):
        caller = ipaddress.ip_address(address.removeprefix("::ffff:"))
        return any(caller in network for network in peer.accept_from) or any(
            found[4][0] == str(caller) for found in socket.getaddrinfo(peer.host, None)
        )
    return False


def _status(code: int, comment: str) -> Dataset:
    status = Dataset()
    status.Status = code
    status.ErrorComment = comment
    return status
