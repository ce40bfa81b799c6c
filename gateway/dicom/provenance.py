"""The instances that a result rests on, and the images that a reader drew on."""

from dataclasses import dataclass

from pydicom import Dataset

from gateway.dicom.headers import nested
from gateway.dicom.images import StudyImages
from gateway.dicom.pyramids import stacks
from gateway.dicom.slices import instance_uid
from gateway.dicom.studies import Instance, Study
from gateway.dicom.writing import cited
from inference.values import Evidence, Result


@dataclass(frozen=True)
class DrawnOn:
    """What a reader's SEG, SR, structure set or presentation state names."""

    images: frozenset[str]
    series: frozenset[str]
    frames_of_reference: frozenset[str]


def drawn_on(study: Study, drawing: Instance) -> DrawnOn:
    dataset, images = drawing.attributes(), {i.header.sop_uid: i.header for i in study.images}

    def named(*keywords: str) -> set[str]:
        return {str(value) for keyword in keywords for value in nested(dataset, keyword) if value}

    uids = named("ReferencedSOPInstanceUID") & set(images)
    series = {images[uid].series_uid for uid in uids} or named("SeriesInstanceUID")
    frames = named("FrameOfReferenceUID", "ReferencedFrameOfReferenceUID")
    return DrawnOn(frozenset(uids), frozenset(series), frozenset(frames))


def sources(result: Result, evidence: Evidence, images: StudyImages) -> list[Dataset]:
    """Every slice of the scan, every level of each slide, and each drawing with its images."""
    named = {source.reference for used in result.basis.used for source in used.sources}
    named |= {mark.source.reference for mark in evidence.marks}
    named |= {outline.source.reference for outline in evidence.outlines}
    uids = set(map(instance_uid, evidence.scan.slices if evidence.scan else ()))
    slides, found = {slide.series_uid for slide in evidence.slides}, []
    for _, study in sorted(images.studies.items()):
        own = named & set(study.instances)
        for uid in own - {image.header.sop_uid for image in study.images}:
            own = own | drawn_on(study, study.instances[uid]).images
        for stack in stacks(study)[0] if slides else ():
            if stack.slide.series_uid in slides:
                own |= {part.header.sop_uid for level in stack.levels for part in level}
        # No archive holds a slide that came from a folder.
        found += [
            cited(instance.header)
            for uid, instance in sorted(study.instances.items())
            if (uid in own or uid in uids) and not instance.header.linked
        ]
    return found
