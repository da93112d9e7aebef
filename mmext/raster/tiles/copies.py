"""Finds the photographs that are copies of one another, by their names and by what they show."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import cv2
import numpy as np
from rasterio.enums import Resampling
from rasterio.io import DatasetReader
from scipy.fft import dctn
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mmext.raster.scenes.handles import with_raster
from mmext.raster.scenes.names import file_name, scene_stem
from mmext.raster.scenes.scene import Scene

# What Roboflow, file managers and scripts that augment add to a name.
_COPY = re.compile(
    r'((_(jpe?g|png|tiff?|bmp|webp))?\.rf\.[0-9a-z]{8,}|[ _-]+copy( ?\(?\d+\)?)?|'
    r'[_-](aug(mented)?[_-]?\d*|[hv]?flip(ped)?(_?[hv]|_?lr|_?ud)?|rot(ated?)?[_-]?\d+))+$|^copy of ',
    re.IGNORECASE,
)
_SIDE = 32  # Of a thumbnail.
_LEAST_CORRELATION = 0.97  # Of two thumbnails' details.
_CANDIDATES = 12
_MOST_COPIES = 32  # More photographs that look alike are frames from a fixed camera.


def source_name(path: str) -> str:
    """The stem of the photograph from which this one was made."""
    return _COPY.sub('', scene_stem(path)) or scene_stem(path)


def originals(photos: Sequence[Scene]) -> list[str]:
    """For each, a name that it shares with its copies: the shortest that any of them has."""
    names = [source_name(photo.path) for photo in photos]
    if len({scene_stem(photo.path) for photo in photos}) == 1:  # Then their folders name them.
        names = [f'{file_name(photo.path).parent.name}/{names[0]}' for photo in photos]
    if len(photos) < 2:
        return names
    alike = _look_alikes(photos)
    groups = _groups(alike, len(photos))
    sizes = np.bincount(groups)[groups]
    firsts: dict[str, int] = {}
    pairs = [pair for pair in alike if sizes[pair[0]] <= _MOST_COPIES]
    pairs += [(number, firsts.setdefault(name, number)) for number, name in enumerate(names)]
    groups, shortest = _groups(pairs, len(photos)), dict[int, str]()
    for number in sorted(range(len(names)), key=lambda n: (len(names[n]), names[n])):
        shortest.setdefault(groups[number], names[number])
    return [shortest[group] for group in groups]


def _groups(pairs: list[tuple[int, int]], count: int) -> np.ndarray:
    ends = tuple(np.array(pairs, int).reshape(-1, 2).T)
    return connected_components(coo_array((np.ones(len(pairs)), ends), (count, count)), False)[1]


def _look_alikes(photos: Sequence[Scene]) -> list[tuple[int, int]]:
    """Also when one is flipped, turned by right angles, resized, brighter or saved again."""
    with ThreadPoolExecutor(8, 'mmext-copies') as threads:
        details = np.array(list(threads.map(_details, photos)))
    shown = np.flatnonzero(details.any(axis=(1, 2)))
    if len(shown) < 2:
        return []
    # A flip changes only the signs of these, and a turn also transposes them.
    waves = abs(dctn(details[shown], axes=(1, 2), norm='ortho'))
    rows, columns = np.add(np.triu_indices(6), 2)
    waves = waves[:, rows, columns] + waves[:, columns, rows]
    nearest = KDTree(waves).query(waves, min(len(shown), _CANDIDATES), eps=1)[1]
    pairs = []
    for one, others in zip(shown.tolist(), shown[nearest], strict=True):
        views = [np.rot90(view, n) for view in (details[one], details[one].T) for n in range(4)]
        fits = np.tensordot(details[others], views, ((1, 2), (1, 2))).max(axis=1)
        pairs += [(one, other) for other in others[fits >= _LEAST_CORRELATION].tolist()]
    return pairs


def _details(photo: Scene) -> np.ndarray:
    """A thumbnail without its broad shading, of length 1. It is 0 if it has none, or is unreadable."""
    layer = photo.layers[0] if photo.layers else photo

    def read(raster: DatasetReader) -> np.ndarray:
        bands, side = layer.bands[:3], 4 * _SIDE
        shape = len(bands), min(side, raster.height), min(side, raster.width)
        return raster.read(bands, out_shape=shape, resampling=Resampling.average)

    with suppress(OSError):  # Training names the damage when it comes to it.
        grey = np.nan_to_num(with_raster(layer.source, read).astype(np.float32)).mean(axis=0)
        small = cv2.resize(grey, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
        details = cv2.GaussianBlur(small, (0, 0), 0.7) - cv2.GaussianBlur(small, (0, 0), 3)
        if 1e-4 * abs(small).max() < (length := np.linalg.norm(details)) < np.inf:
            return details / length
    return np.zeros((_SIDE, _SIDE), np.float32)
