"""Storage commitment, with Orthanc and with a PACS that is slow, forgetful or silent."""

import copy
from datetime import timedelta

import httpx
import pytest
from pydicom import Dataset
from sqlalchemy import select

from gateway import service
from gateway.dicom import committing
from gateway.store.tables import Delivery, now
from tests.peers import COMMITMENT, Pacs, audited, doctor, last_error, scored, sending_to, states
from tests.servers.process import wait_for
from tests.ward import PACS, staged

COMMITS = {"commitment": True}


@pytest.fixture
def silent(pacs, monkeypatch):
    monkeypatch.setattr(committing, "REPORT_WAIT_S", 0)
    pacs.silent = True
    return pacs


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(committing, "REPORT_WAIT_S", 60)


def later(ward):
    return ward.pass_time(minutes=1).settle(recheck=False)


def call_back(ward, pacs, report, **options):
    with service.receiving(ward.site):
        return pacs.call_back(ward.site.settings.dicom.port, report, **options)


def test_orthanc_commits_and_is_sent_again_what_it_has_lost(ward, orthanc, monkeypatch):
    def own_reports():
        return [each for each in orthanc.instances("SR") if each.PatientID == "KEPT"]

    def losing(*arguments):
        monkeypatch.setattr(committing, "request", request)
        lost.extend(own_reports())
        with httpx.Client(base_url=orthanc.url, trust_env=False) as client:
            (found,) = client.post("/tools/lookup", content=lost[0].SOPInstanceUID).json()
            client.delete(found["Path"]).raise_for_status()
        request(*arguments)

    request, lost = committing.request, []
    monkeypatch.setattr(committing, "request", losing)
    address = {"ae_title": orthanc.ae_title, "port": orthanc.dicom_port}
    sending_to(ward, PACS | address | COMMITS, port=orthanc.oncogate_port)
    with service.receiving(ward.site):
        scored(ward, "KEPT")
        wait_for(lambda: states(later(ward)) == [(1, "committed")])
    assert own_reports() == lost and last_error(ward) is None
    (shown,) = ward.show(ward.case)["deliveries"]
    assert shown["object"] == "sr" and shown["sent_at"] < shown["committed_at"]
    trail = audited(ward, "deliver", "commitment_failed", "committed")
    assert [r.action for r in trail] == ["deliver", "commitment_failed", "deliver", "committed"]
    assert trail[1].detail["cause"] == "pacs reported 0112 (no such instance)"
    assert doctor(ward)["peer pacs commitment"][1].startswith("last committed at")


def test_one_request_is_answered_on_its_own_association(ward, pacs, patient):
    scored(sending_to(ward, pacs.settings | COMMITS | {"summary": "pdf"}))
    assert states(ward) == [(1, "committed")] * 2 and wait_for(lambda: pacs.answers_to_reports) == [
        0
    ]
    (request,) = pacs.requests
    assert [
        (item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID)
        for item in request.ReferencedSOPSequence
    ] == [(dataset.SOPClassUID, dataset.SOPInstanceUID) for dataset in pacs.held]


def test_a_report_counts_after_a_restart_but_only_from_the_peer_that_was_asked(ward, silent):
    scored(sending_to(ward, silent.settings | COMMITS))
    ward.restart(
        dicom={"peers": [silent.settings | COMMITS, PACS | {"name": "b", "ae_title": "B"}]}
    )
    report, empty = silent.report(silent.requests[0]), Dataset()
    unknown, other_class = copy.deepcopy(report), copy.deepcopy(report)
    unknown.TransactionUID, empty.PatientID = "1.2.3", ""
    other_class.ReferencedSOPSequence[0].ReferencedSOPClassUID = "1.2.3"
    with service.receiving(ward.site):
        port = ward.site.settings.dicom.port
        for wrong, title in (report, "B"), (unknown, "PACS"), (empty, "PACS"):
            assert silent.call_back(port, wrong, title) == 0x0115
        silent.call_back(port, other_class)
        assert states(ward) == [(1, "awaiting_commitment")] and "left it out" in last_error(ward)
        assert [silent.call_back(port, report) for _ in range(2)] == [0, 0]
    assert states(ward) == [(1, "committed")] and len(audited(ward, "committed")) == 1
    assert [r.actor for r in audited(ward, "commitment_unasked")] == ["peer:b", *["peer:pacs"] * 2]


def test_silence_is_asked_about_ever_less_often(ward, silent):
    scored(sending_to(ward, silent.settings | COMMITS))
    with ward.site.database.write() as session:
        session.scalars(select(Delivery)).one().sent_at -= timedelta(hours=3)
    later(ward)
    with ward.site.database.read() as session:
        wait = session.scalars(select(Delivery)).one().due_at - now()
    assert round(wait / timedelta(hours=1)) == 3 and "no report came" in last_error(ward)
    assert len({r.TransactionUID for r in silent.requests}) == 2 and len(silent.held) == 1
    passed, detail = doctor(ward)["peer pacs commitment"]
    assert not passed and "must be able to call ONCOGATE on port" in detail
    later(sending_to(ward, silent.settings))
    assert (states(ward), last_error(ward)) == ([(1, "sent")], None)


def test_an_older_revision_that_was_lost_is_not_sent_over_a_newer(ward, silent):
    scored(sending_to(ward, silent.settings | COMMITS)).record(staged()).settle()
    del silent.held[0]
    for request in silent.requests:
        call_back(ward, silent, silent.report(request))
    assert states(later(ward)) == [(1, "superseded"), (2, "committed")] and len(silent.held) == 1


@pytest.mark.parametrize(
    ("reason", "state", "stored", "asked"),
    [(0x0110, "refused", 3, 3), (0x0213, "awaiting_commitment", 1, 3), (0x0122, "sent", 1, 1)],
)
def test_the_reason_decides_what_is_done_again(
    ward, pacs, monkeypatch, reason, state, stored, asked
):
    def until_reported(*arguments):
        before = len(audited(ward, "commitment_failed"))
        request(*arguments[:-1], lambda: len(audited(ward, "commitment_failed")) > before)

    request, pacs.judge = committing.request, lambda _: reason
    monkeypatch.setattr(committing, "request", until_reported)
    monkeypatch.setattr(committing, "REPORT_WAIT_S", 60)
    later(later(scored(sending_to(ward, pacs.settings | COMMITS))))
    assert (states(ward), len(pacs.held), len(pacs.requests)) == ([(1, state)], stored, asked)
    assert f"not committed: pacs reported {reason:04X}" in last_error(ward)


def test_a_peer_without_commitment_still_gets_its_results(ward):
    with Pacs(refuses=[COMMITMENT]) as pacs:
        scored(sending_to(ward, pacs.settings | COMMITS)).record(staged()).settle()
        passed, detail = doctor(ward)["peer pacs commitment"]
    assert pacs.modalities == ["SR", "SR"] and "not accept Storage Commitment" in last_error(ward)
    assert not passed and "set commitment = false" in detail
