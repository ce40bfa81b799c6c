"""Readers' graphics, from presentation states, each labelled by the text that belongs to it."""

import re
from collections import defaultdict
from functools import lru_cache

import numpy as np
from pydicom import Dataset, uid

from gateway.dicom import marks
from gateway.dicom.graphics import Canvas, Caption, Graphic, captions, graphics
from gateway.dicom.headers import nested, text, values
from gateway.dicom.marks import Drawing, Figure, Reading
from gateway.dicom.studies import Instance
from gateway.fhir.elements import Concept
from inference.geometry import Array

SOP_CLASSES = (
    uid.GrayscaleSoftcopyPresentationStateStorage,
    uid.ColorSoftcopyPresentationStateStorage,
    uid.PseudoColorSoftcopyPresentationStateStorage,
    uid.BlendingSoftcopyPresentationStateStorage,
    uid.XAXRFGrayscaleSoftcopyPresentationStateStorage,
    uid.VariableModalityLUTSoftcopyPresentationStateStorage,
)
# Graphics and texts on one image.
MAX_GRAPHICS = 200
# In pixels: how far a text may lie from its graphic, and a leader line's end from what it means.
_BESIDE, _TOUCHING = 30, 3
_NUMBER = r"\d+(?:[.,]\d+)?"
_LENGTH = re.compile(rf"(?:({_NUMBER}) ?[x\xd7] ?)?({_NUMBER}) ?(mm|cm)(?![\w^])", re.I)
# Such as "Length: 25.4 mm" or "Mean 40 HU", which a viewer writes by itself.
_READOUT = re.compile(
    r"\b(length|distance|diameter|radius|width|height|area|perimeter|angle|mean|min|max|st?d|stdev"
    r"|[a-z])\b ?[:=]? ?(?=-?\d)"
    rf"|-?{_NUMBER} ?([mc]m\^?[23\xb2\xb3]?|HU|px|pix|\xb0|[x\xd7](?= ?\d))",
    re.I,
)
# An image, and the frames of it that are meant.
Target = tuple[str, tuple[str, ...]]


@lru_cache(maxsize=1024)
def read(instance: Instance) -> Reading:
    return marks.read(instance, _identify, _drawings)


def _identify(state: Dataset) -> Reading:
    return Reading(
        written=marks.written(state, "PresentationCreation"),
        name=text(state, "ContentLabel"),
        author=text(state, "ContentCreatorName"),
        images=frozenset(
            f"{image}#{frame}" for image, frames in _images(state) for frame in frames or [""]
        ),
    )


def _targets(item: Dataset) -> set[Target]:
    return {
        (text(image, "ReferencedSOPInstanceUID"), tuple(values(image, "ReferencedFrameNumber")))
        for image in item.get("ReferencedImageSequence") or ()
    }


def _images(state: Dataset) -> set[Target]:
    blended = state.get("BlendingSequence") or ()
    sequences = [state.get("ReferencedSeriesSequence") or ()]
    sequences += [series for item in blended for series in nested(item, "ReferencedSeriesSequence")]
    return {target for sequence in sequences for item in sequence for target in _targets(item)}


def _drawings(state: Dataset) -> list[Drawing]:
    annotations = state.get("GraphicAnnotationSequence") or ()
    if annotations and state.SOPClassUID not in SOP_CLASSES:
        raise marks.Unusable("its graphics lie on a rendered view, and on no image")
    marks.at_most(len(annotations), marks.MAX_DRAWINGS, "annotations")
    every, by_target = frozenset(_images(state)), defaultdict(list)
    for annotation in annotations:
        by_target[frozenset(_targets(annotation)) or every].append(annotation)
    found: list[tuple[Graphic, frozenset[Target], Canvas]] = []
    for targets, items in by_target.items():
        canvas = Canvas(state, _area(state, targets))
        found += [(graphic, targets, canvas) for graphic in _labelled(items, canvas)]
        marks.at_most(len(found), marks.MAX_DRAWINGS, "graphics")

    names = {
        (keyword, text(item, keyword)): text(item, label)
        for sequence, keyword, label in (
            ("GraphicGroupSequence", "GraphicGroupID", "GraphicGroupLabel"),
            ("GraphicLayerSequence", "GraphicLayer", "GraphicLayerDescription"),
        )
        for item in state.get(sequence) or ()
    }
    # The state's own name says nothing about one of several graphics.
    own = [text(state, "ContentLabel"), text(state, "ContentDescription")] * (len(found) == 1)
    drawings = []
    for graphic, targets, canvas in found:
        keys = (*sorted(graphic.links), ("GraphicLayer", graphic.layer))
        around = [*(names.get(key, "") for key in keys), graphic.layer, *own]
        drawings.append(_drawing(graphic, targets, canvas, around))
    return drawings


def _area(state: Dataset, targets: frozenset[Target]) -> Dataset | None:
    def applies(area: Dataset) -> bool:
        return not _targets(area) or any(
            image == other and (not frames or set(wanted) <= set(frames))
            for image, frames in _targets(area)
            for other, wanted in targets
        )

    areas = state.get("DisplayedAreaSelectionSequence") or ()
    fitting = [area for area in areas if applies(area)] if len(targets) == 1 else []
    return fitting[0] if len(fitting) == 1 else None


def _drawing(
    graphic: Graphic, targets: frozenset[Target], canvas: Canvas, around: list[str]
) -> Drawing:
    said = " ".join(graphic.words)
    label = " ".join(_READOUT.sub(" ", said).split()).strip(" ,:;()")
    if not re.search(r"[^\W\d]", label):
        label = ""
    lengths = (
        float(number.replace(",", ".")) * (10 if unit.lower() == "cm" else 1)
        for *numbers, unit in _LENGTH.findall(said)
        for number in filter(None, numbers)
    )
    count, fault = sum(len(frames) or 1 for _, frames in targets), graphic.fault
    figures = []
    if count != 1:
        fault = fault or f"it is drawn on {count} images at once"
    elif not fault:
        ((image, frames),) = targets
        number = int(frames[0]) if frames else None
        figures = [Figure(graphic.shape, graphic.points, image, number, "", canvas.image_size)]
    return Drawing(
        label=label,
        finding=Concept(text=label or None),
        tracking_uid=graphic.tracking_uid,
        figures=tuple(figures),
        captioned_mm=tuple(lengths),
        attenuation=bool(re.search(r"(?<![a-z])HU\b", said, re.I)),
        titles=() if label else tuple(filter(None, around)),
        fault=fault,
    )


def _labelled(annotations: list[Dataset], canvas: Canvas) -> list[Graphic]:
    """The graphics of one image, with their words. A text may be in an item of its own."""
    items = [(graphics(item, canvas), list(captions(item, canvas))) for item in annotations]
    count = sum(len(drawn) + len(texts) for drawn, texts in items)
    marks.at_most(count, MAX_GRAPHICS, "graphics and texts on one image")
    items = [(_without_trimmings(drawn), texts) for drawn, texts in items]
    every, alone = [graphic for drawn, _ in items for graphic in drawn], []
    for drawn, texts in items:
        for caption in (caption for caption in texts if caption.words):
            owners = [g for g in every if g.links & caption.links] or _nearest(caption, every)
            if not owners and len(drawn) == len(texts) == 1 and caption.target is None:
                owners = drawn
            for owner in owners:
                owner.words.append(caption.words)
            if not owners:
                point = np.empty((0, 2)) if caption.target is None else caption.target
                fault = "" if len(point) else "its text belongs to no one graphic"
                alone.append(
                    Graphic("point", point, point, set(), words=[caption.words], fault=fault)
                )
    return every + [
        graphic for graphic in alone if re.search(r"\w", _READOUT.sub("", graphic.words[0]))
    ]


def _nearest(caption: Caption, every: list[Graphic]) -> list[Graphic]:
    """The graphic that is clearly the nearest, or both lines of a bidirectional measurement."""
    if caption.box is None:
        return []
    box = caption.box if caption.target is None else caption.target
    reach = _BESIDE if caption.target is None else _TOUCHING
    low, high = box.min(axis=0), box.max(axis=0)

    def distance(graphic: Graphic) -> float:
        centre, radius = _disc(graphic)
        round_one = graphic.shape in ("circle", "ellipse", "outline", "box")
        points = centre[None] if round_one else np.vstack([graphic.trace, centre])
        gaps = np.linalg.norm(points - points.clip(low, high), axis=1)
        return max(0.0, float(gaps.min()) - radius * round_one)

    ranked = sorted(((distance(g), g) for g in every if not g.fault), key=lambda pair: pair[0])
    near = [graphic for far, graphic in ranked if far <= 1.5 * ranked[0][0] + _TOUCHING]
    if not near or ranked[0][0] > reach:
        return []
    crossing = [graphic for _, graphic in ranked[1:] if _cross(near[0], graphic)][:1]
    return [near[0], *crossing] if set(near[1:]) <= set(crossing) else []


def _disc(graphic: Graphic) -> tuple[Array, float]:
    points = graphic.points
    centre = points[0] if graphic.shape == "circle" else (points.min(0) + points.max(0)) / 2
    return centre, float(np.linalg.norm(points - centre, axis=1).max())


def _cross(one: Graphic, other: Graphic) -> bool:
    """At about a right angle, and within the middle half of each."""
    if one.shape != "line" or other.shape != "line":
        return False
    first, second = (graphic.points[1] - graphic.points[0] for graphic in (one, other))
    if abs(first @ second) > 0.3 * np.linalg.norm(first) * np.linalg.norm(second):
        return False
    along = np.linalg.solve(np.c_[first, -second], other.points[0] - one.points[0])
    return bool((np.abs(along - 0.5) <= 0.25).all())


def _without_trimmings(drawn: list[Graphic]) -> list[Graphic]:
    """Arrows and rulers that are drawn in pieces. A line with a head at one end only is an arrow,
    whose length is not the lesion's; one with heads or ticks at both is a ruler."""
    simple = [g for g in drawn if g.simple and not g.fault]
    strokes = [
        g for g in simple if g.shape in ("line", "open line", "outline") and len(g.trace) < 8
    ]
    trimmings: set[Graphic] = set()
    radii = {graphic: _disc(graphic)[1] for graphic in strokes}
    for graphic in sorted(strokes, key=lambda g: -radii[g]):
        if graphic in trimmings:
            continue
        if graphic.shape == "line":
            small = [g for g in strokes if radii[g] < 0.6 * radii[graphic]]
            heads = [[g for g in small if _touches(g, end)] for end in graphic.points]
            trimmings.update(*heads)
            tips = [end for end, head in zip(graphic.points, heads, strict=True) if head]
        else:
            tips = _tip(graphic.trace)
        if len(tips) == 1:
            graphic.shape, graphic.points = "point", tips[0][None]
    return [graphic for graphic in drawn if graphic not in trimmings]


def _touches(graphic: Graphic, end: Array) -> bool:
    points = np.vstack([graphic.trace, _disc(graphic)[0]])
    return bool(np.linalg.norm(points - end, axis=1).min() <= 1)


def _tip(trace: Array) -> list[Array]:
    """An arrow in one stroke passes through its tip twice, and has its tail at an end."""
    gaps = np.linalg.norm(trace[:, None] - trace, axis=2)
    if gaps[0, -1] < 0.01:
        return []
    return [trace[n] for n in np.flatnonzero(np.triu(gaps < 0.01, 2).any(axis=1))]
