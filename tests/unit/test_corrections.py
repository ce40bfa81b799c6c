"""Several objects about one study: each lesion counts once, and a correction rescores the case."""

import numpy as np
import pytest

from gateway.demo import phantoms, records
from inference.errors import Held
from tests.drawings import (
    CYST,
    KIDNEY,
    LONG_AXIS,
    NEOPLASM,
    annotation,
    blank_ct,
    caption,
    cite,
    contour,
    find,
    graphic,
    group,
    item,
    number,
    ohif,
    presentation,
    rejection,
    report,
    said,
    scoord,
    segmentation,
    sizes,
    square,
    structure_set,
)
from tests.ward import kidney_record

KINDS = ["SR", "OHIF", "PR", "SEG", "RTSTRUCT"]
# Left, top, and a scale. Each is a box of 3 by 4 pixels of 4 mm times the scale, between centres.
FIRST, SHRUNK, SECOND, LEFT = (4, 4, 3), (4, 4, 2), (8, 40, 1), (48, 30, 1)


@pytest.fixture(scope="module")
def ct():
    return blank_ct((6, 64, 64), (5, 4, 4))


def write(kind, ct, *lesions, time="090000", corrects=None, code=NEOPLASM):
    """A correction is made in the way that this kind of object's writers make one."""
    image, label = ct[2], f"Renal {code.meaning}"
    ends = [np.array([(x, y), (x + 3 * scale, y + 4 * scale)]) for x, y, scale in lesions]
    lines = [scoord(image, "POLYLINE", pair + 0.5) for pair in ends]
    series = {"SeriesInstanceUID": corrects.SeriesInstanceUID} if corrects else {}
    if kind == "SR":
        return report(image, *(group(n, finding=code) for n in lines), time=time, replaces=corrects)
    if kind == "OHIF":
        groups = (ohif("Length", label, number(LONG_AXIS, None, line)) for line in lines)
        return report(image, *groups, time=time, **series)
    if kind == "PR":
        parts = [(graphic("POLYLINE", pair + 0.5), caption(label, pair[1])) for pair in ends]
        return presentation([image], *(annotation(image, *part) for part in parts), time=time)
    if kind == "RTSTRUCT":
        boxes = [[a, (b[0], a[1]), b, (a[0], b[1])] for a, b in ends]
        drawn = [contour(one, box) for one in ct[2:4] for box in boxes]
        rois = [("Body", "EXTERNAL", [contour(image, square(1, 1, 60))])]
        return structure_set(ct, *rois, *[(label, "", drawn)] * bool(drawn), time=time)
    voxels, kidney = np.zeros((2, 6, 64, 64), bool)
    kidney[0, 20:30, 4:14] = True
    for (x, y), (last_x, last_y) in ends:
        voxels[2:4, y : last_y + 1, x : last_x + 1] = True
    segments = [(KIDNEY, "Kidney", kidney), *[(code, label, voxels)] * bool(ends)]
    return segmentation(ct, *segments, time=time, series=series.get("SeriesInstanceUID"))


def measured(ward):
    return [finding["long_axis_mm"] for finding in ward.result()["findings"]]


@pytest.mark.parametrize("kind", KINDS)
def test_corrections_and_rejections_rescore_the_case(ward, ct, kind):
    first = write(kind, ct, FIRST, SECOND)
    second = write(kind, ct, SHRUNK, time="100000", corrects=first)
    emptied = write(kind, ct, time="110000", corrects=second)
    assert measured(ward.record(*kidney_record()).receive([*ct, first]).settle()) == [60, 20]
    assert measured(ward.receive([second]).settle()) == [40]
    assert (ward.used()["imaging_size"], len(ward.reports())) == (40, 2)
    assert ward.receive([emptied]).settle().case["state"] == "waiting"
    assert [assessment["status"] for assessment in ward.assessments()] == ["entered-in-error"]
    assert measured(ward.receive([rejection(second, emptied)]).settle()) == [60, 20]


@pytest.mark.parametrize("kind", KINDS)
def test_what_comes_after_its_correction_or_rejection_changes_nothing(ward, ct, kind):
    first, wrong = write(kind, ct, FIRST), write(kind, ct, LEFT, time="110000")
    second = write(kind, ct, SHRUNK, time="100000", corrects=first)
    ward.record(*kidney_record()).receive([rejection(wrong), second, *ct]).settle()
    ward.receive([wrong, first]).settle()
    assert (measured(ward), ward.case["revision"], len(ward.reports())) == ([40], 1, 1)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_lesion_that_is_redrawn_or_relabelled_in_a_new_series(tmp_path, ct, kind):
    first = write(kind, ct, FIRST, SECOND)
    found = find(tmp_path, *ct, first, write(kind, ct, SHRUNK, time="100000"))
    assert sizes(found) == [40] and f"{first.SOPInstanceUID} no longer counts" in said(found)
    cyst = write(kind, ct, FIRST, time="100000", code=CYST)
    assert sizes(find(tmp_path, *ct, write(kind, ct, FIRST), cyst)) == []


@pytest.mark.parametrize("kind", ["SR", "SEG"])
def test_an_unreadable_correction_does_not_leave_the_old_size_standing(tmp_path, ct, kind):
    first = write(kind, ct, FIRST)
    second = write(kind, ct, SHRUNK, time="100000", corrects=first)
    if kind == "SEG":
        del second.SegmentSequence
    else:
        del second.ContentSequence[0].ContentSequence[0].ContentSequence[-1].GraphicData
    found = find(tmp_path, *ct, first, second)
    assert sizes(found) == [] and "it is malformed" in said(found)


def test_a_small_lesion_does_not_stand_in_for_one_that_cannot_be_measured(ward, ct):
    broken = report(ct[2], group(scoord(ct[2], "ELLIPSE", np.array([(4.0, 4), (13, 16)]))))
    case = ward.record(*kidney_record()).receive([*ct, write("SEG", ct, SECOND), broken]).settle()
    assert case.case["state"] == "waiting" and "may be the largest" in case.case["reason"]
    assert ward.receive([rejection(broken)]).settle().used()["imaging_size"] == 20


def test_a_predecessor_structure_set_is_replaced_whatever_its_label_and_time(tmp_path, ct):
    first, second = write("RTSTRUCT", ct, FIRST), write("RTSTRUCT", ct, SECOND, time="080000")
    second.StructureSetLabel = "Plan 2"
    assert sizes(find(tmp_path, *ct, first, second)) == [60, 20]
    second.PredecessorStructureSetSequence = [cite(first)]
    assert sizes(find(tmp_path, *ct, first, second)) == [20]


def test_a_tracked_lesion_moves_and_the_reports_others_stay(tmp_path, ct):
    def line(*ends, **options):
        return group(scoord(ct[2], "POLYLINE", ends), **options)

    first = report(ct[2], line((4, 4), (4, 14), tracking="2.25.7"), line((4, 50), (4, 55)))
    moved = report(ct[2], line((14, 24), (14, 32), tracking="2.25.7"), time="1000")
    found = find(tmp_path, *ct, first, moved)
    assert sizes(found) == [32, 20] and "2.25.7" in found.series
    cyst = report(ct[2], group(finding=CYST, tracking="2.25.7"), time="11")
    assert sizes(find(tmp_path, *ct, first, moved, cyst)) == [20]


def test_a_state_for_another_image_or_by_another_name_or_reader_corrects_nothing(tmp_path, ct):
    others = [
        presentation(ct[3:], time="100000"),
        presentation(ct, time="100000", ContentLabel="BONE"),
        presentation(ct, time="100000", ContentCreatorName="Reader^Two"),
    ]
    assert sizes(find(tmp_path, *ct, write("PR", ct, FIRST), *others)) == [60]


def test_segmentations_of_other_things_or_by_another_reader_remove_nothing(tmp_path, ct):
    first, second = write("SEG", ct, FIRST, SECOND), write("SEG", ct, SHRUNK, time="100000")
    first.ContentCreatorName, second.ContentCreatorName = "Reader^One", "Reader^Two"
    found = find(tmp_path, *ct, first, second, write("SEG", ct, time="110000"))
    assert sizes(found) == [40, 20] and "The 60 mm of" in said(found)
    apart = write("SEG", ct, FIRST), write("SEG", ct, SECOND, time="100000")
    assert sizes(find(tmp_path, *ct, *apart)) == [60, 20]


def test_a_series_with_one_tracked_segmentation_for_each_lesion(tmp_path, ct):
    first = write("SEG", ct, FIRST)
    second = write("SEG", ct, SECOND, time="090001", corrects=first)
    assert sizes(find(tmp_path, *ct, first, second)) == [20]
    for index, seg in enumerate((first, second)):
        seg.SegmentSequence[1].TrackingUID = f"2.25.{index}"
    assert sizes(find(tmp_path, *ct, first, second)) == [60, 20]


def test_one_lesion_in_every_kind_of_object_counts_once(tmp_path, ct):
    objects = [write(kind, ct, FIRST, time=f"0{n}0000") for n, kind in enumerate(KINDS)]
    for count in (3, 5):
        found = find(tmp_path, *ct, *objects[:count])
        assert (sizes(found), len(found.marks), len(found.outlines)) == ([60], 1, count // 5)


def test_a_short_axis_that_is_saved_later_is_no_correction(tmp_path, ct):
    long, short = (
        report(ct[2], group(scoord(ct[2], "POLYLINE", ends)), time=time)
        for time, ends in (("09", [(10, 5), (10, 25)]), ("10", [(5, 15), (15, 15)]))
    )
    found = find(tmp_path, *ct, long, short)
    assert (sizes(found), found.notes) == ([80], [])


def test_a_length_with_no_place_is_not_a_second_tumour(tmp_path, ct):
    length = report(ct[2], group(number(LONG_AXIS, 64)))
    found = find(tmp_path, *ct, write("SEG", ct, FIRST), length)
    assert sizes(found) == [60] and "The 64 mm of" in said(found)


def test_a_correction_ends_a_hold_about_the_side(tmp_path, ct):
    first = write("SEG", ct, FIRST)
    first.SegmentSequence[1].SegmentLabel = "Tumour_L"
    with pytest.raises(Held, match="labelled left, but lies on the right"):
        find(tmp_path, *ct, first)
    second = write("SEG", ct, FIRST, time="100000", corrects=first)
    assert find(tmp_path, *ct, first, second).sides == {"right"}


def test_a_larger_tumour_with_only_a_line_carries_the_prognosis(ward, ct):
    marks = write("SEG", ct, SECOND), write("PR", ct, FIRST, SECOND)
    ward.record(*kidney_record()).receive([*ct, *marks]).settle()
    findings = [(f["long_axis_mm"], f["volume_ml"]) for f in ward.result()["findings"]]
    assert findings == [(60, None), (20, 3.2)] and ward.used()["imaging_size"] == 60


def test_contours_that_come_before_their_images_get_their_volume_later(ward, ct):
    ward.record(*kidney_record()).receive([write("RTSTRUCT", ct, FIRST), ct[0]]).settle()
    assert ward.result()["findings"][0]["volume_ml"] is None
    (finding,) = ward.receive(ct[1:]).settle().result()["findings"]
    assert (finding["long_axis_mm"], finding["volume_ml"]) == (60, 10 * 13 * 2 * 0.08)


def test_a_gtv_marks_a_nodule_for_the_lung_model(ward):
    chest = phantoms.chest({"PatientID": "P1", "StudyDate": "20200310"}, [((60, 10, 0), 14)])
    drawn = [contour(one, square(183, 85, 11)) for one in chest.slices[14:19]]
    ward.record(records.patient("P1", "male", "1950-01-01"))
    ward.receive([*chest.slices, structure_set(chest.slices, ("GTV", "GTV", drawn))]).settle()
    assert measured(ward) == pytest.approx([14], abs=1.5)


def sitting(ct, spacing=(5, 4, 4)):
    """Another series in the same frame of reference."""
    keywords = ("StudyInstanceUID", "FrameOfReferenceUID")
    return blank_ct((6, 64, 64), spacing, **{keyword: ct[0].get(keyword) for keyword in keywords})


def test_a_small_field_around_a_tumour_does_not_take_its_side(tmp_path, ct):
    close = sitting(ct, (5, 2, 2))
    for one in close:
        one.ImagePositionPatient[0] += 70
    found = find(tmp_path, *ct, *close, write("SR", ct, SECOND, (46, 20, 3)))
    assert (sizes(found.on("right")), sizes(found.on("left"))) == ([20], [60])


def test_a_later_density_or_arrow_leaves_the_length_standing(tmp_path, ct):
    line = scoord(ct[2], "POLYLINE", [(4, 4), (4, 24)])
    density = number(("112031", "DCM", "Attenuation Coefficient"), 80, unit="[hnsf'U]")
    first = report(ct[2], group(line, tracking="2.25.7"))
    for drawn in ([], [scoord(ct[2], "CIRCLE", [(4, 14), (5, 14)])]):
        later = report(ct[2], group(*drawn, density, tracking="2.25.7"), time="10")
        assert sizes(find(tmp_path, *ct, first, later)) == [80]
    ruler = report(ct[2], ohif("Length", "Renal mass", number(LONG_AXIS, 80, line)))
    arrow = ohif("ArrowAnnotate", "Renal mass", scoord(ct[2], "POINT", [(4, 14)]))
    assert sizes(find(tmp_path, *ct, ruler, report(ct[2], arrow, time="10"))) == [80]


@pytest.mark.parametrize("kind", ["OHIF", "SEG", "RTSTRUCT"])
def test_one_lesion_drawn_again_on_another_phase_removes_no_other(tmp_path, ct, kind):
    venous = sitting(ct)
    first, second = write(kind, ct, FIRST, SECOND, LEFT), write(kind, venous, SECOND, time="100000")
    found = find(tmp_path, *ct, *venous, first, second)
    assert (sizes(found.on("right")), sizes(found.on("left"))) == ([60, 20], [20])


def test_a_small_outline_does_not_displace_a_far_longer_line(tmp_path, ct):
    voxels = np.zeros((6, 64, 64), bool)
    voxels[2, 9:12, 8:11] = True
    part = segmentation(ct, (NEOPLASM, "Renal mass, solid part", voxels))
    assert sizes(find(tmp_path, *ct, write("SR", ct, FIRST), part)) == [60]
    length = report(ct[2], group(number(LONG_AXIS, 85)))
    assert sizes(find(tmp_path, *ct, write("SEG", ct, SECOND), length)) == [85, 20]


def test_a_smaller_line_that_is_added_or_rejected_makes_a_revision(ward, ct):
    small = write("SR", ct, SECOND, time="100000")
    ward.record(*kidney_record()).receive([*ct, write("SR", ct, FIRST)]).settle()
    assert measured(ward.receive([small]).settle()) == [60, 20]
    assert measured(ward.receive([rejection(small)]).settle()) == [60]


def test_a_measurement_on_a_prior_study_is_no_lesion_of_this_one(tmp_path, ct):
    prior = blank_ct((1, 64, 64), (5, 4, 4))[0]
    groups = (
        group(number(LONG_AXIS, size, scoord(image, "POLYLINE", [(4, 4), (4, 4 + size / 4)])))
        for image, size in ((ct[2], 40), (prior, 72))
    )
    series = [item(ReferencedSOPSequence=[cite(prior)])]
    cited = [item(StudyInstanceUID=prior.StudyInstanceUID, ReferencedSeriesSequence=series)]
    found = find(tmp_path, *ct, report(ct[2], *groups, PertinentOtherEvidenceSequence=cited))
    assert sizes(found) == [40] and None not in found.series.values()
