"""Sees through dataset wrappers, so that facts about samples can be gathered as arrays."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from mmengine.dataset import ClassBalancedDataset, RepeatDataset
from torch.utils.data import ConcatDataset


def _inner(dataset: Any) -> tuple[Any, np.ndarray] | None:
    """The one dataset that a wrapper holds, and the index in it of each of the wrapper's samples."""
    size = len(dataset)  # Also completes a lazy_init.
    if isinstance(dataset, ClassBalancedDataset):
        return dataset.dataset, np.asarray(dataset.repeat_indices, dtype=np.int64)
    if isinstance(dataset, RepeatDataset):
        return dataset.dataset, np.arange(size) % max(1, len(dataset.dataset))
    # By name: the first needs compiled mmcv to import, and the second is private to the Runner.
    names = {cls.__name__ for cls in type(dataset).__mro__}
    if 'MultiImageMixDataset' in names:
        return dataset.dataset, np.arange(size)
    if '_SlicedDataset' in names:
        # It only shortens len(), and MultiDataSampler still draws from all of it.
        return dataset._dataset, np.arange(len(dataset._dataset))
    return None


def leaves(dataset: Any) -> Iterator[Any]:
    """The datasets that hold the samples, in order."""
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from leaves(part)
    elif inner := _inner(dataset):
        yield from leaves(inner[0])
    else:
        yield dataset


def leaf_configs(options: Any) -> list[Any]:
    """Like ``leaves``, for a dataset's config."""
    parts = [options['dataset']] if 'dataset' in options else options.get('datasets')
    return [leaf for part in parts for leaf in leaf_configs(part)] if parts else [options]


def cached_leaves(datasets: Iterable[Any]) -> list[Any]:
    """The leaves of these datasets that read through the raster cache."""
    found = (leaf for dataset in datasets for leaf in leaves(dataset))
    return [leaf for leaf in found if getattr(leaf, 'cache_budget', 0)]


def gather(dataset: Any, values: Iterator[np.ndarray]) -> np.ndarray:
    """A row for each sample of ``dataset``, given an array of rows for each of its ``leaves``."""
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([gather(part, values) for part in dataset.datasets])
    if inner := _inner(dataset):
        return gather(inner[0], values)[inner[1]]
    return next(values)


def sample_sources(dataset: Any) -> tuple[np.ndarray, int]:
    """The source of each sample, and how many there are: the parts of the outermost concat."""
    if isinstance(dataset, ConcatDataset):
        sizes = [len(part) for part in dataset.datasets]
        numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
        return np.repeat(numbers, sizes), len(sizes)
    if inner := _inner(dataset):
        sources, count = sample_sources(inner[0])
        return sources[inner[1]], count
    if hasattr(dataset, 'get_dataset_source'):
        sources = np.array([dataset.get_dataset_source(i) for i in range(len(dataset))], np.int32)
        return sources, int(sources.max(initial=0)) + 1
    return np.zeros(len(dataset), np.uint8), 1


def image_sizes(dataset: Any) -> np.ndarray:
    """Width and height of each sample of a leaf, which may offer them as ``image_sizes()``."""
    if hasattr(dataset, 'image_sizes'):
        return dataset.image_sizes()
    sizes = np.empty((len(dataset), 2), np.int32)
    for index in range(len(sizes)):
        info = dataset.get_data_info(index)
        if info.get('width') is None or info.get('height') is None:
            raise ValueError(
                f'image {index} of {type(dataset).__name__} ({info.get("img_path", "no path")}) '
                'has no width and height: add both to its annotation, or set batch_sampler=None'
            )
        sizes[index] = info['width'], info['height']
    return sizes
