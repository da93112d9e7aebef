"""Decides on a segmentor, and on the classes and tiles for a label raster or for polygons."""

import copy
import math
import re
from itertools import count

import numpy as np

from mmext.core.nested import dicts_in
from mmext.geo.labels.class_values import BACKGROUND, background_of
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.labels.label_source import spelling
from mmext.geo.labels.legend import FOREGROUND, Legend, default_palette, read_legend
from mmext.geo.labels.raster_matching import is_label_raster
from mmext.geo.mask_source import MaskOptions, MaskSource
from mmext.geo.mask_tiles import MaskTiles

from .base_model import Base, changes, choose_weights
from .cover_plan import CoverSample, unscored
from .earlier_model import EarlierModel
from .label_stats import ONE_CLASS, Targets
from .plan import Division, epochs_for
from .recipe import Brief, Recipe, Tiles
from .source_text import Noted

_BATCH_SIZE = 4
_EMPTY_RATIO = 0.5
ALL = 0.98  # Polygons that cover this share leave only slivers.


def for_raster(brief: Brief) -> Recipe:
    request = brief.request
    if request.unlabelled or request.label_field:
        raise ValueError(
            f'--unlabelled and --label-field are for polygons, and {request.labels[0]} is a raster: '
            'leave them out. Its nodata is ignored, and its other values are the classes.'
        )
    parts = [brief, *filter(None, [brief.val])]
    patterns = label_patterns('', [*dict.fromkeys(one for p in parts for one in p.request.labels)])
    scenes = [scene for part in parts for scene in part.imagery.scenes]
    return _for_legend(brief, read_legend(patterns, scenes, request.label_crs))


def for_polygons(brief: Brief, targets: Targets, cover: float) -> Recipe:
    """``cover`` is the share of the ground that they cover, or 0 if they stand apart."""
    request, classes, notes = brief.request, list(targets.classes), []
    is_named = background_of(classes) is not None
    if len(classes) == 1 and (cover > ALL or request.unlabelled == 'ignore'):
        raise ValueError(
            f'the polygons of {request.labels[0]} are all of the class {classes[0]!r}, and leave no '
            'background to tell it from: give the attribute that has their class as --label-field, '
            'or give --task boxes'
        )
    if is_named and request.unlabelled == 'ignore':
        raise ValueError(
            f'{request.labels[0]} has the class {BACKGROUND!r}, which takes in the ground between '
            'the polygons: rename it, or leave out --unlabelled'
        )

    ignores = request.unlabelled == 'ignore' if request.unlabelled else cover and len(classes) > 1
    if (ignores or request.earlier) and not is_named:
        notes.append('The ground between the polygons is ignored (see --unlabelled).')
    else:
        classes[:0] = [BACKGROUND] * (not is_named)
        remedy = 'outline the ground that was surveyed, and give it as --aoi'
        if len(classes) > 2:
            remedy += (
                '. If the polygons are only samples of their classes, give --unlabelled ignore'
            )
        notes.append(
            f'The ground between the polygons is taught as {BACKGROUND}. If some of it was never '
            f'labelled, {remedy}.'
        )
    if ONE_CLASS in classes and not (request.label_field or request.earlier):
        notes.append(
            f'All polygons are one class, {ONE_CLASS!r}. Rename it in the config, or take classes '
            'from a field with --label-field.'
        )
    class_map: dict = targets.class_map
    legend = Legend(tuple(classes), _codes(classes), default_palette(classes), notes, class_map)
    return _for_legend(brief, legend)


def _after(earlier: EarlierModel, legend: Legend, is_raster: bool) -> Legend:
    """The model's classes in their order and colours, and then the new ones."""
    stored, names = earlier.file.meta['dataset_meta'], earlier.file.classes
    values = list(stored.get('values') or range(len(names)))
    palette = list(map(tuple, stored.get('palette') or default_palette(names)))
    places, found = {spelling(name): n for n, name in enumerate(names)}, dict[int, int | str]()
    for name, value, colour in zip(
        legend.classes, legend.values or [-1] * len(legend.classes), legend.palette, strict=True
    ):
        # Where a raster names no class, its value says which it is.
        is_nameless = name in (f'class {value}', BACKGROUND, FOREGROUND) and value in values
        place = places.get(spelling(name), values.index(value) if is_nameless else len(names))
        if place == len(names) or place in found:
            place = len(names)
            names, palette = [*names, name], [*palette, colour]
        found[place] = value
    chosen = found if is_raster else dict(enumerate(values))
    spare = (value for value in count() if value not in [*chosen.values(), *values])
    for place in (place for place in range(len(names)) if place not in chosen):
        is_free = place < len(values) and values[place] not in chosen.values()
        chosen[place] = values[place] if is_free else next(spare)
    ordered = tuple(chosen[place] for place in range(len(names)))
    return legend._replace(classes=tuple(names), values=ordered, palette=palette)


def _codes(classes: list[str]) -> tuple[int, ...]:
    """Classes that are named by numbers keep those in the map. Otherwise this is empty."""
    background = background_of(classes)
    names = [name for number, name in enumerate(classes) if number != background]
    if not all(re.fullmatch(r'0|-?[1-9][0-9]{0,8}', name) for name in names):
        return ()
    codes = list(map(int, names))
    if background is not None:
        codes.insert(background, max(codes) + 1 if 0 in codes else 0)
    return tuple(codes)


def _for_legend(brief: Brief, legend: Legend) -> Recipe:
    request, imagery, _, given, val = brief
    if request.earlier:
        legend = _after(request.earlier, legend, is_label_raster(request.labels[0]))
    naming = dict(classes=legend.classes, values=legend.values or None, class_map=legend.class_map)
    reading = {name: vars(request)[name] for name in ('label_field', 'label_crs', 'label_layer')}

    def sample_of(part: Brief) -> CoverSample:
        options = MaskOptions(label_patterns('', part.request.labels), **naming, **reading)  # type: ignore[arg-type]
        source = MaskSource(options, part.imagery.scenes, part.surveyed)
        return CoverSample.take(source, part.imagery.scenes, len(legend.classes))

    source = (sample := sample_of(brief)).source
    division = sample.beside(sample_of(val)) if val else sample.division(request.earlier_split)

    size = sample.tile_size
    filters = dict(empty_ratio=_EMPTY_RATIO) if background_of(legend.classes) is not None else None
    split = division.split and dict(part='train', **division.split.options)
    cutting = dict(
        aoi=request.aoi, split=split, tile_size=size, filter_cfg=filters, cache=dict(size=0)
    )
    labelled = dict(**naming, **reading, **imagery.view._asdict(), **cutting)
    tiles = len(MaskTiles(request.scenes, request.labels, **labelled))
    # Heads that pool a whole tile cannot normalise a last batch of one.
    batch_size, drop_last = min(_BATCH_SIZE, tiles), bool(given and not given.is_tuned)
    steps = tiles // batch_size if drop_last else math.ceil(tiles / batch_size)
    epochs = epochs_for(tiles * size**2)

    base = given or Base.builtin('segment')
    model = _fitted(base.model, imagery.channels, len(legend.classes))
    weights = choose_weights(model['backbone'], request.pretrained, base)
    values = dict(values=Noted(legend.values, 'In the labels, and in the map.'))
    return Recipe(
        base,
        changes(base.config['model'], model),
        Tiles(division.split, size, 2 * size, size // 4, batch_size, steps, epochs, drop_last),
        why_overlap='Tiles are blended there, so that the map has no seams.',
        dataset=dict(
            type='CachedRasterSegDataset',
            metainfo=dict(
                classes=legend.classes, **values if legend.values else {}, palette=legend.palette
            ),
            class_map=legend.class_map,
        ),
        train_dataset=dict(filter_cfg=Noted(filters, 'At most this share is all background.'))
        if filters
        else {},
        val_batch_size=1,
        load_labels=[dict(type='LoadAnnotations')],
        distortion='PhotoMetricDistortion',
        pack=dict(type='PackSegInputs'),
        metrics=[dict(type='SceneIoUMetric')],
        best_by='mIoU',
        facts={
            'Labels': source.summary,
            **_shares(legend, sample, division),
            'Model': f'{_last_head(model)["type"]} on {model["backbone"]["type"]}, for {epochs} '
            f'epochs of {steps:,} steps',
            'Weights': weights,
        },
        notes=[*source.warnings, *legend.notes, *_advice(legend, division)],
        output='map.tif',
    )


def _fitted(base: dict, channels: int, classes: int) -> dict:
    model, own = copy.deepcopy(base), Base.builtin('segment').config['model']
    swaps = bool((model.get('data_preprocessor') or {}).get('bgr_to_rgb'))
    model['data_preprocessor'] = dict(own['data_preprocessor'], channels=channels, bgr_to_rgb=swaps)
    if checkpoint := model.get('pretrained'):  # The older way to name a backbone's weights.
        model['backbone']['init_cfg'] = dict(type='Pretrained', checkpoint=checkpoint)
        model['pretrained'] = None
    before = _last_head(model).get('num_classes')
    for part in dicts_in(model):
        if 'num_classes' in part:
            part['num_classes'] = classes
        if weights := part.get('class_weight'):
            # They are for other classes. Mask2Former has one more, for queries that find nothing.
            has_spare = before and len(weights) == before + 1
            part['class_weight'] = [1.0] * classes + [weights[-1]] if has_spare else None
    # A list of losses belongs to a head that gives each its own inputs.
    if isinstance(_last_head(model).get('loss_decode'), dict):
        _last_head(model)['loss_decode'] = own['decode_head']['loss_decode']
    return model


def _last_head(model: dict) -> dict:
    return heads[-1] if isinstance(heads := model['decode_head'], list) else heads


def _shares(legend: Legend, sample: CoverSample, division: Division) -> dict[str, str]:
    pairs = zip(legend.classes, sample.pixels / sample.pixels.sum(), strict=True)
    val = division.val.sum() / (division.train.sum() + division.val.sum())
    return {
        'Classes': ', '.join(f'{name} ({100 * share:.3g}%)' for name, share in pairs),
        'Split': f'{1 - val:.0%} of the labelled pixels to train on, {val:.0%} to validate on',
    }


def _advice(legend: Legend, division: Division) -> list[str]:
    names, notes = np.array(legend.classes, object), []
    if untrained := names[division.untrained].tolist():
        notes.append(
            f'All labels of {untrained} fall to validation, so they cannot be learned. Label more.'
        )
    if untested := names[unscored(division)].tolist():
        notes.append(
            f'No label of {untested} falls to validation, so they get no score. Label more.'
        )
    return notes
