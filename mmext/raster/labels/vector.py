"""Labels on a map: GeoJSON, GeoPackage, Shapefile, or whatever else OGR reads."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError
from pyogrio.util import vsi_path

from mmext.core.tokens import without_queries
from mmext.raster.scenes.geometry import (
    apply_affine,
    footprint,
    onto_grid,
    passes_antimeridian,
    polygonal,
    whereabouts,
)
from mmext.raster.scenes.names import file_name, for_gdal, is_url, public_name
from mmext.raster.scenes.scene import Scene

from .label_file import LabelOptions, Labels, OtherFormat, class_name
from .wholeness import refuse_cut_labels


@dataclass
class VectorFile:
    path: str
    labels: Labels
    crs: str | None
    flaws: Counter
    doubts: Sequence[str] = ()
    remedy: str = "if the labels' CRS is wrong, state the right one as label_crs"
    _trees: dict[tuple, shapely.STRtree] = field(default_factory=dict)

    def whereabouts(self) -> str:
        return whereabouts(self.labels.geometries, self.crs)

    def near(self, scene: Scene, margin: float) -> Labels:
        grid, name = scene.grid, public_name(self.path)
        if self.crs is None and grid.crs is not None:
            raise ValueError(
                f'{name} has no CRS, but {scene.name} has one: restore the .prj file, or '
                "state the labels' CRS as in label_crs='EPSG:4326'"
            )
        key = grid.crs, passes_antimeridian(grid) and round(sum(grid.bounds[::2]) / 20)
        if key not in self._trees:
            try:
                placed = onto_grid(self.labels.geometries, self.crs, grid)
            except ValueError as error:
                raise ValueError(
                    f'{name} cannot be placed on {scene.name}: {error}. If both have the same '
                    "coordinates, give the scene's CRS as label_crs."
                ) from None
            self._trees[key] = shapely.STRtree(np.where(_finite(placed), placed, np.array(None)))
        tree = self._trees[key]
        found = np.sort(tree.query(footprint(grid, margin)[0]))
        in_pixels = apply_affine(tree.geometries[found], ~grid.transform)
        return replace(self.labels.take(found), geometries=in_pixels)


def read_vector(path: str, options: LabelOptions) -> VectorFile:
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
        with warnings.catch_warnings(record=True) as heard:
            yield
    finally:
        for warning in heard:
            warnings.warn(without_queries(str(warning.message)), warning.category, stacklevel=1)


def _for_ogr(path: str) -> str:
    """pyogrio takes a ! in any path for the end of an archive's name, and drops what follows a ;."""
    path = for_gdal(path)
    if is_url(path) or not set(path) & set('!;?'):
        return path
    is_archive = vsi_path('a' + ''.join(file_name(path).suffixes[-2:])).startswith('/vsizip')
    return f'/vsizip/{path}' if is_archive else f'/vsisubfile/0,{path}'


def _read(given: str, options: LabelOptions) -> VectorFile:
    label_field, need_field, crs, layer, *_ = options
    path, name = _for_ogr(given), public_name(given)
    is_json = file_name(given).name.lower().endswith('json')  # Each look would parse it once more.
    if layer is None and not is_json:
        layers = [layer for layer, geometry_type in pyogrio.list_layers(path) if geometry_type]
        if len(layers) > 1:
            raise ValueError(f'{name} has the layers {layers}: choose one with label_layer')
        layer = layers[0] if layers else None
    columns = [] if label_field is None else [label_field]
    meta, _, wkb, values = pyogrio.raw.read(path, layer=layer, columns=columns, force_2d=True)
    if wkb is None:
        raise ValueError(f'{name} has no geometries: give a file of points or polygons')
    if file_name(given).suffix.lower() == '.fgb':
        stated = pyogrio.read_info(path, layer=layer)['features']
        if len(wkb) < stated:
            raise OSError(f'{name} is cut short, at {len(wkb)} of {stated} features: copy it again')
    if len(wkb) and not len(values) and (label_field is not None or need_field):
        problem = f'has no field {label_field!r}' if label_field else 'must tell classes apart'
        fields = pyogrio.read_info(path, layer=layer)['fields'].tolist()
        remedy = f'set label_field to one of its fields, {fields}'
        if not fields:
            remedy = 'it has no fields at all, so add one, or give one class and no label_field'
        raise ValueError(f'{name} {problem}: {remedy}')

    with np.errstate(invalid='ignore'):
        geometries = shapely.from_wkb(wkb, on_invalid='ignore')
    geometries, origins, flaws = _usable(geometries)
    names = np.array([class_name(v) for v in values[0]], object)[origins] if values else None
    labels = Labels(geometries, names, np.zeros(len(origins), bool))
    return VectorFile(given, labels, crs or meta['crs'], flaws)


def _finite(geometries: np.ndarray) -> np.ndarray:
    """Bounds would not tell: they pass over a vertex that is NaN."""
    vertices, owners = shapely.get_coordinates(geometries, return_index=True)
    finite = shapely.get_num_coordinates(geometries) > 0
    finite[owners[~np.isfinite(vertices).all(axis=1)]] = False
    return finite


def _usable(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray, Counter]:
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
    return np.concatenate([geometries[is_area], points])[order], origins[order], flaws
