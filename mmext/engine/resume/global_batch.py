"""Keeps the images of an update as they were, on whatever number of ranks a job now has.

A rank does the work of several, one batch after another, or else takes a smaller batch. The
sampler is built as for a job of that many ranks. So a step stays a step, and the epochs, the
schedules and EMA need no change.
"""

import math
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from mmengine.runner import Runner
from torch import nn

from mmext.compat.runners import accumulation_of, optim_wrappers, recount_steps
from mmext.core.nested import columns, map_columns
from mmext.core.protocols import DataBatch

from .progress import KEY
from .settings import Settings, changes_between, stored_settings

_SETS_THE_BATCH = ('train_dataloader.batch_size', 'optim_wrapper.accumulative_counts')


class RankShare(NamedTuple):
    batches: int  # Of a rank in a step.
    batch_size: int


def divide(images: float, largest: int, least: int = 1) -> RankShare:
    """The nearest to ``images`` for a rank, in batches of ``least`` to ``largest``."""
    # Far smaller batches would leave the GPU idle, and BatchNorm with little to go by.
    smallest = min(largest, max(least, min(math.ceil(largest / 4), int(images))))
    options = [
        RankShare(max(1, round(images / size)), size) for size in range(largest, smallest - 1, -1)
    ]
    return min(options, key=lambda option: round(abs(math.prod(option) - images), 6))


def ranks_at_start(checkpoint: Mapping, settings: Settings, ranks: int) -> float | None:
    """On how many ranks the config's batches add up to the job's. None if that is to start anew."""
    record = checkpoint.get(KEY) or {}
    legs = record.get('position', {}).get('legs')
    began = record.get('nominal_ranks') or (legs[-1]['world_size'] if legs else None)
    changes = changes_between(stored_settings(checkpoint), settings)
    # The user has fitted the batch to the new ranks.
    is_refitted = any(change.key in _SETS_THE_BATCH for change in changes)
    return None if is_refitted and len(record.get('ranks') or ()) != ranks else began


def keep_batch(runner: Runner, nominal_ranks: float | None) -> float:
    """Divide the job's batch among its ranks. Returns a rank's share, in the config's batches.

    Args:
        nominal_ranks: What ``ranks_at_start`` has given.
    """
    loop, ranks, wanted = runner.train_loop, runner.world_size, runner.resilience.global_batch
    if not wanted and nominal_ranks in (None, ranks):
        return 1
    size, accumulation = (
        runner.cfg.get('train_dataloader', {}).get('batch_size'),
        _accumulation(runner),
    )
    if not (hasattr(loop, 'tracker') and loop.tracker.can_keep_batch and size and accumulation):
        reason = (
            'that needs one optimizer, a resumable loop, and a dataloader that is given as a config'
        )
        if wanted:
            raise ValueError(f'resilience.global_batch={wanted} cannot be kept, since {reason}')
        runner.logger.warning(
            f"The job's batch changes with its ranks. It cannot be kept: {reason}."
        )
        return 1
    if wanted and isinstance(size, list | tuple):
        raise ValueError(
            f'resilience.global_batch={wanted} does not go with a batch_size for each source, '
            f'{size}: leave it out, and the job keeps the batches that it begins with'
        )
    images = float(np.mean(size)) * accumulation  # Of a rank in an update, by the config.
    nominal = wanted / images if wanted else nominal_ranks or ranks
    kept = loop.tracker.keep_batch(nominal, _least_batch(runner.model))
    recount_steps(loop)
    batches = len(loop.tracker.ranks)
    line = (
        f'An update has {kept * images:g} images: each of {ranks} ranks takes {batches} x '
        f'{kept * images / ranks / batches / accumulation:g} in a step'
    )
    if math.isclose(kept, nominal):
        runner.logger.info(f'{line}.')
    else:
        scales = (runner.auto_scale_lr or {}).get('enable')
        rate = 'follows auto_scale_lr' if scales else 'stays, since auto_scale_lr is not enabled'
        runner.logger.warning(
            f"{line}. That is the nearest to the job's {nominal * images:g}. The rate {rate}."
        )
    return kept / ranks


def _least_batch(model: nn.Module) -> int:
    """BatchNorm refuses to train on one value a channel, as an image gives after global pooling."""
    layers = list(model.train().modules())
    is_pooled = any(isinstance(layer, nn.AdaptiveAvgPool2d) for layer in layers)
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d) if is_pooled else nn.BatchNorm1d
    return 1 + any(isinstance(layer, kinds) and layer.training for layer in layers)


def _accumulation(runner: Runner) -> int | None:
    """None if there are several optimizers, whose model makes its updates by itself."""
    if isinstance(config := runner.optim_wrapper, dict):
        return config.get('accumulative_counts', 1) if 'optimizer' in config else None
    wrappers = optim_wrappers(runner.optim_wrapper)
    return accumulation_of(wrappers[0]) if len(wrappers) == 1 else None


def join(batches: list[DataBatch]) -> tuple[DataBatch, list[int]]:
    """One batch for the hooks to see, and the sizes by which ``split`` takes it apart again.

    A batch that is not made of an entry for each image cannot be joined. Hooks then see the first.
    """
    each = [list(columns(batch)) for batch in batches]
    sizes = [{len(column) for column in own} for own in each]
    forms = {tuple(getattr(column, 'shape', ())[1:] for column in own) for own in each}
    if len(forms) > 1 or any(len(own) != 1 for own in sizes):
        return batches[0], []
    joined = (
        torch.cat(parts) if torch.is_tensor(parts[0]) else [one for part in parts for one in part]
        for parts in zip(*each, strict=True)
    )
    return map_columns(batches[0], lambda _: next(joined)), [own.pop() for own in sizes]


def split(batch: DataBatch, sizes: list[int]) -> list[DataBatch]:
    ends = [sum(sizes[: number + 1]) for number in range(len(sizes))]
    spans = (slice(end - size, end) for size, end in zip(sizes, ends, strict=True))
    return [map_columns(batch, itemgetter(span)) for span in spans]
