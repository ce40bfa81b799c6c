"""Graphics in presentation states, and the texts that label them."""

import json
import subprocess

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from pydicom import dcmread, uid

from gateway.dicom import presentations
from gateway.routing import lesions
from tests.drawings import (
    CATALOGUE,
    annotation,
    blank_ct,
    caption,
    compound,
    find,
    graphic,
    in_space,
    item,
    presentation,
    ring,
    said,
    sizes,
)
from tests.scans import enhanced, study_at
from tests.servers.process import program
from tests.ward import encoded

TUMOUR = "Renal tumour"
# 30 by 40 pixels of 1 mm: 50 mm.
LINE = [(20.5, 30.5), (50.5, 70.5)]
MIDDLE, TIP = (35.5, 50.5), LINE[0]
TURNS = [(rotation, flip) for rotation in (0, 90, 180, 270) for flip in "NY"]


@pytest.fixture(scope="module")
def image():
    return blank_ct((1, 160, 200))[0]


def drawn(folder, image, *parts, **options):
    return find(folder, image, presentation([image], annotation(image, *parts), **options))


def lies_at(mark, image, pixel):
    expected = in_space(image, np.subtract(pixel, 0.5))[0]
    return np.mean(mark.points, axis=0) == pytest.approx(expected, abs=0.01)


def test_the_real_line_is_labelled_by_its_state_and_is_the_nodule_of_the_real_sr(shared):
    folder = shared / "studies/ct-chest-LIDC-IDRI-0001"
    expected = json.loads((folder / "expected.json").read_text())
    found = lesions.find(study_at(folder), "lung", CATALOGUE)
    (mark,) = found.marks
    assert (mark.length_mm, mark.side) == (expected["longest_axial_diameter_mm"], "left")
    assert np.array(mark.points) == pytest.approx(np.array(expected["long_axis_lps_mm"]), abs=0.01)
    assert not found.notes


@pytest.mark.parametrize(
    ("parts", "size", "at"),
    [
        ([graphic("POINT", [MIDDLE])], None, MIDDLE),
        ([graphic("POLYLINE", LINE)], 50, MIDDLE),
        ([graphic("POLYLINE", [LINE[0], MIDDLE, LINE[1]])], 50, MIDDLE),
        ([graphic("CIRCLE", [MIDDLE, (41.5, 58.5)])], 20, MIDDLE),
        ([graphic("ELLIPSE", [(43.5, 44.5), (27.5, 56.5), *LINE])], 50, MIDDLE),
        ([graphic("POLYLINE", ring(MIDDLE, (12, 7))[[*range(90), 0]])], 24, MIDDLE),
        ([graphic("INTERPOLATED", ring(MIDDLE, (12, 7))[:-3])], 24, MIDDLE),
        ([compound("RULER", LINE)], 50, MIDDLE),
        ([compound("ELLIPSE", LINE)], 40, MIDDLE),
        ([compound("RECTANGLE", LINE)], None, MIDDLE),
        ([compound("CROSSHAIR", [MIDDLE])], None, MIDDLE),
        # A quarter turn counterclockwise takes what is below the pivot to its right.
        ([compound("RULER", LINE, RotationAngle=90, RotationPoint=list(TIP))], 50, (40.5, 15.5)),
        (
            [compound("ARROW", LINE), graphic("POLYLINE", LINE, CompoundGraphicInstanceID=1)],
            None,
            TIP,
        ),
        ([graphic("POLYLINE", LINE), graphic("POLYLINE", [(21, 36), TIP, (26, 32)])], None, TIP),
        ([graphic("POLYLINE", [LINE[1], TIP, (21, 36), TIP, (26, 32)])], None, TIP),
        (
            [
                graphic("POLYLINE", LINE),
                *(graphic("POLYLINE", [TIP, p]) for p in [(21, 36), (26, 32)]),
            ],
            None,
            TIP,
        ),
        (
            [
                graphic("POLYLINE", LINE),
                *(graphic("POLYLINE", np.add(end, [(-4, 3), (4, -3)])) for end in LINE),
            ],
            50,
            MIDDLE,
        ),
        (
            [graphic("POLYLINE", [(43.5, 44.5), (27.5, 56.5)]), graphic("POLYLINE", LINE)],
            50,
            MIDDLE,
        ),
    ],
)
def test_shapes(tmp_path, image, parts, size, at):
    (mark,) = drawn(tmp_path, image, *parts, caption(TUMOUR, (45, 50))).marks
    assert mark.length_mm == size and lies_at(mark, image, at)


@pytest.mark.parametrize("sop_class", presentations.SOP_CLASSES)
def test_of_weasiss_rulers_in_one_layer_only_the_one_that_a_text_points_at_counts(
    tmp_path, image, sop_class
):
    pointer = caption(TUMOUR, (150, 20), AnchorPoint=list(MIDDLE), AnchorPointVisibility="Y")
    parts = [
        graphic("POLYLINE", [(120, 20), (120, 130)]),
        caption("Length: 110.0 mm", (122, 75)),
        graphic("POLYLINE", LINE),
        caption("Length: 50.0 mm", (52, 70)),
        pointer,
    ]
    state = presentation([image], annotation(None, *parts), SOPClassUID=sop_class)
    found = find(tmp_path, image, state)
    assert sizes(found) == [50] and "passed over: a mark with no label" in said(found)


def test_a_text_that_points_at_no_graphic_is_a_point_itself(tmp_path, image):
    pointer = caption(TUMOUR, (40, 50), AnchorPoint=[150, 20], AnchorPointVisibility="Y")
    (mark,) = drawn(tmp_path, image, graphic("POLYLINE", LINE), pointer).marks
    assert mark.length_mm is None and lies_at(mark, image, (150, 20))


@pytest.mark.parametrize("link", ["GraphicGroupID", "CompoundGraphicInstanceID"])
def test_a_link_outranks_nearness(tmp_path, image, link):
    far = graphic("POLYLINE", [(150, 20), (150, 45)], **{link: 7})
    text = caption(TUMOUR, MIDDLE, **{link: 7})
    assert sizes(drawn(tmp_path, image, graphic("POLYLINE", LINE), far, text)) == [25]


def test_a_text_in_an_item_of_its_own_and_a_layers_name_label_a_graphic(tmp_path, image):
    line = annotation(image, graphic("POLYLINE", LINE), layer="A")
    other = annotation(image, graphic("POLYLINE", [(150, 20), (150, 130)]))
    text = annotation(image, caption("Kidney mass 5.0 x 3.1 cm", (52, 70)))
    assert sizes(find(tmp_path, image, presentation([image], line, other, text))) == [50]
    layers = [item(GraphicLayer="A", GraphicLayerDescription=TUMOUR)]
    state = presentation([image], line, other, GraphicLayerSequence=layers)
    assert sizes(find(tmp_path, image, state)) == [50]
    state = presentation([image], line, other, ContentDescription=TUMOUR)
    assert sizes(find(tmp_path, image, state)) == []


@pytest.mark.parametrize(
    ("parts", "options", "why"),
    [
        (
            [graphic("POLYLINE", LINE), graphic("POLYLINE", np.add(LINE, (20, 0)))],
            {},
            "no one graphic",
        ),
        ([graphic("POLYLINE", [*LINE, (90, 30)])], {}, "an open line"),
        ([graphic("POLYLINE", [(20, 30), (260, 70)])], {}, "outside its image"),
        ([graphic("POLYLINE", LINE, "MATRIX")], {}, "its units are MATRIX"),
        ([graphic("CIRCLE", [MIDDLE])], {}, "malformed"),
        ([graphic("POINT", [(np.nan, 3)])], {}, "malformed"),
        ([compound("INFINITELINE", LINE)], {}, "marks no place"),
        (
            [graphic("POINT", [(0.2, 0.3)], "DISPLAY")],
            {"DisplayedAreaSelectionSequence": None},
            "no one displayed area",
        ),
        ([graphic("POINT", [(0.2, 0.3)], "DISPLAY")], {"ImageRotation": 45}, "by 45 degrees"),
        *(
            (
                [graphic("POINT", [(0.2, 0.3)], "DISPLAY")],
                {"ImageRotation": 90, "area": (corner, (100, 100))},
                "does not agree with its rotation",
            )
            for corner in [(1, 1), (9, 9)]
        ),
        (
            [graphic("POLYLINE", LINE)],
            {"SOPClassUID": uid.GrayscalePlanarMPRVolumetricPresentationStateStorage},
            "on a rendered view",
        ),
    ],
)
def test_what_cannot_be_placed_says_why(tmp_path, image, parts, options, why):
    found = drawn(tmp_path, image, *parts, caption(TUMOUR, (42, 50)), **options)
    assert not any(mark.points or mark.length_mm for mark in found.marks) and why in said(found)


def test_a_line_whose_text_gives_another_length_may_be_a_pointer(tmp_path, image):
    found = drawn(tmp_path, image, graphic("POLYLINE", LINE), caption(f"{TUMOUR} 18 mm", MIDDLE))
    assert sizes(found) == [] and "does not agree with its 50 mm" in said(found)


def test_a_graphic_needs_one_image_or_frame(tmp_path):
    slices = blank_ct((3, 80, 80))
    image, parts = enhanced(slices), (graphic("POLYLINE", LINE), caption(TUMOUR, MIDDLE))
    (mark,) = find(tmp_path, image, presentation([image], annotation(image, *parts, frame=3))).marks
    assert lies_at(mark, slices[2], MIDDLE)
    assert "names no one frame" in said(drawn(tmp_path, image, *parts))
    nowhere = presentation(slices, annotation(slices[0], *parts))
    nowhere.GraphicAnnotationSequence[0].ReferencedImageSequence[0].ReferencedSOPInstanceUID = ""
    assert "names no image" in said(find(tmp_path, *slices, nowhere))
    everywhere = presentation(slices, annotation(None, *parts))
    assert "on 3 images at once" in said(find(tmp_path, *slices, everywhere))


def test_a_real_film_with_no_pixel_spacing_gives_no_millimetres(shared, tmp_path):
    film = dcmread(shared / "studies/mg-CBIS-DDSM-P_00820/LEFT_CC.dcm")
    parts = graphic("POLYLINE", LINE), caption("Left breast mass 50 mm", MIDDLE)
    found = find(tmp_path, film, presentation([film], annotation(film, *parts)), organ="breast")
    (mark,) = found.marks
    assert (mark.points, mark.length_mm, mark.side, found.series) == ((), None, "left", {})
    assert "no pixel spacing" in said(found)


@pytest.mark.parametrize(("rotation", "flip"), TURNS)
def test_display_units_find_the_pixel_that_dcmtk_shows_there(tmp_path, rotation, flip):
    (image,) = blank_ct((1, 20, 30))
    pixels = np.zeros((20, 30), np.uint16)
    pixels[4, 7] = 4000
    image.PixelData = pixels.tobytes()
    turned = {"ImageRotation": rotation, "ImageHorizontalFlip": flip}
    paths = [tmp_path / name for name in ("state.dcm", "image.dcm", "shown.pgm")]
    for path, dataset in zip(paths, (presentation([image], **turned), image), strict=False):
        path.write_bytes(encoded(dataset))
    subprocess.run([program("dcmp2pgm"), "-q", "-p", *paths], check=True)
    shown = np.asarray(Image.open(paths[2]))
    at = (np.argwhere(shown == shown.max()).mean(axis=0) + 0.5) / shown.shape
    point = graphic("POINT", [at[::-1]], "DISPLAY")
    (mark,) = drawn(tmp_path, image, point, ContentDescription=TUMOUR, **turned).marks
    assert lies_at(mark, image, (7.5, 4.5))


@settings(max_examples=24)
@given(turn=st.sampled_from(TURNS), seed=st.integers(0, 2**32 - 1))
def test_display_units_in_any_displayed_area_of_any_plane(tmp_path_factory, turn, seed):
    rng = np.random.default_rng(seed)
    spacing = [1, *rng.uniform(0.4, 2, 2).round(3).tolist()]
    (image,) = blank_ct((1, 20, 30), spacing, rng.uniform(-180, 180, 3))
    (left, top), (right, bottom) = rng.integers(0, 8, 2), rng.integers(12, 20, 2)
    # Each displayed pixel holds the column and row that it came from.
    shown = np.rot90(np.indices((30, 20)).T[top:bottom, left:right], -turn[0] // 90)
    shown = shown[:, ::-1] if turn[1] == "Y" else shown
    ends = rng.integers(0, shown.shape[:2], (2, 2))
    state = {
        "ImageRotation": turn[0],
        "ImageHorizontalFlip": turn[1],
        "area": [(corner + 1).tolist() for corner in (shown[0, 0], shown[-1, -1])],
        "ContentDescription": TUMOUR,
    }
    line = graphic("POLYLINE", ((ends + 0.5) / shown.shape[:2])[:, ::-1], "DISPLAY")
    (mark,) = drawn(tmp_path_factory.mktemp("pr"), image, line, **state).marks
    expected = in_space(image, shown[tuple(ends.T)])
    assert np.array(mark.points)[[0, -1]] == pytest.approx(expected, abs=0.002)
    assert (mark.length_mm or 0) == pytest.approx(np.linalg.norm(np.subtract(*expected)), abs=0.01)
