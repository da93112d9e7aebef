"""Evaluate a checkpoint, with the flags of mmdet's tools/test.py."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import existing_checkpoint
from .launch import add_job_arguments, build_runner, run_job

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.runner import Runner

_SCENE_METRIC = 'mmext.evaluation.scene_metric.SceneMetric'


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument('checkpoint', help='the weights to evaluate')
    parser.add_argument('--out', metavar='FILE.pkl', help='also keep the predictions')
    parser.add_argument('--show', action='store_true', help='show the predictions in a window')
    parser.add_argument('--show-dir', help="draw them into this folder, under the run's")
    parser.add_argument('--wait-time', type=float, default=2, help='seconds to show each for')
    parser.add_argument('--tta', action='store_true', help='use test-time augmentation')
    parser.add_argument(
        '--picture',
        metavar='FILE',
        help="for the worst tiles; the run's worst_tiles.png by default",
    )


def run(args: argparse.Namespace) -> int:
    if args.out and not args.out.endswith(('.pkl', '.pickle')):
        raise ValueError(f'--out {args.out} must end in .pkl')
    checkpoint = existing_checkpoint(args.checkpoint)
    return run_job(args, partial(_test, args, checkpoint))


def _test(args: argparse.Namespace, checkpoint: str, config: 'Config') -> None:
    from mmext.compat.classes import mix_in
    from mmext.engine.checkpoint.weights import RefusesOtherWeights

    config.load_from, config.resume = checkpoint, False
    if args.show or args.show_dir:
        _draw_predictions(config, args)
    if args.tta:
        _augment(config)

    runner = build_runner(config, args)
    if args.out:
        from mmdet.evaluation import DumpDetResults

        runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=args.out))
    with _drawing_worst_tiles(runner, args.picture):
        mix_in(runner, RefusesOtherWeights)
        runner.test()


@contextmanager
def _drawing_worst_tiles(runner: 'Runner', picture: str | None) -> Iterator[None]:
    from mmext.compat.classes import loaded_classes
    from mmext.compat.runners import metrics_of

    metrics = metrics_of(runner, 'test') if runner.test_loop else []
    if not any(isinstance(m, loaded_classes(_SCENE_METRIC)) for m in metrics):
        if picture:
            raise ValueError('--picture needs a SceneF1Metric or SceneCocoMetric in test_evaluator')
        yield
        return

    from mmext.adapter.pictures import check_picture, keep_out_of_scenes
    from mmext.det.visualization.worst_tiles import draw_worst_tiles
    from mmext.evaluation.scene_f1_metric import SceneF1Metric
    from mmext.evaluation.scene_metric import SceneMetric

    check_picture(path := Path(picture or Path(runner.log_dir, 'worst_tiles.png')))
    if picture:
        keep_out_of_scenes(runner.test_dataloader.dataset, path)
    f1_metrics = [metric for metric in metrics if isinstance(metric, SceneF1Metric)]
    keeper = next(metric for metric in (*f1_metrics, *metrics) if isinstance(metric, SceneMetric))
    keeper.kept_scenes = []
    yield
    if keeper.kept_scenes:
        f1_metric = f1_metrics[0] if f1_metrics else SceneF1Metric()
        draw_worst_tiles(keeper.kept_scenes, f1_metric, runner.test_dataloader.dataset, path)
        print(f'Hits, misses and false alarms in the worst tiles: {path}')


def _draw_predictions(config: 'Config', args: argparse.Namespace) -> None:
    from mmdet.engine.hooks.utils import trigger_visualization_hook

    if not config.get('default_hooks', {}).get('visualization'):
        raise ValueError(
            f'--show and --show-dir need a hook that {args.config} lacks: add '
            "visualization=dict(type='DetVisualizationHook') to default_hooks, and "
            "visualizer = dict(type='DetLocalVisualizer')"
        )
    trigger_visualization_hook(config, args)


def _augment(config: 'Config') -> None:
    """Use the config's ``tta_model`` and ``tta_pipeline``, or else add a horizontal flip."""
    from mmext.compat.datasets import leaf_configs

    flips = [dict(type='RandomFlip', prob=prob) for prob in (1.0, 0.0)]
    pack = dict(type='PackDetInputs')
    datasets = leaf_configs(config.test_dataloader.dataset)
    for dataset in datasets:
        dataset['pipeline'] = config.get('tta_pipeline') or [
            *dataset['pipeline'][:-1],
            dict(type='TestTimeAug', transforms=[flips, [pack]]),
        ]
    merging: dict = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    if any('scenes' in dataset for dataset in datasets):
        # A tile may have thousands of objects, as close together as the model's own NMS allows.
        test_cfg = config.model.get('test_cfg') or {}
        nms = test_cfg.get('rcnn', test_cfg).get('nms', merging['nms'])
        merging = dict(nms=nms, max_per_img=1_000_000)
    wrapper = config.get('tta_model') or dict(type='DetTTAModel', tta_cfg=merging)
    config.model = dict(wrapper, module=config.model)
