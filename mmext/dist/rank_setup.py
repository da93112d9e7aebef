"""Puts a rank on its device: the CPU with gloo, or the one GPU that Slurm shows it.

torch is imported late, since the command line imports this before it has chosen the GPUs.
"""

import os
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING

from mmext.compat.patches import Patches

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from mmext.compat.patches import Patches

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.runner import Runner
    from torch.nn import Module
    from mmengine.config import Config





@contextmanager
def building_for_cpu_ranks(config: 'Config | dict') -> Iterator[None]:
    """If this is one of several ranks without a GPU, join the others, and adapt the block's Runner."""
    from mmengine.device import get_device
    from mmengine.dist import is_distributed
    from mmengine.runner import Runner

    with Patches() as patches:
        if config.get('launcher', 'none') != 'none' and get_device() == 'cpu':
            if not is_distributed():
                _join_gloo_group(config)
            patches.wrap(Runner, 'wrap_model', partial(_wrap_unsynced, bool(config.get('sync_bn'))))
            _adapt_wrapper(config)
        yield


def _wrap_unsynced(
    syncs_all: bool, wrap: Callable, runner: 'Runner', options: dict, model: 'Module'
) -> 'Module':
    """The layers are changed and not the config, since some of RTMDet's are in no config."""
    from mmengine.model import revert_sync_batchnorm

    layers = {name: type(layer) for name, layer in model.named_modules()}
    model = revert_sync_batchnorm(model)
    count = sum(type(layer) is not layers[name] for name, layer in model.named_modules())
    if count or syncs_all:
        runner.logger.warning(
            f'SyncBN needs GPUs, so on these CPU ranks {"all" if syncs_all else count} of its layers '
            'are plain BatchNorm: each rank normalises its own batch.'
        )
    return wrap(runner, options, model)


def _join_gloo_group(config: 'Config | dict') -> None:
    """MMEngine's ``init_dist`` selects a GPU even for gloo, but is skipped once a group exists."""
    import torch.distributed as dist

    env = os.environ
    options = config.get('env_cfg', {}).get('dist_cfg', {})
    names = dict(
        slurm=('SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
        mpi=('OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
        pytorch=('RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    )[config['launcher']]
    if missing := [name for name in names if name not in env]:
        raise ValueError(
            f'--launcher {config["launcher"]} needs {missing[0]}, which that launcher sets: '
            'start through it, or use --nproc'
        )
    env['RANK'], env['WORLD_SIZE'], env['LOCAL_RANK'] = (env[name] for name in names)
    if config['launcher'] == 'slurm' and 'MASTER_ADDR' not in env:
        command = ['scontrol', 'show', 'hostname', env['SLURM_NODELIST']]
        env['MASTER_ADDR'] = subprocess.check_output(command, text=True).split()[0]
    if config['launcher'] != 'pytorch':
        env['MASTER_PORT'] = str(options.get('port') or env.get('MASTER_PORT', 29500))
    dist.init_process_group('gloo', timeout=timedelta(seconds=options.get('timeout') or 1800))


def _adapt_wrapper(config: 'Config | dict') -> None:
    if config.get('model_wrapper_cfg') is None:
        config['model_wrapper_cfg'] = dict(
            broadcast_buffers=False,
            find_unused_parameters=config.get('find_unused_parameters', False),
        )
    config['model_wrapper_cfg']['device_ids'] = None
    config['sync_bn'] = None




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
