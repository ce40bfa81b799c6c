"""Storage commitment for what was sent. An open request is a row, so it outlives the process."""

from collections.abc import Collection
from datetime import timedelta
from functools import partial

from pydicom import Dataset
from pydicom.uid import generate_uid
from sqlalchemy import select
from sqlalchemy.orm import Session

from gateway import metrics
from gateway.dicom import committing
from gateway.dicom.committing import Reference, Report
from gateway.errors import GatewayError, Outage
from gateway.logs import failure, log
from gateway.routing import setbacks
from gateway.routing.setbacks import AWAITING_COMMITMENT, COMMITTED, DAY, SENT
from gateway.settings import Peer
from gateway.site import Site
from gateway.store import audit
from gateway.store.tables import Delivery, now

# Answers to a report.
TAKEN, INVALID_ARGUMENT = 0x0000, 0x0115
SEND_AGAIN, ASK_AGAIN, STOP_ASKING = "send again", "ask again", "stop asking"
# PS3.3 C.14.1.1. Any other reason counts as a processing failure.
FAILURE_REASONS = {
    0x0110: ("processing failure", SEND_AGAIN),
    0x0112: ("no such instance", SEND_AGAIN),
    0x0119: ("class and instance conflict", SEND_AGAIN),
    0x0122: ("SOP class not supported", STOP_ASKING),
    0x0131: ("duplicate transaction UID", ASK_AGAIN),
    0x0213: ("resource limitation", ASK_AGAIN),
}
SHORTEST_SILENCE, LONGEST_SILENCE = timedelta(minutes=2), DAY
_REMARK = "not committed: "


def ask(site: Site, destination: str, delivery_ids: Collection[int]) -> None:
    """One request, for those of the deliveries that are due one."""
    peer, transaction = site.settings.peer(destination), str(generate_uid(prefix=None))
    references = []
    with site.database.write() as session:
        for delivery in _due(session, destination, delivery_ids):
            reference = _reference(site, delivery)
            if not (peer and peer.commitment and reference):
                delivery.state, delivery.due_at = SENT, None
                _remark(delivery, None if reference else "our copy cannot be read")
                continue
            if delivery.transaction_uid and _REMARK not in (delivery.error or ""):
                _remark(delivery, f"no report came; check that {destination} can connect to us")
            # Stored before it is sent, since the report may come before the request's own answer.
            delivery.transaction_uid = transaction
            _put_off(delivery)
            setbacks.note(session, "commitment_asked", delivery, transaction=transaction)
            references.append(reference)
    if not (peer and references):
        return
    try:
        committing.request(
            site.settings.dicom.ae_title,
            peer,
            transaction,
            references,
            partial(reported, site, peer),
            partial(_answered, site, transaction),
        )
    except Exception as error:
        why = str(error) if isinstance(error, GatewayError) else type(error).__name__
        log.warning("commitment.unasked", to=destination, cause=why, **failure(error))
        with site.database.write() as session:
            asked = select(Delivery).filter_by(
                transaction_uid=transaction, state=AWAITING_COMMITMENT
            )
            for delivery in session.scalars(asked).all():
                _remark(delivery, why)
                setbacks.note(session, "commitment_failed", delivery, cause=why)
            # The others would fare no better now.
            for delivery in _due(session, destination, None):
                _remark(delivery, why)
                _put_off(delivery)


def reported(site: Site, peer: Peer, information: Dataset) -> int:
    """Takes an N-EVENT-REPORT's Event Information, and returns the status to answer with."""
    try:
        report = Report.of(information)
    except Exception as error:
        log.warning("commitment.unreadable", peer=peer.name, **failure(error))
        report = Report("", set(), {})
    with site.database.write() as session:
        asked = session.scalars(
            select(Delivery).filter_by(transaction_uid=report.transaction, destination=peer.name)
        ).all()
        if not asked:
            audit.record(session, "commitment_unasked", actor=f"peer:{peer.name}")
        for delivery in asked:
            if delivery.state == AWAITING_COMMITMENT and (reference := _reference(site, delivery)):
                _settle(session, delivery, reference, report)
    site.nudge()
    return TAKEN if asked else INVALID_ARGUMENT


def _settle(session: Session, delivery: Delivery, reference: Reference, report: Report) -> None:
    reason = report.failed.get(reference[1])
    if reason is None and reference not in report.committed:
        _remark(delivery, f"{delivery.destination} left it out of its report")
        return
    outcome, why = "committed", None
    if reason is None:
        delivery.state, delivery.committed_at, delivery.due_at = COMMITTED, now(), None
        _remark(delivery, None)
    else:
        meaning, then = FAILURE_REASONS.get(reason, ("failure", SEND_AGAIN))
        outcome = "commitment_failed"
        why = f"{delivery.destination} reported {reason:04X} ({meaning})"
        _remark(delivery, why)
        if then == SEND_AGAIN:
            # Whether a newer revision has overtaken it is decided just before it would go.
            setbacks.turned_down(delivery, Outage(_REMARK + why))
        elif then == STOP_ASKING:
            delivery.state, delivery.due_at = SENT, None
    setbacks.note(session, outcome, delivery, transaction=report.transaction, cause=why)
    metrics.DELIVERIES.labels(delivery.destination, outcome).inc()
    log.info(f"delivery.{outcome}", case=delivery.case_id, to=delivery.destination, cause=why)


def _due(session: Session, destination: str, among: Collection[int] | None) -> list[Delivery]:
    query = select(Delivery).filter_by(destination=destination, state=AWAITING_COMMITMENT)
    query = query.where(Delivery.due_at <= now()).order_by(Delivery.id)
    return [*session.scalars(query if among is None else query.where(Delivery.id.in_(among)))]


def _answered(site: Site, transaction: str) -> bool:
    with site.database.read() as session:
        states = session.scalars(select(Delivery.state).filter_by(transaction_uid=transaction))
        return AWAITING_COMMITMENT not in states.all()


def _put_off(delivery: Delivery) -> None:
    """The waits double, so that an archive which needs hours is at last given them."""
    waited = now() - (delivery.sent_at or now())
    delivery.due_at = now() + min(max(waited, SHORTEST_SILENCE), LONGEST_SILENCE)


def _reference(site: Site, delivery: Delivery) -> Reference | None:
    try:
        return committing.reference(site.spool.path(delivery.files[0]))
    except Exception as error:
        log.error("commitment.unreadable_copy", delivery=delivery.id, **failure(error))
        return None


def _remark(delivery: Delivery, text: str | None) -> None:
    """Replaces the last one, and keeps a warning that the peer gave on storing."""
    warning = (delivery.error or "").partition(_REMARK)[0].removesuffix("; ")
    delivery.error = "; ".join(filter(None, (warning, text and _REMARK + text))) or None
