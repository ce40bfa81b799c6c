"""A graph network over genes, in which two genes are joined if they share a pathway."""

from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

Kind = Literal["gcn", "sage"]
_LAYERS = 2


class PathwayNetwork(nn.Module):
    """Takes standardised values (batch, columns) to (batch, width).

    `columns` (genes, panels) says where each gene's values are, with -1 for none. `members`
    (pathways, genes) is true where a gene is in a pathway. Each pathway adds 1 / its size to the
    edge between two of its genes, so messages pass through the pathways and no edge is stored.
    """

    columns: Tensor
    members: Tensor
    shares: Tensor
    sent: Tensor
    received: Tensor
    loops: Tensor

    def __init__(
        self, columns: Tensor, members: Tensor, kind: Kind, hidden: int, width: int, dropout: float
    ) -> None:
        super().__init__()
        genes, panels = columns.shape
        members = members[members.any(1)]
        shares = 1 / members.sum(1)
        # Passing through a pathway also brings a gene its own message, which is taken out again.
        echo = shares @ members.float()
        degree = members.sum(0) - echo
        if kind == "gcn":
            # Kipf and Welling (2017): self-loops, and symmetric normalisation.
            sent = received = (degree + 1).rsqrt()
            loops = (1 - echo) / (degree + 1)
        else:
            # Hamilton et al. (2017): the neighbours' mean, beside the gene's own state.
            sent, received = torch.ones(genes), torch.where(degree > 1e-6, 1 / degree, 0)
            loops = -echo * received
        # Genes in no pathway are read out as one more group, which passes no messages.
        self.register_buffer("members", torch.cat([members, ~members.any(0, keepdim=True)]).float())
        self.register_buffer("columns", columns + 1)
        factors = {"shares": functional.pad(shares, (0, 1)), "sent": sent, "received": received}
        for name, factor in (factors | {"loops": loops}).items():
            self.register_buffer(name, factor[:, None].clone())
        self.embedding = nn.Parameter(0.1 * torch.randn(genes, panels, hidden))
        self.messages = _weights(hidden)
        self.own = _weights(hidden) if kind == "sage" else None
        self.out = nn.Sequential(nn.Dropout(dropout), nn.Linear(len(self.members) * hidden, width))

    def neighbours(self, state: Tensor) -> Tensor:
        """The normalised adjacency matrix times `state` (genes, anything)."""
        gathered = self.shares * (self.members @ (self.sent * state))
        return self.received * (self.members.T @ gathered) + self.loops * state

    def forward(self, values: Tensor) -> Tensor:
        # (genes, hidden, batch), so that each product with the graph is a single one.
        state = self.embedding.transpose(1, 2) @ functional.pad(values, (1, 0)).T[self.columns]
        for layer in range(_LAYERS):
            passed = self.neighbours(state.flatten(1)).reshape_as(state)
            kept = state if self.own is None else _mixed(self.own[layer], state)
            state = kept + torch.tanh(_mixed(self.messages[layer], passed))
        pooled = self.members @ state.flatten(1) / self.members.sum(1, keepdim=True).clamp(1).sqrt()
        return self.out(pooled.reshape(-1, values.shape[0]).T)


def _weights(hidden: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(_LAYERS, hidden, hidden).uniform_(-1, 1) / hidden**0.5)


def _mixed(weights: Tensor, state: Tensor) -> Tensor:
    return weights.expand(len(state), -1, -1) @ state
