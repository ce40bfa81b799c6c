"""Pixel decoding. This module is also a pydicom plugin for the JPEG processes that it lacks."""

from typing import Any

import numpy as np
from pydicom import Dataset, uid
from pydicom.pixels import get_decoder, pixel_array

from inference.geometry import Array

DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGLossless, uid.JPEGLosslessSV1, uid.HTJ2KLossless, uid.HTJ2KLosslessRPCL, uid.HTJ2K),
    ("imagecodecs",),
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(source: bytes, runner: Any) -> bytes:
    import imagecodecs

    is_jpeg = runner.transfer_syntax in (uid.JPEGLossless, uid.JPEGLosslessSV1)
    frame = np.asarray((imagecodecs.jpeg8_decode if is_jpeg else imagecodecs.jpeg2k_decode)(source))
    runner.set_option("bits_allocated", frame.itemsize * 8)
    return frame.tobytes()


def decode(dataset: Dataset, frame: int | None = None) -> Array:
    """All frames, or the one with this number, counted from 1."""
    return pixel_array(dataset, index=None if frame is None else frame - 1)


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin("imagecodecs", (__name__, decode_frame.__name__))
