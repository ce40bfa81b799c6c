"""Puts a reader's figure in patient space, and measures it."""

from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np

from gateway.dicom.headers import nested
from gateway.dicom.marks import Drawing, Figure, Shape
from gateway.dicom.series import plane_affine
from gateway.dicom.slices import Slice, placed
from gateway.dicom.studies import Instance, Study
from inference.geometry import Array, transform
from inference.measuring import chord

_SPACINGS = ("PixelSpacing", "ImagerPixelSpacing", "NominalScannedPixelSpacing", "PhysicalDeltaX")


@dataclass(frozen=True)
class Placed:
    """`points` are one, or the two ends of the long axis; none if `why` says that it has no place.

    `shape` is what gave the length, if the reader stated none. A `probe` samples attenuation inside
    a lesion, so its width is no size.
    """

    points: Array = field(default_factory=lambda: np.empty((0, 3)))
    length_mm: float | None = None
    shape: Shape | None = None
    image: Slice | None = None
    frame_of_reference: str = ""
    awaited: bool = False
    why: str = ""
    probe: bool = False


def place(study: Study, drawing: Drawing) -> Placed:
    """Of several figures, the longest."""
    stated = drawing.length_mm
    if not drawing.figures:
        return Placed(length_mm=stated)
    every = [_place(study, figure, stated) for figure in drawing.figures]
    if drawing.attenuation and not drawing.captioned_mm:
        every = [_as_probe(one) if one.shape in ("circle", "ellipse") else one for one in every]
    return max(every, key=lambda one: (one.awaited, _drawn(one.points), len(one.points)))


def _as_probe(disc: Placed) -> Placed:
    middle = disc.points.mean(axis=0, keepdims=True).round(3)
    return replace(disc, points=middle, length_mm=None, shape=None, probe=True)


def _place(study: Study, figure: Figure, stated: float | None) -> Placed:
    points, image, reference = figure.points, None, figure.frame_of_reference
    if figure.shape == "open line":
        return Placed(length_mm=stated, why="it is an open line, such as an angle")
    if points.shape[1] == 2:
        if not figure.image:
            return Placed(length_mm=stated, why="it names no image")
        if (instance := study.instances.get(figure.image)) is None:
            return Placed(length_mm=stated, awaited=True, why="its image has not arrived")
        if not placed(instance):
            if has_spacing(instance):
                return Placed(length_mm=stated, why="its image has no position")
            return Placed(why="its image has no pixel spacing")
        if (image := _slice(instance, figure.frame_number)) is None:
            return Placed(length_mm=stated, why="it names no one frame of its image")
        if why := _misfit(figure, image):
            return Placed(length_mm=stated, why=why)
        # (0.5, 0.5) is the centre of the first pixel.
        indices = np.c_[np.zeros(len(points)), points[:, ::-1] - 0.5]
        points, reference = transform(plane_affine(image.plane), indices), image.frame_of_reference
    ends = long_axis(figure.shape, points)
    drawn = round(_drawn(ends), 2) or None
    shape = figure.shape if drawn and not stated else None
    return Placed(ends.round(3), stated or drawn, shape, image, reference)


def long_axis(shape: Shape, points: Array) -> Array:
    """Its two ends, or the middle alone of a figure that has no length."""
    if shape == "circle":
        return np.array([points[1], 2 * points[0] - points[1]])
    if shape == "ellipse":
        # Pixels that are not square leave the axes conjugate, but no longer at right angles.
        _, radii, directions = np.linalg.svd((points[1::2] - points[::2]) / 2)
        return points.mean(axis=0) + np.outer((-1, 1), radii[0] * directions[0])
    if shape == "outline":
        return chord(points)
    return points if shape == "line" else points.mean(axis=0, keepdims=True)


def _drawn(points: Array) -> float:
    return float(np.linalg.norm(points[1] - points[0])) if len(points) == 2 else 0


def _slice(instance: Instance, number: int | None) -> Slice | None:
    slices = placed(instance)
    if len(slices) == 1 and number in (None, 1):
        return slices[0]
    return next((one for one in slices if one.frame == number), None)


def _misfit(figure: Figure, image: Slice) -> str:
    size = (image.plane.columns, image.plane.rows)
    if image.instance.header.localizer:
        return "it is on a localizer"
    if figure.image_size not in (None, size):
        return "its displayed area does not agree with its rotation and flip"
    if ((figure.points < -1) | (figure.points > np.add(size, 1))).any():
        return "it lies outside its image"
    return ""


@lru_cache(maxsize=1024)
def has_spacing(instance: Instance) -> bool:
    """Without one, a viewer may still write mm after a count of pixels."""
    if placed(instance):
        return True
    try:
        attributes = instance.attributes()
        return any(value for keyword in _SPACINGS for value in nested(attributes, keyword))
    except (AttributeError, TypeError, ValueError):
        return False
