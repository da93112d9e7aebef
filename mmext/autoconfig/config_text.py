"""The config that ``mmext init`` writes."""

import math
import os

from mmext.geo.io.encoding import as_option

from .project import Project
from .source_text import Code, Noted, assignment

_MERGED = ('model', 'default_hooks')  # These merge with the base's dicts. Others replace them.
_VALIDATIONS = 5
_WARM_UP_STEPS = 100
# Replaces the optimizer of a --model, which was tuned for another batch and far more data.
_OPTIMIZER = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05), clip_grad=dict(max_norm=10)
)
_COLOURS = dict(
    brightness_delta=20,
    contrast_range=(0.75, 1.25),
    saturation_range=(0.7, 1.3),
    hue_delta=10,
)


def config_text(project: Project) -> str:
    def section(**values: object) -> str:
        for name, value in values.items():
            if (
                isinstance(value, dict)
                and name in project.recipe.base.config
                and name not in _MERGED
            ):
                values[name] = dict(_delete_=True, **value)
        return '\n'.join(assignment(name, value) for name, value in values.items())

    sections = [
        '# Written by `mmext init`. Change what you like, and look at the tiles with '
        '`mmext browse`.\n' + section(_base_=project.recipe.base.name),
        section(custom_imports=dict(imports=_imports(project)), runner_type='ResilientRunner'),
        section(_tiles=_tiles(project), _load=_load(project)),
        section(**_loaders(project)),
        section(val_evaluator=project.recipe.metrics, test_evaluator=Code('val_evaluator')),
        section(model=project.recipe.model),
        section(**_schedule(project)),
    ]
    return '\n\n'.join(sections) + '\n'


def _imports(project: Project) -> list[str]:
    names = (project.recipe.base.config.get('custom_imports') or {}).get('imports', [])
    return list(dict.fromkeys(['mmext', *([names] if isinstance(names, str) else names)]))


def _tiles(project: Project) -> dict:
    request, imagery, own = project.request, project.imagery, dict(project.recipe.dataset)
    view = imagery.view
    options = dict(
        type=own.pop('type'),
        data_root=os.getcwd(),
        scenes=project.scenes,
        ann_file=request.labels if len(request.labels) > 1 else request.labels[0],
        aoi=request.aoi,
        label_field=request.label_field,
        label_crs=request.label_crs,
        label_layer=request.label_layer,
        **own,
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
    return [*transforms, project.recipe.load_labels]


def _loaders(project: Project) -> dict:
    recipe = project.recipe
    tiles, pack = recipe.tiles, recipe.pack
    flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
    # A change of hue would mix up bands that are not colours.
    colours = (
        [dict(type=recipe.distortion, **_COLOURS)]
        if project.imagery.is_colour or project.imagery.channels < 3
        else []
    )
    train = dict(
        split=Noted(dict(part='train', **tiles.split.options), 'The two parts share no ground.'),
        tile_size=tiles.train_size,
        random_windows=True,
        **recipe.train_dataset,
        pipeline=[Code('*_load'), dict(type='RandomTranspose'), flip, *colours, pack],
    )
    val = dict(
        split=dict(part='val', **tiles.split.options),
        tile_size=tiles.size,
        overlap=Noted(tiles.overlap, recipe.why_overlap),
        test_mode=True,
        pipeline=[Code('*_load'), pack],
    )
    shared = {'**': Code('_tiles')}
    return dict(
        train_dataloader=dict(
            batch_size=tiles.batch_size,
            **dict(drop_last=True) if tiles.drop_last else {},
            num_workers=Noted(1, 'A GPU may need more.'),
            persistent_workers=True,
            sampler=dict(type='TileSampler'),
            dataset=train | shared,
        ),
        val_dataloader=dict(
            batch_size=recipe.val_batch_size,
            sampler=dict(type='DefaultSampler', shuffle=False),
            dataset=val | shared,
        ),
        test_dataloader=Noted(
            Code('dict(val_dataloader)'), '`mmext predict` cuts its tiles alike.'
        ),
    )


def _schedule(project: Project) -> dict:
    epochs, base = project.recipe.tiles.epochs, project.recipe.base.config
    interval = math.ceil(epochs / _VALIDATIONS)
    warm_up = max(2, min(_WARM_UP_STEPS, epochs * project.recipe.tiles.steps // 10))
    checkpoint = dict(type='CheckpointHook', interval=interval, max_keep_ckpts=1)
    if 'checkpoint' in base.get('default_hooks', {}):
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
        values |= {name: loop for name, loop in loops.items() if not base.get(name)}
    if base.get('custom_hooks'):
        values['custom_hooks'] = Noted([], "The base's are for its own pipeline and schedule.")
    if base.get('tta_pipeline'):
        values['tta_pipeline'] = Noted(None, "The base's would load whole scenes.")
    if not base.get('log_processor', {}).get('by_epoch', True):
        values['log_processor'] = dict(by_epoch=True)
    return values
