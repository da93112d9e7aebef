"""Fits a run's model and hooks to its tiles before the first step, under any Runner."""

from collections.abc import Sequence
from itertools import islice, product

from mmcv.transforms import Compose
from mmengine.runner import Runner

from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import leaves, wrappers_and_leaves
from mmext.compat.heads import check_num_classes, class_lists, heeds_ignored_boxes
from mmext.compat.pipelines import refuse_to_drop_bands
from mmext.compat.runners import Mode, add_hook, built_datasets, metrics_of
from mmext.core.protocols import MeasuresBands, Samples
from mmext.det.transforms import check_pipeline
from mmext.geo.io.encoding import refuse_mixed
from mmext.geo.stitching.mosaics import mosaic_ids
from mmext.geo.tile_dataset import TileDataset
from mmext.geo.tiling.layout import shared_ground

from .caps_hook import CapsHook
from .ground_hook import GroundHook
from .imagery_hook import ImageryHook
from .threshold_hook import ThresholdHook, f1_metrics
from .tile_drawing import draw_tiles

_TILE_METRICS = ('mmdet.evaluation.CocoMetric', 'mmdet.evaluation.VOCMetric')


def prepare_run(runner: Runner) -> None:
    trained: list[TileDataset] = []
    for mode, dataset in built_datasets(runner).items():
        parts = list(leaves(dataset))
        if not (tiled := [part for part in parts if isinstance(part, TileDataset)]):
            continue
        check_num_classes(runner.model, class_lists(parts))
        refuse_to_drop_bands(runner.model)
        if len(tiled) == len(parts):
            for wrapper in wrappers_and_leaves(dataset):
                check_pipeline(vars(wrapper).get('pipeline'))
        encodings = (pair for part in (*trained, *tiled) for pair in part.encodings.items())
        refuse_mixed(dict(encodings))
        add_hook(runner, GroundHook()).datasets[mode] = tiled
        if mode == 'train':
            trained = list(tiled)
            _prepare_training(runner, dataset)
            for part in trained:
                part.erases_ignored = not heeds_ignored_boxes(runner.model)
        else:
            _refuse_leaks(trained if mode == 'val' else (), tiled)
            _prepare_scoring(runner, mode, tiled)
        add_hook(runner, ImageryHook()).datasets[mode] = tiled


def _prepare_training(runner: Runner, dataset: Samples) -> None:
    for hook in runner.hooks:
        if isinstance(hook, loaded_classes('mmdet.engine.hooks.PipelineSwitchHook')):
            pipeline = Compose(vars(hook)['switch_pipeline'])
            check_pipeline(pipeline, "PipelineSwitchHook's switch_pipeline")
    # A checkpoint is loaded after this, so its normalisation overrides the measured one.
    for module in runner.model.modules():
        if isinstance(module, MeasuresBands):
            module.measure_once(dataset)


def _prepare_scoring(runner: Runner, mode: Mode, tiled: Sequence[TileDataset]) -> None:
    mosaics = iter(mosaic_ids([reader.scene for part in tiled for reader in part.readers]))
    for place, part in enumerate(tiled):
        part.will_be_scored(place, list(islice(mosaics, len(part.readers))))
    for metric in metrics_of(runner, mode):
        by_tile = isinstance(metric, loaded_classes(*_TILE_METRICS))
        if by_tile and any(part.shows_unsurveyed_ground() for part in tiled):
            raise ValueError(
                f'{type(metric).__name__} would count detections outside the aoi as false: use '
                f'SceneCocoMetric in {mode}_evaluator'
            )
    for hook in runner.hooks:
        draw_tiles(hook, tiled)
    add_hook(runner, CapsHook())
    if f1_metrics(runner, mode):
        add_hook(runner, ThresholdHook())


def _refuse_leaks(trained: Sequence[TileDataset], scored: Sequence[TileDataset]) -> None:
    """Two datasets whose splits differ, or of which only one has a split, may overlap."""
    for one, other in product(trained, scored):
        if not (one.split or other.split):
            continue
        parts = {part.split.part for part in (one, other) if part.split}
        are_halves = one.division == other.division and len(parts) == 2
        if not are_halves and (pair := shared_ground([*one.covered()], [*other.covered()])):
            raise ValueError(
                f'training on {pair[0].name} would see ground that is scored in '
                f'{pair[1].name}: give the datasets of train_dataloader and '
                'val_dataloader the same scenes, aoi and split, but for its part'
            )
