"""An exponential moving average of a network's weights."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor


class MovingAverage:
    """With a decay of 0 it holds and changes nothing. Buffers are not averaged."""

    def __init__(self, weights: Iterable[Tensor], decay: float) -> None:
        self.live = [tensor.detach() for tensor in weights if decay and tensor.requires_grad]
        self.means = [tensor.clone() for tensor in self.live]
        self.decay, self.steps = decay, 0

    def update(self) -> None:
        self.steps += 1
        # TensorFlow's warm-up. Without it, a short run would end near its untrained weights.
        decay = min(self.decay, (1 + self.steps) / (10 + self.steps))
        if self.live:
            torch._foreach_lerp_(self.means, self.live, 1 - decay)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Gives the network the averaged weights for a while."""
        kept = [tensor.clone() for tensor in self.live]
        _copy(self.means, self.live)
        try:
            yield
        finally:
            _copy(kept, self.live)

    def state(self) -> tuple[list[Tensor], int]:
        return self.means, self.steps

    def restore(self, state: tuple[list[Tensor], int]) -> None:
        means, self.steps = state
        _copy(means, self.means)


def _copy(sources: list[Tensor], targets: list[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)
