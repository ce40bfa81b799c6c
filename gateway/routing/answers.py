"""Whether a fetched instance is what was asked for."""

from pathlib import Path

from sqlalchemy import select

from gateway.dicom.headers import Header
from gateway.dicom.refusals import OTHER_STUDY, Refused
from gateway.dicom.studies import Identity, Instance
from gateway.routing.identity import peer_system
from gateway.settings import Peer
from gateway.site import Site
from gateway.store import audit
from gateway.store.tables import Retrieval, now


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


def may_be_of(site: Site, peer: Peer, listed: Header, who: Identity) -> bool:
    """A list that names no issuer leaves it to the instances, unless the peer has its own."""
    found = whose(site, peer, listed)
    return found == who or (found == Identity(None, who.id) and not listed.issuer)
