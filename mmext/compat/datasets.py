"""Sees through dataset wrappers, so that facts about samples can be gathered as arrays."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import TYPE_CHECKING

import numpy as np
from torch.utils.data import ConcatDataset, Subset

from mmext.core.protocols import HasImageSizes, HasRecords, NamesSources, Samples, UsesCache

from .classes import loaded_classes
from .patches import Patches

if TYPE_CHECKING:  # TileSampler works without MMEngine.
    from mmengine.dataset import BaseDataset

_MIXERS = ('mmdet.datasets.MultiImageMixDataset', 'mmseg.datasets.MultiImageMixDataset')


def _inner(dataset: Samples) -> tuple[Samples, np.ndarray] | None:
    """The one dataset that a wrapper holds, and the index in it of each of the wrapper's samples."""
    size = len(dataset)  # Also completes a lazy_init.
    if isinstance(dataset, Subset):
        return dataset.dataset, np.asarray(dataset.indices, dtype=np.int64)
    if isinstance(dataset, loaded_classes('mmengine.dataset.ClassBalancedDataset')):
        return vars(dataset)['dataset'], np.asarray(vars(dataset)['repeat_indices'], np.int64)
    if isinstance(dataset, loaded_classes('mmengine.dataset.RepeatDataset')):
        whole = vars(dataset)['dataset']
        return whole, np.arange(size) % max(1, len(whole))
    if isinstance(dataset, loaded_classes(*_MIXERS)):
        return vars(dataset)['dataset'], np.arange(size)
    if isinstance(dataset, loaded_classes('mmengine.runner.runner._SlicedDataset')):
        # num_batch_per_epoch only shortens len(): MultiDataSampler still draws from all samples.
        whole = vars(dataset)['_dataset']
        return whole, np.arange(len(whole))
    return None


def parts_of(dataset: Samples) -> list[Samples]:
    """The datasets that a wrapper holds. A leaf has none."""
    if isinstance(dataset, ConcatDataset):
        return dataset.datasets
    return [inner[0]] if (inner := _inner(dataset)) else []


def leaves(dataset: Samples) -> Iterator[Samples]:
    """The datasets that hold the samples, in order."""
    if not (parts := parts_of(dataset)):
        yield dataset
    for part in parts:
        yield from leaves(part)


def wrappers_and_leaves(dataset: Samples) -> Iterator[Samples]:
    yield dataset
    for part in parts_of(dataset):
        yield from wrappers_and_leaves(part)


def leaf_configs(options: dict) -> list[dict]:
    """Like ``leaves``, for a dataset's config."""
    parts = [options['dataset']] if 'dataset' in options else options.get('datasets')
    return [leaf for part in parts for leaf in leaf_configs(part)] if parts else [options]


def cached_leaves(datasets: Iterable[Samples]) -> list[UsesCache]:
    """The leaves of these datasets that read through the raster cache."""
    found = (leaf for dataset in datasets for leaf in leaves(dataset))
    return [leaf for leaf in found if isinstance(leaf, UsesCache) and leaf.cache_budget]


def gather(dataset: Samples, values: Iterator[np.ndarray]) -> np.ndarray:
    """A row for each sample of ``dataset``, given an array of rows for each of its ``leaves``."""
    if isinstance(dataset, ConcatDataset):
        return np.concatenate([gather(part, values) for part in dataset.datasets])
    if inner := _inner(dataset):
        return gather(inner[0], values)[inner[1]]
    return next(values)


def sample_sources(dataset: Samples) -> tuple[np.ndarray, int]:
    """The source of each sample, and how many there are: the parts of the outermost concat."""
    if isinstance(dataset, ConcatDataset):
        sizes = [len(part) for part in dataset.datasets]
        numbers = np.arange(len(sizes), dtype=np.min_scalar_type(len(sizes)))
        return np.repeat(numbers, sizes), len(sizes)
    if inner := _inner(dataset):
        sources, count = sample_sources(inner[0])
        return sources[inner[1]], count
    if isinstance(dataset, NamesSources):
        sources = np.array([dataset.get_dataset_source(i) for i in range(len(dataset))], np.int32)
        return sources, int(sources.max(initial=0)) + 1
    return np.zeros(len(dataset), np.uint8), 1


def image_sizes(dataset: Samples) -> np.ndarray:
    """The width and height of each sample of a leaf. They need not be whole numbers."""
    if isinstance(dataset, HasImageSizes):
        return dataset.image_sizes()
    if not isinstance(dataset, HasRecords):
        raise TypeError(
            f'{type(dataset).__name__} does not give the sizes of its images: give it a method '
            'get_data_info(index) or image_sizes(), or set batch_sampler=None'
        )
    sizes = np.empty((len(dataset), 2))
    for index in range(len(sizes)):
        info = dataset.get_data_info(index)
        sizes[index] = info.get('width'), info.get('height')  # numpy stores None as NaN.
    if (unknown := np.isnan(sizes).any(axis=1)).any():
        index = int(unknown.argmax())
        path = dataset.get_data_info(index).get('img_path', 'no path')
        raise ValueError(
            f'image {index} of {type(dataset).__name__} ({path}) has no width and height: '
            'add both to its annotation, or set batch_sampler=None'
        )
    return sizes


def gives_sizes(dataset: Samples) -> bool:
    """Whether ``image_sizes`` will work for a leaf, to judge by its first sample."""
    if isinstance(dataset, HasImageSizes):
        return True
    record = dataset.get_data_info(0) if isinstance(dataset, HasRecords) and len(dataset) else {}
    return None not in (record.get('width'), record.get('height'))


def watch_coco_records(
    patches: Patches, look: Callable[[str, float, float, list[list[float]]], None]
) -> None:
    """Call ``look(file, width, height, boxes)`` with all boxes of each image that is parsed."""
    if find_spec('mmdet') is None:
        return
    from mmdet.datasets import CocoDataset

    def parse_and_look(parse: Callable, dataset: CocoDataset, raw: dict) -> dict:
        record = parse(dataset, raw)
        sides = (annotation['bbox'] for annotation in raw['raw_ann_info'])
        boxes = [[x, y, x + width, y + height] for x, y, width, height in sides]
        look(record['img_path'], record['width'], record['height'], boxes)
        return record

    patches.wrap(CocoDataset, 'parse_data_info', parse_and_look)


def on_new_datasets(patches: Patches, meet: Callable[['BaseDataset'], None]) -> None:
    """Call ``meet(dataset)`` as each dataset gets its first attribute.

    Wrapping ``BaseDataset.__init__`` would not do: mmseg's datasets never call it.
    """
    from mmengine.dataset import BaseDataset

    def set_attribute(set_stock: Callable, dataset: BaseDataset, name: str, value: object) -> None:
        is_new = not vars(dataset)
        set_stock(dataset, name, value)
        if is_new:
            meet(dataset)

    patches.wrap(BaseDataset, '__setattr__', set_attribute)


def is_initialized(dataset: 'BaseDataset') -> bool:
    return dataset._fully_initialized


@contextmanager
def explaining_empty_datasets() -> Iterator[None]:
    """MMEngine ends with numpy's "need at least one array to concatenate"."""
    try:
        yield
    except ValueError as error:
        frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        owners = [f.f_locals['self'] for f in frames if f.f_code.co_name == '_serialize_data']
        if not owners or (dataset := owners[-1]).data_list:
            raise
        raise ValueError(
            f'{type(dataset).__name__} has no samples: {dataset.ann_file or "its ann_file"} lists '
            f'no image, or filter_cfg={dataset.filter_cfg} leaves none, as when no label has one '
            "of the metainfo's classes"
        ) from None
