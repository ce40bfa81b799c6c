"""The CT volume that a segmenter gets."""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from gateway.dicom.acquisition import acquisition
from gateway.dicom.series import plane_affine
from gateway.dicom.slices import MODALITIES, instance_uid, placed
from gateway.dicom.splitting import Stack
from gateway.dicom.studies import Instance, Study
from gateway.routing.choosing import Choice, Merits, Unwanted, Want, choose
from gateway.routing.lesions import Lesions, Origin, slices_under
from gateway.settings.series import SeriesRule
from inference.errors import NotScored, Waiting
from inference.geometry import to_index
from inference.values import Mark, Scan

# Reconstructions of one scan give times this near, and two breath-holds do not.
_SAME_SCAN_S = 5
_UNMARKED = "no mark was drawn on it"


def main_scan(study: Study, rules: Sequence[SeriesRule] = ()) -> tuple[Scan | None, list[str]]:
    """The best axial CT volume, if the study has any, and notes on the choice."""

    def screen(series: list[Instance]) -> None:
        if not _is_ct(series):
            raise Unwanted("it is not CT")

    def merits(stack: Stack) -> Merits:
        if not stack.first.axial:
            raise Unwanted("it is not axial")
        return {}

    choice = _chosen(study, Want(screen, merits, needs=True), rules)
    return choice.scan, choice.notes


def marked_scan(
    study: Study, found: Lesions, rules: Sequence[SeriesRule] = (), max_spacing_mm: float = math.inf
) -> tuple[Scan | None, list[Mark], list[str]]:
    """The volume with the most marks, of those with slices close enough; its marks; and notes on
    the choice and the other marks."""
    origins = {mark: found.origin(mark) for mark in found.marks if mark.id in found.series}
    if not origins:
        return None, [], []
    if any(found.series[mark.id] is None for mark in origins):
        raise Waiting("awaiting the image that a mark was drawn on")
    spaces = {origin.frame_of_reference for origin in origins.values()} - {""}

    def is_marked(uid: str) -> bool:
        return any(not origin.series or uid in origin.series for origin in origins.values())

    @cache
    def shares_scan(origin: Origin, stack: Stack) -> bool:
        if _may_lie_in(origin, stack) and was_drawn_on(origin, stack):
            return True
        return _is_reconstruction(origin, study, stack)

    def belongs(origin: Origin, stack: Stack) -> bool:
        return _may_lie_in(origin, stack) or shares_scan(origin, stack)

    def screen(series: list[Instance]) -> None:
        uid = series[0].header.series_uid
        if not _is_ct(series) and any(uid in origin.series for origin in origins.values()):
            raise NotScored("the series is not CT")
        near = any(one.frame_of_reference in spaces for i in series for one in placed(i)[:1])
        if not (_is_ct(series) and (near or is_marked(uid))):
            raise Unwanted(_UNMARKED)

    def merits(stack: Stack) -> Merits:
        own = [mark for mark in origins if belongs(origins[mark], stack)]
        within = [mark for mark in own if stack.spans(mark.points)]
        if not (within or is_marked(stack.first.instance.header.series_uid)):
            raise Unwanted(_UNMARKED)
        if not own:
            raise NotScored("no mark was drawn on its slices, or in their frame of reference")
        if not within:
            raise Waiting("no mark lies within the slices that have come")
        shown = [origins[mark] for mark in within if _in_field(mark, stack)]
        drawn = sum(_may_lie_in(o, stack) and was_drawn_on(o, stack) for o in shown)
        # One slice has no spacing yet, and is awaited only if a mark is on it.
        close = stack.spacing_mm <= max_spacing_mm + 0.01 if stack.spacing_mm else bool(drawn)
        return {
            "shows a mark on slices close enough for the model": close and bool(shown),
            "has more marks": sum(shares_scan(o, stack) for o in shown),
            "had more of them drawn on it": drawn,
            "covers more marks": len(within),
        }

    choice = _chosen(study, Want(screen, merits, needs=True), rules)
    if not (choice.stack and choice.scan):
        return None, [], choice.notes
    scan, stack, kept, notes = choice.scan, choice.stack, [], choice.notes
    size = (len(scan.slices), scan.rows, scan.columns)
    for mark, origin in origins.items():
        index, cited = to_index(scan.affine, mark.points), f"A mark in {mark.source.reference}"
        if not belongs(origin, stack):
            notes.append(f"{cited} was not used: it is on another scan than the series that was")
        elif not ((index > -1) & (index < size)).all():
            notes.append(f"{cited} lies outside the series that was used")
        else:
            kept.append(mark)
            if not _may_lie_in(origin, stack):
                notes.append(f"{cited} was drawn on another reconstruction of the same scan")
            elif not was_drawn_on(origin, stack):
                notes.append(f"{cited} was drawn on another volume of the series that was used")
    return scan, kept, notes


def _in_field(mark: Mark, stack: Stack) -> bool:
    """Seen on the nearest slice, since a tilted stack's field shifts."""
    orientation = stack.first.plane.orientation
    depth = np.mean(mark.points, axis=0) @ np.cross(orientation[:3], orientation[3:])
    plane = min(stack.members, key=lambda member: abs(member.depth - depth)).slice.plane
    index = to_index(plane_affine(plane), mark.points)[:, 1:]
    return bool(((index > -1) & (index < (plane.rows, plane.columns))).all())


def _is_reconstruction(origin: Origin, study: Study, stack: Stack) -> bool:
    """Of the acquisition that a mark was drawn on. In another, the lung has moved."""
    if not origin.frame_of_reference or origin.frame_of_reference != stack.first.frame_of_reference:
        return False
    if stack.first.instance.header.series_uid in origin.series:
        return False
    drawn_on = slices_under(origin, study)
    if not drawn_on or not all(_is_ct([one.instance]) for one in drawn_on):
        return False
    first, second = [*map(acquisition, drawn_on)], [member.taken for member in stack.members]
    if any(taken.unfit for taken in first):
        return False
    passes = [{(t.acquisition, t.time_point) for t in each} for each in (first, second)]
    phases = {taken.contrast.phase for taken in (*first, *second)} - {None}
    early, late = sorted(sorted(t.time for t in each if t.time) for each in (first, second))
    apart = bool(early) and late[0] - early[-1] > _SAME_SCAN_S
    return passes[0] <= passes[1] and len(phases) < 2 and not apart


def _chosen(study: Study, want: Want, rules: Sequence[SeriesRule]) -> Choice:
    choice = choose(study, want, rules)
    if choice.refusal:
        raise choice.refusal
    return choice


def _is_ct(series: list[Instance]) -> bool:
    """The segmenters read Hounsfield units, and would give a size on any other image too."""
    return any(MODALITIES.get(instance.header.sop_class) == "CT" for instance in series)


def _may_lie_in(origin: Origin, stack: Stack) -> bool:
    """In the mark's own series. A point on a localizer has no depth, so it lies in no volume."""
    first = stack.first
    if origin.frame_of_reference != first.frame_of_reference:
        return False
    if not origin.series:
        return True
    return first.instance.header.series_uid in origin.series and (
        not origin.images or bool(origin.images & stack.in_series)
    )


def was_drawn_on(origin: Origin, stack: Stack) -> bool:
    names = (member.slice.name for member in stack.members)
    return not origin.images or any(origin.images & {n, instance_uid(n)} for n in names)
