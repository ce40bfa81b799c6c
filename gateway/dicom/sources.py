"""The slices that a segmentation or a map lies on, in the form that highdicom derives from.

highdicom takes classic images of exactly one orientation, or all the frames of one multi-frame
image with patient positions. A scan may be some frames of several images, or an ultrasound volume.
So each slice stands in as a classic image, and the references are put right afterwards.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

from pydicom import Dataset
from pydicom.uid import MRImageStorage

from gateway.dicom.slices import frame_number, geometry, instance_uid
from gateway.dicom.studies import Study
from gateway.dicom.writing import template
from gateway.edition import derived_uid

_OF_ALL_FRAMES = (
    "NumberOfFrames",
    "SharedFunctionalGroupsSequence",
    "PerFrameFunctionalGroupsSequence",
    "PixelData",
)


@dataclass(frozen=True)
class _Reference:
    sop_class: str
    sop_uid: str
    frame: int | None


class Sources:
    """`images` go to highdicom, and what it makes of them goes through `cite`."""

    def __init__(self, slices: Sequence[tuple[Dataset, int | None]]) -> None:
        self.images: list[Dataset] = []
        self._references: dict[str, _Reference] = {}
        for dataset, frame in slices:
            image = Dataset()
            for element in dataset:
                if element.keyword not in _OF_ALL_FRAMES:
                    image.add(copy(element))
            if frame:
                image.update(geometry(dataset, frame))
                image.SOPClassUID = MRImageStorage
                image.SOPInstanceUID = derived_uid(dataset.SOPInstanceUID, frame)
            self.images.append(image)
            # Scanners vary the last digits from slice to slice.
            image.ImageOrientationPatient = self.images[0].ImageOrientationPatient
            self._references[image.SOPInstanceUID] = _Reference(
                dataset.SOPClassUID, dataset.SOPInstanceUID, frame
            )

    @classmethod
    def named(cls, study: Study, names: Sequence[str]) -> Self:
        """`names` are among a scan's `slices`."""
        uids = set(map(instance_uid, names))
        headers = {uid: template(study.instances[uid].attributes()) for uid in uids}
        return cls([(headers[instance_uid(name)], frame_number(name)) for name in names])

    @classmethod
    def whole(cls, images: Sequence[Dataset]) -> Self:
        """Every slice of these images."""
        slices: list[tuple[Dataset, int | None]] = []
        for image in images:
            count = len(image.get("PerFrameFunctionalGroupsSequence", ()))
            slices += [(image, frame + 1) for frame in range(count)] or [(image, None)]
        return cls(slices)

    def set_spacing(self, millimetres: float) -> None:
        """A derived slice fills the space up to the next, whatever thickness its source states."""
        for image in self.images:
            image.SliceThickness = image.SpacingBetweenSlices = round(millimetres, 6)

    def cite(self, derived: Dataset) -> None:
        """Replaces each reference to a stand-in by one to the image and frame that it stood for."""
        for groups in derived.PerFrameFunctionalGroupsSequence:
            for derivation in groups.DerivationImageSequence:
                for item in derivation.SourceImageSequence:
                    real = self._references[item.ReferencedSOPInstanceUID]
                    item.update(_item(real.sop_class, real.sop_uid))
                    if real.frame:
                        item.ReferencedFrameNumber = real.frame
        instances = dict.fromkeys((r.sop_class, r.sop_uid) for r in self._references.values())
        derived.SourceImageSequence = [_item(*uids) for uids in instances]
        (series,) = derived.ReferencedSeriesSequence
        series.ReferencedInstanceSequence = [_item(*uids) for uids in instances]


def _item(sop_class: str, sop_uid: str) -> Dataset:
    item = Dataset()
    item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, sop_uid
    return item
