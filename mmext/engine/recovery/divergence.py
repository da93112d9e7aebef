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
_EXPLODED = 10  # Times the scale of the loss.
_SHOCK = 300  # Times the usual gradient.
_COLLAPSED = 1e-3  # Times the usual loss. Boxes that overlap no label can have a loss of 0.
_HARMED = 2  # Times the usual loss, after either of those.
_LEAST = 0.02  # Of the scale. Below that, a ratio of losses means little.


@dataclass
class LossWatch:
    """All ranks give it the same numbers. A checkpoint stores its fields."""

    start: float = 0.0  # The loss at the start of training, or since the data last got harder.
    losses: list[float] = field(default_factory=list)  # Of the latest steps that were in order.
    gradients: list[float] = field(default_factory=list)
    rates: list[float] = field(default_factory=list)
    onset: int = 0  # The first step under suspicion, if there is one.
    trigger: int = 0  # The step that has raised it.
    since: list[tuple[float, float, float]] = field(default_factory=list)  # From that step on.

    def add(self, step: int, loss: float, gradient: float, rate: float) -> None:
        if not self.onset and self.losses:
            is_shock = gradient > _SHOCK * max(_upper(self.gradients), 1)
            lately = median([*self.losses[1 - _LEVEL :], loss])
            if is_shock or loss > _EXPLODED * self.scale or self._is_collapsed(lately):
                self._suspect(step)
        if self.onset:
            self.since.append((loss, gradient, rate))
        else:
            self._remember(loss, gradient, rate)

    def _suspect(self, step: int) -> None:
        """An explosion takes a few steps, and its first is the one to leave out."""
        histories = self.losses, self.gradients, self.rates
        loss, gradient = 3 * abs(median(self.losses)), 10 * median(self.gradients)
        self.onset = self.trigger = step
        for _ in range(min(_LEVEL, len(self.losses) - 1)):
            is_usual = self.losses[-1] <= loss and self.gradients[-1] <= gradient
            if is_usual and not self._is_collapsed(self.losses[-1]):
                break
            self.since.insert(0, tuple(history.pop() for history in histories))  # type: ignore[arg-type]
            self.onset -= 1

    def _is_collapsed(self, loss: float) -> bool:
        return abs(loss) < _COLLAPSED * median(self.losses)

    def _remember(self, *numbers: float) -> None:
        for history, number in zip((self.losses, self.gradients, self.rates), numbers, strict=True):
            history.append(number)
            del history[:-_MEMORY]
        if len(self.losses) <= _FIRST:
            self.start = median(map(abs, self.losses))

    @property
    def scale(self) -> float:
        """At least 1: a loss that is weighted by overlap, as RTMDet's is, starts near 0 and rises."""
        return max(self.start, 1)

    @property
    def usual(self) -> float:
        return max(_upper(self.losses), _LEAST * self.scale)

    @property
    def level(self) -> float:
        losses = [loss for loss, *_ in self.since] or self.losses
        return median(losses[-_LEVEL:]) if losses else 0.0

    @property
    def is_healthy(self) -> bool:
        """Whether the weights are in order, and so were those of any earlier step."""
        if self.onset or not self.losses:
            return False
        usual = max(median(self.losses), _LEAST * self.scale)
        return self.level <= _HARMED * usual and not self.is_high

    @property
    def is_high(self) -> bool:
        return self.level > 3 * self.scale

    def is_due(self, accumulation: int) -> bool:
        """Whether a suspicion has lasted long enough to be judged."""
        return len(self.since) >= _PATIENCE + 2 * (accumulation - 1)

    def has_exploded(self) -> bool:
        return self.level > _EXPLODED * self.scale

    def has_collapsed(self) -> bool:
        return self._is_collapsed(self.level)

    def seems_diverged(self) -> bool:
        # After a warm-up or a restart of the schedule, the loss may rightly be back at its start.
        has_sped_up = max(rate for *_, rate in self.since) > 2 * min(self.rates)
        harmed = _HARMED * max(self.usual, self.scale * has_sped_up)
        return self.level > harmed or self.has_exploded()

    def acquit(self, has_other_data: bool) -> None:
        """End the suspicion. With other data, what was usual before no longer is."""
        level, since, self.onset, self.since = self.level, self.since, 0, []
        if has_other_data and math.isfinite(level):
            self.losses, self.gradients, self.rates = [], [], []
        start = max(self.start, level) if not self.losses else self.start
        for numbers in since[-_FIRST - 1 :]:
            if math.isfinite(sum(numbers)):
                self._remember(*numbers)
        self.start = start


def _upper(numbers: list[float]) -> float:
    """Nine in ten are at most this."""
    return sorted(numbers)[len(numbers) * 9 // 10] if numbers else 0.0
