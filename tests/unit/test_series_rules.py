"""A route's `series` rules, the choice that they make, and what a result says of it."""

import copy

import pytest
from pydicom import Dataset
from pydicom.uid import generate_uid

from gateway import settings
from gateway.cli import routes
from gateway.demo import phantoms, records
from gateway.dicom.contrast import contrast
from gateway.dicom.series import read_slices
from gateway.errors import UsageError
from gateway.routing import explaining
from gateway.routing.imaging import scan_for
from gateway.routing.lesions import Lesions
from gateway.routing.scans import main_scan
from gateway.settings.series import MAX_PATTERN, SeriesRule, matches
from inference.errors import NotScored
from inference.volumes import SeriesSpec, VolumeSpec
from tests.scans import PATIENT, changed, ct, enhanced, filled, mr, study_at, study_of
from tests.ward import KIDNEY_ROUTE, LUNG_ROUTE, said

ANY = VolumeSpec(
    series=[SeriesSpec(modality=modality, around="lesion_or_centre") for modality in ("CT", "MR")]
)
NODULE = (20, 0, 0)


def fused(study, *rules, spec=ANY):
    return scan_for(study, spec, Lesions(), [SeriesRule(**rule) for rule in rules])


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    def series(name, count, make=ct, **attributes):
        named = {"SeriesDescription": name, "SeriesInstanceUID": generate_uid()}
        return make(filled(100, count), **named | attributes)

    injected = {"ContrastBolusAgent": "Omnipaque 350", "ContrastBolusStartTime": "235940"}
    slices = [
        *series("Abd 2.0", 8, BodyPartExamined="ABDOMEN"),
        *series("Abd native", 3, spacing=(5, 1, 1), BodyPartExamined="ABDOMEN"),
        *series("Kidney art [1]", 4, SliceThickness=0.625, AcquisitionTime="000010", **injected),
        *series("Portal venous", 5, ContrastBolusAgent="Isovue", BodyPartExamined="LIVER"),
        *series(
            "Cor MPR",
            9,
            ImageType=["DERIVED", "SECONDARY", "REFORMATTED"],
            ImageOrientationPatient=[1, 0, 0, 0, 0, -1],
            ImagePositionPatient=lambda k: [0, 2 * k, 0],
        ),
        *series("Slab", 10, ImageType=["DERIVED", "SECONDARY", "AXIAL", "MIP"]),
        *series("Scout", 1, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]),
        *series("t2", 3, mr, EchoTime=100),
    ]
    return study_of(tmp_path_factory.mktemp("rules"), slices)


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], "Abd 2.0"),
        ([{"body_part": ["liv*", "pelvis"]}], "Portal venous"),
        ([{"description": "*[1]"}], "Kidney art [1]"),
        ([{"not_description": ["abd*", "*venous", "cor*"]}], "Kidney art [1]"),
        ([{"thickness_mm": [0.5, 1]}], "Kidney art [1]"),
        ([{"spacing_mm": [5, 5]}], "Abd native"),
        ([{"contrast": True}], "Portal venous"),
        ([{"contrast": False}], "Abd native"),
        ([{"contrast": ["no", "unknown"]}], "Abd 2.0"),
        ([{"contrast_agent": "omni*"}], "Kidney art [1]"),
        ([{"phase": "arterial"}], "Kidney art [1]"),
        ([{"delay_s": [20, 45]}], "Kidney art [1]"),
        ([{"phase": "delayed"}, {"phase": "unenhanced"}, {}], "Abd native"),
        ([{"description": "slab"}, {"phase": "venous"}], "Portal venous"),
    ],
)
def test_rules_choose_alike_for_a_segmenter_and_a_fused_model(study, rules, expected):
    scan, _ = main_scan(study, [SeriesRule(**rule) for rule in rules])
    assert scan.description == expected and fused(study, *rules)[0] == scan


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({"modality": "MR"}, "t2"),
        ({"echo_ms": [80, 120]}, "t2"),
        ({"orientation": ["coronal", "sagittal"]}, "Cor MPR"),
        ({"image_type": ["DERIVED", "reform*"]}, "Cor MPR"),
        ({"not_image_type": "ORIGINAL"}, "Cor MPR"),
    ],
)
def test_rules_narrow_what_a_model_takes_and_never_widen_it(study, rule, expected):
    assert fused(study, rule)[0].description == expected
    with pytest.raises(
        NotScored, match='"Abd native" was not used: it does not meet series rule 1'
    ):
        main_scan(study, [SeriesRule(**rule)])


def test_the_notes_give_every_series_its_reason(study):
    rules = [SeriesRule(contrast=True, thickness_mm=(1, 3)), SeriesRule(description="*A*")]
    assert sorted(main_scan(study, rules)[1]) == [
        'The series "Abd 2.0" was not used: the chosen one meets an earlier series rule',
        'The series "Abd native" was not used: the chosen one meets an earlier series rule',
        'The series "Cor MPR" was not used: it does not meet series rule 1 (contrast is unknown, '
        "not yes), nor series rule 2 (description is Cor MPR, not *A*)",
        'The series "Kidney art [1]" was not used: the chosen one meets an earlier series rule',
        'The series "Portal venous" was chosen, by series rule 1',
        'The series "Scout" was not used: it holds only localizers or pictures',
        'The series "Slab" was not used: its images are projections',
        'The series "t2" was not used: it is not CT',
    ]
    assert (
        'The series "Abd native" was not used: the chosen one has more slices'
        in main_scan(study)[1]
    )


def test_the_real_kidney_phases_are_told_apart(shared):
    study = study_at(shared / "studies/ct-kidney-KiTS-00000")
    asked = ({"phase": "unenhanced"}, {"phase": "arterial", "delay_s": [20, 30]})
    chosen = [main_scan(study, [SeriesRule(**rule)])[0] for rule in asked]
    assert [len(scan.slices) for scan in chosen] == [30, 102]


@pytest.mark.parametrize(
    ("rule", "value"),
    [({}, 100), ({"volume": -1}, 300), ({"volume": 2}, 200), ({"phase": "venous"}, 300)],
)
def test_a_rule_chooses_among_the_phases_of_one_enhanced_image(tmp_path, rule, value):
    frames = [
        one
        for number, phase in ((3, "PORTAL_VENOUS"), (1, "PRE_CONTRAST"), (2, "ARTERIAL"))
        for one in ct(
            filled(100 * number),
            FrameAcquisitionNumber=number,
            ContrastBolusAgentAdministered="NO" if number == 1 else "YES",
            ContrastBolusAgentPhase=phase,
        )
    ]
    study = study_of(tmp_path, [enhanced(frames)])
    scan, notes = main_scan(study, [SeriesRule(**rule)])
    assert read_slices(study, scan.slices)[:, 0, 0].tolist() == [value + k for k in range(4)]
    assert f"(volume {value // 100} of 3, " in notes[0]


def test_a_model_chooses_the_echo_of_its_weighting(tmp_path):
    slices = [
        one
        for echo in (12, 96)
        for one in mr(filled(echo), EchoTime=echo, RepetitionTime=3000, SeriesDescription="dual")
    ]
    t2 = VolumeSpec(series=[SeriesSpec(modality="MR", weighting="t2", around="lesion_or_centre")])
    scan, notes = fused(study := study_of(tmp_path, slices), spec=t2)
    assert read_slices(study, scan.slices)[:, 0, 0].tolist() == [96, 97, 98, 99]
    assert notes[0] == 'The series "dual" (volume 2 of 2, echo at 96 ms) was chosen'


@pytest.mark.parametrize(
    ("description", "agent", "delay_s", "given", "phase"),
    [
        ("Abdomen 3.0 B30f", "", None, None, None),
        ("Abdomen", "Ultravist 370", None, True, None),
        ("Abdomen", "NONE", None, False, "unenhanced"),
        ("Abdomen", "ORAL", None, None, None),
        ("Abdomen", "Oral & IV", None, True, None),
        ("Abdomen with oral contrast", "", None, None, None),
        ("Abdomen", "Ultravist 370", -40, False, "unenhanced"),
        ("NON-CONTRAST", "", None, False, "unenhanced"),
        ("CHEST W/O", "", None, False, "unenhanced"),
        ("Abd without IV contrast", "", None, False, "unenhanced"),
        ("Ax C-", "", None, False, "unenhanced"),
        ("Ax C+", "", None, True, None),
        ("t1_vibe_post_gad", "", None, True, None),
        ("ABD W/O & W CONTRAST", "", None, None, None),
        ("Non contrast", "Ultravist 370", None, None, None),
        ("C-spine, partial", "", None, None, None),
        ("Pre-op planning w/o MAR", "", None, None, None),
        ("t1_vibe_pre", "", None, False, "unenhanced"),
        ("Arterial", "Ultravist 370", -40, None, None),
        ("Corticomedullary", "", None, True, "arterial"),
        ("Nephrographic 2mm", "", None, True, "nephrographic"),
        ("10 min delayed", "", None, True, "delayed"),
        ("Arterial + portal", "", None, True, None),
    ],
)
def test_contrast_is_what_the_headers_agree_on(description, agent, delay_s, given, phase):
    image = Dataset()
    image.SeriesDescription, image.ContrastBolusAgent = description, agent
    found = contrast(image, (), delay_s)
    assert (found.given, found.phase) == (given, phase)


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('descripton = "x"', r"\[1\].descripton: unknown key"),
        ('modality = "PT"', r"\[1\].modality.*'CT', 'MR' or 'US'"),
        ('phase = "portal"', r"\[1\].phase.*'venous'"),
        ("description = []", r"\[1\].description.*at least 1"),
        ('description = "(a+)+$"', r"\[1\].description\[0\]: this is no regular expression"),
        (f'description = "{"a" * 200}"', r"\[1\].description\[0\].*at most 128"),
        ("thickness_mm = [3, 1]", r"\[1\].thickness_mm: give the lower bound first"),
        ("thickness_mm = [nan, 1]", r"\[1\].thickness_mm"),
        ('thickness_mm = "< 3"', r"\[1\].thickness_mm"),
        ("volume = 0", r"\[1\]: volume counts from 1"),
        ('contrast = false\nphase = "arterial"', r"\[1\]: .*contradict"),
    ],
)
def test_a_wrong_rule_is_named_at_start(tmp_path, line, problem):
    (path := tmp_path / "oncogate.toml").write_text(
        '[ehr]\nfolder = "."\npatient_id_system = "urn:oid:2.999.1"\n'
        '[[routes]]\nname = "lung"\nmodel = "lung-nodule"\nmatch = { Modality = "CT" }\n'
        f'[[routes.series]]\nmodality = "CT"\n[[routes.series]]\n{line}\n'
    )
    with pytest.raises(UsageError, match=rf"routes\[0\].series{problem}"):
        settings.load(path)


def test_a_rule_that_can_have_no_effect_stops_the_start(ward):
    with pytest.raises(UsageError, match=r"routes\[0\].series\[0\].modality: .* read only CT"):
        ward.restart(routes=[LUNG_ROUTE | {"series": [{"modality": "MR"}]}])
    with pytest.raises(UsageError, match=r"routes\[0\].series: none of the route's models reads"):
        ward.restart(routes=[KIDNEY_ROUTE | {"series": [{"modality": "CT"}]}])


def test_a_pattern_is_only_compared():
    # With backtracking, this would outlast the machine.
    assert not matches("a" * 10_000, "*a" * (MAX_PATTERN // 2 - 1) + "b")
    assert matches("__import__('os')", "__IMPORT__('??')") and not matches("b", "[abc]")


def lung(size, **attributes):
    grid = phantoms.Grid((16, 64, 96), (2, 1, 1))
    voxels = -850 + 880 * grid.ellipsoid(NODULE, (size / 2,) * 3)
    shared = PATIENT | {"BodyPartExamined": "CHEST", "FrameOfReferenceUID": "2.25.2"}
    return phantoms.Phantom(grid, phantoms.ct_series(voxels, grid, shared | attributes))


@pytest.fixture(scope="module")
def phases():
    """Two phases in one series. The nodule's size tells which was read."""
    return [
        lung(size, SeriesInstanceUID="2.25.3", AcquisitionNumber=number)
        for number, size in ((1, 8), (2, 14))
    ]


@pytest.fixture
def ward(ward):
    return ward.record(records.patient("P1", "male", "1950-01-01"))


def size(ward):
    (finding,) = ward.result()["findings"]
    return finding["long_axis_mm"]


def test_the_phase_that_was_marked_is_read_and_a_late_series_changes_nothing(ward, phases):
    first, second = phases
    ward.receive([*first.slices, *second.slices, phantoms.mark(second, NODULE)]).settle()
    assert size(ward) == pytest.approx(14, abs=1.5)
    assert (
        'Note: The series "generated phantom" (volume 1 of 2) was not used: '
        "the chosen one has more marks"
    ) in said(ward.reports()[0])
    ward.receive(lung(8, SeriesDescription="late").slices[:3]).settle()
    assert ward.case["revision"] == 1
    (explained,) = (r for r in explaining.explain(ward.site, "2.25.1", "user:test") if r["matched"])
    lines = routes._lines(explained)
    assert '  The series "generated phantom" (volume 2 of 2) was chosen' in lines
    assert '  The series "late" was not used: no mark was drawn on it' in lines


def test_a_routes_rule_takes_a_mark_to_another_phase_or_refuses_the_series(ward, phases):
    first, second = phases
    ward.restart(routes=[LUNG_ROUTE | {"series": [{"volume": 1}]}])
    ward.receive([*first.slices, *second.slices, phantoms.mark(second, NODULE)]).settle()
    assert size(ward) == pytest.approx(8, abs=1.5)
    assert "was drawn on another volume" in " ".join(ward.result()["basis"]["notes"])
    ward.restart(routes=[LUNG_ROUTE | {"series": [{"thickness_mm": [0.5, 1.5]}]}])
    ward.operator.retry(ward.case["id"], "the rule has changed")
    assert ward.settle().case["state"] == "not_scored"
    assert "thickness_mm is 2, not 0.5 to 1.5" in ward.case["reason"]


def test_a_ct_with_no_frame_of_reference_is_scored_on_its_own_images(ward, phases):
    slices = changed(copy.deepcopy(phases[0].slices), FrameOfReferenceUID=None)
    ward.receive([*slices, phantoms.mark(phases[0], NODULE)]).settle()
    assert size(ward) == pytest.approx(8, abs=1.5)
    (seg,) = (dataset for _, dataset in ward.sent if dataset.Modality == "SEG")
    assert seg.FrameOfReferenceUID != "2.25.2" and slices[8].SOPInstanceUID in str(seg)


def test_a_mark_on_a_localizer_is_not_taken_into_the_volume(ward, phases):
    scout = copy.deepcopy(phases[0])
    changed(scout.slices, SOPInstanceUID=lambda _: generate_uid(), ImageType=["LOCALIZER"])
    ward.receive([*phases[0].slices, scout.slices[8], phantoms.mark(scout, NODULE)]).settle()
    assert ward.case["state"] != "scored" and not ward.sent


def test_two_patient_ids_in_one_series_hold_the_case(ward, phases):
    slices = changed(copy.deepcopy(phases[0].slices), PatientID=lambda k: "P2" if k == 3 else "P1")
    ward.receive([*slices, phantoms.mark(phases[0], NODULE)]).settle()
    assert ward.case["state"] == "held" and "more than one patient ID" in ward.case["reason"]


def test_one_uid_with_other_pixels_keeps_both_and_holds_the_case(ward, phases):
    first, second = phases
    rival = changed([copy.deepcopy(first.slices[8])], PixelData=second.slices[8].PixelData)
    ward.receive([*first.slices, *rival, phantoms.mark(first, NODULE)]).settle()
    assert ward.case["state"] == "held" and "came twice" in ward.case["reason"]
    kept = [path.read_bytes() for path in ward.folder.rglob("*") if path.is_file()]
    for one in (first.slices[8], *rival):
        assert any(one.PixelData in content for content in kept)


def test_undecodable_pixels_end_only_their_own_case(ward, phases):
    other = lung(8, PatientID="P2", StudyInstanceUID="2.25.5")
    changed(other.slices, Rows=60_000, Columns=60_000)
    ward.record(records.patient("P2", "male", "1950-01-01"))
    for phantom in (other, phases[0]):
        ward.receive([*phantom.slices, phantoms.mark(phantom, NODULE)])
    states = {case["patient_id"]: (case["state"], case["reason"]) for case in ward.settle().cases()}
    assert states["P1"] == ("scored", None) and "the limit is" in states["P2"][1]
