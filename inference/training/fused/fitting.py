"""Fits a fused model to some patients. Every choice is made on inner folds of those patients."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np
from sklearn.model_selection import StratifiedKFold

from inference.fusion.options import Options
from inference.recipe import Recipe
from inference.training.fused import members
from inference.training.fused.ensemble import Ensemble
from inference.training.fused.members import Supplies
from inference.training.fused.preparing import prepare
from inference.training.fused.ridge import Ridge
from inference.training.fused.sample import Sample
from inference.training.fused.scaling import Held
from inference.training.validating import Fold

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
    held = Held(prepared, chosen, ridge)
    cancers = {code: held.calibrated(code) for code in prepared.fusion.cancers}
    dice, branches = held.dice(), dict(prepared.fusion.branches)
    segments = dice is not None and dice >= LEAST_DICE
    if modality := prepared.fusion.modality_of("volume"):
        branches[modality] = branches[modality].model_copy(update={"segments": segments})
    ensemble = Ensemble(
        prepared,
        [member.network for member in chosen],
        ridge.paths if ridge else {},
        held.centres.mean(axis=0),
        segments,
    )
    fusion = prepared.fusion.model_copy(update={"cancers": cancers, "branches": branches})
    return Fit(prepared.model.model_copy(update={"fusion": fusion}), ensemble, losses, dice)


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
