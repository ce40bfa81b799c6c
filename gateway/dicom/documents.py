"""The DICOM objects of one edition."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydicom import Dataset
from pydicom.sr.coding import Code

from gateway.dicom import seg, sr
from gateway.dicom.slices import instance_uid
from gateway.dicom.studies import Study
from gateway.dicom.writing import encode
from gateway.edition import Edition
from gateway.fhir.catalogue import Catalogue
from inference.values import Scan


@dataclass(frozen=True)
class Documents:
    sr: bytes | None = None
    seg: bytes | None = None


def render(
    edition: Edition,
    scan: Scan | None,
    study: Study | None,
    catalogue: Catalogue,
    earlier: Sequence[Dataset] = (),
) -> Documents:
    """`earlier` holds the case's SRs, newest first.

    A withdrawal copies its patient and study from the SR that it replaces, since the study itself
    may by now be someone else's.
    """
    basis = edition.result.basis
    code, meaning = catalogue.organs[basis.anchor.organ].code
    organ, mask = Code(code, "SCT", meaning), None
    if edition.withdrawn and earlier:
        sources = [earlier[0]]
    elif study and not edition.withdrawn:
        cited = {source.reference for used in basis.used for source in used.sources}
        first = (
            study.instances[instance_uid(scan.slices[0])]
            if scan
            else (study.images or [*study.instances.values()])[0]
        )
        sources = [first.attributes()]
        sources += [
            i.attributes() for uid, i in study.instances.items() if uid in cited and i != first
        ]
        mask = seg.segmentation(edition, scan, study, organ) if scan else None
    else:
        return Documents()
    report = sr.report(edition, sources, organ, mask, earlier)
    return Documents(encode(report, sources[0]), encode(mask, sources[0]) if mask else None)
