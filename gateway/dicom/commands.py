"""DIMSE command sets (PS3.7 E.1), and the file header that a C-STORE implies.

These few flat elements are coded here, since pynetdicom's message classes would take longer over
them than all the rest of storing a slice does.
"""

import struct
from typing import NamedTuple

from pydicom.uid import UID
from pynetdicom import PYNETDICOM_IMPLEMENTATION_UID, PYNETDICOM_IMPLEMENTATION_VERSION

C_STORE, C_ECHO, N_EVENT_REPORT, C_CANCEL, RESPONSE = 0x0001, 0x0030, 0x0100, 0x0FFF, 0x8000
# The Push Model.
STORAGE_COMMITMENT = UID("1.2.840.10008.1.20.1")
PROCESSING_FAILURE, CLASS_NOT_SUPPORTED, UNRECOGNISED_OPERATION = 0x0110, 0x0122, 0x0211
MAX_COMMAND_BYTES = 1 << 15
_CLASS, _REQUESTED_CLASS, _FIELD, _ID, _ANSWERED_ID, _DATA_SET = 2, 3, 0x100, 0x110, 0x120, 0x800
_STATUS, _COMMENT, _INSTANCE, _REQUESTED_INSTANCE, _EVENT = 0x900, 0x902, 0x1000, 0x1001, 0x1002
_ORIGINATOR, _NO_DATA_SET = 0x1030, 0x0101
_HEAD, _SHORT = struct.Struct("<HHI"), struct.Struct("<H")


class Command(NamedTuple):
    field: int
    message_id: bytes
    has_data_set: bool
    sop_class: bytes
    sop_instance: bytes
    event: bytes
    # The AE title that asked for the C-MOVE of which this is a part.
    originator: str


def decode(encoded: bytes) -> Command:
    """Raises ValueError unless it is a request."""
    found, at = {}, 0
    try:
        while at < len(encoded):
            group, element, length = _HEAD.unpack_from(encoded, at)
            at += _HEAD.size + length
            found[group << 16 | element] = encoded[at - length : at]
        (field,), (data_set,) = _SHORT.unpack(found[_FIELD]), _SHORT.unpack(found[_DATA_SET])
        message_id = found[_ANSWERED_ID if field == C_CANCEL else _ID]
    except (struct.error, KeyError):
        raise ValueError from None
    if at > len(encoded) or field & RESPONSE or len(message_id) != _SHORT.size:
        raise ValueError
    sop_class = found.get(_CLASS) or found.get(_REQUESTED_CLASS, b"")
    instance = found.get(_INSTANCE) or found.get(_REQUESTED_INSTANCE, b"")
    uids = sop_class.strip(b"\0 "), instance.strip(b"\0 ")
    originator = found.get(_ORIGINATOR, b"").strip(b"\0 ").decode("latin-1")
    event = found.get(_EVENT, b"")
    return Command(field, message_id, data_set != _NO_DATA_SET, *uids, event, originator)


def response(request: Command, status: int, comment: str = "") -> bytes:
    values = {
        _CLASS: _even(request.sop_class),
        _FIELD: _SHORT.pack(request.field | RESPONSE),
        _ANSWERED_ID: request.message_id,
        _DATA_SET: _SHORT.pack(_NO_DATA_SET),
        _STATUS: _SHORT.pack(status),
        _COMMENT: _even(comment.encode()[:64], b" "),
        _INSTANCE: _even(request.sop_instance),
        _EVENT: request.event,
    }
    body = b"".join(_HEAD.pack(0, tag, len(v)) + v for tag, v in values.items() if v)
    return struct.pack("<HHII", 0, 0, 4, len(body)) + body


def file_header(request: Command, syntax: str) -> bytes:
    """PS3.10 7.1. It is the same for every sending of an instance, and so is the digest."""
    values = {
        0x02: (b"UI", _even(request.sop_class)),
        0x03: (b"UI", _even(request.sop_instance)),
        0x10: (b"UI", _even(syntax.encode())),
        0x12: (b"UI", _even(PYNETDICOM_IMPLEMENTATION_UID.encode())),
        0x13: (b"SH", _even(PYNETDICOM_IMPLEMENTATION_VERSION.encode(), b" ")),
    }
    body = struct.pack("<HH2sxxI2s", 2, 1, b"OB", 2, b"\0\1") + b"".join(
        struct.pack("<HH2sH", 2, tag, vr, len(v)) + v for tag, (vr, v) in values.items()
    )
    return bytes(128) + b"DICM" + struct.pack("<HH2sHI", 2, 0, b"UL", 4, len(body)) + body


def _even(value: bytes, padding: bytes = b"\0") -> bytes:
    return value + padding * (len(value) % 2)
