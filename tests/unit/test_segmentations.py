"""Readers' segmentations."""

import json
import subprocess

import highdicom as hd
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file
from pydicom.sr.coding import Code

from gateway.routing import lesions
from inference.measuring import centroid, volume_ml
from tests.drawings import (
    CATALOGUE,
    CYST,
    KIDNEY,
    NEOPLASM,
    TISSUE,
    blank_ct,
    coded,
    find,
    in_space,
    painted,
    said,
    segmentation,
    sizes,
)
from tests.scans import enhanced, study_at
from tests.servers.process import program

# A frame's bits do not fill whole bytes.
SHAPE = (10, 31, 35)
TUMOUR = (NEOPLASM, "Renal tumour")


def block(*box):
    voxels = np.zeros(SHAPE, bool)
    voxels[box] = True
    return voxels


# Between pixel centres, 12 by 5 mm and 3 by 4 mm.
LARGE, SMALL = block(*np.s_[1:4, 2:15, 3:9]), block(*np.s_[7:9, 20:24, 25:30])
SPECK = block(*np.s_[5, 28, 1:3])


@pytest.fixture(scope="module")
def ct():
    return blank_ct(SHAPE, turn=(10, 25, -5))


def volumes(found):
    return sorted(volume_ml(outline.mask) for outline in found.outlines)


@pytest.mark.parametrize(
    ("kind", "syntax"),
    [
        ("BINARY", uid.ExplicitVRLittleEndian),
        ("BINARY", uid.ImplicitVRLittleEndian),
        ("BINARY", uid.DeflatedExplicitVRLittleEndian),
        ("FRACTIONAL", uid.ImplicitVRLittleEndian),
        ("FRACTIONAL", uid.RLELossless),
        ("LABELMAP", uid.ExplicitVRLittleEndian),
        ("LABELMAP", uid.RLELossless),
    ],
)
def test_each_tumour_beside_kidney_and_cyst_is_measured_and_a_speck_is_not(
    tmp_path, ct, kind, syntax
):
    tumour, cyst = LARGE | SMALL | SPECK, block(*np.s_[0:5, 16:27, 10:30])
    segments = [
        (KIDNEY, "Kidney tumour", ~tumour & ~cyst),
        (Code(CYST.value, "SCT", "Zyste"), "Lesion 1", cyst),
        (NEOPLASM, "Segment 3", np.where(tumour, 0.51, 0.49) if kind == "FRACTIONAL" else tumour),
    ]
    options = {"transfer_syntax_uid": syntax} if syntax.is_encapsulated else {}
    seg = segmentation(ct, *segments, kind=kind, **options)
    seg.SegmentSequence[-1].AnatomicRegionSequence = coded(KIDNEY)
    seg.file_meta.TransferSyntaxUID = syntax
    found = find(tmp_path, *ct, seg)
    assert np.array_equal(painted(found, ct), LARGE | SMALL)
    assert (sizes(found), volumes(found)) == ([13, 5], [0.08, 0.468])
    assert "has a speck under 3 mm" in said(found) and '"Kidney tumour", "Lesion 1"' in said(found)


@settings(max_examples=6)
@given(seed=st.integers(0, 2**32 - 1))
def test_the_pieces_are_those_that_simpleitk_finds(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform((1, 3, 3), (5, 4, 4)).round(2).tolist()
    slices = blank_ct((8, 9, 11), spacing, rng.uniform(-180, 180, 3))
    voxels = rng.random((8, 9, 11)) < 0.015
    voxels[:, :, 1:] |= voxels[:, :, :-1]
    voxels[:, :, -1], voxels[rng.integers(1, 7)] = voxels[:, :, -2], False
    voxels[0, 0, :2] = True
    seg = segmentation(slices, (*TUMOUR, voxels), omit_empty_frames=bool(seed % 3))
    found = find(tmp_path_factory.mktemp("seg"), *slices[: 8 * (seed % 2)], seg)
    labelled = sitk.ConnectedComponent(sitk.GetImageFromArray(voxels.astype(np.uint8)), True)
    counts = np.bincount(sitk.GetArrayFromImage(labelled).ravel())[1:]
    assert volumes(found) == pytest.approx(np.sort(counts) * np.prod(spacing) / 1000, abs=1e-3)
    assert np.array_equal(painted(found, slices), voxels)


def test_overlapping_segments_count_once_and_touching_ones_each(tmp_path, ct):
    core, beside = block(*np.s_[2, 4:9, 4:8]), block(*np.s_[1:4, 2:6, 9:14])
    segments = [
        (KIDNEY, "Kidney", np.ones(SHAPE)),
        (NEOPLASM, "Core", core),
        (NEOPLASM, "Tumour 1", LARGE),
        (NEOPLASM, "Tumour 2", beside),
    ]
    found = find(tmp_path, *ct, segmentation(ct, *segments))
    assert volumes(found) == [0.12, 0.468] and 'The 5 mm of "Core"' in said(found)


@pytest.mark.parametrize(("label", "other"), [("Liver lesion", "Ureter"), ("Lesion", "Liver")])
def test_a_kidney_in_the_same_object_does_not_claim_a_liver_lesion(tmp_path, ct, label, other):
    segments = [(KIDNEY, "Kidney", SMALL), (TISSUE, other, SPECK), (NEOPLASM, label, LARGE)]
    assert sizes(find(tmp_path, *ct, segmentation(ct, *segments))) == []


@pytest.mark.parametrize("spacing", [(1, 0.5, 0.5), (4, 2, 1.5)])
def test_another_grid_than_the_sources(tmp_path, ct, spacing):
    own = blank_ct(SHAPE, spacing, turn=(10, 25, -5) if spacing[0] == 4 else (90, 0, 0))
    seg = segmentation(
        ct,
        (*TUMOUR, LARGE),
        pixel_measures=hd.PixelMeasuresSequence(spacing[1:], spacing[0], spacing[0]),
        plane_orientation=hd.PlaneOrientationSequence("PATIENT", own[0].ImageOrientationPatient),
        plane_positions=[hd.PlanePositionSequence("PATIENT", s.ImagePositionPatient) for s in own],
    )
    (outline,) = find(tmp_path, *ct, seg).outlines
    assert volume_ml(outline.mask) == pytest.approx(LARGE.sum() * np.prod(spacing) / 1000)
    assert centroid(outline.mask) == pytest.approx(in_space(own[2], (5.5, 8))[0], abs=0.001)


@pytest.mark.parametrize("stated", [None, 0.5, 2])
@pytest.mark.parametrize("frames", [[4], [2, 4], [1, 2, 7]])
def test_the_distance_between_slices_is_that_of_the_images(tmp_path, ct, stated, frames):
    voxels = block(frames, *np.s_[2:15, 3:9])
    seg = segmentation(ct, (*TUMOUR, voxels))
    measures = seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]
    measures.SliceThickness, measures.SpacingBetweenSlices = 1, stated
    found = find(tmp_path, *ct, seg)
    assert sum(volumes(found)) == pytest.approx(voxels.sum() * 0.002)
    assert len(found.outlines) == min(len(frames), 2)


def test_uneven_slices_give_a_length_and_no_volume(tmp_path, ct):
    slices = [ct[n] for n in (0, 1, 2, 4, 6, 8)]
    seg = segmentation(slices, (*TUMOUR, block(*np.s_[1:5, 2:15, 3:9])[:6]))
    found = find(tmp_path, *slices, seg)
    assert (sizes(found), found.outlines) == ([13], []) and "no volume" in said(found)


@pytest.mark.parametrize("multiframe", [False, True])
def test_frames_with_no_position_take_that_of_their_images(tmp_path, ct, multiframe):
    seg, images = segmentation(ct, (*TUMOUR, LARGE)), [enhanced(ct)] if multiframe else ct
    numbers = {one.SOPInstanceUID: n for n, one in enumerate(ct, start=1)}
    for groups in seg.PerFrameFunctionalGroupsSequence:
        del groups.PlanePositionSequence
        (source,) = groups.DerivationImageSequence[0].SourceImageSequence
        if multiframe:
            source.ReferencedFrameNumber = numbers[source.ReferencedSOPInstanceUID]
            source.ReferencedSOPInstanceUID = images[0].SOPInstanceUID
    assert np.array_equal(painted(find(tmp_path, *images, seg), ct), LARGE)
    early = find(tmp_path, seg)
    assert (sizes(early), list(early.series.values())) == ([], [None])


def test_a_spacing_that_the_image_lacks_is_not_believed(tmp_path):
    (image,) = blank_ct((1, *SHAPE[1:]))
    seg = segmentation([image], (*TUMOUR, LARGE[2:3]))
    del image.PixelSpacing
    found = find(tmp_path, image, seg)
    assert not found.sides and "no pixel spacing" in said(found)


def test_the_real_tumour_has_the_voxels_that_dcmqi_reads(shared, tmp_path):
    folder = shared / "studies/ct-kidney-KiTS-00000"
    expected, path = json.loads((folder / "expected.json").read_text()), folder / "tumour-seg.dcm"
    command = [program("segimage2itkimage"), "--inputDICOM", path, "--outputDirectory", tmp_path]
    subprocess.run(command, check=True, capture_output=True)
    images = [sitk.ReadImage(str(file)) for file in sorted(tmp_path.glob("*.nrrd"))]
    indices = np.argwhere(sitk.GetArrayFromImage(images[-1]) == 2)[:, ::-1].tolist()
    theirs = np.array([images[-1].TransformIndexToPhysicalPoint(index) for index in indices])
    (outline,) = lesions.find(study_at(path), "kidney", CATALOGUE).outlines
    assert outline.mask.points() == pytest.approx(theirs, abs=0.001)
    assert volume_ml(outline.mask) == pytest.approx(expected["volume_ml"], abs=0.001)


@pytest.mark.parametrize("name", ["liver_1frame.dcm", "liver_expb_1frame.dcm"])
def test_pydicoms_liver_is_no_tumour_until_it_is_called_one(tmp_path, name):
    seg = dcmread(get_testdata_file(name))
    assert 'none is labelled as a kidney lesion: "Liver"' in said(find(tmp_path, seg))
    seg.SegmentSequence[0].SegmentLabel = "Tumour"
    seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence = coded(NEOPLASM)
    seg.SegmentSequence[0].AnatomicRegionSequence = coded(KIDNEY)
    theirs = dcmread(get_testdata_file("liver_1frame.dcm")).pixel_array
    found = find(tmp_path, seg)
    # Two of its pixels lie by themselves.
    assert [outline.mask.voxels().sum() for outline in found.outlines] == [theirs.sum() - 2]
    assert "has 2 specks" in said(found)
