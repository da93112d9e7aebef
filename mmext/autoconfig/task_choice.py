"""Chooses the task from the shapes that were labelled."""

from importlib.util import find_spec

import numpy as np
import shapely

from mmext.geo.io.geometry import polygonal, whole
from mmext.geo.targets.rotation import rectangles

from .base_model import Task
from .label_stats import Targets
from .recipe import Brief

# Polygons cover the ground if they fill this much of their hull, and that this much of the scenes.
_FILLED, _SPREAD = 0.8, 0.2
_MANY, _MOST, _NEARLY_ALL = 0.1, 0.9, 0.98  # Shares of the labels.
_UPRIGHT_FILL = 0.9  # A box that was drawn in another CRS is turned by a degree or two.
_ROTATED_FILL = 0.8  # DOTA's corners were clicked one by one.
_SAMPLE = 5000


def for_shapes(targets: Targets) -> tuple[Task, str]:
    """A task for objects, and the reason for it."""
    shapes = np.concatenate([part.outlines[~part.crowd] for part in targets.objects])
    if (points := 1 - shapely.is_geometry(shapes).mean()) > _MANY:
        return 'boxes', f'{points:.0%} of the labels are points'
    shapes = shapes[shapely.is_geometry(shapes)][:: len(shapes) // _SAMPLE + 1]
    areas = shapely.area(shapes)
    if (
        upright := (areas >= _UPRIGHT_FILL * shapely.area(shapely.envelope(shapes))).mean()
    ) >= _MOST:
        return 'boxes', f'{upright:.0%} of the labels are upright boxes'
    has_four = shapely.get_num_coordinates(shapely.simplify(shapes, 0.01)) == 5
    rotated = (has_four & (areas >= _ROTATED_FILL * shapely.area(rectangles(shapes)))).mean()
    if rotated < _NEARLY_ALL:
        return (
            'outlines',
            f'{1 - upright:.0%} of the labels are not upright boxes, and {1 - rotated:.0%} no boxes at all',
        )
    if not find_spec('mmrotate'):
        return 'outlines', 'the labels are rotated boxes, but --task rotated needs mmrotate'
    return 'rotated', f'{rotated:.0%} of the labels are boxes, and {1 - upright:.0%} are turned'


def cover_of(brief: Brief, targets: Targets) -> float:
    """The share of their hulls that the polygons fill if they cover the ground, and otherwise 0."""
    scenes, filled, hulls, grounds = brief.imagery.scenes, 0.0, 0.0, 0.0
    for number, (scene, objects) in enumerate(zip(scenes, targets.objects, strict=True)):
        ground = brief.surveyed[number] if brief.surveyed else whole(scene.grid)
        outlines = objects.outlines[shapely.is_geometry(objects.outlines)]
        if not len(outlines):
            continue
        hull = shapely.geometrycollections(outlines).convex_hull & ground
        hulls, grounds = hulls + hull.area, grounds + ground.area
        areas = shapely.area(outlines)
        # A photograph's subject may fill it, in a box.
        if scene.grid.is_plain and np.allclose(areas, shapely.area(shapely.envelope(outlines))):
            continue
        if areas.sum() < _FILLED * hull.area:  # Which saves the union of a town's buildings.
            filled += areas.sum()
        else:
            filled += (shapely.union_all(polygonal(outlines)) & ground).area
    return filled / hulls if filled > _FILLED * hulls > _FILLED * _SPREAD * grounds else 0
