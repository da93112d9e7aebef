"""Resamples a scene onto another grid."""

from dataclasses import replace

import numpy as np
from rasterio import Affine

from .geometry import pixel_sides
from .grid import Grid
from .handles import with_raster
from .scene import Scene, fingerprint, on_grid
from .surface import regridded

_MOST_READ = 2048  # A block is made from at most this many of the file's pixels a side.


def with_size(grid: Grid, width: int, height: int) -> Grid:
    """The same ground in another number of pixels."""
    scale = Affine.scale(grid.width / width, grid.height / height)
    return Grid(width, height, grid.transform * scale, grid.crs)


def resampled(scene: Scene, grid: Grid) -> Scene:
    if scene.pieces:
        return replace(regridded(scene, grid, resampled), view=None)
    coarseness = float((pixel_sides(grid) / pixel_sides(scene.native)).min())
    if scene.layers:
        layers = tuple(resampled(layer, grid) for layer in scene.layers)
        shown = replace(
            scene, grid=grid, layers=layers, block=layers[0].block, nodata=layers[0].nodata
        )
    else:
        full_size = replace(scene, overview=None).source
        overviews = with_raster(full_size, lambda raster: raster.overviews(1))
        resampling = 'bilinear' if coarseness < 0.99 else 'average'
        shown = on_grid(scene, grid, overviews, coarseness, resampling)
        read = coarseness / (1 if shown.overview is None else overviews[shown.overview])
        width, height = np.clip(int(_MOST_READ / read), 1, shown.block).tolist()
        shown = replace(shown, block=(width, height), blends_no_nodata=True)
    place = grid.width, grid.height, grid.transform[:6]
    version = fingerprint(scene.version, place, grid.crs)
    return replace(shown, id=fingerprint(scene.id, place), version=version, view=None)


def rescaled(scene: Scene, grid: Grid) -> Scene:
    """For a grid that the scene fills: black need not become nodata, and so holes in a map."""
    return replace(resampled(scene, grid), nodata=scene.nodata)
