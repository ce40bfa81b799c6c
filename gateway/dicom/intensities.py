"""From stored values to the modality's own: rescale or lookup table, inversion, padding."""

import math

import numpy as np
from pydicom import Dataset
from scipy import ndimage

from gateway.dicom.headers import text
from gateway.dicom.pixels import Undecodable
from gateway.dicom.slices import group
from inference.errors import NotScored
from inference.geometry import Array

AIR_HU = -1024
_TISSUE_HU = (-1000, 3000)


def require_hounsfield(dataset: Dataset, frame: int | None) -> None:
    """Classic scanners write "unspecified" over Hounsfield units; an enhanced image means it."""
    transform = group(dataset, frame, "PixelValueTransformationSequence")
    if tables := transform.get("ModalityLUTSequence"):
        hounsfield = text(tables[0], "ModalityLUTType") == "HU"
    else:
        hounsfield = text(transform, "RescaleType") in (("HU",) if frame else ("", "HU", "US"))
    if not hounsfield:
        raise NotScored("the series is not in Hounsfield units")


def real_values(stored: Array, dataset: Dataset, frame: int | None, is_ct: bool) -> Array:
    """Float32. CT is in Hounsfield units with padding as air; other padding is zero."""
    colour = text(dataset, "PhotometricInterpretation")
    if colour not in ("MONOCHROME1", "MONOCHROME2"):
        raise Undecodable("its pixels are not grey values")
    if is_ct:
        require_hounsfield(dataset, frame)
    # With no unit to go by, signal is what is shown bright.
    inverted = colour == "MONOCHROME1" and not is_ct
    transform = group(dataset, frame, "PixelValueTransformationSequence")
    if tables := transform.get("ModalityLUTSequence"):
        voxels = _looked_up(stored, tables[0], inverted, dataset.original_encoding[1] is not False)
    else:
        slope, intercept = _rescale(transform, is_ct)
        voxels = (~stored if inverted else stored).astype(np.float32)
        if inverted and not dataset.PixelRepresentation:
            voxels -= 2**dataset.BitsAllocated - 2**dataset.BitsStored
        if slope != 1:
            voxels *= slope
        if intercept:
            voxels += intercept
    if (padding := _padding(stored, dataset)) is not None and padding.any():
        if is_ct and _TISSUE_HU[0] < voxels.flat[padding.argmax()] < _TISSUE_HU[1]:
            # A padding value such as 0 HU is also that of tissue, which padding only surrounds.
            pieces, _ = ndimage.label(padding)
            edges = np.concatenate([pieces[0], pieces[-1], pieces[:, 0], pieces[:, -1]])
            padding = np.isin(pieces, edges[edges > 0])
        voxels[padding] = AIR_HU if is_ct else 0
    return voxels


def _rescale(transform: Dataset, required: bool) -> tuple[float, float]:
    slope, intercept = (text(transform, key) for key in ("RescaleSlope", "RescaleIntercept"))
    if required and not (slope and intercept):
        raise Undecodable("it has no rescale")
    found = float(slope or 1), float(intercept or 0)
    if not (found[0] and all(math.isfinite(number) and abs(number) < 1e20 for number in found)):
        raise Undecodable("its rescale is zero or no usable number")
    return found


def _looked_up(stored: Array, table: Dataset, inverted: bool, little_endian: bool) -> Array:
    """PS3.3 C.11.1.1.1: values beyond either end of the table take that end's entry."""
    count, first, bits = table.LUTDescriptor
    count, data = count % 2**16 or 2**16, table.LUTData
    if isinstance(data, bytes):
        packed = bits <= 8 and len(data) < 2 * count
        data = np.frombuffer(data, "u1" if packed else "<u2" if little_endian else ">u2")
    entries = np.asarray(data, np.float32).reshape(-1)[:count]
    if len(entries) < count:
        raise Undecodable("its modality LUT is cut short")
    if inverted:
        entries = 2**bits - 1 - entries
    return entries.take(stored.astype(np.int64) - _as_pixel(first, stored), mode="clip")


def _padding(stored: Array, dataset: Dataset) -> Array | None:
    """PS3.3 C.7.5.1.1.2: one stored value, or all from it to a limit on either side."""
    stated = [dataset.get(key) for key in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if not isinstance(stated[0], int):
        return None
    ends = [_as_pixel(value, stored) for value in stated if isinstance(value, int)]
    return (stored >= min(ends)) & (stored <= max(ends)) if ends[1:] else stored == ends[0]


def _as_pixel(value: int, stored: Array) -> int:
    """Scanners write US for SS, and SS for US."""
    value %= 2**16
    return value - 2**16 if stored.dtype.kind == "i" and value >= 2**15 else value
