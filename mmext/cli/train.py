"""Train a model, with the flags of mmdet's tools/train.py."""

import argparse
from functools import partial
from typing import TYPE_CHECKING

from mmext.dist.env import job_env
from mmext.engine.runner_options import HasResilience, StartRequest

from .arguments import whole_int
from .launch import add_job_arguments, build_runner, run_job

if TYPE_CHECKING:
    from mmengine.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser)
    parser.add_argument('--amp', action='store_true', help='train in mixed precision, on a GPU')
    parser.add_argument(
        '--auto-scale-lr', action='store_true', help="scale the learning rate by the job's batch"
    )
    parser.add_argument(
        '--resume',
        nargs='?',
        const='auto',
        metavar='CHECKPOINT',
        help="go on from this checkpoint, or from the work directory's latest",
    )
    parser.add_argument(
        '--max-restarts',
        type=whole_int,
        default=0,
        metavar='N',
        help='restart the ranks up to N times if one dies or hangs, each time from the newest checkpoint',
    )


def run(args: argparse.Namespace) -> int:
    from mmext.engine.checkpoint.work_folder import existing_checkpoint

    checkpoint = None if args.resume in (None, 'auto') else existing_checkpoint(args.resume)
    if args.max_restarts and not job_env.reports_folder:  # Or else tools/slurm_train.sh restarts.
        if args.launcher in ('slurm', 'mpi'):
            raise ValueError(
                f'--max-restarts does not go with --launcher {args.launcher}: use '
                'tools/slurm_train.sh, or start one task on each machine, with --nproc'
            )
        args.nproc = args.nproc or 1
    return run_job(args, partial(_train, args, checkpoint))


def _train(args: argparse.Namespace, checkpoint: str | None, config: 'Config') -> None:
    from mmext.engine.models import drop_amp_on_cpu

    if not config.get('optim_wrapper'):
        raise ValueError(f'{args.config} has no optim_wrapper: it is not a config for training')
    if args.amp:
        config.optim_wrapper.update(type='AmpOptimWrapper', loss_scale='dynamic')
    amp_skipped = drop_amp_on_cpu(config.optim_wrapper)
    if args.auto_scale_lr:
        if 'base_batch_size' not in (config.get('auto_scale_lr') or {}):
            raise ValueError(
                f'--auto-scale-lr needs the batch that the learning rate of {args.config} was '
                'tuned for: add auto_scale_lr = dict(base_batch_size=16), with your number'
            )
        config.auto_scale_lr.enable = True
    request = StartRequest(bool(config.get('resume')), config.get('load_from'), args.resume)
    if args.resume is not None:
        config.resume, config.load_from = True, checkpoint

    runner = build_runner(config, args)
    if isinstance(runner, HasResilience):
        runner.request = request
    if amp_skipped:
        runner.logger.warning('Mixed precision needs a GPU: training in full precision')
    runner.train()
