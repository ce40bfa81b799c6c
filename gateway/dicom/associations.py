"""Associations that OncoGate requests."""

import socket
import ssl
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from typing import Any

from pydicom.uid import UID, ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, _config, evt
from pynetdicom.association import Association
from pynetdicom.pdu import A_ASSOCIATE_RJ
from pynetdicom.pdu_primitives import SCP_SCU_RoleSelectionNegotiation
from pynetdicom.presentation import PresentationContext

from gateway.connecting import Unreachable, cause, tls_context
from gateway.errors import Unsupported
from gateway.settings import Peer

CONNECT_TIMEOUT_S = 10
ANSWER_TIMEOUT_S = 60
MAX_PDU_BYTES = 1 << 17
SYNTAXES = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)
# PS3.8 table 9-21, by source and reason.
REJECTIONS = {
    (1, 3): "it does not know our AE title or address; add them there",
    (1, 7): "that is not its AE title; check ae_title",
    (3, 1): "it is congested",
    (3, 2): "it has too many associations",
}
_SYNTAXES_NOT_SUPPORTED = 4

# pynetdicom would otherwise format every message for a log that is thrown away.
_config.LOG_HANDLER_LEVEL = "none"
_config.LOG_REQUEST_IDENTIFIERS = _config.LOG_RESPONSE_IDENTIFIERS = False


@contextmanager
def associated(
    own_title: str,
    peer: Peer,
    classes: Sequence[UID],
    configure: Callable[[AE], Sequence[SCP_SCU_RoleSelectionNegotiation]] = lambda _: (),
    handlers: Sequence[evt.EventHandlerType] = (),
) -> Iterator[Association]:
    """Raises `Unreachable`, or `Unsupported` unless the peer accepts each of `classes`.

    `configure` may set time-outs and add contexts that can be refused, and returns their roles.
    """
    entity = AE(own_title)
    entity.maximum_pdu_size = MAX_PDU_BYTES
    entity.connection_timeout, entity.dimse_timeout = CONNECT_TIMEOUT_S, ANSWER_TIMEOUT_S
    for sop_class in classes:
        entity.add_requested_context(sop_class, list(SYNTAXES))
    roles = configure(entity)
    attempt = _Attempt(own_title, peer)
    try:
        association = entity.associate(
            peer.host,
            peer.port,
            ae_title=peer.ae_title,
            max_pdu=entity.maximum_pdu_size,
            tls_args=attempt.tls_args(),
            evt_handlers=[
                (evt.EVT_CONN_OPEN, attempt.opened),
                (evt.EVT_PDU_RECV, attempt.heard),
                *handlers,
            ],
            ext_neg=[*roles],
        )
    except (OSError, UnicodeError):
        raise Unreachable(f"the host of {peer.name}, {peer.host}, is unknown") from None
    association.unbind(evt.EVT_PDU_RECV, attempt.heard)
    leave_answers_to_the_caller(association)
    try:
        taken = {context.abstract_syntax for context in association.accepted_contexts}
        if refused := [
            context
            for context in association.rejected_contexts
            if not taken or context.abstract_syntax in set(classes) - taken
        ]:
            raise NotAccepted(peer, refused)
        if not association.is_established:
            raise Unreachable(attempt.failure())
        try:
            yield association
        except BaseException:
            # An operation may be half done, and a release would wait for its end.
            if association.is_established:
                association.abort()
            raise
    finally:
        association.release()


def protection(association: Association) -> str | None:
    """In words, if it has TLS."""
    connection = association.dul.socket and association.dul.socket.socket
    if not isinstance(connection, ssl.SSLSocket):
        return None
    seconds = ssl.cert_time_to_seconds(str((connection.getpeercert() or {})["notAfter"]))
    end = datetime.fromtimestamp(seconds, UTC)
    return f"{connection.version()}, its certificate valid until {end:%Y-%m-%d}"


class NotAccepted(Unsupported):
    def __init__(self, peer: Peer, contexts: Sequence[PresentationContext]) -> None:
        self.contexts = contexts
        names = {
            UID(context.abstract_syntax or "").name
            + " in any transfer syntax offered" * (context.result == _SYNTAXES_NOT_SUPPORTED)
            for context in contexts
        }
        super().__init__(f"{peer.name} does not accept {', '.join(sorted(names))}")


class _Attempt:
    """Why there is no association. pynetdicom logs the cause, and tells its caller nothing."""

    def __init__(self, own_title: str, peer: Peer) -> None:
        self._own_title, self._peer = own_title, peer
        self._connected = False
        self._errors: list[OSError] = []
        self._rejection: A_ASSOCIATE_RJ | None = None

    def tls_args(self) -> tuple[ssl.SSLContext, str] | None:
        if not self._peer.tls:
            return None
        context = tls_context(self._peer.tls, f"the tls of {self._peer.name}")
        context.sslsocket_class = _noting(self._errors)
        return context, self._peer.certificate_name or self._peer.host

    def opened(self, event: evt.Event) -> None:
        self._connected = True
        connection = event.assoc.dul.socket
        if connection and connection.socket:
            # Nagle's algorithm would hold each small reply back for the peer's delayed ACK.
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            # With none, a peer that stops in the middle of a PDU would hold us for ever.
            connection.socket.settimeout(event.assoc.dimse_timeout)

    def heard(self, event: evt.Event) -> None:
        """`is_rejected` stays false if the peer hangs up before our thread has looked."""
        if isinstance(event.pdu, A_ASSOCIATE_RJ):
            self._rejection = event.pdu

    def failure(self) -> str:
        peer, where = self._peer, f"{self._peer.host}:{self._peer.port}"
        if rejection := self._rejection:
            why = REJECTIONS.get((rejection.source or 0, rejection.reason_diagnostic or 0))
            return f"{peer.name} rejected {self._own_title} calling {peer.ae_title}: " + (
                why or "check both AE titles, and that it knows our address"
            )
        if peer.tls and (self._errors or self._connected):
            errors = sorted(self._errors, key=lambda error: "[SSL: " not in str(error))
            why = cause(errors[0] if errors else EOFError(), peer.tls)
            if why.endswith("Error"):
                why += "; check that the port speaks TLS, and that it trusts our certificate"
            elif "mismatch" in why:
                why += "; set certificate_name, if that name is right"
            return f"TLS with {peer.name} at {where} failed: {why}"
        if self._connected:
            return f"{peer.name} does not answer in DICOM at {where}; if it wants TLS, set tls"
        return f"{peer.name} does not answer at {where}"


def _noting(errors: list[OSError]) -> type[ssl.SSLSocket]:
    @contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except OSError as error:
            errors.append(error)
            raise

    class Noting(ssl.SSLSocket):
        def do_handshake(self, block: bool = False) -> None:
            with noted():
                super().do_handshake(block)

        def read(self, *args: Any) -> Any:
            with noted():
                return super().read(*args)

        def send(self, *args: Any) -> int:
            try:
                return super().send(*args)
            except (ConnectionError, ssl.SSLError):
                # In TLS 1.3 the verdict on our certificate comes after the handshake.
                with suppress(OSError):
                    self.read(1)
                raise

    return Noting


def leave_answers_to_the_caller(association: Association) -> None:
    """Keeps pynetdicom's reactor thread from taking a response and dropping it as unexpected.

    A `send_*` call waits until the reactor says that it is paused. But the reactor still says so
    just after it has been resumed, and then polls the queue once more. It alone polls without
    blocking, and as requestor it has nothing to serve: C-GET's sub-operations run on the caller's
    thread, and an N-EVENT-REPORT does not pass through the queue.
    """
    take = association.dimse.get_msg
    association.dimse.get_msg = (  # type: ignore[method-assign]
        lambda block=False: take(block=True) if block else (None, None)
    )
