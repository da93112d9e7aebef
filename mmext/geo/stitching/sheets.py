"""Puts the maps of several scenes on one grid.

A *layer* is one scene's map, in a file of class numbers. A *sheet* is the grid of an output.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import Affine
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmext.geo.cache.reader import SceneReader
from mmext.geo.io.geometry import between_grids, moved, pixel_metres, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.resample import resampled
from mmext.geo.io.scene import Scene, describe
from mmext.geo.io.view import View

from .blending import NO_CLASS
from .seams import Borders
from .tile_votes import Block

_BLOCK = 1024
_STEPS = 16  # A side is cut into this many segments before it is reprojected.
_SLIVER = 0.25  # In pixels. A scene that reaches no further into a pixel adds none to the sheet.


class MappedFile(NamedTuple):
    layer: int  # The number of its scene, which may be a surface.
    home: Grid  # That scene's.
    file: Scene
    frame: Sequence[int]  # Its left, top, right and bottom there.

    def outline_on(self, grid: Grid) -> shapely.Geometry:
        frame = shapely.box(*self.frame)
        if grid.crs != self.home.crs:
            frame = shapely.segmentize(frame, frame.length / 4 / _STEPS)
        return between_grids(np.array([frame]), self.home, grid)[0]


class TooFarApart(ValueError):
    pass


def meeting_groups(scenes: Sequence[Scene], dates: Sequence[int] | None = None) -> list[int]:
    """A number for each scene, the same for those that meet and have the same ``dates``."""
    borders = Borders([scene.grid for scene in scenes], dates)
    grids, pairs = borders.grids, []
    for number, place in enumerate(borders.place_of):
        frame = whole(grids[place]).buffer(8)
        near = (o for o in borders.near[place] if not moved(frame, grids[place], grids[o]).is_empty)
        pairs += [(number, number), *((number, borders.scenes_in[other][-1]) for other in near)]
    meetings = coo_array((np.ones(len(pairs)), tuple(np.transpose(pairs))))
    return connected_components(meetings, directed=False)[1].tolist()


def layer_path(folder: Path, layer: int) -> Path:
    return folder / f'layer_{layer}.tif'


def layer_on(folder: Path, layer: int, home: Grid, grid: Grid) -> SceneReader:
    """Reads a layer on any grid. Classes are never interpolated."""
    stored = replace(describe(str(layer_path(folder, layer)), [1], View()), grid=home, native=home)
    shown = stored if grid == home else replace(resampled(stored, grid), resampling='nearest')
    return SceneReader(shown, max_open_files=0)  # On NFS, an open file could not be removed.


class MapSheet(NamedTuple):
    grid: Grid
    files: Sequence[MappedFile]  # In the order of their layers.

    @classmethod
    def around(cls, files: Sequence[MappedFile]) -> 'MapSheet':
        """The grid of the finest scene, cut or extended to hold the files."""
        home = min(dict.fromkeys(file.home for file in files), key=pixel_metres)
        corners = shapely.get_coordinates([file.outline_on(home) for file in files])
        if not (abs(corners) < 2**30).all():  # GDAL counts pixels in 32 bits.
            raise TooFarApart(f'no grid holds {files[0].file.name} and the scenes that it meets')
        left, top = np.floor(corners.min(axis=0) + _SLIVER).astype(int).tolist()
        right, bottom = np.ceil(corners.max(axis=0) - _SLIVER).astype(int).tolist()
        origin = home.transform * Affine.translation(left, top)
        return cls(Grid(right - left, bottom - top, origin, home.crs), files)

    def blocks(self, folder: Path) -> Iterator[Block]:
        """Those that any file reaches, row by row. Of several layers, the first with a class wins."""
        grid, reached = self.grid, defaultdict[tuple[int, int], dict[int, Grid]](dict)
        for file in self.files:
            bounds = np.clip(file.outline_on(grid).bounds, 0, (grid.width, grid.height) * 2)
            left, top, right, bottom = bounds.round().astype(int).tolist()
            rows = range(top - top % _BLOCK, bottom, _BLOCK)
            for place in product(rows, range(left - left % _BLOCK, right, _BLOCK)):
                reached[place][file.layer] = file.home
        readers: dict[int, SceneReader] = {}
        for (row, col), layers in sorted(reached.items()):
            window = col, row, min(_BLOCK, grid.width - col), min(_BLOCK, grid.height - row)
            classes = np.full(window[:1:-1], NO_CLASS, np.uint8)
            for layer, home in layers.items():
                if layer not in readers:
                    readers[layer] = layer_on(folder, layer, home, grid)
                np.copyto(classes, readers[layer].read(window)[..., 0], where=classes == NO_CLASS)
            yield window, classes
