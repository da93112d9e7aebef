"""Answers, from a config alone, how a job will be split and whether it will fit."""

import math
from dataclasses import dataclass, replace

import numpy as np
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.core.job_split import describe_split
from mmext.memory.batch import size_divisor
from mmext.memory.model import model_memory, tensor_bytes
from mmext.memory.remedies import MORE_GPUS
from mmext.upstream.datasets import cached_leaves
from mmext.upstream.samplers import is_endless, pretending

from .forecast import Forecast, Load, largest
from .rehearsal import Rehearsal
from .worst_batch import WorstBatch, find_worst_batch

_MOST_BATCH = 4096


@dataclass(frozen=True)
class Verdict:
    """Sizes are in bytes. The last three are None or empty without a GPU size to compare with."""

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


def check_job(config: Config, world_size: int = 1, gpu_memory: int | None = None) -> Verdict:
    if not config.get('train_dataloader'):
        raise ValueError('the config has no train_dataloader: there is no job to check')
    loaders = _loaders(config, world_size)
    rehearsal = Rehearsal(config)
    np.random.seed(0)
    worst = {
        m: find_worst_batch(loader, size_divisor(rehearsal.model)) for m, loader in loaders.items()
    }
    if side := rehearsal.batch_side:
        worst['train'] = replace(
            worst['train'], load=worst['train'].load._replace(shape=(side, side))
        )
    forecasts = {mode: rehearsal.forecast(worst[mode], mode == 'train') for mode in worst}

    parts, resident = _model_bytes(config, rehearsal, world_size)
    peaks = {mode: resident + forecasts[mode](worst[mode].load) for mode in worst}
    peak = max(peaks.values())
    parts['activations'] = max(0, peak - sum(parts.values()))

    most, advice = None, []
    if gpu_memory is not None:
        room = gpu_memory - resident
        most = _largest_batch(forecasts['train'], worst['train'].load, room)
        too_large = [mode for mode in worst if peaks[mode] > gpu_memory]
        advice = [_advice(mode, worst[mode], forecasts[mode], room) for mode in too_large]
        advice += [MORE_GPUS] if advice else []

    train = loaders['train']
    return Verdict(
        split=describe_split(train, world_size),
        steps_per_epoch=_steps(train, world_size),
        cache_bytes=_cache_bytes(loaders),
        prefetch_bytes=worst['train'].input_bytes
        * (1 + train.num_workers * (train.prefetch_factor or 0)),
        worst_batches={
            mode: dict(
                shape=[found.load.batch, len(found.crowded['inputs']), *found.load.shape],
                boxes=found.boxes,
                file=found.largest_file,
                peak_tensor_bytes=peaks[mode],
            )
            for mode, found in worst.items()
        },
        peak_tensor_bytes=peak,
        parts=parts,
        left_out=(
            'Only tensors are counted. The CUDA context, cuDNN workspace and fragmentation come on '
            'top, so leave some room.'
            + ' Without a GPU, mixed precision is counted as full precision.'
            * rehearsal.skips_amp
        ),
        gpu_memory=gpu_memory,
        fits=None if gpu_memory is None else peak <= gpu_memory,
        max_batch_size=most,
        advice=advice,
    )


def _loaders(config: Config, world_size: int) -> dict[str, DataLoader]:
    init_default_scope(config.get('default_scope') or 'mmdet')
    configs = {mode: config.get(f'{mode}_dataloader') for mode in ('train', 'val')}
    # Samplers only ask how many ranks there are, and would refuse here what they refuse in the job.
    with pretending(0, world_size):
        return {mode: Runner.build_dataloader(c, seed=0) for mode, c in configs.items() if c}


def _model_bytes(
    config: Config, rehearsal: Rehearsal, world_size: int
) -> tuple[dict[str, int], int]:
    """The model's parts at the peak, and what it holds between steps."""
    parts = model_memory(rehearsal.model, rehearsal.wrapper, training=True)
    averages = any('EMA' in str(hook.get('type')) for hook in config.get('custom_hooks') or ())
    parts['parameters'] *= 1 + averages
    buffers = tensor_bytes(rehearsal.model.buffers())
    # DDP keeps a second copy of the gradients, and accumulation keeps the first between steps.
    kept_gradients = parts['gradients'] * ((world_size > 1) + rehearsal.accumulates)
    parts['gradients'] *= 1 + (world_size > 1)
    return parts, parts['parameters'] + parts['optimizer'] + buffers + kept_gradients


def _cache_bytes(loaders: dict[str, DataLoader]) -> int:
    cached = cached_leaves(loader.dataset for loader in loaders.values())
    return min(cached[0].cache_budget, sum(leaf.decoded_bytes for leaf in cached)) if cached else 0


def _steps(loader: DataLoader, world_size: int) -> int:
    if is_endless(loader.batch_sampler):
        return math.ceil(len(loader) / world_size)  # The len() of an endless sampler is not split.
    return len(loader)


def _largest_batch(forecast: Forecast, load: Load, room: int) -> int:
    return largest(lambda batch: forecast(load._replace(batch=batch)) <= room, _MOST_BATCH)


def _advice(mode: str, worst: WorstBatch, forecast: Forecast, room: int) -> str:
    load = worst.load
    height, width = load.shape

    def shrunk(percent: int) -> Load:
        return load._replace(shape=(height * percent // 100, width * percent // 100))

    cures = []
    if percent := largest(lambda percent: forecast(shrunk(percent)) <= room, 100):
        new_height, new_width = shrunk(percent).shape
        cures.append(f'resize, crop or tile them to at most {new_width} x {new_height}')
    if batch := _largest_batch(forecast, load, room):
        cures.append(f'set {mode}_dataloader.batch_size={batch}')
    if not cures and forecast(load._replace(original=load.shape)) <= room:
        cures.append('lower max_per_img, since masks are pasted at the size of the original image')
    return (
        f'In {mode}, images reach the model at {width} x {height} px, {load.batch} at a time: '
        f'{", or ".join(cures or ["even small ones do not fit, so use a smaller model"])}.'
    )
