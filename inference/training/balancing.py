"""Weighs the losses of several tasks against each other."""

from collections.abc import Mapping
from typing import Literal, get_args

import torch
from torch import Tensor, nn

Kind = Literal["fixed", "uncertainty", "gradnorm", "gradnorm_published"]

# Chen et al.'s alpha: how much more gradient a task is given for having learnt less.
_ASYMMETRY = 1.5
# The power to which one step corrects a weight. It averages over some twenty batches.
_RATE = 0.05
# No task's weight falls much below this share of the one that it began with.
_FLOOR = 0.01


class Balance(nn.Module):
    """The weighted sum of a batch's losses. Every kind starts from the given weights.

    - `uncertainty` learns a sigma for each task (Kendall et al., 2018).
    - `gradnorm` evens out the tasks' gradients, favouring slow learners (Chen et al., 2018).
    - `gradnorm_published` is UroFusion-X's Algorithm 2, lines 21 and 22. It favours the task whose
      gradient is already the largest, until the others are at the floor.

    Set to evaluate, it uses the given weights, so that validation losses compare across epochs.
    """

    given: Tensor
    adapted: Tensor
    first_losses: Tensor

    def __init__(self, kind: Kind, weights: Mapping[str, float]) -> None:
        super().__init__()
        if kind not in get_args(Kind):
            raise ValueError(f"{kind} is not one of {', '.join(get_args(Kind))}")
        if not all(weight >= 0 for weight in weights.values()):
            raise ValueError("a task's weight must be at least 0")
        self.kind, self.weights = kind, dict(weights)
        self.tasks = [task for task, weight in weights.items() if weight]
        given = torch.tensor([float(weights[task]) for task in self.tasks])
        self.register_buffer("given", given)
        self.register_buffer("adapted", given.clone())
        self.register_buffer("first_losses", torch.zeros_like(given))
        if kind == "uncertainty":
            self.log_sigma = nn.Parameter(-torch.log(2 * given) / 2)

    def extra_repr(self) -> str:
        return f"{self.kind}, {self.weights}"

    def forward(self, losses: Mapping[str, Tensor], shared: Tensor) -> Tensor:
        """GradNorm measures each task's gradient at `shared`. A task may be absent."""
        if unknown := losses.keys() - self.weights.keys():
            raise ValueError(f"the task {min(unknown)} has no weight")
        nothing = shared[:0].float().sum()
        each = [losses[task].float() if task in losses else nothing for task in self.tasks]
        if not each:
            return nothing
        values = torch.stack(each)
        if not self.training or self.kind == "fixed":
            return (self.given * values).sum()
        if self.kind == "uncertainty":
            # A task with nothing to learn from would otherwise shrink its sigma without end.
            terms = values / (2 * torch.exp(2 * self.log_sigma)) + self.log_sigma
            return (terms * (values != 0)).sum()
        total = (self.adapted.clone() * values).sum()
        self._adapt(values.detach(), torch.stack([_steepness(loss, shared) for loss in each]))
        return total

    def _adapt(self, losses: Tensor, steepness: Tensor) -> None:
        """Moves weight among the tasks that have a gradient in this batch, keeping their sum."""
        taught = (steepness > 0) & steepness.isfinite() & (losses > 0)
        self.first_losses.copy_(losses.where(taught & (self.first_losses == 0), self.first_losses))
        weights = self.adapted[taught]
        gradients = weights * steepness[taught]
        relative = gradients / gradients.mean()
        if self.kind == "gradnorm":
            left = losses[taught] / self.first_losses[taught]
            # Chen et al. descend towards this target; stepping by its ratio needs no optimiser.
            correction = (left / left.mean()) ** _ASYMMETRY / relative
        else:
            correction = relative
        moved = torch.maximum(weights * correction**_RATE, _FLOOR * self.given[taught])
        self.adapted[taught] = moved * weights.sum() / moved.sum()


def _steepness(loss: Tensor, shared: Tensor) -> Tensor:
    if not (loss.requires_grad and shared.requires_grad):
        return torch.zeros_like(loss)
    (gradient,) = torch.autograd.grad(loss, shared, retain_graph=True, materialize_grads=True)
    return gradient.detach().float().norm()
