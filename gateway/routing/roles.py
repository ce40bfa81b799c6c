"""What a study is to a route: live work, or something that OncoGate fetched.

A prior is evidence for live cases, and is none itself. A backfilled study makes cases that go
nowhere, and no live case sees it. So what is delivered is the same with a backfill as without.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from gateway.routing.listings import MISSING, RUNNING, SKIPPED, Receipts
from gateway.store.tables import Retrieval, StudyRow, now

PRIOR, BACKFILL = "prior", "backfill"
NOT_ASKED = "it was fetched for other routes"
# What readers add to a study is late evidence, and does not make the study live.
_ADDED = {"SR", "SEG", "PR", "KO", "RTSTRUCT", "DOC"}


@dataclass(frozen=True)
class Cause:
    """Why a study is being routed. `pushed` says that new images have come unasked."""

    pushed: bool
    asked: Sequence[Retrieval]

    @classmethod
    def of(cls, session: Session, study: StudyRow, held: Receipts) -> "Cause":
        query = select(Retrieval).filter_by(study_uid=study.uid)
        begun = session.scalars(query.where(Retrieval.open_until.is_not(None))).all()
        # An archive need not say whose C-MOVE it answers, and then only the time does.
        moves = [
            row.moved_after
            for row in begun
            if row.moved_after and row.open_until and row.open_until > study.received_at
        ]
        unasked = range(study.routed_through + 1, min(moves, default=held.last()) + 1)
        pushed = any(
            row.arrival in unasked and not row.fetched and row.modality not in _ADDED
            for row in held.rows
        )
        return cls(pushed, [r for r in begun if r.purpose != MISSING and r.state != SKIPPED])

    @property
    def fetching(self) -> bool:
        return any(row.state == RUNNING for row in self.asked)

    def weigh(
        self, study: StudyRow, route: str, mismatch: str | None
    ) -> tuple[str | None, str | None]:
        """The study's role for a route, and why the route does not take it."""
        taken = study.routes.get(route, "") is None
        # A study that a route has taken stays with it, whatever the settings later say.
        mismatch = None if taken else mismatch
        roles = {row.role for row in self.asked if route in row.routes}
        live = taken and route not in study.roles
        if self.pushed or not self.asked or None in roles or live or (study.sent and mismatch):
            return None, mismatch
        if roles:
            return PRIOR if PRIOR in roles else BACKFILL, mismatch
        if not study.sent:
            return BACKFILL, mismatch or NOT_ASKED
        lately = any(row.open_until and row.open_until > now() for row in self.asked)
        return None, NOT_ASKED if lately else None
