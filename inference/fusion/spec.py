"""A manifest's `fusion` section. A recipe declares it, and training adds what it has fitted.

A *part* is what a patient has or lacks as a whole: a modality, or one panel of the genomics.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, model_validator
from scipy.special import softmax

from inference.fitted import Calibrate, Chain
from inference.fusion.counts import Stabiliser
from inference.geometry import Array
from inference.slides.tiling import TileSpec
from inference.steps import Average, Categorise, Embed, Measure, Step, TableStep
from inference.terms import AnchorSpec, Criterion, Input, Name, Outcome
from inference.values import Modality, Value
from inference.volumes import VolumeSpec

FUSION, TILES = "fusion", "tiles"
# The head whose label is the cancer itself.
DIAGNOSIS = "diagnosis"
_GRADES = {"grade", "grade_group", "gleason_primary", "gleason_secondary", "gleason_sum"}
# Puts a score of zero at a risk of 13%, well inside the range that `Calibrate` keeps apart.
_SCORE_OFFSET = -2.0


def named_by(population: Iterable[Criterion], steps: Sequence[Step]) -> set[str]:
    inputs = {name for step in steps for name in getattr(step, "inputs", ())}
    inputs |= {step.by for step in steps if isinstance(step, Categorise) and step.by}
    return inputs | {criterion.input for criterion in population}


def subset_key(parts: Iterable[str]) -> str:
    return " with ".join(parts)


def subset_parts(key: str) -> tuple[str, ...]:
    return tuple(key.split(" with "))


def tempered(shares: Array, tempering: Sequence[float]) -> Array:
    """Temperature scaling with a bias: `tempering` is 1 / temperature, then one for each class."""
    return softmax(tempering[0] * np.log(shares.clip(1e-12)) + tempering[1:], axis=-1)


class TableBranch(Value):
    """The variables that the steps set. It is present given any of them, or of `needs_one_of`."""

    kind: Literal["table"]
    needs_one_of: tuple[str, ...] = ()


class PathwayBranch(Value):
    """Gene panels. `pathways` has each one's genes, with spaces between them."""

    kind: Literal["pathways"]
    inputs: tuple[str, ...] = Field(min_length=1)
    stabilisers: dict[str, Stabiliser] = {}
    pathways: dict[str, str] = {}


class VolumeBranch(Value):
    """With `segments`, it learns from readers' outlines, and gives one of its own.

    The middle of the field may stand in for a lesion only in scans of the `centred` organs.
    """

    kind: Literal["volume"]
    volume: VolumeSpec
    segments: bool = False
    centred: tuple[str, ...] = ("prostate", "bladder")


class SlideBranch(Value):
    """`inputs` names the input of the `slides` feature, which says which specimen counts."""

    kind: Literal["slides"]
    inputs: tuple[str]
    tiles: TileSpec = TileSpec()


class BagBranch(Value):
    """Embeddings that were made elsewhere, of a patient's scans or a slide's regions."""

    kind: Literal["bag"]
    inputs: tuple[str]


Branch = Annotated[
    TableBranch | PathwayBranch | VolumeBranch | SlideBranch | BagBranch,
    Field(discriminator="kind"),
]


class Scale(Value):
    """From the linear path's and the network's scores to risks, for one subset of the parts.

    `split` has the tempering of DeepHit's shares of the causes, and `heads` that of each head. What
    has none is not given.
    """

    weights: tuple[NonNegativeFloat, NonNegativeFloat]
    calibrate: Calibrate
    split: tuple[float, ...] = ()
    heads: dict[Name, tuple[float, ...]] = {}

    @staticmethod
    def raw(scores: Array, weights: tuple[float, float]) -> Array:
        return -np.expm1(-np.exp(scores.astype(float) @ weights + _SCORE_OFFSET))

    def last_risk(self, scores: Array) -> Array:
        return self.calibrate.last_risk(self.raw(scores, self.weights))


class Cancer(Value):
    """`population`, `steps` and `inputs` add to those of the model. `causes` compete for the event.

    `scored_on` names the subsets of the parts that were validated. The other `scales` serve only to
    explain, as does `average`, the training patients' risk at the last horizon.
    """

    organ: str
    outcome: Outcome
    causes: dict[Name, str] = {}
    population: tuple[Criterion, ...] = ()
    steps: tuple[Step, ...] = ()
    inputs: tuple[str, ...] = ()
    chain: Chain | None = None
    scales: dict[str, Scale] = {}
    scored_on: tuple[str, ...] = ()
    average: float | None = Field(None, ge=0, le=1)

    @model_validator(mode="after")
    def _can_be_scored(self) -> Self:
        if self.scored_on and (self.average is None or set(self.scored_on) - set(self.scales)):
            raise ValueError("scored_on needs an average, and a scale for each of its subsets")
        return self

    @property
    def names(self) -> set[str]:
        return named_by(self.population, self.steps) | set(self.inputs)


class Head(Value):
    """A classification, for `cancers` or for all."""

    label: str
    classes: tuple[str, ...] = Field(min_length=2)
    cancers: tuple[str, ...] = ()
    loss: Literal["smoothed", "focal"] = "smoothed"
    withholds: tuple[str, ...] = ()


class Fusion(Value):
    """`by` names the input whose value is the cancer; a model of one cancer needs none."""

    by: str | None = None
    cancers: dict[str, Cancer] = Field(min_length=1)
    branches: dict[Modality, Branch] = Field(min_length=1)
    heads: dict[Name, Head] = {}
    networks: dict[str, str] = {}

    @property
    def names(self) -> set[str]:
        """The inputs that it refers to."""
        return {
            *filter(None, [self.by]),
            *(name for cancer in self.cancers.values() for name in cancer.names),
            *(name for head in self.heads.values() for name in head.withholds),
            *(
                name
                for branch in self.branches.values()
                for name in getattr(branch, "inputs", getattr(branch, "needs_one_of", ()))
            ),
        }

    @property
    def parts(self) -> dict[str, Modality]:
        return {
            part: modality
            for modality, branch in self.branches.items()
            for part in (branch.inputs if branch.kind == "pathways" else [modality.value])
        }

    @property
    def roles(self) -> list[str]:
        """One for each network."""
        tiled = any(branch.kind == "slides" for branch in self.branches.values())
        return [FUSION, *(modality.value for modality in self.branches), *[TILES] * tiled]

    @property
    def months(self) -> list[int]:
        """Where DeepHit's intervals end: each year, and each horizon."""
        horizons = {month for cancer in self.cancers.values() for month in cancer.outcome.months}
        return sorted({*range(12, max(horizons), 12), *horizons})

    @property
    def causes(self) -> int:
        return max(1, *(len(cancer.causes) for cancer in self.cancers.values()))

    def modalities(self, key: str) -> frozenset[Modality]:
        return frozenset(self.parts[part] for part in subset_parts(key))

    def heads_of(self, code: str) -> list[str]:
        return [name for name, head in self.heads.items() if code in (head.cancers or [code])]

    def modality_of(self, *kinds: str) -> Modality | None:
        return next((m for m, branch in self.branches.items() if branch.kind in kinds), None)

    def max_batch(self, role: str) -> int:
        kind = self.branches[Modality(role)].kind if role not in (FUSION, TILES) else role
        return {"volume": 2, "slides": 1, "bag": 1, TILES: 64}.get(kind, 4096)

    def withheld(self, head: str, inputs: Mapping[str, Input], common: Collection[str]) -> set[str]:
        """What would give a head its own label. `common` has the inputs that no cancer treats in a
        way of its own."""
        own = _GRADES if "grade" in head else {head}
        hidden = {name for name, spec in inputs.items() if {name, spec.feature} & own}
        if head == DIAGNOSIS:
            hidden |= {*inputs} - {*common} | {self.by or ""}
        return hidden | set(self.heads[head].withholds)

    def check(self, anchor: AnchorSpec, inputs: Mapping[str, Input], steps: Iterable[Step]) -> None:
        """Raises ValueError if it does not fit the rest of its declaration."""
        every = [*steps, *(step for cancer in self.cancers.values() for step in cancer.steps)]
        kinds = [branch.kind for branch in self.branches.values() if branch.kind != "bag"]
        wanted: dict[str, Callable[[str], object]] = {
            "pathways": lambda name: inputs[name].panel,
            "bag": lambda name: inputs[name].size and inputs[name].bag,
            "slides": lambda name: (inputs[name].feature or name) == "slides",
        }
        faults = {
            "steps: a fused model takes measure, choose, band, categorise and impute": any(
                not isinstance(step, TableStep | Measure) or isinstance(step, Average | Embed)
                for step in every
            ),
            "fusion: steps that set variables and a table branch need each other": (
                any(isinstance(step, TableStep) for step in every) != ("table" in kinds)
            ),
            "fusion.branches: only bag may be used twice": len(set(kinds)) < len(kinds),
            "fusion.by: it must name an input that has each cancer among its values": not (
                set(self.cancers) <= set(inputs[self.by].values)
                if self.by
                else len(self.cancers) == 1
            ),
            "fusion.cancers: their organs must be the anchor's": (
                {cancer.organ for cancer in self.cancers.values()} != set(anchor.organs)
            ),
            "fusion.cancers: each outcome needs months": not all(
                cancer.outcome.months for cancer in self.cancers.values()
            ),
            "fusion.heads: one names an unknown cancer": any(
                not set(head.cancers) <= set(self.cancers) for head in self.heads.values()
            ),
            "fusion.branches: pathways take panels, bag a bag, and slides the slides feature": any(
                not wanted[branch.kind](name) or inputs[name].modality != modality
                for modality, branch in self.branches.items()
                for name in getattr(branch, "inputs", ())
            ),
        }
        if fault := next((text for text, broken in faults.items() if broken), None):
            raise ValueError(fault)
