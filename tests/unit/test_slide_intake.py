"""Slides from a watched folder."""

import os

import numpy as np
import openpyxl
import pytest
from sqlalchemy import func, select
from structlog.testing import capture_logs

from gateway import checks, service
from gateway.demo import records
from gateway.dicom.slides import slides_of
from gateway.errors import UsageError
from gateway.routing.slide_folders import Watcher
from gateway.store.tables import AuditRecord, StudyRow
from tests import slides as made
from tests.servers.process import free_port, wait_for
from tests.ward import KIDNEY_ROUTE, kidney_record, staged

PIXELS = made.section()
NAME = "Doe P2.tif"
FOLDER = {
    "name": "lab",
    "path": "slides",
    "patient_id_system": records.SYSTEM,
    "quiet_period": "0s",
}


@pytest.fixture
def folder(ward):
    (path := ward.folder / "slides").mkdir()
    made.write_tiff(path / NAME, PIXELS)
    ward.restart(slide_folders=[FOLDER])
    return path


def link(folder, **cells):
    made.write_links(folder / "links.csv", {"file": NAME} | cells)


def look(ward):
    """As a service that has just started would."""
    Watcher(ward.site).look()
    return ward.settle()


def usable(ward):
    """The study of each slide that a model could use, by its patient."""
    with ward.site.database.read() as session:
        studies = [ward.site.study(session, row)() for row in session.scalars(select(StudyRow))]
    return [(s.headers[0].patient_id, s) for s in studies if slides_of(s)[0]]


def receipts(ward):
    with ward.site.database.read() as session:
        return session.scalar(select(func.count()).where(AuditRecord.action == "receive"))


def doctor(ward):
    (check,) = (c for c in checks.for_doctor(ward.site) if c.name == "slide folder lab")
    return check.outcome()


def test_a_linked_slide_is_taken_once_and_outlives_its_file(ward, folder):
    link(folder, frozen="Yes", birth_date="15 Jan 1960", sex="female")
    before = (folder / NAME).read_bytes()
    look(look(ward))
    ((patient, study),) = usable(ward)
    (slide,), _ = slides_of(study)
    assert (patient, slide.stain, slide.frozen, slide.microns) == ("P1", "he", True, 0.5)
    assert {identity.system for identity in study.identities} == {records.SYSTEM}
    assert slides_of(made.study_at(folder)) == ([slide], [])
    assert (receipts(ward), doctor(ward)) == (1, (True, "1 linked"))
    assert (folder / NAME).read_bytes() == before
    (folder / NAME).unlink()
    assert np.array_equal(made.pixels_of(usable(look(ward))[0][1]), PIXELS)


def test_a_corrected_link_withdraws_the_first_patients_result(ward, folder):
    ward.restart(routes=[KIDNEY_ROUTE | {"match": {"Modality": "SM"}}])
    link(folder)
    look(ward.record(*kidney_record(), staged()))
    assert [each["status"] for each in ward.assessments()] != ["entered-in-error"]
    assert [report.PatientID for report in ward.reports()] == ["P1"]
    link(folder, patient_id="P3")
    assert [patient for patient, _ in usable(look(ward))] == ["P3"]
    assert [each["status"] for each in ward.assessments()] == ["entered-in-error"]
    assert [report.PatientID for report in ward.reports()] == ["P1", "P1"]
    link(folder)
    assert [patient for patient, _ in usable(look(ward))] == ["P1"]


def test_a_link_that_disagrees_with_the_record_is_held(ward, folder):
    ward.restart(routes=[{"name": "slides", "model": "ssign", "match": {"Modality": "SM"}}])
    link(folder, birth_date="1961-01-15")
    look(ward.record(*kidney_record()))
    assert ward.case["state"] == "held" and "born 1961-01-15" in ward.case["reason"]


@pytest.mark.parametrize(
    ("rows", "cause", "reason"),
    [
        ([{"file": "other.tif"}], "no_link", "no links.csv or links.xlsx names it"),
        ([{"patient_id": ""}], "bad_link", "line 2, column patient_id: it is empty"),
        ([{"patient_id": "1.23E+11"}], "bad_link", "a spreadsheet has rounded"),
        ([{"date": "03/04/2020"}], "bad_link", "is ambiguous"),
        ([{"frozen": "maybe"}], "bad_link", "'maybe' is not yes or no"),
        ([{"specimen": "block A1"}], "bad_link", "names no organ"),
        ([{"microns": "0.25"}], "bad_link", "it states 0.5 µm a pixel, and its link 0.25"),
        ([{}, {"patient_id": "P3"}], "bad_link", "2 rows give it different links"),
        ([{"Frozen section": "yes"}], "bad_table", "rename or remove the column frozen_section"),
    ],
)
def test_a_slide_with_no_sound_link_is_findable_and_not_taken(ward, folder, rows, cause, reason):
    made.write_links(folder / "links.csv", *({"file": NAME} | row for row in rows))
    watcher = Watcher(ward.site)
    with capture_logs() as logged:
        watcher.look()
        watcher.look()
    (line,), (passed, detail) = logged, doctor(ward)
    assert (line["cause"], receipts(ward), passed) == (cause, 0, False) and "Doe" not in str(line)
    assert f"{NAME} ({line['slide']})" in detail and reason in detail
    if "organ" not in reason:
        with pytest.raises(UsageError, match=reason):
            made.study_at(folder / NAME)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-999]), "cut short"),
        (lambda path: path.write_bytes(bytes(9999)), "not a TIFF"),
        (lambda path: made.write_tiff(path, PIXELS, microns=352.8), "states no pixel size"),
        (lambda path: made.write_tiff(path, PIXELS[..., 0], photometric=None), "not 8-bit RGB"),
    ],
)
def test_a_file_that_is_no_whole_slide_is_not_taken(ward, folder, spoil, reason):
    link(folder)
    spoil(folder / NAME)
    assert receipts(look(ward)) == 0 and reason in doctor(ward)[1]


def test_a_slide_is_withdrawn_while_two_patients_claim_it(ward, folder):
    link(folder)
    assert len(usable(look(ward))) == 1
    (folder / "copy.tif").write_bytes((folder / NAME).read_bytes())
    made.write_links(folder / "copy.links.csv", {"file": "COPY.TIF", "patient_id": "P3"})
    assert usable(look(look(ward))) == [] and "are the same scan" in doctor(ward)[1]
    made.write_links(folder / "copy.links.csv", {"file": "copy.tif"})
    assert [patient for patient, _ in usable(look(ward))] == ["P1"] and receipts(ward) == 3


def test_a_rescan_replaces_its_slide_but_a_reused_name_does_not(ward, folder):
    link(folder)
    look(ward)
    made.write_tiff(folder / NAME, PIXELS[::-1])
    ((_, study),) = usable(look(ward))
    assert np.array_equal(made.pixels_of(study), PIXELS[::-1])
    made.write_tiff(folder / NAME, PIXELS[:, ::-1])
    link(folder, patient_id="P3")
    assert sorted(patient for patient, _ in usable(look(ward))) == ["P1", "P3"]


def test_a_slide_waits_until_it_and_its_link_have_stopped_changing(ward, folder, monkeypatch):
    ward.restart(slide_folders=[FOLDER | {"quiet_period": "60s"}])
    watcher = Watcher(ward.site)

    def at(seconds):
        with monkeypatch.context() as patch:
            patch.setattr("time.monotonic", lambda: seconds)
            watcher.look()
        return receipts(ward)

    link(folder, patient_id="P")
    assert at(0) == 0
    os.utime(folder / NAME, (1, 1))
    assert at(70) == 0
    link(folder)
    assert (at(140), at(199), at(200)) == (0, 0, 1)


def test_the_service_takes_a_slide_that_a_workbook_links(ward, folder, monkeypatch):
    monkeypatch.setattr("os.umask", lambda _: 0)
    ward.restart(dicom={"port": free_port()}, http={"port": free_port()})
    (folder / "2020").mkdir()
    made.write_ndpi(folder / "2020/a.ndpi", [(20, 0, PIXELS[:256, :384])])
    workbook = openpyxl.Workbook()
    workbook.active.append(["Slides of April"])
    workbook.active.append(["File", "Patient ID", "Date", "Specimen", "Notes"])
    workbook.active.append(["2020\\a.ndpi", 1234, "20.04.2020", "Left kidney, biopsy", "folded"])
    with service.running(ward.site.settings):
        workbook.save(folder / "Links.xlsx")
        wait_for(lambda: receipts(ward) == 1, 20)
    ((patient, study),) = usable(ward)
    assert patient == "1234" and made.pixels_of(study).shape == (256, 384, 3)
