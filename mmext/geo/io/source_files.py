"""The files on this machine that a scene's pixels come from, and whether they have changed."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import rasterio
from rasterio.io import DatasetReader

from .scene_names import holder, join
from .truncation import refuse_damaged

Area = tuple[float, float, float, float]  # Left, top, right and bottom, as shares of the scene.

_WHOLE: Area = (0, 0, 1, 1)
_ARCHIVE = re.compile(r'/vsi(?:zip|tar|gzip|7z|rar)/\{?')
# GDAL reports damage to these formats on reading, so a large mosaic need not open each file first.
_SELF_CHECKING = ('.tif', '.tiff', '.jp2', '.png', '.jpg', '.jpeg', '.webp')
_SAMPLE_BYTES = 1024


@dataclass(frozen=True)
class SourceFiles:
    paths: list[str]
    stamps: list[tuple[int, int, int, int]]
    areas: np.ndarray  # Where in the scene each file shows.

    @classmethod
    def of(cls, raster: DatasetReader) -> 'SourceFiles':
        """The raster's files. Raises if any of them is truncated."""
        found = [(file, area) for path, area in _files(raster) if (file := _on_disk(path))]
        paths, areas = [file for file, _ in found], [area for _, area in found]
        return cls(paths, list(map(_stamp, paths)), np.reshape(areas, (-1, 4)))

    def with_sidecar(self, ending: str) -> 'SourceFiles':
        """Adds overviews or a mask that are in use. A GIS may rebuild unused ones at any time."""
        extra = [path + ending for path in self.paths[:1] if os.path.isfile(path + ending)]
        areas = np.vstack([self.areas, *[_WHOLE] * len(extra)])
        return SourceFiles(self.paths + extra, self.stamps + list(map(_stamp, extra)), areas)

    def changed(self, area: Area = _WHOLE) -> str | None:
        """A file that shows in ``area`` and has changed since the scene was described, if any."""
        near = ((self.areas[:, :2] <= area[2:]) & (self.areas[:, 2:] >= area[:2])).all(axis=1)
        for number in np.flatnonzero(near).tolist():
            pairs = zip(_stamp(self.paths[number]), self.stamps[number], strict=True)
            size, modified, inode, touched = (now != then for now, then in pairs)
            # Some mounts make inodes up anew, and chmod alone moves the time of the last change.
            if size or modified or (inode and touched):
                return self.paths[number]
        return None

    def sample(self) -> bytes:
        """A digest that is the same for every copy of these files, and rarely for other scenes."""
        digest = blake2b(digest_size=8)
        # A VRT's text has paths in it, which differ from copy to copy.
        pairs = zip(self.paths, self.stamps, strict=True)
        files = [(path, stamp[0]) for path, stamp in pairs if not path.lower().endswith('.vrt')]
        for path, size in files[:4]:
            with open(path, 'rb', buffering=0) as file:
                digest.update(str(size).encode())
                for quarter in (1, 2, 3):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * quarter // 4))
        return digest.digest()


def _stamp(path: str) -> tuple[int, int, int, int]:
    try:
        stat = os.stat(path)
    except FileNotFoundError:
        return -1, 0, 0, 0
    return stat.st_size, stat.st_mtime_ns, stat.st_ino, stat.st_ctime_ns


def _on_disk(path: str) -> str | None:
    """The file itself, or the archive that it lies in."""
    path = holder(path)
    if archive := _ARCHIVE.match(path):
        inner = Path(path[archive.end() :].partition('}')[0])
        return next((str(p.absolute()) for p in (inner, *inner.parents) if os.path.isfile(p)), None)
    # abspath would resolve a .. wrongly after a linked folder.
    return str(Path(path).absolute()) if os.path.isfile(path) else None


def _files(raster: DatasetReader, depth: int = 0) -> Iterator[tuple[str, Area]]:
    refuse_damaged(raster)
    # Asking for the files makes GDAL look for overviews and masks, on a server too.
    is_plain = raster.driver == 'GTiff' and not raster.name.startswith(('zip:', 'tar:', 'file:'))
    paths = [raster.name] if is_plain else raster.files
    yield from ((path, _WHOLE) for path in paths[:1])
    if raster.driver != 'VRT' or depth > 8:
        return
    placed = dict(_placed_sources(raster))
    for path in paths[1:]:
        area = placed.get(os.path.abspath(path), _WHOLE)
        if path.lower().endswith(_SELF_CHECKING):
            yield path, area
        elif _on_disk(path) and not path.lower().endswith(('.ovr', '.msk', '.xml')):
            try:
                source = rasterio.open(path)
            except rasterio.RasterioIOError:  # Raw bytes, which only the VRT describes.
                yield path, area
                continue
            with source:
                yield from ((inner, area) for inner, _ in _files(source, depth + 1))


def _placed_sources(raster: DatasetReader) -> Iterator[tuple[str, Area]]:
    """Each source of a mosaic that shows in one place only."""
    places: dict[str, set[Area]] = {}
    vrt = ElementTree.fromstring(raster.tags(ns='xml:VRT')['xml:VRT'])
    for source in vrt.iterfind('.//*[DstRect]'):
        name, rect = source.find('SourceFilename'), source.find('DstRect')
        if name is not None and rect is not None:
            folder = os.path.dirname(raster.name) if name.get('relativeToVRT') == '1' else ''
            x, y, w, h = (float(rect.attrib[key]) for key in ('xOff', 'yOff', 'xSize', 'ySize'))
            shares = np.divide((x, y, x + w, y + h), (raster.width, raster.height) * 2)
            path = os.path.abspath(join(folder, name.text or ''))
            places.setdefault(path, set()).add(tuple(shares.tolist()))
    return ((path, areas.pop()) for path, areas in places.items() if len(areas) == 1)
