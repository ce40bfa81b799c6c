"""Lets a C-GET's instance flow from the socket to the spool, where pynetdicom would hold it whole.

Its own STORE_RECV_CHUNKED_DATASET is a setting of the whole process that writes to the system's
temporary folder, leaves the file after an abort, and drops the association when a disk is full.
"""

import queue
import threading
from io import BytesIO
from typing import Any

from pynetdicom.association import Association
from pynetdicom.dimse import DIMSEServiceProvider
from pynetdicom.dimse_messages import C_STORE_RQ, DIMSEMessage
from pynetdicom.dsutils import create_file_meta, encode_file_meta
from pynetdicom.pdu_primitives import P_DATA

from gateway.dicom.archive.terms import Sink
from gateway.dicom.refusals import Refused, past
from gateway.store.spool import Partial

IN_MEMORY_BYTES = 8 << 20


class Body(BytesIO):
    """A message's data set. Once it is large, it is in a file of the spool and not here."""

    def __init__(self, receiver: "Receiver", message: DIMSEMessage) -> None:
        super().__init__()
        self._receiver, self._message, self._size = receiver, message, 0
        self._partial: Partial | None = None
        self._error: Exception | None = None

    def write(self, data: Any, /) -> int:
        """An error is kept for the reply, which cannot be given until the sender has finished."""
        self._size += len(data)
        try:
            if self._error:
                return len(data)
            if self._size > self._receiver.sink.limit:
                raise past("instance_size")
            if self._partial:
                self._partial.write(data)
                return len(data)
            super().write(data)
            if self._size > IN_MEMORY_BYTES and isinstance(self._message, C_STORE_RQ):
                self._partial = self._receiver.begin()
                self._partial.write(self._receiver.preamble(self._message) + self.getvalue())
                self.truncate(0)
        except (OSError, ValueError, Refused) as error:
            self._error = error
            if self._partial:
                self._partial.discard()
        return len(data)

    def spilled(self) -> Partial | None:
        """The file, which the caller now has to keep or discard. Raises what writing it raised."""
        if self._error:
            raise self._error
        if self._partial:
            self._receiver.claim(self._partial)
        return self._partial


class Receiver(DIMSEServiceProvider):
    """Stands in for one association's DIMSE provider."""

    def __init__(self, association: Association, sink: Sink) -> None:
        super().__init__(association)
        self.sink, self._lock, self._heard = sink, threading.Lock(), 0
        self._unclaimed: set[Partial] = set()

    def receive_primitive(self, primitive: P_DATA) -> None:
        self._heard += 1
        if self.message is None:
            self.message = DIMSEMessage()
            self.message.data_set = Body(self, self.message)
        super().receive_primitive(primitive)

    def get_msg(self, block: bool = False) -> Any:
        """The time-out is for silence, and not for a whole instance.

        As in `leave_answers_to_the_caller`, the reactor, which alone does not block, gets nothing.
        """
        while block:
            heard = self._heard
            try:
                return self.msg_queue.get(timeout=self.dimse_timeout)
            except queue.Empty:
                block = heard != self._heard
        return None, None

    def preamble(self, message: DIMSEMessage) -> bytes:
        """PS3.10 7.1, as pynetdicom writes it for an instance that stayed in memory."""
        contexts = {context.context_id: context for context in self.assoc.accepted_contexts}
        meta = create_file_meta(
            sop_class_uid=message.command_set.AffectedSOPClassUID,
            sop_instance_uid=message.command_set.AffectedSOPInstanceUID,
            transfer_syntax=contexts[message.context_id].transfer_syntax[0],
        )
        return bytes(128) + b"DICM" + encode_file_meta(meta)

    def begin(self) -> Partial:
        with self._lock:
            self._unclaimed.add(partial := self.sink.spool.begin())
        return partial

    def claim(self, partial: Partial) -> None:
        with self._lock:
            self._unclaimed.remove(partial)

    def close(self) -> None:
        """Removes what the sender broke off."""
        with self._lock:
            while self._unclaimed:
                self._unclaimed.pop().discard()
