"""No other lesion, scan or phase stands in for the one that a reader meant."""

import numpy as np
import pytest

from gateway.demo import phantoms, records
from gateway.dicom.images import StudyImages
from gateway.routing import lesions
from gateway.routing.scans import main_scan, marked_scan
from gateway.settings.series import SeriesRule
from inference.geometry import Mask
from inference.measuring import long_axis_mm, volume_ml
from inference.values import Anchor, Evidence, Finding
from tests.drawings import (
    CATALOGUE,
    KIDNEY,
    LONG_AXIS,
    NEOPLASM,
    annotation,
    blank_ct,
    caption,
    cite,
    find,
    graphic,
    group,
    in_space,
    item,
    number,
    presentation,
    report,
    said,
    scoord,
    scoord3d,
    segmentation,
    sizes,
)
from tests.outputs import GRID, Made, edition_of
from tests.scans import PATIENT, SITTING, study_of
from tests.unit.test_corrections import FIRST, LEFT, SECOND, write
from tests.unit.test_summary import pictures
from tests.ward import kidney_record

COUNTS, IN_DOUBT, IS_NONE = ([80, 20], 0), ([20], 1), ([20], 0)
NODULES = (20, 0, 0), (-20, 0, 0)


@pytest.fixture(scope="module")
def ct():
    return blank_ct((6, 64, 64), (5, 4, 4))


def line(ct, label, pixels):
    ends = [(4, 4), (4, 4 + pixels)]
    return report(
        ct[2], group(scoord(ct[2], "POLYLINE", ends), finding=None, site=None, name=label)
    )


def outcome(found):
    return sizes(found), len(found.unmeasured)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("Cystic RCC", COUNTS),
        ("Cystic renal mass", COUNTS),
        ("Renal mass, cystic", COUNTS),
        ("Non-clear cell RCC", COUNTS),
        ("Renal mass with vein thrombus", COUNTS),
        ("Renal mass without nodes", COUNTS),
        ("Renal tumour no. 1", COUNTS),
        ("Right renal mass abutting liver", COUNTS),
        ("Renal mass abutting left lobe of liver", COUNTS),
        ("Cystic renal lesion", IN_DOUBT),
        ("Renal mass or cyst", IN_DOUBT),
        ("Renal lesion without enhancement", IN_DOUBT),
        ("Mass with renal vein thrombus", IN_DOUBT),
        ("Renal/adrenal mass", IN_DOUBT),
        ("Renal cyst", IS_NONE),
        ("Renal vein tumour thrombus", IS_NONE),
        ("Benign renal lesion", IS_NONE),
        ("Liver lesion abutting kidney", IS_NONE),
        ("Renal tumour with 5 mm margin, PTV", IS_NONE),
    ],
)
def test_labels(tmp_path, ct, label, expected):
    assert outcome(find(tmp_path, *ct, line(ct, label, 20), write("SR", ct, SECOND))) == expected


def test_a_doubt_about_a_smaller_lesion_leaves_the_size_known(tmp_path, ct):
    small = line(ct, "Renal mass or cyst", 3)
    assert outcome(find(tmp_path, *ct, small, write("SR", ct, SECOND))) == ([20], 0)


@pytest.mark.parametrize(
    ("label", "expected"),
    [("Cystic renal mass", COUNTS), ("RK with thrombus", IN_DOUBT), ("Cyst", IS_NONE)],
)
def test_the_label_of_a_segment_that_is_coded_as_a_neoplasm(tmp_path, ct, label, expected):
    voxels = np.zeros((6, 64, 64), bool)
    voxels[2, 4:21, 4:17] = True
    seg = segmentation(ct, (NEOPLASM, label, voxels), (KIDNEY, "Kidney", ~voxels))
    assert outcome(find(tmp_path, *ct, seg, write("SR", ct, SECOND))) == expected


def test_a_circle_for_attenuation_gives_a_place_only(tmp_path, ct):
    points = [(4.5, 14.5), (6, 14.5)]
    circle = scoord(ct[2], "CIRCLE", points)
    mean = number(("373098007", "SCT", "Mean"), 80, unit="[hnsf'U]")
    drawn = annotation(ct[2], graphic("CIRCLE", points), caption("Renal mass 80 HU", points[1]))
    for probe in (report(ct[2], group(circle, mean)), presentation(ct, drawn)):
        found = find(tmp_path, *ct, probe)
        assert outcome(found) == ([], 1)
        assert np.array(found.marks[0].points) == pytest.approx(in_space(ct[2], (4, 14)))
        assert outcome(find(tmp_path, *ct, probe, write("SR", ct, (2, 10, 2)))) == ([40], 0)
    stated = report(ct[2], group(circle, mean, number(LONG_AXIS, 12)))
    assert sizes(find(tmp_path, *ct, stated)) == [12]


def test_a_lesion_with_no_side(tmp_path, ct):
    middle = (27, 4, 3)
    right = find(tmp_path, *ct, write("SR", ct, middle, SECOND))
    assert outcome(right.on("right")) == ([60, 20], 0)
    assert "60 mm whose side is not known is taken to be on the right" in said(right.on("right"))
    both = find(tmp_path, *ct, write("SR", ct, middle, SECOND, LEFT))
    for found in (both.on("right"), both.on("left"), right.on("right", bilateral=True)):
        assert outcome(found) == IN_DOUBT and "both sides have a tumour" in said(found)


def test_a_state_that_repeats_nothing_leaves_the_size_unknown(tmp_path, ct):
    def ruler(image, *ends):
        return annotation(image, graphic("POLYLINE", ends), caption("Renal mass", ends[1]))

    large, small = ruler(ct[2], (4, 4), (13, 16)), ruler(ct[4], (8, 40), (11, 44))
    first, added = presentation(ct[2:3], large), presentation(ct, small, time="10")
    assert outcome(find(tmp_path, *ct, first, added)) == IN_DOUBT
    both = presentation(ct, large, small, time="0930")
    assert outcome(find(tmp_path, *ct, first, both, added)) == IS_NONE
    again = presentation(ct, large, small, time="11")
    assert outcome(find(tmp_path, *ct, first, added, again)) == ([60, 20], 0)


def test_an_organ_is_no_warning_and_an_unrelated_ruler_no_revision(ward, ct):
    ward.record(*kidney_record()).receive([*ct, write("SEG", ct, FIRST)]).settle()
    assert "passed over" not in " ".join(ward.result()["basis"]["notes"])
    assert ward.receive([line(ct, "Aorta", 6)]).settle().case["revision"] == 1


def chest(name, spacing=2, **attributes):
    grid = phantoms.Grid((32 // spacing, 64, 96), (spacing, 1, 1))
    voxels = -850 + 880 * sum(grid.ellipsoid(at, (7,) * 3) for at in NODULES)
    own = {"BodyPartExamined": "CHEST", "FrameOfReferenceUID": "2.25.2", "SeriesDescription": name}
    own |= {"AcquisitionNumber": 1, "AcquisitionTime": "090000"}
    return phantoms.Phantom(grid, phantoms.ct_series(voxels, grid, PATIENT | own | attributes))


def test_a_nodule_marked_again_on_thick_slices_keeps_its_result(ward):
    thin, thick = chest("thin"), chest("thick", 8)
    ward.record(records.patient("P1", "male", "1950-01-01"))
    ward.receive([*thin.slices, *thick.slices, phantoms.mark(thin, NODULES[0])]).settle()
    again = phantoms.mark(thick, NODULES[0])
    again.ContentDate = "20990101"
    assert ward.receive([again]).settle().case["revision"] == 1
    found = ward.receive([phantoms.mark(thick, NODULES[1])]).settle().result()["findings"]
    assert [finding["long_axis_mm"] for finding in found] == pytest.approx([14, 14], abs=1.5)


@pytest.mark.parametrize(
    ("differs", "count", "note"),
    [
        ({"ConvolutionKernel": "B30"}, 2, "another reconstruction"),
        ({"AcquisitionNumber": 2}, 1, "on another scan"),
        ({"AcquisitionTime": "090030"}, 1, "on another scan"),
        ({"FrameOfReferenceUID": "2.25.9"}, 1, "on another scan"),
    ],
)
def test_a_mark_moves_only_within_its_acquisition(tmp_path, differs, count, note):
    both = chest("sharp"), chest("soft", **differs)
    study = study_of(
        tmp_path, [*both[0].slices, *both[1].slices, *map(phantoms.mark, both, NODULES)]
    )
    _, marks, notes = marked_scan(study, lesions.find(study, "lung", CATALOGUE))
    assert len(marks) == count and note in notes[-1]


@pytest.mark.parametrize(
    ("by", "volume"),
    [("model", "1 of 2"), ("model", "2 of 2"), ("evidence", "2 of 2"), ("contrast", "1 of 2")],
)
def test_the_key_image_is_of_the_right_phase(tmp_path, by, volume):
    same, index = SITTING | {"SeriesInstanceUID": "2.25.3"}, int(volume[0])
    phases = [
        phantoms.abdomen(
            same | {"AcquisitionNumber": n, "ContrastBolusAgent": agent}, [((-70, 30, 0), 36)], GRID
        )
        for n, agent in ((1, "Iohexol"), (2, "none"))
    ]
    own, other = phases[index - 1], phases[2 - index]
    for n, image in enumerate(other.slices):
        image.SOPInstanceUID = image.file_meta.MediaStorageSOPInstanceUID = f"1.1.{n + 1}"
    listed = [item(ReferencedSeriesSequence=[item(ReferencedSOPSequence=[cite(own.slices[0])])])]
    drawn = report(
        own.slices[0],
        group(scoord3d(own.slices[0], "POLYLINE", [(-84, 30, 0), (-56, 30, 0)])),
        CurrentRequestedProcedureEvidenceSequence=listed if by == "evidence" else None,
    )
    study = study_of(tmp_path, [*own.slices, *other.slices, *[drawn] * (by != "model")])
    seen, size = lesions.find(study, "kidney", CATALOGUE), {"long_axis_mm": 28}
    if by == "model":
        mask = Mask.pack(own.lesions[0], GRID.affine)
        result = edition_of(Finding(key="1", kind="tumour", mask=mask), organ="kidney").result
        scan, _ = main_scan(study, [SeriesRule(volume=index)])
        seen = lesions.with_model(seen, result, study, CATALOGUE, scan)
        size = {"long_axis_mm": long_axis_mm(mask), "volume_ml": volume_ml(mask)}
    edition = edition_of(
        Finding(key="t", kind="tumour", **size), organ="kidney", study_uid="2.25.1"
    )
    evidence = Evidence(anchor=Anchor(organ="kidney"), marks=seen.marks, outlines=seen.outlines)
    (key, _), _ = pictures(Made(edition, evidence, StudyImages({"2.25.1": study}, "2.25.1")))
    assert f"(volume {volume}" in key.caption
