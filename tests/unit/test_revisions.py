"""A case over time: late, corrected and deleted evidence; waits; shadow mode; operators."""

import copy

import pytest
from pydicom.uid import ImplicitVRLittleEndian

from gateway.demo.records import condition, observation, procedure, quantity, report
from gateway.dicom import sending
from gateway.errors import Outage, UsageError
from gateway.store import audit
from inference.errors import RuntimeDown
from inference.scoring import agree
from tests.ward import KIDNEY_ROUTE, PACS, kidney_record, kidney_study, said, staged


def haemoglobin(value):
    return observation("P1", "hb", "718-7", "2020-03-05", quantity(value, "g/dL"))


def statuses(ward):
    (assessment,) = ward.assessments()
    history = ward.client().get(f"/fhir/RiskAssessment/{assessment['id']}/_history").json()
    return [entry["resource"]["status"] for entry in history["entry"]][::-1]


def scored(ward):
    return ward.record(*kidney_record()).receive(kidney_study()).settle()


def test_a_cases_life(any_ward):
    ward = scored(any_ward)
    assert set(ward.case["awaiting"]) == {"pathology"}
    ward.record(staged()).settle()
    ward.record(staged(stage="pT1a")).settle()
    ward.record(condition("P1", "spread", "C78.01", "2020-03-12")).settle()
    ward.erase("P1-spread").settle()
    assert statuses(ward) == ["preliminary", "final", "amended", "entered-in-error", "amended"]
    reports = ward.reports()
    assert [r.PreliminaryFlag for r in reports] == ["PRELIMINARY"] + ["FINAL"] * 4
    assert {r.VerificationFlag for r in reports} == {"UNVERIFIED"}
    assert "distant metastases" in said(reports[3])[0] and "%" not in str(reports[3])
    for index, later in enumerate(reports[1:], start=1):
        series = later.PredecessorDocumentsSequence[0].ReferencedSeriesSequence
        named = [s.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for s in series]
        assert named == [r.SOPInstanceUID for r in reports[:index]][::-1]
    with ward.site.database.read() as session:
        assert audit.verify(session).fault is None


def test_unchanged_evidence_makes_no_result(ward):
    study = kidney_study()
    ward.record(*kidney_record()).receive(study).settle()
    transcoded = copy.deepcopy(study)
    for dataset in transcoded:
        dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    ward.receive([*study, *transcoded, *ward.reports()])
    ward.record(
        observation("P1", "old", "718-7", "2020-02-01", quantity(9, "g/dL")),
        observation("P1", "sodium", "2951-2", "2020-03-06", quantity(140, "mmol/L")),
        procedure("P1", "op", "116033007", "2020-04-20"),
    ).settle()
    assert (ward.case["revision"], len(ward.sent)) == (1, 1)


def test_one_uid_with_other_content_holds_until_released(ward):
    study = kidney_study()
    ward.record(*kidney_record()).receive(study).settle()
    study[0].PixelData = bytes(len(study[0].PixelData))
    ward.receive(study[:1]).settle()
    assert ward.case["reason"] == "an instance came twice with different content"
    ward.operator.release(ward.case["id"], "the second is the right one")
    assert ward.settle().case["state"] == "scored"


def test_a_value_corrected_and_restored_makes_a_revision_each_time(ward):
    scored(ward).record(haemoglobin(9.1)).settle().record(haemoglobin(13.2)).settle()
    first, second, third = (r["result"] for r in ward.show(ward.case)["revisions"])
    assert first == third and first["findings"] != second["findings"]


@pytest.mark.parametrize("how", ["deleted", "moved"])
def test_a_used_resource_that_goes_makes_a_revision(ward, how):
    scored(ward)
    moved = haemoglobin(13.2) | {"subject": {"reference": "Patient/P2"}}
    (ward.erase("P1-hb") if how == "deleted" else ward.record(moved)).settle()
    assert ward.case["revision"] == 2 and "Haemoglobin" in ward.result()["basis"]["missing"]


def test_benign_pathology_withdraws_the_result(ward):
    scored(ward).record(
        report("P1", "path", "2020-04-20", "Right kidney, partial nephrectomy: Oncocytoma")
    ).settle()
    (assessment,) = ward.assessments()
    assert assessment["status"] == "entered-in-error" and "prediction" not in assessment
    assert "benign" in said(ward.reports()[-1])[0]


def test_the_wait_ends_unaided_and_then_the_watch(ward):
    scored(ward).pass_time(days=89).settle(recheck=False)
    assert statuses(ward) == ["preliminary"]
    ward.pass_time(days=2).settle(recheck=False)
    ward.pass_time(days=179).record(staged()).settle()
    assert statuses(ward) == ["preliminary", "final", "amended"]
    ward.pass_time(days=181).record(staged(stage="pT1a")).settle()
    assert ward.case["revision"] == 3


def test_no_wait_ends_during_an_outage(ward):
    scored(ward).record(staged())
    (ward.folder / "ehr/half.json").write_text('{"resourceType": "Bun')
    ward.pass_time(days=400).settle()
    assert statuses(ward) == ["preliminary"] and "cannot be read" in ward.case["delay"]
    ward.erase("half").pass_time(minutes=5).settle()
    assert statuses(ward) == ["preliminary", "final"]
    assert ward.used()["pt"] == "T3a" and ward.case["delay"] is None


def test_a_runtime_that_is_down_delays_the_case(ward, monkeypatch):
    def down(*_):
        raise RuntimeDown("Triton answered UNAVAILABLE")

    with monkeypatch.context() as patch:
        patch.setattr(ward.site.runtime, "_call", down)
        scored(ward)
    assert (ward.case["state"], ward.case["delay"]) == ("waiting", "Triton answered UNAVAILABLE")
    assert ward.pass_time(minutes=1).settle(recheck=False).case["revision"] == 1


def test_going_live_releases_only_new_results(ward):
    ward.restart(routes=[KIDNEY_ROUTE | {"mode": "shadow"}])
    assert scored(ward).case["summary"] and not ward.case["released"]
    ward.restart(routes=[KIDNEY_ROUTE])
    ward.settle().pass_time(days=91).settle()
    assert ward.sent == [] and ward.assessments() == []
    ward.record(staged()).settle()
    assert statuses(ward) == ["final"]
    assert "PredecessorDocumentsSequence" not in ward.reports()[0]


def test_a_live_result_is_withdrawn_when_its_successor_stays_in_shadow(ward):
    scored(ward).restart(routes=[KIDNEY_ROUTE | {"mode": "shadow"}])
    ward.record(staged()).settle()
    assert statuses(ward) == ["preliminary", "entered-in-error"]
    assert len(ward.reports()) == 2 and ward.used()["pt"] == "T3a"


def test_a_destination_that_is_down_gets_only_the_newest_and_delays_no_other(ward, monkeypatch):
    ward.restart(
        dicom={
            "peers": [
                PACS | {"patient_id_system": "urn:oid:2.999.1"},
                PACS | {"name": "vna", "ae_title": "VNA"},
            ]
        },
        routes=[KIDNEY_ROUTE | {"send_to": ["pacs", "vna"]}],
    )
    working = sending.send

    def flaky(title, peer, paths):
        if peer.name == "vna":
            raise Outage("vna answered with status A700")
        working(title, peer, paths)

    with monkeypatch.context() as patch:
        patch.setattr(sending, "send", flaky)
        scored(ward).record(staged()).settle()
    assert (len(ward.reports()), ward.reports("vna")) == (2, [])
    assert ward.case["deliveries"][-1]["error"] == "vna answered with status A700"
    ward.pass_time(minutes=5).settle()
    assert ward.reports("vna") == ward.reports()[1:]


def test_a_destination_taken_off_the_route_is_still_told(ward):
    scored(ward).restart(routes=[KIDNEY_ROUTE | {"send_to": []}])
    ward.operator.withdraw(ward.case["id"], "wrong outline")
    assert "wrong outline" in said(ward.settle().reports()[-1])[0]


def test_an_operators_withdrawal_lasts_until_a_retry(ward):
    case = scored(ward).case["id"]
    ward.operator.withdraw(case, "wrong outline")
    ward.settle(recheck=False).record(staged()).settle()
    assert statuses(ward) == ["preliminary", "entered-in-error"]
    ward.operator.retry(case, "outline corrected")
    assert statuses(ward.settle(recheck=False))[-1] == "final"


def test_an_operator_supplies_an_input_and_clears_it(any_ward):
    ward = any_ward
    case = ward.record(staged(stage="pT2 or pT3")) and scored(ward).case["id"]
    for name, value, why in (
        ("pt", "T9", "is not"),
        ("stage", "T1", "not an input"),
        ("age", "400", "plausible"),
    ):
        with pytest.raises(UsageError, match=why):
            ward.operator.supply(case, name, value, "report", "read it")
    ward.operator.supply(case, "pt", "pt2A", "addendum of 2 May", "the first report was unclear")
    ward.settle(recheck=False)
    assert any(
        "T2a (entered by an operator from addendum of 2 May" in line
        for line in said(ward.reports()[0])
    )
    ward.operator.supply(case, "pt", None, "", "entered on the wrong case")
    assert ward.settle(recheck=False).case["state"] == "held"


def test_a_replay_uses_frozen_evidence(ward):
    scored(ward).record(staged()).settle().erase("P1-hb").erase("P1")
    first, again = ward.operator.replay(ward.case["id"], 1)
    last, _ = ward.operator.replay(ward.case["id"], None)
    assert first == again and agree(first, again) and not agree(first, last)


def test_a_result_overtaken_by_a_correction_is_never_published(ward, monkeypatch):
    study = kidney_study()
    run = ward.site.runtime._call

    def while_scoring(*args):
        monkeypatch.setattr(ward.site.runtime, "_call", run)
        for dataset in study:
            dataset.PatientID = "P2"
        ward.receive(study)
        return run(*args)

    monkeypatch.setattr(ward.site.runtime, "_call", while_scoring)
    ward.record(*kidney_record(), *kidney_record("P2")).receive(study).settle()
    assert [report.PatientID for report in ward.reports()] == ["P2"]
