"""Measurement groups in structured reports."""

import json
import subprocess

import numpy as np
import pytest
from pydicom import dcmread
from pydicom.data import get_testdata_file

from gateway.routing import lesions
from tests.drawings import (
    CATALOGUE,
    CYST,
    LONG_AXIS,
    SHORT_AXIS,
    TISSUE,
    blank_ct,
    cite,
    content,
    find,
    group,
    in_space,
    item,
    number,
    ohif,
    report,
    ring,
    said,
    scoord,
    scoord3d,
    segmentation,
    sizes,
)
from tests.scans import enhanced, study_at, study_of
from tests.servers.process import program

LENGTH, AREA = ("G-D7FE", "SRT", "Length"), ("G-A166", "SRT", "Area")
# On pixels that are 0.5 mm wide and 2 mm high: 30 by 40 mm.
LINE, MIDDLE = [(10.5, 10.5), (70.5, 30.5)], (40.5, 20.5)
CROSSWISE = [(56.5, 17.5), (24.5, 23.5)]


@pytest.fixture(scope="module")
def image():
    return blank_ct((1, 48, 96), (1, 2, 0.5), (20, -35, 10))[0]


def at(image, pixels):
    return in_space(image, np.subtract(pixels, 0.5))


@pytest.mark.parametrize("in_3d", [False, True])
@pytest.mark.parametrize(
    ("kind", "points", "size"),
    [
        ("POINT", [MIDDLE], None),
        ("MULTIPOINT", [*LINE, MIDDLE], None),
        ("POLYLINE", LINE, 50),
        ("CIRCLE", [MIDDLE, (52.5, 24.5)], 20),
        # The axis with fewer pixels is the longer.
        ("ELLIPSE", np.add(MIDDLE, [(-20, 0), (20, 0), (0, -8), (0, 8)]), 32),
        ("POLYLINE", ring(MIDDLE, (36, 5))[[*range(90), 0]], 36),
        ("POLYLINE", np.add(MIDDLE, [(-9, -9), (9, -9), (-9, 9), (9, 9)]), None),
    ],
)
def test_shapes_on_an_oblique_image_with_oblong_pixels(tmp_path, image, kind, points, size, in_3d):
    shape = scoord3d(image, kind, at(image, points)) if in_3d else scoord(image, kind, points)
    found = find(tmp_path, image, report(image, group(shape)))
    (mark,) = found.marks
    assert mark.length_mm == size
    assert np.mean(mark.points, axis=0) == pytest.approx(at(image, MIDDLE)[0], abs=0.002)
    assert ("is the width of" in said(found)) == (size not in (None, 50))


def test_a_lesion_in_three_dimensions_gives_its_longest_axis(tmp_path):
    slices = blank_ct()
    axes = [(-4, 0, 0), (4, 0, 0), (0, -9, 0), (0, 9, 0), (0, 0, -6), (0, 0, 6)]
    ellipsoid = group(scoord3d(slices[0], "ELLIPSOID", axes))
    rings = (scoord(slices[n], "CIRCLE", [(9, 9), (9, 9 + r)]) for n, r in enumerate((4, 7, 5)))
    assert sizes(find(tmp_path, *slices, report(slices[0], ellipsoid, group(*rings)))) == [18, 14]


def test_ohifs_tools(tmp_path, image):
    def read(*groups):
        return find(tmp_path, image, report(image, *groups))

    line, crosswise = (scoord(image, "POLYLINE", points) for points in (LINE, CROSSWISE))
    axes = number(SHORT_AXIS, 20, crosswise), number(("G-A185", "SRT", "Long Axis"), 50, line)
    kidney = ohif("Length", None, number(LENGTH, 110, line))
    found = read(kidney, ohif("Bidirectional", "Renal mass", *axes))
    assert sizes(found) == [50] and "passed over: a mark with no label" in said(found)
    assert np.array(found.marks[0].points) == pytest.approx(at(image, LINE), abs=0.002)

    freehand = number(AREA, 300, scoord(image, "POLYLINE", ring(MIDDLE, (36, 5))[:50]), unit="mm2")
    assert sizes(read(ohif("PlanarFreehandROI", "Renal mass", freehand))) == [36]

    comment = content("TEXT", ("121106", "DCM", "Comment"), TextValue="Renal mass")
    dragged = scoord(image, "POINT", [(3, 3)], name=("TextPosition", "99CS3D", "Text Position"))
    arrow = number(("111010", "DCM", "Center"), None, scoord(image, "POINT", LINE))
    (mark,) = read(ohif("ArrowAnnotate", None, dragged, arrow, comment)).marks
    assert np.array(mark.points) == pytest.approx(at(image, LINE[0]), abs=0.002)


def test_a_short_axis_or_the_length_of_a_curve_is_no_size(tmp_path, image):
    short = group(number(SHORT_AXIS, 20, scoord(image, "POLYLINE", CROSSWISE)))
    curve = group(number(LENGTH, 90, scoord(image, "POLYLINE", [*LINE, (10, 40)])))
    found = find(tmp_path, image, report(image, short, curve))
    assert sizes(found) == [] and "(short axis)" in said(found) and "open line" in said(found)


def test_items_by_reference(tmp_path, image):
    source = content("IMAGE", None, ReferencedSOPSequence=[cite(image)])
    line = scoord(image, "POLYLINE", LINE)
    line.ContentSequence = [item(ReferencedContentItemIdentifier=[1, 1, 1, 5])]
    length = number(LONG_AXIS, 5.1, item(ReferencedContentItemIdentifier=[1, 1, 1, 6]), unit="cm")
    (mark,) = find(tmp_path, image, report(image, group(source, line, length))).marks
    assert mark.length_mm == 51
    assert np.array(mark.points) == pytest.approx(at(image, LINE), abs=0.002)


def test_a_frame_of_a_multi_frame_image(tmp_path):
    slices = blank_ct((3, 32, 80))
    image = enhanced(slices)
    (mark,) = find(tmp_path, image, report(image, group(scoord(image, "POINT", [MIDDLE], 2)))).marks
    assert mark.points == (tuple(at(slices[1], MIDDLE)[0]),)


def test_no_place_or_millimetres_are_invented(tmp_path):
    (image,) = blank_ct((1, 48, 96))
    written = report(image, group(number(LENGTH, 63, scoord(image, "POLYLINE", LINE))))

    def outcome(*images):
        found = find(tmp_path, *images, written)
        assert not found.marks[0].points
        return sizes(found), list(found.series.values()), said(found).rpartition(": ")[2]

    assert outcome() == ([63], [None], "its image has not arrived")
    image.ImageType = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
    assert outcome(image) == ([63], [], "it is on a localizer")
    del image.ImagePositionPatient
    assert outcome(image) == ([63], [], "its image has no position")
    del image.PixelSpacing
    assert outcome(image) == ([], [], "its image has no pixel spacing")


def test_one_malformed_group_costs_no_other(tmp_path, image):
    broken, whole = (group(scoord(image, kind, LINE)) for kind in ("ELLIPSE", "POLYLINE"))
    found = find(tmp_path, image, report(image, broken, whole))
    assert sizes(found) == [50] and "cannot be placed: it is malformed" in said(found)


def test_a_report_by_dcmqi_as_slicer_writes_it_says_what_a_segment_is(tmp_path):
    slices = blank_ct((4, 32, 32))
    voxels = np.zeros((2, 4, 32, 32), bool)
    voxels[0, 1:3, 2:6, 2:7] = voxels[1, 1:3, 10:30, 10:30] = True
    seg = segmentation(slices, (TISSUE, "Segment_1", voxels[0]), (TISSUE, "Segment_2", voxels[1]))
    study_of(tmp_path / "in", [*slices, seg])

    def code(value, meaning, scheme="SCT"):
        return {"CodeValue": value, "CodingSchemeDesignator": scheme, "CodeMeaning": meaning}

    volume = {
        "value": "1",
        "quantity": code("118565006", "Volume"),
        "units": code("ml", "ml", "UCUM"),
    }
    groups = [
        {
            "TrackingIdentifier": f"Segment_{n}",
            "ReferencedSegment": n,
            "SourceSeriesForImageSegmentation": slices[0].SeriesInstanceUID,
            "segmentationSOPInstanceUID": seg.SOPInstanceUID,
            "Finding": finding,
            "FindingSite": code("64033007", "Kidney"),
            "measurementItems": [volume],
        }
        for n, finding in enumerate([code("4147007", "Mass"), code(CYST.value, "Cyst")], start=1)
    ]
    described = {
        "compositeContext": [f"{seg.SOPInstanceUID}.dcm"],
        "imageLibrary": [f"{one.SOPInstanceUID}.dcm" for one in slices],
        "observerContext": {"ObserverType": "PERSON", "PersonObserverName": "Reader^One"},
        "Measurements": groups,
    }
    (tmp_path / "sr.json").write_text(json.dumps(described))
    options = ["--inputImageLibraryDirectory", "in", "--inputCompositeContextDirectory", "in"]
    options += ["--inputMetadata", "sr.json", "--outputDICOM", "sr.dcm"]
    subprocess.run([program("tid1500writer"), *options], cwd=tmp_path, check=True)
    written = dcmread(tmp_path / "sr.dcm")
    assert sizes(find(tmp_path, *slices, seg)) == []
    found = find(tmp_path, *slices, seg, written)
    assert (sizes(found), len(found.marks)) == ([5], 1) and '"Cyst"' in said(found)
    assert "its SEG is absent" in said(find(tmp_path, *slices, written))


def test_the_real_line_alone_and_with_the_real_outline_is_one_tumour(shared):
    folder = shared / "studies/ct-kidney-KiTS-00000"
    expected = json.loads((folder / "expected.json").read_text())
    for paths in ([folder / "arterial", folder / "tumour-length-sr.dcm"], [folder]):
        found = lesions.find(study_at(*paths), "kidney", CATALOGUE)
        (mark,) = found.marks
        assert (sizes(found), found.sides) == ([expected["longest_axial_diameter_mm"]], {"right"})
        assert np.array(mark.points) == pytest.approx(
            np.array(expected["long_axis_lps_mm"]), abs=0.01
        )


def test_pydicoms_reports_hold_no_lesion(tmp_path):
    plain, drawn = (dcmread(get_testdata_file(name)) for name in ("reportsi.dcm", "test-SR.dcm"))
    assert find(tmp_path, plain) == lesions.Lesions()
    found = find(tmp_path, drawn)
    assert not found.marks and "in no TID 1500 measurement group" in said(found)
