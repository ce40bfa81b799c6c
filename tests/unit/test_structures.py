"""Contours to voxels, and RT structure sets."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmread, uid
from pydicom.data import get_testdata_file

from gateway.routing import lesions
from inference.contours import fill
from inference.measuring import chord, volume_ml
from tests.drawings import (
    CATALOGUE,
    blank_ct,
    contour,
    find,
    in_space,
    painted,
    ring,
    said,
    sizes,
    square,
    structure_set,
)
from tests.scans import enhanced, study_at, study_of

SEEDS = st.integers(0, 2**32 - 1)
GTV = ("GTV kidney", "GTV")


@pytest.fixture(scope="module")
def ct():
    return blank_ct()


def column(slices, pixels, **options):
    return [contour(one, pixels, **options) for one in slices]


@settings(max_examples=60)
@given(SEEDS)
def test_a_polygon_is_filled_where_it_winds_an_odd_number_of_times(seed):
    rng = np.random.default_rng(seed)
    polygon = rng.integers(0, 23, (rng.integers(3, 12), 2)) + rng.uniform(0.05, 0.95, 2)
    polygon += rng.uniform(-0.02, 0.02, polygon.shape)
    rays = (polygon @ (1, 1j)) - (np.indices((25, 25)).T @ (1, 1j)).T[..., None]
    winding = np.rint(np.angle(np.roll(rays, -1, axis=-1) / rays).sum(axis=-1) / (2 * np.pi))
    assert np.array_equal(fill([polygon], (25, 25)), winding % 2 == 1)


@settings(max_examples=40)
@given(SEEDS)
def test_a_triangle_through_pixel_centres_has_the_count_of_picks_theorem(seed):
    corners = np.random.default_rng(seed).integers(1, 30, (3, 2))
    sides = corners - np.roll(corners, 1, axis=0)
    area = abs(sides[0, 0] * sides[1, 1] - sides[0, 1] * sides[1, 0]) / 2
    expected = area + np.gcd(*sides.T).sum() / 2 + 1
    assert fill([corners + 0.004], (32, 32)).sum() == expected


@settings(max_examples=10)
@given(SEEDS)
def test_the_chord_of_a_finely_drawn_ellipse_is_its_major_axis(seed):
    rng = np.random.default_rng(seed)
    radii, axes = rng.uniform(3, 60, 2), np.linalg.qr(rng.normal(size=(3, 3)))[0][:2]
    first, last = chord(ring((7, 9), radii, 20_000) @ axes)
    assert np.linalg.norm(first - last) == pytest.approx(2 * radii.max(), abs=0.005)


@settings(max_examples=8)
@given(seed=SEEDS)
def test_an_ellipsoid_comes_back_on_oblique_tilted_and_oblong_pixels(tmp_path_factory, seed):
    rng = np.random.default_rng(seed)
    spacing = rng.uniform((1, 0.5, 0.5), (5, 1.5, 1.5)).round(2).tolist()
    slices = blank_ct((7, 30, 34), spacing, rng.uniform(-180, 180, 3), rng.choice([0, 0.8]))
    centre, radii = rng.uniform(13, 16, 2), rng.uniform(6, 12, 2)
    scales = np.sqrt((1 - ((np.arange(7) - 3) / 2.5) ** 2).clip(0))
    drawn = [
        contour(slices[n], ring(centre, radii * scales[n], 120), cited=seed % 2)
        for n in rng.permutation([1, 2, 3, 4, 5])
    ]
    found = find(tmp_path_factory.mktemp("rt"), *slices, structure_set(slices, (*GTV, drawn)))
    reach = np.linalg.norm((np.indices((34, 30)).T - centre) / radii, axis=-1)
    beyond = reach - scales[:, None, None]
    sure = (np.abs(beyond) > 0.004) & (scales[:, None, None] > 0)
    voxels = painted(found, slices)
    assert np.array_equal(voxels[sure], (beyond < 0)[sure]) and not voxels[[0, 6]].any()
    assert volume_ml(found.outlines[0].mask) == pytest.approx(
        voxels.sum() * np.prod(spacing) / 1000, abs=1e-3
    )


OUTER, INNER = square(10, 10, 20), square(15, 15, 8)
KEYHOLE = [*OUTER, OUTER[0], INNER[0], *INNER[::-1]]


@pytest.mark.parametrize(
    ("shapes", "kind", "pixels"),
    [
        ([INNER, OUTER], "CLOSED_PLANAR", 400 - 64),
        ([OUTER, INNER], "CLOSEDPLANAR_XOR", 400 - 64),
        ([KEYHOLE], "CLOSED_PLANAR", 400 - 64),
        ([square(17, 17, 4), OUTER, INNER], "CLOSED_PLANAR", 400 - 64 + 16),
        ([OUTER, square(20, 20, 20)], "CLOSED_PLANAR", 800 - 100),
        ([OUTER, square(20, 20, 20)], "CLOSEDPLANAR_XOR", 800 - 200),
        ([OUTER, OUTER[::-1], INNER], "CLOSED_PLANAR", 400 - 64),
    ],
    ids=["hole", "xor", "keyhole", "island", "overlap", "xor overlap", "written twice"],
)
def test_holes(tmp_path, ct, shapes, kind, pixels):
    drawn = [one for shape in shapes for one in column(ct[3:6], shape, kind=kind)]
    found = find(tmp_path, *ct, structure_set(ct, (*GTV, drawn)))
    assert painted(found, ct).sum(axis=(1, 2)).tolist() == [0] * 3 + [pixels] * 3 + [0] * 6


@pytest.mark.parametrize(
    ("name", "kind", "counts"),
    [
        ("GTV", "GTV", True),
        ("GTVp_1", "", True),
        ("GTV-1", "", True),
        ("Volume1", "GTV", True),
        ("Tumor", "", True),
        ("Lung_GTV_RUL", "GTV", True),
        ("Non-calcified lung nodule", "", True),
        ("Tumour", "CTV", False),
        ("Tumour", "PTV", False),
        ("Tumour", "ORGAN", False),
        ("Lung_R", "", False),
        ("PTV_tumour", "", False),
        ("Lungs-GTV", "", False),
        ("Lung_L minus GTV", "", False),
        ("GTV+5mm", "GTV", False),
        ("GTV_ring", "", False),
        ("GTVn", "GTV", False),
        ("GTV_Esophagus", "GTV", False),
        ("Tumour bed", "GTV", False),
    ],
)
def test_only_a_gross_tumour_counts_and_the_rest_is_named(tmp_path, name, kind, counts):
    slices = blank_ct((3, 32, 32), BodyPartExamined="CHEST")
    drawn = structure_set(slices, (name, kind, column(slices[1:2], INNER)))
    found = find(tmp_path, *slices, drawn, organ="lung")
    assert sizes(found) == ([9.9] if counts else [])
    assert (f'"{name}"' in said(found)) != counts


def test_a_bare_gtv_belongs_to_the_organ_that_it_lies_in_and_not_to_one_at_risk(tmp_path, ct):
    kidney = ("Kidney_R", "ORGAN", column(ct[1:11], ring((16, 30), 12)))

    def found(at):
        tumour = ("GTV", "GTV", column(ct[4:7], square(*at, 8)))
        return find(tmp_path, *ct, structure_set(ct, kidney, tumour))

    assert sizes(found((22, 26))) == [9.9]
    assert sizes(found((45, 26))) == []
    assert 'kidney lesion: "GTV", "Kidney_R" (ORGAN)' in said(found((45, 26)))


def test_skipped_slices_are_interpolated_and_a_wide_gap_parts_two_lesions(tmp_path, ct):
    cone = [contour(ct[n], ring((30.3, 30.4), 6 + 2 * n)) for n in (0, 2, 4, 6)]
    found = find(tmp_path, *ct, structure_set(ct, (*GTV, cone)))
    areas = painted(found, ct).sum(axis=(1, 2))
    assert areas[:7] == pytest.approx(np.pi * (6 + 2 * np.arange(7)) ** 2, rel=0.05)
    assert len(found.outlines) == 1 and "skips 3 of its slices" in said(found)

    apart = column(ct[:3], OUTER) + column(ct[7:10], INNER)
    found = find(tmp_path, *ct, structure_set(ct, (*GTV, apart)))
    assert sorted(volume_ml(o.mask) for o in found.outlines) == [0.384, 2.4] and not found.notes


@pytest.mark.parametrize("arrived", [[], [0, 1, 2, 3], [2, 3, 5, 6, 7]])
def test_until_their_images_come_contours_give_a_length_and_no_volume(tmp_path, ct, arrived):
    drawn = column(ct[2:7], ring((20, 20), 10)) + column(ct[3:5], ring((50, 50), 4))
    found = find(tmp_path, *(ct[n] for n in arrived), structure_set(ct, (*GTV, drawn)))
    assert (sizes(found), found.outlines, set(found.series.values())) == ([20, 8], [], {None})
    assert "no volume: its images have not all arrived" in said(found)


def test_contours_across_or_between_the_slices_are_not_forced_onto_them(tmp_path, ct):
    for planes in (blank_ct(turn=(30, 0, 0)), blank_ct(spacing=(1, 1, 1))):
        drawn = column(planes[4:8], ring((30, 30), 10), cited=False)
        found = find(tmp_path, *ct, structure_set(ct, (*GTV, drawn)))
        assert (sizes(found), found.outlines) == ([20], [])
        assert list(found.series.values()) == [ct[0].SeriesInstanceUID]


def test_contours_in_another_frame_of_reference_get_no_voxels_here(tmp_path, ct):
    other = blank_ct(StudyInstanceUID=ct[0].StudyInstanceUID)
    found = find(tmp_path, *ct, structure_set(other, (*GTV, column(other[4:8], OUTER))))
    assert not found.outlines
    assert found.origin(found.marks[0]).frame_of_reference == other[0].FrameOfReferenceUID


def test_a_point_is_a_mark_and_an_open_contour_is_named(tmp_path, ct):
    point = ("Renal mass", "MARKER", [contour(ct[5], (12, 40), "POINT")])
    stroke = ("Renal tumour", "", [contour(ct[5], OUTER, "OPEN_PLANAR")])
    found = find(tmp_path, *ct, structure_set(ct, point, stroke, (*GTV, [])))
    (mark,) = found.marks
    assert (mark.points, mark.length_mm) == ((tuple(in_space(ct[5], (12, 40))[0]),), None)
    assert "has open contours" in said(found) and "is empty" in said(found)


@pytest.mark.filterwarnings("ignore:The value for the data element")
@pytest.mark.parametrize(
    "syntax",
    [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian],
)
def test_a_contour_of_over_64_kb_on_a_multi_frame_image(tmp_path, ct, syntax):
    image = enhanced(ct)
    fine = np.concatenate([np.linspace(OUTER[n - 1], OUTER[n], 1200) for n in range(4)])
    drawn = [contour(ct[n], fine, frame=n + 1) for n in (4, 5)]
    for one in drawn:
        one.ContourImageSequence[0].ReferencedSOPInstanceUID = image.SOPInstanceUID
    written = structure_set(ct, (*GTV, drawn))
    written.file_meta.TransferSyntaxUID = syntax
    found = find(tmp_path, image, written)
    assert painted(found, ct).sum() == 800
    assert found.origin(found.outlines[0]).images == {f"{image.SOPInstanceUID}#{n}" for n in (5, 6)}


def test_pydicoms_structure_set_has_no_tumour_until_its_body_is_renamed(tmp_path):
    written = dcmread(get_testdata_file("rtstruct.dcm"), force=True)
    written.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    assert '"Isocenter 2" (ISOCENTER), "patient" (EXTERNAL)' in said(find(tmp_path, written))
    written.StructureSetROISequence[0].ROIName = "Renal tumour"
    written.RTROIObservationsSequence[0].RTROIInterpretedType = "GTV"
    # The diagonal of 400 by 300 mm.
    assert sizes(find(tmp_path, written)) == [500]


def test_a_real_readers_contours_give_the_voxels_that_simpleitk_fills(shared, tmp_path):
    folder = shared / "studies/ct-chest-LIDC-IDRI-0001"
    images = {i.header.sop_uid: i for i in study_at(folder / "ct").images}
    nodules = ElementTree.parse(folder / "readers.xml").iterfind(".//{*}unblindedReadNodule")
    rois = max(nodules, key=lambda n: len(n.findall(".//{*}edgeMap"))).findall("{*}roi")
    slices, drawn, pixels = [], [], 0
    for roi in rois:
        slices.append(images[roi.findtext("{*}imageSOP_UID")].attributes())
        edge = [
            [int(e.findtext(f"{{*}}{a}Coord")) for a in "xy"] for e in roi.findall("{*}edgeMap")
        ]
        drawn.append(contour(slices[-1], edge))
        plane = np.zeros((512, 512), np.uint8)
        plane[tuple(np.transpose(edge)[::-1])] = 1
        filled = sitk.BinaryFillhole(sitk.GetImageFromArray(plane))
        pixels += sitk.GetArrayFromImage(filled).sum()
    study_of(tmp_path, [structure_set(slices, ("GTV", "GTV", drawn))])
    (outline,) = lesions.find(study_at(folder / "ct", tmp_path), "lung", CATALOGUE).outlines
    expected = json.loads((folder / "expected.json").read_text())
    # SimpleITK also fills two pixels in inlets that open diagonally.
    assert (outline.mask.voxels().sum(), outline.side) == (pixels - 2, expected["laterality"])
    assert outline.mask.points().mean(axis=0) == pytest.approx(expected["centroid_lps_mm"], abs=2)
