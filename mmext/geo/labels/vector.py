"""Labels on a map: GeoJSON, GeoPackage, Shapefile, or whatever else OGR reads."""

import json
import os
import re
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import BinaryIO

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyogrio.util import vsi_path
from rasterio.errors import RasterioIOError

from mmext.core.options import option
from mmext.core.tokens import without_queries
from mmext.geo.io.geometry import (
    AS_A_GIS_SHOWS,
    apply_affine,
    footprint,
    onto_grid,
    passes_antimeridian,
    polygonal,
    whereabouts,
)
from mmext.geo.io.grid import is_in_degrees
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import file_name, for_gdal, is_url, public_name
from mmext.geo.io.truncation import refuse_short
from mmext.geo.io.vsi_files import with_file

from .in_pixels import PixelFile
from .label_file import MAP_FIELDS, PIXELS, LabelFile, LabelOptions, Labels, OtherFormat, class_name

_TAIL_BYTES = 1 << 16


class SeveralLayers(ValueError):
    def __init__(self, file: str, layers: list[str]) -> None:
        super().__init__(f'{file} has the layers {layers}: choose one with {option("label_layer")}')
        self.layers = layers


@dataclass
class VectorFile:
    path: str
    labels: Labels
    crs: str | None
    flaws: Counter
    warnings: Sequence[str] = ()
    remedy: str = f"if the labels' CRS is wrong, state the right one as {option('label_crs')}"
    unlisted: frozenset[str] = frozenset()
    _trees: dict[tuple, shapely.STRtree] = field(default_factory=dict)

    def whereabouts(self) -> str:
        return whereabouts(self.labels.geometries, self.crs)

    @cached_property
    def _seems_in_degrees(self) -> bool:
        """The CRS does not tell: GeoJSON and GIS tools also give a CRS to labels in pixels."""
        shapes = self.labels.geometries
        places = shapely.get_coordinates(shapes)
        if not (self.crs and is_in_degrees(self.crs) and len(places)):
            return False
        if (abs(places) > (360, 90)).any() or (places * 4 == (places * 4).round()).all():
            return False
        is_table = file_name(self.path).suffix.lower() in ('.csv', '.tsv')
        areas = shapely.area(shapes)
        return is_table or bool(0 < areas.max() < 1 or np.ptp(places, axis=0).max() < 1)

    def near(self, scene: Scene, margin: float) -> Labels:
        grid, name = scene.grid, public_name(self.path)
        if self.crs is None and grid.crs is not None:
            raise ValueError(
                f'{name} has no CRS, but {scene.name} has one: restore the .prj file, or '
                f"state the labels' CRS as in {option('label_crs')}='EPSG:4326'"
            )
        if self.crs and scene.unplaced:
            raise ValueError(
                f'{name} cannot be placed: {scene.name} {scene.unplaced}. If the labels are in its '
                f"pixels, set {option('label_crs')}='pixels'"
            )
        if grid.is_plain and self._seems_in_degrees:
            raise ValueError(
                f'{name} has longitudes and latitudes, but {scene.name} has no CRS: georeference '
                f"it. If they are its pixels, set {option('label_crs')}='pixels'"
            )
        longitude_zone = passes_antimeridian(grid) and round(sum(grid.bounds[::2]) / 20)
        key = grid.crs, grid.is_plain, longitude_zone
        if key not in self._trees:
            try:
                placed = onto_grid(self.labels.geometries, self.crs, grid)
                placed = _as_pixels(placed) if grid.is_plain else placed
            except ValueError as error:
                raise ValueError(
                    f'{name} cannot be placed on {scene.name}: {error}. If both have the same '
                    f"coordinates, give the scene's CRS as {option('label_crs')}."
                ) from None
            self._trees[key] = shapely.STRtree(np.where(_finite(placed), placed, np.array(None)))
        tree = self._trees[key]
        found = np.sort(tree.query(footprint(grid, margin)[0]))
        in_pixels = apply_affine(tree.geometries[found], ~grid.transform)
        return replace(self.labels.take(found), geometries=in_pixels)


def _as_pixels(shapes: np.ndarray) -> np.ndarray:
    is_below = np.nanmedian([*shapely.bounds(shapes)[:, 1::2].sum(axis=1), 0]) < 0
    return apply_affine(shapes, AS_A_GIS_SHOWS) if is_below else shapes


def read_vector(path: str, options: LabelOptions) -> LabelFile:
    refuse_cut_labels(path)
    try:
        with _warning_without_tokens():
            return _read(path, options)
    # pyogrio raises IndexError for a file with fewer features than it states.
    except (DataSourceError, DataLayerError, UnicodeDecodeError, IndexError) as error:
        raise OtherFormat(str(error).partition('; It might help')[0]) from None


@contextmanager
def _warning_without_tokens() -> Iterator[None]:
    """pyogrio turns GDAL's warnings, which name whole URLs, into Python's."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            yield
    finally:
        for warning in caught:
            warnings.warn(without_queries(str(warning.message)), warning.category, stacklevel=1)


def for_ogr(path: str) -> str:
    """pyogrio takes a ! in a path for the end of an archive's name, and drops all after a ;."""
    path = for_gdal(path)
    if is_url(path) or not set(path) & set('!;?'):
        return path
    is_archive = vsi_path('a' + ''.join(file_name(path).suffixes[-2:])).startswith('/vsizip')
    return f'/vsizip/{path}' if is_archive else f'/vsisubfile/0,{path}'


def _read(given: str, options: LabelOptions) -> LabelFile:
    label_field, layer = options.field, options.layer
    path, name = for_ogr(given), public_name(given)
    is_json = file_name(given).name.lower().endswith('json')  # Listing layers would parse it again.
    if layer is None and not is_json:
        layers = [layer for layer, geometry_type in pyogrio.list_layers(path) if geometry_type]
        if len(layers) > 1:
            raise SeveralLayers(name, layers)
        layer = layers[0] if layers else None
    columns = [*filter(None, [label_field]), *MAP_FIELDS]
    meta, _, wkb, values = pyogrio.raw.read(path, layer=layer, columns=columns, force_2d=True)
    if is_json and wkb is not None and (mended := _with_every_entry(given, wkb)):
        meta, _, wkb, values = pyogrio.raw.read(mended, columns=columns, force_2d=True)
    if wkb is None:
        raise ValueError(f'{name} has no geometries: give a file of points or polygons')
    if file_name(given).suffix.lower() == '.fgb':
        stated = pyogrio.read_info(path, layer=layer)['features']
        if len(wkb) < stated:
            raise OSError(f'{name} is cut short, at {len(wkb)} of {stated} features: copy it again')
    fields = dict(zip(meta['fields'], values, strict=True))
    if len(wkb) and label_field not in fields and (label_field is not None or options.need_field):
        check_field(name, pyogrio.read_info(path, layer=layer)['fields'].tolist(), options)
    with np.errstate(invalid='ignore'):
        geometries = shapely.from_wkb(wkb, on_invalid='ignore')
    return of_shapes(given, geometries, fields, meta['crs'], options)


def check_field(name: str, fields: list[str], options: LabelOptions) -> None:
    if options.field in fields or not (options.field or options.need_field):
        return
    problem = f'has no field {options.field!r}' if options.field else 'must tell classes apart'
    remedy = f'set {option("label_field")} to one of its fields, {fields}'
    if not fields:
        remedy = (
            f'it has no fields at all, so add one, or give one class and no {option("label_field")}'
        )
    raise ValueError(f'{name} {problem}: {remedy}')


def of_shapes(
    path: str, shapes: np.ndarray, fields: Mapping, crs: str | None, options: LabelOptions
) -> LabelFile:
    """``shapes`` may be of any kind, or None. ``crs`` is the file's own."""
    labels, rows, flaws = usable_labels(shapes, fields.get(options.field))
    if set(fields) >= set(MAP_FIELDS):
        labels.origins = np.array(list(map(class_name, fields['scene'])), object)[rows]
    if options.crs != PIXELS:
        return VectorFile(path, labels, options.crs or crs, flaws)
    labels = replace(labels, geometries=_as_pixels(labels.geometries))
    file = PixelFile(path, labels, options.scenes)
    file.flaws.update(flaws)
    return file


def _finite(geometries: np.ndarray) -> np.ndarray:
    """Checks every vertex, since a shape's bounds skip those that are NaN."""
    vertices, owners = shapely.get_coordinates(geometries, return_index=True)
    finite = shapely.get_num_coordinates(geometries) > 0
    finite[owners[~np.isfinite(vertices).all(axis=1)]] = False
    return finite


def usable_labels(
    geometries: np.ndarray, names: Sequence | None
) -> tuple[Labels, np.ndarray, Counter]:
    """Points and valid areas, the feature that each came from, and a count of the flaws."""
    kind, types = shapely.GeometryType, shapely.get_type_id(geometries)
    finite = _finite(geometries)
    geometries[~finite] = None
    is_point = finite & np.isin(types, (kind.POINT, kind.MULTIPOINT))
    invalid = finite & ~is_point & ~shapely.is_valid(geometries)
    mend = invalid | (finite & (types == kind.GEOMETRYCOLLECTION))
    geometries[mend] = polygonal(geometries[mend])
    is_area = finite & (shapely.area(geometries) > 0)

    points, point_origins = shapely.get_parts(geometries[is_point], return_index=True)
    origins = np.concatenate([np.flatnonzero(is_area), np.flatnonzero(is_point)[point_origins]])
    order = np.argsort(origins, kind='stable')
    flaws = Counter(
        unusable=int((~is_point & ~is_area).sum()), repaired=int((invalid & is_area).sum())
    )
    shapes, origins = np.concatenate([geometries[is_area], points])[order], origins[order]
    classes = None if names is None else np.array(list(map(class_name, names)), object)[origins]
    return Labels(shapes, classes, np.zeros(len(origins), bool)), origins, flaws


def _with_every_entry(path: str, wkb: np.ndarray) -> bytes | None:
    """The GeoJSON with each entry made a feature. None if ``wkb`` already has every geometry."""
    text = with_file(path, lambda file: file.read())
    found = len(wkb) - wkb.tolist().count(None)
    if len(re.findall(rb'"coordinates"\s*:', text)) <= found:  # Far quicker than parsing it.
        return None
    try:
        content = json.loads(text)
        entries = content['features']
    except (ValueError, KeyError, TypeError):  # Such as a lone feature, which GDAL has read.
        return None
    features = [_as_feature(entry) for entry in _flattened(entries)]
    if features == entries:
        return None
    return json.dumps(dict(content, features=features)).encode()


def _flattened(entries: list) -> list[dict]:
    """Joining two files by hand leaves one collection inside the other."""
    parts = (
        _flattened(entry['features']) if isinstance(entry.get('features'), list) else [entry]
        for entry in entries
        if isinstance(entry, dict)
    )
    return [entry for part in parts for entry in part]


def _as_feature(entry: dict) -> dict:
    if 'geometry' not in entry and {'coordinates', 'geometries'} & set(entry):
        return dict(type='Feature', geometry=entry, properties=entry.get('properties'))
    return dict(entry, type='Feature')


def refuse_cut_labels(path: str) -> None:
    suffix = file_name(path).suffix
    if suffix.lower() == '.shp':
        for part in ('shp', 'shx', 'dbf'):
            part = part.upper() if suffix.isupper() else part
            sibling = re.sub(rf'\{suffix}(?=\?|$)', f'.{part}', path)
            with suppress(FileNotFoundError, RasterioIOError):  # OGR reports a missing part.
                with_file(sibling, partial(refuse_short, path=sibling))
    elif suffix.lower() in ('.gpkg', '.sqlite'):
        with suppress(RasterioIOError):
            with_file(path, partial(refuse_short, path=path))
    elif suffix.lower() in ('.geojsonl', '.geojsons'):
        with_file(path, partial(_check_last_line, path=path))


def _check_last_line(file: BinaryIO, path: str) -> None:
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - _TAIL_BYTES))
    if not file.read().rstrip(b' \t\r').endswith(b'\n'):
        file.seek(0)
        try:
            json.loads(re.split(rb'[\n\x1e]', file.read())[-1])
        except ValueError:
            raise OSError(
                f'{public_name(path)} is cut short in its last line: copy it again'
            ) from None
