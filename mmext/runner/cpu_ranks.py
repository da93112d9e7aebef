"""Lets a config that was written for GPUs run on several CPU ranks, over gloo.

torch is imported late, since the command line imports this before it has chosen the GPUs.
"""

import os
import subprocess
from collections.abc import Iterator
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mmengine.config import Config

_SYNC_BN = ('SyncBN', 'MMSyncBN', 'SyncBatchNorm')


def prepare_cpu_ranks(config: 'Config | dict') -> str | None:
    """If this is one of several ranks without a GPU, join the others and adapt ``config``.

    Returns a line for the log, if that has changed the model.
    """
    from mmengine.device import get_device
    from mmengine.dist import is_distributed

    if config.get('launcher', 'none') != 'none' and get_device() == 'cpu':
        if not is_distributed():
            _join_gloo_group(config)
        if places := adapt_to_cpu_ranks(config):
            return (
                f'SyncBN needs GPUs, so it is plain BN on these CPU ranks, in {", ".join(places)}. '
                'Each rank normalises its own batch.'
            )
    return None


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


def adapt_to_cpu_ranks(config: 'Config | dict') -> list[str]:
    """Take the device ids out of DDP, and make SyncBN plain BN: both need a GPU.

    Returns the places in the config that had SyncBN.
    """
    if config.get('model_wrapper_cfg') is None:
        config['model_wrapper_cfg'] = dict(
            broadcast_buffers=False,
            find_unused_parameters=config.get('find_unused_parameters', False),
        )
    config['model_wrapper_cfg']['device_ids'] = None
    places = ['sync_bn'] if config.get('sync_bn') else []
    config['sync_bn'] = None
    return [*places, *_unsync_batch_norm(config['model'], 'model')]


def _unsync_batch_norm(node: object, place: str) -> Iterator[str]:
    if isinstance(node, dict):
        kind = node.get('type')
        # A config names a class by a string, or in the pure-Python style by the class itself.
        if (kind.__name__ if isinstance(kind, type) else kind) in _SYNC_BN:
            node['type'] = 'BN'
            yield place
        for key, child in node.items():
            yield from _unsync_batch_norm(child, f'{place}.{key}')
    elif isinstance(node, list | tuple):
        for number, child in enumerate(node):
            yield from _unsync_batch_norm(child, f'{place}.{number}')
