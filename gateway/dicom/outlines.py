"""Readers' segmentations, split into connected lesions."""

from dataclasses import dataclass
from functools import lru_cache

from highdicom.seg import segread

from gateway.dicom.headers import concept, nested, text
from gateway.dicom.studies import Instance
from gateway.fhir.elements import Concept
from inference.geometry import Mask
from inference.measuring import pieces


@dataclass(frozen=True)
class Segment:
    number: int
    finding: Concept
    site: Concept
    written: str
    # The series that the segmentation names as its sources.
    series: frozenset[str]


@lru_cache(maxsize=1024)
def segments(instance: Instance) -> tuple[Segment, ...]:
    dataset = instance.attributes()
    referenced = dataset.get("ReferencedSeriesSequence") or ()
    described = []
    for item in dataset.SegmentSequence:
        sites = [
            code
            for keyword in (
                "AnatomicRegionSequence",
                "AnatomicRegionModifierSequence",
                "SegmentedPropertyTypeModifierCodeSequence",
            )
            for sequence in nested(item, keyword)
            for code in sequence
        ]
        described.append(
            Segment(
                number=int(item.SegmentNumber),
                finding=concept(
                    *item.SegmentedPropertyTypeCodeSequence, words=text(item, "SegmentLabel")
                ),
                site=concept(*sites),
                written=text(dataset, "ContentDate") + text(dataset, "ContentTime"),
                series=frozenset(text(series, "SeriesInstanceUID") for series in referenced),
            )
        )
    return tuple(described)


@lru_cache(maxsize=1024)
def lesions(instance: Instance, number: int) -> tuple[Mask, ...]:
    volume = segread(instance.path).get_volume(segment_numbers=[number])
    return tuple(pieces(volume.array[..., 0] >= 0.5, volume.affine))
