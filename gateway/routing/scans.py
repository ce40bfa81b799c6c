"""The CT volume that a segmenter gets."""

from collections.abc import Sequence

from gateway.dicom.slices import MODALITIES, instance_uid
from gateway.dicom.splitting import Stack
from gateway.dicom.studies import Instance, Study
from gateway.routing.choosing import Choice, Merits, Unwanted, Want, choose
from gateway.routing.lesions import Lesions, Origin
from gateway.settings.series import SeriesRule
from inference.errors import NotScored, Waiting
from inference.geometry import to_index
from inference.values import Mark, Scan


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
    study: Study, found: Lesions, rules: Sequence[SeriesRule] = ()
) -> tuple[Scan | None, list[Mark], list[str]]:
    """The volume with the most marks; its marks; and notes on the choice and the other marks."""
    origins = {mark: found.origin(mark) for mark in found.marks if mark.id in found.series}
    if not origins:
        return None, [], []
    if any(found.series[mark.id] is None for mark in origins):
        raise Waiting("awaiting the image that a mark was drawn on")

    def screen(series: list[Instance]) -> None:
        header = series[0].header
        drawn_on = any(header.series_uid in origin.series for origin in origins.values())
        if drawn_on and not _is_ct(series):
            raise NotScored("the series is not CT")
        if not drawn_on and (all(o.series for o in origins.values()) or not _is_ct(series)):
            raise Unwanted("no mark was drawn on it")

    def merits(stack: Stack) -> Merits:
        if not (own := [mark for mark in origins if _may_lie_in(origins[mark], stack)]):
            raise NotScored("no mark was drawn on its slices, or in their frame of reference")
        if not (within := [mark for mark in own if stack.spans(mark.points)]):
            raise Waiting("no mark lies within the slices that have come")
        return {
            "has more marks": sum(was_drawn_on(origins[mark], stack) for mark in within),
            "covers more marks": len(within),
        }

    choice = _chosen(study, Want(screen, merits, needs=True), rules)
    if not (choice.stack and choice.scan):
        return None, [], choice.notes
    scan, kept, notes = choice.scan, [], choice.notes
    size = (len(scan.slices), scan.rows, scan.columns)
    for mark, origin in origins.items():
        index, cited = to_index(scan.affine, mark.points), f"A mark in {mark.source.reference}"
        if not (_may_lie_in(origin, choice.stack) and ((index > -1) & (index < size)).all()):
            notes.append(f"{cited} lies outside the series that was used")
            continue
        kept.append(mark)
        if not was_drawn_on(origin, choice.stack):
            notes.append(f"{cited} was drawn on another volume of the series that was used")
    return scan, kept, notes


def _chosen(study: Study, want: Want, rules: Sequence[SeriesRule]) -> Choice:
    choice = choose(study, want, rules)
    if choice.refusal:
        raise choice.refusal
    return choice


def _is_ct(series: list[Instance]) -> bool:
    """The segmenters read Hounsfield units, and would give a size on any other image too."""
    return any(MODALITIES.get(instance.header.sop_class) == "CT" for instance in series)


def _may_lie_in(origin: Origin, stack: Stack) -> bool:
    """A mark stays in its series. A point on a localizer has no depth, so it lies in no volume."""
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
