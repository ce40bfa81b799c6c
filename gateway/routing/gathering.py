"""Collects what the join needs for one patient and one route, from the store and from the EHR."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from gateway.dicom.studies import Identity, Study
from gateway.fhir.record import Match, find_patient, read_patient, read_record
from gateway.routing import identity
from gateway.routing.join import Candidate, Join, refused
from gateway.settings import Route
from gateway.site import Site
from gateway.store.tables import Case, PatientRow, StudyRow, Watch
from inference.errors import Held


@dataclass
class Holdings:
    """A patient's studies, and the cases that one route has made of them."""

    patient: PatientRow
    studies: list[Study]
    matched: set[str]
    cases: Sequence[Case] = ()
    from_record: bool = False
    # An instance has come, and its study has not been routed since.
    arriving: bool = False
    received: dict[str, datetime] = field(default_factory=dict)

    @property
    def who(self) -> Identity:
        return Identity(self.patient.system or None, self.patient.value)

    @property
    def released(self) -> set[str]:
        return {
            d.detail["hold"] for case in self.cases for d in case.decisions if "hold" in d.detail
        }


@dataclass
class Gathered:
    """`records` gives, for each patient row that was looked up, the EHR's Patient id now."""

    candidates: list[Candidate]
    join: Join | None = None
    records: dict[str, str | None] = field(default_factory=dict)
    # The watch that has this patient's cases, if the EHR merged them with an earlier patient.
    carrier: Watch | None = None
    received: dict[str, datetime] = field(default_factory=dict)


def holdings(site: Site, watch: Watch) -> Holdings:
    with site.database.read() as session:
        rows = session.scalars(select(StudyRow).filter_by(patient_id=watch.patient_id)).all()
        loaders = [site.study(session, row) for row in rows]
        cases = cases_of(session, watch.id)
    studies = [study for load in loaders if (study := load()).instances]
    matched = {row.uid for row in rows if row.routes.get(watch.route, "") is None}
    arriving = any(row.due_at for row in rows)
    received = {row.uid: row.received_at for row in rows}
    return Holdings(watch.patient, studies, matched, cases, watch.from_record, arriving, received)


def cases_of(session: Session, watch_id: str) -> Sequence[Case]:
    loaded = (selectinload(Case.revisions), selectinload(Case.decisions))
    query = (
        select(Case).filter_by(watch_id=watch_id).options(*loaded).order_by(Case.opened_at, Case.id)
    )
    return session.scalars(query).all()


def gather(site: Site, route: Route, held: Holdings, watch: Watch) -> Gathered:
    """Raises `Outage` if the EHR gives less than a whole answer."""
    taken = [study for study in held.studies if study.uid in held.matched]
    try:
        if not held.patient.system:
            return Gathered([refused(s, Held(identity.unknown_issuer(s))) for s in taken])
        match, by_operator = look_up(site, held.patient)
    except Held as hold:
        candidates = [refused(study, hold) for study in taken]
        if held.from_record and not taken:
            candidates.append(Candidate("record", refusal=hold))
        return Gathered(candidates, records={held.patient.id: None})

    records: dict[str, str | None] = {held.patient.id: match.patient.id}
    studies, matched, from_record = _vouched(held, by_operator), set(held.matched), held.from_record
    doubt = Held(f"the ID was linked to {match.patient.reference} for other studies only")
    unvouched = [refused(study, doubt) for study in taken if study not in studies]
    received = dict(held.received)
    # When the EHR merges two IDs, the older watch carries the cases of both.
    for other in _merged_watches(site, watch, match):
        try:
            theirs, linked = look_up(site, other.patient)
        except Held:
            records[other.patient_id] = None
            continue
        records[other.patient_id] = theirs.patient.id
        if theirs.patient.id != match.patient.id:
            continue
        if (other.created_at, other.id) < (watch.created_at, watch.id):
            return Gathered(unvouched, records=records, carrier=other)
        more = holdings(site, other)
        studies += _vouched(more, linked)
        received |= more.received
        matched |= more.matched
        from_record |= more.from_record
        match = Match(match.patient, tuple(sorted({*match.ids, *theirs.ids})))

    record = read_record(site.ehr, match, site.needs(route), site.catalogue)
    anchor = site.models(route)[0].manifest.anchor
    join = Join(
        anchor,
        held.who,
        record,
        site.catalogue,
        studies,
        matched,
        held.released,
        from_record,
        site.outliner(route),
        route.series,
    )
    return Gathered(join.candidates + unvouched, join, records, received=received)


def look_up(site: Site, patient: PatientRow) -> tuple[Match, bool]:
    """The patient's record, and whether only an operator's word says that it is theirs."""
    if not patient.value:
        raise Held("the study has no patient ID")
    linked = read_patient(site.ehr, patient.linked_record) if patient.linked_record else None
    try:
        found = find_patient(site.ehr, patient.system, patient.value)
    except Held:
        if linked is None:
            raise
        return linked, True
    if linked and linked.patient.id != found.patient.id:
        raise Held(
            f"an operator linked this ID to {linked.patient.reference}, but the record "
            "now gives it "
            f"to {found.patient.reference}; use `cases unlink` once its studies are corrected"
        )
    return found, False


def _vouched(held: Holdings, by_operator: bool) -> list[Study]:
    """A link covers only the studies that the operator saw."""
    return [s for s in held.studies if not by_operator or s.uid in held.patient.linked_studies]


def _merged_watches(site: Site, watch: Watch, match: Match) -> Sequence[Watch]:
    query = select(Watch).join(Watch.patient).where(PatientRow.record.in_(match.ids))
    with site.database.read() as session:
        others = query.where(Watch.route == watch.route, Watch.id != watch.id)
        return session.scalars(others.order_by(Watch.created_at, Watch.id)).all()
