"""Chooses a model's genes and pathways."""

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from inference.errors import ModelError
from inference.fusion import arrays
from inference.fusion.admitting import Admitted
from inference.fusion.counts import COUNTS, Stabiliser
from inference.geometry import Array
from inference.terms import MUTATIONS, Input

Pathways = Mapping[str, frozenset[str]]
# The paper's first stage drops this share of the genes, those that vary the least.
LEAST_VARYING = 0.1
# A larger set, such as "Metabolism", is a heading and explains nothing.
_LEAST_GENES, _LARGEST_PATHWAY = 3, 400
_MOST_OVERLAP = 0.5


def aligned(
    name: str, spec: Input, patients: Sequence[Admitted]
) -> tuple[Input, Stabiliser | None]:
    """The input with its reference genes: those that most patients have, and that vary."""
    assert spec.panel
    holders = [patient for patient in patients if name in patient.parts]
    profiles = [v for p in holders if isinstance(v := p.features[name].value, dict)]
    counts = Counter(gene for profile in profiles for gene in profile)
    least = max(2, spec.panel.coverage * len(profiles))
    genes = [gene for gene in spec.panel.genes or sorted(counts) if counts[gene] >= least]
    values = measured = arrays.panel(genes, name, holders)
    try:
        if genes and spec.unit == COUNTS:
            values = Stabiliser.fit(measured).apply(measured)
    except ValueError as error:
        raise ModelError(f"{name}: {error}") from None
    if spec.feature == MUTATIONS:
        spread, floor = np.nanstd(values, axis=0), 0.0
    else:
        # By quantiles, since one outlier would make a silent gene the most variable.
        spread = np.ptp(quantiles(values, (0.1, 0.9)), axis=0)
        floor = float(np.quantile(spread, LEAST_VARYING)) if genes else 0.0
    kept = (spread > 0) & (spread >= floor)
    if not kept.any():
        raise ModelError(f"{name}: no gene is measured for most of the patients, and varies")
    update: dict[str, object] = {"genes": tuple(np.array(genes)[kept].tolist())}
    if spec.feature != MUTATIONS and spec.unit != COUNTS:
        middles = np.nanmedian(measured[:, kept], axis=1)
        margin = np.ptp(middles) / 2
        update["typical"] = tuple(
            np.round([middles.min() - margin, middles.max() + margin], 3).tolist()
        )
    stabiliser = Stabiliser.fit(measured[:, kept]) if spec.unit == COUNTS else None
    return spec.model_copy(update={"panel": spec.panel.model_copy(update=update)}), stabiliser


def quantiles(values: Array, at: Sequence[float]) -> Array:
    """The nearest known value of each column. `nanquantile` would loop over them in Python."""
    last = (np.isfinite(values).sum(axis=0) - 1).clip(0)
    return np.take_along_axis(np.sort(values, axis=0), np.rint(np.outer(at, last)).astype(int), 0)


def information(values: Array, early: Array, cancers: Array) -> Array:
    """Each column's mutual information with an early event, given the cancer, in nats.

    Values are cut into thirds. Miller and Madow's correction keeps the estimate unbiased.
    """
    total = np.zeros(values.shape[1])
    for own in ((cancers == number) & (early >= 0) for number in np.unique(cancers)):
        if not own.any():
            continue
        rows = values[own]
        thirds = (rows > quantiles(rows, (1 / 3, 2 / 3))[:, None]).sum(axis=0)
        cells = np.stack([(thirds == third) & ~np.isnan(rows) for third in range(3)])
        joint = np.stack([cells[:, early[own] == y].sum(axis=1) for y in (0, 1)])
        expected = joint.sum(0) * joint.sum(1, keepdims=True) / joint.sum((0, 1)).clip(1)
        gain = (joint * np.log(joint.clip(1) / expected.clip(1e-9))).sum((0, 1))
        total += gain - (joint.any(axis=0).sum(axis=0) - 1).clip(0) / 2
    return total / len(values)


def pathways_over(genes: set[str], pathways: Pathways, most: int) -> dict[str, str]:
    """Each time, the one that adds the most genes for its size, and does not repeat another."""
    left = {
        name: own
        for name in sorted(pathways)
        if len(own := pathways[name] & genes) >= _LEAST_GENES
        and len(pathways[name]) <= _LARGEST_PATHWAY
    }
    chosen: dict[str, str] = {}
    covered: set[str] = set()
    while left and len(chosen) < most:
        best = max(left, key=lambda name: len(left[name] - covered) / len(pathways[name]) ** 0.5)
        members = left[best]
        chosen[best], covered = " ".join(sorted(members)), covered | members
        left = {
            n: own
            for n, own in left.items()
            if len(own & members) < _MOST_OVERLAP * len(own | members)
        }
    if not chosen:
        raise ModelError(
            "no pathway has three of the cohort's genes; give Reactome's with --pathways"
        )
    return chosen
