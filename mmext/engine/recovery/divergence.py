"""Tells from each step's loss and gradient when training seems to have diverged. It needs no torch.

Only a level that lasts counts, so a hard batch does not. Whether the weights or the data are to
blame for it is for rollback.py to find out.
"""

import math
from dataclasses import dataclass, field
from statistics import median

_MEMORY = 100  # Steps, from which the usual loss and gradient follow.
_FIRST = 9  # Steps, whose median loss is that of the start.
_PATIENCE = 20  # Steps, in which a loss may come back by itself.
_LEVEL = 5  # The median of this many steps is the loss at that time.
_EXPLODED = 10  # Times the loss of the start.
_SHOCK = 30  # Times the usual loss or gradient.
_HARMED = 2  # Times the usual loss, after a shock.
_LEAST = 0.02  # Of the loss of the start. Below that, a ratio of losses means little.


@dataclass
class LossWatch:
    """All ranks give it the same numbers. A checkpoint stores its fields."""

    start: float = 0.0  # The loss at the start of training, or since the data last got harder.
    losses: list[float] = field(default_factory=list)  # Of the latest steps that were in order.
    gradients: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    onset: int = 0  # The step that has raised a suspicion, if there is one.
    since: list[tuple[float, float, float]] = field(default_factory=list)  # From that step on.

    def add(self, step: int, loss: float, gradient: float, rate: float) -> None:
        if not self.onset and self.start:
            is_odd = loss > _EXPLODED * self.start or self._is_shock(loss, gradient)
            self.onset = step if is_odd else 0
        if self.onset:
            self.since.append((loss, gradient, rate))
        else:
            self._remember(loss, gradient, rate)

    def _remember(self, *numbers: float) -> None:
        for history, number in zip((self.losses, self.gradients, self.rates), numbers, strict=True):
            history.append(number)
            del history[:-_MEMORY]
        if len(self.losses) <= _FIRST:
            self.start = median(map(abs, self.losses))

    @property
    def usual(self) -> float:
        return max(_upper(self.losses), _LEAST * self.start)

    @property
    def level(self) -> float:
        losses = [loss for loss, *_ in self.since] or self.losses
        return median(losses[-_LEVEL:]) if losses else 0.0

    @property
    def has_had_shock(self) -> bool:
        return any(self._is_shock(loss, gradient) for loss, gradient, _ in self.since)

    @property
    def is_healthy(self) -> bool:
        """Whether the weights are in order, and so were those of any earlier step."""
        if self.onset or not self.losses:
            return False
        return self.level <= _HARMED * min(
            self.start, max(median(self.losses), _LEAST * self.start)
        )

    def _is_shock(self, loss: float, gradient: float) -> bool:
        return loss > _SHOCK * self.usual or gradient > _SHOCK * _upper(self.gradients) > 0

    def is_due(self, accumulation: int) -> bool:
        """Whether a suspicion has lasted long enough to be judged."""
        return len(self.since) >= _PATIENCE + 2 * (accumulation - 1)

    def seems_diverged(self) -> bool:
        if not self.has_had_shock:
            return self.level > _EXPLODED * self.start
        # After a warm-up or a restart of the schedule, the loss may rightly be back at its start.
        has_sped_up = max(rate for *_, rate in self.since) > 2 * min(self.rates)
        return self.level > _HARMED * max(self.usual, self.start * has_sped_up)

    def acquit(self, has_harder_data: bool) -> None:
        """End the suspicion. With harder data, what was usual before no longer is."""
        level, since, self.onset, self.since = self.level, self.since, 0, []
        if has_harder_data:
            self.losses, self.gradients, self.rates = [], [], []
        start = max(self.start, level * has_harder_data)
        for numbers in since[-_FIRST - 1 :]:
            if math.isfinite(sum(numbers)):
                self._remember(*numbers)
        self.start = start


def _upper(numbers: list[float]) -> float:
    """Nine in ten are at most this."""
    return sorted(numbers)[len(numbers) * 9 // 10] if numbers else 0.0
