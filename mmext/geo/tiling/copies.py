"""Finds the photographs that are copies of one another, by their names and by what they show."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
from rasterio.enums import Resampling
from rasterio.io import DatasetReader
from scipy.fft import dctn
from scipy.ndimage import gaussian_filter
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mmext.geo.io.handles import with_raster
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import scene_stem

# What Roboflow, file managers and scripts that augment add to a name.
_COPY = re.compile(
    r'((_(jpe?g|png|tiff?|bmp|webp))?\.rf\.[0-9a-z]{8,}|[ _-]+copy( ?\(?\d+\)?)?|'
    r'[_-](aug(mented)?[_-]?\d*|[hv]?flip(ped)?(_?[hv]|_?lr|_?ud)?|rot(ated?)?[_-]?\d+))+$|'
    r'^copy of ',
    re.IGNORECASE,
)
_SIDE = 32  # Of a thumbnail.
_LEAST_CORRELATION = 0.97  # Of two thumbnails' details.
_CANDIDATES = 12
_FEW_COPIES = 5
_MOST_COPIES = 32  # More photographs that look alike are frames from a fixed camera.


def source_name(path: str) -> str:
    """The stem of the photograph from which this one was made."""
    return _COPY.sub('', scene_stem(path)) or scene_stem(path)


def _source_names(photos: Sequence[Scene]) -> tuple[list[str], list[str]]:
    """The stem of each, and that of its source."""
    stems = [scene_stem(photo.path) for photo in photos]
    names = [source_name(photo.path) for photo in photos]
    # A name that most photographs reduce to is not a source: 'aug' may stand for August.
    counts, most = Counter(names), max(len(photos) / 2, _FEW_COPIES)
    return stems, [s if counts[name] > most else name for s, name in zip(stems, names, strict=True)]


def copy_groups(photos: Sequence[Scene]) -> np.ndarray:
    """A number for each photograph, which its copies share."""
    stems, names = _source_names(photos)
    alike = _look_alikes(photos) if len(photos) > 1 else []
    groups = _groups(alike, len(photos))
    sizes = np.bincount(groups)[groups]
    pairs = [pair for pair in alike if sizes[pair[0]] <= _MOST_COPIES]
    copies = {name: n for n, name in enumerate(names) if name != stems[n]}
    pairs += [(number, copies[name]) for number, name in enumerate(names) if name in copies]
    return _groups(pairs, len(photos))


def originals(photos: Sequence[Scene]) -> list[str]:
    """A key for each photograph, shared with its copies and taken from the shortest name."""
    (stems, names), groups, keys = _source_names(photos), copy_groups(photos), dict[int, str]()
    for n in sorted(range(len(names)), key=lambda n: (len(names[n]), names[n], len(stems[n]))):
        # Each folder may have its ortho.jpg, so a name without a number does not tell them apart.
        is_telling = names[n] != stems[n] or any(map(str.isdigit, names[n]))
        key = names[n] if is_telling else photos[n].sample.hex() or photos[n].name
        keys.setdefault(groups[n], key)
    return [keys[group] for group in groups]


def _groups(pairs: list[tuple[int, int]], count: int) -> np.ndarray:
    if not count:
        return np.empty(0, int)
    ends = tuple(np.array(pairs, int).reshape(-1, 2).T)
    return connected_components(coo_array((np.ones(len(pairs)), ends), (count, count)), False)[1]


def _look_alikes(photos: Sequence[Scene]) -> list[tuple[int, int]]:
    """Similar pairs, even after a flip, a quarter turn, resizing, brightening or re-saving."""
    with ThreadPoolExecutor(8, 'mmext-copies') as threads:
        details = np.array(list(threads.map(_details, photos)))
    shown = np.flatnonzero(details.any(axis=(1, 2)))
    if len(shown) < 2:
        return []
    # A flip changes only the signs of the DCT coefficients, and a turn also transposes them.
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


def _shares(length: int) -> np.ndarray:
    """How much of each of ``_SIDE`` equal parts of a row each of its pixels covers."""
    edges = np.arange(length + 1) * _SIDE / length - np.arange(_SIDE)[:, None]
    return np.diff(edges.clip(0, 1)).astype(np.float32)


def _details(photo: Scene) -> np.ndarray:
    """A thumbnail without its broad shading, of norm 1. All 0 for a flat or unreadable photo."""
    layer = photo.layers[0] if photo.layers else photo

    def read(raster: DatasetReader) -> np.ndarray:
        bands, side = layer.bands[:3], 4 * _SIDE
        shape = len(bands), min(side, raster.height), min(side, raster.width)
        return raster.read(bands, out_shape=shape, resampling=Resampling.average)

    with suppress(OSError):  # Training reports the damage when it reads the file.
        grey = np.nan_to_num(with_raster(layer.source, read).astype(np.float32)).mean(axis=0)
        small = _shares(len(grey)) @ grey @ _shares(grey.shape[1]).T
        sharp, blurred = (gaussian_filter(small, sigma, mode='mirror') for sigma in (0.7, 3))
        details = sharp - blurred
        if 1e-4 * abs(small).max() < (length := np.linalg.norm(details)) < np.inf:
            return details / length
    return np.zeros((_SIDE, _SIDE), np.float32)
