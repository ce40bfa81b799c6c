"""Which marks still count after corrections, and which of them show one and the same lesion.

Everything here goes by what the objects say, never by when they arrived.
"""

import math
from functools import lru_cache

import numpy as np

from gateway.routing.labels import Labels
from gateway.routing.sightings import Paper, Sighting, sight
from inference.geometry import Array, Mask, to_index, transform

# Two points this near are on one lesion.
NEAR_MM = 5
# Two outlines are of one lesion if this share of the smaller lies in the other.
OVERLAP_SHARE = 0.25
# Sizes that differ by less than this share are not worth a note.
_AGREE = 0.2


def uncorrected(every: list[Paper]) -> list[Paper]:
    """Without those that another names as its predecessor."""
    named = {uid for paper in every for uid in paper.reading.predecessors - {paper.uid}}
    return [paper for paper in every if paper.uid not in named]


def standing(
    every: list[Paper], labels: Labels
) -> tuple[list[Paper], list[Sighting], list[Sighting], list[str]]:
    """The objects and the sightings that no newer one corrects; the lesions whose removal may not
    have been meant; and notes on lesions removed."""
    papers, kept, removed = [], [], []
    denials: dict[Paper, list[Sighting]] = {}
    for paper in every:
        later = every if paper.reading.drawings else ()
        newer = [other for other in later if other.reading.written > paper.reading.written]
        kin = [other for other in newer if other.kind == paper.kind]
        for other in kin if paper.lesions else ():
            if other not in denials:
                denials[other] = sight(other, other.denials, labels, [])
        successor = next((p for p in kin if _replaces(p, paper, denials.get(p, []))), None)
        if not successor:
            papers.append(paper)
        for lesion in paper.lesions:
            if any(_retracks(other, lesion) for other in newer):
                continue
            by = (
                [successor] if successor else [p for p in kin if _takes_back(p, lesion, denials[p])]
            )
            if by:
                meant = [p for p in by if not _starts_afresh(p, paper, denials[p])]
                removed.append((lesion, (meant or by)[0], bool(meant)))
            else:
                kept.append(lesion)
    gone = [
        (lesion, by, sure)
        for lesion, by, sure in removed
        if not any(same(lesion, other) and (sure or _repeats(other, lesion)) for other in kept)
    ]
    notes = [
        f"{lesion.name} no longer counts: the {by.name} "
        + ("corrects it" if sure else "leaves it out, but may not be a correction")
        for lesion, by, sure in gone
    ]
    return papers, kept, [lesion for lesion, _, sure in gone if not sure], notes


def _starts_afresh(new: Paper, old: Paper, denials: list[Sighting]) -> bool:
    """A state with graphics that repeats none of the older one's may hold only what was added."""
    if new.kind != "PR" or not new.reading.drawings:
        return False
    now, before = (
        {(f, f.points.round(1).tobytes()) for d in paper.reading.drawings for f in d.figures}
        for paper in (new, old)
    )
    again = (
        same(one, lesion) and (one in denials or _repeats(one, lesion))
        for one in (*new.lesions, *denials)
        for lesion in old.lesions
    )
    return now.isdisjoint(before) and not any(again)


def _repeats(new: Sighting, old: Sighting) -> bool:
    """An arrow at a measured lesion does not."""
    return bool(new.size) or not old.size


def _replaces(new: Paper, old: Paper, denials: list[Sighting]) -> bool:
    """Whether a newer object of the same kind is a later state of the same piece of work."""
    if not old.reading.whole:
        return False
    in_series = new.instance.header.series_uid == old.instance.header.series_uid
    labels, earlier = ({d.label.casefold() for d in p.reading.drawings} for p in (new, old))
    if in_series and (new.kind == "SR" or not labels):
        return True
    # Some programs write a series with one SEG for each lesion.
    now, before = ({d.tracking_uid for d in p.claims} - {""} for p in (new, old))
    if in_series and labels & earlier and not (now and before and now.isdisjoint(before)):
        return True
    if not (new.reading.whole and (in_series or _one_author(new, old))):
        return False
    if new.reading.name and new.reading.name == old.reading.name and labels & earlier:
        return new.reading.series == old.reading.series
    return any(
        _redraws(one, lesion) and (one in denials or not _adds_to(one, lesion))
        for one in (*new.lesions, *denials)
        for lesion in old.lesions
        if not _on_other_series(one, lesion)
    )


def _on_other_series(one: Sighting, other: Sighting) -> bool:
    """Work on another phase is no later state of the work on this one."""
    first, second = one.origin.series, other.origin.series
    return bool(first and second) and first.isdisjoint(second)


def _adds_to(new: Sighting, old: Sighting) -> bool:
    """An arrow at a measured lesion, or its density in a circle, says nothing of its length."""
    if not old.length_mm or old.loose or new.drawing.fault or (new.size and not new.loose):
        return False
    return not new.drawing.figures or (comparable(new, old) and _apart(new, old) <= _reach(old))


def _one_author(one: Paper, other: Paper) -> bool:
    return len({one.reading.author, other.reading.author} - {""}) < 2


def _retracks(new: Paper, lesion: Sighting) -> bool:
    """A tracking UID is one lesion's name. A line and an outline of it stand side by side."""
    tracked = lesion.drawing.tracking_uid
    alike = [d for d in new.claims if (d.number is None) == (lesion.drawing.number is None)]
    remarks = [one.drawing for one in new.lesions if _adds_to(one, lesion) and not one.mask]
    alike = [drawing for drawing in alike if drawing not in remarks]
    others = new.others if new.kind == lesion.paper.kind else new.denials
    told = [*alike, *(d for d in others if d.label and not d.other)]
    return bool(tracked) and any(drawing.tracking_uid == tracked for drawing in told)


def _takes_back(new: Paper, lesion: Sighting, denials: list[Sighting]) -> bool:
    """A presentation state is saved again for its images alone. In any kind of object, the same
    drawing may have been given another label."""
    old = lesion.paper
    if new.kind == "PR" and new.reading.name == old.reading.name and _one_author(new, old):
        for figure in lesion.drawing.figures:
            if {f"{figure.image}#{n}" for n in ("", figure.frame_number)} & new.reading.images:
                return True
    return any(_redraws(denial, lesion) for denial in denials)


def _redraws(new: Sighting, old: Sighting) -> bool:
    """In the same place. Under another label, a small part of a lesion is not the lesion."""
    if not (comparable(new, old) and same(new, old)) or bool(new.mask) != bool(old.mask):
        return False
    relabelled = new.drawing.label.casefold() != old.drawing.label.casefold()
    if new.mask and old.mask:
        return not relabelled or min(_share(new.mask, old.mask), _share(old.mask, new.mask)) >= 0.5
    line = np.linspace(old.points[0], old.points[-1], 33)
    along = np.linalg.norm(line - new.ball[0], axis=1).min()
    near = _apart(new, old) <= min(_reach(new), _reach(old)) or (
        along <= NEAR_MM and not relabelled
    )
    return bool(near) and not _crosswise(new, old)


def merged(sightings: list[Sighting]) -> tuple[list[list[Sighting]], list[str]]:
    """The sightings of each lesion, the one that gives its size first, and notes on the others."""
    order = sorted(sightings, key=lambda one: (one.size, one.id), reverse=True)
    order.sort(key=lambda one: one.paper.reading.written, reverse=True)
    order.sort(key=lambda one: (not one.mask, not one.size, not one.placed, one.loose))
    groups: list[list[Sighting]] = []
    for one in order:
        group = next((group for group in groups if same(group[0], one)), None)
        if group is None:
            groups.append([one])
        elif _outmeasures(one, group[0]):
            group.insert(0, one)
        else:
            group.append(one)
    notes = [
        f"The {other.size:g} mm of {other.name} was not used: {first.name} shows the same lesion"
        for first, *others in groups
        for other in others
        if _is_overruled(other, first)
    ]
    return groups, notes


def _is_overruled(one: Sighting, first: Sighting) -> bool:
    """It gives another size, and is neither a short axis nor an earlier try by the same reader."""
    old, new = one.paper, first.paper
    if old.kind == new.kind and old.reading.written < new.reading.written and _one_author(old, new):
        return False
    differs = one.size > 0 and abs(one.size - first.size) > _AGREE * first.size
    return differs and not (_crosswise(one, first) and one.size < first.size)


def _outmeasures(one: Sighting, first: Sighting) -> bool:
    """A newer but smaller drawing of a part of a lesion, or of its short axis, is no correction."""
    if dwarfs(one, first):
        return True
    alike = bool(one.mask) == bool(first.mask) and one.loose == first.loose
    return alike and one.size > first.size and comparable(one, first) and not _redraws(first, one)


def dwarfs(line: Sighting, outline: Sighting) -> bool:
    """An outline under half as long as a line shows a part of that lesion, or another one."""
    return bool(outline.mask) and not (line.mask or line.loose) and line.size > 2 * outline.size


def comparable(one: Sighting, other: Sighting) -> bool:
    """Both have a place, in the same coordinates."""
    first, second = one.origin, other.origin
    if first.frame_of_reference and second.frame_of_reference:
        return one.placed and other.placed and first.frame_of_reference == second.frame_of_reference
    return one.placed and other.placed and bool(first.series & second.series)


def same(one: Sighting, other: Sighting) -> bool:
    # Pieces of one segment are apart, but an ROI's point may lie in its contours.
    if one.drawing is other.drawing and bool(one.size) == bool(other.size):
        return False
    tracked = one.drawing.tracking_uid and one.drawing.tracking_uid == other.drawing.tracking_uid
    if not comparable(one, other):
        return bool(tracked)
    if tracked and one.drawing.number is None and other.drawing.number is None:
        return True
    if _apart(one, other) > one.ball[1] + other.ball[1] + NEAR_MM:
        return False
    if one.mask and other.mask:
        return max(_share(one.mask, other.mask), _share(other.mask, one.mask)) >= OVERLAP_SHARE
    if mask := one.mask or other.mask:
        ends = other.points if one.mask else one.points
        along = np.linspace(ends[0], ends[-1], 9)
        hits = _inside(mask, along, margin=1)
        return bool(hits[4] or hits.mean() > 1 / 3 or hits[[0, -1]].all())
    return _apart(one, other) <= max(_reach(one), _reach(other))


def _apart(one: Sighting, other: Sighting) -> float:
    return math.dist(one.ball[0], other.ball[0])


def _reach(one: Sighting) -> float:
    return one.size / 2 if one.size else NEAR_MM


def _crosswise(one: Sighting, other: Sighting) -> bool:
    if len(one.points) < 2 or len(other.points) < 2 or one.loose or other.loose:
        return False
    first, second = (lesion.points[1] - lesion.points[0] for lesion in (one, other))
    return bool(abs(first @ second) < 0.5 * np.linalg.norm(first) * np.linalg.norm(second))


def _inside(mask: Mask, points: Array, margin: int = 0) -> Array:
    """Whether each point is in one of the mask's voxels, or `margin` voxels from one."""
    steps = np.argwhere(np.ones((2 * margin + 1,) * 3)) - margin
    indices = np.rint(to_index(mask.affine, points)).astype(int)[:, None] + steps
    hits = ((indices >= 0) & (indices < mask.shape)).all(axis=2)
    if hits.any():
        hits[hits.copy()] = mask.voxels()[tuple(indices[hits].T)]
    return hits.any(axis=1)


def _share(mask: Mask, other: Mask) -> float:
    """How much of the first lies in the second."""
    return float(_inside(other, _sample(mask)).mean())


@lru_cache(maxsize=256)
def _sample(mask: Mask) -> Array:
    voxels = mask.voxels()
    stride = max(1, int(voxels.sum()) // 500)
    rng, found = np.random.default_rng(0), []
    for index, plane in enumerate(voxels):
        filled = np.argwhere(plane)
        chosen = filled[rng.choice(len(filled), -(-len(filled) // stride), replace=False)]
        found.append(np.c_[np.full(len(chosen), index), chosen])
    return transform(mask.affine, np.concatenate(found))
