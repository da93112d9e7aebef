"""Looks at a project's data, and has its task decide on its config."""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib import import_module

from mmext.core.errors import naming_missing_packages
from mmext.geo.io.find_scenes import find_scenes
from mmext.geo.io.geometry import pixel_metres
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute
from mmext.geo.labels.aoi import surveyed_areas
from mmext.geo.labels.class_values import background_of
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.labels.raster_matching import is_label_raster, without_labels

from .base_model import Base, Task
from .bundles import LabelledScenes
from .class_fields import candidates, is_a_map
from .cover_recipe import ALL, for_polygons, for_raster
from .detection_recipe import for_objects
from .held_out import labels_of, without_leaks
from .imagery import Imagery
from .label_stats import Targets, fields_of
from .recipe import Brief, InitOptions, Recipe
from .task_choice import cover_of, for_shapes


@dataclass
class Project:
    brief: Brief
    recipe: Recipe

    @classmethod
    def survey(cls, request: InitOptions) -> 'Project':
        given = _given(request)  # First, as it is quick.
        brief, notes = _brief(request, given)
        if not any(map(is_label_raster, request.labels)):
            brief = _with_field(brief, notes)
        recipe = _recipe(brief, given.task if given else request.task)
        imagery = brief.imagery
        is_oblong = not (imagery.view.gsd or request.earlier or imagery.has_square_pixels)
        if is_oblong and recipe.dataset.get('box_type'):
            # In oblong pixels, as of longitude and latitude, a turned rectangle is no rectangle.
            placed = next(scene for scene in imagery.scenes if scene.grid.crs)
            return cls.survey(replace(request, resolution=pixel_metres(placed.grid)))
        recipe.facts = imagery.facts | recipe.facts
        recipe.notes = imagery.notes + notes + recipe.notes + _kept(brief, recipe)
        return cls(brief, recipe)


def scenes_as_given(brief: Brief) -> str | list[str]:
    """With a wildcard again where the shell expanded one."""
    entries = brief.request.scenes
    if len(entries) > 1 and [scene.path for scene in brief.imagery.scenes] == entries:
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


def _given(request: InitOptions) -> Base | None:
    if request.model and request.earlier:
        raise ValueError('--from keeps the model that it names: leave out --model')
    given = request.earlier.base if request.earlier else None
    given = Base.given(request.model) if request.model else given
    if given and request.task not in (None, given.task):
        source = f'--model {request.model}' if request.model else 'the model of --from'
        raise ValueError(f'{source} is for --task {given.task}, not {request.task}: leave one out')
    return given


def _brief(request: InitOptions, given: Base | None) -> tuple[Brief, list[str]]:
    val, notes = request.val, list[str]()
    both = LabelledScenes(*map(list.__add__, (request.scenes, request.labels), val or ([], [])))
    if request.earlier:
        imagery = Imagery.like(request.earlier, *both, request.bands, request.resolution)
    else:
        imagery = Imagery.survey(*both, request.bands, request.resolution)

    def paths(part: LabelledScenes) -> list[str]:
        found = find_scenes(part.scenes, bands=imagery.bands)
        return without_labels(found, label_patterns('', both.labels))

    def brief_for(part: LabelledScenes, scenes: list[Scene]) -> Brief:
        surveyed, kept = None, [scene.path for scene in scenes]
        if request.aoi:
            aoi = FilePattern.under('', request.aoi)
            surveyed, warnings = surveyed_areas(aoi, scenes, request.label_crs)
            notes.extend(warnings)
        if val:
            is_all = set(map(absolute, paths(part))) == set(map(absolute, kept))
            part = LabelledScenes(part.scenes if is_all else kept, labels_of(scenes, part.labels))
        return Brief(
            replace(request, **part._asdict()), replace(imagery, scenes=scenes), surveyed, given
        )

    own = LabelledScenes(request.scenes, request.labels)
    if not val:
        return brief_for(own, imagery.scenes), notes
    train, held_out = without_leaks(imagery.scenes, paths(val), notes)
    return brief_for(own, train)._replace(val=brief_for(val, held_out)), notes


def _with_field(brief: Brief, notes: list[str]) -> Brief:
    """Takes the classes of a map from ``predict``. For other labels, it notes the likely fields."""
    request = brief.request
    fields = fields_of(request.labels, brief.imagery.scenes, request.label_options)
    if is_a_map(fields):
        notes.append(
            'The labels are a map from `mmext predict`. Wherever nobody has corrected it, the score '
            'only says how well two models agree: give the corrected ground as --aoi.'
        )
        if not request.label_field:
            request = replace(request, label_field='class')
            val = brief.val and brief.val._replace(
                request=replace(brief.val.request, label_field='class')
            )
            return brief._replace(request=request, val=val)
    elif not request.label_field and (found := candidates(fields)):
        notes.append(f'These fields could be the class, as --label-field: {"; ".join(found)}.')
    return brief


def _targets(brief: Brief, known: Sequence[str], point_size: float | None) -> Targets:
    request = brief.request
    has_background = bool(
        brief.given and brief.given.task == 'segment' and background_of(known) == 0
    )
    options = request.label_options
    return Targets.survey(
        request.labels,
        brief.imagery.scenes,
        options,
        point_size,
        known,
        has_background,
        request.numbered,
    )


def _recipe(brief: Brief, task: Task | None) -> Recipe:
    request, earlier = brief.request, brief.request.earlier
    why = (
        '--task says so'
        if request.task
        else f'the model of {"--from" if earlier else "--model"} is for that'
    )
    if any(map(is_label_raster, request.labels)):
        if task not in (None, 'segment'):
            raise ValueError(
                f'{request.labels[0]} is a raster of classes, which has no objects: leave out --task '
                "and a detector's --model or --from, or give polygons"
            )
        _require('mmseg', 'a label raster')
        return _explained(for_raster(brief), 'segment', 'the labels are a raster')

    known = earlier.file.classes if earlier else []
    point_size = request.point_size or (earlier.file.dataset.get('point_size') if earlier else None)
    targets = _targets(brief, known, point_size)
    cover = cover_of(brief, targets)
    covering = f'polygons cover {cover:.0%} of the ground among them'
    # Polygons of one class with gaps between them may well be objects that stand close.
    is_land_cover = cover > ALL or (cover and len(targets.classes) > 1)
    if task == 'segment' or (task is None and (is_land_cover or request.unlabelled)):
        _require(
            'mmseg', '--task segment' if task or not cover else f'The {covering}, and land cover'
        )
        if task is None:
            why = (
                f'the {covering}. For objects, give --task outlines or --task boxes'
                if cover
                else 'of --unlabelled'
            )
        return _explained(for_polygons(brief, targets, cover), 'segment', why)

    if request.unlabelled:
        raise ValueError('--unlabelled is for --task segment. A detector learns only within --aoi.')
    if task is None:
        task, why = for_shapes(targets)
    _require('mmdet', 'a detector')
    if task == 'rotated':
        _require('mmrotate.evaluation', '--task rotated')
    val = brief.val and _targets(brief.val, targets.classes, targets.point_size or point_size)
    recipe = for_objects(brief, task, targets, val)
    if cover:
        recipe.notes.append(
            f'The {covering}, as land cover does, and a detector suits that badly. For a class for '
            "each pixel, give --task segment, without a detector's --model."
        )
    return _explained(recipe, task, why)


def _explained(recipe: Recipe, task: Task, why: str) -> Recipe:
    recipe.facts = {'Task': f'{task}, because {why}', **recipe.facts}
    return recipe


def _kept(brief: Brief, recipe: Recipe) -> list[str]:
    """Notes on what differs from the model of --from."""
    if not (earlier := brief.request.earlier):
        return []
    notes = []
    if new := list(recipe.classes[len(earlier.file.classes) :]):
        notes.append(
            f"The classes {new} are new. If one is another name for one of the model's, "
            f'{earlier.file.classes}, rename it in the labels.'
        )
    if not brief.val and recipe.tiles.split != earlier.split:
        notes.append(
            'The model has no split that suits these scenes, so this one is new. Validation will '
            'say if it scores ground that the model has trained on.'
        )
    if earlier.other_transforms:
        notes.append(
            f"The model's pipeline also had {earlier.other_transforms}, which this one lacks."
        )
    return notes


def _require(toolbox: str, user: str) -> None:
    with naming_missing_packages(user):
        import_module(toolbox)
