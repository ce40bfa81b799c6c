"""What a fused model's risk rests on, from batched forward calls: serving has no autograd."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from inference.explaining import shapley
from inference.fusion import arrays
from inference.fusion.encoding import Encoded
from inference.fusion.spec import Scale, subset_key
from inference.geometry import Array, as_matrix
from inference.heat import Attention, Heat, Saliency
from inference.runtimes import Tensors
from inference.values import Contribution, Explanation, Modality

TOP = 5
# A change that rounds to nothing, in percentage points with one decimal, is left out.
_LEAST_CHANGE = 0.0005
# The step of the central differences, as a share of the embedding's spread.
_STEP = 0.02


@dataclass(frozen=True)
class Explainer:
    """For one of the encoded patients, on the last horizon's risk."""

    encoded: Encoded
    index: int

    def explanation(self) -> Explanation:
        """The modalities' Shapley values are exact. A coalition's worth is the risk that the model
        gives a patient who has only those."""
        owners = list(self.encoded.fusion.parts.values())
        has = self._fed["present"][0]
        modalities = list(dict.fromkeys(m for m, there in zip(owners, has, strict=True) if there))
        members = np.array([[owner == modality for owner in owners] for modality in modalities])
        shares, base = shapley(self._risks_with, has[None], np.zeros_like(has), members)
        labels = [modality.value.capitalize() for modality in modalities]
        return Explanation(
            reference_risk=round(base, 6),
            reference="An average patient with this cancer",
            contributions=_listed(labels, shares[0]),
            features=_top(self._features()),
            pathways=_top(self._pathways()),
        )

    def saliency(self) -> Saliency | None:
        """Grad-CAM. The embedding is the map's mean, so its gradient gives the channels'
        weights."""
        modality, seen = self._seen("volume")
        if seen is None or not self._scale.weights[1]:
            return None
        embedding, cells = self._fed[modality], seen["map"]
        steps = np.eye(len(cells), embedding.shape[1]) * _STEP * max(embedding.std(), 1e-6)
        scores = self._scores({modality: np.concatenate([embedding + steps, embedding - steps])})
        up, down = np.split(scores[:, 1], 2)
        branch = self.encoded.fusion.branches[Modality(modality)]
        assert branch.kind == "volume"
        side = branch.volume.size / np.array(cells.shape[1:])
        to_voxels = np.diag([*side, 1.0])
        to_voxels[:3, 3] = (side - 1) / 2
        heat = Heat.pack(np.tensordot(up - down, cells, 1))
        return Saliency(affine=as_matrix(seen["affine"] @ to_voxels), heat=heat)

    def attention(self) -> tuple[Attention, ...]:
        seen = self._seen("slides")[1] or {}
        return tuple(
            Attention(
                series_uid=slide.series_uid,
                cell_pixels=float(seen[f"cell_pixels{number}"]),
                heat=Heat.pack(seen[f"attention{number}"]),
            )
            for number, slide in enumerate(self.encoded.patients[self.index].slides)
        )

    def _seen(self, kind: str) -> tuple[str, Tensors | None]:
        modality = self.encoded.fusion.modality_of(kind)
        return (
            (modality.value, self.encoded.seen[modality].get(self.index))
            if modality
            else ("", None)
        )

    def _features(self) -> tuple[Contribution, ...]:
        """Shapley values against the training medians of this cancer."""
        encoded, own = self.encoded, slice(self.index, self.index + 1)
        modality, code = encoded.fusion.modality_of("table"), encoded.patients[self.index].cancer
        chain = encoded.fusion.cancers[code].chain
        if not (modality and chain and encoded.has(modality)[self.index]):
            return ()
        names = list(encoded.model.variables)
        medians = [chain.equations[n].start if n in chain.equations else np.nan for n in names]
        shares, _ = shapley(
            lambda rows: self._risks({modality.value: encoded.embed(modality, rows)}),
            arrays.imputed(encoded.model, encoded.table[own], encoded.cancers[own]),
            np.array(medians),
            np.array([[name == own for name in names] for own in chain.equations]),
        )
        label, given = encoded.model.for_cancer(code).label, encoded.patients[self.index].variables
        return _listed(
            (label(n) + " (imputed)" * (n not in given) for n in chain.equations), shares[0]
        )

    def _pathways(self) -> tuple[Contribution, ...]:
        """How far the risk is from that with a pathway's genes unknown."""
        encoded, modality = self.encoded, self.encoded.fusion.modality_of("pathways")
        if not (modality and encoded.has(modality)[self.index]):
            return ()
        branch = encoded.fusion.branches[modality]
        assert branch.kind == "pathways"
        genes = [gene for _, gene in arrays.gene_columns(encoded.model, branch)]
        sets = [set(), *(set(members.split()) for members in branch.pathways.values())]
        hidden = np.array([[gene in members for gene in genes] for members in sets])
        rows = np.where(hidden, np.nan, encoded.genes[self.index])
        risks = self._risks({modality.value: encoded.embed(modality, rows)})
        return _listed(branch.pathways, risks[0] - risks[1:])

    @cached_property
    def _fed(self) -> Tensors:
        return {name: rows[self.index][None] for name, rows in self.encoded.fed().items()}

    @property
    def _scale(self) -> Scale:
        patient = self.encoded.patients[self.index]
        return self.encoded.fusion.cancers[patient.cancer].scales[subset_key(patient.parts)]

    def _scores(self, changed: Tensors) -> Array:
        count = len(next(iter(changed.values())))
        inputs = {name: row.repeat(count, axis=0) for name, row in self._fed.items()} | changed
        return self.encoded.fuse(inputs, self.encoded.cancers[[self.index] * count])["scores"]

    def _risks_with(self, present: Array) -> Array:
        """Parts that have no scale tell no patient from another."""
        fusion = self.encoded.fusion
        cancer = fusion.cancers[self.encoded.patients[self.index].cancer]
        scales = (cancer.scales.get(subset_key(compress(fusion.parts, row))) for row in present)
        pairs = zip(scales, self._scores({"present": present}), strict=True)
        return np.array([s.last_risk(row[None])[0] if s else cancer.average for s, row in pairs])

    def _risks(self, changed: Tensors) -> Array:
        return self._scale.last_risk(self._scores(changed))


def _listed(labels: Iterable[str], changes: Array) -> tuple[Contribution, ...]:
    pairs = zip(labels, (changes.round(6) + 0.0).tolist(), strict=True)
    return tuple(Contribution(label=label, change=change) for label, change in pairs)


def _top(contributions: Iterable[Contribution]) -> tuple[Contribution, ...]:
    visible = (c for c in contributions if abs(c.change) >= _LEAST_CHANGE)
    return tuple(sorted(visible, key=lambda c: (-abs(round(c.change, 4)), c.label))[:TOP])
