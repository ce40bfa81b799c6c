"""Writes a result, or its withdrawal, as a TID 1500 measurement report."""

import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import highdicom as hd
from pydicom import Dataset
from pydicom.sr.coding import Code

from gateway.dicom.headers import MANUFACTURER
from gateway.dicom.writing import FINDINGS, SIDES, identification, template
from gateway.edition import Edition, lesion, outcome, percent, span
from inference.values import Finding

SCHEME = "99ONCOGATE"
_CONTAINS = hd.sr.RelationshipTypeValues.CONTAINS
_PROCEDURES = {
    "CT": Code("25045-6", "LN", "CT unspecified body region"),
    "MR": Code("25056-3", "LN", "MRI unspecified body region"),
}
_IMAGING = Code("363679005", "SCT", "Imaging procedure")


def report(
    edition: Edition,
    sources: Sequence[Dataset],
    organ: Code,
    seg: hd.seg.Segmentation | None,
    earlier: Sequence[Dataset],
    copy: str = "",
) -> hd.sr.Comprehensive3DSR:
    """Patient and study come from the first source. `earlier` SRs are named as predecessors."""
    numbers = {f.key: n for n, f in enumerate((f for f in edition.result.findings if f.mask), 1)}
    groups = [
        _group(edition, finding, organ, seg, numbers.get(finding.key))
        for finding in edition.result.findings
    ]
    device = hd.sr.DeviceObserverIdentifyingAttributes(
        uid=edition.device_uid, manufacturer_name=MANUFACTURER, model_name=edition.result.model
    )
    content = hd.sr.MeasurementReport(
        observation_context=hd.sr.ObservationContext(
            observer_device_context=hd.sr.ObserverContext(
                hd.sr.CodedConcept("121007", "DCM", "Device"), device
            )
        ),
        procedure_reported=_PROCEDURES.get(sources[0].Modality, _IMAGING),
        imaging_measurements=groups,
    )
    content[0].ContentSequence.append(_statements(edition))
    evidence = [template(sources[0]), *sources[1:], *([seg] if seg else [])]
    return hd.sr.Comprehensive3DSR(
        evidence=evidence,
        content=content[0],
        is_complete=True,
        is_final=edition.status != "preliminary",
        is_verified=False,
        previous_versions=earlier or None,
        coding_schemes=[
            hd.coding_schemes.CodingSchemeIdentificationItem(SCHEME, name="OncoGate result terms")
        ],
        **identification(edition, "SR", copy),
    )


def _group(
    edition: Edition,
    finding: Finding,
    organ: Code,
    seg: hd.seg.Segmentation | None,
    number: int | None,
) -> Any:
    result = edition.result
    common: dict[str, Any] = {
        "tracking_identifier": hd.sr.TrackingIdentifier(
            edition.tracking_uid(finding), lesion(result, finding)
        ),
        "finding_type": FINDINGS.get(finding.kind, organ),
        "finding_sites": [hd.sr.FindingSite(organ, SIDES.get(finding.side or ""))],
        "algorithm_id": hd.sr.AlgorithmIdentification(result.model, str(result.version)),
        "measurements": [] if edition.withdrawn else list(_measurements(edition, finding)),
    }
    if seg is None or number is None:
        return hd.sr.MeasurementsAndQualitativeEvaluations(**common)
    segment = hd.sr.ReferencedSegment(
        seg.SOPClassUID,
        seg.SOPInstanceUID,
        number,
        source_series=hd.sr.SourceSeriesForSegmentation(
            seg.ReferencedSeriesSequence[0].SeriesInstanceUID
        ),
    )
    return hd.sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        referenced_segment=segment, **common
    )


def _measurements(edition: Edition, finding: Finding) -> Iterator[hd.sr.Measurement]:
    for name, value, unit in (
        (Code("103339001", "SCT", "Long axis"), finding.long_axis_mm, "mm"),
        (Code("118565006", "SCT", "Volume"), finding.volume_ml, "ml"),
    ):
        if value is not None:
            yield hd.sr.Measurement(name, value, Code(unit, "UCUM", unit))
    figures: dict[str, tuple[str, float, str]] = {}
    for prediction in finding.predictions:
        named, months = outcome(edition.result, prediction), prediction.months
        if prediction.points is not None:
            figures[f"{prediction.outcome}-points"] = f"Points: {named}", prediction.points, "1"
        if prediction.probability is not None:
            code, at = (
                (f"{prediction.outcome}-{months}mo", f" at {span(months)}")
                if months
                else (prediction.outcome, "")
            )
            figures[code] = f"Risk{at}: {named}", percent(prediction.probability), "%"
    for code, (meaning, figure, unit) in figures.items():
        name = Code(code, SCHEME, textwrap.shorten(meaning, 64, placeholder="..."))
        yield hd.sr.Measurement(
            name, figure, Code(unit, "UCUM", "no units" if unit == "1" else unit)
        )


def _statements(edition: Edition) -> hd.sr.ContainerContentItem:
    container = hd.sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"),
        is_content_continuous=False,
        relationship_type=_CONTAINS,
    )
    container.ContentSequence = hd.sr.ContentSequence(
        [
            hd.sr.TextContentItem(
                Code(heading.lower(), SCHEME, heading), " ".join(words.split()), _CONTAINS
            )
            for heading, words in edition.statements()
        ]
    )
    return container
