"""Pipeline steps for rasters."""

import logging
from collections.abc import Sequence

import numpy as np
from mmcv.transforms import BaseTransform
from mmengine.dist import get_rank
from mmengine.logging import MMLogger

from .cache.blocks import Piece
from .cache.reader import SceneReader
from .scenes.paths import is_url
from .scenes.scene import describe, fingerprint

# Percentiles come from a grid of this many patches a side, each this many pixels a side.
_PATCHES, _PATCH_SIDE = 6, 256


class LoadRasterTile(BaseTransform):
    """Puts the tile's pixels in ``results['img']``: H x W x C, in the file's type.

    Args:
        nan_value: Replaces NaN and infinities, with a warning. None keeps them, with a warning.
    """

    def __init__(self, nan_value: float | None = 0.0) -> None:
        self.nan_value = nan_value
        self._warned = False

    def transform(self, results: dict) -> dict:
        if 'reader' not in results:  # As under mmdet's inference_detector, which gives a path.
            results['reader'] = SceneReader(describe(results['img_path']))
        reader = results['reader']
        grid = reader.scene.grid
        tile = reader.read(results.get('window', (0, 0, grid.width, grid.height)))
        if tile.dtype.kind == 'f' and not (finite := np.isfinite(tile)).all():
            if self.nan_value is not None:
                tile[~finite] = self.nan_value
            if not self._warned:
                fate = 'are kept' if self.nan_value is None else f'become {self.nan_value}'
                # Only errors are shown from other ranks, and rank 0 may never meet this scene.
                MMLogger.get_current_instance().log(
                    logging.ERROR if get_rank() else logging.WARNING,
                    f'{reader.scene.path} has NaN or infinite pixels. There and in other scenes '
                    f'they {fate}; see nan_value of LoadRasterTile.',
                )
            self._warned = True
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
    """

    def __init__(
        self, in_range: Sequence | None = None, percentiles: Sequence[float] | None = None
    ) -> None:
        if in_range is not None and percentiles is not None:
            raise ValueError(f'give in_range={in_range} or percentiles={percentiles}, not both')
        if in_range is not None:
            pairs = np.array(in_range, float, ndmin=2)
            if pairs.shape[1:] != (2,) or not (pairs[:, 0] < pairs[:, 1]).all():
                raise ValueError(
                    f'in_range={in_range} must be (low, high) with low < high, or one pair a channel'
                )
        else:
            percentiles = (2, 98) if percentiles is None else percentiles
            if np.shape(percentiles) != (2,) or not 0 <= percentiles[0] < percentiles[1] <= 100:
                raise ValueError(f'percentiles={percentiles} must be a rising pair within 0 to 100')
        self.in_range, self.percentiles = in_range, percentiles

    def transform(self, results: dict) -> dict:
        image = results['img']
        if self.percentiles is None:
            low, high = np.array(self.in_range, float, ndmin=2).T
        elif 'reader' in results:
            low, high = _scene_range(results['reader'], tuple(self.percentiles))
        else:
            raise ValueError('RescaleBands with percentiles must follow LoadRasterTile')
        if len(low) not in (1, image.shape[-1]):
            raise ValueError(
                f'in_range has {len(low)} pairs, but {results.get("img_path")} loads '
                f'{image.shape[-1]} channels: give one pair, or one for each'
            )
        exact = np.result_type(image.dtype, np.float32)
        # Clipping first keeps a nodata value such as -3.4e38 from overflowing.
        scaled = np.clip(image, low.astype(exact), high.astype(exact)) - low.astype(exact)
        scaled *= (255 / np.where(high > low, high - low, 1)).astype(exact)
        results['img'] = np.nan_to_num(np.rint(scaled, out=scaled), copy=False).astype(np.uint8)
        return results

    def __repr__(self) -> str:
        return f'{type(self).__name__}(in_range={self.in_range}, percentiles={self.percentiles})'


def _scene_range(reader: SceneReader, percentiles: tuple[float, ...]) -> np.ndarray:
    if percentiles not in reader.ranges:
        limits = np.empty((2, reader.scene.channels))
        if reader.cache is None:
            limits = _measure(reader, percentiles)
        else:  # Through the cache, so that one worker measures for all.
            piece = Piece(
                (fingerprint(reader.scene.version, percentiles), 0), limits.shape, ..., limits
            )
            reader.cache.fill([piece], lambda _: _measure(reader, percentiles))
        reader.ranges[percentiles] = limits
    return reader.ranges[percentiles]


def _measure(reader: SceneReader, percentiles: tuple[float, ...]) -> np.ndarray:
    def spans(length: int) -> list[tuple[int, int]]:
        if length <= _PATCHES * _PATCH_SIDE:
            return [(0, length)]
        centres = (np.arange(_PATCHES) + 0.5) * length / _PATCHES
        return [(int(centre - _PATCH_SIDE / 2), _PATCH_SIDE) for centre in centres]

    scene = reader.scene
    # Local patches would only push the blocks that are in use out of the cache.
    direct = reader if is_url(scene.path) else SceneReader(scene, None, reader.max_open_files)
    samples = []
    for row, height in spans(scene.grid.height):
        for col, width in spans(scene.grid.width):
            patch = direct.read((col, row, width, height))
            samples.append(patch[scene.valid(patch) & np.isfinite(patch).all(axis=-1)])
    pixels = np.concatenate(samples)
    if not len(pixels):
        MMLogger.get_current_instance().warning(
            f'RescaleBands found no valid pixel where it samples {scene.path}, so its tiles are '
            'black. If it has any, give in_range.'
        )
        return np.zeros((2, scene.channels))
    return np.percentile(pixels, percentiles, axis=0).astype(float)
