"""Studies made of datasets, and classic slices repacked as an enhanced multi-frame image."""

from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset
from pydicom.uid import EnhancedCTImageStorage, EnhancedMRImageStorage, MRImageStorage, generate_uid

from gateway.demo import phantoms
from gateway.dicom.series import read_slices, stack
from gateway.dicom.studies import Identity, assemble, read_files
from tests.ward import encoded

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
PATIENT = {"PatientID": "P1", "StudyDate": "20200310", "StudyInstanceUID": "2.25.1"}
# Series of one sitting share their frame of reference.
SITTING = PATIENT | {"FrameOfReferenceUID": "2.25.2"}
_GROUPS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing", "SliceThickness"),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept", "RescaleType"),
    "MRDiffusionSequence": ("DiffusionBValue", "DiffusionGradientOrientation"),
    "MREchoSequence": ("EffectiveEchoTime",),
    "CTImageFrameTypeSequence": ("FrameType",),
    "CTReconstructionSequence": ("ConvolutionKernel",),
    "FrameContentSequence": (
        "TemporalPositionIndex",
        "FrameAcquisitionNumber",
        "FrameAcquisitionDateTime",
    ),
    "ContrastBolusUsageSequence": ("ContrastBolusAgentAdministered", "ContrastBolusAgentPhase"),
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
    frames = np.stack([one.pixel_array for one in slices])
    image.set_pixel_data(frames, "MONOCHROME2", image.BitsStored)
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


def ct(stored, spacing=(2, 1, 1), bits=None, **attributes):
    """An axial series of exactly these stored values, which by default are Hounsfield units."""
    stored = np.asarray(stored)
    stored = stored if stored.itemsize <= 2 else stored.astype(np.int16)
    defaults = SITTING | {"SeriesInstanceUID": "2.25.3", "RescaleIntercept": 0}
    grid = phantoms.Grid(stored.shape, spacing)
    slices = phantoms.ct_series(np.zeros(stored.shape), grid, defaults)
    for image, plane in zip(slices, stored, strict=True):
        bits_stored = bits or 8 * stored.itemsize
        image.set_pixel_data(plane, "MONOCHROME2", bits_stored, generate_instance_uid=False)
    return changed(slices, **attributes)


def mr(stored, **attributes):
    return ct(stored, SOPClassUID=MRImageStorage, Modality="MR", **attributes)


def changed(slices, **attributes):
    """In place. A function is given each slice's index, and None removes an attribute."""
    for index, image in enumerate(slices):
        for keyword, value in attributes.items():
            if value is None:
                image.pop(keyword, None)
            else:
                setattr(image, keyword, value(index) if callable(value) else value)
    return slices


def laid(stored, affine, **attributes):
    """A series whose voxel (slice, row, column) lies where the affine takes it."""
    axes = np.asarray(affine)[:3, :3].T
    lengths = np.linalg.norm(axes, axis=1)
    return ct(
        stored,
        ImageOrientationPatient=[
            *(axes[2] / lengths[2]).round(9),
            *(axes[1] / lengths[1]).round(9),
        ],
        PixelSpacing=list(lengths[1:].round(9)),
        ImagePositionPatient=lambda k: list((affine[:3, 3] + k * axes[0]).round(6)),
        **attributes,
    )


def filled(value, count=4):
    """Slices that tell their volume and their place: slice k holds `value` + k."""
    return np.full((count, 4, 6), value) + np.arange(count)[:, None, None]


def voxels_of(study):
    scan, read = opened(study)
    return read(scan.slices)
