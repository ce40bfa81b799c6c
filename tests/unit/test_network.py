"""The listener and the sender, over loopback."""

import copy
from contextlib import contextmanager
from functools import partial

import pytest
from pydicom import config, dcmread
from pynetdicom import AE, evt

from gateway.dicom import sending
from gateway.dicom.listener import listening
from gateway.errors import Outage
from gateway.routing import intake
from gateway.settings import Peer
from tests.servers.process import free_port
from tests.ward import PACS, Ward, encoded, kidney_study


@pytest.fixture
def ward(tmp_path):
    opened = Ward(tmp_path, dicom={"port": free_port()})
    yield opened
    opened.close()


@contextmanager
def gateway(ward):
    dicom = ward.site.settings.dicom
    with listening(dicom, partial(intake.receive, ward.site)):
        yield Peer(name="oncogate", ae_title="ONCOGATE", host="127.0.0.1", port=dicom.port)


def stored(ward):
    return [path for path in (ward.folder / "data/spool").rglob("*") if path.is_file()]


def test_bytes_are_stored_as_received_whatever_their_class_or_uid(ward, monkeypatch):
    monkeypatch.setattr(config.settings, "writing_validation_mode", config.IGNORE)
    image = kidney_study()[0]
    private = copy.deepcopy(image)
    private.SOPClassUID, private.SOPInstanceUID = "1.3.12.2.1107.5.9.1", "1.2.3"
    private.StudyInstanceUID = "../../outside"
    with gateway(ward) as peer:
        sending.echo("PACS", peer)
        sending.send("PACS", peer, [image, private, image])
    assert len(stored(ward)) == 2 and {dcmread(p).StudyInstanceUID for p in stored(ward)} > {
        "../../outside"
    }
    body = encoded(image)[
        144 + dcmread(stored(ward)[0]).file_meta.FileMetaInformationGroupLength + 64 :
    ]
    assert any(path.read_bytes().endswith(body) for path in stored(ward))


@pytest.mark.parametrize(
    ("peers", "calling", "called"),
    [
        ([PACS], "OTHER", "ONCOGATE"),
        ([PACS], "PACS", "OTHER"),
        ([PACS | {"host": "127.0.0.2"}], "PACS", "ONCOGATE"),
        ([], "PACS", "ONCOGATE"),
    ],
)
def test_only_configured_peers_are_accepted(ward, peers, calling, called):
    ward.restart(dicom={"peers": peers}, routes=[])
    with gateway(ward) as peer, pytest.raises(Outage, match="rejected"):
        sending.echo(calling, peer.model_copy(update={"ae_title": called}))


def test_a_peer_may_send_from_a_declared_network(ward):
    ward.restart(dicom={"peers": [PACS | {"host": "127.0.0.2", "accept_from": ["127.0.0.0/30"]}]})
    with gateway(ward) as peer:
        sending.send("PACS", peer, kidney_study()[:1])
    assert len(stored(ward)) == 1


def test_what_cannot_be_stored_is_refused_and_leaves_nothing(ward, monkeypatch):
    image = kidney_study()[0]

    def full(_):
        raise OSError(28, "No space left on device")

    with gateway(ward) as peer:
        with monkeypatch.context() as patch, pytest.raises(Outage, match="A700"):
            patch.setattr("os.fsync", full)
            sending.send("PACS", peer, [image])
        del image.StudyInstanceUID
        with pytest.raises(Outage, match="C000"):
            sending.send("PACS", peer, [image])
    assert stored(ward) == []


def test_a_refusal_by_the_pacs_is_named(monkeypatch):
    # The listener sets this for the whole process, and so for this PACS too.
    monkeypatch.setattr("pynetdicom._config.UNRESTRICTED_STORAGE_SERVICE", False)
    image, *_, outline = kidney_study()
    entity, peer = AE("PACS"), Peer(**PACS | {"port": free_port()})
    with pytest.raises(Outage, match="does not answer"):
        sending.send("ONCOGATE", peer, [image])
    received = []
    entity.add_supported_context(image.SOPClassUID, "1.2.840.10008.1.2")
    handlers = [(evt.EVT_C_STORE, lambda event: received.append(event.dataset) or 0)]
    entity.start_server((peer.host, peer.port), block=False, evt_handlers=handlers)
    try:
        with pytest.raises(Outage, match="does not accept Segmentation Storage"):
            sending.send("ONCOGATE", peer, [outline])
        sending.send("ONCOGATE", peer, [image])
    finally:
        entity.shutdown()
    assert [dataset.SOPInstanceUID for dataset in received] == [image.SOPInstanceUID]
