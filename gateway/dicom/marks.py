"""Readers' points and lines, from TID 1500 structured reports."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from pydicom import Dataset

from gateway.dicom.headers import concept, nested, text
from gateway.dicom.series import plane_affine
from gateway.dicom.slices import Slice, placed
from gateway.dicom.studies import Instance, Study
from gateway.fhir.elements import Concept
from inference.geometry import Point, transform

_GROUP, _FINDING, _SITE, _TRACKING_ID, _TRACKING_UID = (
    "125007",
    "121071",
    "363698007",
    "112039",
    "112040",
)
# Long axis, maximum diameter (two codes), diameter, length: the first that a group has is its size.
_LENGTHS = ("103339001", "397413000", "121211", "81827009", "410668003")
_SHORT_AXIS = "103340004"
_MILLIMETRES = {"mm": 1, "cm": 10}


@dataclass(frozen=True)
class Drawing:
    """One measurement group. Its points are in `image`'s pixels, or else in `frame`."""

    id: str
    finding: Concept
    site: Concept
    length_mm: float | None
    coordinates: tuple[tuple[float, ...], ...]
    image: str
    frame: str
    short_axis: bool
    # Of a multi-frame image.
    frame_number: int | None = None


@dataclass(frozen=True)
class Report:
    written: str
    replaces: frozenset[str]
    drawings: tuple[Drawing, ...]


def drawings(study: Study) -> tuple[list[tuple[Instance, Drawing]], list[str]]:
    """The current drawing of each tracked lesion, and the reports that could not be read."""
    reports, unread = [], []
    for instance in study.instances.values():
        if instance.header.modality == "SR":
            try:
                reports.append((instance, _read(instance)))
            except (AttributeError, IndexError, TypeError, ValueError):
                unread.append(f"The SR {instance.header.sop_uid} is malformed and was not used")
    replaced = {sop_uid for _, report in reports for sop_uid in report.replaces}
    latest: dict[str, list[tuple[Instance, Drawing]]] = {}
    for instance, report in sorted(reports, key=lambda pair: pair[1].written):
        if instance.header.sop_uid not in replaced:
            for tracked in {drawing.id for drawing in report.drawings}:
                latest[tracked] = [(instance, d) for d in report.drawings if d.id == tracked]
    longest = [max(latest[key], key=lambda pair: pair[1].length_mm or 0) for key in sorted(latest)]
    return longest, unread


def drawn_on(study: Study, drawing: Drawing) -> Slice | None:
    """None if the image is absent or has no place in space, or the frame is not named."""
    image = study.instances.get(drawing.image)
    slices = placed(image) if image else ()
    if len(slices) == 1 and slices[0].frame is None:
        return slices[0]
    return next((one for one in slices if one.frame == drawing.frame_number), None)


def locate(study: Study, drawing: Drawing) -> tuple[Point, ...]:
    """Its points in patient space; none while the image that it was drawn on is absent."""
    points = np.array(drawing.coordinates)
    if drawing.image:
        if (image := drawn_on(study, drawing)) is None:
            return ()
        # SCOORD is column then row, and (0.5, 0.5) is the centre of the first pixel.
        indices = [(0, row - 0.5, column - 0.5) for column, row in points]
        points = transform(plane_affine(image.plane), indices)
    return tuple((x, y, z) for x, y, z in points.round(3).tolist())


@lru_cache(maxsize=1024)
def _read(instance: Instance) -> Report:
    dataset = instance.attributes()
    groups = [item for item in _walk(dataset) if _name(item) == _GROUP]
    earlier = dataset.get("PredecessorDocumentsSequence") or ()
    return Report(
        written=text(dataset, "ContentDate") + text(dataset, "ContentTime"),
        replaces=frozenset(
            uid for item in earlier for uid in nested(item, "ReferencedSOPInstanceUID")
        ),
        drawings=tuple(
            _drawing(group, f"{instance.header.sop_uid}.{index}")
            for index, group in enumerate(groups)
        ),
    )


def _walk(item: Dataset) -> Iterator[Dataset]:
    for child in item.get("ContentSequence") or ():
        yield child
        yield from _walk(child)


def _name(item: Dataset) -> str | None:
    names = concept(*item.get("ConceptNameCodeSequence") or ()).coding
    return names[0].code if names else None


def _drawing(group: Dataset, untracked: str) -> Drawing:
    items = list(_walk(group))

    def named(code: str) -> list[Dataset]:
        return [item for item in items if _name(item) == code]

    def codes(of: list[Dataset]) -> list[Dataset]:
        parts = [part for item in of for part in (item, *_walk(item))]
        return [code for part in parts for code in part.get("ConceptCodeSequence") or ()]

    lengths = next(filter(None, map(named, _LENGTHS)), [])
    length = max(lengths, key=lambda item: _millimetres(item) or 0, default=None)
    shapes = [item for item in (*(_walk(length) if length else ()), *items) if _is_mark(item)]
    shape = shapes[0] if shapes else Dataset()
    image = next(iter(nested(shape, "ReferencedSOPInstanceUID")), "")
    number = str(next(iter(nested(shape, "ReferencedFrameNumber")), ""))
    label = " ".join(text(item, "TextValue") for item in named(_TRACKING_ID))
    points = np.reshape(shape.get("GraphicData", []), (-1, 2 if image else 3))
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not finite")
    return Drawing(
        id=next((text(item, "UID") for item in named(_TRACKING_UID)), untracked),
        finding=concept(*codes(named(_FINDING)), words="" if named(_FINDING) else label),
        site=concept(*codes(named(_SITE))),
        length_mm=_millimetres(length) if length else None,
        coordinates=tuple(map(tuple, points.tolist())),
        image=str(image),
        frame=text(shape, "ReferencedFrameOfReferenceUID"),
        short_axis=length is None and bool(named(_SHORT_AXIS)),
        frame_number=int(number) if number.isdigit() else None,
    )


def _is_mark(item: Dataset) -> bool:
    size = {"SCOORD": 2, "SCOORD3D": 3}.get(text(item, "ValueType"))
    points = {"POINT": 1, "POLYLINE": 2}.get(text(item, "GraphicType"))
    return bool(size and points and len(item.GraphicData) == size * points)


def _millimetres(item: Dataset) -> float | None:
    for measured in item.get("MeasuredValueSequence") or ():
        factor = _MILLIMETRES.get(text(measured.MeasurementUnitsCodeSequence[0], "CodeValue"))
        if factor and 0 < (value := float(measured.NumericValue)) < np.inf:
            return round(value * factor, 2)
    return None
