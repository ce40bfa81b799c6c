"""A DICOM caller on a bare socket, for sending exact bytes. pynetdicom encodes its messages."""

import socket
import struct
from contextlib import contextmanager
from io import BytesIO

from pydicom.uid import CTImageStorage, ExplicitVRLittleEndian
from pynetdicom import build_context
from pynetdicom.dimse_messages import C_STORE_RQ
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import decode, encode
from pynetdicom.pdu import A_ASSOCIATE_AC, A_ASSOCIATE_RQ, A_RELEASE_RQ
from pynetdicom.pdu_primitives import A_ASSOCIATE
from sqlalchemy import select

from gateway import service
from gateway.store.tables import AuditRecord, InstanceRow
from tests.servers.process import free_port

RELEASE, RELEASED = A_RELEASE_RQ().encode(), b"\6\0\0\0\0\4\0\0\0\0"
CT = (CTImageStorage, ExplicitVRLittleEndian)


def abort(source=0, reason=0):
    return b"\7\0\0\0\0\4\0\0" + bytes([source, reason])


def request(contexts=(CT,), calling="PACS", called="ONCOGATE", longest=16384):
    primitive = A_ASSOCIATE()
    primitive.application_context_name = "1.2.840.10008.3.1.1.1"
    primitive.calling_ae_title, primitive.called_ae_title = calling, called
    primitive.maximum_length_received, primitive.implementation_class_uid = longest, "1.2.3"
    for number, (kind, syntaxes) in enumerate(contexts):
        context = build_context(kind, syntaxes)
        context.context_id = 2 * number + 1
        primitive.presentation_context_definition_list.append(context)
    return A_ASSOCIATE_RQ(primitive).encode()


def pdu(*pdvs):
    """A P-DATA-TF. Each PDV is a context, a control header and bytes."""
    items = b"".join(struct.pack(">IBB", len(v) + 2, c, control) + v for c, control, v in pdvs)
    return struct.pack(">BxI", 4, len(items)) + items


def command(sop_class=CTImageStorage, uid="1.2.3", originator=None):
    primitive, message = C_STORE(), C_STORE_RQ()
    primitive.MessageID, primitive.Priority, primitive.DataSet = 7, 0, BytesIO(b"\0\0")
    primitive.AffectedSOPClassUID, primitive.AffectedSOPInstanceUID = sop_class, uid
    primitive.MoveOriginatorApplicationEntityTitle = originator
    message.primitive_to_message(primitive)
    return encode(message.command_set, True, True)


def body(dataset):
    return encode(dataset, False, True)


def data_set(file):
    """Of a PS3.10 file whose meta information has its group length."""
    return file[144 + int.from_bytes(file[140:144], "little") :]


class Caller:
    def __init__(self, port):
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=60)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._file, self.send = self.socket.makefile("rb"), self.socket.sendall

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._file.close()
        self.socket.close()

    def receive(self):
        """The next PDU, or b"" once the other side has closed."""
        try:
            head = self._file.read(6)
            return head + self._file.read(int.from_bytes(head[2:]))
        except ConnectionResetError:
            return b""

    def associate(self, *contexts, **options):
        self.send(request(contexts or (CT,), **options))
        self.accepted = A_ASSOCIATE_AC()
        reply = self.receive()
        assert reply[:1] == b"\2", reply
        self.accepted.decode(reply)
        return self

    def store(self, data, context=1, **options):
        """The response. `data` is a dataset, or the bytes of one."""
        data = data if isinstance(data, bytes) else body(data)
        self.send(pdu((context, 3, command(**options))))
        for at in range(0, len(data), 1 << 19):
            self.send(pdu((context, 0, data[at : at + (1 << 19)])))
        self.send(pdu((context, 2, b"")))
        return self.response()

    def response(self):
        parts = [self.receive()]
        while parts[-1][0] == 4 and parts[-1][11] != 3:
            parts.append(self.receive())
        assert parts[-1][0] == 4, parts
        self.longest = max(map(len, parts)) - 6
        return decode(BytesIO(b"".join(part[12:] for part in parts)), True, True)

    def release(self):
        self.send(RELEASE)
        assert self.receive() == RELEASED


@contextmanager
def gateway(ward, **dicom):
    """The listener's port."""
    ward.restart(dicom={"port": free_port(), **dicom})
    with service.receiving(ward.site):
        yield ward.site.settings.dicom.port


def spooled(ward, under=""):
    return [path for path in (ward.folder / "data/spool" / under).rglob("*") if path.is_file()]


def stored(ward):
    """The file of each instance in the database, in order of arrival."""
    with ward.site.database.read() as session:
        digests = session.scalars(select(InstanceRow.digest).order_by(InstanceRow.arrival))
        return [ward.site.spool.path(digest) for digest in digests]


def audited(ward, action):
    with ward.site.database.read() as session:
        return session.scalars(select(AuditRecord).filter_by(action=action)).all()
