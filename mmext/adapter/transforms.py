"""Transforms for tiles, and a check for transforms that would give a wrong sample for a tile."""

import os
import re
from collections.abc import Sequence
from numbers import Real
from typing import Literal

import numpy as np
from mmcv.transforms import BaseTransform, LoadAnnotations

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import leaf_configs
from mmext.compat.pipelines import (
    Pipeline,
    all_transforms,
    model_of_inference,
    refuse_to_drop_bands,
)
from mmext.core.log import get_logger, warn_from_any_rank
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.view import Band, View
from mmext.geo.stretch import file_ranges, scene_range

from .channels import fit_to_any_channels

_WHOLE_FILE_LOADERS = (
    'mmcv.transforms.LoadImageFromFile',
    'mmdet.datasets.transforms.LoadMultiChannelImageFromFiles',
    'mmdet.datasets.transforms.InferencerLoader',
    'mmseg.datasets.transforms.LoadSingleRSImageFromFile',
    'mmseg.datasets.transforms.loading.InferencerLoader',
)
_RESIZES = re.compile('Resize(?!ToMultiple)|(Short|Long)estSize|Mosaic')
MASK_LOADER = 'mmseg.datasets.transforms.LoadAnnotations'


class LoadRasterTile(BaseTransform):
    """Puts the tile's pixels in ``results['img']``: H x W x C, in the file's type.

    Given only an ``img_path``, as by mmdet's ``inference_detector``, it loads the whole scene.

    Args:
        nan_value: Replaces NaN and infinities, with a warning. None keeps them, with a warning.
        bands, crs, resolution, resampling, gsd, scale_offset: As in the dataset, for a pipeline
            that is used without its dataset and its config.
    """

    def __init__(
        self,
        nan_value: float | None = 0.0,
        bands: Sequence[Band] | None = None,
        crs: str | int | None = None,
        resolution: float | None = None,
        resampling: str = 'nearest',
        gsd: float | None = None,
        scale_offset: Sequence | Literal[False] | None = None,
    ) -> None:
        if not isinstance(nan_value, Real | None):
            raise ValueError(f'nan_value={nan_value!r} must be a number, or None to keep NaN')
        self.nan_value, self._warned = nan_value, False
        view = View.checked(bands, crs, resolution, resampling, gsd, scale_offset)
        self._is_own_view = view != View()
        self._view = view if self._is_own_view else None

    def serve(self, view: View) -> None:
        """A dataset tells its pipeline how it reads scenes."""
        if self._is_own_view and self._view != view:
            raise ValueError(
                f"LoadRasterTile has {self._view}, but its dataset's tiles have {view}: give these "
                'options to the dataset'
            )
        self._view = view

    def _reader_for(self, path: str) -> SceneReader:
        if model := model_of_inference():
            refuse_to_drop_bands(model)
        if self._view is None and (config := getattr(model, 'cfg', None)):
            self._view = View.among(leaf_configs(config.test_dataloader.dataset)[0])
        if self._view is None:
            self._view = View()
            get_logger().warning(
                'LoadRasterTile has neither a dataset nor a config, so it reads the default bands '
                'without a warp. If the model was trained with bands, crs or resolution, give them '
                'to LoadRasterTile too.'
            )
        return SceneReader(describe_scene(os.fspath(path), self._view))

    def transform(self, results: dict) -> dict:
        if 'reader' not in results:
            results['reader'] = self._reader_for(results['img_path'])
            results['img_path'] = results['reader'].scene.name
        reader = results['reader']
        grid = reader.scene.grid
        tile = reader.read(results.get('window', (0, 0, grid.width, grid.height)))
        if tile.dtype.kind == 'f' and not (finite := np.isfinite(tile)).all():
            if self.nan_value is not None:
                tile[~finite] = self.nan_value
            if not self._warned:
                fate = 'are kept' if self.nan_value is None else f'become {self.nan_value}'
                warn_from_any_rank(
                    f'{reader.scene.name} has NaN or infinite pixels. There and in other scenes '
                    f'they {fate}; see nan_value of LoadRasterTile.'
                )
            self._warned = True
        for blank in results.pop('blanks', ()):
            tile[blank] = 0  # An object there would be taught as background.
        if tile.shape[2] != 3:
            fit_to_any_channels(self)
        results['img'] = tile
        results['img_shape'] = results['ori_shape'] = tile.shape[:2]
        # Detectors divide their boxes by it, and a pipeline of tiles often has no Resize to set it.
        results['scale_factor'] = (1.0, 1.0)
        return results

    def __repr__(self) -> str:
        return f'{type(self).__name__}(nan_value={self.nan_value})'


class RescaleBands(BaseTransform):
    """Stretches each channel linearly to uint8.

    Args:
        in_range: ``(low, high)``, or one such pair for each channel. They become 0 and 255.
        percentiles: Instead take the range from each scene's valid pixels; ``(2, 98)`` by default.
            Files that are joined into a surface have one range.
    """

    heeds_all_masks = True  # A checkpoint's record of its imagery may turn it off.
    by_file = False  # The record turns it on for a model that was not trained on surfaces.

    def __init__(
        self, in_range: Sequence | None = None, percentiles: Sequence[float] | None = None
    ) -> None:
        if in_range is not None and percentiles is not None:
            raise ValueError(f'give in_range={in_range} or percentiles={percentiles}, not both')
        if in_range is not None:
            pairs = np.atleast_2d(_numbers(in_range))
            if pairs.shape[1:] != (2,) or not (pairs[:, 0] < pairs[:, 1]).all():
                raise ValueError(
                    f'in_range={in_range!r} must be (low, high) with low < high, '
                    'or one pair a channel'
                )
        else:
            percentiles = (2, 98) if percentiles is None else percentiles
            pair = _numbers(percentiles)
            if pair.shape != (2,) or not 0 <= pair[0] < pair[1] <= 100:
                raise ValueError(
                    f'percentiles={percentiles!r} must be a rising pair within 0 to 100'
                )
        self.in_range, self.percentiles = in_range, percentiles

    def transform(self, results: dict) -> dict:
        image = results['img']
        if self.percentiles is None:
            low, high = np.array(self.in_range, float, ndmin=2).T
        elif 'reader' in results:
            low, high = self._ranges(results, tuple(map(float, self.percentiles)))
        else:
            raise ValueError('RescaleBands with percentiles must follow LoadRasterTile')
        if low.shape[-1] not in (1, image.shape[-1]):
            raise ValueError(
                f'in_range has {len(low)} pairs, but {results.get("img_path")} loads '
                f'{image.shape[-1]} channels: give one pair, or one for each'
            )
        exact = np.result_type(image.dtype, np.float32)
        # Clipping first keeps a nodata value such as -3.4e38 from overflowing.
        scaled = np.clip(image, low.astype(exact), high.astype(exact))
        scaled -= low.astype(exact)
        scaled *= (255 / np.where(high > low, high - low, np.inf)).astype(exact)
        results['img'] = np.nan_to_num(np.rint(scaled, out=scaled), copy=False).astype(np.uint8)
        return results

    def _ranges(self, results: dict, shares: tuple[float, ...]) -> np.ndarray:
        reader, window = results['reader'], results.get('window')
        if not (self.by_file and reader.scene.pieces and window):
            return scene_range(reader, shares, self.heeds_all_masks)
        has_moved = results.get('flip') or 'homography_matrix' in results
        if has_moved or results['img'].shape[:2] != window[:1:-1]:
            raise ValueError(
                'this model was trained with a stretch for each file, and the pipeline has moved '
                f'the pixels of {reader.scene.name}: put RescaleBands right after LoadRasterTile, '
                'or give the dataset mosaic=False'
            )
        return file_ranges(reader, window, shares, self.heeds_all_masks)

    def __repr__(self) -> str:
        return f'{type(self).__name__}(in_range={self.in_range}, percentiles={self.percentiles})'


def stretch_of(dataset: BaseTileDataset) -> RescaleBands | None:
    transforms = all_transforms(vars(dataset).get('pipeline'))
    return next((one for one in transforms if isinstance(one, RescaleBands)), None)


def _numbers(option: Sequence) -> np.ndarray:
    """Empty for an option that is not made of finite numbers."""
    try:
        numbers = np.array(option, float)
    except (TypeError, ValueError):
        return np.empty(0)
    return numbers if np.isfinite(numbers).all() else np.empty(0)


def resizes_to_a_size(pipeline: Pipeline | None) -> bool:
    """As opposed to a factor. The toolboxes have many such transforms, with no common base."""
    for transform in all_transforms(pipeline):
        options = getattr(transform, '__dict__', {})
        is_by_factor = options.get('scale') is None and options.get('scale_factor') is not None
        is_named_so = any(_RESIZES.search(base.__name__) for base in type(transform).__mro__)
        # MultiScaleFlipAug has a scale_key.
        if not is_by_factor and (is_named_so or options.get('scale_key') == 'scale'):
            return True
    return False


def check_pipeline(pipeline: Pipeline | None, name: str = 'the pipeline') -> None:
    for transform in all_transforms(pipeline):
        if type(transform) in loaded_classes(*_WHOLE_FILE_LOADERS):
            raise whole_scene_error(type(transform).__name__, name)
        if isinstance(transform, loaded_classes(MASK_LOADER)):
            continue
        if isinstance(transform, LoadAnnotations) and transform.with_seg:
            raise ValueError(
                f'{type(transform).__name__} in {name} has with_seg=True, but tiles have no '
                f'semantic map: leave it out, with the head that needs it, or use with_mask=True'
            )


def whole_scene_error(transform: str, name: str = 'the pipeline') -> ValueError:
    return ValueError(
        f"{transform} would load the whole scene for one tile's labels: put "
        f"dict(type='LoadRasterTile') in its place in {name}"
    )
