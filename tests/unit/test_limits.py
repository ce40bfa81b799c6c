"""Instances past a limit, cut short or damaged."""

import random
import tracemalloc
import zlib
from io import BytesIO

import pytest
from pydicom import uid

from gateway.dicom.refusals import Refused
from gateway.routing import intake
from gateway.routing.inflow import GRACE_BYTES
from tests.caller import (
    CT,
    Caller,
    abort,
    body,
    data_set,
    gateway,
    pdu,
    spooled,
)
from tests.instances import BODY, HEAD, IMAGE, PIXELS, STORE, element, item, variant
from tests.ward import encoded


def nested(depth, defined):
    inner = b""
    for _ in range(depth):
        if defined:
            inner = element(0x0071, 0x1001, b"SQ", len(inner) + 8, item(len(inner)) + inner)
        else:
            closed = item(0xFFFFFFFF) + inner + item(0, 0xE00D) + item(0, 0xE0DD)
            inner = element(0x0071, 0x1001, b"SQ", 0xFFFFFFFF, closed)
    return HEAD + inner + PIXELS


def deflated(size):
    plain = HEAD + element(0x7FE0, 0x10, b"OW", size, bytes(size))
    return zlib.compress(plain, 1, -zlib.MAX_WBITS)


def items(count):
    return HEAD + element(0x0071, 0x1001, b"SQ", 8 * count, item(0) * count) + PIXELS


LIMITS = {"instance_size": "2MiB", "inflated_size": "16MiB", "attributes": 1000}
# What is within each limit, and what is past it.
SIDES = {
    "nesting": lambda: (nested(64, True), nested(65, True), nested(65, False), nested(5000, False)),
    "frames": lambda: [body(variant(NumberOfFrames=n)) for n in (2_000_000, 2_000_001)],
    "attributes": lambda: (items(900), items(1000)),
    "inflated_size": lambda: (deflated(15 << 20), deflated(64 << 20)),
    "instance_size": lambda: [
        HEAD + element(0x7FE0, 0x10, b"OW", n, bytes(n)) for n in (2_000_000, 2 << 20, 9 << 20)
    ],
}


@pytest.mark.parametrize("limit", SIDES)
def test_past_a_limit_one_instance_is_refused_in_little_memory(ward, limit):
    within, *beyond = SIDES[limit]()
    syntax = uid.DeflatedExplicitVRLittleEndian if limit == "inflated_size" else CT[1]
    with gateway(ward, limits=LIMITS) as port, Caller(port) as caller:
        caller.associate((CT[0], syntax))
        tracemalloc.start()
        try:
            replies = {(r.Status, r.ErrorComment) for r in map(caller.store, beyond)}
            assert tracemalloc.get_traced_memory()[1] < 24 << 20
        finally:
            tracemalloc.stop()
        assert replies == {(0xC001, f"Past dicom.limits.{limit}")}
        assert caller.store(within).Status == 0
    assert [data_set(path.read_bytes()) for path in spooled(ward)] == [within]


def test_an_endless_instance_is_cut_off(ward):
    with gateway(ward, limits=LIMITS) as port, Caller(port) as caller:
        caller.associate().send(STORE + pdu((1, 0, bytes(1 << 19))) * (6 + (GRACE_BYTES >> 19)))
        assert (caller.response().Status, caller.receive()) == (0xC001, abort())
        assert spooled(ward) == []


@pytest.mark.parametrize("limits", [{"study_instances": 2}, {"study_size": 3 * len(BODY)}])
def test_a_full_study_takes_only_resends(ward, limits):
    first, second, third = variant(), variant(), variant()
    sent = [first, first, second, third, second, variant(StudyInstanceUID="1.2")]
    with gateway(ward, limits=limits) as port, Caller(port) as caller:
        replies = [*map(caller.associate().store, sent)]
    assert [reply.Status for reply in replies] == [0, 0, 0, 0xC001, 0, 0]
    assert replies[3].ErrorComment.endswith(*limits) and len(spooled(ward)) == 3


def test_no_cut_passes_for_a_whole_image_and_no_damage_does_more_than_refuse(ward):
    whole, dice = encoded(IMAGE).replace(BODY, nested(2, False)), random.Random(0)

    def status(content):
        try:
            intake.read(ward.site, BytesIO(content), len(content))
        except Refused as refusal:
            return refusal.status
        return 0

    start = len(whole) - len(PIXELS)
    assert status(whole) == status(whole + b"rubbish") == 0
    assert {status(whole[:cut]) for cut in range(start + 1, len(whole), 97)} == {0xC000}
    found = set()
    for _ in range(500):
        at = dice.randrange(start + 12)
        found.add(status(whole[:at] + dice.randbytes(dice.randrange(5)) + whole[at + 2 :]))
    assert found == {0, 0xC000}
