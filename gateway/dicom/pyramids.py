"""Sorts a study's instances into slides and their levels, from the headers alone."""

import hashlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from gateway.dicom.layers import COARSEST_MICRONS, FINEST_MICRONS, Layer
from gateway.dicom.studies import Instance, Study
from inference.slides.levels import whole_scale
from inference.values import Slide, Source

# The instances of one level, in the order of their frames.
Parts = list[Instance]


class Unusable(Exception):
    pass


@dataclass(frozen=True)
class Stack:
    """A slide and its levels, the finest first."""

    slide: Slide
    levels: list[Parts]


def layer(instance: Instance) -> Layer:
    assert instance.header.layer
    return instance.header.layer


def stacks(study: Study) -> tuple[list[Stack], list[str]]:
    found, notes = [], []
    for series_uid, instances in sorted(study.series().items()):
        scans = _scans([instance for instance in instances if instance.header.layer])
        if not scans and any(instance.header.modality == "SM" for instance in instances):
            notes.append(f"slide {series_uid} is left out: it has no whole-slide image of tissue")
        if len({scan[0].header.specimen for scan in scans.values()}) > 1:
            notes.append(f"slide series {series_uid} is left out: it mixes different specimens")
            continue
        for name, scan in scans.items():
            key = series_uid if len(scans) == 1 else f"{series_uid}/{_digest(name)[:8]}"
            try:
                levels = _levels(scan)
                found.append(Stack(_slide(key, levels), levels))
            except Unusable as fault:
                notes.append(f"slide {key} is left out: {fault}")
    return found, notes


def _scans(instances: Sequence[Instance]) -> dict[tuple[str, str, str], list[Instance]]:
    """By container, pyramid and frame of reference. Some converters give each level a frame of
    reference of its own, so a container's coarser scans do not count as further slides."""
    scans = defaultdict(list)
    for instance in instances:
        own = layer(instance)
        scans[own.container, own.pyramid, instance.header.frame_of_reference].append(instance)
    finest = {name: min(layer(i).microns or math.inf for i in scans[name]) for name in scans}
    slides = {
        name: list(scans[name])
        for name in sorted(scans)
        if not any(other[0] == name[0] and finest[other] * 1.5 < finest[name] for other in scans)
    }
    for name in sorted(scans.keys() - slides.keys()):
        owners = [other for other in slides if other[:2] == name[:2]]
        if len(owners) == 1 and len({layer(i).width for i in scans[name]}) == 1:
            slides[owners[0]] += scans[name]
    return slides


def _levels(scan: Sequence[Instance]) -> list[Parts]:
    """A coarser level that cannot be used is only a loss of speed. The finest has to be whole."""
    images: dict[str, Parts] = defaultdict(list)
    for instance in sorted(scan, key=lambda i: (layer(i).first_frame, i.header.sop_uid)):
        images[layer(instance).concatenation or instance.header.sop_uid].append(instance)
    measured = [parts for parts in images.values() if layer(parts[0]).microns]
    widest = max(images.values(), key=lambda parts: layer(parts[0]).width)
    if fault := layer(widest[0]).fault:
        raise Unusable(fault)
    microns = min(layer(parts[0]).microns for parts in measured)
    if not FINEST_MICRONS <= microns <= COARSEST_MICRONS:
        raise Unusable(f"its pixel spacing, {microns:g} µm, is not that of a slide")
    by_scale = defaultdict(list)
    for parts in measured:
        by_scale[whole_scale(layer(parts[0]).microns / microns)].append(parts)
    finest = _one_plane(by_scale.pop(1))
    return [finest, *_coarser(layer(finest[0]), by_scale)]


def _coarser(finest: Layer, by_scale: dict[float, list[Parts]]) -> Iterator[Parts]:
    for scale, images in sorted(by_scale.items()):
        try:
            parts = _one_plane(images)
        except Unusable:
            continue
        own = layer(parts[0])
        sides = ((own.width, finest.width), (own.height, finest.height))
        # One that shows another area, or states a wrong spacing, would misplace the tissue.
        if all(abs(side - full / scale) <= 1 + side / 100 for side, full in sides):
            yield parts


def _one_plane(images: Sequence[Parts]) -> Parts:
    """Of several focal planes the middle one, which is where a scanner focuses."""
    layers = [layer(parts[0]) for parts in images]
    if len(paths := {own.optical_path for own in layers}) > 1:
        raise Unusable(f"it has {len(paths)} optical paths")
    if len({own.depth for own in layers}) < len(layers):
        raise Unusable(f"it has {len(layers)} images of one resolution and focal plane")
    parts = sorted(images, key=lambda parts: layer(parts[0]).depth)[len(images) // 2]
    layers = [layer(instance) for instance in parts]
    if fault := next((own.fault for own in layers if own.fault), None):
        raise Unusable(fault)
    *starts, frames = accumulate((own.frames for own in layers), initial=0)
    needed, count = layers[0].frames_needed, layers[0].parts
    if needed and frames != needed:
        raise Unusable(f"it has {frames} frames where its size needs {needed}")
    if starts != [own.first_frame for own in layers] or (count and count != len(parts)):
        raise Unusable("a part of its concatenation has not arrived")
    return parts


def _slide(key: str, levels: list[Parts]) -> Slide:
    header, finest = levels[0][0].header, layer(levels[0][0])
    uids = [instance.header.sop_uid for parts in levels for instance in parts]
    day = header.study_date
    return Slide(
        series_uid=key,
        study_uid=header.study_uid,
        description=header.description,
        digest=_digest((uids, finest.width, finest.height, finest.microns)),
        width=finest.width,
        height=finest.height,
        microns=finest.microns,
        stain=finest.stain,
        frozen=finest.frozen,
        source=Source(kind="dicom", reference=header.series_uid, date=day and day.isoformat()),
    )


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
