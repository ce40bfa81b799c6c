"""Writes a revision's DICOM objects into the spool."""

from collections.abc import Collection, Sequence
from itertools import chain, takewhile

from pydicom import Dataset, dcmread
from sqlalchemy import select

from gateway.dicom import documents
from gateway.dicom.images import StudyImages, study_uids
from gateway.edition import WITHDRAWN, Edition
from gateway.routing.deliveries import SUPERSEDED
from gateway.settings import Peer
from gateway.site import Site
from gateway.store.tables import Case, Delivery, Revision, StudyRow
from inference.values import Evidence


def render(
    site: Site, draft: Revision, edition: Edition, published: Sequence[Revision]
) -> documents.Documents:
    """`published` are the case's earlier revisions."""
    evidence = Evidence.model_validate(draft.evidence) if draft.evidence else None
    images = StudyImages({}, None)
    if evidence:
        study_uid = edition.result.basis.anchor.study_uid
        images = images_of(site, evidence, {study_uid, *study_uids(evidence)})
    takers = _takers(site, draft) if draft.released else {}
    wanted: set[str] = {kind for peer in takers for kind in peer.summary}
    if any(peer.rejection_notes for peer in takers):
        wanted.add(documents.REJECTION)
    if not (edition.withdrawn or edition.result.basis.anchor.study_uid):
        wanted.clear()
    past = _past(site, draft, published, takers)
    return documents.render(edition, evidence, images, site.catalogue, past, wanted)


def stored(site: Site, rendered: documents.Documents) -> dict[str, object]:
    """The revision's columns that name them in the spool."""
    sr, seg = (content and site.spool.put(content) for content in (rendered.sr, rendered.seg))
    maps = [site.spool.put(content) for content in rendered.maps.values()]
    extras = {kind: [*map(site.spool.put, made)] for kind, made in rendered.extras.items()}
    return {"sr": sr or None, "seg": seg or None, "maps": maps, "extras": extras}


def images_of(site: Site, evidence: Evidence, uids: Collection[str | None]) -> StudyImages:
    with site.database.read() as session:
        rows = session.scalars(select(StudyRow).where(StudyRow.uid.in_(uids))).all()
        loaders = [site.study(session, row) for row in rows]
    return StudyImages.of(evidence, [load() for load in loaders])


def _takers(site: Site, draft: Revision) -> dict[Peer, set[str]]:
    """The peers that the revision may go to, each with the files that it may hold by then."""
    with site.database.read() as session:
        route = site.settings.route(session.get_one(Case, draft.case_id).watch.route)
        query = select(Delivery).filter_by(case_id=draft.case_id).order_by(Delivery.id)
        earlier = session.scalars(query).all()
    held: dict[str, set[str]] = {}
    for delivery in earlier:
        if delivery.withdraws:
            held.pop(delivery.destination, None)
        elif delivery.attempts or delivery.state != SUPERSEDED:
            held.setdefault(delivery.destination, set()).update(delivery.files)
    names = {*held, *(route.send_to if route and draft.status != WITHDRAWN else ())}
    return {p: held.get(p.name, set()) for p in site.settings.dicom.peers if p.name in names}


def _past(
    site: Site, draft: Revision, published: Sequence[Revision], takers: dict[Peer, set[str]]
) -> documents.Past:
    def read(digest: str) -> Dataset:
        return dcmread(site.spool.path(digest), stop_before_pixels=True)

    reports = [read(r.sr) for r in reversed(published) if r.sr and r.released == draft.released]
    if draft.status != WITHDRAWN:
        return documents.Past(reports)
    standing = {
        digest: read(digest)
        for r in takewhile(lambda r: r.status != WITHDRAWN, reversed(published))
        if r.released == draft.released
        for digest in filter(None, (r.sr, r.seg, *r.maps, *chain(*r.extras.values())))
    }
    # An archive may refuse a note that names an object which it never got.
    held = {digest for peer, files in takers.items() if peer.rejection_notes for digest in files}
    rejectable = {each.SOPInstanceUID for digest, each in standing.items() if digest in held}
    return documents.Past(reports, [*standing.values()], rejectable)
