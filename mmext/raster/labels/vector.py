"""Labels on a map: GeoJSON, GeoPackage, Shapefile, or whatever else OGR reads."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pyogrio
import shapely
from pyogrio.errors import DataLayerError, DataSourceError

from mmext.raster.scenes.geometry import (
    apply_affine,
    footprint,
    polygonal,
    reproject,
    whereabouts,
)
from mmext.raster.scenes.scene import Scene

from .label_file import LabelOptions, Labels, OtherFormat, class_name


@dataclass
class VectorFile:
    path: str
    labels: Labels
    crs: str | None
    flaws: Counter
    _trees: dict[str | None, shapely.STRtree] = field(default_factory=dict)

    def whereabouts(self) -> str:
        return whereabouts(self.labels.geometries, self.crs)

    def near(self, scene: Scene, margin: float) -> Labels:
        grid, labels = scene.grid, self.labels
        if self.crs is None and grid.crs is not None:
            raise ValueError(
                f'{self.path} has no CRS, but {scene.path} has one: restore the .prj file, or '
                "state the labels' CRS as in label_crs='EPSG:4326'"
            )
        if grid.crs not in self._trees:
            placed = reproject(labels.geometries, self.crs, grid.crs)
            finite = np.isfinite(shapely.bounds(placed)).all(axis=1)
            self._trees[grid.crs] = shapely.STRtree(np.where(finite, placed, np.array(None)))
        tree = self._trees[grid.crs]
        found = np.sort(tree.query(footprint(grid, margin)[0]))
        return Labels(
            apply_affine(tree.geometries[found], ~grid.transform),
            None if labels.names is None else labels.names[found],
            labels.crowd[found],
        )


def read_vector(path: str, options: LabelOptions) -> VectorFile:
    try:
        return _read(path, options)
    except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
        raise OtherFormat(str(error).partition('; It might help')[0]) from error


def _read(path: str, options: LabelOptions) -> VectorFile:
    label_field, need_field, crs, layer = options
    if layer is None and not path.lower().endswith('json'):  # Listing would parse it once more.
        layers = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
        if len(layers) > 1:
            raise ValueError(f'{path} has the layers {layers}: choose one with label_layer')
        layer = layers[0] if layers else None
    columns = [] if label_field is None else [label_field]
    meta, _, wkb, values = pyogrio.raw.read(path, layer=layer, columns=columns, force_2d=True)
    if wkb is None:
        raise ValueError(f'{path} has no geometries: give a file of points or polygons')
    if len(wkb) and not len(values) and (label_field is not None or need_field):
        problem = f'has no field {label_field!r}' if label_field else 'must tell classes apart'
        fields = pyogrio.read_info(path, layer=layer)['fields'].tolist()
        remedy = f'set label_field to one of its fields, {fields}'
        if not fields:
            remedy = 'it has no fields at all, so add one, or give one class and no label_field'
        raise ValueError(f'{path} {problem}: {remedy}')

    geometries = shapely.from_wkb(wkb, on_invalid='ignore')
    geometries, origins, flaws = _usable(geometries)
    names = np.array([class_name(v) for v in values[0]], object)[origins] if values else None
    labels = Labels(geometries, names, np.zeros(len(origins), bool))
    return VectorFile(path, labels, crs or meta['crs'], flaws)


def _usable(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray, Counter]:
    """Points and valid areas, the feature that each came from, and a count of the flaws."""
    kind, types = shapely.GeometryType, shapely.get_type_id(geometries)
    finite = np.isfinite(shapely.bounds(geometries)).all(axis=1)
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
