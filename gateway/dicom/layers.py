"""What one instance holds of a slide (PS3.3 C.8.12.4), read once at intake."""

from typing import Any

from pydicom import Dataset, uid

from gateway.dicom.preparation import preparation
from inference.slides.levels import MAX_FRAME_PIXELS
from inference.values import Value

JPEG = {uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit}
JPEG_LS = {uid.JPEGLSLossless, uid.JPEGLSNearLossless}
JPEG_2000 = set(uid.JPEG2000TransferSyntaxes)
PLAIN = {uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian}
_PICTURES = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}
_COLOURS = {"RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT"}
# Outside this range a spacing is a default such as 72 dpi, or is in the wrong unit.
FINEST_MICRONS, COARSEST_MICRONS = 0.05, 20


class Linked(Value):
    """A slide file from a folder. `content` is its digest in the spool, once it is there."""

    ndpi: bool = False
    # An opaque id of its path, and its size and time of change.
    place: str
    stamp: str
    content: str = ""


class Layer(Value):
    """One level of a pyramid, or one part of a level. `fault` says why it cannot be tiled."""

    container: str = ""
    pyramid: str = ""
    width: int = 0
    height: int = 0
    microns: float = 0
    depth: float = 0
    optical_path: str = ""
    planes: int = 1
    sparse: bool = False
    frames: int = 1
    # The frames of the whole level, where they follow from its size.
    frames_needed: int | None = None
    concatenation: str = ""
    first_frame: int = 0
    parts: int | None = None
    stain: str | None = None
    frozen: bool = False
    fault: str | None = None
    linked: Linked | None = None


def read_layer(dataset: Dataset) -> Layer | None:
    """None for anything but a slide's tissue: its label, overview and thumbnail too."""
    if dataset.get("SOPClassUID") != uid.VLWholeSlideMicroscopyImageStorage:
        return None
    try:
        if any(kind in str(dataset.get("ImageType")).upper() for kind in _PICTURES):
            return None
        return _layer(dataset)
    except (ValueError, TypeError, AttributeError, ArithmeticError):
        container = str(dataset.get("ContainerIdentifier") or "")
        return Layer(container=container, fault="its size or tiling is missing or malformed")


def first(dataset: Dataset, *keywords: str) -> Any:
    """Follows the first item of each sequence to the last keyword's value, or to None."""
    for keyword in keywords[:-1]:
        dataset = (dataset.get(keyword) or [Dataset()])[0]
    return dataset.get(keywords[-1])


def spacing(dataset: Dataset) -> tuple[float, float] | None:
    """Millimetres between rows, and between columns."""
    found = first(
        dataset, "SharedFunctionalGroupsSequence", "PixelMeasuresSequence", "PixelSpacing"
    )
    return (float(found[0]), float(found[1])) if found else None


def _layer(dataset: Dataset) -> Layer:
    width, height = int(dataset.TotalPixelMatrixColumns), int(dataset.TotalPixelMatrixRows)
    tiles = -(-width // dataset.Columns) * -(-height // dataset.Rows)
    frames = int(dataset.get("NumberOfFrames") or 1)
    planes = int(dataset.get("TotalPixelMatrixFocalPlanes") or 1)
    concatenation = str(dataset.get("ConcatenationUID") or "")
    lone = tiles == frames == 1 and not concatenation
    sparse = dataset.get("DimensionOrganizationType") != "TILED_FULL" and not lone
    depth = "ZOffsetInSlideCoordinateSystem"
    stain, frozen = preparation(dataset)
    return Layer(
        container=str(dataset.get("ContainerIdentifier") or ""),
        pyramid=str(dataset.get("PyramidUID") or ""),
        width=width,
        height=height,
        microns=round(max((spacing(dataset) or (0, 0))[1], 0) * 1000, 9),
        depth=first(dataset, "TotalPixelMatrixOriginSequence", depth)
        or first(dataset, "SharedFunctionalGroupsSequence", "PlanePositionSlideSequence", depth)
        or 0,
        optical_path=str(first(dataset, "OpticalPathSequence", "OpticalPathIdentifier") or ""),
        planes=planes,
        sparse=sparse,
        frames=frames,
        frames_needed=None if sparse else tiles * planes,
        concatenation=concatenation,
        first_frame=int(dataset.get("ConcatenationFrameOffsetNumber") or 0),
        parts=dataset.get("InConcatenationTotalNumber") or None,
        stain=stain,
        frozen=frozen,
        fault=_fault(dataset),
    )


def _fault(dataset: Dataset) -> str | None:
    syntax = getattr(dataset, "file_meta", Dataset()).get("TransferSyntaxUID")
    colour, between = dataset.get("PhotometricInterpretation"), spacing(dataset)
    paths = dataset.get("NumberOfOpticalPaths") or len(dataset.get("OpticalPathSequence") or ())
    if colour not in _COLOURS or dataset.get("BitsAllocated") != 8:
        return f"its pixels are {dataset.get('BitsAllocated')}-bit {colour}, not 8-bit colour"
    if paths > 1:
        return f"it has {paths} optical paths"
    if syntax and syntax not in JPEG | JPEG_LS | JPEG_2000 | PLAIN:
        return f"its transfer syntax, {syntax.name}, is not read"
    if syntax in PLAIN and colour not in ("RGB", "YBR_FULL"):
        return f"it is uncompressed {colour}, which is not read"
    if dataset.Rows * dataset.Columns > MAX_FRAME_PIXELS:
        return f"its frames of {dataset.Columns} x {dataset.Rows} pixels are too large"
    if not between or min(between) <= 0:
        return "it states no pixel spacing"
    return "its pixels are not square" if abs(between[0] / between[1] - 1) > 0.02 else None
