"""What hospitals send, and what goes wrong on the way."""

import copy
import hashlib
import os
import shutil
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path
from types import SimpleNamespace

import pydicom
import pytest
from prometheus_client import REGISTRY
from pydicom import Dataset, dcmread, uid
from sqlalchemy import select
from sqlalchemy.exc import OperationalError
from structlog.testing import capture_logs

from gateway.dicom.headers import Header, read_header
from gateway.dicom.refusals import Refused
from gateway.routing import intake
from gateway.routing.inflow import Inflow
from gateway.store import audit, studies
from gateway.store.tables import InstanceRow
from tests import slides
from tests.caller import (
    CT,
    Caller,
    abort,
    audited,
    body,
    data_set,
    gateway,
    pdu,
    spooled,
    stored,
)
from tests.instances import BODY, HEAD, IMAGE, STORE, element, item, variant
from tests.servers.process import wait_for
from tests.ward import PACS, encoded, kidney_record, kidney_study

UIDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")


def push(port, datasets):
    """Over an association for each."""
    for dataset in datasets:
        with Caller(port) as caller:
            caller.associate((dataset.SOPClassUID, CT[1]))
            assert caller.store(dataset, sop_class=dataset.SOPClassUID).Status == 0
            caller.release()


def inflow(ward):
    return closing(Inflow(ward.site, ward.site.settings.peer("pacs")))


def send_files(ward, paths):
    """Each one's data set goes as it is. It must be stored so, with the header pydicom reads."""
    sent = {}
    for path in paths:
        with path.open("rb") as file:
            pydicom.filereader.read_preamble(file, False)
            syntax = pydicom.filereader._read_file_meta_info(file).TransferSyntaxUID
            sent[file.read()] = syntax, dcmread(path)
    syntaxes = sorted({syntax for syntax, _ in sent.values()})
    with gateway(ward) as port, Caller(port) as caller:
        caller.associate(*((CT[0], syntax) for syntax in syntaxes))
        for data, (syntax, dataset) in sent.items():
            status = caller.store(data, 2 * syntaxes.index(syntax) + 1).Status
            assert status == 0, dataset.filename
    with ward.site.database.read() as session:
        rows = session.scalars(select(InstanceRow).order_by(InstanceRow.arrival)).all()
    for row, (data, (_, dataset)) in zip(rows, sent.items(), strict=True):
        assert data_set(ward.site.spool.path(row.digest).read_bytes()) == data
        for _ in dataset.iterall() if "PixelData" not in dataset else dataset:
            pass
        assert Header.model_validate(row.header) == read_header(dataset), dataset.filename


def test_every_real_study_passes(ward, shared):
    files = sorted((shared / "studies").rglob("*.dcm"))
    assert len(files) > 340
    send_files(ward, files)


@pytest.mark.filterwarnings("ignore")
def test_pydicoms_ordinary_samples_pass_and_its_truncated_ones_do_not(ward):
    root, ordinary = Path(pydicom.__file__).parent / "data", []
    for path in sorted(path for path in root.glob("*_files/**/*") if path.is_file()):
        with suppress(pydicom.errors.InvalidDicomError):
            dataset = dcmread(path, specific_tags=UIDS)
            if all(map(dataset.get, UIDS)) and dataset.file_meta.get("TransferSyntaxUID"):
                ordinary.append(path)
    cut = [path for path in ordinary if "truncated" in path.name]
    ordinary = [path for path in ordinary if path not in cut]
    assert len(ordinary) > 100 and len(cut) == 2
    send_files(ward, ordinary)
    for path in cut:
        with pytest.raises(Refused, match="cut short"):
            intake.accept(ward.site, ward.site.settings.peer("pacs"), path.read_bytes())


def test_every_attribute_of_a_header_survives_the_short_way_of_reading_it(ward):
    issuer = Dataset()
    issuer.UniversalEntityID, issuer.UniversalEntityIDType = "2.999.7", "ISO"
    image = variant(
        SpecificCharacterSet=["", "ISO 2022 IR 87"],
        SeriesDescription="腎臓",
        IssuerOfPatientID="WEST",
        IssuerOfPatientIDQualifiersSequence=[issuer],
        PatientBirthDate="19600115",
        PatientSex="F",
        PatientAge="060Y",
        StudyDate="",
        AcquisitionDate="20200311",
        AccessionNumber="A1",
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
        Modality="SM",
        Laterality="L",
    )
    header = intake.accept(ward.site, ward.site.settings.peer("pacs"), encoded(image))
    assert header == read_header(image) and header.description == "腎臓"
    unset = Header.model_fields.keys() - header.model_dump(exclude_defaults=True).keys()
    assert unset == {"layer", "ours", "rejects"}


@pytest.mark.parametrize("ending", [abort(), b""], ids=len)
def test_an_instance_that_is_broken_off_leaves_nothing_and_can_be_resent(ward, ending):
    large = HEAD + element(0x7FE0, 0x10, b"OW", 3 << 20, bytes(3 << 20))
    with gateway(ward) as port:
        with Caller(port) as caller:
            caller.associate().send(STORE + pdu((1, 0, large[:700_000])) * 2)
            wait_for(lambda: any(path.stat().st_size for path in spooled(ward)))
            caller.send(ending)
        wait_for(lambda: not spooled(ward))
        with Caller(port) as caller:
            assert caller.associate().store(large).Status == 0
    assert [data_set(path.read_bytes()) for path in spooled(ward)] == [large]


def test_the_same_instance_twice_changes_nothing_and_other_content_holds_the_case(ward):
    study = kidney_study()
    with gateway(ward.record(*kidney_record())) as port:
        push(port, study)
        ward.settle()
        # Now with a file header that differs, as from another sender's software.
        push(port, study[:3])
        ward.receive(study[:3]).settle()
        assert (ward.case["revision"], len(ward.reports())) == (1, 1)
        assert (len(stored(ward)), len(audited(ward, "receive"))) == (14, 17)
        study[0].PixelData = bytes(len(study[0].PixelData))
        push(port, study[:1])
    assert (ward.settle().case["state"], len(stored(ward))) == ("held", 15)


def test_all_that_we_send_is_ignored_when_it_comes_back(ward):
    peer = PACS | {"summary": ["image", "pdf"], "rejection_notes": True}
    study = kidney_study(tumours=[((-72, 28, 0), 33)])
    with gateway(ward.record(*kidney_record()), peers=[peer]) as port:
        ward.receive(study).settle()
        ward.operator.withdraw(ward.case["id"], "a test")
        ours = [dataset for _, dataset in ward.settle().sent]
        assert {dataset.Modality for dataset in ours} >= {"SR", "DOC", "KO"}
        assert uid.SecondaryCaptureImageStorage in {dataset.SOPClassUID for dataset in ours}
        before = spooled(ward), ward.case
        push(port, ours)
    assert (spooled(ward), ward.settle().case) == before
    assert len(audited(ward, "ignore_own_result")) == len(ours)


def test_other_objects_in_a_study_are_accepted_and_left_unused(ward):
    study = kidney_study()
    before = ward.record(*kidney_record()).receive(study).settle().result()
    kinds = {
        uid.XRayRadiationDoseSRStorage: "SR",
        uid.EncapsulatedPDFStorage: "DOC",
        uid.SecondaryCaptureImageStorage: "CT",
        "1.3.12.2.1107.5.9.1": "CT",
    }
    others = [copy.deepcopy(study[0]) for _ in kinds]
    for other, (other.SOPClassUID, other.Modality) in zip(others, kinds.items(), strict=True):
        other.SOPInstanceUID, other.SeriesInstanceUID = uid.generate_uid(), uid.generate_uid()
        del other.ImagePositionPatient, other.ImageOrientationPatient, other.PixelSpacing
        if other.SOPClassUID != uid.SecondaryCaptureImageStorage:
            del other[0x00280000:0x7FE10000]
    others[1].EncapsulatedDocument = b"%PDF-1.4" + bytes(100_000)
    # A private sequence that holds rubbish.
    others[3].add_new(0x00291010, "UN", item(99) + b"rubbish!")
    with gateway(ward) as port:
        push(port, others)
    assert len(stored(ward)) == len(study) + 4
    assert (ward.settle().case["revision"], ward.result()) == (1, before)


@pytest.mark.filterwarnings("ignore")
def test_a_uid_is_never_a_path(any_ward):
    names = [
        "../../outside",
        str(any_ward.folder / "x")[:64],
        "..\\1",
        "1.2.03.é",
        "1.2\0.3",
        "9" * 99,
    ]
    with gateway(any_ward) as port, Caller(port) as caller:
        caller.associate()
        before = set(any_ward.folder.rglob("*"))
        for name in names:
            image = variant(SOPInstanceUID=name, SeriesInstanceUID=name, StudyInstanceUID=name)
            assert caller.store(image, uid="../../outside").Status == 0
        for image in (variant(StudyInstanceUID="9" * 3000), variant(StudyInstanceUID="")):
            assert caller.store(image).Status == 0xC000
    new = {path for path in any_ward.folder.rglob("*") if "oncogate.db" not in path.name} - before
    assert new == set(stored(any_ward)) and len(new) == len(names)


def test_a_slide_of_2_gb_streams_in_constant_memory(ward):
    frames, frame = 2049, item((1 << 20) - 16) + bytes((1 << 20) - 16)
    slide = slides.instance((256, 256 * frames), (256, 256), [b"00"] * frames)
    del slide.PixelData
    head = body(slide) + element(0x7FE0, 0x10, b"OB", 0xFFFFFFFF, item(0))
    with gateway(ward) as port, Caller(port) as caller:
        caller.associate((slide.SOPClassUID, uid.JPEGBaseline8Bit)).send(STORE + pdu((1, 0, head)))
        caller.socket.settimeout(600)
        each = pdu((1, 0, frame))
        tracemalloc.start()
        try:
            for _ in range(frames):
                caller.send(each)
            caller.send(pdu((1, 2, item(0, 0xE0DD))))
            assert caller.response().Status == 0 and tracemalloc.get_traced_memory()[1] < 8 << 20
        finally:
            tracemalloc.stop()
    (file,) = stored(ward)
    assert file.stat().st_size > 2 << 30
    file.unlink()


def test_a_nearly_full_disk_refuses_alerts_and_lets_accepted_work_finish(ward, monkeypatch):
    with gateway(ward.record(*kidney_record())) as port, capture_logs() as logged:
        push(port, kidney_study())
        with monkeypatch.context() as patch, Caller(port) as caller:
            patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=900 << 20))
            reply = caller.associate().store(IMAGE)
            assert (reply.Status, reply.ErrorComment[:23]) == (0xA700, "The disk is nearly full")
            assert REGISTRY.get_sample_value("oncogate_disk_low") == 1
            assert REGISTRY.get_sample_value("oncogate_disk_free_bytes") == 900 << 20
            assert len(ward.settle().reports()) == 1
            patch.undo()
            assert caller.store(IMAGE).Status == 0
    alerts = [(line["event"], line["log_level"]) for line in logged if "disk" in line["event"]]
    assert alerts[0] == ("disk.low", "error") and alerts[-1] == ("disk.recovered", "info")
    assert REGISTRY.get_sample_value("oncogate_disk_low") == 0
    assert [entry.detail["status"] for entry in audited(ward, "refuse")] == ["A700"]


@pytest.mark.parametrize("failing", ["os.fsync", "os.open", "os.pwrite"])
def test_a_failing_disk_refuses_and_leaves_nothing(ward, monkeypatch, failing):
    def full(*_):
        raise OSError(28, "No space left on device")

    with inflow(ward) as flow:
        with monkeypatch.context() as patch, pytest.raises(Refused) as refusal:
            patch.setattr(failing, full)
            flow.write(encoded(IMAGE))
            flow.end()
        assert refusal.value.status == 0xA700
        flow.write(encoded(IMAGE))
        flow.end()
        flow.finish()
    assert spooled(ward) == stored(ward) != []


def stage(ward, datasets):
    """Acknowledged, and not yet recorded."""
    with inflow(ward) as flow:
        for dataset in datasets:
            flow.write(encoded(dataset))
            flow.end()
    return [receipt.file.path for receipt in ward.site.spool.backlog.waiting]


def test_a_start_records_each_whole_sealed_file_once_and_in_order(any_ward):
    ward, moved = any_ward, variant(SOPInstanceUID=IMAGE.SOPInstanceUID, PatientID="P2")
    older, _ = stage(ward, [IMAGE, moved])
    revived = older.read_bytes()
    intake.record_backlog(ward.site)
    # A power cut can undo a removal, and tear a file that was not yet acknowledged.
    older.write_bytes(revived)
    (older.parent / "0123456789").write_bytes(revived)
    later = [variant(PatientID=f"P{number}") for number in range(3, 9)]
    *_, torn = stage(ward, later)
    torn.write_bytes(torn.read_bytes()[:-9] + bytes(9))
    ward.restart()
    intake.recover(ward.site)
    assert [dcmread(file).PatientID for file in stored(ward)] == [f"P{n}" for n in range(1, 8)]
    assert [entry.actor for entry in audited(ward, "receive")] == ["peer:pacs"] * 7
    assert spooled(ward, "incoming") == []
    for file in stored(ward):
        assert hashlib.sha256(bytes(128) + file.read_bytes()[128:]).hexdigest() == file.name
    with ward.site.database.read() as session:
        assert audit.verify(session).fault is None


def test_the_backlog_outlasts_an_outage_a_lost_file_and_a_disk_with_no_links(ward, monkeypatch):
    def down():
        raise OperationalError("", None, OSError())

    def unsupported(*_):
        raise PermissionError

    lost, *_ = stage(ward, [variant() for _ in range(3)])
    with monkeypatch.context() as patch:
        patch.setattr(ward.site.database, "write", down)
        patch.setattr(ward.site.database, "read", down)
        with pytest.raises(OperationalError):
            intake.record_backlog(ward.site)
        with pytest.raises(Refused, match="send it again"):
            stage(ward, [variant()])
    lost.unlink()
    monkeypatch.setattr(os, "link", unsupported)
    intake.record_backlog(ward.site)
    assert [dcmread(file).PixelData for file in stored(ward)] == [IMAGE.PixelData] * 2


def test_a_part_of_our_own_move_must_have_been_asked_for(ward):
    with gateway(ward) as port, Caller(port) as caller:
        caller.associate()
        statuses = [caller.store(BODY, originator=title).Status for title in ("ONCOGATE", "VIEWER")]
    assert statuses == [0xA900, 0]


def test_associations_at_once_share_commits_and_lose_nothing(any_ward):
    images = [body(variant()) for _ in range(40)]

    def sender(offset):
        with Caller(port) as caller:
            caller.associate()
            # Each also sends what its neighbour does.
            assert {caller.store(images[(offset + n) % 40]).Status for n in range(20)} == {0}
            caller.release()

    with gateway(any_ward) as port, ThreadPoolExecutor(4) as pool:
        list(pool.map(sender, range(0, 40, 10)))
        assert sorted(data_set(file.read_bytes()) for file in stored(any_ward)) == sorted(images)
    assert len(audited(any_ward, "receive")) == 80 and len(spooled(any_ward)) == 40
    with any_ward.site.database.read() as session:
        assert studies.totals(session, IMAGE.StudyInstanceUID)[0] == 40
        assert audit.verify(session).fault is None


def test_pixels_that_cannot_be_decoded_stop_only_their_own_case(ward):
    broken, sound = kidney_study("P1"), kidney_study("P2")
    broken[-1].PixelData = broken[-1].PixelData[:100]
    with gateway(ward.record(*kidney_record("P1"), *kidney_record("P2"))) as port:
        push(port, [*broken, *sound])
    assert [report.PatientID for report in ward.settle().reports()] == ["P2"]
    assert ward.cases("P1")[0]["reason"]
