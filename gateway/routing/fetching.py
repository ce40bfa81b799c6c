"""The priors and slides that a route fetches for its cases.

A join notes on the watch what its cases want. The search step then asks the archive, and leaves a
retrieval for each study that it chooses.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date, timedelta

from pydicom import Dataset
from sqlalchemy import select
from sqlalchemy.orm import Session

from gateway import metrics
from gateway.dicom import archive
from gateway.dicom.studies import Identity
from gateway.errors import Outage
from gateway.logs import failure, log
from gateway.routing import answers, rules
from gateway.routing.deciding import Scorable, Unscorable, WaitEnded
from gateway.routing.join import Candidate
from gateway.routing.listings import FAILED, PENDING, RUNNING, TRIES_REFUSED
from gateway.routing.roles import BACKFILL, PRIOR
from gateway.settings import Route
from gateway.site import Site, slide_inputs
from gateway.store import audit
from gateway.store.tables import Retrieval, StudyRow, Watch, now
from inference.errors import Waiting
from inference.values import Value

# A case from the record may be anchored on its diagnosis, and the staging scan comes after that.
STAGING = timedelta(days=90)
RETRY = timedelta(minutes=1)


class Search(Value):
    """`days` are anchors, and `unscanned` says that one of their cases has no scan."""

    days: tuple[date, ...]
    unscanned: bool = False
    live: bool = False
    answered: bool = False
    error: str | None = None

    def covers(self, other: "Search") -> bool:
        flags = self.unscanned >= other.unscanned and self.live >= other.live
        return flags and set(self.days) >= set(other.days)


@dataclass(frozen=True)
class Progress:
    """How far a watch's fetching has got."""

    searches: dict[str, Search]
    retrievals: Sequence[Retrieval] = ()

    @classmethod
    def of(cls, session: Session, watch: Watch) -> "Progress":
        stored = session.scalar(select(Watch.searches).filter_by(id=watch.id)) or {}
        return cls(
            {kind: Search.model_validate(search) for kind, search in stored.items()},
            session.scalars(select(Retrieval).filter_by(batch=watch.id)).all(),
        )

    def underway(self, live: bool) -> str | None:
        """What a case is waiting for. A live one waits for nothing that a backfill set off."""
        steps = [
            (kind, search.error)
            for kind, search in self.searches.items()
            if not search.answered and search.live >= live
        ] + [
            (row.purpose, row.error)
            for row in self.retrievals
            if row.state in (PENDING, RUNNING) and (row.role == PRIOR) >= live
        ]
        if not steps:
            return None
        kind, error = max(steps, key=lambda step: bool(step[1]))
        return f"fetching the patient's {kind}" + (f": {error}" if error else "")

    def notes(self, live: bool) -> tuple[str, ...]:
        lost = {
            row.purpose
            for row in self.retrievals
            if row.error and row.failures >= TRIES_REFUSED and (row.role == PRIOR) >= live
        }
        return tuple(f"Some of the patient's {kind} could not be fetched" for kind in sorted(lost))

    def wanted(
        self, route: Route, cases: Sequence[tuple[Candidate, Scorable | Unscorable, bool]]
    ) -> "Progress":
        """With the searches that these cases need. Each comes with whether it is live."""
        searches = {}
        fetched = {f"study:{row.study_uid}" for row in self.retrievals}
        for kind in ("priors", "slides"):
            needy = [
                (candidate, live)
                for candidate, decision, live in cases
                if getattr(route.fetch, kind)
                and candidate.key not in fetched
                and needs(decision, kind)
            ]
            if days := sorted({candidate.day for candidate, _ in needy if candidate.day}):
                search = Search(
                    days=tuple(days),
                    unscanned=any(not (c.study and c.study.images) for c, _ in needy),
                    live=any(live for _, live in needy),
                )
                if (old := self.searches.get(kind)) and old.covers(search):
                    search = search.model_copy(update=old.model_dump(include={"answered", "error"}))
                searches[kind] = search
        return Progress(searches, self.retrievals)


def needs(decision: Scorable | Unscorable, kind: str = "priors") -> bool:
    """A case that is held, withdrawn or outside the model's population has nothing fetched."""
    if isinstance(decision, Unscorable):
        return isinstance(decision.refusal, Waiting | WaitEnded)
    taken = slide_inputs(decision.model.manifest)
    return kind == "priors" or not any(name in decision.evidence.features for name in taken)


def note(watch: Watch, before: Progress, after: Progress) -> None:
    if after.searches != before.searches:
        watch.searches = {kind: s.model_dump(mode="json") for kind, s in after.searches.items()}
        if any(not (s.answered or s.error) for s in after.searches.values()):
            watch.search_at = now()


def search(site: Site, watch_id: str) -> None:
    with site.database.read() as session:
        before = session.get_one(Watch, watch_id)
        progress = Progress.of(session, before)
    route = site.settings.route(before.route)
    outcomes: dict[str, list[archive.Listed] | str] = {}
    for kind, wanted in progress.searches.items():
        try:
            on = route and getattr(route.fetch, kind)
            outcomes[kind] = _choose(site, route, before, kind, wanted) if route and on else []
        except Exception as error:
            known = isinstance(error, Outage)
            outcomes[kind] = str(error) if known else f"internal error ({type(error).__name__})"
            log.warning(
                "archive.unavailable", watch=watch_id, cause=outcomes[kind], **failure(error)
            )
            metrics.OUTAGES.labels("archive").inc()
    with site.database.write() as session:
        watch = session.get_one(Watch, watch_id)
        if watch.searches != before.searches:
            return
        searches = {}
        for kind, outcome in outcomes.items():
            fault, old = outcome if isinstance(outcome, str) else None, progress.searches[kind]
            searches[kind] = old.model_copy(update={"answered": not fault, "error": fault})
            found = [] if isinstance(outcome, str) else outcome
            for study in found if route else ():
                assert route
                _ask_for(session, route, watch, kind, old, study.uid)
            audit.record(
                session,
                "search_failed" if fault else "search",
                watch.id,
                patient=watch.patient_id,
                kind=kind,
                chosen=len(found),
            )
        watch.searches = {kind: s.model_dump(mode="json") for kind, s in searches.items()}
        watch.search_at = None
        if route and searches and watch.until > now():
            failed = any(s.error for s in searches.values())
            watch.search_at = now() + (
                min(RETRY, route.fetch.every) if failed else route.fetch.every
            )
        if searches != progress.searches:
            watch.wake()
    site.nudge()


def _choose(
    site: Site, route: Route, watch: Watch, kind: str, wanted: Search
) -> list[archive.Listed]:
    """The patient's studies that are not here yet, nearest to an anchor first."""
    peer, who = site.settings.peer(_peer(route, kind)), watch.patient
    assert peer
    with site.database.read() as session:
        earlier = session.scalars(select(Retrieval).filter_by(batch=watch.id, purpose=kind)).all()
    known = {row.study_uid: row for row in earlier}
    complete = wanted.answered and kind == "priors" and not wanted.unscanned
    if complete and not any(row.state == FAILED for row in earlier):
        return []
    back = getattr(route.fetch, kind)
    ahead = back if kind == "slides" else STAGING if wanted.unscanned else timedelta(0)
    span = (max(wanted.days[0], date(1900, 1, 1) + back) - back, wanted.days[-1] + ahead)

    def distance(study: archive.Listed) -> tuple[timedelta, str]:
        day = study.header.study_date or date.min
        near = [abs(day - anchor) for anchor in wanted.days if -back <= day - anchor <= ahead]
        return min(near, default=timedelta.max), study.uid

    chosen, room = [], route.fetch.max_studies - sum(not r.of_another_patient for r in earlier)
    with archive.querying(site.settings.dicom.ae_title, peer) as catalogue:
        for study in sorted(catalogue.studies(patient=who.value, days=span), key=distance):
            row = known.get(study.uid)
            if row:
                promoted = wanted.live and row.role == BACKFILL
                chosen += [study] * (
                    (promoted or row.state == FAILED) and not row.of_another_patient
                )
            elif (
                room > 0
                and distance(study)[0] < timedelta.max
                and answers.may_be_of(site, peer, study.header, Identity(who.system, who.value))
                and _is_new(site, route, study.uid, wanted.live)
                and any(
                    rules.is_slide(match) if kind == "slides" else _is_scan(route, match)
                    for match in catalogue.series(study.uid).values()
                )
            ):
                chosen.append(study)
                room -= 1
    return chosen


def _is_scan(route: Route, match: Dataset) -> bool:
    return rules.may_match(route, match) and not rules.is_slide(match)


def _is_new(site: Site, route: Route, study_uid: str, live: bool) -> bool:
    """A study that only a backfill has brought is new to a live case."""
    with site.database.read() as session:
        row = session.scalar(select(StudyRow).filter_by(uid=study_uid))
    return row is None or (live and row.roles.get(route.name) == BACKFILL)


def _ask_for(
    session: Session, route: Route, watch: Watch, kind: str, wanted: Search, study_uid: str
) -> None:
    row = session.scalar(select(Retrieval).filter_by(batch=watch.id, study_uid=study_uid))
    row = row or Retrieval(batch=watch.id, study_uid=study_uid, purpose=kind, routes=[route.name])
    row.peer, row.patient, row.system = (
        _peer(route, kind),
        watch.patient.value,
        watch.patient.system,
    )
    row.role = PRIOR if wanted.live or row.role == PRIOR else BACKFILL
    row.state, row.due_at = PENDING, now()
    session.add(row)


def _peer(route: Route, kind: str) -> str:
    return (kind == "slides" and route.fetch.slides_peer) or route.fetch.peer or ""
