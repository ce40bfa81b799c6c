"""The CT series that a segmenter gets."""

import numpy as np

from gateway.dicom import series
from gateway.dicom.slices import MODALITIES, placed
from gateway.dicom.studies import Instance, Study
from gateway.routing.lesions import Lesions
from inference.errors import NotScored, Waiting
from inference.geometry import transform
from inference.values import Mark, Scan


def main_scan(study: Study) -> Scan | None:
    """The axial CT series with the most slices; of equals, the one with the highest UID."""
    every = study.series()
    slices = {
        uid: [one for i in instances if i.header.modality == "CT" for one in placed(i)]
        for uid, instances in every.items()
    }
    axial = [uid for uid in every if any(one.axial for one in slices[uid])]
    return _ct(every[max(axial, key=lambda uid: (len(slices[uid]), uid))]) if axial else None


def _ct(instances: list[Instance]) -> Scan:
    """The segmenters read Hounsfield units, and would give a size on any other image too."""
    if any(MODALITIES.get(i.header.sop_class) != "CT" for i in instances if not i.header.localizer):
        raise NotScored("the series is not CT")
    return series.stack(instances)


def marked_scan(study: Study, found: Lesions) -> tuple[Scan | None, list[Mark], list[str]]:
    """The series with the most marks, then the most slices; its marks; and those left out."""
    drawn = [mark for mark in found.marks if mark.id in found.series]
    if not drawn:
        return None, [], []
    if any(found.series[mark.id] is None for mark in drawn):
        raise Waiting("awaiting the image that a mark was drawn on")
    every, uids = study.series(), [str(found.series[mark.id]) for mark in drawn]
    chosen = max(uids, key=lambda uid: (uids.count(uid), len(every[uid]), uid))
    scan = _ct(every[chosen])
    inverse = np.linalg.inv(scan.affine)
    size = np.array([len(scan.slices), scan.rows, scan.columns])
    kept, notes = [], []
    for mark, uid in zip(drawn, uids, strict=True):
        index = transform(inverse, mark.points)
        if uid == chosen and ((index > -1) & (index < size)).all():
            kept.append(mark)
        else:
            notes.append(f"A mark in {mark.source.reference} lies outside the series that was used")
    return scan, kept, notes
