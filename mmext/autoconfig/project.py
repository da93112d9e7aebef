"""Looks at a project's data, and chooses the task that decides on its config."""

import glob
import os
from dataclasses import dataclass
from importlib import import_module

import numpy as np
import shapely

from mmext.core.errors import naming_missing_packages
from mmext.geo.io.find_scenes import find_scenes
from mmext.geo.io.geometry import polygonal, whole
from mmext.geo.io.scene_names import FilePattern
from mmext.geo.labels.aoi import surveyed_areas
from mmext.geo.labels.raster_matching import is_label_raster

from .base_model import Base
from .cover_recipe import ALL, for_polygons, for_raster
from .detection_recipe import for_objects
from .imagery import Imagery
from .label_stats import Targets
from .recipe import Brief, InitOptions, Recipe

# Polygons cover the ground if they fill this much of their hull, and that this much of the scenes.
_FILLED, _SPREAD = 0.8, 0.2


@dataclass
class Project:
    request: InitOptions
    imagery: Imagery
    recipe: Recipe

    @classmethod
    def survey(cls, request: InitOptions) -> 'Project':
        given = Base.given(request.model) if request.model else None  # First, as it is quick.
        task = request.task
        if given:
            task = 'segment' if given.segments else 'boxes'
            if request.task not in (None, task):
                raise ValueError(
                    f'--model {request.model} is for --task {task}, not {request.task}: leave one out'
                )
        imagery = Imagery.survey(request.scenes, request.labels, request.bands, request.resolution)
        surveyed, warnings = None, list[str]()
        if request.aoi:
            aoi = FilePattern.under('', request.aoi)
            surveyed, warnings = surveyed_areas(aoi, imagery.scenes, request.label_crs)
        recipe = _recipe(Brief(request, imagery, surveyed, given), task)
        recipe.facts = imagery.facts | recipe.facts
        recipe.notes = imagery.notes + warnings + recipe.notes
        return cls(request, imagery, recipe)

    @property
    def scenes(self) -> str | list[str]:
        """The scenes as they were given, but with a wildcard again where the shell expanded one."""
        entries = self.request.scenes
        if len(entries) > 1 and [scene.path for scene in self.imagery.scenes] == entries:
            for pattern in _patterns(entries):
                if glob.glob(pattern) and sorted(find_scenes(pattern)) == sorted(entries):
                    return pattern
        return entries if len(entries) > 1 else entries[0]


def _patterns(paths: list[str]) -> list[str]:
    """Globs with a wildcard for each name or folder in which the paths differ."""
    parts = [path.split('/') for path in paths]
    if len(set(map(len, parts))) > 1:
        return []
    *folders, _ = (names[0] if len(set(names)) == 1 else '*' for names in zip(*parts, strict=True))
    ending = os.path.commonprefix([path[::-1] for path in paths])[::-1].rpartition('/')[2]
    suffix = os.path.splitext(ending)[1] or ending
    return ['/'.join([*folders, '*' + end]) for end in (suffix, ending) if suffix[:1] == '.']


def _recipe(brief: Brief, task: str | None) -> Recipe:
    request = brief.request
    if any(map(is_label_raster, request.labels)):
        if task == 'boxes':
            raise ValueError(
                f'{request.labels[0]} is a raster of classes, which has no boxes: leave out --task '
                "and a detector's --model, or give polygons"
            )
        _require('mmseg', 'a label raster')
        return for_raster(brief)

    scenes = brief.imagery.scenes
    targets = Targets.survey(request.labels, scenes, request.label_options, request.point_size)
    cover = _cover(brief, targets)
    covering = f'The polygons cover {cover:.0%} of the ground among them'
    # Polygons of one class with gaps between them may well be objects that stand close.
    is_land_cover = cover > ALL or (cover and len(targets.classes) > 1)
    if task == 'segment' or (task is None and (is_land_cover or request.unlabelled)):
        _require('mmseg', '--task segment' if task or not cover else f'{covering}, and land cover')
        recipe = for_polygons(brief, targets, cover)
        if task is None and cover:
            recipe.notes.append(
                f'{covering}, so the model gives each pixel a class. For a box around each '
                'polygon instead, give --task boxes.'
            )
        return recipe

    if request.unlabelled:
        raise ValueError('--unlabelled is for --task segment. A detector learns only within --aoi.')
    _require('mmdet', 'a detector')
    recipe = for_objects(brief, targets)
    if cover:
        recipe.notes.append(
            f'{covering}, as land cover does, and boxes suit that badly. For a class for each '
            "pixel, give --task segment, without a detector's --model."
        )
    return recipe


def _require(toolbox: str, user: str) -> None:
    with naming_missing_packages(user):
        import_module(toolbox)


def _cover(brief: Brief, targets: Targets) -> float:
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
