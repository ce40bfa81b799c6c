"""SVS, NDPI and other TIFF slides, as levels of frames."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gateway.dicom.frames import decode_jpeg_2000
from gateway.dicom.layers import COARSEST_MICRONS, FINEST_MICRONS
from inference.geometry import Array
from inference.slides.levels import MAX_FRAME_PIXELS, Level, whole_scale

_RGB, _YCBCR = 2, 6
_JPEG, _APERIO_YCBCR, _APERIO_RGB = 7, 33003, 33005
_NDPI_DEPTH = 65424
# By TIFF's ResolutionUnit.
_MICRONS_IN = {2: 25400, 3: 10000}


@dataclass(frozen=True)
class Tiff:
    """`microns` is None if the file states no plausible size for its pixels."""

    microns: float | None
    levels: list[Level]


@contextmanager
def open_tiff(path: Path, ndpi: bool) -> Iterator[Tiff]:
    """Raises ValueError, saying why, for a file that is not a whole colour slide."""
    with path.open("rb") as file:
        try:
            # Only its name tells an NDPI, whose offsets are longer than a TIFF's.
            tiff = _read(
                tifffile.TiffFile(file, is_ndpi=ndpi or None, _multifile=False), file.fileno()
            )
        except (ValueError, OSError):
            raise
        except Exception as error:
            raise ValueError(f"it is a malformed TIFF ({type(error).__name__})") from None
        yield tiff


def _read(tiff: tifffile.TiffFile, descriptor: int) -> Tiff:
    images = [s for s in tiff.series if s.name.lower() not in ("label", "macro", "map", "overview")]
    if not images:
        raise ValueError("it holds no image, or is cut short")
    series = max(images, key=lambda image: image.size)
    if sum(image.size * 2 > series.size for image in images) > 1:
        raise ValueError("it holds several scans")
    finest, *rest = (_plane(level.pages, tiff.is_ndpi) for level in series.levels)
    if fault := _fault(finest):
        raise ValueError(fault)
    levels = []
    for page in (finest, *(page for page in rest if not _fault(page))):
        ends = np.add(page.dataoffsets, page.databytecounts)
        if ends.max() > os.fstat(descriptor).st_size:
            raise ValueError("it is cut short")
        (height, width), scale = _frame_shape(page), finest.imagewidth / page.imagewidth
        across = -(-page.imagewidth // width)
        if len(ends) < across * -(-page.imagelength // height):
            raise ValueError("it lists fewer tiles than its size needs")
        frame = partial(_frame, descriptor, page, across)
        levels.append(
            Level(page.imagewidth, page.imagelength, whole_scale(scale), width, height, frame)
        )
    return Tiff(_microns(finest), levels)


def _plane(pages: Any, ndpi: bool) -> Any:
    """An NDPI gives each focal plane's distance from the one that the scanner found sharpest."""
    if len(pages) > 1 and not ndpi:
        raise ValueError(f"it has {len(pages)} planes or channels")
    planes = (page.aspage() for page in pages)
    return min(planes, key=lambda page: abs(page.tags.valueof(_NDPI_DEPTH, 0)))


def _frame_shape(page: Any) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _fault(page: Any) -> str | None:
    height, width = _frame_shape(page)
    converted = page.compression in (_JPEG, _APERIO_YCBCR, _APERIO_RGB)
    colour = page.photometric == _RGB or (page.photometric == _YCBCR and converted)
    if not colour or page.dtype != np.uint8 or page.samplesperpixel not in (3, 4):
        return "its pixels are not 8-bit RGB"
    if page.planarconfig != 1:
        return "its colours are stored in separate planes"
    if page.compression not in tifffile.TIFF.DECOMPRESSORS:
        return f"its compression, {page.compression}, is not read"
    if height * width > MAX_FRAME_PIXELS:
        return "it is not tiled, and is too large to be read whole"
    return None


def _frame(descriptor: int, page: Any, across: int, row: int, column: int) -> Array | None:
    index = row * across + column
    if not (page.databytecounts[index] and page.dataoffsets[index]):
        return None
    data = os.pread(descriptor, page.databytecounts[index], page.dataoffsets[index])
    if page.compression == _APERIO_YCBCR:
        return decode_jpeg_2000(data, ycbcr=True)
    frame = page.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.jpegheader)[0]
    return frame[0, ..., :3]


def _microns(page: Any) -> float | None:
    """Aperio's and OME's descriptions count before TIFF's own resolution."""
    text = page.description
    if aperio := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", text):
        sides = [float(aperio[1].replace(",", "."))]
    elif ome := re.findall(r'PhysicalSize[XY]="([\d.eE+-]+)"', text):
        unit = re.search(r'PhysicalSizeXUnit="([^"]+)"', text)
        factor = {"nm": 1e-3, "mm": 1e3, "cm": 1e4}.get(unit[1], 1) if unit else 1
        sides = [float(side) * factor for side in ome[:2]]
    else:
        unit_microns = _MICRONS_IN.get(page.resolutionunit, 0)
        sides = [unit_microns / dots if dots else 0 for dots in page.resolution]
    if not FINEST_MICRONS <= sides[0] <= COARSEST_MICRONS:
        return None
    if abs(sides[-1] / sides[0] - 1) > 0.02:
        raise ValueError("its pixels are not square")
    return round(sides[0], 9)
