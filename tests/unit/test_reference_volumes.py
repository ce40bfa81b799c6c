"""Our volumes against SimpleITK's, and our SEGs as dcmqi reads them."""

import subprocess
from datetime import UTC, datetime
from itertools import permutations, product

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import dcmread

from gateway.demo.phantoms import LUNG
from gateway.dicom.seg import segmentation
from gateway.dicom.series import stack
from gateway.edition import Edition
from gateway.routing.imaging import scan_for
from gateway.routing.lesions import Lesions
from inference.errors import NotScored, Waiting
from inference.geometry import Mask, transform
from inference.values import Anchor, Basis, Finding, Result, Subject
from inference.volumes import SeriesSpec, VolumeSpec
from tests.scans import SAMPLES, enhanced, laid, opened, study_at, study_of
from tests.servers.process import program

SERIES = SAMPLES / "dicomdirtests"
RIGHTLY_READ = (
    "ct-chest-LIDC-IDRI-0001/ct",
    "ct-kidney-KiTS-00000/arterial",
    "ct-kidney-KiTS-00000/noncontrast",
    "mr-prostate-ProstateX-0000/adc",
    "mr-prostate-ProstateX-0000/high-b",
    "mr-prostate-ProstateX-0000/t2-axial",
)
ANY = VolumeSpec(
    series=[SeriesSpec(modality=m, around="lesion_or_centre") for m in ("CT", "MR", "US")]
)


def simpleitk(folder):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    return sitk.ReadImage(files), files


def positions(image, indices):
    return np.array([image.TransformIndexToPhysicalPoint(i[::-1]) for i in indices.tolist()])


def corners(shape):
    return np.array(list(product(*((0, size - 1) for size in shape))))


def assert_equal_to_simpleitks(folder):
    image, files = simpleitk(folder)
    scan, read = opened(study_at(folder))
    expected, header = sitk.GetArrayFromImage(image), dcmread(files[0], stop_before_pixels=True)
    if "PixelPaddingValue" in header:
        # SimpleITK rescales padding like tissue, to -3024 HU. We give air.
        assert header.PixelPaddingValue % 2**16 == -2000 % 2**16
        expected[expected == -2000 + header.RescaleIntercept] = -1024
    assert np.array_equal(read(scan.slices), expected)
    ends = corners(expected.shape)
    assert transform(scan.affine, ends) == pytest.approx(positions(image, ends), abs=1e-3)


@pytest.mark.parametrize("name", RIGHTLY_READ)
def test_a_real_series_equals_simpleitks(shared, name):
    assert_equal_to_simpleitks(shared / "studies" / name)


def test_pydicoms_whole_series_equals_simpleitks():
    assert_equal_to_simpleitks(SERIES / "98892001/CT5N")


def test_a_tilted_series_has_simpleitks_values_where_its_own_headers_put_them(shared):
    folder = shared / "studies/ct-tilted-phantom"
    (image, files), (scan, read) = simpleitk(folder), opened(study_at(folder))
    assert np.array_equal(read(scan.slices), sitk.GetArrayFromImage(image))
    stated = np.array([dcmread(file).ImagePositionPatient for file in files], float)
    firsts = np.array([(k, 0, 0) for k in range(len(files))])
    assert transform(scan.affine, firsts) == pytest.approx(stated, abs=1e-4)
    # SimpleITK stacks along the normal, though the table moved 18.5 degrees off it.
    drift = np.linalg.norm(positions(image, firsts) - stated, axis=1)
    assert drift[0] < 1e-3 and drift[-1] > 8


def test_simpleitk_stacks_pydicoms_gapped_series_and_we_wait():
    image, files = simpleitk(folder := SERIES / "77654033/CT2")
    stated = [float(dcmread(file).ImagePositionPatient[2]) for file in files]
    assert np.diff(stated) == pytest.approx([202.5, 1.25, 1.25])
    assert image.GetSpacing()[2] == pytest.approx(205 / 3)
    with pytest.raises(Waiting, match=r"slices are missing.* 1.25 to 202.5 mm apart"):
        stack(study_at(folder).images)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("98892001/CT2N", "only localizers"),
        ("98892003/MR700", "differ in direction"),
        ("98892003/MR2", "differ in direction"),
    ],
)
def test_simpleitk_stacks_pydicoms_views_from_several_sides_and_we_refuse(name, reason):
    for uid, series in study_at(SERIES / name).series().items():
        if len(series) > 1:
            files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(SERIES / name), uid)
            assert sitk.ReadImage(files).GetDepth() == len(series)
            assert len({one.header.plane.orientation for one in series}) == len(series)
            with pytest.raises(NotScored, match=reason):
                stack(series)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("98892003/MR1", "awaiting the rest of the series"),
        ("77654033/CR1", "no CT, MR or ultrasound volume"),
        ("77654033/CR2", "no CT, MR or ultrasound volume"),
        ("77654033/CR3", "no CT, MR or ultrasound volume"),
        ("TINY_ALPHA", "no usable position"),
    ],
)
def test_pydicoms_other_series_give_a_reason(name, reason):
    scan, notes = scan_for(study_at(SERIES / name), ANY, Lesions())
    assert scan is None and all(reason in note for note in notes)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *(
            (f"mg-CBIS-DDSM-P_00820/{view}.dcm", "no CT, MR or ultrasound volume")
            for view in ("LEFT_CC", "LEFT_MLO", "RIGHT_CC", "RIGHT_MLO")
        ),
        ("single/ultrasound.dcm", "a 2D ultrasound image is no volume"),
    ],
)
def test_simpleitk_gives_millimetres_to_a_picture_that_has_none_and_we_refuse(shared, name, reason):
    path = shared / "studies" / name
    assert "PixelSpacing" not in dcmread(path)
    assert sitk.ReadImage(path).GetSpacing() == (1, 1, 1)
    scan, (note,) = scan_for(study_at(path), ANY, Lesions())
    assert scan is None and reason in note


# No turn or mirror maps the body onto itself, nor the lesion in it.
BODY = np.arange(4 * 5 * 6).reshape(4, 5, 6)
LESION = np.isin(BODY, (37, 38, 39, 43, 67, 68, 82, 119))
UPRIGHT = np.array([[0, 0, 1.25, -11], [0, 0.8, 0, 23], [2.5, 0, 0, -105], [0, 0, 0, 1]])


def stored_as(order, flips):
    """The body with its axes in this order and direction, and the affine that keeps its place."""
    to_upright = np.eye(4)[:, [*order, 3]]
    for axis in np.flatnonzero(flips):
        to_upright[order[axis], 3] = BODY.shape[order[axis]] - 1
        to_upright[:, axis] *= -1
    return np.flip(BODY.transpose(order), tuple(np.flatnonzero(flips))), UPRIGHT @ to_upright


def written_seg(folder, slices):
    """The lesion is found by its values in the volume that we read, as a segmenter's would be."""
    scan, read = opened(study := study_of(folder / "ct", slices))
    mask = Mask.pack(np.isin(read(scan.slices), BODY[LESION]), scan.affine)
    empty = (
        "modalities",
        "missing_modalities",
        "used",
        "assumed",
        "missing",
        "notes",
        "conditions",
    )
    result = Result(
        model="phantom",
        version=1,
        title="Phantom",
        generated_data=True,
        basis=Basis(subject=Subject(), anchor=Anchor(organ="lung"), **dict.fromkeys(empty, ())),
        findings=[Finding(key="1", kind="nodule", mask=mask)],
        runtime="none",
    )
    edition = Edition("case", 1, "final", datetime(2020, 3, 10, tzinfo=UTC), result)
    segmentation(edition, scan, study, LUNG).save_as(folder / "seg.dcm")
    return folder / "seg.dcm"


def through_dcmqi(seg):
    """The centre of each segmented voxel."""
    command = [program("segimage2itkimage"), "--inputDICOM", seg, "--outputDirectory", seg.parent]
    subprocess.run(command, check=True, capture_output=True)
    image = sitk.ReadImage(seg.with_name("1.nrrd"))
    return positions(image, np.argwhere(sitk.GetArrayFromImage(image)))


def assert_same_points(found, expected):
    distances = np.linalg.norm(found[:, None] - expected, axis=2)
    assert len(found) == len(expected) and distances.min(axis=0).max() < 1e-3


@pytest.mark.parametrize("flips", list(product((0, 1), repeat=3)), ids=str)
@pytest.mark.parametrize("order", list(permutations(range(3))), ids=str)
def test_a_seg_returns_voxel_for_voxel_from_every_axis_order(tmp_path, order, flips):
    seg = written_seg(tmp_path, laid(*stored_as(order, flips)))
    assert_same_points(through_dcmqi(seg), transform(UPRIGHT, np.argwhere(LESION)))


@pytest.mark.parametrize("multiframe", [False, True])
def test_a_seg_returns_from_an_oblique_series(tmp_path, multiframe):
    turn = np.array([[0.8, -0.6, 0, 0], [0.48, 0.64, -0.6, 0], [0.36, 0.48, 0.8, 0], [0, 0, 0, 1]])
    slices = laid(BODY, turn @ UPRIGHT)
    seg = written_seg(tmp_path, [enhanced(slices[::-1])] if multiframe else slices)
    assert_same_points(through_dcmqi(seg), transform(turn @ UPRIGHT, np.argwhere(LESION)))


def test_a_seg_of_a_tilted_series_lies_on_its_source_images(tmp_path):
    """dcmqi's volumes cannot be sheared, so each frame is compared with the image it names."""
    tilted = UPRIGHT.copy()
    tilted[:3, 1] = 0.8 * np.array([0, 0.96, -0.28])
    slices = {one.SOPInstanceUID: one for one in laid(BODY, tilted)}
    seg = dcmread(written_seg(tmp_path, slices.values()))
    covered = []
    for groups, frame in zip(seg.PerFrameFunctionalGroupsSequence, seg.pixel_array, strict=True):
        cited = groups.DerivationImageSequence[0].SourceImageSequence[0].ReferencedSOPInstanceUID
        position = groups.PlanePositionSequence[0].ImagePositionPatient
        assert position == pytest.approx(slices[cited].ImagePositionPatient)
        covered += slices[cited].pixel_array[frame > 0].tolist()
    assert sorted(covered) == BODY[LESION].tolist()
