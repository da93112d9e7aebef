"""Measures the range of each of a scene's channels, in bounded memory."""

from collections.abc import Iterator
from itertools import product

import numpy as np
from mmengine.logging import MMLogger

from mmext.core.sizes import MIB

from .cache.blocks import Piece
from .cache.reader import SceneReader
from .scenes.grid import Window
from .scenes.names import is_url
from .scenes.scene import Scene, fingerprint

# Percentiles come from a grid of this many patches a side, each this many pixels a side.
_PATCHES, _PATCH_SIDE = 6, 256
# A scene with so many channels that its patches take more is thinned out to this.
_SAMPLE_BYTES = 64 * MIB
_BYTES_AT_A_TIME = 16 * MIB


def scene_range(reader: SceneReader, percentiles: tuple[float, ...]) -> np.ndarray:
    """A row for each percentile, and a column for each channel."""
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


def _patches(scene: Scene) -> Iterator[Window]:
    def spans(length: int) -> list[tuple[int, int]]:
        if length <= _PATCHES * _PATCH_SIDE:
            return [(0, length)]
        centres = (np.arange(_PATCHES) + 0.5) * length / _PATCHES
        return [(int(centre - _PATCH_SIDE / 2), _PATCH_SIDE) for centre in centres]

    for (row, height), (col, width) in product(spans(scene.grid.height), spans(scene.grid.width)):
        rows = max(1, _BYTES_AT_A_TIME // (width * scene.pixel_bytes))
        for top in range(row, row + height, rows):
            yield col, top, width, min(rows, row + height - top)


def _measure(reader: SceneReader, percentiles: tuple[float, ...]) -> np.ndarray:
    scene = reader.scene
    # Local patches would only push the blocks that are in use out of the cache.
    direct = reader if is_url(scene.path) else SceneReader(scene, None, reader.max_open_files)
    windows, rng = list(_patches(scene)), np.random.default_rng(0)
    share = _SAMPLE_BYTES / (sum(w * h for *_, w, h in windows) * scene.pixel_bytes)
    samples = []
    for window in windows:
        patch = direct.read(window)
        chosen = direct.valid_pixels(window, patch)
        if share < 1:  # At random, since a regular step could fall in with a sensor's stripes.
            thinned = rng.random(patch.shape[:2]) < share
            chosen = thinned if chosen is None else chosen & thinned
        samples.append(patch.reshape(-1, scene.channels) if chosen is None else patch[chosen])

    limits, empty = np.zeros((2, scene.channels)), []
    for channel in range(scene.channels):
        values = np.concatenate([sample[:, channel] for sample in samples])
        values = values[np.isfinite(values)]
        if scene.band_nodata is not None:
            values = values[values != scene.band_nodata[channel]]
        if len(values):
            limits[:, channel] = np.percentile(values, percentiles)
        else:
            empty.append(channel + 1)
    if empty:
        MMLogger.get_current_instance().warning(
            f'RescaleBands found no valid pixel in the channels {empty} where it samples '
            f'{scene.name}, so they are black. If they have any, give in_range.'
        )
    return limits
