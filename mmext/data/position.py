"""How a job divides its data, and how far training is in it. A checkpoint stores both."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

from torch.utils.data import DataLoader

from mmext.core.protocols import BatchSize, HasBatchSize


class Sharding(NamedTuple):
    """How a job divides its draws into steps."""

    world_size: int
    batch_size: int | tuple[int, ...]
    machines: int = 1


class Segment(NamedTuple):
    """The part of an epoch that was trained under one sharding."""

    sharding: Sharding
    steps: int


@dataclass(frozen=True)
class Position:
    """The draws that an epoch has used are those of its ``segments``, taken in order.

    An epoch has several segments only if it was resumed under another sharding. The seed and the
    segments say which draws are used without listing them, since a sampler can draw them again.
    """

    seed: int
    epoch: int = 0
    segments: tuple[Segment, ...] = ()

    @property
    def steps(self) -> int:
        return sum(segment.steps for segment in self.segments)

    def needs_reshard(self, sharding: Sharding) -> bool:
        """Whether some of the epoch was trained under another sharding than this one."""
        return any(segment.sharding != sharding for segment in self.segments)

    def after_step(self, epoch: int, sharding: Sharding) -> 'Position':
        """The position once one more step of ``epoch`` has been trained."""
        segments = self.segments if epoch == self.epoch else ()
        steps = 0
        if segments and segments[-1].sharding == sharding:
            segments, steps = segments[:-1], segments[-1].steps
        return Position(self.seed, epoch, (*segments, Segment(sharding, steps + 1)))


def batch_size_of(loader: DataLoader) -> BatchSize | None:
    batches = loader.batch_sampler
    return batches.batch_size if isinstance(batches, HasBatchSize) else loader.batch_size


def describe_sharding(loader: DataLoader, world_size: int) -> str:
    size = batch_size_of(loader)
    if not isinstance(loader.dataset, Sized) or size is None:
        return f'Job split: {world_size} ranks, each with the whole model and its own batch'
    total = [n * world_size for n in size] if isinstance(size, Sequence) else size * world_size
    samples = len(loader.dataset)
    return (
        f'Job split: {samples} samples in all, {-(-samples // world_size)} a rank on {world_size} '
        f'ranks; batch {size} a rank, {total} in all. '
        'Each rank holds the whole model and its batch.'
    )


@runtime_checkable
class OwnsPosition(Protocol):
    position: Position
