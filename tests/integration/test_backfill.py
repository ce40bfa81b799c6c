"""Old studies from a real Orthanc: the same cases as live ones, and nothing sent."""

from copy import deepcopy
from datetime import date

import httpx
import pytest
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from gateway.dicom import archive, commands
from gateway.errors import Outage
from gateway.routing import backfill, lesions, workflow
from gateway.routing.accessions import Accession
from gateway.store.tables import now
from tests.archives import audited, forward, held, uids
from tests.servers import Orthanc
from tests.servers.oncogate import OncoGate
from tests.servers.process import wait_for
from tests.unit.test_routing import SURGERY
from tests.ward import KIDNEY_ROUTE, LEFT, RIGHT, Ward, kidney_record, kidney_study, staged

MARCH = (date(2020, 3, 9), date(2020, 3, 11))
USER = "user:test"
SHADOW = KIDNEY_ROUTE | {"mode": "shadow"}


def queued(ward, days=MARCH, accessions=(), routes=(), deliver=False):
    site = ward.site
    chosen = backfill.routes_for(site, routes, deliver)
    named = [Accession(number) for number in accessions]
    job = backfill.Backfill(
        site, backfill.peer_for(site, None), chosen, None if named else days, named, deliver
    )
    job.start(job.find(USER)[0], USER)
    return job


def backfilled(ward, **options):
    queued(ward, **options)
    return ward.settle()


def outward(ward):
    return [dataset.SOPInstanceUID for _, dataset in ward.sent], ward.assessments()


def test_backfilled_studies_make_the_cases_that_live_ones_do_and_none_goes_out(
    pacs, at_pacs, tmp_path
):
    studies = [
        kidney_study(day="2020-01-12", tumours=((RIGHT, 25),), AccessionNumber="A1"),
        kidney_study(AccessionNumber="A2"),
        kidney_study(day="2020-08-03", tumours=(), AccessionNumber="A3"),
    ]
    head = kidney_study(BodyPartExamined="HEAD", AccessionNumber="A4")[:1]
    pacs.upload(*head, *(dataset for study in studies for dataset in study))
    ward, live = at_pacs("c-move").record(SURGERY), Ward(tmp_path / "live")
    job = queued(ward, accessions=["A3", "A4", "A2", "A1"])
    ward.settle()
    assert job.progress()[0] == {"done": 3, "skipped": 1} and held(ward) == uids(*studies)
    assert job.cases() == {"scored": 1, "not_scored": 1}

    # Late evidence, an operator and the end of the watch's checks all leave it where it is.
    ward.record(staged()).settle().operator.retry(ward.cases()[0]["id"], "again")
    ward.pass_time(days=2).settle()
    assert outward(ward) == ([], []) and ward.cases()[0]["revision"] > 1

    live.record(*kidney_record(), SURGERY, staged())
    for study in studies:
        live.receive(study).settle()
    for theirs, ours in zip(live.cases(), ward.cases(), strict=True):
        keys = ("anchor", "studies", "state", "reason", "summary")
        assert [theirs[key] for key in keys] == [ours[key] for key in keys]
    live.close()


def test_a_move_that_does_not_say_whose_it_is_is_still_no_live_work(pacs, at_pacs, monkeypatch):
    read = commands.decode
    monkeypatch.setattr(commands, "decode", lambda *a: read(*a)._replace(originator=""))
    study = kidney_study()
    pacs.upload(*study[:-1])
    ward = backfilled(at_pacs("c-move"))
    pacs.upload(study[-1])
    forward(ward.pass_time(hours=2), study[-1:]).settle()
    assert ward.case["state"] == "scored" and outward(ward) == ([], [])


@pytest.mark.parametrize("how", ["asked", "forwarded", "later scan"])
def test_a_backfilled_case_goes_out_once_it_is_asked_for_or_live(pacs, at_pacs, how):
    study, later = kidney_study(), kidney_study(day="2020-03-20")
    pacs.upload(*study, *later)
    ward = backfilled(at_pacs("c-move"))
    case = ward.case["id"]
    if how == "asked":
        backfilled(ward, deliver=True)
    else:
        forward(ward, study if how == "forwarded" else later).settle()
    assert len(ward.reports()) == 1 and ward.case["id"] == case
    assert [assessment["status"] for assessment in ward.assessments()] == ["preliminary"]


def test_a_backfill_neither_changes_nor_hides_a_live_result(pacs, at_pacs, monkeypatch):
    study = kidney_study(day="2020-03-09")
    later = kidney_study(tumours=((RIGHT, 45), (LEFT, 25)))
    pacs.upload(*study, *later)
    ward = forward(at_pacs(), study).settle()
    before = outward(ward)
    right, left = backfilled(ward).cases()
    assert outward(ward) == before and len(audited(ward, "receive")) == len(study + later)
    assert right["backfilled"] == [later[0].StudyInstanceUID] and not right["withheld"]
    assert left["anchor"] == "kidney:left" and "both kidneys have a tumour" in left["reason"]

    find, bad = lesions.find, later[0].StudyInstanceUID
    monkeypatch.setattr(lesions, "find", lambda s, *a: 1 / 0 if s.uid == bad else find(s, *a))
    assert outward(ward.settle()) == before and ward.cases()[-1]["state"] == "failed"

    ward.record(staged()).settle()
    assert [assessment["status"] for assessment in ward.assessments()] == ["final"]


def test_a_new_route_is_backfilled_on_studies_that_are_here_without_sending(pacs, at_pacs):
    pacs.upload(*(study := kidney_study()))
    ward = forward(at_pacs(routes=[]), study).settle()
    ward.restart(routes=[KIDNEY_ROUTE, KIDNEY_ROUTE | {"name": "other"}])
    backfilled(ward, routes=["kidney"])
    assert (ward.case["route"], ward.case["state"]) == ("kidney", "scored")
    assert outward(ward) == ([], []) and len(audited(ward, "receive")) == len(study)


def test_live_work_goes_first_and_an_interrupted_backfill_resumes(
    pacs, at_pacs, postgres, monkeypatch
):
    old = [kidney_study(who, tumours=())[:2] for who in ("P2", "P3")]
    live = kidney_study(day="2020-03-20")
    pacs.upload(*live, *old[0], *old[1])
    ward = at_pacs(database=postgres.new_database())
    job, started, start = queued(ward), [], ward.start
    ward.receive(live).pass_time(hours=1)

    def pausing(work, key):
        started.append(work)
        start(work, key)
        if work is workflow.fetch:
            job.pause(USER)

    with monkeypatch.context() as patch:
        patch.setattr(ward, "start", pausing)
        ward.settle()
    assert started.index(workflow.deliver) < started.index(workflow.fetch)
    assert job.progress()[0] == {"done": 1, "pending": 1}

    def down(*_):
        raise Outage("pacs does not answer")

    queued(ward)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "querying", down)
        for _ in range(15):
            ward.pass_time(minutes=6).settle(recheck=False)
    assert job.progress() == ({"done": 1, "pending": 1}, "pacs does not answer")
    ward.pass_time(minutes=6).settle()
    assert job.progress()[0] == {"done": 2} and len(audited(ward, "receive")) == len(live) + 4
    assert job.cases() == {"held": 2}


def test_a_study_that_is_not_the_listed_patients_is_refused(pacs, at_pacs):
    study = kidney_study()
    pacs.upload(*study)
    job = queued(ward := at_pacs("wado"))
    pacs.clear()
    for dataset in study:
        dataset.PatientID = "P2"
    pacs.upload(*study)
    assert held(ward.settle()) == set()
    assert job.failures() == [(study[0].StudyInstanceUID, "pacs gave instances of another patient")]


def test_a_study_that_the_pacs_has_moved_is_fetched_again(pacs, at_pacs):
    pacs.upload(*(study := kidney_study()))
    ward = backfilled(at_pacs()).record(*kidney_record("P2"))
    pacs.clear()
    for dataset in study:
        dataset.PatientID = "P2"
    pacs.upload(*study)
    assert [report.PatientID for report in backfilled(ward, deliver=True).reports()] == ["P2"]


def test_a_delivered_study_that_was_fetched_too_early_is_completed(pacs, at_pacs):
    study = kidney_study()
    pacs.upload(*study[2:])
    ward = backfilled(at_pacs(), routes=["kidney"], deliver=True)
    pacs.upload(*study[:2])
    assert held(ward.pass_time(seconds=31).settle().pass_time(seconds=6).settle()) == uids(study)


def test_a_study_that_is_forwarded_while_it_is_fetched_is_live(pacs, at_pacs, monkeypatch):
    pacs.upload(*kidney_study())
    retrieve = archive.retrieve

    def after_a_push(*arguments):
        with httpx.Client(base_url=pacs.url, timeout=60, trust_env=False) as client:
            client.post("/modalities/oncogate/store", json=client.get("/studies").json())
        retrieve(*arguments)

    monkeypatch.setattr(archive, "retrieve", after_a_push)
    assert len(backfilled(at_pacs("c-move")).reports()) == 1


def test_a_study_that_is_forwarded_after_a_refused_move_is_live(pacs, at_pacs, monkeypatch):
    def refuse(*_):
        raise archive.NotRetrieved("pacs answered a retrieval with status A702")

    pacs.upload(*(study := kidney_study()))
    monkeypatch.setattr(archive, "retrieve", refuse)
    assert len(forward(backfilled(at_pacs("c-move")), study).settle().reports()) == 1


def test_a_backfill_adds_nothing_to_a_live_study(pacs, at_pacs):
    pacs.upload(*(study := kidney_study()))
    assert outward(backfilled(forward(at_pacs(), study[:-1]).settle())) == ([], [])


@pytest.mark.parametrize("which", ["same study", "other study"])
def test_a_backfill_does_not_renew_a_watch_that_has_ended(pacs, at_pacs, which):
    study = kidney_study(day="2020-03-10" if which == "same study" else "2020-03-20")
    other = kidney_study(day="2020-03-09", tumours=()) if which == "other study" else []
    pacs.upload(*study, *other)
    ward = forward(at_pacs(routes=[SHADOW]), study).settle()
    ward.pass_time(days=200).settle().pass_time(days=200).settle().restart(routes=[KIDNEY_ROUTE])
    before = ward.record(staged()).settle().case
    after = backfilled(ward).cases()[0]
    assert [after[key] for key in ("revision", "watched_until")] == [
        before[key] for key in ("revision", "watched_until")
    ]
    assert outward(ward.pass_time(days=100).settle()) == ([], [])
    ward.operator.retry(before["id"], "wanted")
    assert len(ward.settle().reports()) == 1


def test_a_watch_that_has_ended_still_withdraws_what_a_backfill_shows_wrong(pacs, at_pacs):
    pacs.upload(*(study := kidney_study()))
    ward = forward(at_pacs(), study).settle()
    ward.pass_time(days=200).settle().pass_time(days=200).settle().erase("P1").settle()
    assert [assessment["status"] for assessment in ward.assessments()] == ["final"]
    assert [a["status"] for a in backfilled(ward).assessments()] == ["entered-in-error"]


@pytest.mark.parametrize(
    "changes",
    [
        {"Modality": "OT", "SOPClassUID": SecondaryCaptureImageStorage},
        {"SOPClassUID": SecondaryCaptureImageStorage},
        {"BodyPartExamined": "CHEST"},
    ],
    ids=["capture", "dose report", "another route's"],
)
def test_a_push_that_is_no_work_for_a_route_releases_nothing_of_it(pacs, at_pacs, changes):
    pacs.upload(*(study := kidney_study()))
    ward, added = backfilled(at_pacs()), deepcopy(study[0])
    added.update({"SeriesInstanceUID": generate_uid(), "SOPInstanceUID": generate_uid(), **changes})
    pacs.upload(added)
    forward(ward.pass_time(days=3), [added]).settle().pass_time(hours=2).settle()
    assert ward.cases()[0]["withheld"] and outward(ward) == ([], [])


def test_a_shadow_result_is_released_by_deliver_and_not_by_going_live(pacs, at_pacs):
    pacs.upload(*(study := kidney_study()))
    ward, started = forward(at_pacs(routes=[SHADOW]), study).settle(), now()
    ward.restart(routes=[KIDNEY_ROUTE])
    assert outward(backfilled(ward.settle())) == ([], [])
    job = queued(ward, deliver=True)
    assert len(ward.settle().settle().reports()) == 1 and ward.case["revision"] == 2
    assert job.cases() == {"scored": 1} and job.results(started) == {"released for delivery": 1}
    assert len(backfilled(ward, deliver=True, days=(date(2020, 3, 10),) * 2).reports()) == 1
    assert job.results(now()) == {"released earlier": 1}


def test_the_command_has_the_running_service_do_it(tmp_path, oncogate):
    service, listed = OncoGate(tmp_path / "oncogate"), tmp_path / "list.csv"
    listed.write_text("Export\n\nMRN;Accession Number\nP1;A1\nP1;007\n", "utf-8-sig")
    with Orthanc(tmp_path / "orthanc", service.dicom_port, forwards=False) as pacs:
        pacs.upload(*kidney_study(AccessionNumber="A1"))
        Ward(service.folder).record(*kidney_record()).close()
        command = ("backfill", "--config", service.configure(pacs.dicom_port).config)
        days = ("--from", "2020-03-10", "--to", "10 March 2020")
        assert "start `oncogate serve` first" in oncogate(*command, *days, code=2)
        assert "A1" in oncogate(*command, *days, "--dry-run")
        with service:
            printed = oncogate(*command, "--accessions", listed, code=1)
            assert "Not found: line 5, 007 of patient P1" in printed
            assert "Cases: 1 scored" in printed and service.assessments() == []
            assert "Results: 1 not released. Nothing was delivered." in printed
            printed = oncogate(*command, *days, "--deliver")
            assert "Fetched: 1." in printed and "Results: 1 released for delivery.\n" in printed
            assert len(wait_for(lambda: pacs.instances("SR"), 90, "the report")) == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "give --from and --to, or --accessions"),
        (["--from", "2020-01-01"], "give --to too"),
        (["--from", "01/02/2020", "--to", "2020-03-01"], "--from: '01/02/2020' is ambiguous"),
        (["--from", "2020-03-02", "--to", "2020-03-01"], "--from must lie between"),
    ],
)
def test_unclear_dates_are_refused(oncogate, arguments, message):
    assert message in oncogate("backfill", "--config", "none.toml", *arguments, code=2)
