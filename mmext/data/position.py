"""How far training is in its data. The loop owns this, and a checkpoint stores it."""

from dataclasses import dataclass
from typing import NamedTuple


class Split(NamedTuple):
    """How a job divides its draws into steps."""

    world_size: int
    batch_size: int | tuple[int, ...]
    machines: int = 1


class Leg(NamedTuple):
    """The part of an epoch that was trained under one split."""

    split: Split
    steps: int


@dataclass(frozen=True)
class Position:
    """The draws that an epoch has used are those of its ``legs``, taken in order.

    An epoch has several legs only if it was resumed under another split. The seed and the legs say
    which draws are used without listing them, since a sampler can draw them again.
    """

    seed: int
    epoch: int = 0
    legs: tuple[Leg, ...] = ()

    @property
    def steps(self) -> int:
        return sum(leg.steps for leg in self.legs)

    def needs_redeal(self, split: Split) -> bool:
        """Whether some of the epoch was trained under another split than this one."""
        return any(leg.split != split for leg in self.legs)

    def after_step(self, epoch: int, split: Split) -> 'Position':
        """The position once one more step of ``epoch`` has been trained."""
        legs = self.legs if epoch == self.epoch else ()
        if legs and legs[-1].split == split:
            return Position(self.seed, epoch, (*legs[:-1], Leg(split, legs[-1].steps + 1)))
        return Position(self.seed, epoch, (*legs, Leg(split, 1)))
