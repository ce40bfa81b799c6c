"""Writes tiled images on a slide: what every such object shares, and a colour picture of one."""

import datetime as dt
from collections.abc import Mapping
from functools import cache
from typing import Any

import imagecodecs
import numpy as np
from PIL import ImageCms
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.valuerep import format_number_as_ds

from gateway.dicom.headers import PATIENT_AND_STUDY
from gateway.edition import derived_uid
from inference.geometry import Array

FRAME = 256
# As a slide lies in most scanners, with its label to the left.
ORIENTATION = [0, -1, 0, -1, 0, 0]
# Type 1, though no file states it: that of a usual section, in millimetres.
THICKNESS = 0.004


def item(**attributes: Any) -> Dataset:
    dataset = Dataset()
    for keyword, value in attributes.items():
        setattr(dataset, keyword, value)
    return dataset


def code(value: str, scheme: str, meaning: str) -> list[Dataset]:
    return [item(CodeValue=value, CodingSchemeDesignator=scheme, CodeMeaning=meaning)]


def specimen(identifier: str, description: str, **more: Any) -> dict[str, Any]:
    """The Specimen module (PS3.3 C.7.6.22) of a slide with one specimen."""
    described = {
        "SpecimenIdentifier": identifier,
        "SpecimenUID": derived_uid("specimen", identifier),
        "IssuerOfTheSpecimenIdentifierSequence": [],
        "SpecimenPreparationSequence": [],
        **({"SpecimenShortDescription": description[:64]} if description else {}),
    }
    return {
        "ContainerIdentifier": identifier,
        "IssuerOfTheContainerIdentifierSequence": [],
        "ContainerTypeCodeSequence": code("433466003", "SCT", "Microscope slide"),
        "SpecimenDescriptionSequence": [item(**described | more)],
    }


def frames(pixels: Array, fill: int) -> list[Array]:
    """In the order of TILED_FULL."""
    height, width = pixels.shape[:2]
    margins = [(0, -height % FRAME), (0, -width % FRAME), (0, 0)][: pixels.ndim]
    padded = np.pad(pixels, margins, constant_values=fill)
    return [
        np.ascontiguousarray(padded[top : top + FRAME, left : left + FRAME])
        for top in range(0, height, FRAME)
        for left in range(0, width, FRAME)
    ]


def tiled(
    attributes: Mapping[str, Any], shape: tuple[int, ...], spacing: tuple[float, float]
) -> Dataset:
    """An 8-bit TILED_FULL image without its pixels. `spacing` is in millimetres."""
    measures = item(
        PixelSpacing=[format_number_as_ds(float(side)) for side in spacing],
        SliceThickness=THICKNESS,
    )
    organisation = derived_uid("dimensions", attributes["SOPInstanceUID"])
    defaults = dict.fromkeys(PATIENT_AND_STUDY, "") | {
        "SpecificCharacterSet": "ISO_IR 192",
        "InstanceNumber": 1,
        "PositionReferenceIndicator": "SLIDE_CORNER",
        "DimensionOrganizationType": "TILED_FULL",
        "DimensionOrganizationSequence": [item(DimensionOrganizationUID=organisation)],
        "TotalPixelMatrixRows": shape[0],
        "TotalPixelMatrixColumns": shape[1],
        "TotalPixelMatrixFocalPlanes": 1,
        "TotalPixelMatrixOriginSequence": [
            item(XOffsetInSlideCoordinateSystem=0, YOffsetInSlideCoordinateSystem=0)
        ],
        "ImageOrientationSlide": ORIENTATION,
        "NumberOfFrames": -(-shape[0] // FRAME) * -(-shape[1] // FRAME),
        "Rows": FRAME,
        "Columns": FRAME,
        "BitsAllocated": 8,
        "BitsStored": 8,
        "HighBit": 7,
        "PixelRepresentation": 0,
        "SharedFunctionalGroupsSequence": [item(PixelMeasuresSequence=[measures])],
    }
    dataset = item(**defaults | dict(attributes))
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def picture(
    attributes: Mapping[str, Any], pixels: Array, microns: float, made: dt.datetime, jpeg: bool
) -> Dataset:
    """A VL Whole Slide Microscopy Image (PS3.3 A.32.8) of RGB `pixels`.

    `attributes` give its UIDs, patient, equipment and specimen.
    """
    kind = attributes.get("ImageType", ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"])
    path = item(
        OpticalPathIdentifier="1",
        IlluminationTypeCodeSequence=code("111744", "DCM", "Brightfield illumination"),
        IlluminationColorCodeSequence=code("414298005", "SCT", "Full Spectrum"),
        ICCProfile=_srgb(),
    )
    defaults = {
        "SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage,
        "Modality": "SM",
        "ImageType": kind,
        "ContentDate": f"{made:%Y%m%d}",
        "ContentTime": f"{made:%H%M%S}",
        "AcquisitionDateTime": f"{made:%Y%m%d%H%M%S}",
        "AcquisitionContextSequence": [],
        "ImagedVolumeWidth": pixels.shape[1] * microns / 1000,
        "ImagedVolumeHeight": pixels.shape[0] * microns / 1000,
        "ImagedVolumeDepth": THICKNESS * 1000,
        "VolumetricProperties": "VOLUME",
        "SpecimenLabelInImage": "NO",
        "BurnedInAnnotation": "NO",
        "FocusMethod": "AUTO",
        "ExtendedDepthOfField": "NO",
        "NumberOfOpticalPaths": 1,
        "OpticalPathSequence": [path],
        "SamplesPerPixel": 3,
        "PlanarConfiguration": 0,
        "PhotometricInterpretation": "RGB",
        "LossyImageCompression": "00",
    }
    dataset = tiled(defaults | dict(attributes), pixels.shape, (microns / 1000,) * 2)
    shared = dataset.SharedFunctionalGroupsSequence[0]
    shared.WholeSlideMicroscopyImageFrameTypeSequence = [item(FrameType=kind)]
    shared.OpticalPathIdentificationSequence = [item(OpticalPathIdentifier="1")]
    tiles = frames(pixels, 255)
    if not jpeg:
        dataset.add_new("PixelData", "OB", b"".join(tile.tobytes() for tile in tiles))
        return dataset
    encoded = [bytes(imagecodecs.jpeg8_encode(tile, 90, subsampling="422")) for tile in tiles]
    dataset.add_new("PixelData", "OB", encapsulate(encoded))
    dataset["PixelData"].is_undefined_length = True
    dataset.file_meta.TransferSyntaxUID = uid.JPEGBaseline8Bit
    dataset.PhotometricInterpretation, dataset.LossyImageCompression = "YBR_FULL_422", "01"
    dataset.LossyImageCompressionMethod = "ISO_10918_1"
    dataset.LossyImageCompressionRatio = round(len(tiles) * FRAME**2 * 3 / len(dataset.PixelData))
    return dataset


@cache
def _srgb() -> bytes:
    """With a fixed date of creation (ICC.1 7.2.8), so that the same image has the same bytes."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    return profile[:24] + np.array([2000, 1, 1, 0, 0, 0], ">u2").tobytes() + profile[36:]
