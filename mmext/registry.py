"""mmext's public names, and their places in MMEngine's registries.

Importing ``mmengine.hooks`` or ``mmdet.datasets`` starts the CUDA driver, so a class is imported
only when a config asks for it.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from .compat.mmcv_ext import supply_missing_operators
from .compat.registries import import_after_own_modules, offer
from .core.errors import naming_missing_packages

# Public name -> its module, and its registry unless no config names it or it replaces mmdet's.
EXPORTS: dict[str, tuple[str, str | None]] = {
    'AspectRatioBatchSampler': ('data.samplers.batch_samplers', None),
    'MultiDataAspectRatioBatchSampler': ('data.samplers.batch_samplers', None),
    'MultiDataSampler': ('data.samplers.samplers', None),
    'SizeBucketBatchSampler': ('data.samplers.size_buckets', 'DATA_SAMPLERS'),
    'TileSampler': ('data.samplers.samplers', 'DATA_SAMPLERS'),
    'ResilientRunner': ('engine.runner', 'RUNNERS'),
    'ResumableEpochBasedTrainLoop': ('engine.loops', 'LOOPS'),
    'ResumableIterBasedTrainLoop': ('engine.loops', 'LOOPS'),
    'SharedDataset': ('data.shared.shared_dataset', 'DATASETS'),
    'FastCocoMetric': ('evaluation.coco.fast_coco_metric', 'METRICS'),
    'FastPhotoMetricDistortion': ('det.distortion', 'TRANSFORMS'),
    'compact_collate': ('data.collate', 'FUNCTIONS'),
    'TileDataset': ('geo.tile_dataset', None),
    'CachedRasterDataset': ('det.dataset', 'DATASETS'),
    'LoadRasterTile': ('adapter.transforms', 'TRANSFORMS'),
    'RescaleBands': ('adapter.transforms', 'TRANSFORMS'),
    'RandomTranspose': ('adapter.augmentation', 'TRANSFORMS'),
    'RandomTurn': ('adapter.augmentation', 'TRANSFORMS'),
    'SceneCocoMetric': ('evaluation.scene_coco_metric', 'METRICS'),
    'SceneF1Metric': ('evaluation.scene_f1_metric', 'METRICS'),
    'BandPreprocessor': ('det.preprocessor', 'MODELS'),
    'CachedRasterSegDataset': ('seg.seg_dataset', 'DATASETS'),
    'SegBandPreprocessor': ('seg.seg_preprocessor', 'MODELS'),
    'BalancedDiceLoss': ('seg.dice_loss', 'MODELS'),
    'SceneIoUMetric': ('evaluation.scene_iou_metric', 'METRICS'),
    'predict_scenes': ('inference.api', None),
    'GPUMemoryHook': ('monitor.hooks.gpu_memory_hook', 'HOOKS'),
    'OOMReportHook': ('monitor.hooks.oom_report_hook', 'HOOKS'),
    'PhaseTimerHook': ('monitor.hooks.phase_timer_hook', 'HOOKS'),
    'HangWatchdogHook': ('monitor.hooks.hang_watchdog_hook', 'HOOKS'),
    'HostMemoryHook': ('monitor.hooks.host_memory_hook', 'HOOKS'),
}
REPLACED = ('AspectRatioBatchSampler', 'MultiDataAspectRatioBatchSampler', 'MultiDataSampler')


def load(name: str) -> Callable:
    with naming_missing_packages(name):
        return getattr(import_module(f'mmext.{EXPORTS[name][0]}'), name)


def install() -> None:
    if find_spec('mmengine') is None:
        return
    supply_missing_operators()
    import_module('mmext.compat.config_copies').hide_tokens_from_runners()
    if find_spec('torch'):  # MMEngine does not require it.
        import_module('mmext.compat.safe_loading').allow_mmengines_classes()
    roots = import_module('mmengine.registry')
    for name, (_, registry) in EXPORTS.items():
        if registry is not None:
            offer(getattr(roots, registry), name, partial(load, name))

    try:
        from mmdet.registry import DATA_SAMPLERS, MODELS
    except (ImportError, AssertionError):  # mmdet is absent, or refuses mmcv's version.
        return
    # mmdet's samplers can be taken out of its registry only once it has put them in.
    import_after_own_modules(DATA_SAMPLERS, 'mmext.data.samplers.replace')
    import_after_own_modules(MODELS, 'mmext.compat.object_stores')
