"""Labels as GeoParquet. Most builds of GDAL lack its driver."""

import json

import numpy as np
import shapely
from pyproj import CRS

from mmext.core.errors import naming_missing_packages
from mmext.geo.io.geometry import LON_LAT
from mmext.geo.io.scene_names import file_name, public_name
from mmext.geo.io.vsi_files import with_file

from .label_file import MAP_FIELDS, LabelFile, LabelOptions, OtherFormat
from .vector import check_field, of_shapes


def read_geoparquet(path: str, options: LabelOptions) -> LabelFile:
    if file_name(path).suffix.lower() not in ('.parquet', '.geoparquet'):
        raise OtherFormat
    with naming_missing_packages('GeoParquet'):
        from pyarrow import ArrowException, parquet

    name = public_name(path)
    try:
        table = with_file(path, lambda file: parquet.ParquetFile(file).read(use_threads=False))
    except (ArrowException, OSError) as error:
        raise OSError(f'{name} is cut short, or is no Parquet ({error}): copy it again') from None
    geo = json.loads((table.schema.metadata or {}).get(b'geo', '{}'))
    column = geo.get('columns', {}).get(geo.get('primary_column'), {})
    if column.get('encoding') != 'WKB':
        raise ValueError(
            f'{name} has no geometries as WKB: save it as GeoParquet, as with '
            "GeoPandas's to_parquet"
        )
    fields = [field for field in table.column_names if field not in geo['columns']]
    check_field(name, fields, options)
    wkb = np.array(table[geo['primary_column']].to_pylist(), object)
    shapes = shapely.force_2d(shapely.from_wkb(wkb, on_invalid='ignore'))
    crs = column.get('crs', LON_LAT)  # None says that it is unknown.
    values = {key: table[key].to_pylist() for key in (options.field, *MAP_FIELDS) if key in fields}
    return of_shapes(path, shapes, values, crs and CRS.from_user_input(crs).to_wkt(), options)
