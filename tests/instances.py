"""A small CT slice, encoded, and the means to make faulty ones of it."""

import copy
import struct

import pydicom
from pydicom import uid

from tests.caller import (
    body,
    command,
    pdu,
)
from tests.ward import kidney_study

IMAGE = kidney_study()[0]
BODY, STORE = body(IMAGE), pdu((1, 3, command()))
HEAD, PIXELS = BODY[: (_at := BODY.index(b"\xe0\x7f\x10\0"))], BODY[_at:]


def variant(**attributes):
    dataset = copy.deepcopy(IMAGE)
    dataset.SOPInstanceUID = uid.generate_uid()
    with pydicom.config.disable_value_validation():
        dataset.update(attributes)
    return dataset


def element(group, number, vr, length, value=b""):
    return struct.pack("<HH2sxxI", group, number, vr, length) + value


def item(length, kind=0xE000):
    return struct.pack("<HHI", 0xFFFE, kind, length)
