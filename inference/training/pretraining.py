"""Self-supervised objectives. Each wraps an encoder, adds a head to throw away, and gives a loss.

They draw from torch's global generator, which the loop seeds alike for every validation.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from inference.networks.swin import CELL, SwinEncoder
from inference.networks.vit import TileEncoder
from inference.training.losses import info_nce

# The most by which brightness, contrast and saturation change, and each colour by itself.
_JITTER = 0.3
_TINT = 0.1
# The elastic deformation's knots along a side, and their deviation in halves of a side.
_KNOTS = 4
_WARP = 0.05
# ITU-R BT.601.
_LUMA = (0.299, 0.587, 0.114)


class MaskedVolume(nn.Module):
    """A masked autoencoder of volumes (batch, 1, size, size, size).

    Windows need a whole grid, so hidden cubes are replaced and not dropped (SimMIM; Xie et al.,
    2022). Each cell of the feature map redraws its own cube.
    """

    def __init__(self, encoder: SwinEncoder, size: int, ratio: float = 0.75) -> None:
        super().__init__()
        if size % encoder.stride:
            raise ValueError(f"size must be a multiple of {encoder.stride}")
        self.encoder, self.side, self.ratio = encoder, size // CELL, _checked(ratio)
        self.filling = nn.Parameter(0.02 * torch.randn(1, 1, CELL, CELL, CELL))
        self.head = nn.ConvTranspose3d(encoder.width, 1, CELL, stride=CELL)

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"

    def forward(self, volumes: Tensor) -> Tensor:
        cubes = (self.side,) * 3
        order = torch.rand(len(volumes), self.side**3, device=volumes.device).argsort(1)
        chosen = (order < math.ceil(self.ratio * self.side**3)).reshape(-1, 1, *cubes)
        hidden = functional.interpolate(chosen.float(), scale_factor=CELL).bool()
        shown = torch.where(hidden, self.filling.repeat(1, 1, *cubes), volumes)
        features, _ = self.encoder(shown, segment=False)
        return _error(self.head(features), volumes, hidden)


class TileContrast(nn.Module):
    """Two altered views of each tile (batch, size, size, 3) should find each other (SimCLR)."""

    def __init__(self, encoder: TileEncoder, temperature: float = 0.2) -> None:
        super().__init__()
        self.encoder, self.temperature = encoder, temperature
        self.head = nn.Sequential(
            nn.Linear(encoder.width, encoder.width), nn.GELU(), nn.Linear(encoder.width, 128)
        )

    def forward(self, tiles: Tensor) -> Tensor:
        views = self.head(self.encoder(altered(torch.cat([tiles, tiles]))))
        both = torch.ones(len(tiles), 2, dtype=torch.bool, device=tiles.device)
        return info_nce(torch.stack(views.chunk(2), 1), both, self.temperature)


class MaskedValues(nn.Module):
    """Predicts hidden values from the rest. A batch is (values, known), each (batch, *shape).

    Values are standardised, so the encoder is given 0 for one that is hidden or unknown.
    """

    def __init__(
        self, encoder: nn.Module, width: int, shape: tuple[int, ...], ratio: float = 0.15
    ) -> None:
        super().__init__()
        self.encoder, self.ratio = encoder, _checked(ratio)
        self.head = nn.Sequential(nn.Linear(width, math.prod(shape)), nn.Unflatten(1, shape))

    def extra_repr(self) -> str:
        return f"ratio={self.ratio}"

    def forward(self, batch: tuple[Tensor, Tensor]) -> Tensor:
        values, known = batch
        hidden = known & (torch.rand(values.shape, device=values.device) < self.ratio)
        return _error(self.head(self.encoder(values.where(known & ~hidden, 0))), values, hidden)


def altered(tiles: Tensor) -> Tensor:
    """Each tile (tiles, size, size, 3), from 0 to 255, as if stained, placed and cut otherwise."""
    # In half precision, the sampling grid would be coarser than the pixels.
    with torch.autocast(tiles.device.type, enabled=False):
        return _recoloured(_deformed(tiles.float()))


def _deformed(tiles: Tensor) -> Tensor:
    count, size, device = len(tiles), tiles.shape[1], tiles.device
    angle = 2 * math.pi * torch.rand(count, device=device)
    mirror = 2 * torch.randint(2, (count,), device=device) - 1
    cos, sin, zero = angle.cos(), angle.sin(), torch.zeros_like(angle)
    turn = torch.stack([mirror * cos, -sin, zero, mirror * sin, cos, zero], 1).view(count, 2, 3)
    grid = functional.affine_grid(turn, [count, 3, size, size], align_corners=False)
    knots = _WARP * torch.randn(count, 2, _KNOTS, _KNOTS, device=device)
    grid = grid + functional.interpolate(knots, size, mode="bicubic").permute(0, 2, 3, 1)
    return functional.grid_sample(
        tiles.permute(0, 3, 1, 2), grid, padding_mode="reflection", align_corners=False
    ).permute(0, 2, 3, 1)


def _recoloured(tiles: Tensor) -> Tensor:
    def factor(most: float, channels: int = 1) -> Tensor:
        return tiles.new_empty(len(tiles), 1, 1, channels).uniform_(1 - most, 1 + most)

    tiles = tiles * factor(_JITTER) * factor(_TINT, 3)
    grey = tiles @ tiles.new_tensor(_LUMA)[:, None]
    tiles = torch.lerp(grey, tiles, factor(_JITTER))
    return torch.lerp(grey.mean((1, 2), keepdim=True), tiles, factor(_JITTER)).clamp(0, 255)


def _error(guess: Tensor, truth: Tensor, hidden: Tensor) -> Tensor:
    """The mean squared error of what was hidden, or 0 if nothing was."""
    difference = guess.float() - truth.float().where(hidden, 0)
    return (difference**2 * hidden).sum() / hidden.sum().clamp(min=1)


def _checked(ratio: float) -> float:
    if not 0 < ratio < 1:
        raise ValueError("the share to hide must be between 0 and 1")
    return ratio
