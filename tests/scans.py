"""Studies made of datasets, and classic slices repacked as an enhanced multi-frame image."""

from copy import deepcopy
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.uid import EnhancedCTImageStorage, EnhancedMRImageStorage, generate_uid

from gateway.dicom.series import read_slices, stack
from gateway.dicom.studies import Identity, assemble, read_files
from tests.ward import encoded

PATIENT = {"PatientID": "P1", "StudyDate": "20200310", "StudyInstanceUID": "2.25.1"}
# Series of one sitting share their frame of reference.
SITTING = PATIENT | {"FrameOfReferenceUID": "2.25.2"}
_GROUPS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness"),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "RescaleType"),
    "MRDiffusionSequence": ("DiffusionBValue",),
}


def study_at(*paths):
    return assemble("", read_files(paths), lambda _: Identity(None, ""))


def study_of(folder, datasets):
    folder.mkdir(exist_ok=True)
    for dataset in datasets:
        (folder / f"{dataset.SOPInstanceUID}.dcm").write_bytes(encoded(dataset))
    return study_at(folder)


def opened(study):
    """The scan of a study with one series of images, and the function that reads it."""
    return stack(study.images), partial(read_slices, study)


def enhanced(slices):
    """The frames are in the order given, and each has all its functional groups to itself."""
    slices = deepcopy(slices)
    image = deepcopy(slices[0])
    image.set_pixel_data(np.stack([one.pixel_array for one in slices]), "MONOCHROME2", 12)
    is_ct = image.Modality == "CT"
    image.SOPClassUID = EnhancedCTImageStorage if is_ct else EnhancedMRImageStorage
    image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = generate_uid()
    image.SharedFunctionalGroupsSequence = [Dataset()]
    image.PerFrameFunctionalGroupsSequence = [Dataset() for _ in slices]
    for one, groups in zip(slices, image.PerFrameFunctionalGroupsSequence, strict=True):
        if is_ct:
            one.RescaleType = "HU"
        for sequence, keywords in _GROUPS.items():
            if item := Dataset({one[k].tag: one[k] for k in keywords if k in one}):
                setattr(groups, sequence, [item])
            for keyword in keywords:
                image.pop(keyword, None)
    return image
