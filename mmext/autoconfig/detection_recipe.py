"""Decides on a detector, and on the tiles and metrics that suit the objects."""

import numpy as np

from .base_model import Base, Task, changes, choose_weights
from .fit_detector import fitted
from .imagery import Imagery
from .label_stats import ONE_CLASS, Targets
from .plan import EMPTY_RATIO, TrainingPlan, counts_of
from .recipe import Brief, Recipe, Tiles
from .source_text import Noted

_LEAST_TILE = 256  # For a --model, whose coarsest level may have a stride of 128.
_LARGEST_SMALL = 40, 150  # The limits of the small_objects base, for usual and large objects.
_DISTANCE_PER_SIZE = 0.8  # A detection may lie this far from a point, in widths of its object.
_MOSTLY = 0.5
_LEAST_PIXELS = 6
_FEW = 100
_LOAD_LABELS: dict[str, list[dict]] = dict(
    boxes=[dict(type='LoadAnnotations')],
    outlines=[dict(type='LoadAnnotations', with_mask=True, poly2mask=False)],
    rotated=[
        dict(type='LoadAnnotations', box_type='qbox'),
        dict(type='mmrotate.ConvertBoxType', box_type_mapping=dict(gt_bboxes='rbox')),
    ],
)


def for_objects(brief: Brief, task: Task, targets: Targets, val: Targets | None) -> Recipe:
    request, imagery, surveyed, given, _ = brief
    is_own = not given or given.is_tuned
    plan = TrainingPlan.make(
        imagery.scenes,
        targets,
        surveyed,
        0 if is_own else _LEAST_TILE,
        request.earlier_split,
        by_regions=is_own and task != 'boxes',
        for_points=is_own and task == 'boxes' and targets.are_points,
        is_rotated=task == 'rotated',
        val=counts_of(val, len(targets.classes)) if val else None,
    )
    is_small = all(size <= most for size, most in zip(plan.sizes[1:], _LARGEST_SMALL, strict=True))
    for_boxes = 'small_objects' if is_small else 'large_objects'
    base = given or Base.builtin(for_boxes if task == 'boxes' else task)
    model = fitted(base, imagery.channels, len(targets.classes), plan)
    weights = choose_weights(model['backbone'], request.pretrained, base)
    changed = changes(base.config['model'], model)
    if 'test_cfg' in changed:
        comment = f'The most crowded tile has {plan.crowd} objects.'
        changed['test_cfg'] = Noted(changed['test_cfg'], comment)

    sizes = plan.train_tile, plan.tile_size, plan.overlap, plan.batch_size
    distance = request.earlier and request.earlier.file.max_distance
    distance = distance or _max_distance(imagery, targets)
    hit = f'within {distance:g} m of a label' if distance else 'an IoU of 0.5 with a label'
    return Recipe(
        base,
        changed,
        Tiles(plan.division.split, *sizes, plan.steps, plan.epochs),
        why_overlap='More than most objects, so that some tile shows each whole.',
        dataset=dict(
            type='CachedRasterDataset',
            metainfo=dict(classes=tuple(targets.classes)),
            class_map=targets.class_map | (val.class_map if val else {}),
            box_type='rotated' * (task == 'rotated'),
            point_size=targets.point_size
            and Noted(targets.point_size, 'The side of the box around a point.'),
        ),
        train_dataset=dict(
            filter_cfg=Noted(dict(empty_ratio=EMPTY_RATIO), 'At most this share of tiles is empty.')
        ),
        val_batch_size=1 if task == 'outlines' else 2,  # Each mask is as large as its tile.
        load_labels=_LOAD_LABELS[task],
        distortion='FastPhotoMetricDistortion',
        pack=dict(type='PackDetInputs'),
        metrics=_metrics(distance),
        best_by='f1/f1',
        facts={
            **_facts(brief, targets, plan),
            'Model': f'{model["type"]}, for {plan.epochs} epochs of {plan.steps:,} steps',
            'Weights': weights,
            'A hit is': hit,
        },
        notes=_advice(brief, task, targets, plan, val),
        output='map.gpkg',
        turns=plan.for_points,
    )


def _max_distance(imagery: Imagery, targets: Targets) -> float | None:
    """How far a hit may lie from a point label, whose box is made up. In metres, to one digit."""
    if not (targets.point_extent and imagery.metres):
        return None
    side = targets.point_extent * np.median(imagery.metres)
    return float(f'{_DISTANCE_PER_SIZE * side:.1g}')


def _metrics(distance: float | None) -> list:
    comment = 'It finds the threshold for `mmext predict`.'
    f1 = Noted(dict(type='SceneF1Metric', iou_thr=0.5), comment)
    if distance:
        f1 = Noted(dict(type='SceneF1Metric', max_distance=distance), f'In metres. {comment}')
    return [f1, dict(type='SceneCocoMetric')]


def _facts(brief: Brief, targets: Targets, plan: TrainingPlan) -> dict[str, str]:
    (small, usual, large), metres = plan.sizes, brief.imagery.metres
    in_metres = f' ({usual * np.median(metres):.3g} m)' if metres else ''
    classes = (f'{name} ({n:,})' for name, n in zip(targets.classes, plan.counts, strict=True))
    train, val = plan.division.train.sum(), plan.division.val.sum()
    in_aoi = ' in the aoi' * bool(brief.request.aoi)
    return {
        'Labels': targets.account,
        'Classes': ', '.join(classes) + in_aoi,
        'Sizes': f'usually {usual:.0f} px{in_metres}; '
        f'nine in ten have {small:.0f} to {large:.0f} px',
        'Density': f'up to {plan.crowd:,} objects in a tile of {plan.tile_size} px',
        'Without labels': f'{plan.empty_share:.0%} of the tiles{in_aoi}',
        'Split': f'{train:,} objects to train on, {val:,} to validate on',
    }


def _advice(
    brief: Brief, task: Task, targets: Targets, plan: TrainingPlan, val: Targets | None
) -> list[str]:
    request, imagery, notes = brief.request, brief.imagery, list(targets.notes)
    if plan.empty_share > _MOSTLY and not request.aoi:
        notes.append(
            f'{plan.empty_share:.0%} of the tiles have no label. If only part of the ground was '
            'surveyed, outline that part and give it as --aoi. Otherwise the objects outside it '
            'are taught as background, and scored as false alarms.'
        )
    if untrained := [targets.classes[number] for number in plan.division.untrained]:
        notes.append(
            f'All labels of {untrained} fall to validation, so they cannot be learned. Label more.'
        )
    if val and (strangers := val.classes[len(targets.classes) :]):
        notes.append(f'Only --val has labels of {strangers}, so those are left out.')
    if (learned := plan.division.train.sum()) < _FEW:
        scored = plan.division.val.sum()
        notes.append(
            f'{learned} objects are few to learn from: expect a first map that misses many and has '
            f'many false alarms. The score rests on {scored}, so it may be off by '
            f'{min(1, scored**-0.5):.1f}. A useful model needs several hundred. To get them quickly, '
            'correct its map in a GIS, and give that to `mmext init --from`.'
        )
    if not (val or plan.division.is_even):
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
    if targets.classes == [ONE_CLASS] and not (request.label_field or request.earlier):
        notes.append(
            f'All labels are one class, {ONE_CLASS!r}. Rename it in the config, or take classes '
            f'from a field with --label-field.'
        )
    if task != 'boxes' and targets.point_size:
        notes.append("The model draws each object's shape, but points can only teach it squares.")
    return notes
