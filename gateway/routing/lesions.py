"""What readers have marked or outlined as a lesion of one organ in one study."""

from dataclasses import dataclass, field, replace

import numpy as np

from gateway.dicom import marks, outlines, series
from gateway.dicom.slices import Slice, placed
from gateway.dicom.studies import Instance, Study
from gateway.fhir.catalogue import Catalogue
from gateway.fhir.elements import Concept
from inference.errors import Held, NotScored
from inference.geometry import transform
from inference.values import Mark, Outline, Result, Side, Source

# Nearer to the midline than this, position does not tell the side.
MIDLINE_MM = 30
_BODY_PARTS = {
    "lung": ("CHEST", "THORAX", "LUNG"),
    "kidney": ("KIDNEY",),
    "prostate": ("PROSTATE",),
    "bladder": ("BLADDER",),
}


@dataclass(frozen=True)
class Origin:
    """The frame of reference of a lesion's coordinates, and the series that it was drawn on."""

    frame_of_reference: str = ""
    series: frozenset[str] = frozenset()


@dataclass
class Lesions:
    marks: list[Mark] = field(default_factory=list)
    outlines: list[Outline] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # The series that each mark was drawn on; None until its image has arrived.
    series: dict[str, str | None] = field(default_factory=dict)
    organs: list[Outline] = field(default_factory=list)
    # By a mark's id, or by the reference of an outline's source.
    origins: dict[str, Origin] = field(default_factory=dict)

    def origin(self, lesion: Mark | Outline) -> Origin:
        key = lesion.id if isinstance(lesion, Mark) else lesion.source.reference
        return self.origins.get(key, Origin())

    @property
    def sides(self) -> set[Side | None]:
        return {lesion.side for lesion in self.marks} | {lesion.side for lesion in self.outlines}

    def on(self, side: Side | None) -> "Lesions":
        return Lesions(
            [mark for mark in self.marks if mark.side in (side, None)],
            [outline for outline in self.outlines if outline.side in (side, None)],
            self.notes,
            self.series,
            [organ for organ in self.organs if organ.side == side],
            self.origins,
        )

    @property
    def measured(self) -> bool:
        return bool(self.outlines) or any(mark.length_mm for mark in self.marks)


def find(study: Study, organ: str, catalogue: Catalogue) -> Lesions:
    """Raises `Held` if a lesion's label and its position disagree about the side."""
    return _Reader(study, organ, catalogue).read()


def with_model(found: Lesions, result: Result, study: Study, catalogue: Catalogue) -> Lesions:
    """Adds a segmenter's organs, and its lesions unless a reader has marked any."""
    reader = _Reader(study, result.basis.anchor.organ, catalogue)
    date = study.date and study.date.isoformat()
    source = Source(kind="model", reference=f"{result.model} version {result.version}", date=date)
    cited = {source.reference for used in result.basis.used for source in used.sources}
    images = [i.header for i in study.images if i.header.series_uid in cited]
    origin = Origin(
        images[0].frame_of_reference if images else "", frozenset(h.series_uid for h in images)
    )
    organs, outlined = list[Outline](), list[Outline]()
    for finding in (finding for finding in result.findings if finding.mask):
        assert finding.mask
        side = reader.side(finding.mask.points()[:, 0].mean(), origin)
        outline = Outline(mask=finding.mask, side=side, source=source)
        if finding.note and finding.kind != "organ" and not found.sides:
            raise NotScored("a lesion runs past the end of the scan")
        if not finding.note:
            (organs if finding.kind == "organ" else outlined).append(outline)
    return replace(
        found,
        outlines=found.outlines if found.sides else outlined,
        organs=organs,
        origins=found.origins | {source.reference: origin},
    )


@dataclass(frozen=True)
class _Reader:
    study: Study
    organ: str
    catalogue: Catalogue

    def read(self) -> Lesions:
        drawings, notes = marks.drawings(self.study)
        found = Lesions(notes=notes)
        for instance, drawing in drawings:
            if not self._is_lesion(drawing.finding, drawing.site) or drawing.short_axis:
                continue
            points = marks.locate(self.study, drawing)
            drawn = (
                round(float(np.linalg.norm(np.subtract(*points))), 2) if len(points) == 2 else None
            )
            origin = found.origins[drawing.id] = self._origin(drawing)
            x = np.mean(points, axis=0)[0] if points else None
            side = self.side(x, origin, drawing.finding, drawing.site)
            mark = Mark(
                id=drawing.id,
                points=points,
                length_mm=drawing.length_mm or drawn,
                side=side,
                source=self._source(instance),
            )
            found.marks.append(mark)
            if drawing.coordinates:
                found.series[mark.id] = self._series(drawing) if points else None
        found.outlines = self._outlines(found)
        if not found.sides and any(drawing.coordinates for _, drawing in drawings):
            found.notes.append(
                f"The study has marks, but none is labelled as a {self.organ} lesion"
            )
        return found

    def _outlines(self, found: Lesions) -> list[Outline]:
        """For each side, the lesions of the newest segmentation that has any there.

        A newer one in the same series is a correction, and replaces the older on both sides.
        """
        dated: list[tuple[tuple[str, str], Outline]] = []
        newest: dict[str, tuple[str, str]] = {}
        for instance in self.study.instances.values():
            if instance.header.modality != "SEG":
                continue
            try:
                segments = outlines.segments(instance)
                others = [
                    s.finding for s in segments if not self.catalogue.has("lesion", s.finding)
                ]
                context = set().union(*map(self.catalogue.organs_in, others))
                pieces = [
                    (segment, mask)
                    for segment in segments
                    if self._is_lesion(segment.finding, segment.site, context)
                    for mask in outlines.lesions(instance, segment.number)
                ]
            except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError):
                uid = instance.header.sop_uid
                found.notes.append(f"The SEG {uid} cannot be read and was not used")
                continue
            for segment, mask in pieces:
                series_uid, written = (
                    instance.header.series_uid,
                    (segment.written, instance.header.sop_uid),
                )
                newest[series_uid] = max(written, newest.get(series_uid, written))
                origin = Origin(instance.header.frame_of_reference, segment.series)
                found.origins[instance.header.sop_uid] = origin
                side = self.side(mask.points()[:, 0].mean(), origin, segment.finding, segment.site)
                outline = Outline(mask=mask, side=side, source=self._source(instance))
                dated.append((written, outline))
        dated = [(written, outline) for written, outline in dated if written in newest.values()]
        return [
            outline
            for written, outline in dated
            if written == max(at for at, other in dated if other.side == outline.side)
        ]

    def _is_lesion(self, finding: Concept, site: Concept, context: set[str] | None = None) -> bool:
        """An unlabelled line may be any length at all, so a lesion has to be called one."""
        catalogue = self.catalogue
        if not catalogue.has("lesion", finding) or catalogue.has("not_a_lesion", finding):
            return False
        if any(
            not catalogue.sides(Concept(coding=(c,))) or catalogue.organs_in(Concept(coding=(c,)))
            for c in site.coding
        ):
            return catalogue.organs_in(site) == {self.organ}
        if organs := catalogue.organs_in(finding) or context:
            return organs == {self.organ}
        parts = {instance.header.body_part.upper() for instance in self.study.images} - {""}
        generic = all(len(phrase.rstrip(" #0123456789").split()) == 1 for phrase in finding.phrases)
        return generic and bool(parts) and parts <= set(_BODY_PARTS.get(self.organ, ()))

    def side(self, x: float | None, origin: Origin, *labels: Concept) -> Side | None:
        if not self.catalogue.organs[self.organ].paired:
            return None
        stated = self.catalogue.sides(*labels)
        seen = None if x is None or self._is_ultrasound(origin) else self._position(x)
        if seen and stated and seen not in stated:
            raise Held(f"a lesion is labelled {min(stated)}, but lies on the {seen}")
        return seen or (min(stated) if len(stated) == 1 else None)

    def _is_ultrasound(self, origin: Origin) -> bool:
        """A probe's coordinates say nothing of where the patient's midline is."""
        modalities = {
            one.instance.header.modality
            for one in self._one_of_each_series()
            if one.frame_of_reference == origin.frame_of_reference
            or one.instance.header.series_uid in origin.series
        }
        return "US" in modalities

    def _one_of_each_series(self) -> list[Slice]:
        slices = (one for instance in self.study.images for one in placed(instance)[:1])
        return list({one.instance.header.series_uid: one for one in slices}.values())

    def _position(self, x: float) -> Side | None:
        """The scanner's origin and the middle of the images must agree, as either can be off."""
        slices = self._one_of_each_series()
        axial = [one.plane for one in slices if one.axial and one.instance.header.modality != "US"]
        middles = [
            transform(series.plane_affine(p), (0, p.rows / 2, p.columns / 2))[0] for p in axial
        ]
        offsets = x - np.array([0, *middles])
        if not middles or np.abs(offsets).min() < MIDLINE_MM or np.ptp(np.sign(offsets)):
            return None
        return "left" if x > 0 else "right"

    def _origin(self, drawing: marks.Drawing) -> Origin:
        if image := marks.drawn_on(self.study, drawing):
            return Origin(image.frame_of_reference, frozenset({image.instance.header.series_uid}))
        return Origin(drawing.frame)

    def _series(self, drawing: marks.Drawing) -> str | None:
        if drawing.image:
            return self.study.instances[drawing.image].header.series_uid
        headers = [instance.header for instance in self.study.images]
        uids = [
            h.series_uid
            for h in headers
            if h.frame_of_reference == drawing.frame and not h.localizer
        ]
        return max(sorted(set(uids)), key=uids.count, default=None)

    def _source(self, instance: Instance) -> Source:
        date = self.study.date
        return Source(
            kind="dicom", reference=instance.header.sop_uid, date=date and date.isoformat()
        )
