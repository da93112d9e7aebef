"""Answers, from a config alone, how a job will be split and whether it will fit."""

import math
from dataclasses import dataclass, replace

import numpy as np
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.compat.datasets import cached_leaves, explaining_empty_datasets, leaves
from mmext.compat.heads import check_num_classes, class_lists
from mmext.compat.pipelines import refuse_to_drop_bands
from mmext.compat.stock_samplers import is_endless, pretending
from mmext.core.protocols import HasTiles
from mmext.core.sizes import GIB, format_size
from mmext.data.position import describe_sharding
from mmext.monitor.findings.memory_use import MORE_GPUS
from mmext.monitor.probes.batch import size_divisor
from mmext.monitor.probes.model_memory import model_memory, tensor_bytes

from .dry_run import DryRun
from .forecast import Forecast, Load, largest
from .worst_batch import WorstBatch, find_worst_batch

_MOST_BATCH = 4096
# Real peaks, with cuDNN's workspace and the allocator's waste, lie up to about 15% above the count.
_MARGIN = 1.2
_CONTEXT, _NCCL = GIB, GIB // 2  # What CUDA and NCCL hold outside torch's allocator.


@dataclass(frozen=True)
class Verdict:
    """Sizes are in bytes. Without ``gpu_memory``, the fields that need it are None or empty."""

    split: str
    steps_per_epoch: int
    cache_bytes: int  # For each machine.
    prefetch_bytes: int  # For each rank.
    worst_batches: dict[str, dict]  # For train and val: shape, boxes, file, peak_tensor_bytes.
    peak_tensor_bytes: int
    parts: dict[str, int]
    left_out: str
    gpu_memory: int | None
    fits: bool | None
    max_batch_size: int | None
    advice: list[str]
    usual_peak_bytes: int = 0  # Of training, over batches of one orientation.
    needed_bytes: int = 0  # The peak, plus a margin for all that is not counted.


def check_job(config: Config, world_size: int = 1, gpu_memory: int | None = None) -> Verdict:
    if not config.get('train_dataloader'):
        raise ValueError('the config has no train_dataloader: there is no job to check')
    loaders = _loaders(config, world_size)
    dry_run = DryRun(config)
    datasets = list(leaves(loaders['train'].dataset))
    check_num_classes(dry_run.model, class_lists(datasets), allows_spare=True)
    if any(isinstance(dataset, HasTiles) for dataset in datasets):
        refuse_to_drop_bands(dry_run.model)
    np.random.seed(0)
    divisor = size_divisor(dry_run.model)
    worst = {mode: find_worst_batch(loader, divisor) for mode, loader in loaders.items()}
    if side := dry_run.batch_side:
        load = worst['train'].load._replace(shape=(side, side))
        worst['train'] = replace(worst['train'], load=load, usual_loads=(load,))
    forecasts = {mode: dry_run.forecast(worst[mode], mode == 'train') for mode in worst}
    # Where sources differ in batch size, the most pixels need not take the most memory.
    costliest = max(worst['train'].load, *worst['train'].usual_loads, key=forecasts['train'])
    worst['train'] = replace(worst['train'], load=costliest)

    parts, resident = _model_bytes(config, dry_run, world_size)
    peaks = {mode: resident + forecasts[mode](worst[mode].load) for mode in worst}
    usual = resident + max(map(forecasts['train'], worst['train'].usual_loads))
    peak = max(peaks.values())
    parts['activations'] = max(0, peak - sum(parts.values()))

    outside = _CONTEXT + _NCCL * (world_size > 1)
    needed = {mode: math.ceil(_MARGIN * peaks[mode]) + outside for mode in worst}
    most, advice, too_large = None, [], []
    if gpu_memory is not None:
        free = int((gpu_memory - outside) / _MARGIN) - resident
        most = _largest_batch(forecasts['train'], worst['train'], free)
        too_large = [mode for mode in worst if needed[mode] > gpu_memory]
        advice = [_advice(mode, worst[mode], forecasts[mode], free, divisor) for mode in too_large]
        advice += [MORE_GPUS] if advice else []

    train = loaders['train']
    return Verdict(
        split=describe_sharding(train, world_size),
        steps_per_epoch=_steps(train, world_size),
        cache_bytes=_cache_bytes(loaders),
        prefetch_bytes=worst['train'].input_bytes
        * (1 + train.num_workers * (train.prefetch_factor or 0)),
        worst_batches={
            mode: dict(
                shape=[found.load.batch, found.channels, *found.load.shape],
                boxes=found.boxes,
                file=found.largest_file,
                peak_tensor_bytes=peaks[mode],
            )
            for mode, found in worst.items()
        },
        peak_tensor_bytes=peak,
        parts=parts,
        left_out=_left_out(config, dry_run, outside),
        gpu_memory=gpu_memory,
        fits=None if gpu_memory is None else not too_large,
        max_batch_size=most,
        advice=advice,
        usual_peak_bytes=usual,
        needed_bytes=max(needed.values()),
    )


def _left_out(config: Config, dry_run: DryRun, outside: int) -> str:
    text = (
        f'Only tensors are counted, so the size needed adds {_MARGIN - 1:.0%} for cuDNN and '
        f'fragmentation, and {format_size(outside)} for CUDA itself.'
    )
    if config.get('env_cfg', {}).get('cudnn_benchmark'):
        text += ' With cudnn_benchmark, the log also counts the workspaces that cuDNN tries out.'
    if dry_run.skips_amp:
        text += ' Without a GPU, mixed precision is counted as full precision.'
    return text


@explaining_empty_datasets()
def _loaders(config: Config, world_size: int) -> dict[str, DataLoader]:
    init_default_scope(config.get('default_scope') or 'mmdet')
    configs = {mode: config.get(f'{mode}_dataloader') for mode in ('train', 'val')}
    # Samplers only ask how many ranks there are, and would refuse here what they refuse in the job.
    with pretending(0, world_size):
        return {mode: Runner.build_dataloader(c, seed=0) for mode, c in configs.items() if c}


def _model_bytes(config: Config, dry_run: DryRun, world_size: int) -> tuple[dict[str, int], int]:
    """The model's parts at the peak, and what it holds between steps."""
    parts = model_memory(dry_run.model, dry_run.wrapper, training=True)
    buffers = tensor_bytes(dry_run.model.buffers())
    if dry_run.shards_optimizer:
        parts['optimizer'] = round(parts['optimizer'] * _largest_shard(dry_run.model, world_size))
    if any(map(_keeps_averages_on_the_device, config.get('custom_hooks') or ())):
        parts['ema'] = parts['parameters'] + buffers
    if world_size > 1:
        are_views = (config.get('model_wrapper_cfg') or {}).get('gradient_as_bucket_view')
        parts['buckets'] = parts['gradients']
        parts['gradients'] *= not are_views
    # Without accumulation the gradients are freed between steps, and the dry run counts them.
    kept = dict(parts, gradients=parts['gradients'] * dry_run.accumulates)
    if dry_run.accumulates:  # ResilientRunner keeps a copy of them, in case a batch is bad.
        kept['copy'] = parts.get('buckets', parts['gradients'])
    return parts, sum(kept.values()) + buffers


def _keeps_averages_on_the_device(hook: dict) -> bool:
    return 'EMA' in str(hook.get('type')) and str(hook.get('device')) != 'cpu'


def _largest_shard(model: torch.nn.Module, world_size: int) -> float:
    """The largest shard's share of the state. ZeRO deals whole parameters, the largest first."""
    shards = np.zeros(world_size)
    for size in sorted((p.numel() for p in model.parameters() if p.requires_grad), reverse=True):
        shards[shards.argmin()] += size
    return shards.max() / shards.sum()


def _cache_bytes(loaders: dict[str, DataLoader]) -> int:
    cached = cached_leaves(loader.dataset for loader in loaders.values())
    return min(cached[0].cache_budget, sum(leaf.decoded_bytes for leaf in cached)) if cached else 0


def _steps(loader: DataLoader, world_size: int) -> int:
    if is_endless(loader.batch_sampler):
        return math.ceil(len(loader) / world_size)  # The len() of an endless sampler is not split.
    return len(loader)


def _largest_batch(forecast: Forecast, worst: WorstBatch, free: int) -> int:
    def fits(times: int) -> bool:
        return forecast(worst.load._replace(batch=times * worst.least_batch)) <= free

    return largest(fits, _MOST_BATCH // worst.least_batch) * worst.least_batch


def _advice(mode: str, worst: WorstBatch, forecast: Forecast, free: int, divisor: int) -> str:
    load = worst.load
    height, width = load.shape

    def shrunk(percent: int) -> Load:
        """Scales the load, to sides that the preprocessor will not pad."""
        rows, columns = (max(1, side * percent // 100 // divisor) for side in load.shape)
        return load._replace(shape=(rows * divisor, columns * divisor))

    cures = []
    if forecast.follows_size and (percent := largest(lambda p: forecast(shrunk(p)) <= free, 100)):
        new_height, new_width = shrunk(percent).shape
        cures.append(f'resize, crop or tile them to at most {new_width} x {new_height}')
    if batch := _largest_batch(forecast, worst, free):
        cures.append(f'set {mode}_dataloader.batch_size={batch}')
    if not cures and forecast(load._replace(original=load.shape)) <= free:
        cures.append('lower max_per_img, since masks are pasted at the size of the original image')
    hopeless = 'even small ones do not' if forecast.follows_size else 'even one does not'
    return (
        f'In {mode}, images reach the model at {width} x {height} px, {load.batch} at a time: '
        f'{", or ".join(cures or [f"{hopeless} fit, so use a smaller model"])}.'
    )
