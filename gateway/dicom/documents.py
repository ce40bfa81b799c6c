"""The DICOM objects of one edition."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pydicom import Dataset
from pydicom.sr.coding import Code

from gateway.dicom import seg, sr
from gateway.dicom.attention import attention_maps
from gateway.dicom.images import StudyImages
from gateway.dicom.saliency import saliency_map
from gateway.dicom.slices import instance_uid
from gateway.dicom.writing import encode
from gateway.edition import Edition
from gateway.fhir.catalogue import Catalogue
from inference.values import Evidence


@dataclass(frozen=True)
class Documents:
    sr: bytes | None = None
    seg: bytes | None = None
    # Saliency and attention, by the names that `score` gives their files; or their withdrawals.
    maps: dict[str, bytes] = field(default_factory=dict)


def render(
    edition: Edition,
    evidence: Evidence | None,
    images: StudyImages,
    catalogue: Catalogue,
    earlier: Sequence[Dataset] = (),
    standing_maps: Sequence[Dataset] = (),
) -> Documents:
    """`earlier` holds the case's SRs, newest first.

    A withdrawal copies its patient and study from the SR that it replaces, since the study itself
    may by now be someone else's. Any other study with one of `standing_maps` is told likewise.
    """
    basis, scan = edition.result.basis, evidence.scan if evidence else None
    study = images.studies.get(basis.anchor.study_uid or "")
    maps = _maps(edition, evidence, images) if evidence and not edition.withdrawn else {}
    code, meaning = catalogue.organs[basis.anchor.organ].code
    organ, mask = Code(code, "SCT", meaning), None
    if edition.withdrawn:
        told = {report.StudyInstanceUID for report in earlier[:1]}
        for uid, source in {each.StudyInstanceUID: each for each in standing_maps}.items():
            if uid not in told:
                maps[uid] = encode(sr.report(edition, [source], organ, None, (), uid), source)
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
        return Documents(maps=maps)
    report = sr.report(edition, sources, organ, mask, earlier)
    return Documents(encode(report, sources[0]), encode(mask, sources[0]) if mask else None, maps)


def _maps(edition: Edition, evidence: Evidence, images: StudyImages) -> dict[str, bytes]:
    """Each lies on its source, in that one's study."""
    finding, made = edition.result.findings[0], {}
    if finding.saliency and (scan := evidence.scan):
        study = images.study_of(scan)
        source = study.instances[instance_uid(scan.slices[0])].attributes()
        made["saliency.dcm"] = encode(saliency_map(edition, scan, study, finding.saliency), source)
    slides = {slide.series_uid: slide for slide in evidence.slides}
    for number, attention in enumerate(finding.attention, start=1):
        study = images.study_of(slides[attention.series_uid])
        *overview, drawn = attention_maps(edition, study, attention, number)
        made |= {f"slide-{number}.dcm": encode(picture, picture) for picture in overview}
        made[f"attention-{number}.dcm"] = encode(drawn, drawn)
    return made
