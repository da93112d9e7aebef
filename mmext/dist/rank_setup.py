"""Puts a rank on its device: the CPU with gloo, or the one GPU that Slurm shows it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist
from mmengine.config import Config
from mmengine.device import get_device

from mmext.compat.collectives import forget_earlier_attempts
from mmext.compat.patches import Patches

from .env import job_env


@contextmanager
def setting_up_rank(config: Config | dict) -> Iterator[None]:
    """Build the Runner within this block."""
    launcher = config.get('launcher', 'none')
    task = job_env.slurm_local_rank if launcher == 'slurm' else None
    gpus = 0 if task is None else torch.cuda.device_count()
    with Patches() as patches:
        if job_env.torchrun_restarts:
            forget_earlier_attempts(patches, job_env.torchrun_restarts)
        if launcher != 'none' and get_device() == 'cpu' and not dist.is_initialized():
            _join_gloo_group(launcher, config.get('env_cfg', {}).get('dist_cfg', {}))
        if task is not None and gpus:
            # MMEngine takes it for the number of the GPU. Under --gpus-per-task, each task's GPUs
            # are numbered from 0.
            patches.set_variable('SLURM_LOCALID', str(task % gpus))
        try:
            yield
        except RuntimeError as error:  # NCCL connects the ranks in the Runner's constructor.
            if gpus != 1 or 'NCCL' not in str(error) or 'cuda' not in str(error).lower():
                raise
            raise ValueError(
                'NCCL cannot connect the ranks, most likely since Slurm hides the GPUs of the other '
                'tasks from each, as it does under --gpus-per-task: add --gpu-bind=none to srun'
            ) from error


def _join_gloo_group(launcher: str, options: Mapping) -> None:
    """MMEngine's ``init_dist`` selects a GPU even for gloo, but is skipped once a group exists."""
    ranks = map(str, job_env.rank_info(launcher))
    os.environ.update(zip(('RANK', 'WORLD_SIZE', 'LOCAL_RANK'), ranks, strict=True))
    os.environ['MASTER_ADDR'] = job_env.address(launcher)
    if launcher != 'pytorch':
        os.environ['MASTER_PORT'] = str(options.get('port') or job_env.port)
    dist.init_process_group('gloo', timeout=timedelta(seconds=options.get('timeout') or 1800))
