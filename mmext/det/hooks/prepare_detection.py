"""What a detector needs on top of ``prepare_run`` to train and be scored on tiles."""

from collections.abc import Sequence

from mmcv.transforms import Compose
from mmengine.runner import Runner

from mmext.adapter.transforms import check_pipeline
from mmext.compat.classes import loaded_classes
from mmext.compat.datasets import leaves
from mmext.compat.heads import heeds_ignored_boxes
from mmext.compat.runners import Mode, add_hook, built_datasets, metrics_of
from mmext.geo.base_dataset import BaseTileDataset

from .caps_hook import CapsHook
from .threshold_hook import ThresholdHook, f1_metrics

_TILE_METRICS = ('mmdet.evaluation.CocoMetric', 'mmdet.evaluation.VOCMetric')


def prepare_detection(runner: Runner) -> None:
    with_objects = loaded_classes('mmext.det.dataset.CachedRasterDataset')
    for mode, dataset in built_datasets(runner).items():
        tiled: list = [part for part in leaves(dataset) if isinstance(part, with_objects)]
        if tiled and mode == 'train':
            _prepare_training(runner, tiled)
        elif tiled:
            _prepare_scoring(runner, mode, tiled)


def _prepare_training(runner: Runner, tiled: Sequence[BaseTileDataset]) -> None:
    for hook in runner.hooks:
        if isinstance(hook, loaded_classes('mmdet.engine.hooks.PipelineSwitchHook')):
            pipeline = Compose(vars(hook)['switch_pipeline'])
            check_pipeline(pipeline, "PipelineSwitchHook's switch_pipeline")
    for part in tiled:
        part.erases_ignored = not heeds_ignored_boxes(runner.model)


def _prepare_scoring(runner: Runner, mode: Mode, tiled: Sequence[BaseTileDataset]) -> None:
    for metric in metrics_of(runner, mode):
        by_tile = isinstance(metric, loaded_classes(*_TILE_METRICS))
        if by_tile and any(part.shows_unsurveyed_ground() for part in tiled):
            raise ValueError(
                f'{type(metric).__name__} would count detections outside the aoi as false: use '
                f'SceneCocoMetric in {mode}_evaluator'
            )
    add_hook(runner, CapsHook())
    if f1_metrics(runner, mode):
        add_hook(runner, ThresholdHook())
