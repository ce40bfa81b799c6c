"""The deliver step. A retry sends the stored bytes, and a case's deliveries keep their order."""

import json
from collections.abc import Sequence
from dataclasses import replace

from sqlalchemy import Select, exists, select
from sqlalchemy.orm import Session, aliased

from gateway import metrics
from gateway.dicom import sending
from gateway.edition import WITHDRAWN, Edition
from gateway.errors import Outage
from gateway.fhir import write_back
from gateway.fhir.client import Server
from gateway.logs import failure, log
from gateway.routing import subscribers
from gateway.routing.cases import backoff
from gateway.settings import EHR
from gateway.site import Site
from gateway.store import audit
from gateway.store.tables import Case, Delivery, Resource, Revision, now

PENDING, AWAITING_RELEASE, SENT, SUPERSEDED = "pending", "awaiting_release", "sent", "superseded"
BATCH = 50


def plan(
    site: Site,
    session: Session,
    revision: Revision,
    edition: Edition,
    previous: Edition | None,
    served: Sequence[Resource],
) -> None:
    """Whoever may hold an earlier result is told, even if the route no longer sends there."""
    earlier = session.scalars(
        select(Delivery).filter_by(case_id=revision.case_id).order_by(Delivery.id)
    ).all()
    holding = {d.destination: not d.withdraws for d in earlier if d.withdraws or d.attempts}
    holders = {destination for destination, holds in holding.items() if holds}
    for delivery in earlier:
        if delivery.state in (PENDING, AWAITING_RELEASE) and not delivery.withdraws:
            delivery.state, delivery.due_at = SUPERSEDED, None

    def add(destination: str, files: list[str], withdraws: bool, state: str = PENDING) -> None:
        due_at = now() if state == PENDING else None
        row = Delivery(
            destination=destination, files=files, withdraws=withdraws, state=state, due_at=due_at
        )
        row.case_id, row.revision_id = revision.case_id, revision.id
        session.add(row)

    def add_to_ehr(what: Edition, state: str) -> None:
        if content := write_back.payload(what, site.settings.ehr.write_back):
            add(EHR, [site.spool.put(json.dumps(content).encode())], what.withdrawn, state)

    route = site.settings.route(revision.case.watch.route)
    wanted = {*(route.send_to if route else ()), *subscribers.interested(session, served)}
    for destination in sorted(holders | (set() if edition.withdrawn else wanted)):
        if destination.startswith(subscribers.PREFIX):
            add(destination, [], edition.withdrawn)
        elif destination != EHR:
            # One each, so that an archive which takes no SEG still gets the SR.
            for digest in filter(None, (revision.seg, revision.sr, *revision.maps)):
                add(destination, [digest], edition.withdrawn)
        elif edition.withdrawn or site.settings.ehr.write_back.release == "automatic":
            add_to_ehr(edition, PENDING)
        else:
            # The old number must not stand in the chart while the new one waits for a person.
            if EHR in holders and previous and previous.result.findings != edition.result.findings:
                reason = "the evidence has changed, and a newer result awaits release"
                add_to_ehr(
                    replace(edition, status=WITHDRAWN, result=previous.result, reason=reason),
                    PENDING,
                )
            add_to_ehr(edition, AWAITING_RELEASE)


def due() -> Select[int, str]:
    before = aliased(Delivery)
    blocked = exists().where(
        before.case_id == Delivery.case_id,
        before.destination == Delivery.destination,
        before.id < Delivery.id,
        before.state == PENDING,
        # An unsent result is superseded by whatever follows it; only a withdrawal stays in line.
        before.withdraws,
    )
    return select(Delivery.id, Delivery.destination).where(Delivery.due_at <= now(), ~blocked)


def next_batch(site: Site, destination: str) -> list[int]:
    with site.database.read() as session:
        query = (
            due().where(Delivery.destination == destination).order_by(Delivery.due_at, Delivery.id)
        )
        return list(session.scalars(query.limit(BATCH)))


def deliver(site: Site, delivery_id: int) -> None:
    with site.database.write() as session:
        delivery = session.get_one(Delivery, delivery_id)
        if delivery.state != PENDING:
            return
        # Counted first: from here on, the destination may hold it.
        delivery.attempts += 1
    outage = None
    try:
        with metrics.STAGE_SECONDS.labels("deliver").time():
            _send(site, delivery)
    except Outage as error:
        outage = error
    except Exception as error:
        log.error("delivery.crashed", delivery=delivery_id, **failure(error))
        outage = Outage(f"internal error ({type(error).__name__})")
    with site.database.write() as session:
        delivery = session.get_one(Delivery, delivery_id)
        delivery.error = str(outage) if outage else None
        if outage is None:
            delivery.state, delivery.sent_at, delivery.due_at = SENT, now(), None
        elif delivery.state == PENDING:
            delivery.due_at = now() + backoff(delivery.attempts - 1, outage.retry_after_s)
        audit.record(
            session,
            "delivery_failed" if outage else "deliver",
            delivery.case_id,
            patient=session.get_one(Case, delivery.case_id).watch.patient_id,
            revision=session.get_one(Revision, delivery.revision_id).number,
            destination=delivery.destination,
            content=delivery.files,
        )
    outcome = "failed" if outage else "sent"
    metrics.DELIVERIES.labels(delivery.destination.partition(":")[0], outcome).inc()
    log.info(
        f"delivery.{outcome}", case=delivery.case_id, to=delivery.destination, cause=delivery.error
    )


def _send(site: Site, delivery: Delivery) -> None:
    paths = [site.spool.path(digest) for digest in delivery.files]
    if delivery.destination.startswith(subscribers.PREFIX):
        subscribers.notify(site, delivery.destination)
    elif delivery.destination == EHR and isinstance(site.ehr, Server):
        write_back.send(site.ehr, json.loads(paths[0].read_bytes()))
    elif peer := site.settings.peer(delivery.destination):
        sending.send(site.settings.dicom.ae_title, peer, paths)
    else:
        raise Outage(f"{delivery.destination} is no longer in the settings")
