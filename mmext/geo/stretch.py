"""Measures the range of each of a scene's channels, in bounded memory."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from mmext.core.log import get_logger
from mmext.core.sizes import MIB

from .cache.blocks import Piece
from .cache.reader import SceneReader
from .io.grid import Window
from .io.scene import Scene, fingerprint
from .io.surface import is_remote

# Percentiles come from a grid of this many patches a side, each this many pixels a side.
_PATCHES, _PATCH_SIDE = 6, 256
# The sample's largest size. A scene with many channels is thinned out to fit.
_SAMPLE_BYTES = 64 * MIB
_BYTES_AT_A_TIME = 16 * MIB


def scene_range(
    reader: SceneReader, percentiles: tuple[float, ...], heeds_all_masks: bool = True
) -> np.ndarray:
    """A row for each percentile, and a column for each channel.

    Args:
        heeds_all_masks: If False, alpha bands and the masks of warped scenes are ignored.
    """
    # The readers of a surface's pieces share its dict.
    if (key := (reader.scene.version, percentiles, heeds_all_masks)) not in reader.ranges:
        limits = np.empty((2, reader.scene.channels))
        scene = reader.scene if heeds_all_masks else _with_fewer_masks(reader.scene)
        sampled = replace(reader, scene=scene)
        if reader.cache is None:
            limits = _measure(sampled, percentiles)
        else:  # Through the cache, so that one worker measures for all.
            piece = Piece((fingerprint(key), 0), limits.shape, ..., limits)
            reader.cache.fill([piece], lambda _: _measure(sampled, percentiles))
        reader.ranges[key] = limits
    return reader.ranges[key]


def file_ranges(
    reader: SceneReader, window: Window, percentiles: tuple[float, ...], heeds_all_masks: bool
) -> np.ndarray:
    """For each pixel of a surface's window, the ``scene_range`` of the file that shows it."""
    limits = np.zeros((2, window[3], window[2], reader.scene.channels))
    for part, wins in reader.composed(window)[1]:
        own = scene_range(part.reader, percentiles, heeds_all_masks)
        np.copyto(limits[(slice(None), *part.place)], own[:, None, None], where=wins[..., None])
    return limits


def _with_fewer_masks(scene: Scene) -> Scene:
    layers = tuple(map(_with_fewer_masks, scene.layers))
    return replace(scene, colours=(), masked=scene.masked and not scene.warped, layers=layers)


def glance(scene: Scene, percentiles: Sequence[float]) -> np.ndarray:
    """Like ``scene_range``, from far fewer pixels. NaN for a channel with no valid sample."""
    if _is_sparse(scene):
        return _percentiles(SceneReader(scene), _on_pieces(scene, _PATCHES), percentiles)
    # A file in strips decodes its whole width anyway.
    across = _PATCHES if scene.block[0] < scene.grid.width else scene.grid.width
    few = _patches(scene, _spans(scene.grid.height, 3, 64), _spans(scene.grid.width, across))
    levels = _percentiles(SceneReader(scene), few, percentiles)
    if np.isnan(levels).all():
        return _percentiles(SceneReader(scene), _usual_patches(scene), percentiles)
    return levels


def _spans(length: int, count: int = _PATCHES, side: int = _PATCH_SIDE) -> list[tuple[int, int]]:
    if length <= count * side:
        return [(0, length)]
    return [(int(centre - side / 2), side) for centre in (np.arange(count) + 0.5) * length / count]


def _usual_patches(scene: Scene) -> Iterator[Window]:
    if _is_sparse(scene):
        return _on_pieces(scene, _PATCHES**2)
    return _patches(scene, _spans(scene.grid.height), _spans(scene.grid.width))


def _is_sparse(scene: Scene) -> bool:
    """A grid of patches could miss the pieces of a surface that is mostly gaps."""
    return 2 * scene.decoded_bytes < scene.grid.width * scene.grid.height * scene.pixel_bytes


def _on_pieces(scene: Scene, count: int) -> Iterator[Window]:
    frames = scene.pieces.frames[:: -(-len(scene.pieces) // count)].tolist()
    each = math.isqrt(count // len(frames))
    for left, top, right, bottom in frames:
        down = [(top + row, height) for row, height in _spans(bottom - top, each)]
        across = [(left + col, width) for col, width in _spans(right - left, each)]
        yield from _patches(scene, down, across)


def _patches(
    scene: Scene, down: list[tuple[int, int]], across: list[tuple[int, int]]
) -> Iterator[Window]:
    for (row, height), (col, width) in product(down, across):
        rows = max(1, _BYTES_AT_A_TIME // (width * scene.pixel_bytes))
        for top in range(row, row + height, rows):
            yield col, top, width, min(rows, row + height - top)


def _measure(reader: SceneReader, percentiles: tuple[float, ...]) -> np.ndarray:
    scene = reader.scene
    # Local patches would only push the blocks that are in use out of the cache.
    direct = reader if is_remote(scene) else SceneReader(scene, None, reader.max_open_files)
    limits = _percentiles(direct, _usual_patches(scene), percentiles)
    if empty := (np.flatnonzero(np.isnan(limits[0])) + 1).tolist():
        get_logger().warning(
            f'RescaleBands found no valid pixel in the channels {empty} where it samples '
            f'{scene.name}, so they are black. If they have any, give in_range.'
        )
    return np.nan_to_num(limits)


def _percentiles(
    reader: SceneReader, patches: Iterable[Window], percentiles: Sequence[float]
) -> np.ndarray:
    scene, windows, rng = reader.scene, list(patches), np.random.default_rng(0)
    share = _SAMPLE_BYTES / (sum(w * h for *_, w, h in windows) * scene.pixel_bytes)
    samples = []
    for window in windows:
        patch = reader.read(window)
        chosen = reader.valid_pixels(window, patch)
        if share < 1:  # At random, since a regular step could fall in with a sensor's stripes.
            thinned = rng.random(patch.shape[:2]) < share
            chosen = thinned if chosen is None else chosen & thinned
        samples.append(patch.reshape(-1, scene.channels) if chosen is None else patch[chosen])

    limits = np.full((len(percentiles), scene.channels), np.nan)
    for channel in range(scene.channels):
        values = np.concatenate([sample[:, channel] for sample in samples])
        values = values[np.isfinite(values)]
        if scene.band_nodata is not None:
            values = values[values != scene.band_nodata[channel]]
        if len(values):
            limits[:, channel] = np.percentile(values, percentiles)
    return limits
