"""What ``mmext init`` has found and chosen, in words."""

from collections import Counter

import numpy as np

from .config_text import max_distance
from .fit_model import has_masks
from .label_stats import ONE_CLASS
from .project import Project

_MOSTLY = 0.5
_LEAST_PIXELS = 6


def findings(project: Project) -> dict[str, str]:
    imagery, targets, plan = project.imagery, project.targets, project.plan
    sizes = Counter((scene.grid.width, scene.grid.height) for scene in imagery.scenes)
    (width, height), *_ = sizes.most_common(1)[0]
    types = ' and '.join(sorted({str(scene.dtype) for scene in imagery.scenes}))
    metres, distance = sorted(set(imagery.metres)), max_distance(project)
    span = ' to '.join(f'{side:g}' for side in dict.fromkeys(metres[:1] + metres[-1:]))
    small, usual, large = plan.sizes
    in_metres = f' ({usual * np.median(imagery.metres):.3g} m)' if metres else ''
    classes = (f'{name} ({n:,})' for name, n in zip(targets.classes, plan.counts, strict=True))
    often, order = 'most often ' * (len(sizes) > 1), ' (blue, green, red first)' * imagery.is_colour
    train, val = plan.division.train.sum(), plan.division.val.sum()
    ranges = (imagery.stretch or {}).get('in_range', ())
    each = ', and stretched scene by scene' * bool(imagery.stretch)
    in_aoi = ' in the aoi' * bool(project.request.aoi)
    hit = f'within {distance:g} m of a label' if distance else 'an IoU of 0.5 with a label'
    return {
        'Scenes': f'{len(imagery.scenes):,}, {often}of {width:,} x {height:,} px',
        'Bands': f'{", ".join(map(str, imagery.bands))}{order}; {types}',
        'Range': ', '.join(f'{low:g} to {high:g}' for low, high in ranges) or 'as stored' + each,
        'Resolution': f'{span} m a pixel' if metres else 'unknown, as not all scenes have a CRS',
        'Labels': targets.account,
        'Classes': ', '.join(classes) + in_aoi,
        'Sizes': f'usually {usual:.0f} px{in_metres}; '
        f'nine in ten have {small:.0f} to {large:.0f} px',
        'Density': f'up to {plan.crowd:,} objects in a tile of {plan.tile_size} px',
        'Without labels': f'{plan.empty_share:.0%} of the tiles{in_aoi}',
        'Split': f'{train:,} objects to train on, {val:,} to validate on',
        'Model': f'{project.model["type"]}, for {plan.epochs} epochs of {plan.steps:,} steps',
        'Weights': project.weights,
        'A hit is': hit,
    }


def advice(project: Project) -> list[str]:
    imagery, targets, plan = project.imagery, project.targets, project.plan
    notes = imagery.notes + targets.notes
    if plan.empty_share > _MOSTLY and not project.request.aoi:
        notes.append(
            f'{plan.empty_share:.0%} of the tiles have no label. If only part of the ground was '
            'surveyed, outline that part and give it as --aoi. Otherwise the objects outside it '
            'are taught as background, and scored as false alarms.'
        )
    if untrained := [targets.classes[number] for number in plan.division.untrained]:
        notes.append(
            f'All labels of {untrained} fall to validation, so they cannot be learned. Label more.'
        )
    if not plan.division.is_even:
        notes.append(
            'The objects lie so unevenly that validation has far from a fifth of them. An --aoi '
            'around the ground that has labels helps.'
        )
    # Without a CRS there is no resolution to change.
    metres = float(np.median(imagery.metres)) if imagery.metres else 0
    if plan.sizes[1] < _LEAST_PIXELS:
        remedy = f' --resolution {metres / 2:.2g} enlarges them.' * bool(metres)
        notes.append(f'Objects so small are hard to find.{remedy}')
    if plan.sizes[2] > plan.overlap:
        remedy = f' --resolution {metres * 2:.2g} shrinks them.' * bool(metres)
        notes.append(f'The objects are large for a tile.{remedy}')
    if targets.classes == [ONE_CLASS] and not project.request.label_field:
        notes.append(
            f'All labels are one class, {ONE_CLASS!r}. Rename it in the config, or take classes '
            f'from a field with --label-field.'
        )
    if has_masks(project.model) and targets.point_size:
        notes.append('The model draws outlines, but points can only teach it squares.')
    return notes
