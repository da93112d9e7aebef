"""A batch sampler that gives all ranks images of one shape in a step. See docs/samplers.md."""

from collections.abc import Sequence
from itertools import count

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, Sampler

from mmext.compat.classes import mix_in
from mmext.compat.datasets import gather, gives_sizes, image_sizes, leaves
from mmext.compat.stock_samplers import iterates_like, overstates_length
from mmext.core.protocols import Samples, base_sampler

from .batch_plan import Buckets
from .batch_samplers import AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler
from .orders import is_known
from .shaped_draws import ShapedPlan, TakesShapedDraws

# Aspect ratios that differ by less than this are one to the sampler.
_BUCKET_WIDTH = 0.02
# A bucket has the images for this many steps, or the same few would meet in every epoch.
_LEAST_STEPS = 4


class SizeBucketBatchSampler(MultiDataAspectRatioBatchSampler):
    """A step's images have one aspect ratio, and share their random size and the size of their crop.

    It takes the arguments of both batch samplers that it can replace, so a config may keep its own.
    """

    def __init__(
        self,
        sampler: Sampler,
        batch_size: int | Sequence[int],
        num_datasets: int | None = None,
        drop_last: bool = False,
        sync_sources: bool = False,
        even_mix: bool = False,
    ) -> None:
        if not is_known(sampler):
            raise TypeError(
                f'SizeBucketBatchSampler cannot regroup the draws of {type(sampler).__name__}, '
                'because it cannot tell what other ranks draw: remove it from train_dataloader, or '
                'give your own sampler a global_order() method'
            )
        super().__init__(sampler, batch_size, num_datasets, drop_last, sync_sources, even_mix)
        mix_in(sampler.dataset, TakesShapedDraws)

    def _read_sizes(self, dataset: Samples) -> None:
        widths, heights = gather(dataset, map(image_sizes, leaves(dataset))).T
        self._portrait = widths < heights
        ratios, is_first = ratio_classes(widths, heights), _first_copies(dataset)
        least = _LEAST_STEPS * self._batching.world_size * np.array(self._batching.batch_sizes)
        of_batches = np.empty_like(ratios)
        for source in range(self.num_datasets):
            own = self._sources == source
            of_batches[own] = merge_rare(ratios[own], is_first[own], least[source])
        self._buckets = Buckets(of_batches, merge_rare(ratios, is_first, least.max()))

    def plan(self) -> ShapedPlan:
        plan = super().plan()
        return ShapedPlan(
            **vars(plan), shape_seeds=self._generator(3).integers(2**63, size=len(self))
        )


def could_use_buckets(loader: DataLoader) -> bool:
    """Whether ``SizeBucketBatchSampler`` could take the place of its batch sampler, and has not."""
    batches = getattr(loader, 'batch_sampler', None)
    ours = AspectRatioBatchSampler, MultiDataAspectRatioBatchSampler
    return (
        batches is not None
        and (iterates_like(batches, BatchSampler, *ours) or overstates_length(batches))
        and not isinstance(batches, SizeBucketBatchSampler)
        and is_known(base_sampler(batches))
        and all(map(gives_sizes, leaves(loader.dataset)))
    )


def _first_copies(dataset: Samples) -> np.ndarray:
    """False for each sample that only repeats an earlier one, as in a ``RepeatDataset``."""
    numbers = count()
    images = gather(
        dataset, (np.fromiter(numbers, np.int64, len(leaf)) for leaf in leaves(dataset))
    )
    is_first = np.zeros(len(images), bool)
    is_first[np.unique(images, return_index=True)[1]] = True
    return is_first


def ratio_classes(widths: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Whole numbers that rise with the aspect ratio, and are negative for portrait images."""
    with np.errstate(divide='ignore', invalid='ignore'):  # A bad record fails where it is loaded.
        ratios = np.nan_to_num(np.log(widths / heights)).clip(-10, 10)
    return np.floor(ratios / _BUCKET_WIDTH).astype(np.int16)


def merge_rare(classes: np.ndarray, counts_as_image: np.ndarray, least: int) -> np.ndarray:
    """Join neighbouring classes of one orientation, until each has ``least`` images if it can."""
    names, places = np.unique(classes, return_inverse=True)
    counts = np.bincount(places[counts_as_image], minlength=len(names)).tolist()
    merged = names.copy()
    for side in (names < 0, names >= 0):
        starts = np.flatnonzero(side).tolist()  # Of each bucket, among the classes.
        sizes = [counts[start] for start in starts]
        while len(sizes) > 1 and min(sizes) < least:
            # The smallest joins its smaller neighbour, so that a common ratio stays by itself.
            at = sizes.index(min(sizes))
            if at == len(sizes) - 1 or (at and sizes[at - 1] < sizes[at + 1]):
                at -= 1
            sizes[at] += sizes.pop(at + 1)
            del starts[at + 1]
        for start in starts:
            merged[start:][side[start:]] = names[start]
    return merged[places]
