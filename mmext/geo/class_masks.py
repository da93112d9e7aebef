"""The class of each pixel in any window of a scene, through the machine's cache."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import shapely
from rasterio import Affine, features

from .cache.blocks import Key
from .cache.reader import FilePart, SceneReader
from .io.geometry import between_grids
from .io.grid import Grid, Window
from .io.scene import Scene, fingerprint
from .labels.class_polygons import ClassPolygons
from .labels.class_values import ClassValues
from .labels.label_raster import LabelRaster
from .stitching.blending import NO_CLASS

_KEPT = 4096
_REACH = 0.499  # From a grid's edge, to just short of the centres of its outermost pixels.


def _covering(source: Grid, grid: Grid) -> Grid:
    """``source``, stretched by the hair that it may lack to have all pixel centres of ``grid``.

    A file's shapes end at its edge, on which the centre of a resampled surface's pixel may lie.
    """
    to_grid, size = ~grid.transform * source.transform, (source.width, source.height)
    frame = np.array([to_grid * (0, 0), to_grid * size])
    low = np.minimum(frame[0], _REACH)
    high = np.maximum(frame[1], np.subtract((grid.width, grid.height), _REACH))
    if np.array_equal(frame, [low, high]):
        return source
    place = Affine.translation(*low) * Affine.scale(*(high - low) / size)
    return replace(source, transform=grid.transform * place)


@dataclass(frozen=True)
class FileLabels:
    """The labels of one file of imagery. With neither rasters nor polygons, it has none."""

    grid: Grid  # That of ``aoi`` and ``polygons``. On a warped surface, the file gets another.
    aoi: shapely.Geometry | None
    rasters: Sequence[LabelRaster] = ()
    values: ClassValues | None = None
    polygons: ClassPolygons | None = None

    @property
    def version(self) -> int:
        rasters = [(raster.file.version, raster.grid, raster.nodata) for raster in self.rasters]
        shapes = self.aoi and self.aoi.wkb, self.polygons and self.polygons.digest
        return fingerprint(rasters, self.values, shapes)

    def outside_aoi(self, grid: Grid, window: Window) -> np.ndarray:
        if self.aoi is None or self.aoi.is_empty:
            return np.full(window[:1:-1], self.aoi is not None)
        area = between_grids(np.array([self.aoi]), _covering(self.grid, grid), grid)
        return features.geometry_mask(area, window[:1:-1], Affine.translation(*window[:2]))

    def draw(self, mask: np.ndarray, image: SceneReader, window: Window) -> None:
        """Writes the classes into ``mask``, and leaves its other pixels as they are."""
        grid = image.scene.grid
        wanted = ~self.outside_aoi(grid, window)
        if wanted.any() and (valid := image.valid_pixels(window)) is not None:
            wanted &= valid
        if self.polygons:
            drawn = self.polygons.moved(_covering(self.grid, grid), grid).draw(window)
            np.copyto(mask, drawn, where=wanted & (drawn != NO_CLASS))
        for raster in (raster for raster in self.rasters if wanted.any()):
            assert self.values is not None
            file, scene = raster.file, image.scene
            # If its blocks are the mask's, each is read once, and would only take room.
            is_read_once = raster.grid == grid and file.block == scene.block and not file.sequential
            reader = SceneReader(file, None if is_read_once else image.cache, image.max_open_files)
            values, valid = raster.under(reader, grid, window)
            valid &= wanted
            if valid.all():
                mask.ravel()[:] = self.values.convert(values, raster.name, mask.dtype)
            else:
                mask[valid] = self.values.convert(values[valid], raster.name, mask.dtype)
            wanted &= ~valid


@dataclass(frozen=True, eq=False)
class MaskReader(SceneReader):
    """One file's mask, as a scene of one band whose blocks are drawn and not decoded."""

    draw: Callable[[Window], np.ndarray] = field(kw_only=True)

    def read(self, window: Window) -> np.ndarray:
        if self.cache is None:
            return self.draw(window)
        mask = np.empty((window[3], window[2], 1), self.scene.dtype)
        self.cache.fill(self._pieces(window, mask), self._decode_block)
        return mask[..., 0]

    def _decode_block(self, key: Key) -> np.ndarray:
        return self.draw(self._block_window(key))[..., None]


class SceneMasks:
    """Reads the ``arrays`` of ``SceneMasks.arrays``. A pixel without a label is ``ignored``."""

    def __init__(self, arrays: dict[str, np.ndarray]) -> None:
        self._bytes, self._ends = arrays['label_bytes'], arrays['label_ends']
        self._files, self._versions = arrays['label_files'], arrays['label_versions']
        self.ignored, self.dtype = arrays['label_ignored'].item(), arrays['label_ignored'].dtype
        self._readers: dict[int, MaskReader] = {}

    @staticmethod
    def arrays(
        files: Sequence[Scene], labels: Sequence[FileLabels], ignored: np.integer
    ) -> dict[str, np.ndarray]:
        """``ignored`` has the type of the masks."""
        keys = np.array([fingerprint(file.path) for file in files])
        labels = [labels[number] for number in keys.argsort()]
        pickles = [pickle.dumps(own) for own in labels]
        return dict(
            label_bytes=np.frombuffer(b''.join(pickles), np.uint8),
            label_ends=np.cumsum([0, *map(len, pickles)]),
            label_files=np.sort(keys),
            label_versions=np.array([own.version for own in labels]),
            label_ignored=np.array([ignored]),
        )

    def __getstate__(self) -> dict:
        return dict(vars(self), _readers={})

    def read(self, image: SceneReader, window: Window) -> np.ndarray:
        """A fresh H x W array. ``image`` may read a surface."""
        return _composed(
            image,
            window,
            lambda part: self.reader(part.reader).read(part.window),
            self.dtype.type(self.ignored),
        )

    def outside_aoi(self, image: SceneReader, window: Window) -> np.ndarray:
        def of_part(part: FilePart) -> np.ndarray:
            scene = part.reader.scene
            return self._labels(self._number(scene)).outside_aoi(scene.grid, part.window)

        return _composed(image, window, of_part, np.True_)

    def reader(self, image: SceneReader) -> MaskReader:
        """The reader of the mask of one file."""
        file = image.scene
        if (reader := self._readers.get(file.version)) is None:
            number = self._number(file)
            labelling = self._versions.item(number), self.ignored, self.dtype.name
            version = fingerprint(file.version, labelling)
            scene = replace(file, bands=(1,), palette=None, dtype=self.dtype, version=version)
            draw = partial(self._draw, number, image)
            reader = MaskReader(scene, image.cache, image.max_open_files, draw=draw)
            if len(self._readers) >= _KEPT:
                self._readers.clear()
            self._readers[file.version] = reader
        return reader

    def _number(self, file: Scene) -> int:
        return int(self._files.searchsorted(fingerprint(file.path)))

    def _labels(self, number: int) -> FileLabels:
        return pickle.loads(self._bytes[self._ends[number] : self._ends[number + 1]].data)

    def _draw(self, number: int, image: SceneReader, window: Window) -> np.ndarray:
        mask = np.full(window[:1:-1], self.ignored, self.dtype)
        self._labels(number).draw(mask, image, window)
        return mask


def _composed(
    image: SceneReader, window: Window, read: Callable[[FilePart], np.ndarray], gap: np.generic
) -> np.ndarray:
    """Each pixel comes from the file that is shown there, or where that has ``gap``, from another."""
    parts = image.file_parts(window)
    if len(parts) == 1 and parts[0].window[2:] == window[2:]:
        return read(parts[0])
    pixels = np.full(window[:1:-1], gap)
    if all(part.is_alone for part in parts):
        for part in parts:
            pixels[part.place] = read(part)
    else:
        shown, winners = image.composed(window)
        drawn = [(part, wins, read(part)) for part, wins in winners]
        for part, wins, own in drawn:
            np.copyto(pixels[part.place], own, where=wins)
        for part, _, own in drawn:
            if (fills := (pixels[part.place] == gap) & (own != gap)).any():
                # The label of a black collar says nothing of the imagery that is shown over it.
                fills &= part.reader.read(part.window).any(axis=2) | ~shown[part.place].any(axis=2)
                np.copyto(pixels[part.place], own, where=fills)
    return pixels
