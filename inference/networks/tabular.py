"""TabTransformer (Huang et al., 2020), with a token for every variable as in UroFusion-X."""

import torch
from torch import Tensor, nn

_TOKEN, _HEADS = 16, 4


class TabTransformer(nn.Module):
    """Takes standardised variables (batch, variables) to (batch, width).

    `knots` has a rising row for each variable: its categories, or quantiles if it is continuous.
    Each knot has an embedding. A value between two, such as an imputed one, gets a mix of both.
    """

    starts: Tensor
    spans: Tensor

    def __init__(self, knots: Tensor, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        variables, count = knots.shape
        gaps = knots.diff(dim=1)
        self.register_buffer("starts", knots[:, :-1].clone())
        # A short row is padded with its last knot, and those steps are never taken.
        self.register_buffer("spans", torch.where(gaps > 0, gaps, 1e9))
        self.first = nn.Parameter(0.1 * torch.randn(variables, _TOKEN))
        # Steps start in line, since most categories here are ordered.
        direction = torch.randn(variables, 1, _TOKEN) + 0.1 * torch.randn(
            variables, count - 1, _TOKEN
        )
        self.steps = nn.Parameter(0.3 * direction * gaps[..., None])
        self.blocks = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(
                    _TOKEN, _HEADS, 2 * _TOKEN, 0, "gelu", batch_first=True, norm_first=True
                )
                for _ in range(layers)
            )
        )
        self.out = nn.Sequential(
            nn.Flatten(), nn.Dropout(dropout), nn.Linear(variables * _TOKEN, width)
        )

    def forward(self, values: Tensor) -> Tensor:
        taken = ((values[..., None] - self.starts) / self.spans).clamp(0, 1)
        return self.out(self.blocks(self.first + (taken[..., None] * self.steps).sum(2)))
