"""Finds the batch that takes most memory."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Protocol, runtime_checkable

import numpy as np
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import gather, image_sizes, leaves, sample_sources
from mmext.compat.hidden_state import mixing_caches
from mmext.core.protocols import HasRecords, Samples

from .dummy_sample import resized, views
from .forecast import Load

# Draws of each candidate through a pipeline that is random, and through one that is not. A random
# crop seldom gives its largest size, so images that are quick to load are drawn more often.
_DRAWS_IF_SMALL, _DRAWS, _DRAWS_IF_CONSTANT = 64, 16, 4
_SMALL_IMAGE = 10**6  # Pixels.
_CACHED_SAMPLES = 40  # What CachedMosaic keeps by default.
# Counting boxes reads whole records, so past this many an even sample of them stands for all.
_MOST_RECORDS = 200_000


@runtime_checkable
class _MixesSourcesInABatch(Protocol):
    num_per_source: list[int]


@dataclass(frozen=True)
class WorstBatch:
    """An upper bound: each image is as large as the largest, and as full as the most crowded."""

    load: Load
    largest_file: str
    crowded: dict  # A packed sample.
    usual_loads: tuple[Load, ...] = ()  # The worst batches of wide images, and of tall ones.
    companions: tuple[dict, ...] = ()  # The samples of the other branches, for each crowded one.

    @property
    def boxes(self) -> int:
        return _boxes(self.crowded)

    @property
    def channels(self) -> int:
        return len(next(views(self.crowded))[0])

    @property
    def least_batch(self) -> int:
        """The fewest samples that feed every branch of the model in the job's proportions."""
        return 1 + len(self.companions)

    @property
    def input_bytes(self) -> int:
        """What one batch takes in host memory."""
        bitmap_masks = loaded_classes('mmdet.structures.mask.BitmapMasks')
        per_pixel = 0
        for packed in self._samples(self.load.batch):
            for image, sample in views(packed):
                instances = sample.get('gt_instances', {})
                has_bitmaps = isinstance(instances.get('masks'), bitmap_masks)
                per_pixel += len(image) * image.element_size() + has_bitmaps * len(instances)
                maps = sample.gt_sem_seg.values() if 'gt_sem_seg' in sample else ()
                per_pixel += sum(classes.element_size() for classes in maps)
        return math.prod(self.load.shape) * per_pixel

    def dummy_batch(self, load: Load) -> dict:
        return pseudo_collate([resized(packed, load) for packed in self._samples(load.batch)])

    def _samples(self, count: int) -> Iterator[dict]:
        return islice(cycle((self.crowded, *self.companions)), count)


def _boxes(packed: dict) -> int:
    return max(len(sample.get('gt_instances', ())) for _, sample in views(packed))


def _box_counts(leaf: Samples) -> np.ndarray:
    counts = np.zeros(len(leaf), np.int32)
    if isinstance(leaf, HasRecords):
        for index in range(0, len(leaf), 1 + len(leaf) // _MOST_RECORDS):
            counts[index] = len(leaf.get_data_info(index).get('instances', ()))
    return counts


def find_worst_batch(loader: DataLoader, divisor: int) -> WorstBatch:
    dataset, sampler = loader.dataset, loader.sampler
    sizes = gather(dataset, map(image_sizes, leaves(dataset))).astype(float)
    counts = gather(dataset, map(_box_counts, leaves(dataset)))
    sources, source_count = sample_sources(dataset)
    batch_size, load = loader.batch_sampler.batch_size, _among_usual_samples(dataset)

    def worst_among(chosen: np.ndarray, batch: int) -> WorstBatch:
        tall = sizes[:, 0] < sizes[:, 1]  # As the batch samplers tell the orientations apart.
        groups = (np.flatnonzero(chosen & part) for part in (tall, ~tall))
        draws = (_draws(load, group, sizes[group], counts[group]) for group in groups if group.size)
        return _together([_worst_of(group, batch, divisor) for group in draws])

    if np.ndim(batch_size):
        batch_sizes = np.broadcast_to(batch_size, source_count).tolist()
        found = [worst_among(sources == number, batch) for number, batch in enumerate(batch_sizes)]
        worst = max(found, key=lambda group: group.load.batch * math.prod(group.load.shape))
        return replace(worst, usual_loads=_usual_loads(found))
    worst = worst_among(sources >= 0, batch_size)
    if not isinstance(worst.crowded['inputs'], dict):
        return worst
    # Each source feeds its own branches of the model, so a batch needs samples of all.
    mixes = isinstance(sampler, _MixesSourcesInABatch)
    shares = sampler.num_per_source if mixes else [1] * source_count
    found = [worst_among(sources == number, batch_size) for number in range(source_count)]
    repeats = np.array(shares) // math.gcd(*shares)
    first, *others = (found[number].crowded for number in np.repeat(range(source_count), repeats))
    return replace(
        _together(found), crowded=first, usual_loads=_usual_loads(found), companions=tuple(others)
    )


def _usual_loads(found: list[WorstBatch]) -> tuple[Load, ...]:
    return tuple(load for worst in found for load in worst.usual_loads)


def _among_usual_samples(dataset: Samples) -> Callable[[int], dict]:
    """Returns a loader of samples that never lets a sample be mixed with copies of itself."""
    caches = mixing_caches(dataset)
    for index in np.random.randint(len(dataset), size=_CACHED_SAMPLES if caches else 0).tolist():
        dataset[index]
    usual = [list(cache) for cache in caches]

    def load(index: int) -> dict:
        for cache, samples in zip(caches, usual, strict=True):
            cache[:] = samples
        return dataset[index]

    return load


def _draws(
    load: Callable[[int], dict], indices: np.ndarray, sizes: np.ndarray, counts: np.ndarray
) -> Iterator[dict]:
    """Run the pipeline on the samples that stand out in the metadata."""
    width, height = sizes.T
    extremes = (width * height, width, height, width / height, height / width, counts)
    draws = _DRAWS_IF_SMALL if (width * height).max() <= _SMALL_IMAGE else _DRAWS
    for index in {int(indices[values.argmax()]) for values in extremes}:
        outcomes = set()
        for draw in range(1, draws + 1):
            packed = load(index)
            # A mosaic is always of one size, but may show all of a crowd or none of it.
            outcomes.add((_boxes(packed), *(image.shape for image, _ in views(packed))))
            yield packed
            if draw == _DRAWS_IF_CONSTANT and len(outcomes) == 1:
                break


def _worst_of(draws: Iterator[dict], batch: int, divisor: int) -> WorstBatch:
    crowded, drawn = None, []
    for packed in draws:
        if crowded is None or _boxes(packed) > _boxes(crowded):
            crowded = packed
        for image, sample in views(packed):
            height, width = (-(-side // divisor) * divisor for side in image.shape[-2:])
            original = tuple(sample.get('ori_shape', image.shape[-2:])[:2])
            drawn.append((Load(batch, (height, width), original), str(sample.get('img_path', ''))))
    assert crowded is not None
    _, file = max(drawn, key=lambda draw: math.prod(draw[0].shape))
    load = _padded([load for load, _ in drawn])
    return WorstBatch(load, file, crowded, (load,))


def _together(groups: list[WorstBatch]) -> WorstBatch:
    """A batch of a wide and a tall image is padded to a square: rare, but one can end the job."""
    return WorstBatch(
        _padded([group.load for group in groups]),
        max(groups, key=lambda group: math.prod(group.load.shape)).largest_file,
        max(groups, key=lambda group: group.boxes).crowded,
        tuple(group.load for group in groups),
    )


def _padded(loads: list[Load]) -> Load:
    """The largest batch that can be made of such images."""
    batch, shapes = loads[0].batch, [load.shape for load in loads]
    height, width = map(max, zip(*shapes, strict=True)) if batch > 1 else max(shapes, key=math.prod)
    return Load(batch, (height, width), max((load.original for load in loads), key=math.prod))
