"""GeoParquet 1.1. pyarrow is optional, so only a run that needs this module imports it."""

import json
from pathlib import Path

import pyarrow as pa
import shapely
from pyarrow import parquet
from pyproj import CRS

from .table import Table


def write_parquet(path: Path, table: Table) -> None:
    crs = CRS(table.crs).to_json_dict() if table.crs else None
    kinds = ['Point'] if table.points else sorted({'Polygon', table.geometry_type})
    column = dict(encoding='WKB', geometry_types=kinds, crs=crs)
    geo = dict(version='1.1.0', primary_column='geometry', columns=dict(geometry=column))
    types = {
        name: pa.string() if name in ('class', 'scene') else pa.float64()
        for name in table.schema.fields
    }
    schema = pa.schema(dict(types, geometry=pa.binary()), dict(geo=json.dumps(geo)))
    with path.open('wb') as file, parquet.ParquetWriter(file, schema) as writer:
        for rows in table.batches():
            columns = [*rows.columns(table.schema), shapely.to_wkb(rows.shapes)]
            writer.write_table(pa.table(columns, schema=schema))
