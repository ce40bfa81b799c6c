"""What C-STORE and STOW-RS share: the syntaxes on offer, and what each status means."""

from collections.abc import Collection
from copy import deepcopy
from dataclasses import dataclass
from io import BytesIO

from pydicom import Dataset, dcmread, dcmwrite
from pydicom.datadict import keyword_for_tag
from pydicom.uid import UID

from gateway.connecting import Busy
from gateway.dicom.associations import SYNTAXES
from gateway.errors import Outage
from gateway.settings import Peer

SUCCESS, DUPLICATE = 0x0000, 0x0111
# By first and last status; the first range that fits counts. PS3.4 B.2.3, PS3.7 C, PS3.18 I.2.
WARNINGS = {
    (0xB000, 0xB000): "coercion of data elements",
    (0xB006, 0xB006): "elements discarded",
    (0xB007, 0xB007): "data set does not match SOP class",
    (0xB000, 0xBFFF): "warning",
    (0x0001, 0x0001): "warning",
    (0x0107, 0x0107): "attribute list error",
    (0x0116, 0x0116): "attribute value out of range",
    # Our UIDs name one content each, so this is the answer to a retry whose first answer was lost.
    (DUPLICATE, DUPLICATE): "it had this instance already",
}
_PATIENT_ID = 0x00100020


class Refused(Outage):
    """The peer takes nothing of this kind, until a person sets it up otherwise."""


class NotUnderstood(Outage):
    """Another transfer syntax may fare better."""


FAILURES: dict[tuple[int, int], tuple[type[Outage], str]] = {
    (0xA700, 0xA7FF): (Busy, "out of resources"),
    (0x0213, 0x0213): (Busy, "resource limitation"),
    (0x0110, 0x0110): (Busy, "processing failure"),
    (0x0122, 0x0122): (Refused, "SOP class not supported"),
    (0x0124, 0x0124): (Outage, "not authorised"),
    (0xA900, 0xA9FF): (Outage, "data set does not match SOP class"),
    (0xC122, 0xC122): (NotUnderstood, "transfer syntax not supported"),
    (0xC000, 0xCFFF): (NotUnderstood, "cannot understand"),
    (0x0000, 0xFFFF): (Outage, "failure"),
}


@dataclass(frozen=True)
class Caveat:
    """The peer has stored an instance, but perhaps not as it was sent."""

    text: str
    changed_patient_id: bool = False


def verdict(peer: Peer, dataset: Dataset, status: int, changed: Collection[int]) -> Caveat | None:
    """Raises unless the status says stored. `changed` are the tags that the peer named."""
    if status == SUCCESS and not changed:
        return None
    meaning = next((m for (low, high), m in WARNINGS.items() if low <= status <= high), None)
    if not meaning and status != SUCCESS:
        raise failure(peer, dataset, status)
    names = ", ".join(sorted(keyword_for_tag(tag) or f"{tag:08X}" for tag in changed))
    text = f"{peer.name} stored it with status {status:04X} ({meaning or 'changed'})"
    coerced = status in (SUCCESS, 0xB000) and _PATIENT_ID in changed
    return Caveat(f"{text}: {names}" if names else text, coerced)


def failure(peer: Peer, dataset: Dataset, status: int) -> Outage:
    """The peer's Error Comment is left out, since it may name the patient."""
    kind, meaning = next(v for (low, high), v in FAILURES.items() if low <= status <= high)
    name = UID(dataset.SOPClassUID).name
    return kind(f"{peer.name} answered {name} with status {status:04X} ({meaning})")


def offered(own: UID) -> list[UID]:
    """In order of preference, for an instance that is encoded in `own`."""
    convertible = own.is_transfer_syntax and own.is_little_endian
    return [*dict.fromkeys((own, *(SYNTAXES if convertible else ())))]


def encoded(dataset: Dataset, syntax: UID) -> bytes:
    """As a file. It remains the same instance in another syntax, since nothing is lost."""
    if dataset.file_meta.TransferSyntaxUID != syntax:
        dataset = deepcopy(dataset)
        if dataset.file_meta.TransferSyntaxUID.is_compressed and "PixelData" in dataset:
            dataset.decompress(generate_instance_uid=False)
        dataset.file_meta.TransferSyntaxUID = syntax
    file = BytesIO()
    dcmwrite(file, dataset, enforce_file_format=True)
    return file.getvalue()


def converted(dataset: Dataset, syntax: UID) -> Dataset:
    same = dataset.file_meta.TransferSyntaxUID == syntax
    return dataset if same else dcmread(BytesIO(encoded(dataset, syntax)))
