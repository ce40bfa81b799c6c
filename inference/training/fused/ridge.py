"""The linear path: for each cancer, a ridge Cox model of each subset of the parts.

Each part is centred on the patients who have it, and is zero for the others. So having a part says
nothing in itself.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from sklearn.utils.extmath import randomized_svd

from inference.geometry import Array
from inference.networks.urofusion_served import LinearPath
from inference.terms import MUTATIONS
from inference.training import cox
from inference.training.fused.preparing import Prepared
from inference.training.fused.sample import LEAST_WITH_PART
from inference.training.validating import Fold
from inference.values import Modality

PENALTIES = (3.0, 10.0, 30.0, 100.0, 300.0, 1000.0, 10000.0)
COMPONENTS, PLAIN_COMPONENTS = 32, 10


@dataclass(frozen=True)
class Block:
    """One part, for one cancer. `axes` (columns of the modality, features) gives its features."""

    part: int
    modality: Modality
    mean: Array
    axes: Array
    features: Array


@dataclass(frozen=True)
class Ridge:
    """`held` (patients, subsets) has each patient's score from the folds that left them out.

    A subset's number has a bit for each part.
    """

    paths: dict[Modality, LinearPath]
    held: Array

    @classmethod
    def fit(cls, prepared: Prepared, folds: Sequence[Fold], plain: bool = False) -> Self:
        """`plain` is the usual baseline: the table, ten components of each wide part, and one
        penalty. It leaves out mutations, whose whitened components are mostly noise."""
        sample, codes = prepared.sample, list(prepared.fusion.cancers)
        subsets = 2 ** len(prepared.fusion.parts)
        means = {m: np.zeros((len(codes), rows.shape[1])) for m, rows in prepared.standard.items()}
        weights = {m: np.zeros((len(codes), subsets, mean.shape[1])) for m, mean in means.items()}
        held = np.zeros((len(sample), subsets))
        for number, code in enumerate(codes):
            own = sample.of_cancer(code)
            if not (blocks := _blocks(prepared, own, plain)):
                continue
            fits = _Fits(
                sample.event[own],
                sample.days[own],
                [np.isin(np.flatnonzero(own), h) for _, h in folds],
            )
            penalties = fits.tuned(blocks, plain)
            taken = sum(1 << block.part for block in blocks)
            for block in blocks:
                means[block.modality][number] += block.mean
            for subset in range(1, subsets):
                if subset & ~taken:
                    held[own, subset] = held[own, subset & taken]
                    for each in weights.values():
                        each[number, subset] = each[number, subset & taken]
                    continue
                chosen = [block for block in blocks if subset >> block.part & 1]
                rows, each_penalty = _design(chosen, penalties)
                for out, beta in fits.by_fold(rows, each_penalty):
                    held[np.flatnonzero(own)[out], subset] = rows[out] @ beta
                beta = cox.penalised(rows, fits.event, fits.days, each_penalty)
                ends = np.cumsum([block.axes.shape[1] for block in chosen])[:-1]
                for block, part in zip(chosen, np.split(beta, ends), strict=True):
                    weights[block.modality][number, subset] += block.axes @ part
        paths = {m: LinearPath(torch.tensor(means[m]), torch.tensor(weights[m])) for m in means}
        return cls(paths, held)


def subset_numbers(present: Array) -> Array:
    return present @ (1 << np.arange(present.shape[1]))


@dataclass(frozen=True)
class _Fits:
    event: Array
    days: Array
    left_out: list[Array]

    def by_fold(self, rows: Array, penalties: Array) -> list[tuple[Array, Array]]:
        return [
            (out, cox.penalised(rows[~out], self.event[~out], self.days[~out], penalties))
            for out in self.left_out
        ]

    def tuned(self, blocks: list[Block], together: bool) -> dict[int, float]:
        """One part after another, the narrowest first, each beside those that are settled."""
        if together:
            return max(
                ({b.part: p for b in blocks} for p in PENALTIES),
                key=lambda c: self._merit(blocks, c),
            )
        settled: dict[int, float] = {}
        for block in sorted(blocks, key=lambda block: block.axes.shape):
            trials = (settled | {block.part: penalty} for penalty in PENALTIES)
            settled = max(trials, key=lambda c: self._merit([b for b in blocks if b.part in c], c))
        return settled

    def _merit(self, blocks: list[Block], penalties: dict[int, float]) -> float:
        """The cross-validated partial likelihood of Verweij and van Houwelingen (1993)."""
        rows, each = _design(blocks, penalties)
        return sum(
            cox.likelihood(rows @ beta, self.event, self.days)
            - cox.likelihood(rows[~out] @ beta, self.event[~out], self.days[~out])
            for out, beta in self.by_fold(rows, each)
        )


def _design(blocks: list[Block], penalties: dict[int, float]) -> tuple[Array, Array]:
    each = np.concatenate([np.full(b.axes.shape[1], penalties[b.part]) for b in blocks])
    return np.concatenate([block.features for block in blocks], axis=1), each


def _blocks(prepared: Prepared, own: Array, plain: bool) -> list[Block]:
    blocks = []
    for number, (part, modality) in enumerate(prepared.fusion.parts.items()):
        has = prepared.sample.present[own, number]
        if modality not in prepared.standard or has.sum() < LEAST_WITH_PART:
            continue
        if plain and (spec := prepared.model.inputs.get(part)) and spec.feature == MUTATIONS:
            continue
        known = prepared.known[modality][own] & prepared.columns(part)
        rows = prepared.standard[modality][own].astype(float)
        mean = (rows * known).sum(axis=0) / known.sum(axis=0).clip(1)
        centred = (rows - mean) * known
        spread = centred[has].std(axis=0)
        if not (varies := spread > 1e-6).any():
            continue
        if prepared.fusion.branches[modality].kind == "table":
            axes = np.eye(len(spread))[:, varies] / spread[varies]
        else:
            count = min(PLAIN_COMPONENTS if plain else COMPONENTS, varies.sum(), has.sum() - 1)
            _, sizes, directions = randomized_svd(centred[has], count, random_state=0)
            real = sizes > 1e-6 * sizes[0]
            # Unless they are whitened, the lesser components are shrunk the more, as in a ridge
            # regression on every column.
            axes = directions[real].T * np.sqrt(has.sum()) / (sizes[real] if plain else sizes[0])
        blocks.append(Block(number, modality, mean, axes, centred @ axes))
    return blocks
