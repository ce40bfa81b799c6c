"""The graphics and texts of one annotation in a presentation state, in its image's pixels."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from pydicom import Dataset

from gateway.dicom import marks
from gateway.dicom.headers import text
from gateway.dicom.marks import Shape, Unusable
from inference.geometry import Array

# An arrow's first point is its tip (PS3.3 C.10.5.1.3.11).
COMPOUND_TYPES = {
    "ARROW": "POINT",
    "CROSSHAIR": "POINT",
    "RULER": "POLYLINE",
    "RANGELINE": "POLYLINE",
    "MULTILINE": "POLYLINE",
    "RECTANGLE": "POLYLINE",
    "ELLIPSE": "ELLIPSE",
}
_LONGEST_TEXT = 1024
# For each Image Rotation, what takes a step across and down the display back to the image.
_UNTURN = {
    0: [[1, 0], [0, 1]],
    90: [[0, -1], [1, 0]],
    180: [[-1, 0], [0, -1]],
    270: [[0, 1], [-1, 0]],
}


@dataclass(eq=False)
class Graphic:
    """`trace` is every point as drawn. `links` are what ties it to a text."""

    shape: Shape
    points: Array
    trace: Array
    links: set[tuple[str, str]]
    layer: str = ""
    tracking_uid: str = ""
    words: list[str] = field(default_factory=list)
    # A line of its own, as against a ruler, may be part of an arrow.
    simple: bool = False
    fault: str = ""


@dataclass(frozen=True)
class Caption:
    """`box` is two corners, which may be the same. `target` is where its leader line ends."""

    words: str
    links: set[tuple[str, str]]
    box: Array | None = None
    target: Array | None = None


@dataclass
class Canvas:
    """Takes the units of PS3.3 C.10.5 to the pixels of one image."""

    state: Dataset
    area: Dataset | None
    # Set once a point is right only if the displayed area is the whole image.
    image_size: tuple[int, int] | None = None

    @property
    def flipped(self) -> bool:
        return text(self.state, "ImageHorizontalFlip") == "Y"

    def pixels(self, numbers: object, units: str) -> Array:
        points = marks.coordinates(numbers, 2)
        if units == "PIXEL":
            return points
        if units != "DISPLAY":
            raise Unusable(f"its units are {units or 'not stated'}")
        if self.area is None:
            raise Unusable("it is in DISPLAY units, and its image has no one displayed area")
        if (rotation := int(self.state.get("ImageRotation") or 0)) not in _UNTURN:
            raise Unusable(f"it is in DISPLAY units on an image turned by {rotation} degrees")
        # The image is turned clockwise, then flipped (C.10.6).
        back = np.diag([-1 if self.flipped else 1, 1]) @ _UNTURN[rotation]
        # The corners are pixels, counted from 1, that end up top left and bottom right (C.10.4).
        ends = (
            self.area.DisplayedAreaTopLeftHandCorner,
            self.area.DisplayedAreaBottomRightHandCorner,
        )
        first, last = marks.coordinates(ends, 2)
        if ((last - first) * ((1, 1) @ back) < 0).any():
            if (first != 1).any() or (last < 1).any():
                raise Unusable("its displayed area does not agree with its rotation and flip")
            self.image_size = int(last[0]), int(last[1])
        return (first + last - 1) / 2 + (points - 0.5) @ back * (np.abs(last - first) + 1)


def graphics(annotation: Dataset, canvas: Canvas) -> list[Graphic]:
    """A compound graphic stands for the simple ones that draw it for older viewers."""
    compounds = annotation.get("CompoundGraphicSequence") or ()
    drawn = {text(item, "CompoundGraphicInstanceID") for item in compounds} - {""}
    simple = annotation.get("GraphicObjectSequence") or ()
    found = []
    for item in (
        *compounds,
        *(i for i in simple if text(i, "CompoundGraphicInstanceID") not in drawn),
    ):
        parts: list[tuple[Shape, Array, Array]] = [("point", np.empty((0, 2)), np.empty((0, 2)))]
        fault = ""
        try:
            parts = [(*marks.figure_of(kind, p), p) for kind, p in _parts(item, canvas)]
        except Unusable as why:
            fault = str(why)
        except (AttributeError, IndexError, TypeError, ValueError):
            fault = "it is malformed"
        found += [
            Graphic(
                shape,
                points,
                trace,
                _links(item),
                text(annotation, "GraphicLayer"),
                text(item, "TrackingUID"),
                [name for name in [text(item, "TrackingID")] if name],
                text(item, "CompoundGraphicType") in ("", "MULTILINE"),
                fault,
            )
            for shape, points, trace in parts
        ]
    return found


def captions(annotation: Dataset, canvas: Canvas) -> Iterator[Caption]:
    for item in annotation.get("TextObjectSequence") or ():
        words = " ".join(text(item, "UnformattedTextValue")[:_LONGEST_TEXT].split())
        # Weasis gives the units of the box alone.
        units = text(item, "BoundingBoxAnnotationUnits")
        corners = [item.get(f"BoundingBox{at}HandCorner") for at in ("TopLeft", "BottomRight")]
        try:
            box = anchor = None
            if item.get("AnchorPoint"):
                own = text(item, "AnchorPointAnnotationUnits")
                anchor = canvas.pixels(item.AnchorPoint, own or units)
            if all(corners):
                box = canvas.pixels(corners, units)
            elif anchor is not None:
                box = anchor[[0, 0]]
            visible = anchor is not None and text(item, "AnchorPointVisibility") == "Y"
            yield Caption(words, _links(item), box, anchor if visible else None)
        except (Unusable, AttributeError, TypeError, ValueError):
            yield Caption(words, _links(item))


def _links(item: Dataset) -> set[tuple[str, str]]:
    keywords = ("CompoundGraphicInstanceID", "GraphicGroupID", "TrackingUID")
    return {(keyword, value) for keyword in keywords if (value := text(item, keyword))}


def _parts(item: Dataset, canvas: Canvas) -> list[tuple[str, Array]]:
    if not (kind := text(item, "CompoundGraphicType")):
        units = text(item, "GraphicAnnotationUnits")
        return [(text(item, "GraphicType"), canvas.pixels(item.GraphicData, units))]
    if kind not in COMPOUND_TYPES:
        raise Unusable(f"a compound graphic of type {kind} marks no place")
    units = text(item, "CompoundGraphicUnits")
    points = canvas.pixels(item.GraphicData, units)
    if kind in ("RECTANGLE", "ELLIPSE"):
        first, last = points
        around = [(-1, -1), (1, -1), (1, 1), (-1, 1), (-1, -1)]
        axes = [(-1, 0), (1, 0), (0, -1), (0, 1)]
        points = (first + last + (last - first) * (axes if kind == "ELLIPSE" else around)) / 2
    if angle := np.radians(float(item.get("RotationAngle") or 0)):
        # Counterclockwise, with rows running down.
        angle *= -1 if units == "DISPLAY" and canvas.flipped else 1
        pivot, cos, sin = canvas.pixels(item.RotationPoint, units), np.cos(angle), np.sin(angle)
        points = marks.coordinates(pivot + (points - pivot) @ [[cos, -sin], [sin, cos]], 2)
    parts = points.reshape(-1, 2, 2) if kind == "MULTILINE" else points[None]
    marks.at_most(len(parts), marks.MAX_DRAWINGS, "lines")
    return [(COMPOUND_TYPES[kind], part) for part in parts]
