"""Chooses a fused model's images: the series that its region is cut from, and the slides."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from gateway.dicom.acquisition import acquisition
from gateway.dicom.series import stack
from gateway.dicom.slices import MODALITIES, NO_VOLUME, Slice, placed
from gateway.dicom.slides import slides_of
from gateway.dicom.studies import Instance, Study
from gateway.routing.lesions import Lesions
from gateway.routing.selection import Answer
from inference import volumes
from inference.errors import NotScored, Refusal
from inference.geometry import Mask
from inference.values import Feature, Mark, Outline, Scan, Slide
from inference.volumes import SeriesSpec, VolumeSpec

# An outline from another series of the study may overhang by a slice and still be wholly shown.
_WHOLE_SHARE = 0.95


@dataclass(frozen=True)
class _Fit:
    scan: Scan
    # The largest of the lesions that it holds.
    lesion: Outline | Mark | None
    # The greatest is chosen.
    rank: tuple[bool, bool, bool, bool, int, str]


def scan_for(study: Study, spec: VolumeSpec, seen: Lesions) -> tuple[Scan | None, list[str]]:
    """The best series, and notes on each one that could not be used and might have been chosen.

    The first entry of `spec.series` that any series fits decides. Among those that fit it, the one
    that holds the largest lesion wins, then the one that its lesion was drawn on, then one that
    holds any, then an axial one, then the one with the most slices, then the highest UID.
    With no series, the notes give a reason for every one. It never raises.
    """
    candidates = {
        uid: images
        for uid, instances in sorted(study.series().items())
        if (images := [i for i in instances if _is_candidate(i)])
    }
    reasons: dict[str, str] = {}
    others: dict[str, str] = {}
    for kind in spec.series:
        fits = []
        for uid, images in candidates.items():
            try:
                if other := _other_kind(images, kind, spec):
                    others[uid] = other
                else:
                    fits.append(_fit(images, kind, seen))
                    reasons.pop(uid, None)
            except Refusal as why:
                reasons[uid] = str(why)
            except OSError:
                reasons[uid] = "its files cannot be read"
        if fits:
            best = max(fits, key=lambda fit: fit.rank)
            return best.scan, _notes(candidates, reasons) + _caveats(best, study, seen)
    wanted = " or ".join(dict.fromkeys(kind.label for kind in spec.series))
    return None, _notes(candidates, others | reasons) or [f"The study has no {wanted} series"]


def slides_for(studies: Sequence[Study], counted: Answer) -> tuple[list[Slide], list[str]]:
    """The slides that the `slides` feature `counted`, and notes on any others that there are."""
    own = (
        {source.reference for source in counted.sources} if isinstance(counted, Feature) else set()
    )
    slides, notes = [], []
    for study in studies:
        found, faults = slides_of(study)
        slides += [slide for slide in found if slide.source.reference in own]
        notes += faults
        notes += [
            f"The slide {slide.series_uid} was not used: it is not known to be of this tumour's "
            "specimen"
            for slide in found
            if slide.source.reference not in own
        ]
    return slides, notes


def _is_candidate(instance: Instance) -> bool:
    header = instance.header
    return not header.localizer and (
        header.sop_class in MODALITIES or header.sop_class in NO_VOLUME
    )


def _other_kind(images: list[Instance], kind: SeriesSpec, spec: VolumeSpec) -> str | None:
    """What the series is instead, if it is not of this kind."""
    modality = MODALITIES.get(images[0].header.sop_class, "US")
    if modality == kind.modality and not kind.weighting:
        return None
    if modality == "MR" and any(other.weighting for other in spec.series):
        weighting = acquisition(images[0]).weighting
        if weighting and weighting == kind.weighting:
            return None
        modality = f"{weighting.upper()} MR" if weighting else "MR of another or unclear weighting"
    wanted = " or ".join(dict.fromkeys(other.label for other in spec.series))
    return f"it is {modality}, and the model takes {wanted}"


def _fit(images: list[Instance], kind: SeriesSpec, seen: Lesions) -> _Fit:
    scan = stack(images)
    if unfit := acquisition(images[0]).unfit:
        raise NotScored(unfit)
    kind.check(scan)
    first = placed(images[0])[0]
    held = volumes.lesions_in(scan, seen.outlines, seen.marks)
    # Evidence does not say whose coordinates a lesion is in, so it would be taken for this scan's.
    if not all(_shares_space(first, lesion, seen) for lesion in held):
        raise NotScored("a lesion was drawn in another frame of reference")
    if not held and kind.around == "lesion":
        raise NotScored("no outlined or marked lesion lies in it")
    lesion = held[0] if held else None
    rank = (
        lesion is not None and lesion == _largest(seen),
        lesion is not None and scan.series_uid in seen.origin(lesion).series,
        lesion is not None,
        first.axial,
        len(scan.slices),
        scan.series_uid,
    )
    return _Fit(scan, lesion, rank)


def _shares_space(image: Slice, lesion: Outline | Mark, seen: Lesions) -> bool:
    origin = seen.origin(lesion)
    if origin.frame_of_reference and image.frame_of_reference:
        return origin.frame_of_reference == image.frame_of_reference
    return image.instance.header.series_uid in origin.series


def _largest(seen: Lesions) -> Outline | Mark | None:
    placed_marks = [mark for mark in seen.marks if mark.points]
    return next(iter(volumes.largest_first([*seen.outlines, *placed_marks])), None)


def _notes(series: dict[str, list[Instance]], reasons: dict[str, str]) -> list[str]:
    return [
        f'The series "{series[uid][0].header.description or uid}" was not used: {reason}'
        for uid, reason in sorted(reasons.items())
    ]


def _caveats(chosen: _Fit, study: Study, seen: Lesions) -> list[str]:
    largest, notes = _largest(seen), []
    if largest is None:
        return []
    drawn_on = seen.origin(largest).series
    if drawn_on and not drawn_on & {header.series_uid for header in study.headers}:
        notes.append("The series that the lesion was drawn on has not arrived")
    if chosen.lesion is None:
        notes.append("No lesion can be placed in the series that was used, so its middle was taken")
    elif chosen.lesion != largest:
        notes.append("The largest lesion cannot be placed in the series that was used")
    if isinstance(chosen.lesion, Outline) and not _is_whole(chosen.lesion.mask, chosen.scan):
        notes.append("The lesion runs past the edge of the series that was used")
    return notes


@lru_cache(maxsize=256)
def _is_whole(mask: Mask, scan: Scan) -> bool:
    return bool(volumes.inside(scan, mask.points()).mean() >= _WHOLE_SHARE)
