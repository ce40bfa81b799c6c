"""From a series' instances to its volumes: order, gaps, strays, phases and echoes."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid
from scipy.spatial.transform import Rotation

from gateway.dicom.series import read_slices, scan_of, stack
from gateway.dicom.splitting import split
from gateway.routing.scans import main_scan
from inference.errors import NotScored, Refusal, Waiting
from inference.geometry import transform
from tests.scans import changed, ct, enhanced, filled, laid, mr, opened, study_of

CORONAL = [1, 0, 0, 0, 0, -1]
A, B = [100, 101, 102, 103], [200, 201, 202, 203]


def at(*depths, value=100, make=ct, **attributes):
    return make(
        filled(value, len(depths)), ImagePositionPatient=lambda k: [0, 0, depths[k]], **attributes
    )


def volumes(folder, datasets):
    """For each volume, the value of each slice, or else the refusal."""
    study, found = study_of(folder, datasets), []
    for one in split(study.images)[0]:
        try:
            found.append(read_slices(study, scan_of(one).slices)[:, 0, 0].tolist())
        except Refusal as why:
            found.append(f"{why.state}: {why}")
    return found


@settings(max_examples=20)
@given(
    angles=st.tuples(*[st.floats(-3.2, 3.2)] * 3),
    tilt=st.floats(-0.6, 0.6),
    step=st.floats(0.3, 6) | st.floats(-6, -0.3),
    numbers=st.permutations(range(5)),
    multiframe=st.booleans(),
)
def test_every_voxel_lies_where_its_header_says(
    tmp_path_factory, angles, tilt, step, numbers, multiframe
):
    along_row, along_column, normal = Rotation.from_euler("xyz", angles).as_matrix().T
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [step * (normal + tilt * along_column), 0.7 * along_column, 0.9 * along_row, (10, -20, 30)]
    )
    stored = np.arange(5 * 3 * 4).reshape(5, 3, 4)
    slices = laid(stored, affine, InstanceNumber=lambda k: numbers[k], SliceThickness=9)
    slices = [enhanced([slices[n] for n in numbers])] if multiframe else slices
    scan, read = opened(study_of(tmp_path_factory.mktemp("laid"), slices))
    # Each value is its own index in what was stored.
    voxels = read(scan.slices).astype(int)
    source = np.column_stack(np.unravel_index(voxels.ravel(), stored.shape))
    here = np.argwhere(np.ones(voxels.shape))
    assert sorted(voxels.ravel()) == list(range(60))
    assert transform(scan.affine, here) == pytest.approx(transform(affine, source), abs=1e-5)


@pytest.fixture(scope="module")
def three_passes(tmp_path_factory):
    slices = [
        one
        for n in (1, 2, 3)
        for one in ct(filled(100 * n, 8), AcquisitionNumber=n, AcquisitionTime=f"100{n}00")
    ]
    study = study_of(tmp_path_factory.mktemp("passes"), slices)
    return [study.instances[one.SOPInstanceUID] for one in slices]


@settings(max_examples=80)
@given(order=st.permutations(range(24)), lost=st.integers(0, 9))
def test_whatever_has_come_a_volume_is_of_one_pass_and_has_no_gap(three_passes, order, lost):
    arrived = [three_passes[index] for index in order[lost:]]
    indices = {one.header.sop_uid: index for index, one in enumerate(three_passes)}
    whole = []
    for one in split(arrived)[0]:
        held = np.array([indices[member.slice.name] for member in one.members])
        assert len(set(held // 8)) == 1
        if len(set(np.diff(held))) > 1:
            with pytest.raises(Refusal):
                scan_of(one)
        else:
            whole.append(list(held))
            assert np.array(scan_of(one).affine)[2, 0] == pytest.approx(2 * (held[1] - held[0]))
    for first in (0, 8, 16):
        expected = list(range(first, first + 8))
        assert (expected in whole) == (not set(expected) & set(order[:lost]))


@settings(max_examples=20)
@given(order=st.permutations(range(24)))
def test_the_order_of_arrival_changes_nothing(three_passes, order):
    assert stack([three_passes[index] for index in order]) == stack(three_passes[:8])


@pytest.mark.parametrize(
    ("depths", "attributes", "refusal", "reason"),
    [
        ((0, 2, 6, 8), {}, Waiting, "slices are missing.* 2 to 4 mm apart"),
        ((0,), {}, Waiting, "rest of the series"),
        ((0, 2, 4, 6.8, 9.6), {}, NotScored, "unevenly"),
        (
            (0, 4, 8),
            {"SpacingBetweenSlices": 2, "InstanceNumber": lambda k: 2 * k + 1},
            Waiting,
            "between every two",
        ),
        ((0, 2, 4), {"PixelSpacing": None}, NotScored, "no usable position, direction or spacing"),
        ((0, 2, 4), {"PixelSpacing": [0, 0]}, NotScored, "no usable position"),
        ((0, 2, 4), {"PixelSpacing": [1e-6, 1]}, NotScored, "not plausible"),
        ((0, 2, 4), {"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, NotScored, "no usable"),
        ((0, 1e12, 2e12), {}, NotScored, "not plausible"),
        ((0, 2, 4), {"FrameOfReferenceUID": lambda k: f"2.25.{k}"}, NotScored, "frames of ref"),
        ((0, 2, 4), {"PixelSpacing": lambda k: [1 + k, 1]}, NotScored, "differ in direction"),
    ],
)
def test_a_faulty_series_gives_a_reason_and_no_volume(
    tmp_path, depths, attributes, refusal, reason
):
    with pytest.raises(refusal, match=reason):
        main_scan(study_of(tmp_path, at(*depths, **attributes)))


def test_spacing_comes_from_positions_whatever_else_is_stated(tmp_path):
    slices = at(0, 2.5, 5.1, 7.5, SliceThickness=1, SpacingBetweenSlices=1.25)
    assert opened(study_of(tmp_path, slices))[0].affine[2][0] == 2.5


@pytest.mark.parametrize(
    ("attributes", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "a localizer"),
        ({"ImageOrientationPatient": CORONAL}, "a stray"),
        ({"ImageType": ["DERIVED", "SECONDARY", "REFORMATTED"]}, "a stray"),
        ({"SOPClassUID": SecondaryCaptureImageStorage}, "a picture"),
        ({"ImageType": ["DERIVED", "SECONDARY"], "PixelSpacing": None}, "a picture"),
    ],
)
def test_what_is_no_slice_is_left_out_and_the_reason_kept(tmp_path, attributes, reason):
    study = study_of(tmp_path, at(0, 2, 4, 6) + at(8, value=900, **attributes))
    scan, (note,) = main_scan(study)
    assert read_slices(study, scan.slices)[:, 0, 0].tolist() == A
    assert note.startswith(f'The series "generated phantom" has 1 image left out as {reason}')


def test_a_localizer_frame_is_left_out(tmp_path):
    scout = at(8, FrameType=["ORIGINAL", "PRIMARY", "LOCALIZER", "NONE"])
    scan, (note,) = main_scan(study_of(tmp_path, [enhanced(scout + at(0, 2, 4, 6))]))
    assert [name[-2:] for name in scan.slices] == ["#2", "#3", "#4", "#5"] and "localizer" in note


def test_a_slice_that_cannot_be_placed_is_not_just_left_out(tmp_path):
    with pytest.raises(NotScored, match="no usable position"):
        main_scan(study_of(tmp_path, at(0, 2, 4) + at(6, PixelSpacing=None)))


def test_a_copy_under_a_new_uid_is_left_out(tmp_path):
    slices = at(0, 2, 4, 6)
    again = changed(copy.deepcopy(slices[1:3]), SOPInstanceUID=lambda _: generate_uid())
    scan, (note,) = main_scan(study_of(tmp_path, slices + again))
    assert len(scan.slices) == 4 and "2 images left out as a copy" in note


@pytest.mark.parametrize(
    ("make", "multiframe", "keyword", "first", "second"),
    [
        (ct, False, "AcquisitionNumber", 1, 2),
        (ct, False, "AcquisitionTime", lambda k: f"10000{k}", lambda k: f"10004{k}"),
        (ct, False, "AcquisitionTime", lambda k: f"10000{k}", lambda k: f"10000{8 - k}"),
        (ct, False, "AcquisitionDateTime", "20200310235950", "20200311000040"),
        (ct, False, "InstanceNumber", lambda k: 1 + k, lambda k: 8 - k),
        (ct, False, "InstanceNumber", lambda k: 1 + 2 * k, lambda k: 2 + 2 * k),
        (ct, False, "ConvolutionKernel", "B30f", "B70f"),
        (ct, False, "KVP", 80, 140),
        (ct, False, "ContrastBolusAgent", "", "Iohexol"),
        (ct, False, "NominalPercentageOfCardiacPhase", 35, 75),
        (mr, False, "EchoTime", 12, 96),
        (mr, False, "TemporalPositionIdentifier", 1, 2),
        (mr, False, "ImageType", ["DERIVED", "PRIMARY", "W"], ["DERIVED", "PRIMARY", "F"]),
        (mr, False, "AcquisitionNumber", lambda k: 1 + k % 2, lambda k: 3 + k % 2),
        (ct, True, "FrameAcquisitionNumber", 1, 2),
        (ct, True, "FrameAcquisitionDateTime", "20200310100000", "20200310100040"),
        (ct, True, "ConvolutionKernel", "B30f", "B70f"),
        (ct, True, "ContrastBolusAgentAdministered", "NO", "YES"),
        (mr, True, "EffectiveEchoTime", 12, 96),
        (mr, True, "TemporalPositionIndex", 1, 2),
    ],
)
def test_two_volumes_at_the_same_positions_are_split(
    tmp_path, make, multiframe, keyword, first, second
):
    """The images' numbers are shuffled, so only the one attribute tells."""
    numbers = (
        {"InstanceNumber": lambda k: (3, 8, 1, 6)[k]},
        {"InstanceNumber": lambda k: (7, 2, 5, 4)[k]},
    )
    slices = make(filled(100), **numbers[0] | {keyword: first})
    slices += make(filled(200), **numbers[1] | {keyword: second})
    if multiframe:
        slices = [enhanced(sorted(slices, key=lambda one: one.InstanceNumber))]
    assert volumes(tmp_path, slices) == [A, B]


def test_phases_that_nothing_tells_apart_are_refused(tmp_path):
    slices = ct(filled(100), InstanceNumber=lambda k: (3, 8, 1, 6)[k])
    slices += ct(filled(200), InstanceNumber=lambda k: (7, 2, 5, 4)[k])
    (refusal,) = volumes(tmp_path, slices)
    assert refusal.startswith("not_scored") and "nothing tells their phases apart" in refusal


@pytest.mark.parametrize(
    ("keyword", "first", "second"),
    [
        ("AcquisitionNumber", 1, 2),
        ("AcquisitionTime", "100000", "100045"),
        ("ConvolutionKernel", "B30f", "B70f"),
    ],
)
def test_ct_volumes_half_a_slice_apart_are_not_woven_into_one(tmp_path, keyword, first, second):
    slices = at(0, 2, 4, 6, **{keyword: first})
    slices += at(1, 3, 5, 7, value=200, InstanceNumber=lambda k: 5 + k, **{keyword: second})
    assert volumes(tmp_path, slices) == [A, B]


def test_interleaved_mr_acquisitions_are_one_volume(tmp_path):
    assert volumes(tmp_path, mr(filled(100), AcquisitionNumber=lambda k: 1 + k % 2)) == [A]


def test_the_steps_of_an_axial_ct_stay_together_in_each_phase(tmp_path):
    first = ct(filled(100), AcquisitionNumber=lambda k: 1 + k // 2)
    second = ct(filled(200), AcquisitionNumber=lambda k: 3 + k // 2)
    assert volumes(tmp_path / "one", first) == [A]
    assert volumes(tmp_path / "two", first + second) == [A, B]


def test_a_gap_in_one_phase_is_not_filled_from_the_other(tmp_path):
    first, second = ct(filled(100, 5)), ct(filled(200, 5), InstanceNumber=lambda k: 6 + k)
    del first[2]
    (refusal,) = volumes(tmp_path / "unlabelled", first + second)
    assert refusal.startswith("waiting: slices are missing")
    changed(second, AcquisitionNumber=2)
    study = study_of(tmp_path / "labelled", changed(first, AcquisitionNumber=1) + second)
    with pytest.raises(Waiting, match=r"\(volume 1 of 2\) is awaited: slices are missing"):
        main_scan(study)


def test_an_echo_that_lacks_its_last_slice_is_not_whole(tmp_path):
    slices = mr(filled(100), EchoTime=12) + mr(filled(200), EchoTime=96)[:3]
    whole, short = volumes(tmp_path, slices)
    assert whole == A and short.startswith("waiting: slices are missing")


def test_one_direction_of_diffusion_does_not_stand_for_the_trace(tmp_path):
    slices = [
        one
        for value, direction in ((300, [1, 0, 0]), (400, [0, 1, 0]), (200, [0, 0, 0]))
        for one in mr(filled(value), DiffusionBValue=800, DiffusionGradientOrientation=direction)
    ]
    assert [found for found in volumes(tmp_path, slices) if "directions" not in found] == [B]
