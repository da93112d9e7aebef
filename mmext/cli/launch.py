"""Starts the ranks of a job, and a Runner in each: NCCL on GPUs, and gloo without them."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from mmext.core.errors import JobStopped
from mmext.dist.devices import refuse_unusable_gpus
from mmext.dist.env import job_env
from mmext.dist.siblings import ending_with_siblings
from mmext.dist.signals import ignore_stop_signals, stop_request

from . import endings, launcher
from .arguments import add_config_arguments, importing, load_config, positive_int

if TYPE_CHECKING:
    from mmengine.config import Config
    from mmengine.runner import Runner


def add_job_arguments(parser: argparse.ArgumentParser) -> None:
    add_config_arguments(parser)
    parser.add_argument('--work-dir', help='for logs and checkpoints; work_dirs/CONFIG by default')
    parser.add_argument(
        '--nproc',
        type=positive_int,
        help='start this many ranks here; NNODES, NODE_RANK, MASTER_ADDR and PORT join machines',
    )
    parser.add_argument(
        '--launcher',
        choices=('none', 'pytorch', 'slurm', 'mpi'),
        help='what started this process; torchrun is recognised without it',
    )
    parser.set_defaults(max_restarts=0, runner=None)
    parser.add_argument('--local-rank', '--local_rank', type=int, help=argparse.SUPPRESS)


def run_rank(args: argparse.Namespace) -> int:
    """Run the command so that torchrun, if it started it, ends its own output with the error."""
    if not job_env.is_torchrun:
        return args.run(args)
    from torch.distributed.elastic.multiprocessing.errors import record

    return record(args.run)(args)


def run_job(args: argparse.Namespace, work: Callable[['Config'], None]) -> int:
    """Do the work as one rank, or with ``--nproc`` start the ranks. Returns the exit status."""
    status = 0
    with stop_request.listening(), endings.reporting(args):
        config = job_config(args)
        with importing(args):
            from mmext.compat.datasets import explaining_empty_datasets
        try:
            with ending_with_siblings(), explaining_empty_datasets():
                work(config)
            status = endings.status_after_training(
                len(getattr(args.runner, 'failed_validations', ()))
            )
        except JobStopped as stop:
            status = endings.status_after_stop(stop.signal)
        leave_group()
    if config.launcher != 'none':  # A launcher may pass on a signal that the ranks have handled.
        ignore_stop_signals()
    return status


def job_config(args: argparse.Namespace) -> 'Config':
    """The config for this rank. With ``--nproc``, this process runs the ranks and exits instead."""
    config = load_config(args)
    refuse_unusable_gpus()
    if args.nproc and not job_env.is_torchrun:
        check_gpu_count(args.nproc)
        args.job_started = True
        sys.exit(launcher.launch(args.nproc, args.argv, args.max_restarts))
    if args.local_rank is not None:
        os.environ.setdefault('LOCAL_RANK', str(args.local_rank))
    config.launcher = args.launcher or ('pytorch' if job_env.is_torchrun else 'none')
    is_one_of_several = job_env.is_torchrun and job_env.rank_info('pytorch').world_size > 1
    if config.launcher == 'none' and is_one_of_several:
        raise ValueError('--launcher none would make each rank a job of its own: leave it out')
    default = os.path.join('work_dirs', Path(args.config).stem)
    config.work_dir = args.work_dir or config.get('work_dir') or default
    return config


def check_gpu_count(nproc: int) -> None:
    import torch

    if 0 < (gpus := torch.cuda.device_count()) < nproc:
        raise ValueError(
            f'{nproc} ranks need {nproc} GPUs, but {gpus} are visible: lower the number of ranks, '
            'or widen --devices, visible_devices or CUDA_VISIBLE_DEVICES'
        )


def build_runner(config: 'Config', args: argparse.Namespace) -> 'Runner':
    with importing(args):
        from mmengine.registry import RUNNERS
        from mmengine.runner import Runner

        from mmext.compat.classes import with_mixin
        from mmext.compat.torch_internals import use_whole_teams
        from mmext.dist.rank_setup import setting_up_rank
        from mmext.engine.base_runner import BaseRunner
        from mmext.engine.runner import ResilientRunner

        if config.get('default_scope') == 'mmdet':
            with suppress(ImportError):  # The Runner says so, if it does need mmdet.
                import mmdet.models  # noqa: F401

    use_whole_teams()
    runner_class = kind = config.get('runner_type', Runner)
    if isinstance(kind, str):
        # Only look the class up here. A Runner that was built inside this block would lose its
        # default scope when the block ends.
        with RUNNERS.switch_scope_and_registry(config.get('default_scope')) as runners:
            runner_class = runners.get(kind)
    if runner_class is None:
        raise ValueError(
            f"runner_type={kind!r} is not a registered runner: write 'ResilientRunner' or "
            "'Runner', or add the module that registers it to custom_imports"
        )
    is_resilient = issubclass(runner_class, ResilientRunner)
    if not is_resilient:
        _refuse_restarts(config, args)
    if not is_resilient or args.command != 'train':
        stop_request.stop_listening()
    args.job_started = True
    if issubclass(runner_class, Runner) and not is_resilient:
        runner_class = with_mixin(runner_class, BaseRunner)
    with nullcontext() if is_resilient else setting_up_rank(config):
        args.runner = runner_class.from_cfg(config)
    return args.runner


def _refuse_restarts(config: 'Config', args: argparse.Namespace) -> None:
    """Another runner would start afresh, over the checkpoints of the attempt before."""
    requeued = job_env.restarts and args.launcher == 'slurm' and job_env.is_slurm_script
    if args.max_restarts or (requeued and not config.get('resume')):
        raise ValueError(
            f'{"--max-restarts" if args.max_restarts else "A requeued job"} needs runner_type = '
            f"'ResilientRunner' in {args.config}, so that a restart resumes"
        )


def leave_group() -> None:
    import torch.distributed as dist

    if dist.is_initialized():
        # No rank exits while another may still need the store, which rank 0 may be hosting.
        dist.barrier()
        dist.destroy_process_group()
