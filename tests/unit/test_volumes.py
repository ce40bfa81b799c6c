"""The region of interest, against SimpleITK and against shapes of known geometry."""

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from scipy.spatial.transform import Rotation
from scipy.special import expit

from gateway.demo.phantoms import Grid
from inference import volumes
from inference.errors import NotScored
from inference.geometry import Mask, as_matrix, transform
from inference.measuring import volume_ml
from inference.values import Anchor, Evidence, Mark, Outline, Scan, Source
from inference.volumes import SeriesSpec, VolumeSpec
from tests.scans import opened, study_at

SOURCE = Source(kind="dicom", reference="1")
GRID = Grid((30, 80, 80), (3, 1, 1))


def spec_of(modality="CT", size=24, spacing_mm=2, **kind):
    series = [SeriesSpec(modality=modality, **kind)]
    return VolumeSpec(size=size, spacing_mm=spacing_mm, series=series)


def scan_on(affine=GRID.affine, shape=GRID.shape, modality="CT"):
    return Scan(
        series_uid="1",
        description="",
        digest="",
        slices=tuple(map(str, range(shape[0]))),
        rows=shape[1],
        columns=shape[2],
        affine=as_matrix(affine),
        modality=modality,
    )


def reader(voxels):
    return lambda names: voxels[list(map(int, names))]


def ball(centre, radius, grid=GRID):
    return Mask.pack(grid.ellipsoid(centre, (radius,) * 3), grid.affine)


def centre_of(scan, masks=(), marks=(), **kind):
    evidence = Evidence(
        anchor=Anchor(organ="kidney"),
        scan=scan,
        outlines=[Outline(mask=mask, source=SOURCE) for mask in masks],
        marks=[Mark(id="1", points=points, length_mm=mm, source=SOURCE) for points, mm in marks],
    )
    return volumes.centre(spec_of(scan.modality, **kind), evidence)


@pytest.mark.parametrize(
    ("folder", "modality", "size"),
    [
        ("mr-prostate-ProstateX-0000/t2-axial", "MR", 20),
        ("mr-prostate-ProstateX-0000/adc", "MR", 20),
        ("ct-kidney-KiTS-00000/noncontrast", "CT", 40),
    ],
)
def test_a_real_region_equals_simpleitks(shared, folder, modality, size):
    folder = shared / "studies" / folder
    scan, read = opened(study_at(folder))
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    image = sitk.ReadImage(files, sitk.sitkFloat32)
    middle = image.TransformContinuousIndexToPhysicalPoint([(n - 1) / 2 for n in image.GetSize()])
    centre = centre_of(scan, around="lesion_or_centre")
    assert scan.modality == modality and centre == pytest.approx(middle, abs=0.051)

    values = sitk.GetArrayFromImage(image)
    if modality == "CT":
        image = (sitk.Clamp(image, lowerBound=-1000, upperBound=3000) - 1000) / 2000
    else:
        image = (image - float(values[values != 0].mean())) / float(values[values != 0].std())
    for axis, spacing in enumerate(image.GetSpacing()):
        if spacing < 2:
            image = sitk.RecursiveGaussian(image, (2 - spacing) / 2, direction=axis)
    corner = [value - (size - 1) for value in centre]
    expected = sitk.Resample(image, [size] * 3, sitk.Transform(), sitk.sitkLinear, corner, [2] * 3)

    region = volumes.region(spec_of(modality, size), scan, centre, read)
    assert region.voxels.dtype == np.float32
    assert transform(region.affine, (1, 2, 3)) == pytest.approx(
        expected.TransformIndexToPhysicalPoint((3, 2, 1))
    )
    # ITK's Gaussian is a recursive approximation.
    expected = sitk.GetArrayFromImage(expected)
    assert np.abs(region.voxels - expected).max() < 0.03 * expected.std()


@settings(max_examples=25)
@given(
    st.tuples(*[st.floats(-3, 3)] * 3),
    st.floats(-0.4, 0.4),
    st.tuples(*[st.sampled_from([-1, 1])] * 3),
)
def test_order_orientation_obliquity_and_tilt_do_not_change_the_region(angles, tilt, signs):
    def field(points):
        return (points - (5, -9, 30)) @ (3, -7, 11) + 400

    axes = Rotation.from_euler("xyz", angles).as_matrix()
    axes[:, 0] += tilt * axes[:, 1]
    affine, shape = np.eye(4), (21, 51, 45)
    affine[:3, :3] = axes * (3, 1.2, 1.4) * signs
    affine[:3, 3] = (5, -9, 30) - affine[:3, :3] @ (10, 25, 22)
    voxels = field(transform(affine, np.moveaxis(np.indices(shape), 0, -1)))
    region = volumes.region(spec_of(size=12), scan_on(affine, shape), (6, -8, 29), reader(voxels))
    z, y, x = np.indices((12, 12, 12)) * 2 - 11
    expected = field(np.stack([x + 6, y - 8, z + 29], axis=-1))
    assert region.voxels * 2000 + 1000 == pytest.approx(expected, abs=0.01)


def test_detail_finer_than_the_region_does_not_alias():
    grid = Grid((20, 120, 120), (3, 0.5, 0.5))
    stripes = np.broadcast_to(np.arange(120) % 2 * 2000.0, grid.shape)
    scan = scan_on(grid.affine, grid.shape)
    region = volumes.region(spec_of(size=12), scan, (0, 0, 0), reader(stripes))
    assert np.abs(region.voxels).max() < 0.01


def test_a_ct_is_read_only_under_the_region_and_padded_as_air():
    asked = []

    def read(names):
        asked.extend(map(int, names))
        return np.full((len(names), 80, 80), 5000.0)

    region = volumes.region(spec_of(size=12), scan_on(), (0, 0, 42), read)
    assert asked == list(range(25, 30))
    assert (region.voxels[:6] == 1).all() and (region.voxels[8:] == -1).all()


def test_the_gain_of_an_mr_does_not_matter_and_a_blank_one_is_refused():
    voxels = np.random.default_rng(0).uniform(1, 100, GRID.shape)
    cut = [spec_of("MR"), scan_on(modality="MR"), (0, 0, 40)]
    one, other = (volumes.region(*cut, reader(voxels * gain)).voxels for gain in (1, 37))
    assert one == pytest.approx(other, abs=1e-5) and (one[-1] == 0).all()
    with pytest.raises(NotScored, match="blank"):
        volumes.region(*cut, reader(voxels * 0))


@pytest.mark.parametrize(
    ("spec", "centre", "reason"),
    [
        (spec_of("MR"), (0, 0, 0), "the series is CT, and the model takes MR"),
        (spec_of(max_slice_spacing_mm=2.5), (0, 0, 0), "3.00 mm apart"),
        (spec_of(), (0, 0, 500), "outside the scan"),
    ],
)
def test_no_region_comes_from_the_wrong_scan(spec, centre, reason):
    with pytest.raises(NotScored, match=reason):
        volumes.region(spec, scan_on(), centre, reader(np.zeros(GRID.shape)))


@pytest.mark.parametrize(
    ("series", "reason"),
    [
        ([], "at least 1"),
        ([{"modality": "CT", "weighting": "t2"}], "only an MR"),
        ([{"modality": "MR", "window": (0, 1)}], "only a CT"),
        ([{"modality": "CT", "window": (1, 0)}], "low to high"),
        ([{"modality": "MR"}, {"modality": "MR", "around": "lesion_or_centre"}], "must agree"),
    ],
)
def test_a_contradictory_spec_is_named(series, reason):
    with pytest.raises(ValidationError, match=reason):
        VolumeSpec(series=series)


def test_the_centre_is_the_largest_lesion_within_the_scan():
    small, large = ball((-20, 5, 6), 5), ball((15, -10, -9), 9)
    beyond = ball((0, 0, 90), 20, Grid((90, 50, 50), (3, 1, 1)))
    lines = [([(0, 0, 0), (4, 0, 0)], 4), ([(0, 9, 3), (30, 9, 3)], 30), ([], 50)]
    assert centre_of(scan_on(), [small, beyond, large], lines) == (15, -10, -9)
    assert centre_of(scan_on(), [beyond], lines) == (15, 9, 3)
    assert centre_of(scan_on(), [beyond]) is None
    assert centre_of(scan_on(), [beyond], around="lesion_or_centre") == (-0.5, -0.5, -1.5)


def test_an_ultrasound_takes_only_an_outline_on_its_own_grid():
    scan, other = scan_on(modality="US"), Grid((30, 80, 80), (3, 0.8, 0.8))
    assert centre_of(scan, [ball((8, 8, 6), 9, other)], [([(5, 5, 3)], None)]) is None
    assert centre_of(scan, [ball((8, 8, 6), 9)]) == (8, 8, 6)


@pytest.fixture(scope="module")
def region():
    return volumes.region(spec_of(size=32), scan_on(), (0, 0, 0), reader(np.zeros(GRID.shape)))


def test_a_mask_goes_to_the_region_and_back_to_the_scan(region):
    target = volumes.mask_on(region, [ball((8, -6, 3), 12), ball((-20, 20, -18), 6)])
    assert target.dtype == bool
    assert target.sum() * 8 == pytest.approx(4 / 3 * np.pi * (12**3 + 6**3), rel=0.06)
    points = transform(region.affine, np.moveaxis(np.indices(target.shape), 0, -1))
    depth = np.maximum(
        12 - np.linalg.norm(points - (8, -6, 3), axis=-1),
        6 - np.linalg.norm(points - (-20, 20, -18), axis=-1),
    )
    assert (target == (depth > 0))[np.abs(depth) > 1.5].all()
    mask, cut_off = volumes.mask_from(expit(depth), region.affine, scan_on(), (20, -20, 20))
    assert not cut_off and np.array(mask.affine)[:3, :3] == pytest.approx(GRID.affine[:3, :3])
    assert mask.points().mean(axis=0) == pytest.approx((8, -6, 3), abs=0.3)
    assert volume_ml(mask) == pytest.approx(4 / 3 * np.pi * 1.2**3, rel=0.06)


def test_a_target_halfway_between_the_masks_voxels_keeps_its_volume(region):
    mask = ball((0, 0, 0), 9, Grid((20, 20, 20), (2, 2, 2)))
    assert volumes.mask_on(region, [mask]).sum() == pytest.approx(mask.voxels().sum(), rel=0.07)


def test_a_piece_is_cut_off_by_the_region_or_by_the_scan(region):
    def cut_off(mask, scan):
        return volumes.mask_from(volumes.mask_on(region, [mask]), region.affine, scan, (0, 0, 0))[1]

    assert cut_off(ball((28, 0, 0), 9), scan_on())
    assert cut_off(ball((0, 0, 0), 9), scan_on(shape=(16, 80, 80)))
    assert not cut_off(ball((0, 0, 0), 9), scan_on())


def test_an_empty_answer_is_no_mask_and_a_broken_one_is_refused(region):
    rest = region.affine, scan_on(), (0, 0, 0)
    assert volumes.mask_from(np.full((32,) * 3, 0.4), *rest) == (None, False)
    with pytest.raises(NotScored, match="not finite"):
        volumes.mask_from(np.full((32,) * 3, np.nan), *rest)
