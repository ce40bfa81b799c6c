"""One instance, by C-STORE and by STOW-RS."""

import copy
import threading
import time
from io import BytesIO

import numpy as np
import pytest
from pydicom import Dataset, dcmread, uid

from gateway.connecting import Busy, Unreachable
from gateway.dicom import associations, sending
from gateway.dicom.storing import NotUnderstood, Refused
from gateway.errors import Outage
from gateway.settings import Peer
from tests.peers import Pacs, StoreScp, peer_at
from tests.servers.scripted import Scripted
from tests.ward import encoded, kidney_study

IMAGE, *_, OUTLINE = STUDY = [dcmread(BytesIO(encoded(each))) for each in kidney_study("STORED")]
COMPRESSED = copy.deepcopy(IMAGE)
COMPRESSED.compress(uid.RLELossless, generate_instance_uid=False)


def send(port, *items):
    return sending.send("ONCOGATE", peer_at(port), items)


def stow(url, *items):
    return sending.send("ONCOGATE", Peer(name="cloud", dicomweb={"url": url}), items)


def listing(keyword, instance=IMAGE.SOPInstanceUID, **attributes):
    """A STOW-RS response, as pydicom writes DICOM JSON."""
    answer, item = Dataset(), Dataset()
    item.update({"ReferencedSOPInstanceUID": instance, **attributes})
    setattr(answer, keyword, [item])
    return answer.to_json_dict()


@pytest.mark.parametrize(
    ("option", "syntax"), [("+xa", uid.RLELossless), ("+xi", uid.ImplicitVRLittleEndian)]
)
def test_dcmtk_gets_the_same_instance_in_a_syntax_that_it_takes(tmp_path, option, syntax):
    with StoreScp(tmp_path, option) as server:
        assert send(server.port, COMPRESSED, OUTLINE) == []
        image, outline = server.held()
    assert (image.file_meta.TransferSyntaxUID, image.SOPInstanceUID) == (
        syntax,
        IMAGE.SOPInstanceUID,
    )
    assert np.array_equal(image.pixel_array, IMAGE.pixel_array)
    assert outline.PixelData == OUTLINE.PixelData


def test_a_refused_class_or_syntax_is_named():
    with Pacs(refuses=[uid.SegmentationStorage]) as pacs:
        for items in ([OUTLINE], [IMAGE, OUTLINE]):
            with pytest.raises(Refused, match=r"pacs does not accept Segmentation Storage$"):
                send(pacs.port, *items)
        assert pacs.modalities == ["CT"]
    with Pacs(syntaxes=[uid.JPEG2000]) as pacs, pytest.raises(Refused, match="transfer syntax"):
        send(pacs.port, IMAGE)


def test_what_is_not_understood_is_offered_in_the_next_syntax(pacs):
    pacs.answer = lambda event: 0 if event.context.transfer_syntax.is_implicit_VR else 0xC000
    send(pacs.port, IMAGE)
    assert [d.file_meta.TransferSyntaxUID for d in pacs.held] == [uid.ImplicitVRLittleEndian]


def test_no_failure_status_counts_as_stored(pacs):
    for status, kind, meaning in (
        (0xA702, Busy, "out of resources"),
        (0x0110, Busy, "processing failure"),
        (0x0122, Refused, "SOP class not supported"),
        (0xA900, Outage, "data set does not match"),
        (0xC123, NotUnderstood, "cannot understand"),
        (0xFF00, Outage, "failure"),
    ):
        reply = Dataset()
        reply.Status, reply.ErrorComment = status, "no such patient: Doe"
        pacs.answer = lambda _, reply=reply: reply
        with pytest.raises(
            kind, match=rf"CT Image Storage with status {status:04X} \({meaning}"
        ) as e:
            send(pacs.port, IMAGE)
        assert type(e.value) is kind and "Doe" not in str(e.value)


@pytest.mark.parametrize(
    ("options", "kind", "cause"),
    [
        (["--abort-after"], Busy, "broke off"),
        (["--refuse"], Unreachable, "rejected ONCOGATE calling PACS"),
        (["--sleep-during", "30"], Busy, "no answer in time"),
    ],
)
def test_a_peer_that_breaks_off_or_stalls(tmp_path, monkeypatch, options, kind, cause):
    image = copy.deepcopy(IMAGE)
    if "--sleep-during" in options:
        monkeypatch.setattr(associations, "ANSWER_TIMEOUT_S", 0.5)
        # More than the sockets' buffers hold, so that our own writing blocks.
        image.PixelData = bytes(16 << 20)
    with StoreScp(tmp_path, *options) as server, pytest.raises(kind, match=cause):
        send(server.port, image)


def test_the_reactor_cannot_take_a_response_from_its_caller(pacs, monkeypatch):
    """The reactor is held just after its checkpoint, where a busy machine may leave it."""
    monkeypatch.setattr(associations, "ANSWER_TIMEOUT_S", 5)

    class Late(threading.Event):
        def wait(self):
            reached.set()
            while association.dimse.msg_queue.empty() and not over.is_set():
                time.sleep(0.001)
            return super().wait() if over.is_set() else True

    def slowly(*message):
        send_message(*message)
        answered.wait()
        time.sleep(0.2)

    reached, answered, over = threading.Event(), threading.Event(), threading.Event()
    pacs.answer = lambda _: answered.set() or 0
    with associations.associated(
        "ONCOGATE", peer_at(pacs.port), [IMAGE.SOPClassUID]
    ) as association:
        association._reactor_checkpoint = Late()
        send_message, association.dimse.send_msg = association.dimse.send_msg, slowly
        reached.wait()
        status = association.send_c_store(IMAGE)
        over.set()
    assert status.get("Status") == 0


def test_orthanc_stores_by_stow_what_was_sent(orthanc):
    for _ in range(2):
        assert stow(f"{orthanc.url}/dicom-web", *STUDY) == []
    held = [
        d for d in orthanc.instances("CT") + orthanc.instances("SEG") if d.PatientID == "STORED"
    ]
    assert held == STUDY
    broken = copy.deepcopy(IMAGE)
    del broken.SeriesInstanceUID
    with pytest.raises(Outage, match="cloud answered"):
        stow(f"{orthanc.url}/dicom-web", broken)
    with pytest.raises(Unreachable, match=r"HTTP 404: check dicomweb\.url"):
        stow(f"{orthanc.url}/elsewhere", IMAGE)


def test_a_stow_response_is_read_for_the_instance():
    stored, failed = "ReferencedSOPSequence", "FailedSOPSequence"
    with Scripted(None) as server:
        for status, body, kind, cause in (
            (409, listing(failed, FailureReason=0x0122), Refused, "0122"),
            (202, listing(failed, FailureReason=0xA700), Busy, "A700"),
            (200, listing(stored) | listing(failed), Busy, "0110"),
            (200, listing(stored, "1.2.3"), Outage, "does not list the instance"),
            (200, b"<html>Sign in</html>", Busy, "not in DICOM JSON"),
            (200, b"", Busy, "not in DICOM JSON"),
            (200, {"00081199": {"Value": [7, None]}}, Outage, "does not list the instance"),
            (500, listing(stored), Busy, "HTTP 500"),
            (401, b"", Unreachable, r"check dicomweb\.auth"),
            (403, b"", Busy, "lacks the permission"),
            (504, b"", Busy, "HTTP 504"),
            (413, b"", Outage, "HTTP 413"),
            (503, b"", Unreachable, "HTTP 503"),
        ):
            server.answer = lambda _, reply=(status, body, {"Retry-After": 120}): reply
            with pytest.raises(kind, match=cause) as raised:
                stow(server.url, IMAGE)
            assert type(raised.value) is kind
        assert raised.value.retry_after_s == 120

        original, modified = Dataset(), Dataset()
        modified.PatientID, original.ModifiedAttributesSequence = "STORED", [modified]
        coerced = listing(stored, WarningReason=0xB000, OriginalAttributesSequence=[original])
        server.answer = lambda _: (202, [coerced], {})
        (caveat,) = stow(server.url, IMAGE)
    assert caveat.changed_patient_id and caveat.text.endswith("data elements): PatientID")


@pytest.mark.parametrize(
    "refusal", [(415, b"", {}), (409, listing("FailedSOPSequence", FailureReason=0xC122), {})]
)
def test_stow_offers_explicit_little_endian_next(refusal):
    replies = iter((refusal, listing("ReferencedSOPSequence")))
    with Scripted(lambda _: next(replies)) as server:
        stow(server.url, COMPRESSED)
    parts = (r.body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--")[0] for r in server.requests)
    first, second = (dcmread(BytesIO(part)) for part in parts)
    assert first.file_meta.TransferSyntaxUID == uid.RLELossless
    assert second.PixelData == IMAGE.PixelData
