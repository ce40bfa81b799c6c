"""Sorts a series' images into stacks, one for each echo, phase or pass that it holds."""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from gateway.dicom.acquisition import Acquisition, acquisition, acquisitions
from gateway.dicom.slices import ENHANCED, MODALITIES, Slice, slices_of
from gateway.dicom.studies import Instance, same_content
from inference.errors import NotScored, Refusal, Waiting
from inference.geometry import Point

SAME_PLACE_MM = 0.01
# The steps of one pass over the body follow each other sooner than this.
PAUSE_S = 15
_SAME_GRID = 1e-3
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class Member:
    """`depth` is its position along the stack's normal."""

    slice: Slice
    taken: Acquisition
    depth: float = 0


@dataclass(frozen=True, eq=False)
class Stack:
    """Slices of one grid, by depth. It is volume `number` of the `count` that its series has.

    `in_series` names the slices of all those, and the instances that hold them.
    """

    members: tuple[Member, ...]
    fault: Refusal | None = None
    number: int = 1
    count: int = 1
    in_series: frozenset[str] = frozenset()

    @property
    def first(self) -> Slice:
        return self.members[0].slice

    @property
    def modality(self) -> str:
        return MODALITIES[self.first.instance.header.sop_class]

    @property
    def spacing_mm(self) -> float | None:
        """Between the nearest two positions, so that a gap does not change it."""
        depths = [place[0].depth for place in _places(self.members)]
        return min((b - a for a, b in pairwise(depths)), default=None)

    @property
    def whole_count(self) -> int:
        """Its slices, once every gap is filled."""
        gaps = np.diff([place[0].depth for place in _places(self.members)])
        return int(np.rint(gaps / np.median(gaps)).clip(1, 1000).sum()) + 1 if len(gaps) else 1

    @property
    def delay_s(self) -> float | None:
        """From the start of the injection to its first slice."""
        delays = [m.taken.delay_s for m in self.members if m.taken.delay_s is not None]
        return min(delays) if len(delays) == len(self.members) else None

    @property
    def label(self) -> str:
        taken = self.members[0].taken
        details = (
            f"volume {self.number} of {self.count}",
            self.agreed(lambda taken: taken.contrast.phase),
            f"b-value {taken.b_value:g}" if taken.b_value is not None else None,
            f"echo at {taken.echo_ms:g} ms" if taken.echo_ms else None,
        )
        return ", ".join(filter(None, details))

    def spans(self, points: Sequence[Point]) -> bool:
        """Whether the points lie between its ends."""
        orientation, margin = self.first.plane.orientation, self.spacing_mm or SAME_PLACE_MM
        depths = np.reshape(points, (-1, 3)) @ np.cross(orientation[:3], orientation[3:])
        low, high = self.members[0].depth - margin, self.members[-1].depth + margin
        return bool(((low < depths) & (depths < high)).all())

    def agreed(self, trait: Callable[[Acquisition], _T]) -> _T | None:
        """What every slice says."""
        said = {trait(member.taken) for member in self.members}
        return said.pop() if len(said) == 1 else None


def split(series: Sequence[Instance]) -> tuple[list[Stack], Counter[str]]:
    """The stacks in their order of acquisition, and how many images were left out for each reason.

    Raises `NotScored` if an image that may belong to a stack cannot be placed.
    """
    members, left_out = _members(series)
    if len({MODALITIES[m.slice.instance.header.sop_class] for m in members}) > 1:
        raise NotScored("the series mixes modalities")
    stacks: list[Stack] = []
    for grid in _grids(members):
        kinds = [_without_copies(kind, left_out) for kind in _grouped(grid, _kind)]
        stacks += _judged([stack for kind in kinds for stack in _passes(kind)])
    if any(len(stack.members) > 1 for stack in stacks):
        lone = [stack for stack in stacks if len(stack.members) == 1 and not stack.fault]
        left_out["a stray, of another direction, size, kind or pass"] += len(lone)
        stacks = [stack for stack in stacks if stack not in lone]
    elif len(stacks) > 1:
        fault = NotScored("the slices of the series differ in direction, spacing, size or kind")
        stacks = [replace(stacks[0], fault=fault)]
    stacks.sort(key=_order)
    held = [member.slice for stack in stacks for member in stack.members]
    names = frozenset(name for one in held for name in (one.name, one.instance.header.sop_uid))
    return [
        replace(stack, number=number, count=len(stacks), in_series=names)
        for number, stack in enumerate(stacks, 1)
    ], +left_out


def _members(series: Sequence[Instance]) -> tuple[list[Member], Counter[str]]:
    members, left_out = list[Member](), Counter[str]()
    has_volume = any(instance.header.sop_class in MODALITIES for instance in series)
    for instance in sorted(series, key=lambda instance: instance.header.sop_uid):
        header = instance.header
        if header.localizer:
            left_out["a localizer"] += 1
        elif has_volume and (header.sop_class not in MODALITIES or _is_picture(instance)):
            left_out["a picture or document with no place in the patient"] += 1
        else:
            for one in slices_of(instance):
                if "LOCALIZER" in (taken := acquisition(one)).image_type:
                    left_out["a localizer"] += 1
                else:
                    members.append(Member(one, taken))
    return members, left_out


def _is_picture(instance: Instance) -> bool:
    """Scanners store dose reports and screen captures as CT or MR images too."""
    header = instance.header
    if header.plane or header.sop_class in ENHANCED:
        return False
    return "SECONDARY" in acquisitions(instance)[0].image_type


def _grouped(members: Iterable[Member], key: Callable[[Member], Hashable]) -> list[list[Member]]:
    groups = defaultdict(list)
    for member in members:
        groups[key(member)].append(member)
    return list(groups.values())


def _grids(members: list[Member]) -> Iterable[list[Member]]:
    """Scanners vary the last digits of a direction from slice to slice."""
    planes = (member.slice.plane for member in members)
    grids = np.array([(*p.orientation, *p.spacing, p.rows, p.columns) for p in planes])
    left = np.arange(len(members))
    while len(left):
        near = np.abs(grids[left] - grids[left[0]]).max(axis=1) <= _SAME_GRID
        normal = np.cross(grids[left[0], :3], grids[left[0], 3:6])
        found = [members[index] for index in left[near]]
        depths = (np.array([m.slice.plane.position for m in found]) @ normal).tolist()
        found = [Member(m.slice, m.taken, depth) for m, depth in zip(found, depths, strict=True)]
        yield sorted(found, key=lambda member: member.depth)
        left = left[~near]


def _kind(member: Member) -> Hashable:
    """Slices that differ in these are never of one volume, wherever they lie."""
    taken = member.taken
    return taken.image_type, taken.echo_ms, taken.b_value, taken.gradient, taken.time_point


def _places(members: Sequence[Member]) -> list[list[Member]]:
    """`members` are by depth; those at one position go together."""
    places: list[list[Member]] = []
    for member in members:
        if not places or member.depth - places[-1][0].depth >= SAME_PLACE_MM:
            places.append([])
        places[-1].append(member)
    return places


def _repeats(members: Sequence[Member]) -> bool:
    return any(b.depth - a.depth < SAME_PLACE_MM for a, b in pairwise(members))


def _without_copies(members: list[Member], left_out: Counter[str]) -> list[Member]:
    """An archive that gives an image a new UID may send it under both."""
    kept = []
    for place in _places(members):
        for first, *others in _grouped(place, lambda member: member.taken):
            own = first.slice.instance
            copies = [
                m for m in others if m.slice.instance != own and same_content(m.slice.instance, own)
            ]
            left_out["a copy of another image"] += len(copies)
            kept += [first, *(member for member in others if member not in copies)]
    return sorted(kept, key=lambda member: member.depth)


def _passes(members: list[Member]) -> list[Stack]:
    """Slices of one kind, split only as far as they have to be."""
    is_ct = MODALITIES[members[0].slice.instance.header.sop_class] == "CT"
    groups = _grouped(members, _setting)
    # An MR stack may be acquired as several interleaved sets. A CT stack never is.
    if not (_overlap(groups) if is_ct else _repeats(members)):
        groups = [members]
    runs = [run for group in groups for run in _runs(group, is_ct)]
    return [stack for run in runs for stack in _by_turn(run)]


def _setting(member: Member) -> Hashable:
    one, taken = member.slice, member.taken
    return (
        one.frame_of_reference,
        one.instance.header.description,
        taken.thickness_mm,
        taken.contrast,
        taken.settings,
    )


def _overlap(groups: list[list[Member]]) -> bool:
    spans = sorted((group[0].depth, group[-1].depth) for group in groups)
    return any(b[0] - a[1] < SAME_PLACE_MM for a, b in pairwise(spans))


def _runs(members: list[Member], is_ct: bool) -> list[list[Member]]:
    """Acquisitions join up while each covers new ground, as the steps of an axial CT do."""
    resumed = [b for a, b in pairwise(_times(members)) if is_ct and b - a > PAUSE_S]

    def turn(member: Member) -> tuple[int, float]:
        return bisect(resumed, member.taken.time or 0), member.taken.acquisition or 0

    blocks = _grouped(members, turn)
    if not (_overlap(blocks) if is_ct else _repeats(members)):
        return [members]
    runs: list[list[Member]] = []
    for block in sorted(blocks, key=lambda block: turn(block[0])):
        if runs and _continues(runs[-1], block, is_ct):
            runs[-1] = sorted(runs[-1] + block, key=lambda member: member.depth)
        else:
            runs.append(block)
    return runs


def _continues(run: list[Member], block: list[Member], is_ct: bool) -> bool:
    if not is_ct:
        return not _repeats(sorted(run + block, key=lambda member: member.depth))
    before, after = _times(run), _times(block)
    apart = max(block[0].depth - run[-1].depth, run[0].depth - block[-1].depth)
    return apart >= SAME_PLACE_MM and not (before and after and after[0] - before[-1] > PAUSE_S)


def _times(members: Sequence[Member]) -> list[float]:
    """In order; none unless every slice has one."""
    times = [member.taken.time for member in members if member.taken.time is not None]
    return sorted(times) if len(times) == len(members) else []


def _by_turn(members: list[Member]) -> list[Stack]:
    """What is left to tell passes apart is the clock, or the order of their images."""
    if not _repeats(members):
        return [Stack(tuple(members))]
    places, times = _places(members), _times(members)
    if len(set(map(len, places))) > 1:
        reason = "slices are missing from the series, which repeats only some of its positions"
        return [Stack(tuple(members), Waiting(reason))]
    passes = _turns(places, lambda member: member.taken.time or 0)
    if not (times and all(_times(a)[-1] < _times(b)[0] for a, b in pairwise(passes))):
        passes = _turns(places, lambda member: member.taken.number or 0)
        if not _numbered_regularly(passes):
            reason = "slices of the series share a position, and nothing tells their phases apart"
            return [Stack(tuple(members), NotScored(reason))]
    return [Stack(one) for one in passes]


def _turns(places: list[list[Member]], key: Callable[[Member], float]) -> list[tuple[Member, ...]]:
    """The first at every position, the second at every position, and so on."""
    return list(zip(*(sorted(place, key=key) for place in places), strict=True))


def _numbered_regularly(passes: list[tuple[Member, ...]]) -> bool:
    """Shuffled numbers would deal the slices out at random."""
    numbers = np.array([[member.taken.number or 0 for member in one] for one in passes])
    steps = np.abs(np.diff(numbers, axis=1))
    return len(np.unique(numbers)) == numbers.size and len(np.unique(steps)) <= 1


def _judged(stacks: list[Stack]) -> list[Stack]:
    """Echoes, b-values and time points cover the same positions, so each shows what others lack."""
    if len(stacks) == 1:
        return stacks
    judged = []
    for family in _families(stacks):
        highest = max(stack.members[0].taken.b_value or 0 for stack in family)
        gradients = {stack.members[0].taken.gradient for stack in family}
        whole = max(len(stack.members) for stack in family)
        for stack in family:
            taken, fault = stack.members[0].taken, stack.fault
            if taken.b_value is not None and taken.b_value < highest:
                fault = NotScored("the series has a higher b-value")
            elif taken.gradient and len(gradients) > 1:
                fault = NotScored("it is one of several directions of diffusion")
            elif stack.modality != "CT" and len(stack.members) < whole:
                at = "its highest b-value" if taken.b_value else "this echo or time point"
                fault = fault or Waiting(f"slices are missing from the series at {at}")
            judged.append(replace(stack, fault=fault))
    return judged


def _families(stacks: list[Stack]) -> Iterable[list[Stack]]:
    families = defaultdict(list)
    for stack in stacks:
        taken = stack.members[0].taken
        families[taken.image_type, taken.settings[0]].append(stack)
    return families.values()


def _order(stack: Stack) -> tuple[object, ...]:
    taken = [member.taken for member in stack.members]
    return (
        taken[0].time_point or 0,
        taken[0].echo_ms or 0,
        taken[0].b_value or 0,
        min(one.time or 0 for one in taken),
        min(one.acquisition or 0 for one in taken),
        min(one.number or 0 for one in taken),
        stack.first.name,
    )
