"""The surveyed area (aoi). Outside it, a missing label does not mean that there is no object."""

from dataclasses import replace

import numpy as np
import shapely

from mmext.geo.io.geometry import NOWHERE, footprint, polygonal, whereabouts, whole
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute, file_name, public_name
from mmext.geo.io.vsi_files import exists
from mmext.geo.targets.boxes import centres

from .label_file import PIXELS, LabelOptions, OtherFormat
from .label_source import Objects
from .vector import SeveralLayers, VectorFile, read_vector


class OutsideAoi(ValueError):
    """No scene shows any of the area."""


class MissingAoi(FileNotFoundError):
    """No scene has an aoi file."""


def surveyed_areas(
    aoi: FilePattern, scenes: list[Scene], label_crs: str | None = None
) -> tuple[list[shapely.Geometry], list[str]]:
    """Each scene's area in its pixels, and warnings. ``label_crs`` is for a file without a CRS."""
    areas, missing, file = [], [], None
    for scene in scenes:
        path = aoi.for_scene(scene.path)
        if file is None or file.path != path:
            if not exists(path):
                missing.append(public_name(absolute(path)))
                areas.append(NOWHERE)
                continue
            file, example = _read(path, label_crs), scene
        if file.crs is None and scene.grid.crs is not None:
            raise ValueError(
                f'the aoi {public_name(path)} has no CRS, but {scene.name} has one: restore its '
                '.prj file, or save it with its CRS'
            )
        shapes = shapely.transform(file.near(scene, 0).geometries, lambda xy: xy.round(4))
        areas.append(polygonal(shapely.union_all(polygonal(shapes)) & whole(scene.grid)))
    if file is None:
        raise MissingAoi(f'there is no aoi file at {missing[0]}: correct the path')
    if all(area.is_empty for area in areas):
        raise OutsideAoi(
            f'the aoi {public_name(file.path)} meets no scene (it is {file.whereabouts()}; '
            f'{file_name(example.path).name} is '
            f'{whereabouts(footprint(example.grid), example.grid.crs)}): check its CRS'
        )
    warning = f'{len(missing)} scenes are left out, since they have no aoi file, such as '
    return areas, [warning + path for path in missing[:1]]


def _read(path: str, label_crs: str | None) -> VectorFile:
    name = public_name(path)
    try:
        file = read_vector(path, LabelOptions(None, False, None, None))
    except OtherFormat as error:
        raise ValueError(
            f'the aoi {name} cannot be read ({error}): save it as GeoJSON or GeoPackage'
        ) from None
    except SeveralLayers as error:
        raise ValueError(
            f'the aoi {name} has the layers {error.layers}: save the area on its own'
        ) from None
    except ValueError as error:
        raise ValueError(f'the aoi {error}') from None
    shapes = file.labels.geometries
    if file.flaws['unusable'] or not len(shapes) or not shapely.area(shapes).all():
        raise ValueError(
            f'the aoi {name} must hold only polygons, and has points, lines, empty shapes or '
            'nothing: draw the surveyed area as polygons'
        )
    assert isinstance(file, VectorFile)
    file.crs = file.crs or (None if label_crs == PIXELS else label_crs)
    return file


def within(objects: Objects, area: shapely.Geometry, min_visible: float, cut: bool) -> Objects:
    """The objects that reach into ``area``.

    Args:
        cut: Cut them at its edge, as for training. Otherwise they stay whole, and are ignored if
            their centre lies outside.
    """
    shapely.prepare(area)
    has_outline = shapely.is_geometry(objects.outlines)
    shapes = np.where(has_outline, objects.outlines, shapely.box(*objects.boxes.T))
    keep = shapely.intersects(area, shapes)
    if not cut:
        counted = shapely.intersects_xy(area, *centres(objects.boxes).T)
        return replace(objects, crowd=objects.crowd | ~counted).take(keep | counted)
    boxes, outlines, crowd = objects.boxes.copy(), objects.outlines.copy(), objects.crowd.copy()
    for row in np.flatnonzero(keep & ~shapely.covers(area, shapes)):
        shape: shapely.Geometry = polygonal(shapes[row])
        nearby = polygonal(shapely.clip_by_rect(area, *shape.buffer(1).bounds))
        part: shapely.Geometry = polygonal(shape & nearby)
        keep[row] = part.area > 0
        boxes[row], outlines[row] = part.bounds, part
        crowd[row] |= part.area < min_visible * shape.area
    return replace(objects, boxes=boxes, outlines=outlines, crowd=crowd).take(keep)
