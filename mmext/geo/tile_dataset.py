"""Tiles as tensors, for any DataLoader. It needs no mm* package."""

import gc
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from inspect import signature
from typing import ClassVar, Literal
from weakref import WeakSet

import numpy as np
import torch
from rasterio import Affine
from rasterio.crs import CRS
from torch.utils.data import Dataset, default_collate, get_worker_info

from mmext.compat.stacked_samples import StackedSample, shared_empty
from mmext.core.log import get_logger
from mmext.core.options import options_as_flags, whole_number
from mmext.dist.store import job_store

from .base_dataset import BaseTileDataset, Tile
from .io.band_stack import describe_scene
from .io.find_scenes import SceneSpec
from .io.grid import Grid
from .io.scene import Scene
from .io.surface import file_showing, pieces_of
from .io.view import View
from .labels.class_values import BACKGROUND, background_of
from .labels.raster_matching import is_label_raster
from .mask_tiles import MaskTiles
from .stitching.blending import NO_CLASS
from .tiling.layout import shared_ground

_TASKS = ('segment', 'boxes')
_TYPES = {
    torch.float32: np.float32,
    torch.float64: np.float64,
    torch.uint8: np.uint8,
    torch.int16: np.int16,
    torch.int32: np.int32,
}
_LISTED = ('boxes', 'labels')


class TileDataset(MaskTiles, Dataset):
    """Tiles of large scenes, through a cache that a whole machine shares. See docs/dataloader.md.

    Args:
        labels: A label raster, or polygons, boxes or points: a file, a pattern or a list.
        classes: Their names. Without any, a mask has a label raster's own values.
        values: Each class's value in a label raster, if that is not 0, 1, 2...
        task: Whether polygons become a mask or boxes. By default a mask if a class is 'background'.
        transforms: Gets each sample, and returns it.
        dtype: That of the image, whose values are the file's.
        ignore_index: What a mask has where there is no label or no imagery.
        options: Those of ``CachedRasterDataset`` for scenes, labels, tiles, aoi, split and cache.
    """

    is_paired, leak = False, ''  # Whether the other part of its split has been built; an error.
    # This process's datasets that have labels or are one part of a split.
    _built: ClassVar[WeakSet['TileDataset']] = WeakSet()

    def __init__(
        self,
        scenes: SceneSpec,
        labels: SceneSpec | None = None,
        *,
        classes: Sequence[str | int] = (),
        values: Sequence[int | str] | None = None,
        task: Literal['segment', 'boxes'] | None = None,
        transforms: Callable[[dict], dict] | None = None,
        dtype: torch.dtype = torch.float32,
        ignore_index: int = NO_CLASS,
        **options: object,
    ) -> None:
        known = {*signature(BaseTileDataset).parameters, 'filter_cfg', 'test_mode'}
        if unknown := sorted(set(options) - (known - {'ann_file', 'kwargs'})):
            known = (known | set(signature(TileDataset).parameters)) - {
                'ann_file',
                'kwargs',
                'options',
            }
            raise ValueError(f'TileDataset has no option {unknown}: choose from {sorted(known)}')
        if task not in (None, *_TASKS):
            raise ValueError(f'task={task!r} must be one of {_TASKS}')
        if dtype not in _TYPES:
            raise ValueError(f'dtype={dtype!r} must be one of {list(_TYPES)}')
        if not (transforms is None or callable(transforms)):
            raise ValueError(f'transforms={transforms!r} must be a function of a sample')
        if isinstance(classes, str):
            raise ValueError(f'classes={classes!r} must be a tuple of names, as in ({classes!r},)')
        self.task, self.transforms, self.dtype = task, transforms, dtype
        self.classes, self._values = tuple(() if classes is None else classes), values
        self.ignore_index = self._ignored = whole_number(ignore_index, 'ignore_index', -(2**31))
        with options_as_flags(dict(ann_file='labels')):
            super().__init__(scenes, labels, **options)  # type: ignore[arg-type]

    def _set_up(self, **options: object) -> None:  # type: ignore[override]
        self._cache_config, self._pid = replace(self._cache_config, by_launcher=True), os.getpid()
        self._choose_task()
        takes_all_bands = self.bands is None
        if takes_all_bands:  # In the file's order, where mmdet's default is blue, green, red.
            first = describe_scene(self.scene_paths()[0], View())
            self.view = self.view._replace(bands=list(range(1, len(first.colours) + 1)))
            self.bands = self.view.bands
        super()._set_up(classes=self.classes, values=self._values, **options)
        for file in (file for one in self.readers for file in pieces_of(one.scene).scenes):
            self._check_bands(file, takes_all_bands)
        width, height = self.image_sizes().max(axis=0).tolist()
        self._planes: dict[str, tuple[tuple[int, ...], torch.dtype]] = dict(
            image=((self.readers[0].scene.channels, height, width), self.dtype)
        )
        if self.has_masks:
            self._planes['mask'] = (height, width), torch.int64
        if self.split or self._labels:
            self._refuse_part_beside_whole()
            self._refuse_unlike_parts()
            self._built.add(self)
        line, warnings = self.summary()
        get_logger().info(line)
        for warning in warnings:
            get_logger().warning(warning)

    def _choose_task(self) -> None:
        if any(is_label_raster(pattern.path) for pattern in self._labels):
            if self.task == 'boxes':
                raise ValueError("task='boxes' needs polygons, boxes or points, and not a raster")
            self.task = 'segment'
        elif self._labels:
            has_background = background_of(self.classes) is not None
            self.task = self.task or ('segment' if has_background else 'boxes')
            self.classes = self.classes or (BACKGROUND, 'object')[self.task == 'boxes' :]
        if self.has_masks and 0 <= self.ignore_index < len(self.classes):
            raise ValueError(
                f'ignore_index={self.ignore_index} is the number of the class '
                f'{self.classes[self.ignore_index]!r}: give -100, and ignore values with class_map'
            )

    @property
    def has_masks(self) -> bool:
        return bool(self._labels) and self.task == 'segment'

    def _check_bands(self, file: Scene, takes_all_bands: bool) -> None:
        if takes_all_bands and len(file.colours) != len(self.bands or ()):
            raise ValueError(
                f'{file.name} has {len(file.colours)} bands, and the first scene '
                f'{len(self.bands or ())}: choose some, as in bands={self.bands}'
            )
        if not (self.dtype.is_floating_point or np.can_cast(file.dtype, _TYPES[self.dtype])):
            raise ValueError(
                f'dtype={self.dtype} cannot hold the {file.dtype} values of {file.name}: leave it out'
            )

    def _refuse_part_beside_whole(self) -> None:
        """Whichever of the two is trained on, the other would be scored on the same ground."""

        def shared() -> str | None:
            unlike = (one for one in self._built if bool(one.split) != bool(self.split))
            pairs = (shared_ground([*self.covered()], [*one.covered()]) for one in unlike)
            return next((pair[0].name for pair in pairs if pair), None)

        if shared():
            gc.collect()  # One that the program has dropped trains nothing.
            if name := shared():
                raise ValueError(
                    f'this dataset shares ground in {name} with one that was built before, and '
                    "only one of them has a split: give one split=dict(part='train') and the "
                    "other split=dict(part='val'), or delete the earlier one if it is done with"
                )

    def _refuse_unlike_parts(self) -> None:
        """A train part and a val part must be of one division of the ground, or lie apart."""
        if not self.split:
            return
        part = self.split.part

        def others() -> list[TileDataset]:
            return [one for one in self._built if one.split and one.split.part != part]

        partners = [other for other in others() if other.division == self.division]
        for half in (self, *partners) if partners else ():
            half.is_paired, half.leak = True, ''
        if others() and not partners:
            gc.collect()  # One that the program has dropped trains nothing.
        for other in () if partners else others():
            if pair := shared_ground([*self.covered()], [*other.covered()]):
                self.leak = (
                    f'the {part} part of {pair[0].name} shares ground with the other part of '
                    f'{pair[1].name}, whose dataset was built before: give both the same scenes, '
                    'labels, aoi and split, but for its part'
                )
                # After a whole pair it may begin another, as in cross-validation.
                if not other.is_paired:
                    raise ValueError(self.leak)

    @property
    def cache_budget(self) -> int:
        """A sampler asks in each rank, which may have got this dataset before it was a rank."""
        if self._pid != os.getpid():  # Each rank has its own order to read ahead in.
            self._pid = os.getpid()
            self._use_tiles(self._tiles)
        return int(job_store().agree(f'budget/{self._cache_config.given}', str(self._budget)))

    def __getitem__(self, index: int) -> dict:
        planes = {
            key: torch.empty(shape, dtype=dtype) for key, (shape, dtype) in self._planes.items()
        }
        sample = self._sample(index, planes)
        return self.transforms(sample) if self.transforms else sample

    def __getitems__(self, indices: Sequence[int]) -> list[dict]:
        """A DataLoader asks for a batch. Copying it once more would take as long as reading it."""
        is_changed = self.transforms or type(self).__getitem__ is not TileDataset.__getitem__
        if is_changed or not (get_worker_info() and len(indices)):
            return [self[index] for index in indices]
        batch = {
            key: shared_empty((len(indices), *shape), dtype)
            for key, (shape, dtype) in self._planes.items()
        }
        rows = ({key: whole[row] for key, whole in batch.items()} for row in range(len(indices)))
        return [StackedSample(sample, batch) for sample in map(self._sample, indices, rows)]

    def _sample(self, index: int, planes: dict[str, torch.Tensor]) -> dict:
        """Writes the image and any mask into ``planes``."""
        if self.leak:
            raise ValueError(self.leak)
        tile, blanks = self.draw(index, self.tile(index))
        scene, (col, row, width, height) = tile.reader.scene, tile.window
        file, pixels = file_showing(scene, tile.window), tile.reader.read(tile.window)
        for blank in blanks:
            pixels[blank] = 0
        if pixels.dtype.kind == 'f':  # One NaN or -3.4e38 would spoil a whole model.
            pixels[~np.isfinite(pixels) | (pixels == file.band_nodata)] = 0
        _pad_into(planes['image'], pixels.transpose(2, 0, 1), 0)
        if self.has_masks:
            _pad_into(planes['mask'], self.mask(tile), self.ignore_index)
        corner = scene.grid.transform * Affine.translation(col, row)
        return dict(
            **planes,
            **(_boxes(tile) if self.task == 'boxes' else {}),
            bounds=torch.tensor(Grid(width, height, corner, None).bounds, dtype=torch.float64),
            crs=_crs_name(scene.grid.crs),
            window=torch.tensor(tile.window),
            path=file.name,
        )

    @staticmethod
    def collate(samples: Sequence[dict]) -> dict:
        """A ``collate_fn`` for boxes. They and their labels become lists, with a tensor a tile."""
        columns = {key: [sample[key] for sample in samples] for key in samples[0]}
        return {k: v if k in _LISTED else default_collate(v) for k, v in columns.items()}


def _pad_into(tensor: torch.Tensor, planes: np.ndarray, fill: int) -> None:
    """Tiles must be of one size to be stacked, but a scene may be smaller than a tile."""
    padded, (height, width) = tensor.numpy(), planes.shape[-2:]
    padded[..., :height, :width] = planes
    padded[..., height:, :] = padded[..., width:] = fill


def _boxes(tile: Tile) -> dict[str, torch.Tensor]:
    shown = [instance for instance in tile.instances if not instance['ignore_flag']]
    boxes = torch.tensor([instance['bbox'] for instance in shown], dtype=torch.float32)
    labels = torch.tensor([instance['bbox_label'] for instance in shown], dtype=torch.int64)
    return dict(boxes=boxes.reshape(-1, 4), labels=labels)


@cache
def _crs_name(wkt: str | None) -> str:
    """Text, since the default collate takes neither None nor a CRS."""
    code = wkt and CRS.from_wkt(wkt).to_authority(100)
    return ':'.join(code) if code else wkt or ''
