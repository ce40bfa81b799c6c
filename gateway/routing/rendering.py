"""Writes a revision's DICOM objects into the spool."""

from collections.abc import Collection, Sequence
from itertools import takewhile

from pydicom import dcmread
from sqlalchemy import select

from gateway.dicom import documents
from gateway.dicom.images import StudyImages, study_uids
from gateway.edition import WITHDRAWN, Edition
from gateway.site import Site
from gateway.store.tables import Revision, StudyRow
from inference.values import Evidence


def render(
    site: Site, draft: Revision, edition: Edition, published: Sequence[Revision]
) -> documents.Documents:
    """`published` are the case's earlier revisions."""
    earlier = [r.sr for r in reversed(published) if r.sr and r.released == draft.released]
    standing = takewhile(lambda r: r.status != WITHDRAWN, reversed(published))
    drawn = [digest for r in standing if r.released == draft.released for digest in r.maps]
    evidence = Evidence.model_validate(draft.evidence) if draft.evidence else None
    if edition.withdrawn and not (published and published[-1].sr):
        earlier = []
    predecessors = [dcmread(site.spool.path(digest)) for digest in earlier]
    images = StudyImages({}, None)
    if evidence:
        study_uid = edition.result.basis.anchor.study_uid
        images = images_of(site, evidence, {study_uid, *study_uids(evidence)})
    paths = map(site.spool.path, drawn if edition.withdrawn else ())
    old_maps = [dcmread(path, stop_before_pixels=True) for path in paths]
    return documents.render(edition, evidence, images, site.catalogue, predecessors, old_maps)


def stored(site: Site, rendered: documents.Documents) -> dict[str, object]:
    """The revision's columns that name them in the spool."""
    sr, seg = (content and site.spool.put(content) for content in (rendered.sr, rendered.seg))
    maps = [site.spool.put(content) for content in rendered.maps.values()]
    return {"sr": sr or None, "seg": seg or None, "maps": maps, "extras": {}}


def images_of(site: Site, evidence: Evidence, uids: Collection[str | None]) -> StudyImages:
    with site.database.read() as session:
        rows = session.scalars(select(StudyRow).where(StudyRow.uid.in_(uids))).all()
        loaders = [site.study(session, row) for row in rows]
    return StudyImages.of(evidence, [load() for load in loaders])
