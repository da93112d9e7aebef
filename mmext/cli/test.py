"""Evaluate a checkpoint, with the flags of mmdet's tools/test.py."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .arguments import is_segmentation
from .launch import add_job_arguments, build_runner, run_job

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.runner import Runner

# In the order in which they are asked for the worst tiles.
_SCENE_METRICS = (
    'mmext.evaluation.scene_iou_metric.SceneIoUMetric',
    'mmext.evaluation.scene_f1_metric.SceneF1Metric',
    'mmext.evaluation.scene_metric.SceneMetric',
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument('checkpoint', help='the weights to evaluate, or a work folder for its best')
    parser.add_argument('--out', metavar='FILE.pkl', help='also keep the predictions')
    parser.add_argument('--show', action='store_true', help='show the predictions in a window')
    parser.add_argument('--show-dir', help="draw them into this folder; for mmdet, under the run's")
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
    from mmext.engine.checkpoint.work_folder import checkpoint_of

    checkpoint = checkpoint_of(args.checkpoint)
    return run_job(args, partial(_test, args, checkpoint))


def _test(args: argparse.Namespace, checkpoint: str, config: 'Config') -> None:
    from mmext.compat.classes import mix_in
    from mmext.engine.checkpoint.weights import RefusesOtherWeights

    config.load_from, config.resume = checkpoint, False
    if os.path.isdir(args.checkpoint):
        print(f'{args.checkpoint} stands for {checkpoint}')
    if args.show or args.show_dir:
        _draw_predictions(config, args)
    if args.tta:
        _augment(config)

    runner = build_runner(config, args)
    if args.out and is_segmentation(config):
        from mmengine.evaluator import DumpResults

        runner.test_evaluator.metrics.append(DumpResults(out_file_path=args.out))
    elif args.out:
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
    found = (m for kind in _SCENE_METRICS for m in metrics if isinstance(m, loaded_classes(kind)))
    if (keeper := next(found, None)) is None:
        if picture:
            raise ValueError(
                '--picture needs a SceneF1Metric, SceneCocoMetric or SceneIoUMetric in test_evaluator'
            )
        yield
        return

    from mmext.adapter.pictures import check_picture, keep_out_of_data

    dataset = runner.test_dataloader.dataset
    check_picture(path := Path(picture or Path(runner.log_dir, 'worst_tiles.png')))
    if picture:
        keep_out_of_data(runner.cfg, dataset, path)
    scenes: list = []
    vars(keeper)['kept_scenes'] = scenes
    yield
    if scenes and isinstance(keeper, loaded_classes(_SCENE_METRICS[0])):
        from mmext.seg.mask_pictures import draw_worst_masks

        draw_worst_masks(scenes, dataset, path)
        print(f'Labels and predictions in the worst tiles: {path}')
    elif scenes:
        from mmext.det.visualization.worst_tiles import draw_worst_tiles
        from mmext.evaluation.scene_f1_metric import SceneF1Metric

        f1_metric = keeper if isinstance(keeper, SceneF1Metric) else SceneF1Metric()
        draw_worst_tiles(scenes, f1_metric, dataset, path)
        print(f'Hits, misses and false alarms in the worst tiles: {path}')


def _draw_predictions(config: 'Config', args: argparse.Namespace) -> None:
    hooks = config.get('default_hooks') or {}
    if is_segmentation(config):  # mmseg's hook leaves the writing to the visualizer's backends.
        hook = dict(type='SegVisualizationHook', draw=True, interval=1)
        hook.update(show=args.show, wait_time=args.wait_time)
        config.default_hooks = dict(hooks, visualization=hook)
        backends = [dict(type='LocalVisBackend')]
        folder = dict(save_dir=args.show_dir) if args.show_dir else {}
        config.visualizer = dict(type='SegLocalVisualizer', vis_backends=backends, **folder)
        return

    from mmdet.engine.hooks.utils import trigger_visualization_hook

    if not hooks.get('visualization'):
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
    is_seg = is_segmentation(config)
    pack = dict(type='PackSegInputs' if is_seg else 'PackDetInputs')
    datasets = leaf_configs(config.test_dataloader.dataset)
    if any(one.get('box_type') == 'rotated' for one in datasets) and not config.get('tta_model'):
        raise ValueError(
            "mmdet's --tta merges only upright boxes: leave it out, or give a tta_model"
        )
    for dataset in datasets:
        first = dataset['pipeline'][:-1]
        # mmseg flips a prediction back, so the mask must be loaded after the flip.
        late = [step for step in first if is_seg and 'LoadAnnotations' in str(step.get('type'))]
        views = dict(type='TestTimeAug', transforms=[flips, *([step] for step in (*late, pack))])
        usual = [*(step for step in first if step not in late), views]
        dataset['pipeline'] = config.get('tta_pipeline') or usual
    merging: dict = dict(nms=dict(type='nms', iou_threshold=0.5), max_per_img=100)
    if any('scenes' in dataset for dataset in datasets):
        # A tile may have thousands of objects, as close together as the model's own NMS allows.
        test_cfg = config.model.get('test_cfg') or {}
        nms = test_cfg.get('rcnn', test_cfg).get('nms', merging['nms'])
        merging = dict(nms=nms, max_per_img=1_000_000)
    wrapper = dict(type='SegTTAModel') if is_seg else dict(type='DetTTAModel', tta_cfg=merging)
    config.model = dict(config.get('tta_model') or wrapper, module=config.model)
