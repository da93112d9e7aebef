"""The config that ``mmext init`` writes."""

import math
import os

import numpy as np

from mmext.geo.io.encoding import as_option

from .fit_model import changes, has_masks
from .plan import EMPTY_RATIO
from .project import Project
from .source_text import Code, Noted, assignment

_MERGED = ('model', 'default_hooks')  # These merge with the base's dicts. Others replace them.
_VALIDATIONS = 5
_WARM_UP_STEPS = 100
_DISTANCE_PER_SIZE = 0.8  # A detection may lie this far from a point, in sides of its box.
# Replaces the optimizer of a --model, which was tuned for another batch and far more data.
_OPTIMIZER = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05), clip_grad=dict(max_norm=10)
)
_COLOURS = dict(
    type='FastPhotoMetricDistortion',
    brightness_delta=20,
    contrast_range=(0.75, 1.25),
    saturation_range=(0.7, 1.3),
    hue_delta=10,
)


def config_text(project: Project) -> str:
    def section(**values: object) -> str:
        for name, value in values.items():
            if isinstance(value, dict) and name in project.base and name not in _MERGED:
                values[name] = dict(_delete_=True, **value)
        return '\n'.join(assignment(name, value) for name, value in values.items())

    sections = [
        '# Written by `mmext init`. Change what you like, and look at the tiles with '
        '`mmext browse`.\n' + section(_base_=project.base_name),
        section(custom_imports=dict(imports=_imports(project)), runner_type='ResilientRunner'),
        section(_tiles=_tiles(project), _load=_load(project)),
        section(**_loaders(project)),
        section(val_evaluator=_metrics(project), test_evaluator=Code('val_evaluator')),
        section(model=_model(project)),
        section(**_schedule(project)),
    ]
    return '\n\n'.join(sections) + '\n'


def _imports(project: Project) -> list[str]:
    names = (project.base.get('custom_imports') or {}).get('imports', [])
    return list(dict.fromkeys(['mmext', *([names] if isinstance(names, str) else names)]))


def _tiles(project: Project) -> dict:
    request, imagery, targets = project.request, project.imagery, project.targets
    view = imagery.view
    options = dict(
        type='CachedRasterDataset',
        data_root=os.getcwd(),
        scenes=project.scenes,
        ann_file=request.labels if len(request.labels) > 1 else request.labels[0],
        aoi=request.aoi,
        label_field=request.label_field,
        label_crs=request.label_crs,
        label_layer=request.label_layer,
        metainfo=dict(classes=tuple(targets.classes)),
        point_size=targets.point_size
        and Noted(targets.point_size, 'The side of the box around a point.'),
        bands=Noted(imagery.bands, 'Blue, green and red come first, as in mmdet.')
        if imagery.is_colour
        else imagery.bands,
        gsd=view.gsd and Noted(view.gsd, 'Scenes are resampled to this many metres a pixel.'),
        scale_offset=view.scale_offset
        and Noted(as_option(view.scale_offset), 'Values are converted to this scale and offset.'),
    )
    return {key: value for key, value in options.items() if value}


def _load(project: Project) -> list:
    transforms: list = [dict(type='LoadRasterTile')]
    if project.imagery.stretch:
        transforms.append(Noted(dict(type='RescaleBands', **project.imagery.stretch), 'To uint8.'))
    masks = dict(with_mask=True) if has_masks(project.model) else {}
    return [*transforms, dict(type='LoadAnnotations', **masks)]


def _loaders(project: Project) -> dict:
    plan, pack = project.plan, dict(type='PackDetInputs')
    flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
    # A change of hue would mix up bands that are not colours.
    colours = [_COLOURS] if project.imagery.is_colour or project.imagery.channels < 3 else []
    train = dict(
        split=Noted(
            dict(part='train', **plan.division.split.options), 'The two parts share no ground.'
        ),
        tile_size=plan.train_tile,
        random_windows=True,
        filter_cfg=Noted(dict(empty_ratio=EMPTY_RATIO), 'At most this share of tiles is empty.'),
        pipeline=[Code('*_load'), dict(type='RandomTranspose'), flip, *colours, pack],
    )
    val = dict(
        split=dict(part='val', **plan.division.split.options),
        tile_size=plan.tile_size,
        overlap=Noted(plan.overlap, 'More than most objects, so that some tile shows each whole.'),
        test_mode=True,
        pipeline=[Code('*_load'), pack],
    )
    shared = {'**': Code('_tiles')}
    return dict(
        train_dataloader=dict(
            batch_size=plan.batch_size,
            num_workers=Noted(1, 'A GPU may need more.'),
            persistent_workers=True,
            sampler=dict(type='TileSampler'),
            dataset=train | shared,
        ),
        val_dataloader=dict(
            batch_size=2,
            sampler=dict(type='DefaultSampler', shuffle=False),
            dataset=val | shared,
        ),
        test_dataloader=Noted(
            Code('dict(val_dataloader)'), '`mmext predict` cuts its tiles alike.'
        ),
    )


def max_distance(project: Project) -> float | None:
    """How far a hit may lie from a point label, whose box is made up. In metres, to one digit."""
    if not (project.targets.point_size and project.imagery.metres):
        return None
    side = project.targets.point_size * np.median(project.imagery.metres)
    return float(f'{_DISTANCE_PER_SIZE * side:.1g}')


def _metrics(project: Project) -> list:
    comment = 'It finds the threshold for `mmext predict`.'
    f1 = Noted(dict(type='SceneF1Metric', iou_thr=0.5), comment)
    if distance := max_distance(project):
        f1 = Noted(dict(type='SceneF1Metric', max_distance=distance), f'In metres. {comment}')
    return [f1, dict(type='SceneCocoMetric')]


def _model(project: Project) -> dict:
    model = changes(project.base['model'], project.model)
    if 'test_cfg' in model:
        comment = f'The most crowded tile has {project.plan.crowd} objects.'
        model['test_cfg'] = Noted(model['test_cfg'], comment)
    return model


def _schedule(project: Project) -> dict:
    epochs = project.plan.epochs
    interval = math.ceil(epochs / _VALIDATIONS)
    warm_up = max(2, min(_WARM_UP_STEPS, epochs * project.plan.steps // 10))
    checkpoint = dict(type='CheckpointHook', interval=interval, max_keep_ckpts=1)
    if 'checkpoint' in project.base.get('default_hooks', {}):
        checkpoint = dict(_delete_=True, **checkpoint)
    values: dict[str, object] = dict(
        train_cfg=dict(type='EpochBasedTrainLoop', max_epochs=epochs, val_interval=interval),
        param_scheduler=[
            dict(type='LinearLR', start_factor=0.05, by_epoch=False, end=warm_up),
            Noted(
                dict(type='CosineAnnealingLR', convert_to_iter_based=True), 'It spans max_epochs.'
            ),
        ],
        default_hooks=dict(checkpoint=checkpoint),
        randomness=dict(seed=0),
    )
    if project.request.model:
        values |= dict(optim_wrapper=_OPTIMIZER)
        loops = dict(val_cfg=dict(type='ValLoop'), test_cfg=dict(type='TestLoop'))
        values |= {name: loop for name, loop in loops.items() if not project.base.get(name)}
    if project.base.get('custom_hooks'):
        values['custom_hooks'] = Noted([], "The base's are for its own pipeline and schedule.")
    if not project.base.get('log_processor', {}).get('by_epoch', True):
        values['log_processor'] = dict(by_epoch=True)
    return values
