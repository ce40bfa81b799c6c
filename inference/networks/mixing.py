"""Ways to make one representation from the embeddings (batch, modalities, width) that are present.

`present` is (batch, modalities). An absent modality's embedding must be finite, and has no effect.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn

Kind = Literal["gaussian", "published", "ungated", "concatenation", "attention"]


def mixer(kind: Kind, modalities: int, width: int) -> nn.Module:
    if kind in ("gaussian", "ungated"):
        return ProductOfExperts(modalities, width, gated=kind == "gaussian")
    kinds = {"published": SoftmaxSum, "concatenation": Concatenation, "attention": Attention}
    return kinds[kind](modalities, width)


class CoAttention(nn.Module):
    """Each modality attends to those present, by softmax(f_i W f_j / sqrt(d)) over j."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.affinity = nn.Linear(width, width, bias=False)
        self.value = nn.Linear(width, width)

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        scores = embeddings @ self.affinity(embeddings).transpose(1, 2)
        weights = _among(scores / math.sqrt(embeddings.shape[2]), present[:, None])
        return embeddings + weights @ self.value(embeddings)


class Gate(nn.Module):
    """One number for each modality, from its embedding and from which modalities are present."""

    def __init__(self, modalities: int, width: int) -> None:
        super().__init__()
        self.content, self.company = nn.Linear(width, 1), nn.Linear(modalities, modalities)

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        return torch.sigmoid(self.content(embeddings) + self.company(present.float())[..., None])


class SoftmaxSum(nn.Module):
    """UroFusion-X's Algorithm 1 as printed: a sum of softmaxes, each across an embedding."""

    def __init__(self, modalities: int, width: int) -> None:
        super().__init__()
        self.gate = Gate(modalities, width)

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        shares = (self.gate(embeddings, present) * embeddings).softmax(2)
        # The constant factor only brings the values to the scale that the heads start at.
        return (shares * present[..., None]).sum(1) * embeddings.shape[2]


class ProductOfExperts(nn.Module):
    """The mean of a product of Gaussians: one for each modality, and a standard normal prior.

    A gate is the power to which its expert is raised, so it scales that one's precision.
    """

    def __init__(self, modalities: int, width: int, gated: bool) -> None:
        super().__init__()
        self.precision = nn.Sequential(nn.Linear(width, width), nn.Softplus())
        self.gate = Gate(modalities, width) if gated else None

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        precision = self.precision(embeddings) * present[..., None]
        if self.gate is not None:
            precision = precision * self.gate(embeddings, present)
        return (precision * embeddings).sum(1) / (1 + precision.sum(1))


class Concatenation(nn.Module):
    def __init__(self, modalities: int, width: int) -> None:
        super().__init__()
        self.project = nn.Linear(modalities * width, width)

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        return self.project((embeddings * present[..., None]).flatten(1))


class Attention(nn.Module):
    def __init__(self, modalities: int, width: int) -> None:
        super().__init__()
        self.score = nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, embeddings: Tensor, present: Tensor) -> Tensor:
        return (_among(self.score(embeddings)[..., 0], present)[..., None] * embeddings).sum(1)


def _among(scores: Tensor, present: Tensor) -> Tensor:
    return torch.where(present, scores, torch.finfo(scores.dtype).min).softmax(-1) * present
