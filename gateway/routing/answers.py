"""Whether what an archive gives or lists is what was asked for."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from gateway.dicom.headers import Header
from gateway.dicom.refusals import OTHER_STUDY, Refused
from gateway.dicom.studies import Identity, Instance
from gateway.routing.identity import peer_system
from gateway.settings import Peer
from gateway.site import Site
from gateway.store import audit
from gateway.store.tables import InstanceRow, Listing, Retrieval, now


def admit(site: Site, peer: Peer, header: Header) -> None:
    """Raises `Refused` unless an open retrieval names it, and under this patient."""
    who = whose(site, peer, header)
    query = select(Retrieval).filter_by(study_uid=header.study_uid)
    with site.database.read() as session:
        asked = session.scalars(query.where(Retrieval.open_until > now())).all()
    named = [row for row in asked if not row.series or header.series_uid in row.series]
    if any(row.patient == who.id and row.system in (None, who.system or "") for row in named):
        # This archive marks its answers, so whatever it sends unmarked is live.
        for row in (row for row in named if row.moved_after and row.peer == peer.name):
            with site.database.write() as session:
                session.get_one(Retrieval, row.id).moved_after = None
        return
    with site.database.write() as session:
        for row in named:
            session.get_one(Retrieval, row.id).of_another_patient = True
        target = named[0].id if named else None
        audit.record(session, "refuse_unasked", target, actor=f"peer:{peer.name}")
    raise Refused(OTHER_STUDY, "Of another patient than was asked" if named else "Not asked for")


def whose(site: Site, peer: Peer, header: Header) -> Identity:
    return site.issuers.identify(Instance(header, Path(), "", peer_system(site.settings, peer)))


def moved_to(
    site: Site, session: Session, listing: Listing, owners: Sequence[Header]
) -> dict[str, Any] | None:
    """The patient that a peer now gives a study to, if that is not the one it has here.

    A peer that lists the study as it sent it has not moved it, though another has corrected it.
    """
    if not owners or not (peer := site.settings.peer(listing.peer)):
        return listing.moved_to
    # A list's issuer counts only if it is a known one, since archives make them up.
    listed = [
        Identity(whose(site, peer, owner).system if owner.issuer else None, owner.patient_id)
        for owner in owners
    ]
    patient = listing.study.patient
    ours = [Identity(patient.system, patient.value)] if patient else []
    query = select(InstanceRow.header).filter_by(study_id=listing.study_id, peer=peer.name)
    query = query.where(InstanceRow.header["modality"].as_string().is_distinct_from("KO"))
    last = session.scalar(query.order_by(InstanceRow.arrival.desc()).limit(1))
    if last and not listing.moved_to:
        ours.append(whose(site, peer, Header.model_validate(last)))
    if not ours or any(one.may_be(other) for one in listed for other in ours):
        return None
    return asdict(min(listed, key=repr))


def may_be_of(site: Site, peer: Peer, listed: Header, who: Identity) -> bool:
    """A list that names no issuer leaves it to the instances, unless the peer has its own."""
    found = whose(site, peer, listed)
    return found == who or (found == Identity(None, who.id) and not listed.issuer)
