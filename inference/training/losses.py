"""Losses. Each is a mean over what a batch can teach, in float32 even under autocast.

With nothing to learn from (no label, no event, no pair) a loss is 0, and so is its gradient.
"""

from itertools import combinations

import torch
from monai.losses.dice import DiceCELoss
from torch import Tensor
from torch.nn import functional

# The longest side of the grid on which a scan and a slide are laid over each other.
_GRID = 8
# How gradually a tile comes to count as attended, in units of a uniform attention.
_SOFTNESS = 0.25
_TINY = 1e-12


def smoothed(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Cross-entropy with label smoothing. A label of -1 is unknown."""
    known = labels >= 0
    return _mean(
        functional.cross_entropy(
            logits[known].float(), labels[known].long(), reduction="none", label_smoothing=smoothing
        )
    )


def focal(
    logits: Tensor,
    labels: Tensor,
    class_weights: Tensor | None,
    gamma: float,
    published: bool = False,
) -> Tensor:
    """The focal loss of Lin et al. (2017). A label of -1 is unknown.

    `published` multiplies by the true class's probability, as UroFusion-X's equation 4 does.
    That form is also least when the probability is 0, so it rewards being confidently wrong.
    """
    known = labels >= 0
    truth = labels[known].long()
    surprise = functional.cross_entropy(logits[known].float(), truth, reduction="none")
    probability = torch.exp(-surprise)
    # A power below 1 has no finite slope at 0.
    terms = (1 - probability).clamp(min=_TINY) ** gamma * surprise
    if class_weights is not None:
        terms = terms * class_weights.to(terms)[truth]
    return _mean(terms * probability if published else terms)


def cox(log_hazard: Tensor, event: Tensor, time: Tensor, strata: Tensor) -> Tensor:
    """The negative log partial likelihood per event, with Breslow's ties, within each stratum."""
    log_hazard, event = log_hazard.float(), event.bool()
    at_risk = (time >= time[event, None]) & (strata == strata[event, None])
    return _mean(_log_total(log_hazard, at_risk) - log_hazard[event])


def deephit(
    logits: Tensor, cause: Tensor, bin: Tensor, causes: int, ranking: float = 0, sigma: float = 0.1
) -> Tensor:
    """DeepHit (Lee et al., 2018): the negative log likelihood, plus `ranking` times its pair term.

    `logits` has a cell for each interval of each cause in turn, and a last for no event by the
    end. `cause` counts from 1; 0 is censored, and -1 an event of unknown cause. `bin` is the
    event's interval, from 0, or the number of intervals that a censored patient wholly survived.
    """
    bins, spare = divmod(logits.shape[1] - 1, causes)
    if spare:
        raise ValueError(
            f"{logits.shape[1]} logits are not {causes} causes' intervals and one more"
        )
    if ((cause < -1) | (cause > causes) | (bin < 0) | (bin + (cause != 0) > bins)).any():
        raise ValueError(f"an outcome lies outside the {causes} causes and {bins} intervals")
    followed = (cause != 0) | (bin > 0)
    cause, bin = cause[followed].long(), bin[followed].long()
    log_mass = logits[followed].float().log_softmax(1)

    cell = torch.arange(causes * bins + 1, device=logits.device)
    last = cell == causes * bins
    interval = torch.where(last, bins, cell % bins)
    of_cause = (cell // bins + 1 == cause[:, None]) | (cause[:, None] == -1)
    possible = torch.where(
        cause[:, None] == 0, interval >= bin[:, None], of_cause & (interval == bin[:, None])
    )
    likelihood = _mean(-_log_total(log_mass, possible))
    if not ranking:
        return likelihood

    # By the time of an event, its patient should be at more risk of it than any who outlasted it.
    (events,) = torch.where(cause != 0)
    so_far = (of_cause & (interval <= bin[:, None]))[events]
    with _full_precision(logits):
        incidence = so_far.float() @ log_mass.exp().T
    lead = incidence.gather(1, events[:, None]) - incidence
    outlasted = bin > bin[events, None]
    return likelihood + ranking * _mean(torch.exp(-lead[outlasted] / sigma))


def info_nce(embeddings: Tensor, present: Tensor, temperature: float) -> Tensor:
    """Each of a patient's embeddings (batch, modality, width) should pick out the others.

    For each pair of modalities, in both directions, among the patients who have both.
    """
    # Empty, but part of the graph.
    terms = [embeddings[:0].float().flatten()]
    for first, second in combinations(range(embeddings.shape[1]), 2):
        both = embeddings[present[:, first] & present[:, second]].float()
        if len(both) > 1:
            one, other = (functional.normalize(both[:, index]) for index in (first, second))
            with _full_precision(embeddings):
                similarity = one @ other.T / temperature
            terms += [-similarity.log_softmax(axis).diagonal() for axis in (0, 1)]
    return _mean(torch.cat(terms))


def consistency_dice(
    cam: Tensor, attention: Tensor, cells: Tensor, valid: Tensor, tau: float = 1
) -> Tensor:
    """UroFusion-X's equation 8: 1 - Dice of a scan's salient region and a slide's attended tiles.

    The paper registers neither to the other. Here the axial maximum of `cam` (batch, z, y, x) and
    the box around the tiles' `cells` (batch, tiles, row and column) are stretched over one grid.
    A tile is attended if it has more than `tau` times a uniform share of the attention.
    """
    usable = _comparable(cam, valid)
    valid = valid[usable]
    rows, columns = (min(side, _GRID) for side in cam.shape[2:])
    region = functional.adaptive_max_pool2d(cam[usable].float().relu().amax(1), (rows, columns))
    region = region.flatten(1) / region.flatten(1).amax(1, keepdim=True)

    share = attention[usable].float().where(valid, 0) * valid.sum(1, keepdim=True)
    attended = torch.sigmoid((share - tau) / _SOFTNESS) * valid
    square = _squares(cells[usable].float(), valid, rows, columns)
    tiles = torch.zeros_like(region).scatter_add(1, square, valid.float())
    tissue = torch.zeros_like(region).scatter_add(1, square, attended) / tiles.clamp(min=1)

    # Milletari et al.'s soft Dice, which is 1 for any two equal maps.
    return _mean(1 - 2 * (region * tissue).sum(1) / (region**2 + tissue**2).sum(1))


def consistency_features(
    cam: Tensor,
    feature_map: Tensor,
    attention: Tensor,
    tile_features: Tensor,
    valid: Tensor,
    temperature: float = 0.1,
) -> Tensor:
    """What a patient's salient voxels show should match what that patient's attended tiles show.

    It needs no registration. Other patients are the negatives, so constant features do not pass.
    """
    usable = _comparable(cam, valid)
    valid = valid[usable]
    salience = cam[usable].float().relu().flatten(1)
    salience = salience / salience.sum(1, keepdim=True)
    scan = (feature_map[usable].float().flatten(2) * salience[:, None]).sum(2)
    tiles = tile_features[usable].float().where(valid[..., None], 0)
    slide = (tiles * attention[usable].float().where(valid, 0)[..., None]).sum(1)
    return info_nce(torch.stack([scan, slide], 1), valid.new_ones(len(valid), 2), temperature)


def segmentation(logits: Tensor, masks: Tensor) -> Tensor:
    """Dice plus cross-entropy, of logits (batch, 1, z, y, x) against masks (batch, z, y, x)."""
    if not len(logits):
        return logits.float().sum()
    return DiceCELoss(sigmoid=True)(logits.float(), masks[:, None].float())


def _mean(terms: Tensor) -> Tensor:
    return terms.sum() / max(len(terms), 1)


def _log_total(logarithms: Tensor, chosen: Tensor) -> Tensor:
    return torch.where(chosen, logarithms, -torch.inf).logsumexp(1)


def _full_precision(tensor: Tensor) -> torch.autocast:
    return torch.autocast(tensor.device.type, enabled=False)


def _comparable(cam: Tensor, valid: Tensor) -> Tensor:
    """The patients with both a salient voxel and a tile."""
    return (cam.flatten(1) > _TINY).any(1) & valid.any(1)


def _squares(cells: Tensor, valid: Tensor, rows: int, columns: int) -> Tensor:
    """The square of each tile's centre, row by row, on a grid over the box around the tiles."""
    real = valid[..., None]
    low = cells.where(real, torch.inf).amin(1, keepdim=True)
    high = cells.where(real, -torch.inf).amax(1, keepdim=True)
    across = ((cells - low + 0.5) / (high - low + 1)).where(real, 0)
    return (across[..., 0] * rows).long() * columns + (across[..., 1] * columns).long()
