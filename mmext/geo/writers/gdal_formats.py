"""GeoPackage, FlatGeobuf and Shapefile."""

import errno
import os
import sqlite3
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from .table import Rows, Table

# A draft that fails is thrown away, and a whole one is flushed once, as it gets its name.
_AS_A_DRAFT = dict(OGR_SQLITE_JOURNAL='OFF', OGR_SQLITE_SYNCHRONOUS='OFF')
_NONE = np.empty(0, object)
_NO_ROWS = Rows(_NONE, _NONE, _NONE, np.empty(0), _NONE, np.empty((0, 3)))
SHAPEFILE_TEXT_BYTES = 254


def other_layers(path: Path, layer: str) -> list[str]:
    """An existing GeoPackage's layers, other than an earlier map and its QGIS styles."""
    with suppress(sqlite3.Error):  # There is no such file, or it is no GeoPackage.
        address = f'{path.absolute().as_uri()}?immutable=1&mode=ro'
        with closing(sqlite3.connect(address, uri=True)) as file:
            names = [name for (name,) in file.execute('SELECT table_name FROM gpkg_contents')]
        return [name for name in names if name not in (layer, 'layer_styles')]
    return []


def write_geopackage(path: Path, table: Table) -> None:
    with _for_gdal(path) as name:
        _append_all(name, table)
        _read_back(name, table)


def write_flatgeobuf(path: Path, table: Table) -> None:
    _streamed(path, table, 'FlatGeobuf', SPATIAL_INDEX='NO')  # GDAL would build that in memory.


def write_shapefile(path: Path, table: Table) -> None:
    _streamed(path, table, 'ESRI Shapefile', ENCODING='UTF-8')
    if max(part.stat().st_size for part in path.parent.glob(f'{path.stem}.*[fp]')) >= 2**31:
        raise ValueError(
            f'the {table.count:,} features are too many for the 2 GiB of a Shapefile: write a .gpkg'
        )


def _streamed(path: Path, table: Table, driver: str, **options: str) -> None:
    """Appending to FlatGeobuf copies the whole file, so this streams from a GeoPackage instead."""
    with _for_gdal(path) as name:
        _append_all(source := f'{name}.gpkg', table, SPATIAL_INDEX='NO')
        with pyogrio.raw.open_arrow(source, batch_size=10_000) as (meta, stream):
            pyogrio.raw.write_arrow(
                stream,
                name,
                layer=table.schema.layer,
                driver=driver,
                geometry_name=meta['geometry_name'],
                geometry_type=table.geometry_type,
                crs=table.crs,
                layer_options=options,
            )
        _read_back(name, table)


def _append_all(name: str, table: Table, **options: str) -> None:
    kind = table.geometry_type
    batches = table.batches()
    for number, rows in enumerate(chain([next(batches, _NO_ROWS)], batches)):
        pyogrio.raw.write(
            name,
            shapely.to_wkb(rows.shapes),
            rows.columns(table.schema),
            table.schema.fields,
            layer=table.schema.layer,
            driver='GPKG',
            geometry_type=kind,
            promote_to_multi=kind == 'MultiPolygon',
            crs=table.crs,
            append=number > 0,
            layer_options=options,
        )


def _read_back(name: str, table: Table) -> None:
    """GDAL does not report every write that fails."""
    count = table.count
    info = pyogrio.read_info(name, force_feature_count=True)
    last = pyogrio.raw.read(name, skip_features=count - 1)[2] if count else ()
    is_indexed = info['driver'] != 'GPKG' or info['capabilities']['fast_spatial_filter']
    if info['features'] != count or len(last) != min(count, 1) or not is_indexed:
        raise DataLayerError('it is not whole')


@contextmanager
def _for_gdal(path: Path) -> Iterator[str]:
    """pyogrio reads a ! or ? in a folder's name as syntax, so use the folder's descriptor."""
    folder = os.open(path.parent, os.O_RDONLY)
    settings = {name: pyogrio.get_gdal_config_option(name) for name in _AS_A_DRAFT}
    try:
        pyogrio.set_gdal_config_options(_AS_A_DRAFT)
        with warnings.catch_warnings():
            warnings.filterwarnings('ignore', "'crs' was not provided")
            yield f'/proc/self/fd/{folder}/{path.name}'
    except (DataLayerError, DataSourceError, IndexError) as error:
        raise OSError(errno.ENOSPC, f'the disk may be full (GDAL: {error})') from error
    finally:
        pyogrio.set_gdal_config_options(settings)
        os.close(folder)
