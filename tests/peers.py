"""Peers that results are sent to: dcmtk's, and one whose answers a test decides."""

import socket
import threading
from contextlib import suppress
from pathlib import Path

from pydicom import Dataset, dcmread
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian
from pynetdicom import AE, AllStoragePresentationContexts, build_role, evt
from sqlalchemy import select

from gateway import checks
from gateway.demo import records
from gateway.dicom.associations import leave_answers_to_the_caller
from gateway.settings import Peer
from gateway.store.tables import AuditRecord
from tests.servers.process import Server, free_port, require
from tests.ward import KIDNEY_ROUTE, LUNG_ROUTE, PACS, kidney_record, kidney_study

# pynetdicom installs a program of the same name.
STORESCP = "/usr/bin/storescp"
VERIFICATION, COMMITMENT = "1.2.840.10008.1.1", "1.2.840.10008.1.20.1"
PLAIN = (ExplicitVRLittleEndian, ImplicitVRLittleEndian)


def peer_at(port, **changes):
    return Peer(**PACS | {"port": port} | changes)


class StoreScp(Server):
    """dcmtk's. With a `tls` section, it demands a client certificate."""

    def __init__(self, folder, *options, tls=None):
        self.folder, self.port, self._options = folder, free_port(), [*options]
        if tls:
            self._options += ["+tls", tls["key_file"], tls["certificate_file"], "-pw"]
            self._options += ["+cf", tls["ca_file"]]

    def start(self):
        require(Path(STORESCP).exists(), "storescp was not found: install Debian's dcmtk")
        self.folder.mkdir(parents=True, exist_ok=True)
        command = [STORESCP, "-v", *self._options, "-od", self.folder, str(self.port)]
        self._launch(command, ready=self._listens)

    def held(self):
        return [dcmread(path) for path in sorted(self.folder.iterdir())]

    def _listens(self):
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True
        return False


class Pacs:
    """`answer(event)` gives each C-STORE's status. `held` has what it stored, in order.

    `judge(instance_uid)` gives a commitment's failure reason, or 0. Reports go on the request's
    own association, unless it is `silent`.
    """

    def __init__(self, refuses=(), syntaxes=PLAIN):
        self.port, self.associations, self.held, self.requests = free_port(), 0, [], []
        self.answer, self.silent, self.answers_to_reports = lambda _: 0, False, []
        self.judge = lambda uid: 0 if any(d.SOPInstanceUID == uid for d in self.held) else 0x0112
        self._entity, self._threads = AE("PACS"), []
        storage = [context.abstract_syntax for context in AllStoragePresentationContexts]
        for sop_class in {VERIFICATION, COMMITMENT, *storage} - {*refuses}:
            self._entity.add_supported_context(sop_class, list(syntaxes))

    def __enter__(self):
        handlers = [
            (evt.EVT_REQUESTED, self._count),
            (evt.EVT_C_STORE, self._store),
            (evt.EVT_N_ACTION, self._act),
            (evt.EVT_PDU_SENT, self._after_sending),
        ]
        self._entity.start_server(("127.0.0.1", self.port), block=False, evt_handlers=handlers)
        return self

    def __exit__(self, *_):
        self._entity.shutdown()

    @property
    def settings(self):
        return PACS | {"port": self.port}

    @property
    def modalities(self):
        return [dataset.Modality for dataset in self.held]

    def report(self, request):
        """The Event Information that answers a request."""
        report = Dataset()
        report.TransactionUID = request.TransactionUID
        for asked in request.ReferencedSOPSequence:
            item, keyword = Dataset(), "ReferencedSOPSequence"
            item.update(asked)
            if reason := self.judge(item.ReferencedSOPInstanceUID):
                item.FailureReason, keyword = reason, "FailedSOPSequence"
            setattr(report, keyword, [*report.get(keyword, ()), item])
        return report

    def call_back(self, port, report, title="PACS"):
        """Reports on a new association, and returns our status."""
        entity = AE(title)
        entity.add_requested_context(COMMITMENT)
        roles = [build_role(COMMITMENT, scp_role=True)]
        association = entity.associate("127.0.0.1", port, ae_title="ONCOGATE", ext_neg=roles)
        leave_answers_to_the_caller(association)
        try:
            status, _ = association.send_n_event_report(report, *_event(report))
        finally:
            association.release()
        return status.Status

    def _count(self, _):
        self.associations += 1

    def _store(self, event):
        status = self.answer(event)
        code = getattr(status, "Status", status)
        if code == 0 or code >> 12 == 0xB:
            event.dataset.file_meta = event.file_meta
            self.held.append(event.dataset)
        return status

    def _act(self, event):
        self.requests.append(event.action_information)
        if not self.silent:
            self._threads.append(threading.Thread(target=self._report_on, args=(event,)))
        return 0, None

    def _after_sending(self, _):
        while self._threads:
            self._threads.pop().start()

    def _report_on(self, event):
        report = self.report(event.action_information)
        leave_answers_to_the_caller(event.assoc)
        status, _ = event.assoc.send_n_event_report(report, *_event(report))
        self.answers_to_reports.append(status.get("Status"))


def _event(report):
    return 2 if "FailedSOPSequence" in report else 1, COMMITMENT, f"{COMMITMENT}.1"


def sending_to(ward, *peers, **dicom):
    """Both routes send to all these peers."""
    routes = [r | {"send_to": [p["name"] for p in peers]} for r in (KIDNEY_ROUTE, LUNG_ROUTE)]
    known = [peer | {"patient_id_system": records.SYSTEM} for peer in peers]
    ward.restart(dicom={"peers": known, **dicom}, routes=routes)
    return ward


def scored(ward, who="P1"):
    return ward.record(*kidney_record(who)).receive(kidney_study(who)).settle()


def states(ward, destination="pacs"):
    own = (
        d for case in ward.cases() for d in case["deliveries"] if d["destination"] == destination
    )
    return [(delivery["revision"], delivery["state"]) for delivery in own]


def last_error(ward):
    return ward.case["deliveries"][-1]["error"]


def audited(ward, *actions):
    with ward.site.database.read() as session:
        query = select(AuditRecord).where(AuditRecord.action.in_(actions))
        return session.scalars(query.order_by(AuditRecord.number)).all()


def doctor(ward):
    """What it says of the peers and the deliveries."""
    own = (c for c in checks.for_doctor(ward.site) if c.name.startswith(("peer", "deliveries")))
    return {check.name: check.outcome() for check in own}
