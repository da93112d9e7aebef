"""Puts a rank on its GPU where Slurm shows each task only its own."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmext.compat.patches import Patches

if TYPE_CHECKING:
    from mmengine.config import Config


def building_for_own_gpus(config: 'Config | dict') -> Patches:
    """Build the Runner within this block.

    MMEngine takes a task's number on its machine for the number of its GPU. Under --gpus-per-task,
    each task's GPUs are numbered from 0.
    """
    import torch  # Late, since the command line imports this before it has chosen the GPUs.

    patches, task = Patches(), os.environ.get('SLURM_LOCALID')
    if config.get('launcher') == 'slurm' and task and (gpus := torch.cuda.device_count()):
        patches.set_variable('SLURM_LOCALID', str(int(task) % gpus))
        if gpus == 1:
            patches.enter_context(_explaining_hidden_gpus())
    return patches


@contextmanager
def _explaining_hidden_gpus() -> Iterator[None]:
    """NCCL connects the ranks at their first collective, which is in the Runner's constructor."""
    try:
        yield
    except RuntimeError as error:
        if 'NCCL' not in str(error) or 'cuda' not in str(error).lower():
            raise
        raise ValueError(
            'NCCL cannot connect the ranks, most likely since Slurm hides the GPUs of the other '
            'tasks from each, as it does under --gpus-per-task: add --gpu-bind=none to srun'
        ) from error
