"""A delivery's states, and when it is tried again.

A destination that is down holds all its deliveries back, and one of them finds out when it is up.
A delivery that is itself turned down waits by itself, and soon steps out of the line.
"""

from datetime import UTC, datetime, timedelta
from typing import Any

from sqlalchemy import ColumnElement, func, select, update
from sqlalchemy.orm import Session

from gateway.connecting import Busy, Unreachable
from gateway.dicom.storing import Refused
from gateway.errors import Outage
from gateway.routing.cases import LONGEST_BACKOFF
from gateway.store import audit
from gateway.store.tables import Case, Delivery, Revision, now

PENDING, AWAITING_RELEASE, REFUSED = "pending", "awaiting_release", "refused"
SENT, AWAITING_COMMITMENT, COMMITTED = "sent", "awaiting_commitment", "committed"
SUPERSEDED = "superseded"
UNSENT = (PENDING, REFUSED)

FAILURES_IN_LINE = 3
MOST_FAILURES = 24
SECOND, HOUR, DAY = timedelta(seconds=1), timedelta(hours=1), timedelta(days=1)


def turned_down(delivery: Delivery, outage: Outage) -> None:
    """A withdrawal is never given up, nor is what the destination was only too busy for."""
    delivery.failures += 1
    for_good = isinstance(outage, Refused)
    pressing = delivery.withdraws or isinstance(outage, Busy)
    wait = min(SECOND * 2 ** min(delivery.failures - 1, MOST_FAILURES), HOUR if pressing else DAY)
    wait = max(wait, HOUR * for_good, SECOND * outage.retry_after_s)
    delivery.state = REFUSED if for_good or delivery.failures >= FAILURES_IN_LINE else PENDING
    delivery.due_at = now() + wait if pressing or delivery.failures < MOST_FAILURES else None
    delivery.error, delivery.down_since = str(outage), None


def supersede(delivery: Delivery) -> None:
    delivery.state, delivery.due_at, delivery.down_since = SUPERSEDED, None, None


def failed(session: Session, delivery: Delivery, outage: Outage, down: bool) -> None:
    """A destination that is `down` is left for as long again as it has been: the waits double."""
    destination = delivery.destination
    since = (
        session.scalar(select(func.min(Delivery.down_since)).where(*_held(destination))) or now()
    )
    if delivery.state in UNSENT and not isinstance(outage, Unreachable):
        turned_down(delivery, outage)
    if not down:
        return
    wait = max(min(now() - since, LONGEST_BACKOFF), SECOND, SECOND * outage.retry_after_s)
    # It keeps its place at the head of the line.
    until = max(now() + wait, (delivery.state == PENDING and delivery.due_at) or since)
    session.execute(
        update(Delivery)
        .where(Delivery.destination == destination, Delivery.state.in_(UNSENT))
        .where(Delivery.due_at <= until)
        .values(due_at=until, down_since=since, error=str(outage))
    )


def resume(session: Session, destination: str) -> None:
    session.execute(
        update(Delivery)
        .where(*_held(destination))
        .values(due_at=now(), down_since=None, error=None)
    )


def first_turn(session: Session, destination: str) -> dict[str, Any]:
    """The columns of a new delivery, which waits with the others if the destination is down."""
    held = select(Delivery.due_at, Delivery.down_since, Delivery.error).where(*_held(destination))
    other = session.execute(held.limit(1)).first()
    return other._asdict() if other else {"due_at": now()}


def note(session: Session, action: str, delivery: Delivery, **detail: str | None) -> None:
    audit.record(
        session,
        action,
        delivery.case_id,
        patient=session.get_one(Case, delivery.case_id).watch.patient_id,
        revision=session.get_one(Revision, delivery.revision_id).number,
        destination=delivery.destination,
        content=delivery.files,
        **{key: value for key, value in detail.items() if value},
    )


def _held(destination: str) -> tuple[ColumnElement[bool], ...]:
    # SQLite uses the index for a range, but reads the whole table for IS NOT NULL.
    return Delivery.destination == destination, Delivery.down_since > datetime.fromtimestamp(0, UTC)
