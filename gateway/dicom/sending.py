"""C-ECHO and C-STORE to a peer."""

from collections.abc import Sequence
from pathlib import Path

from pydicom import Dataset, dcmread
from pynetdicom.sop_class import Verification  # type: ignore[attr-defined]
from pynetdicom.status import code_to_category

from gateway.dicom.associations import associated
from gateway.errors import Outage
from gateway.settings import Peer


def echo(own_title: str, peer: Peer) -> None:
    with associated(own_title, peer, [Verification]) as association:
        _check(peer, association.send_c_echo())


def send(own_title: str, peer: Peer, items: Sequence[Path | Dataset]) -> None:
    """Returns only if the peer stored every one."""
    datasets = [dcmread(item) if isinstance(item, Path) else item for item in items]
    classes = sorted({dataset.SOPClassUID for dataset in datasets})
    with associated(own_title, peer, classes) as association:
        for dataset in datasets:
            if not association.is_established:
                raise Outage(f"{peer.name} ended the association early")
            _check(peer, association.send_c_store(dataset))


def _check(peer: Peer, reply: Dataset) -> None:
    if "Status" not in reply:
        raise Outage(f"{peer.name} gave no answer in time")
    if code_to_category(reply.Status) not in ("Success", "Warning"):
        raise Outage(f"{peer.name} answered with status {reply.Status:04X}")
