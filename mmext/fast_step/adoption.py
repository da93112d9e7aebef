"""Finds what a job has a faster twin for, and puts that in as a mixin."""

from functools import cache
from importlib import import_module
from importlib.metadata import distributions
from typing import NamedTuple

from mmengine.hooks import EMAHook
from mmengine.model import BaseDataPreprocessor
from mmengine.runner import BaseLoop, Runner
from mmengine.utils import digit_version
from torch import nn

from mmext.compat.classes import is_exactly, loaded_classes, mix_in
from mmext.compat.runners import compiles, optim_wrappers
from mmext.compat.sources import Sources

from .batched_ema import adopt_average
from .merged_groups import adopt_optimizer
from .transfer import adopt_preprocessor


def _within(owners: str | tuple[str, ...], names: str) -> tuple[str, ...]:
    owners = (owners,) if isinstance(owners, str) else owners
    return tuple(f'{owner}.{name}' for owner in owners for name in names.split())


_HEADS, _TASKS = 'mmdet.models.dense_heads', 'mmdet.models.task_modules'
_RTMDET, _YOLOX = _within(_HEADS, 'RTMDetHead RTMDetSepBNHead'), _within(_HEADS, 'YOLOXHead')
_DINO = _within(_HEADS, 'DINOHead')
_DETRS = _within(_HEADS, 'DETRHead ConditionalDETRHead DABDETRHead DeformableDETRHead') + _DINO
_SOFT_LABEL, _SIM_OTA = (
    _within(_TASKS, 'DynamicSoftLabelAssigner'),
    _within(_TASKS, 'SimOTAAssigner'),
)
_ATSS = _within(_TASKS, 'ATSSAssigner')
# A function is named where it is used, so that another one in its place shows.
_OVERLAPS = _within(_TASKS, 'assigners.iou2d_calculator.bbox_overlaps')
_SAMPLING = (
    _within(_TASKS, 'PseudoSampler.sample SamplingResult.__init__ BboxOverlaps2D') + _OVERLAPS
)
_OF_RTMDET = _within(_RTMDET, 'loss_by_feat get_anchors get_targets _get_targets_single')
_OF_YOLOX = _within(_YOLOX, 'loss_by_feat _get_targets_single')
_OF_DETRS = (
    *_within(_DETRS, 'loss_by_feat loss_by_feat_single get_targets _get_targets_single'),
    *_within(_DINO, 'loss_dn _loss_dn_single'),
    *_within(_TASKS, 'HungarianAssigner BBoxL1Cost IoUCost assigners.match_cost.bbox_overlaps'),
    *_within('mmdet.models.losses.iou_loss', 'GIoULoss giou_loss bbox_overlaps'),
    *_within('mmdet.models.losses', 'L1Loss smooth_l1_loss.l1_loss utils.weight_reduce_loss'),
)


class Twin(NamedTuple):
    """A mixin for objects of exactly these classes. It is imported only if the model has one."""

    mixin: str
    classes: tuple[str, ...]
    sources: Sources  # What it stands in for, or calls in another way than mmdet does.
    behind: bool = False


# The fingerprints are those of mmdet 3.3.0, and of onedl-mmdetection 3.5.1 where that differs.
TWINS = (
    Twin(
        'dynamic_k.RTMDetTargets',
        _RTMDET,
        Sources(_OF_RTMDET + _SOFT_LABEL + _SAMPLING, ('c3129a9c458f',)),
    ),
    Twin(
        'dynamic_k.YOLOXTargets',
        _YOLOX,
        Sources(_OF_YOLOX + _SIM_OTA + _SAMPLING, ('057e6d50d4bf', 'e82bde86ef72')),
    ),
    Twin(
        'dynamic_k.DynamicK',
        _SOFT_LABEL + _SIM_OTA,
        Sources(_SOFT_LABEL + _SIM_OTA, ('34fab111a1ad', 'd199021b2bc7')),
    ),
    Twin('atss.LooplessATSS', _ATSS, Sources(_ATSS, ('334ab4504dfe',))),
    Twin(
        'detr.DETRLosses',
        _DETRS,
        _DETR_SOURCES := Sources(_OF_DETRS, ('be5bcda9ccaa',)),
        behind=True,
    ),
    Twin('detr.DINOLosses', _DINO, _DETR_SOURCES),
)
COCO_METRIC = Sources(('mmdet.evaluation.CocoMetric',), ('2a965f94b794', 'fc373efff9ac'))
# As mmdet's metric finds it. Many users edit its caps and its ranges of area.
COCO_EVALUATOR = Sources(
    ('mmdet.evaluation.metrics.coco_metric.COCOeval', 'pycocotools.cocoeval.Params'),
    ('977516a0698c',),
)


def speed_up_step(runner: Runner) -> None:
    """Call it once the optimizer and the hooks' models are built."""
    if compiles(runner):  # The compiler fuses what it can, and would have to trace the twins.
        return
    parts: dict[str, bool] = {}
    for wrapper in optim_wrappers(runner.optim_wrapper):
        optimizer = getattr(wrapper.optimizer, 'optim', wrapper.optimizer)  # Within ZeRO's.
        parts[type(optimizer).__name__] = adopt_optimizer(optimizer)
    for average in (hook.ema_model for hook in runner.hooks if isinstance(hook, EMAHook)):
        parts[type(average).__name__] = adopt_average(average)
    for module in runner.model.modules():
        if isinstance(module, BaseDataPreprocessor):
            parts[type(module).__name__] = adopt_preprocessor(module)
        parts |= adopt_twins(module)
    lines = (
        f'{verb} {", ".join(names)}'
        for verb, wanted in (('speeds up', True), ('leaves alone', False))
        if (names := [name for name, is_adopted in parts.items() if is_adopted is wanted])
    )
    runner.logger.info(f'fast_step {", and ".join(lines)}.')


def adopt_twins(module: nn.Module) -> dict[str, bool]:
    """For a head and its assigners. Returns whether each that has a twin has got it."""
    parts = {}
    assigners = (part for name, part in vars(module).items() if name.endswith('assigner'))
    for part in (module, *assigners) if hasattr(module, 'assigner') else ():
        for twin in TWINS:
            if isinstance(part, classes := loaded_classes(*twin.classes)):
                is_stock = is_exactly(part, *classes) and twin.sources.are_known()
                if is_stock:
                    file, name = twin.mixin.split('.')
                    mix_in(part, getattr(import_module(f'.{file}', __package__), name), twin.behind)
                parts[type(part).__name__] = is_stock
    return parts


def speed_up_metrics(loop: BaseLoop) -> None:
    for metric in getattr(getattr(loop, 'evaluator', None), 'metrics', ()):
        is_stock = is_exactly(metric, *loaded_classes('mmdet.evaluation.CocoMetric'))
        # With use_mp_eval, mmdet takes mAP at another cap on detections.
        is_wanted = is_stock and not metric.use_mp_eval and _has_hotcoco()
        if is_wanted and COCO_METRIC.are_known() and COCO_EVALUATOR.are_known():
            import_module('mmext.evaluation.coco.fast_coco_metric').FastCocoMetric.adopt(metric)
            loop.runner.logger.info(f'fast_step scores with {type(metric).__name__}.')


@cache
def _has_hotcoco() -> bool:
    return any(digit_version(one.version)[:2] >= (1, 3) for one in distributions(name='hotcoco'))
