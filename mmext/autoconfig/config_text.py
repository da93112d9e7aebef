"""The config that ``mmext init`` writes."""

import math
import os
from pathlib import Path
from typing import NamedTuple

from mmext.geo.io.encoding import as_option
from mmext.geo.io.scene_names import absolute

from .project import Project, scenes_as_given
from .recipe import Brief
from .source_text import Code, Noted, assignment

_MERGED = ('model', 'default_hooks')  # These merge with the base's dicts. Others replace them.
_VALIDATIONS = 5
_MOST_LISTED = 20  # More scenes than this go into a file beside the config.
_WARM_UP_STEPS = 100
# Replaces the optimizer of a --model, which was tuned for another batch and far more data.
_OPTIMIZER = dict(
    optimizer=dict(type='AdamW', lr=1e-4, weight_decay=0.05), clip_grad=dict(max_norm=10)
)
_OF_MMDET = ('LoadAnnotations', 'RandomFlip', 'PackDetInputs')
_COLOURS = dict(
    brightness_delta=20,
    contrast_range=(0.75, 1.25),
    saturation_range=(0.7, 1.3),
    hue_delta=10,
)


class ConfigFiles(NamedTuple):
    text: str
    lists: dict[Path, str]  # Files of scenes that it names, with their content.


def starting_weights(config: Path) -> Path:
    """Where ``init --from`` puts them. The model's own file may move, or be a run's to remove."""
    return config.with_suffix('.start.pth').absolute()


def config_files(project: Project, path: Path) -> ConfigFiles:
    lists = {}

    def data(part: str, scenes: str | list[str], labels: list[str]) -> dict:
        if (
            isinstance(scenes, list)
            and len(scenes) > _MOST_LISTED
            and all(map(os.path.isfile, scenes))
        ):
            listing = path.with_suffix(f'.{part}.txt').absolute()
            lists[listing], scenes = ''.join(f'{absolute(one)}\n' for one in scenes), str(listing)
        return dict(scenes=scenes, ann_file=labels if len(labels) > 1 else labels[0])

    briefs: dict[str, Brief | None] = dict(train=project.brief, val=project.brief.val)
    parts = {key: data(key, scenes_as_given(b), b.request.labels) for key, b in briefs.items() if b}
    if test := project.brief.request.test:
        parts['test'] = data(
            'test', test.scenes if len(test.scenes) > 1 else test.scenes[0], test.labels
        )
    return ConfigFiles(_text(project, parts, path), lists)


def _text(project: Project, parts: dict[str, dict], path: Path) -> str:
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
        section(
            _tiles=_tiles(project, {} if 'val' in parts else parts['train']), _load=_load(project)
        ),
        section(**_loaders(project, parts)),
        section(val_evaluator=project.recipe.metrics, test_evaluator=Code('val_evaluator')),
        section(**_model(project, path)),
        section(**_schedule(project)),
    ]
    return '\n\n'.join(sections) + '\n'


def _model(project: Project, path: Path) -> dict:
    base, values = project.recipe.base, dict[str, object](model=project.recipe.model)
    if base.scope != base.config.get('default_scope', 'mmdet'):
        values['default_scope'] = base.scope
    if base.earlier:
        values['load_from'] = Noted(str(starting_weights(path)), 'The weights of --from.')
    return values


def _in_scope(project: Project, transforms: list) -> list:
    """Under mmrotate, a plain name would be one of mmcv's transforms, which know no rotated box."""
    if project.recipe.base.scope != 'mmrotate':
        return transforms
    return [
        dict(one, type=f'mmdet.{one["type"]}')
        if isinstance(one, dict) and one['type'] in _OF_MMDET
        else one
        for one in transforms
    ]


def _imports(project: Project) -> list[str]:
    names = (project.recipe.base.config.get('custom_imports') or {}).get('imports', [])
    return list(dict.fromkeys(['mmext', *([names] if isinstance(names, str) else names)]))


def _tiles(project: Project, data: dict) -> dict:
    request, imagery, own = (
        project.brief.request,
        project.brief.imagery,
        dict(project.recipe.dataset),
    )
    view = imagery.view
    options = dict(
        type=own.pop('type'),
        data_root=os.getcwd(),
        **data,
        aoi=request.aoi,
        label_field=request.label_field,
        label_crs=request.label_crs,
        label_layer=request.label_layer,
        **own,
        bands=Noted(imagery.bands, 'Blue, green and red come first, as in mmdet.')
        if imagery.is_colour
        else imagery.bands,
        crs=view.crs,
        resolution=view.resolution,
        resampling=view.resampling != 'nearest' and view.resampling,
        gsd=view.gsd and Noted(view.gsd, 'Scenes are resampled to this many metres a pixel.'),
        scale_offset=view.scale_offset
        and Noted(as_option(view.scale_offset), 'Values are converted to this scale and offset.'),
    )
    as_stored = dict(scale_offset=False) if view.scale_offset is False else {}
    return {key: value for key, value in options.items() if value} | as_stored


def _load(project: Project) -> list:
    transforms: list = [dict(type='LoadRasterTile')]
    if project.brief.imagery.stretch:
        transforms.append(
            Noted(dict(type='RescaleBands', **project.brief.imagery.stretch), 'To uint8.')
        )
    return _in_scope(project, transforms + project.recipe.load_labels)


def _loaders(project: Project, parts: dict[str, dict]) -> dict:
    recipe = project.recipe
    tiles, pack = recipe.tiles, recipe.pack
    flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
    moves = [dict(type='RandomTranspose'), flip]
    if recipe.turns:
        moves.insert(0, Noted(dict(type='RandomTurn'), 'For points: boxes keep their size.'))
    # A change of hue would mix up bands that are not colours.
    colours = (
        [dict(type=recipe.distortion, **_COLOURS)]
        if project.brief.imagery.is_colour or project.brief.imagery.channels < 3
        else []
    )
    if split := tiles.split:
        parts = parts | dict(
            train=dict(
                split=Noted(dict(part='train', **split.options), 'The two parts share no ground.')
            ),
            val=dict(split=dict(part='val', **split.options)),
        )
    train = dict(
        **parts['train'],
        tile_size=tiles.train_size,
        random_windows=True,
        **recipe.train_dataset,
        pipeline=_in_scope(project, [Code('*_load'), *moves, *colours, pack]),
    )
    val = dict(
        **parts['val'],
        tile_size=tiles.size,
        overlap=Noted(tiles.overlap, recipe.why_overlap),
        test_mode=True,
        pipeline=_in_scope(project, [Code('*_load'), pack]),
    )
    shared, test = {Code('**'): Code('_tiles')}, 'dict(val_dataloader)'
    if 'test' in parts:
        parts['test'] |= dict(split=None) if split else {}
        own = ', '.join(
            assignment(key, value).replace(' = ', '=', 1) for key, value in parts['test'].items()
        )
        test = f"dict(\n    val_dataloader, dataset=dict(val_dataloader['dataset'], {own})\n)"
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
        test_dataloader=Noted(Code(test), '`mmext predict` cuts its tiles alike.'),
    )


def _schedule(project: Project) -> dict:
    epochs, base = project.recipe.tiles.epochs, project.recipe.base.config
    interval = math.ceil(epochs / _VALIDATIONS)
    warm_up = max(2, min(_WARM_UP_STEPS, epochs * project.recipe.tiles.steps // 10))
    checkpoint = dict(type='CheckpointHook', interval=interval, max_keep_ckpts=1)
    checkpoint[Code('**')] = Code('_best')
    best = dict(save_best=project.recipe.best_by, rule='greater')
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
        _best=Noted(best, 'The best checkpoint stays beside the last.'),
        default_hooks=dict(checkpoint=checkpoint),
        randomness=dict(seed=0),
    )
    if not project.recipe.base.is_tuned:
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
