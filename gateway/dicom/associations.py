"""Associations that OncoGate requests."""

import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, evt
from pynetdicom.association import Association
from pynetdicom.pdu_primitives import SCP_SCU_RoleSelectionNegotiation

from gateway.errors import Outage
from gateway.settings import Peer

CONNECT_TIMEOUT_S = 10


@contextmanager
def associated(
    own_title: str,
    peer: Peer,
    classes: Sequence[UID],
    configure: Callable[[AE], Sequence[SCP_SCU_RoleSelectionNegotiation]] = lambda _: (),
    handlers: Sequence[evt.EventHandlerType] = (),
) -> Iterator[Association]:
    """Raises `Outage` unless the peer accepts each of `classes`.

    `configure` may set time-outs and add contexts that can be refused, and returns their roles.
    """
    entity = AE(own_title)
    entity.connection_timeout = CONNECT_TIMEOUT_S
    for sop_class in classes:
        entity.add_requested_context(sop_class, [ExplicitVRLittleEndian, ImplicitVRLittleEndian])
    roles = configure(entity)
    try:
        association = entity.associate(
            peer.host,
            peer.port,
            ae_title=peer.ae_title,
            evt_handlers=[(evt.EVT_CONN_OPEN, _no_delay), *handlers],
            ext_neg=[*roles],
        )
    except OSError:
        raise Outage(f"the host of {peer.name}, {peer.host}, is unknown") from None
    try:
        if association.is_rejected:
            raise Outage(f"{peer.name} rejected {own_title} calling {peer.ae_title}")
        if refused := [
            str(UID(c.abstract_syntax or "").name)
            for c in association.rejected_contexts
            if c.abstract_syntax in classes
        ]:
            raise Outage(f"{peer.name} does not accept {', '.join(refused)}")
        if not association.is_established:
            raise Outage(f"{peer.name} does not answer at {peer.host}:{peer.port}")
        yield association
    finally:
        association.release()


def _no_delay(event: evt.Event) -> None:
    """Nagle's algorithm would hold each small reply back for the peer's delayed ACK."""
    connection = event.assoc.dul.socket
    if connection and connection.socket:
        connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
