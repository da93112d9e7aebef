"""Reads label files into geometries with class names."""

import json
import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

import numpy as np
import pyogrio
import shapely
from pycocotools import mask as coco_mask
from pyogrio.errors import DataLayerError, DataSourceError

from .geometry import apply_affine, footprint, mask_outline, polygonal, reproject, whereabouts
from .scene import Scene
from .scene_list import file_name


@dataclass
class Labels:
    geometries: np.ndarray
    names: np.ndarray | None  # None if the labels have no class.
    crowd: np.ndarray
    boxes: np.ndarray | None = None  # COCO states boxes apart from outlines.


def _class_name(value: object) -> str:
    # A column of whole numbers with a gap in it is read as floats.
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return f'{value:.0f}' if whole else str(value).strip()


@dataclass
class VectorFile:
    """GeoJSON, GeoPackage, Shapefile, or whatever else OGR reads."""

    path: str
    labels: Labels
    crs: str | None
    flaws: Counter
    _trees: dict[str | None, shapely.STRtree] = field(default_factory=dict)

    def whereabouts(self) -> str:
        return whereabouts(self.labels.geometries, self.crs)

    def near(self, scene: Scene, margin: float) -> Labels:
        """The labels within ``margin`` pixels of a scene, in its pixels."""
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


def _read_vector(
    path: str, label_field: str | None, need_field: bool, crs: str | None, layer: str | None
) -> VectorFile:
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
    names = np.array([_class_name(v) for v in values[0]], object)[origins] if values else None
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


class CocoFile:
    """COCO JSON, in the pixels that the scenes' files store."""

    def __init__(self, path: str, content: dict) -> None:
        self.path = path
        names = {
            category['id']: _class_name(category['name']) for category in content['categories']
        }
        annotations = [a for a in content['annotations'] if _is_box(a['bbox'])]
        self.flaws = Counter(unusable=len(content['annotations']) - len(annotations))
        corners = np.array([a['bbox'] for a in annotations], float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        boxes = shapely.box(*corners.T)
        outlines = np.array([_coco_outline(a.get('segmentation')) for a in annotations], object)
        self.labels = Labels(
            np.where(shapely.area(outlines) > 0, outlines, boxes),
            np.array([names[a['category_id']] for a in annotations], object),
            np.array([a.get('iscrowd', 0) or a.get('ignore', 0) for a in annotations], bool),
            boxes,
        )
        self._rows = defaultdict(list)
        for row, annotation in enumerate(annotations):
            self._rows[annotation['image_id']].append(row)
        self._images = defaultdict(list)
        for image in content['images']:
            name = PurePosixPath(image['file_name'].replace('\\', '/'))
            self._images[name.stem].append((name, image))

    def whereabouts(self) -> str:
        return f'for images named like {sorted(self._images)[:3]}'

    def near(self, scene: Scene, margin: float) -> Labels:
        image = self._image(scene)
        rows = np.array(self._rows[image['id']] if image else [], int)
        labels = self.labels
        assert labels.names is not None and labels.boxes is not None
        outlines, boxes = labels.geometries[rows], labels.boxes[rows]
        if scene.warped:
            outlines = apply_affine(outlines, scene.native.transform)
            outlines = reproject(outlines, scene.native.crs, scene.grid.crs)
            outlines = boxes = apply_affine(outlines, ~scene.grid.transform)
        return Labels(outlines, labels.names[rows], labels.crowd[rows], boxes)

    def _image(self, scene: Scene) -> dict | None:
        path = file_name(scene.path)
        found = self._images.get(path.stem, [])
        if len(found) > 1:
            found = [(n, image) for n, image in found if path.parts[-len(n.parts) :] == n.parts]
            if len(found) != 1:
                raise ValueError(
                    f'{self.path} has several images named {path.stem!r}: make the file_name of '
                    f'exactly one of them end as {scene.path} does'
                )
        if not found:
            return None
        image, actual = found[0][1], (scene.native.width, scene.native.height)
        stated = (image.get('width') or actual[0], image.get('height') or actual[1])
        if stated != actual:
            raise ValueError(
                f'{self.path} labels {path.name} at {stated} pixels, but {scene.path} has '
                f"{actual}: COCO labels must be in the scene's own pixels"
            )
        return image


def _is_box(bbox: list) -> bool:
    x, y, width, height = (math.nan if value is None else float(value) for value in bbox)
    return width > 0 and height > 0 and math.isfinite(x + y + width + height)


def _coco_outline(segmentation: list | dict | None) -> shapely.Geometry | None:
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        if isinstance(segmentation['counts'], list):
            segmentation = coco_mask.frPyObjects(segmentation, *segmentation['size'])
        return mask_outline(coco_mask.decode(segmentation))
    rings = [np.reshape(ring, (-1, 2)) for ring in segmentation if len(ring) >= 6]
    return shapely.union_all(polygonal(np.array([shapely.Polygon(ring) for ring in rings], object)))


def read_labels(
    path: str, label_field: str | None, need_field: bool, crs: str | None, layer: str | None
) -> VectorFile | CocoFile:
    try:
        return _read_vector(path, label_field, need_field, crs, layer)
    except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
        problem = str(error).partition('; It might help')[0]
    if path.lower().endswith('json'):
        try:
            content = json.loads(Path(path).read_bytes())
            if 'annotations' in content:
                return CocoFile(path, content)
        except KeyError as error:
            problem = f'as COCO JSON, it lacks the key or id {error}'
        except (ValueError, TypeError) as error:
            problem = str(error)
    raise ValueError(
        f'{path} cannot be read as labels ({problem}): '
        'save it as UTF-8 GeoJSON, GeoPackage, Shapefile or COCO JSON'
    )
