"""Huge and damaged objects are refused by name, in bounded memory, and cost no other case."""

import struct
import tracemalloc
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from pydicom import uid

from gateway.dicom import marks
from gateway.routing import lesions, sightings
from inference.errors import Held, NotScored
from inference.geometry import Mask
from inference.measuring import long_axis_mm
from tests.drawings import (
    CATALOGUE,
    NEOPLASM,
    annotation,
    blank_ct,
    contour,
    find,
    graphic,
    presentation,
    said,
    segmentation,
    sizes,
    square,
    structure_set,
)
from tests.scans import study_of
from tests.unit.test_corrections import FIRST, KINDS, SECOND, write
from tests.ward import encoded, kidney_record, kidney_study

VERSIONS = count()


@pytest.fixture(scope="module")
def ct():
    return blank_ct((6, 64, 64), (5, 4, 4))


def reader(folder, ct, dataset):
    """Finds the lesions in any content, as if intake had taken it for this object."""
    study = study_of(folder, [*ct, dataset])
    instance = study.instances[dataset.SOPInstanceUID]

    def read(content):
        instance.path.write_bytes(content)
        changed = {dataset.SOPInstanceUID: replace(instance, digest=str(next(VERSIONS)))}
        return lesions.find(
            replace(study, instances=study.instances | changed), "kidney", CATALOGUE
        )

    return read


def with_peak_mb(function, *args):
    tracemalloc.start()
    try:
        return function(*args), tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_or_garbled_raises_nothing(tmp_path, ct, kind):
    dataset, rng = write(kind, ct, FIRST, SECOND), np.random.default_rng(0)
    read, whole = reader(tmp_path, ct, dataset), encoded(dataset)
    assert sizes(read(whole)) == [60, 20]
    for length in rng.integers(len(whole) // 2, len(whole) - 9, 10):
        found = read(whole[:length])
        assert sizes(found) == [60, 20] or (not sizes(found) and found.notes)
    for places in rng.integers(600, len(whole), (25, 2)):
        garbled = np.frombuffer(whole, np.uint8).copy()
        garbled[places] = rng.integers(0, 256, 2)
        try:
            assert np.isfinite(sizes(read(garbled.tobytes()))).all()
        except Held as hold:
            assert "but lies on" in str(hold)


@pytest.mark.parametrize(
    ("changes", "why"),
    [
        ({"NumberOfFrames": 2**31 - 1}, "more than 30,000 frames"),
        ({"Rows": 65535, "Columns": 65535}, "pixels in a frame"),
        ({"Rows": 4000, "Columns": 4000}, "malformed"),
        ({"SegmentationType": "HEIGHTMAP"}, "no binary, fractional or label map"),
    ],
)
def test_a_segmentation_that_claims_too_much(tmp_path, ct, changes, why):
    seg = write("SEG", ct, FIRST)
    seg.update(changes)
    found, peak = with_peak_mb(reader(tmp_path, ct, seg), encoded(seg))
    assert not found.sides and why in said(found) and peak < 20


def test_a_speck_half_a_metre_away_needs_no_volume_that_large(tmp_path):
    slices = blank_ct((4, 512, 512), (0.5, 1, 1))
    voxels = np.zeros((4, 512, 512), bool)
    voxels[:2, :4, :5] = voxels[3, -1, -1] = True
    slices[3].ImagePositionPatient[2] += 500
    seg = segmentation(slices, (NEOPLASM, "Renal mass", voxels))
    found, peak = with_peak_mb(reader(tmp_path, slices, seg), encoded(seg))
    assert sizes(found) == [5] and peak < 20


@pytest.mark.parametrize(("every", "why"), [(2, "which is noise"), (8, "more than 100 lesions")])
def test_noise_is_no_lesion(tmp_path, every, why):
    slices = blank_ct((2, 256, 256))
    on = np.arange(256) % every < every // 2
    voxels = np.stack([on & on[:, None]] * 2)
    found = find(tmp_path, *slices, segmentation(slices, (NEOPLASM, "Renal mass", voxels)))
    assert not found.sides and why in said(found)


def test_a_ragged_lesion_is_measured_in_little_memory():
    chequered = np.indices((1, 400, 301)).sum(axis=0) % 2 == 0
    size, peak = with_peak_mb(long_axis_mm, Mask.pack(chequered, np.eye(4)))
    assert size == pytest.approx(np.hypot(399, 299), abs=0.01) and peak < 20


@pytest.mark.parametrize(
    ("pixels", "why"),
    [
        (square(-20_000, -20_000, 40_000), "voxels around its lesions"),
        (square(0, 0, 10**7), "its contours are malformed"),
    ],
)
def test_a_contour_far_larger_than_a_patient(tmp_path, ct, pixels, why):
    written = structure_set(ct, ("Renal mass", "GTV", [contour(ct[2], pixels)]))
    found, peak = with_peak_mb(reader(tmp_path, ct, written), encoded(written))
    assert not found.sides and why in said(found) and peak < 20


def test_a_million_items_or_endless_nesting(tmp_path, ct):
    state = presentation(ct)
    read, item = reader(tmp_path, ct, state), b"\xfe\xff\0\xe0"
    sequence = struct.pack("<HH2sH", 0x5200, 0x9230, b"SQ", 0)
    many = sequence + struct.pack("<I", 8 * 10**6) + (item + bytes(4)) * 10**6
    found, peak = with_peak_mb(read, encoded(state) + many)
    assert "more than 250,000 sequence items" in said(found) and peak < 40
    assert "malformed" in said(
        read(encoded(state) + (sequence + b"\xff" * 4 + item + b"\xff" * 4) * 5000)
    )


def test_a_deflated_object_is_inflated_only_up_to_the_limit(tmp_path, ct, monkeypatch):
    monkeypatch.setattr(marks, "MAX_INFLATED_BYTES", 2**20)
    seg = write("SEG", ct, FIRST)
    read = reader(tmp_path, ct, seg)
    seg.PixelData += bytes(2**26)
    seg.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    found, peak = with_peak_mb(read, encoded(seg))
    assert "bytes once inflated" in said(found) and peak < 60


def test_too_many_graphics_or_marks(tmp_path, ct, monkeypatch):
    crowded = presentation(ct, annotation(ct[2], *[graphic("POINT", [(5, 5)])] * 201))
    assert "more than 200 graphics" in said(find(tmp_path, *ct, crowded))
    monkeypatch.setattr(sightings, "MAX_SIGHTINGS", 1)
    with pytest.raises(NotScored, match="more than 1 marks on lesions"):
        find(tmp_path, *ct, write("SR", ct, FIRST, SECOND))


def test_a_file_that_cannot_be_opened_is_not_taken_for_a_bad_one(tmp_path, ct):
    study = study_of(tmp_path, [write("SR", ct, FIRST)])
    next(tmp_path.iterdir()).unlink()
    with pytest.raises(FileNotFoundError):
        lesions.find(study, "kidney", CATALOGUE)


def test_a_damaged_object_costs_only_its_own_case(ward, ct):
    seg = write("SEG", ct, FIRST)
    seg.PixelData = seg.PixelData[:600]
    ward.record(*kidney_record(), *kidney_record("P2"))
    ward.receive([*ct, seg, *kidney_study("P2")]).settle()
    (damaged,), (other,) = ward.cases("P1"), ward.cases("P2")
    assert damaged["state"] == "waiting" and seg.SOPInstanceUID in damaged["reason"]
    assert ward.used(other)["imaging_size"] == 32.98
