"""A ward whose PACS is a real Orthanc, which has not been told to forward anything."""

import json
from contextlib import contextmanager

from pynetdicom import AE, evt
from sqlalchemy import select

from gateway import service
from gateway.demo.records import SYSTEM
from gateway.dicom.archive import dimse
from gateway.routing import completeness
from gateway.settings import Peer
from gateway.store.tables import AuditRecord, InstanceRow
from tests.servers.oncogate import ROUTES
from tests.servers.process import free_port
from tests.ward import open_ward

WAYS = {
    "c-move": {"query_with": "c-find", "retrieve_with": "c-move"},
    "c-get": {"query_with": "c-find", "retrieve_with": "c-get"},
    "wado": {"query_with": "qido", "retrieve_with": "wado"},
}


def peer_of(orthanc, way="c-get", **changes):
    return {
        "name": "pacs",
        "ae_title": orthanc.ae_title,
        "host": "127.0.0.1",
        "port": orthanc.dicom_port,
        "dicomweb": {"url": f"{orthanc.url}/dicom-web"},
        **WAYS[way],
        **changes,
    }


@contextmanager
def open_ward_at(orthanc, folder, monkeypatch, way="c-get", peer=None, **settings):
    """Its quiet period is an hour, so only the PACS's word lets a study go on."""
    dicom = {
        "port": orthanc.oncogate_port,
        "quiet_period": "1h",
        "peers": [peer_of(orthanc, way, **(peer or {}))],
    }
    with open_ward(folder, monkeypatch, dicom=dicom, **settings) as ward:
        if way == "c-move":
            with service.receiving(ward.site):
                yield ward
        else:
            yield ward


def forward(ward, datasets):
    """One association's worth."""
    ward.receive(datasets)
    uids = {dataset.StudyInstanceUID for dataset in datasets}
    completeness.sender_finished(ward.site, ward.site.settings.peer("pacs"), uids)
    return ward


def held(ward):
    with ward.site.database.read() as session:
        return set(session.scalars(select(InstanceRow.sop_uid)))


def uids(*studies):
    return {dataset.SOPInstanceUID for study in studies for dataset in study}


def audited(ward, action):
    with ward.site.database.read() as session:
        query = select(AuditRecord).filter_by(action=action).order_by(AuditRecord.number)
        return [record.detail for record in session.scalars(query)]


@contextmanager
def scripted_archive(find=None, get=None):
    """A C-FIND and C-GET provider with these pynetdicom handlers, for what Orthanc never does."""
    entity, port = AE("SCRIPTED"), free_port()
    for sop_class in (dimse.FIND, dimse.GET):
        entity.add_supported_context(sop_class)
    for sop_class in dimse.GET_CLASSES:
        entity.add_supported_context(sop_class, scu_role=True, scp_role=True)
    handlers = [(event, h) for event, h in ((evt.EVT_C_FIND, find), (evt.EVT_C_GET, get)) if h]
    entity.start_server(("127.0.0.1", port), block=False, evt_handlers=handlers)
    try:
        yield Peer(
            name="pacs", ae_title="SCRIPTED", host="127.0.0.1", port=port, retrieve_with="c-get"
        )
    finally:
        entity.shutdown()


def write_settings(folder, orthanc, way, routes=ROUTES, **changes):
    """For the command line. It shares its data with a ward in the same folder."""
    peer = peer_of(orthanc, way, **changes)
    web = peer.pop("dicomweb")["url"]
    (folder / "ehr").mkdir(exist_ok=True)
    (path := folder / "oncogate.toml").write_text(
        "[[dicom.peers]]\n"
        + "".join(f"{key} = {json.dumps(value)}\n" for key, value in peer.items())
        + f'dicomweb.url = "{web}"\n[ehr]\nfolder = "ehr"\npatient_id_system = "{SYSTEM}"\n{routes}'
    )
    return path
