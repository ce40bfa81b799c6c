"""Fits a fused model to some patients. Every choice is made on inner folds of those patients."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from scipy.optimize import minimize
from sklearn.model_selection import StratifiedKFold

from inference.errors import ModelError
from inference.fusion import predicting
from inference.fusion.encoding import Encoded
from inference.fusion.options import Options
from inference.fusion.spec import Cancer, Head, Scale, subset_key, subset_parts, tempered
from inference.geometry import Array
from inference.recipe import Recipe
from inference.training import calibrating, cox
from inference.training.fused import members
from inference.training.fused.batches import Batches
from inference.training.fused.ensemble import Ensemble
from inference.training.fused.members import Member, Supplies
from inference.training.fused.preparing import Prepared, prepare
from inference.training.fused.ridge import Ridge, subset_numbers
from inference.training.fused.sample import Sample
from inference.training.outcomes import Outcomes
from inference.training.validating import LEAST_EVENTS_IN_A_FOLD, Fold

# The linear path and the network start as equals, give or take this much.
_BLEND, _BLEND_DEVIATION = 0.5, 0.3
_TEMPERING_DEVIATION = 2.0
# Below this mean Dice on held-out patients, the model gives no outline.
LEAST_DICE = 0.6


@dataclass(frozen=True)
class Fit:
    """`model` has a scale for every subset. `losses` has each candidate's validation loss."""

    model: Recipe
    ensemble: Ensemble
    losses: dict[str, float]
    dice: float | None


def inner_folds(sample: Sample, recipe: Recipe) -> list[Fold]:
    splitter = StratifiedKFold(recipe.network.folds, shuffle=True, random_state=recipe.method.seed)
    return list(splitter.split(sample.event, sample.cancers * 2 + sample.event))


def fit(recipe: Recipe, sample: Sample, supplies: Supplies) -> Fit:
    prepared, folds = prepare(recipe, sample, supplies.pathways), inner_folds(sample, recipe)
    trained = {}
    for name, options in _candidates(recipe).items():
        own = replace(prepared, model=prepared.model.model_copy(update={"network": options}))
        trained[name] = (
            own,
            [
                members.train(own, fold, supplies, recipe.method.seed * len(folds) + number)
                for number, fold in enumerate(folds[: options.members])
            ],
        )
    losses = {name: float(np.mean([m.loss for m in each])) for name, (_, each) in trained.items()}
    prepared, chosen = trained[min(losses, key=losses.__getitem__)]

    ridge = Ridge.fit(prepared, folds) if recipe.network.linear_path else None
    held = _Held(prepared, chosen, ridge)
    cancers = {code: held.calibrated(code) for code in prepared.fusion.cancers}
    dice, branches = held.dice(), dict(prepared.fusion.branches)
    segments = dice is not None and dice >= LEAST_DICE
    if modality := prepared.fusion.modality_of("volume"):
        branches[modality] = branches[modality].model_copy(update={"segments": segments})
    ensemble = Ensemble(
        prepared,
        [member.network for member in chosen],
        ridge.paths if ridge else {},
        held.centres,
        segments,
    )
    keys = dict.fromkeys(key for cancer in cancers.values() for key in cancer.scales)
    heads = {name: held.tempered(name, keys) for name in prepared.fusion.heads}
    fusion = prepared.fusion.model_copy(
        update={"cancers": cancers, "branches": branches, "heads": heads}
    )
    return Fit(prepared.model.model_copy(update={"fusion": fusion}), ensemble, losses, dice)


def scale(scores: Array, outcomes: Outcomes) -> Scale | None:
    """From held-out scores (patients, 2). None if they tell no patient from another."""
    if not (varies := np.ptp(scores, axis=0) > 1e-6).any():
        return None
    weights = varies.astype(float)
    if varies.all():
        precision = np.full(2, _BLEND_DEVIATION**-2)
        assert outcomes.days is not None
        fitted = cox.penalised(scores, outcomes.event, outcomes.days, precision, _BLEND).clip(0)
        weights = fitted / fitted.sum() if fitted.any() else weights / 2
    linear, network = weights.round(4).tolist()
    raw = Scale.raw(scores, (linear, network))
    return Scale(weights=(linear, network), calibrate=calibrating.calibrate(raw, outcomes))


def tempering(shares: Array, labels: Array) -> tuple[float, ...]:
    """The most likely one, from a weak prior of no change. Its biases undo any class weights."""
    start = np.append(1.0, np.zeros(shares.shape[1]))

    def loss(values: Array) -> float:
        chosen = tempered(shares, values.tolist())[np.arange(len(shares)), labels].clip(1e-300)
        return -np.log(chosen).sum() + ((values - start) ** 2).sum() / (2 * _TEMPERING_DEVIATION**2)

    bounds = [(0, None), *[(None, None)] * shares.shape[1]]
    return tuple(minimize(loss, start, bounds=bounds).x.round(4).tolist())


def _candidates(recipe: Recipe) -> dict[str, Options]:
    options, fusion = recipe.network, recipe.fusion
    assert fusion
    paired = (
        options.weights.consistency
        and fusion.modality_of("volume")
        and fusion.modality_of("slides")
    )
    return {
        f"{mixing} fusion" + f", {loss} consistency" * bool(paired): options.model_copy(
            update={"fusion": (mixing,), "consistency": (loss,)}
        )
        for mixing, loss in product(options.fusion, options.consistency[: None if paired else 1])
    }


class _Held:
    """What each member makes of the patients whom it did not learn from."""

    def __init__(self, prepared: Prepared, trained: Sequence[Member], ridge: Ridge | None) -> None:
        self.prepared, self.ridge, self.trained = prepared, ridge, trained
        self.index = np.concatenate([member.held for member in trained])
        self.sample = prepared.sample[self.index]
        self.encoded: list[Encoded] = [
            Ensemble(prepared, [m.network], segments=self._learnt_outlines).encode(
                prepared.sample[m.held]
            )
            for m in trained
        ]
        self.centres = np.zeros((len(trained), len(prepared.fusion.cancers)))
        for centres, each in zip(self.centres, self.encoded, strict=True):
            scores = each.fuse(each.fed())["scores"][:, 1]
            for number in np.unique(each.cancers):
                centres[number] = scores[each.cancers == number].mean()
        self._scores: dict[tuple[str, ...], Array] = {}

    def calibrated(self, code: str) -> Cancer:
        """Every subset's scale is fitted to all the patients, each with what they have of it.

        One that was fitted only to those who have the subset would learn who they are.
        """
        cancer, own, outcomes = (
            self.prepared.fusion.cancers[code],
            self.sample.of_cancer(code),
            self.sample.outcomes(code),
        )
        try:
            outcomes.check(LEAST_EVENTS_IN_A_FOLD)
        except ModelError as error:
            raise ModelError(
                f"{code}, among the held-out patients: {error}; raise network.members"
            ) from None
        subsets = self.prepared.sample.subsets(code)
        scales = {subset: scale(self.scores(subset)[own], outcomes) for subset in subsets}
        if not subsets or (whole := scales[subsets[-1]]) is None:
            raise ModelError(f"{code}: the model gives every patient the same risk")
        risks = whole.last_risk(self.scores(subsets[-1])[own])
        cuts = calibrating.thresholds(risks, outcomes, self.prepared.model.method.groups)
        return cancer.model_copy(
            update={
                "scales": {
                    subset_key(subset): s.model_copy(update={"split": self.split(code, subset)})
                    for subset, s in scales.items()
                    if s
                },
                "outcome": cancer.outcome.model_copy(update={"thresholds": cuts}),
            }
        )

    def scores(self, subset: tuple[str, ...]) -> Array:
        if subset not in self._scores:
            found = []
            for centres, each in zip(self.centres, self.encoded, strict=True):
                fed = each.fed(subset)
                scores = each.fuse(fed)["scores"][:, 1] - centres[each.cancers]
                found.append(scores * fed["present"].any(axis=1))
            present = self.sample.present & [part in subset for part in self.sample.fusion.parts]
            linear = (
                self.ridge.held[self.index, subset_numbers(present)]
                if self.ridge
                else 0 * self.index
            )
            self._scores[subset] = np.column_stack([linear, np.concatenate(found)])
        return self._scores[subset]

    def split(self, code: str, subset: tuple[str, ...]) -> tuple[float, ...]:
        """Fitted to those with a known cause by the last horizon."""
        fusion, own = self.prepared.fusion, self.sample.of_cancer(code)
        if len((cancer := fusion.cancers[code]).causes) < 2:
            return ()
        incidence = np.concatenate(
            [each.fuse(each.fed(subset))["incidence"] for each in self.encoded]
        )
        causes = self.sample.causes[own] - 1
        known = self.sample.outcomes(code).happened & (causes >= 0)
        raw = predicting.cause_shares(fusion, cancer, incidence[own][known])
        return tempering(raw, causes[known])

    def tempered(self, name: str, keys: Iterable[str]) -> Head:
        """Each subset on the patients who have it, since a class may show in only one part."""
        labels, given_on = self.sample.labels(name), {}
        for key in keys:
            parts = subset_parts(key)
            if (known := (labels >= 0) & self.sample.has(parts)).any():
                shares = np.concatenate([predicting.classes(e, name, parts) for e in self.encoded])
                given_on[key] = tempering(shares[known], labels[known])
        return self.prepared.fusion.heads[name].model_copy(update={"given_on": given_on})

    @property
    def _learnt_outlines(self) -> bool:
        return any(
            b.kind == "volume" and b.segments for b in self.prepared.fusion.branches.values()
        )

    def dice(self) -> float | None:
        modality, batches, overlaps = (
            self.prepared.fusion.modality_of("volume"),
            Batches(self.prepared),
            [],
        )
        if modality is None or not self._learnt_outlines:
            return None
        for member, each in zip(self.trained, self.encoded, strict=True):
            for place, seen in each.seen[modality].items():
                truth, guess = (
                    batches.regions([member.held[place]])[1].numpy(),
                    seen["tumour"] >= 0.5,
                )
                if truth.any():
                    overlaps.append(2 * (truth & guess).sum() / (truth.sum() + guess.sum()))
        return float(np.mean(overlaps)) if overlaps else None
