"""The messages of the Storage Commitment Push Model, as its SCU (PS3.4 annex J)."""

import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

from pydicom import Dataset
from pydicom.filereader import read_file_meta_info
from pydicom.uid import UID
from pynetdicom import evt
from pynetdicom.association import Association

from gateway.dicom.associations import associated
from gateway.dicom.commands import PROCESSING_FAILURE, STORAGE_COMMITMENT
from gateway.errors import Outage
from gateway.settings import Peer

WELL_KNOWN_INSTANCE = UID("1.2.840.10008.1.20.1.1")
REQUEST_ACTION = 1
# How long the request's association stays open for the report.
REPORT_WAIT_S = 3.0

# SOP class and instance.
Reference = tuple[str, str]


@dataclass(frozen=True)
class Report:
    transaction: str
    committed: set[Reference]
    # Failure reasons, by instance.
    failed: dict[str, int]

    @classmethod
    def of(cls, information: Dataset) -> "Report":
        return cls(
            str(information.TransactionUID),
            {
                (str(item.ReferencedSOPClassUID), str(item.ReferencedSOPInstanceUID))
                for item in information.get("ReferencedSOPSequence") or ()
            },
            {
                str(item.ReferencedSOPInstanceUID): int(
                    item.get("FailureReason") or PROCESSING_FAILURE
                )
                for item in information.get("FailedSOPSequence") or ()
            },
        )


def reference(path: Path) -> Reference:
    meta = read_file_meta_info(path)
    return meta.MediaStorageSOPClassUID, meta.MediaStorageSOPInstanceUID


def request(
    own_title: str,
    peer: Peer,
    transaction: str,
    references: Collection[Reference],
    reported: Callable[[Dataset], int],
    answered: Callable[[], bool],
) -> None:
    """`reported` takes a report on this association. `answered` ends the wait for one."""
    action = Dataset()
    action.TransactionUID, action.ReferencedSOPSequence = transaction, []
    for sop_class, instance in references:
        item = Dataset()
        item.ReferencedSOPClassUID, item.ReferencedSOPInstanceUID = sop_class, instance
        action.ReferencedSOPSequence.append(item)

    def on_report(event: evt.Event) -> tuple[int, None]:
        return reported(event.event_information), None

    handlers = [(evt.EVT_N_EVENT_REPORT, on_report)]
    with associated(own_title, peer, [STORAGE_COMMITMENT], handlers=handlers) as association:
        # pynetdicom serves a report on a thread of its own, whose answer would race our release.
        inbox: SimpleQueue[tuple[Any, int]] = SimpleQueue()
        association._serve_request = lambda *message: inbox.put(message)  # type: ignore[method-assign]
        reply, _ = association.send_n_action(
            action, REQUEST_ACTION, STORAGE_COMMITMENT, WELL_KNOWN_INSTANCE
        )
        if (status := reply.get("Status")) != 0:
            said = "no answer" if status is None else f"status {status:04X}"
            raise Outage(f"{peer.name} gave {said} to the request")
        deadline = time.monotonic() + REPORT_WAIT_S
        while not inbox.empty() or (
            association.is_established and time.monotonic() < deadline and not answered()
        ):
            with suppress(Empty):
                Association._serve_request(association, *inbox.get(timeout=0.05))
