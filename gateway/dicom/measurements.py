"""Readers' measurement groups, from TID 1500 structured reports."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np
from pydicom import Dataset, uid

from gateway.dicom import marks
from gateway.dicom.headers import concept, nested, text, values
from gateway.dicom.marks import Drawing, Figure, Reading
from gateway.dicom.studies import Instance

SOP_CLASSES = (
    uid.EnhancedSRStorage,
    uid.ComprehensiveSRStorage,
    uid.Comprehensive3DSRStorage,
    uid.ExtensibleSRStorage,
)
_GROUP, _FINDING, _SITE, _COMMENT = "125007", "121071", "363698007", "121106"
_TRACKING_ID, _TRACKING_UID, _OBSERVER = "112039", "112040", "121008"
_AREA, _ATTENUATION, _HOUNSFIELD = "42798000", "112031", ("[hnsf'U]", "HU")
# Long axis, major axis, diameter, length, distance, path length: the first in a group is its size.
_LENGTHS = ("103339001", "131187009", "81827009", "410668003", "121206", "121211")
# Short, minor and perpendicular axis.
_CROSSWISE = ("103340004", "131188004", "131189007")
_MILLIMETRES = {"mm": 1, "cm": 10}
# OHIF puts the label that a reader typed in the meaning of these codes, often as a finding site.
_FREE_TEXT = ("CORNERSTONEFREETEXT", "CS3DTEXT")
_OHIF = "cornerstone"


@lru_cache(maxsize=1024)
def read(instance: Instance) -> Reading:
    return marks.read(instance, _identify, _drawings)


def _identify(report: Dataset) -> Reading:
    observers = [item for item in _children(report) if _name(item) == _OBSERVER]
    author = next((text(item, "PersonName") for item in observers), "")
    tools = [text(item, "TextValue") for item in _walk(report) if _name(item) == _TRACKING_ID]
    return Reading(
        written=marks.written(report, "Content"),
        author="" if author.lower().startswith("unknown") else author,
        predecessors=marks.uids(report, "PredecessorDocumentsSequence", "ReferencedSOPInstanceUID"),
        images=marks.uids(
            report, "CurrentRequestedProcedureEvidenceSequence", "ReferencedSOPInstanceUID"
        ),
        whole=any(tool.lower().startswith(_OHIF) for tool in tools),
    )


def _drawings(report: Dataset) -> list[Drawing]:
    groups = [item for item in _walk(report) if _name(item) == _GROUP]
    marks.at_most(len(groups), marks.MAX_DRAWINGS, "measurement groups")
    if not groups and any(map(_is_shape, _walk(report))):
        raise marks.Unusable("its coordinates are in no TID 1500 measurement group")
    drawings, foreign = [_drawing(report, group) for group in groups], _of_other_studies(report)
    return [
        replace(drawing, other="on another study")
        if drawing.figures and all(figure.image in foreign for figure in drawing.figures)
        else drawing
        for drawing in drawings
    ]


def _of_other_studies(report: Dataset) -> set[str]:
    """A comparison repeats what was measured on an earlier scan."""
    return {
        str(image)
        for study in report.get("PertinentOtherEvidenceSequence") or ()
        if text(study, "StudyInstanceUID") != text(report, "StudyInstanceUID")
        for image in nested(study, "ReferencedSOPInstanceUID")
    }


def _drawing(report: Dataset, group: Dataset) -> Drawing:
    items = [(_name(item), item) for item in _walk(group)]

    def named(*codes: str) -> list[Dataset]:
        return [item for name, item in items if name in codes]

    def words(code: str) -> list[str]:
        return [text(item, "TextValue") for item in named(code)]

    findings, sites = _codes(named(_FINDING)), _codes(named(_SITE))
    typed = [code for code in sites if text(code, "CodeValue") in _FREE_TEXT]
    tools = words(_TRACKING_ID)
    labels = [tool for tool in tools if not tool.lower().startswith(_OHIF)]
    # Beside a coded finding, these are remarks, unless OHIF wrote them as the label.
    said = words(_COMMENT) if labels != tools else [] if findings else labels + words(_COMMENT)
    finding = concept(*findings, *typed, words=" ".join([*words(_FINDING), *said]))
    drawing = Drawing(
        label=next(iter(finding.phrases), ""),
        finding=finding,
        site=concept(*(code for code in sites if code not in typed)),
        tracking_uid=next((text(item, "UID") for item in named(_TRACKING_UID)), ""),
    )
    try:
        lengths = next(filter(None, map(named, _LENGTHS)), [])
        length = max(lengths, key=lambda item: _millimetres(item) or 0, default=None)
        crosswise = {id(child) for item in named(*_CROSSWISE) for child in _children(item)}
        own = [_resolved(report, child) for child in _children(length)] if length else []
        shapes = [*filter(_is_shape, own)] or [
            item for _, item in items if _is_shape(item) and id(item) not in crosswise
        ]
        marks.at_most(len(shapes), marks.MAX_DRAWINGS, "figures")
        figures = tuple(_figure(report, shape, bool(named(_AREA))) for shape in shapes)
        # The length of a curve is no diameter.
        curved = any(map(_is_shape, own)) and figures[0].shape in ("open line", "outline", "box")
        along = length is not None and curved and _name(length) in _LENGTHS[3:]
        return replace(
            drawing,
            figures=figures,
            length_mm=_millimetres(length) if length and not along else None,
            attenuation=bool(named(_ATTENUATION)) or any(_in_hounsfield(i) for _, i in items),
            segment=_segment([item for _, item in items]),
            other="short axis" if named(*_CROSSWISE) and not (length or figures) else "",
        )
    except (AttributeError, IndexError, TypeError, ValueError):
        return replace(drawing, fault="it is malformed")


def _children(item: Dataset) -> list[Dataset]:
    return list(item.get("ContentSequence") or ())


def _walk(item: Dataset) -> Iterator[Dataset]:
    for child in _children(item):
        yield child
        yield from _walk(child)


def _resolved(report: Dataset, item: Dataset) -> Dataset:
    """A by-reference item gives the place of its target in the tree (PS3.3 C.17.3.4)."""
    if not (path := item.get("ReferencedContentItemIdentifier")):
        return item
    for place in path[1:]:
        report = report.ContentSequence[int(place) - 1]
    return report


def _name(item: Dataset) -> str | None:
    names = concept(*item.get("ConceptNameCodeSequence") or ()).coding
    return names[0].code if names else None


def _codes(items: list[Dataset]) -> list[Dataset]:
    parts = [part for item in items for part in (item, *_walk(item))]
    return [code for part in parts for code in part.get("ConceptCodeSequence") or ()]


def _is_shape(item: Dataset) -> bool:
    """OHIF also records where a label was dragged to, as a point."""
    return text(item, "ValueType") in ("SCOORD", "SCOORD3D") and _name(item) != "TextPosition"


def _figure(report: Dataset, item: Dataset, closed: bool) -> Figure:
    flat = item.ValueType == "SCOORD"
    points = marks.coordinates(item.GraphicData, 2 if flat else 3)
    shape, points = marks.figure_of(text(item, "GraphicType"), points, closed)
    if not flat:
        return Figure(shape, points, frame_of_reference=text(item, "ReferencedFrameOfReferenceUID"))
    sources = (_resolved(report, child) for child in _children(item))
    (image,) = (i for source in sources for i in source.get("ReferencedSOPSequence") or ())
    frames = values(image, "ReferencedFrameNumber")
    number = int(frames[0]) if len(frames) == 1 else None
    return Figure(shape, points, text(image, "ReferencedSOPInstanceUID"), number)


def _segment(items: list[Dataset]) -> tuple[str, int] | None:
    for image in (image for item in items for image in item.get("ReferencedSOPSequence") or ()):
        if numbers := values(image, "ReferencedSegmentNumber"):
            return text(image, "ReferencedSOPInstanceUID"), int(numbers[0])
    return None


def _in_hounsfield(item: Dataset) -> bool:
    measured = item.get("MeasuredValueSequence") or ()
    units = (unit for each in measured for unit in each.get("MeasurementUnitsCodeSequence") or ())
    return any(text(unit, "CodeValue") in _HOUNSFIELD for unit in units)


def _millimetres(item: Dataset) -> float | None:
    for measured in item.get("MeasuredValueSequence") or ():
        factor = _MILLIMETRES.get(text(measured.MeasurementUnitsCodeSequence[0], "CodeValue"))
        if factor and 0 < (value := float(measured.get("NumericValue") or 0)) < np.inf:
            return round(value * factor, 2)
    return None
