"""Decides which checkpoint a run goes on from, and tells of restarts and of damaged files."""

import os
from pathlib import Path

from mmengine import dist
from mmengine.runner import Runner

from mmext.core.attempts import job_name, restart_count
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.history import attempts_up_to
from mmext.monitor.records.journal import Journal
from mmext.upstream.checkpoint_hook import checkpoint_hooks, is_local, local_folder
from mmext.upstream.runners import as_on_rank_0

from .checkpoints.choosing import Choice, choose, damage
from .checkpoints.writing import POINTER


def newest_checkpoint(runner: Runner, own_only: bool) -> str | None:
    """Call this on every rank.

    Args:
        own_only: Pass over what other jobs have left in the work folder, as a restart must.
    """
    work_dir, choice = Path(runner.work_dir), Choice()
    if runner.rank == 0:
        suffixes = {'.pth', *(Path(hook.filename_tmpl).suffix for hook in checkpoint_hooks(runner))}
        job = job_name() if own_only else None
        choice = choose(work_dir, Path(local_folder(runner)), suffixes, job)
    choice = as_on_rank_0(choice)
    faults = '; '.join(f'{path}: {fault}' for path, fault in choice.damaged.items())
    if not (choice.path or own_only) and (faults or (work_dir / POINTER).exists()):
        raise ValueError(
            f'{work_dir} had checkpoints, but none can be resumed ({faults or "they are gone"}). '
            'Name one with --resume FILE, or leave --resume out to train from the start.'
        )
    journal = Journal(runner, 'checkpoints')
    if faults and runner.rank == 0:
        message = f'Passed over {faults}. Training goes on from {choice.path or "its start"}.'
        journal.warn(Finding('damaged_checkpoint', 0, message), files=list(choice.damaged))
    if not choice.has_optimizer:
        runner.logger.warning(f'{choice.path} has no optimizer, whose state starts afresh.')
    if not (choice.path or own_only):
        others = f' ({", ".join(choice.others)}: no optimizer)' if choice.others else ''
        runner.logger.warning(f'{work_dir} has no checkpoint to resume{others}: starting afresh.')
    return choice.path


def refuse_damaged(path: str) -> None:
    """Call this on every rank, for a checkpoint that the user has named."""
    checks = dist.is_main_process() and is_local(path) and os.path.isfile(path)
    if fault := as_on_rank_0(damage(path) if checks else None):
        raise ValueError(
            f'{path} cannot be resumed: {fault}. --resume without a file takes the newest '
            'checkpoint that is whole.'
        )


def report_restart(runner: Runner, source: str | None) -> None:
    journal = Journal(runner, 'restarts')
    if runner.rank == 0:
        earlier = attempts_up_to(journal.folder)[:-1]
        cause = f' The run before it {earlier[-1].ending}.' if earlier else ''
        where = f'after step {runner.iter}, from {source}' if source else 'from the start'
        journal.warn(Finding('restarted', 0, f'Restart {restart_count()} goes on {where}.{cause}'))
