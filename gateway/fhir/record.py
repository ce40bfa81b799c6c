"""Finds a patient by issuer and ID, and reads their record. Names never match anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from typing import TypeVar

from gateway.errors import Outage
from gateway.fhir.catalogue import Catalogue
from gateway.fhir.dates import When
from gateway.fhir.elements import (
    Attachment,
    Concept,
    Condition,
    DiagnosticReport,
    Observation,
    Patient,
    Procedure,
    Reference,
    Resource,
)
from gateway.fhir.source import Needs, RecordSource
from inference.errors import Held

R = TypeVar("R", bound=Resource)
_READABLE = ("text/plain", "text/csv", "text/tab-separated-values")


@dataclass(frozen=True)
class Match:
    """`ids` are the Patient's own and those of the records merged into it."""

    patient: Patient
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Record:
    patient: Patient
    observations: Sequence[Observation] = ()
    conditions: Sequence[Condition] = ()
    procedures: Sequence[Procedure] = ()
    reports: Sequence[DiagnosticReport] = ()
    # Reports of any kind and status that list Observations.
    listings: Sequence[DiagnosticReport] = ()


def find_patient(source: RecordSource, system: str | None, value: str) -> Match:
    """Raises `Held` unless exactly one patient carries the identifier. No system means any."""
    found = [Patient.salvage(raw) for raw in source.patients(system, value)]
    # A server may match without regard to case or system, or ignore the parameter altogether.
    matches = [
        follow(source, patient)
        for patient in found
        if any(i.value == value and system in (None, i.system) for i in patient.identifier)
    ]
    survivors = {match.patient.id: match.patient for match in matches}
    if len(survivors) != 1:
        count = (
            f"{len(survivors)} patients in the record have"
            if matches
            else "no patient in the record has"
        )
        raise Held(f"{count} the ID {value!r}" + (f" under {system}" if system else ""))
    ids = sorted({merged for match in matches for merged in match.ids})
    return Match(matches[0].patient, tuple(ids))


def read_patient(source: RecordSource, patient_id: str) -> Match:
    raw = source.read(f"Patient/{patient_id}")
    if raw is None:
        raise Held(f"Patient/{patient_id} is not in the record")
    return follow(source, Patient.salvage(raw))


def follow(source: RecordSource, patient: Patient) -> Match:
    """Follows merges to the surviving Patient."""
    ids = [patient.id]
    while successors := patient.linked("replaced-by"):
        raw = source.read(f"Patient/{successors[0]}")
        if raw is None or len(successors) > 1 or successors[0] in ids:
            raise Held(f"{patient.reference} was merged, but not into one patient who exists")
        patient = Patient.salvage(raw)
        ids.append(patient.id)
    if patient.malformed:
        raise Held(f"{patient.reference} has a malformed {', '.join(patient.malformed)}")
    return Match(patient, tuple(sorted({*ids, *patient.linked("replaces")})))


def read_record(source: RecordSource, match: Match, needs: Needs, catalogue: Catalogue) -> Record:
    def every(kind: type[R]) -> list[R]:
        if kind.__name__ not in needs.types:
            return []
        codes = needs.codes if kind is Observation else ()
        found = (kind.salvage(r) for i in match.ids for r in source.search(kind.__name__, i, codes))
        return sorted({resource.id: resource for resource in found}.values(), key=lambda r: r.id)

    # Reports come first, so that the Observations which a new report lists are read with it.
    listed = every(DiagnosticReport)
    reports = [
        report.model_copy(update={"presented_form": _attachments(source, report)})
        for report in listed
        if report.stands and (is_pathology(report, catalogue) or is_expression(report, catalogue))
    ]
    others = (every(Observation), every(Condition), every(Procedure))
    return Record(match.patient, *others, reports, [report for report in listed if report.result])


def as_of(record: Record, day: date) -> Record:
    """What was known by the end of that day. A resource with no date is not known to have been."""

    def known(*dates: str | None) -> bool:
        stated = [When.parse(text).last for text in dates if text]
        return bool(stated) and max(stated) <= day

    conditions = [
        condition
        if known(condition.abatement_date_time)
        else condition.model_copy(update={"clinical_status": Concept()})
        for condition in record.conditions
        if known(condition.date, condition.recorded_date)
    ]
    return Record(
        record.patient,
        [
            observation
            for observation in record.observations
            if known(observation.date, observation.issued)
        ],
        conditions,
        [procedure for procedure in record.procedures if known(procedure.date)],
        [report for report in record.reports if known(report.date, report.issued)],
        record.listings,
    )


def is_pathology(report: DiagnosticReport, catalogue: Catalogue) -> bool:
    return catalogue.has("pathology_report", report.code, *report.category) or catalogue.has(
        "biopsy", Concept(text=report.code.text)
    )


def is_expression(report: DiagnosticReport, catalogue: Catalogue) -> bool:
    declared = catalogue.site.expression
    tokens = {f"{coding.system}|{coding.code}" for coding in report.code.coding}
    return declared is not None and declared.report_code in tokens


def _attachments(source: RecordSource, report: DiagnosticReport) -> tuple[Attachment, ...]:
    """The plain-text ones, with their content. Only the EHR's own Binary resources are fetched."""
    found = []
    for attachment in report.presented_form:
        if not attachment.content_type.lower().startswith(_READABLE):
            continue
        target = Reference(reference=attachment.url).target
        if not attachment.data and target.startswith("Binary/"):
            binary = source.read(target)
            if binary is None:
                raise Outage("a report's attachment is not in the EHR yet")
            attachment = attachment.model_copy(update={"data": str(binary.get("data", ""))})
        found.append(attachment)
    return tuple(found)
