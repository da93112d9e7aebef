"""One copy of a dataset's annotations for a whole machine. See docs/waiting.md."""

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from mmengine.dataset import BaseDataset
from mmengine.registry import DATASETS
from torch.utils.data import Dataset, get_worker_info

from mmext.compat.datasets import explaining_empty_datasets, is_initialized, on_new_datasets
from mmext.compat.patches import Patches
from mmext.core.log import get_logger
from mmext.core.protocols import BuildIndex, BuildsIndex, Index

from .full_init import options_of, read_records
from .sharing import shared_index


class SharedDataset:
    """Builds ``dataset`` so that one process a machine reads its annotations, for all to map.

    The result is the dataset itself, of its own class, so nothing needs to see through a wrapper.

    Args:
        dataset: The config of a dataset or a wrapper, or a dataset built with ``lazy_init=True``.
        index_dir: A private folder that keeps the index, so that the next job need not read them.
        lazy_init: Is passed on to the dataset. mmdet's inference API sets it.
    """

    def __new__(
        cls,
        dataset: Mapping | Dataset,
        index_dir: str | os.PathLike | None = None,
        lazy_init: bool = False,
    ) -> Dataset:
        if not isinstance(index_dir, str | os.PathLike | None) or '://' in str(index_dir):
            raise ValueError(f'index_dir={index_dir!r} must be the path of a folder on a disk')
        folder = Path(os.path.abspath(os.path.expanduser(index_dir))) if index_dir else None
        if isinstance(dataset, Mapping):
            with sharing_datasets(folder):
                return DATASETS.build(
                    {**dataset, 'lazy_init': True} if lazy_init else dict(dataset)
                )
        if not isinstance(dataset, Dataset):
            raise TypeError(f"dataset={dataset!r} must be a config, as in dict(type='CocoDataset')")
        if not isinstance(dataset, BaseDataset) or is_initialized(dataset):
            get_logger().warning(
                f'This {type(dataset).__name__} has been built already, so it is not shared: '
                'give SharedDataset its config'
            )
            return dataset
        _mark(dataset, folder)
        if not lazy_init:
            dataset.full_init()
        return dataset


@contextmanager
def sharing_datasets(index_dir: Path | None = None) -> Iterator[None]:
    """Every dataset of MMEngine's kind that is built in this block is shared."""
    with Patches() as patches:
        on_new_datasets(patches, partial(_mark, index_dir=index_dir))
        yield


def unshared(config: Mapping) -> Mapping:
    """A dataset's config without any ``SharedDataset`` in it."""
    kind = config.get('type')
    if kind is SharedDataset or str(kind).rpartition('.')[2] == 'SharedDataset':
        return unshared(config['dataset'])
    plain = copy.copy(config) if isinstance(config, dict) else dict(config)
    if isinstance(config.get('dataset'), Mapping):
        plain['dataset'] = unshared(config['dataset'])
    if config.get('datasets'):
        plain['datasets'] = [unshared(part) for part in config['datasets']]
    return plain


def _mark(dataset: BaseDataset, index_dir: Path | None) -> None:
    vars(dataset)['full_init'] = partial(_init_shared, dataset, index_dir)


@explaining_empty_datasets()
def _init_shared(dataset: BaseDataset, index_dir: Path | None) -> None:
    vars(dataset).pop('full_init', None)
    kind = type(dataset)

    def obtain(options: dict[str, object], build: BuildIndex) -> Index:
        return shared_index(kind, options, build, index_dir) or build(lambda path: None)

    # A worker has inherited its rank's connection to the store, and must not use it.
    if get_worker_info() is not None or is_initialized(dataset):
        dataset.full_init()
    elif isinstance(dataset, BuildsIndex):
        with Patches() as patches:
            patches.set(dataset, 'obtain_index', obtain)
            kind.full_init(dataset)
    elif index := shared_index(
        kind, options_of(dataset), partial(read_records, dataset), index_dir
    ):
        vars(dataset).update(index.state, **index.arrays)
    else:
        dataset.full_init()
