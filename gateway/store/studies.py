"""Stores received instances, and loads them again as studies."""

from datetime import timedelta

from sqlalchemy import exists, select, update
from sqlalchemy.orm import Session, aliased

from gateway.dicom.headers import Header
from gateway.dicom.studies import Instance
from gateway.store import audit
from gateway.store.spool import Spool
from gateway.store.tables import InstanceRow, StudyRow, now


def add_instance(
    session: Session,
    digest: str,
    header: Header,
    peer: str,
    peer_system: str | None,
    quiet: timedelta,
) -> None:
    """Its study is routed once nothing has come for `quiet`."""
    study = session.scalar(select(StudyRow).filter_by(uid=header.study_uid))
    if study is None:
        study = StudyRow(uid=header.study_uid, accession="")
        session.add(study)
        session.flush()
    study.accession = header.accession or study.accession
    study.received_at, study.due_at = now(), now() + quiet
    arrival = audit.record(session, "receive", study.id, actor=f"peer:{peer}", content=digest)
    versions = session.scalars(select(InstanceRow).filter_by(sop_uid=header.sop_uid)).all()
    if same := next((version for version in versions if version.digest == digest), None):
        same.arrival = arrival
    else:
        session.add(
            InstanceRow(
                digest=digest,
                study_id=study.id,
                sop_uid=header.sop_uid,
                header=header.model_dump(mode="json", exclude_defaults=True),
                peer=peer,
                peer_system=peer_system,
                arrival=arrival,
            )
        )
    if former := {version.study_id for version in versions} - {study.id}:
        changed = update(StudyRow).where(StudyRow.id.in_(former))
        session.execute(changed.values(received_at=study.received_at, due_at=study.due_at))


def arrived(
    session: Session, spool: Spool, study_id: str, systems: dict[str, str | None]
) -> list[Instance]:
    """In order of arrival, without those that were since sent again under another study.

    `systems` gives each peer's identifier system now, for instances that came when it had none.
    """
    later = aliased(InstanceRow)
    moved = exists().where(
        later.sop_uid == InstanceRow.sop_uid,
        later.study_id != study_id,
        later.arrival > InstanceRow.arrival,
    )
    rows = (
        select(InstanceRow).filter_by(study_id=study_id).where(~moved).order_by(InstanceRow.arrival)
    )
    instances = []
    for row in session.scalars(rows):
        header = Header.model_validate(row.header)
        path = spool.path(header.linked.content if header.linked else row.digest)
        instances.append(
            Instance(header, path, row.digest, row.peer_system or systems.get(row.peer))
        )
    return instances
