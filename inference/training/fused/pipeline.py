"""What `train` and `evaluate` do with a fused model, from end to end."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from inference.cohort import Cohort
from inference.errors import ModelError
from inference.evaluation.trial import Table, Trial
from inference.fusion import predicting
from inference.fusion.spec import Fusion, subset_parts
from inference.manifest import Declaration, Manifest, Performance, Training
from inference.packaging import complete, write_model
from inference.recipe import Recipe
from inference.repository import Model
from inference.runtimes import Embedded, Runtime
from inference.training import figures, loop
from inference.training.fused import fitting, preparing, reporting, validating
from inference.training.fused.fitting import Fit
from inference.training.fused.members import Supplies
from inference.training.fused.reporting import LEAST_AUROC, Findings
from inference.training.fused.sample import Sample
from inference.training.fused.validating import Answers
from inference.training.validating import Fold, split

Trials = dict[str, Trial]
_PARITY, _PARITY_PATIENTS = 1e-3, 8


class Trained(NamedTuple):
    manifest: Manifest
    weights: dict[str, bytes]
    trials: Trials


def train(
    recipe: Recipe, cohort: Cohort, baselines: Sequence[Model], supplies: Supplies, version: int
) -> Trained:
    """The model is fitted to all patients. Its figures come from fitting it again without some."""
    recipe, sample, left_out = _admitted(recipe, cohort)
    folds, design = _split(recipe, sample, "random")
    with loop.progress_bar() as bar:
        task = bar.add_task("Fitting", total=len(folds) + 1, note="")
        fit = fitting.fit(recipe, sample, supplies)
        weights = fit.ensemble.export()
        bar.advance(task)
        answers = validating.nested(
            recipe, sample, folds, baselines, supplies, lambda: bar.advance(task)
        )
    findings = {code: Findings(sample, answers, code) for code in sample.fusion.cancers}
    graded = reporting.heads(sample, answers)
    fusion = _proven(fit, findings, graded)
    measured = {name: value for each in findings.values() for name, value in each.card().items()}
    for (head, key), grades in graded.items():
        if key in fusion.heads[head].given_on:
            label = f"{fusion.heads[head].label}, {key}"
            measured |= {
                f"{label}: AUROC": round(grades.auroc, 3),
                f"{label}: F1": round(grades.f1, 3),
            }
    if fit.dice is not None:
        measured["Dice of the outline, on the inner folds"] = round(fit.dice, 3)
    served = {
        frozenset(fusion.parts[part] for part in subset_parts(key))
        for cancer in fusion.cancers.values()
        for key in cancer.scales
    }
    content = fit.model.model_dump(include=set(Declaration.model_fields)) | {
        "fusion": fusion,
        "combinations": [c for c in recipe.combinations if frozenset(c) in served],
        "training": _training(fit, sample),
        "performance": Performance(
            method=(
                f"{design}: every choice and the calibration are redone in each. "
                "Concordance is the "
                "mean over folds, weighted by their events."
            ),
            figures=measured,
        ),
    }
    manifest = complete(content, version, weights)
    _check_export(fit, manifest, weights, sample)
    candidates = Table(
        "Candidates",
        "On the inner folds of all the patients. The lowest was taken.",
        ("Reading of the paper", "Validation loss"),
        list(fit.losses.items()),
    )
    return Trained(
        manifest, weights, _trials(recipe, sample, answers, design, left_out, [candidates])
    )


def evaluate_recipe(
    recipe: Recipe, cohort: Cohort, how: str, baselines: Sequence[Model], supplies: Supplies
) -> Trials:
    recipe, sample, left_out = _admitted(recipe, cohort)
    folds, design = _split(recipe, sample, how)
    with loop.progress_bar() as bar:
        task = bar.add_task("Fitting", total=len(folds), note="")
        answers = validating.nested(
            recipe, sample, folds, baselines, supplies, lambda: bar.advance(task)
        )
    return _trials(recipe, sample, answers, design, left_out, [])


def evaluate_model(
    model: Model, cohort: Cohort, scores: Sequence[Model], runtime: Runtime
) -> Trials:
    manifest = model.manifest
    sample, left_out = Sample.of(manifest, cohort)
    encoded = predicting.encode(model, sample.patients, runtime, sample.images)
    design = (
        f"Version {manifest.version} as it is served. This is external only if it never saw these "
        "patients"
    )
    answers = [validating.frozen(model, sample, encoded, scores)]
    if not (trials := _trials(manifest, sample, answers, design, left_out, [])):
        raise ModelError("none of the patients who can be scored has had the event")
    return trials


def _admitted(recipe: Recipe, cohort: Cohort) -> tuple[Recipe, Sample, Counter[str]]:
    recipe = validating.restricted(recipe)
    # Training sees every subset, whichever of them the model will be allowed to score.
    sample, left_out = Sample.of(recipe.with_any_combination(), cohort)
    for code in sample.fusion.cancers:
        try:
            sample.outcomes(code).check(recipe.method.min_events)
        except ModelError as error:
            raise ModelError(f"{code}: {error}") from None
    for part, count in zip(sample.fusion.parts, sample.present.sum(axis=0), strict=True):
        if count < figures.LEAST_PATIENTS:
            raise ModelError(
                f"{count} patients have {part}, and {figures.LEAST_PATIENTS} are needed "
                "to train on "
                "it; take it out of fusion.branches"
            )
    for head in sample.fusion.heads:
        if (sample.labels(head) >= 0).sum() < figures.LEAST_PATIENTS:
            raise ModelError(f"too few patients have a label_{head}; take it out of fusion.heads")
    recipe = preparing.without_idle_variables(recipe, sample)
    assert recipe.fusion
    sample = sample.under(recipe.fusion)
    preparing.refuse_leaks(recipe, sample)
    return recipe, sample, left_out


def _split(recipe: Recipe, sample: Sample, how: str) -> tuple[list[Fold], str]:
    return split(sample.cohort, sample.cancers * 2 + sample.event, how, recipe.method)


def _proven(
    fit: Fit, findings: dict[str, Findings], graded: dict[tuple[str, str], reporting.Grades]
) -> Fusion:
    """Without the subsets, causes and classes that did not hold up on held-out patients."""
    fusion, allowed = fit.model.fusion, set(map(frozenset, fit.model.combinations))
    assert fusion
    cancers = {}
    for code, cancer in fusion.cancers.items():
        ranked = findings[code].validated()
        scales = {
            key: scale
            for key, scale in cancer.scales.items()
            if key in ranked and frozenset(fusion.parts[p] for p in subset_parts(key)) in allowed
        }
        if not scales:
            raise ModelError(
                f"{code}: no combination reached a concordance of {figures.LEAST_CONCORDANCE} on "
                "held-out patients; `oncogate evaluate` shows the figures"
            )
        told = [
            k
            for k in scales
            if (grades := findings[code].causes(k)) and grades.auroc >= LEAST_AUROC
        ]
        cancers[code] = cancer.model_copy(update={"scales": scales, "causes_on": tuple(told)})
    served = {key for cancer in cancers.values() for key in cancer.scales}
    heads = {
        name: head.model_copy(
            update={
                "given_on": {
                    key: tempering
                    for key, tempering in head.given_on.items()
                    if key in served
                    and (grades := graded.get((name, key)))
                    and grades.auroc >= LEAST_AUROC
                }
            }
        )
        for name, head in fusion.heads.items()
    }
    return fusion.model_copy(update={"cancers": cancers, "heads": heads})


def _training(fit: Fit, sample: Sample) -> Training:
    options, profile = fit.model.network, dict[str, int]()
    for code in sample.fusion.cancers:
        own = sample.of_cancer(code)
        profile |= {f"{code}: patients": own.sum(), f"{code}: events": sample.event[own].sum()}
        counts = zip(sample.fusion.parts, sample.present[own].sum(axis=0), strict=True)
        profile |= {f"{code}: patients with {part}": count for part, count in counts if count}
    members = f"An ensemble of {options.members} networks" if options.members > 1 else "One network"
    chosen = min(fit.losses, key=fit.losses.__getitem__)
    linear = ", blended with a ridge Cox model" * options.linear_path
    return Training(
        data=fit.model.data,
        method=f"{members}, with {chosen}{linear}.",
        generated=sample.cohort.generated,
        profile={name: float(count) for name, count in profile.items()},
    )


def _check_export(fit: Fit, manifest: Manifest, weights: dict[str, bytes], sample: Sample) -> None:
    """On those with the most parts, and on a spread of the others."""
    fullest = np.argsort(-sample.present.sum(axis=1), kind="stable")
    some = sample[fullest[:: max(1, len(sample) // _PARITY_PATIENTS)]]
    with TemporaryDirectory() as root:
        model = write_model(Path(root), manifest, weights)
        pair = (
            predicting.encode(model, some.patients, Embedded(), some.images),
            fit.ensemble.encode(some),
        )
        exported, trained = (each.fuse(each.fed()) for each in pair)
    if (gap := max(np.abs(exported[name] - trained[name]).max() for name in trained)) > _PARITY:
        raise ModelError(f"the exported networks differ from the trained ones by {gap:.2g}")


def _trials(
    model: Declaration,
    sample: Sample,
    answers: Sequence[Answers],
    design: str,
    left_out: Counter[str],
    tables: list[Table],
) -> Trials:
    graded = reporting.heads(sample, answers)
    trials = {}
    for code in (code for code in sample.fusion.cancers if sample.outcomes(code).comparable):
        heads = Table(
            "Classification heads",
            "Means over the classes. Each head is scored without the inputs that give its label.",
            ("Head", "Parts", "Patients", "AUROC", "F1"),
            [
                (head.label, key, grades.patients, grades.auroc, grades.f1)
                for (name, key), grades in graded.items()
                if code in ((head := sample.fusion.heads[name]).cancers or [code])
            ],
        )
        refused = Table(
            "Left out", "Of any cancer.", ("Reason", "Patients"), left_out.most_common()
        )
        trials[code] = Findings(sample, answers, code).trial(
            model, design, [heads, *tables, refused]
        )
    return trials
