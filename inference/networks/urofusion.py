"""UroFusion-X, as it is trained.

volume ── Swin UNETR ───────┐                                  ┌─ diagnosis, grade, subtype
tiles ─── ViT ── MIL ───────┤                                  │
genes ─── pathway graph ────┼─ co-attention ── gated experts ──┼─ DeepSurv, for each cancer
table ─── TabTransformer ───┘                                  └─ DeepHit, for each cancer
"""

import copy
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from inference.networks import mixing
from inference.networks.pooling import Pooled
from inference.networks.swin import SwinEncoder

# As a share of the mean variance of an embedding's units.
_LEAST_VARIANCE = 0.05


class Prognosis(NamedTuple):
    # (batch, cancers)
    log_hazard: Tensor
    # (batch, cancers, causes * intervals + 1), as `losses.deephit` takes them.
    cells: Tensor


class UroFusion(nn.Module):
    """`encoders` has one for each modality. A slide's is its pooling, which comes after `tiles`.

    `prior` (cancers, cells) has the logarithm of each DeepHit cell's share of the cohort.
    """

    prior: Tensor

    def __init__(
        self,
        encoders: Mapping[str, nn.Module],
        tiles: nn.Module | None,
        classifiers: Mapping[str, nn.Module],
        prior: Tensor,
        width: int,
        fusion: mixing.Kind,
        co_attention: bool,
        dropout: float,
    ) -> None:
        super().__init__()
        self.encoders, self.tiles = nn.ModuleDict(encoders), tiles
        self.co_attention = mixing.CoAttention(width) if co_attention else None
        self.mixer = mixing.mixer(fusion, len(encoders), width)
        self.dropout = nn.Dropout(dropout)
        # Prefixed, so that a head may have any name that a module has for itself.
        self.classifiers = nn.ModuleDict({f"head_{n}": head for n, head in classifiers.items()})
        self.deepsurv = Survival(width, len(prior), 1)
        self.deephit = Survival(width, len(prior), prior.shape[1])
        self.register_buffer("prior", prior)

    def fuse(self, embeddings: Tensor, present: Tensor) -> Tensor:
        """Takes (batch, modalities, width). Whatever an absent modality holds is discarded."""
        embeddings = torch.where(present[..., None], embeddings, 0.0)
        if self.co_attention is not None:
            embeddings = self.co_attention(embeddings, present)
        return self.dropout(self.mixer(embeddings, present))

    def without_encoders(self) -> "UroFusion":
        """Shares the weights from the co-attention on."""
        rest = copy.copy(self)
        rest._modules = {n: m for n, m in self._modules.items() if n not in ("encoders", "tiles")}
        return rest

    def prognosis(self, fused: Tensor) -> Prognosis:
        return Prognosis(self.deepsurv(fused)[..., 0], self.prior + self.deephit(fused))

    def classify(self, head: str, fused: Tensor) -> Tensor:
        return self.classifiers[f"head_{head}"](fused)


class AcrossPatients(nn.BatchNorm1d):
    """Standardises an embedding, or a map whose mean is the embedding.

    Most of an image looks alike in everyone, and what differs is too faint to learn from.
    """

    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-7, momentum=0.3, affine=False)

    def forward(self, values: Tensor) -> Tensor:
        mean, variance = self.get_buffer("running_mean"), self.get_buffer("running_var")
        if self.training and len(values) > 1:
            pooled = values.float().reshape(*values.shape[:2], -1).mean(2)
            super().forward(pooled.detach())
            variance, mean = torch.var_mean(pooled, 0)
        shape = (-1, *[1] * (values.ndim - 2))
        return (values - mean.reshape(shape)) / self._spread(variance).reshape(shape)

    def settle(self, standardised: Tensor) -> None:
        """Takes its statistics from the patients for whom it gave these embeddings."""
        spread = self._spread(self.get_buffer("running_var"))
        raw = standardised * spread + self.get_buffer("running_mean")
        self.running_var, self.running_mean = torch.var_mean(raw, 0)

    def _spread(self, variance: Tensor) -> Tensor:
        """A unit that was idle in training must not swamp the rest when a patient wakes it."""
        return (variance + _LEAST_VARIANCE * variance.mean() + self.eps).sqrt()


class Scans(nn.Module):
    def __init__(self, swin: SwinEncoder) -> None:
        super().__init__()
        self.inner, self.norm = swin, AcrossPatients(swin.width)

    def forward(self, volume: Tensor, segment: bool) -> tuple[Tensor, Tensor | None]:
        cells, tumour = self.inner(volume, segment=segment)
        return self.norm(cells), tumour


class Specimens(nn.Module):
    def __init__(self, pooling: nn.Module, width: int) -> None:
        super().__init__()
        self.inner, self.norm = pooling, AcrossPatients(width)

    def forward(self, bag: Tensor, valid: Tensor) -> Pooled:
        pooled = self.inner(bag, valid)
        return pooled._replace(embedding=self.norm(pooled.embedding))


class Survival(nn.Module):
    """What all the cancers share, plus each one's own part, which starts at nothing."""

    def __init__(self, width: int, cancers: int, outputs: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential(nn.Linear(width, width), nn.GELU())
        self.shared, self.own = nn.Linear(width, outputs), nn.Linear(width, cancers * outputs)
        self.shape = (cancers, outputs)
        nn.init.zeros_(self.own.weight)
        nn.init.zeros_(self.own.bias)

    def forward(self, fused: Tensor) -> Tensor:
        hidden = fused + self.hidden(fused)
        return self.shared(hidden)[:, None] + self.own(hidden).unflatten(1, self.shape)


def classifier(width: int, classes: int, deep: bool) -> nn.Module:
    """A projection for diagnosis and grade, and a perceptron for subtypes."""
    hidden = [nn.Linear(width, width), nn.GELU()] if deep else []
    return nn.Sequential(*hidden, nn.Linear(width, classes))
