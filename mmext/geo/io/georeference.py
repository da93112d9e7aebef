"""Where a scene's stored pixels lie, or why no transform can say that."""

import os
import sys

import numpy as np
from rasterio import Affine
from rasterio.io import DatasetReader
from rasterio.transform import from_gcps

from .grid import Grid
from .vsi_files import open_file

_MOST_ERROR = 2  # Pixels between a control point and where the transform puts it.


def stored_grid(name: str, raster: DatasetReader) -> tuple[Grid, str]:
    """The text follows the scene's name in an error. It is empty unless the grid has lost its place."""
    transform, crs, unplaced = raster.transform, raster.crs, ''
    if raster.driver == 'PNM':
        try:
            open_file(os.path.splitext(raster.files[0])[0] + '.wld').close()
        except OSError:  # Without a world file, GDAL leaves the transform uninitialised.
            transform = Affine.identity()
    if transform.is_identity:
        points, points_crs = raster.gcps
        if len(points) >= 3:
            transform, crs = from_gcps(points), points_crs
            if (error := _error(transform, points)) > _MOST_ERROR:
                unplaced = _advice(
                    f'control points that are up to {error:,.0f} px off any grid', '-tps'
                )
        elif raster.tags(ns='RPC'):
            unplaced = _advice('RPCs, which need the terrain', '-rpc -to RPC_DEM=DEM.tif')
        elif raster.tags(ns='GEOLOCATION'):
            unplaced = _advice('arrays of coordinates', '-geoloc')
    if unplaced:
        transform, crs = Affine.identity(), None
    if transform.determinant == 0 or not np.isfinite(transform).all():
        raise ValueError(
            f'{name} has the transform {tuple(transform)[:6]}, whose pixels have no size or no '
            'place: georeference it again'
        )
    wkt = sys.intern(crs.to_wkt()) if crs else None
    return Grid(raster.width, raster.height, transform, wkt), unplaced


def _error(transform: Affine, points: list) -> float:
    if not transform.determinant:
        return 0
    return max(
        float(np.hypot(*np.subtract(~transform * (p.x, p.y), (p.col, p.row)))) for p in points
    )


def _advice(cause: str, flags: str) -> str:
    return f'is placed by {cause}: rectify it, as with `gdalwarp {flags} SCENE rectified.tif`'
