"""Carries the seed of a step's shape from the batch sampler to the pipeline, in any process."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import SupportsIndex, cast

import numpy as np

from mmext.compat.classes import mix_in, plain_class
from mmext.compat.datasets import wrappers_and_leaves
from mmext.compat.random_shapes import share_shapes, sharing_shapes
from mmext.core.protocols import Batch, Samples

from .batch_plan import BatchPlan


class ShapedDraw(int):
    """An index that knows its step's seed. So the seed survives all that regroups or sends indices."""

    shape_seed: int

    def __new__(cls, index: int, shape_seed: int) -> 'ShapedDraw':
        draw = super().__new__(cls, index)
        draw.shape_seed = shape_seed
        return draw

    def __reduce__(self) -> tuple:
        return ShapedDraw, (int(self), self.shape_seed)


def without_seeds(batch: Batch) -> Batch:
    """For a checkpoint, which must load without mmext."""
    return [int(draw) if isinstance(draw, ShapedDraw) else draw for draw in batch]


@dataclass(frozen=True)
class ShapedPlan(BatchPlan):
    shape_seeds: np.ndarray  # One for each step.

    def batches(self, rank: int) -> Iterator[Batch]:
        for batch, seed in zip(super().batches(rank), self.shape_seeds, strict=True):
            yield [ShapedDraw(index, int(seed)) for index in batch]


class _Pipelines:
    """Keeps a dataset's transforms ready to share, although a hook may switch a pipeline."""

    def __init__(self) -> None:
        self._holders: list[dict] = []
        self._ready: list[object] = []

    def __reduce__(self) -> tuple:
        return _Pipelines, ()  # A copy's transforms are plain ones again.

    def prepare(self, dataset: Samples) -> None:
        if not self._holders or self._holders[0] is not vars(dataset):
            self._holders = [vars(part) for part in wrappers_and_leaves(dataset)]
        pipelines = [holder.get('pipeline') for holder in self._holders]
        if pipelines != self._ready:
            share_shapes(dataset)
            self._ready = pipelines


class TakesShapedDraws:
    """A mixin for the outermost dataset, since a wrapper would turn the draw into a plain index.

    Any other index is loaded as before, so validation may use the same dataset.
    """

    def __getitem__(self, index: int) -> dict:
        load = super().__getitem__  # type: ignore[misc]
        if not isinstance(index, ShapedDraw):
            return load(index)
        vars(self).setdefault('_shaped_pipelines', _Pipelines()).prepare(self)
        with sharing_shapes(index.shape_seed):
            return load(int(index))

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple:
        """A spawned worker needs the mixin too, but pickle cannot name the class that has it."""
        build, arguments, *rest = cast(tuple, super().__reduce_ex__(protocol))
        call = (plain_class(self) if part is type(self) else part for part in (build, *arguments))
        return _with_shaped_draws, tuple(call), *rest


def _with_shaped_draws(build: Callable, *arguments: object) -> TakesShapedDraws:
    return mix_in(build(*arguments), TakesShapedDraws)
