"""Decides what a run starts from: a checkpoint to go on with, weights to begin with, or neither."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.compat.object_stores import is_on_store
from mmext.compat.safe_loading import read_checkpoint
from mmext.core.tokens import without_tokens
from mmext.data.kept_tiles import stored_tiling
from mmext.dist.env import job_env
from mmext.engine.checkpoint.checkpoint_hook import checkpoint_hooks
from mmext.engine.checkpoint.choosing import CheckpointNames, Choice, damage
from mmext.engine.runner_options import StartRequest
from mmext.monitor.findings.finding import Finding
from mmext.monitor.job_log import stored_log
from mmext.monitor.records.history import Precedents, attempts_up_to
from mmext.monitor.records.record_files import FOLDER
from mmext.monitor.records.recorder import Recorder

from .global_batch import ranks_at_start
from .progress import KEY
from .settings import Settings, changes_between, classes_of, stored_settings

ORIGINS_KEY = 'mmext_origins'  # In a checkpoint's meta.


@dataclass(frozen=True)
class Start:
    path: str | None = None
    resumes: bool = False  # Or else only the file's weights are loaded.
    is_newest: bool = False  # If so, the checkpoints in the job's folders are this run's own.
    # What must be known before the checkpoint is loaded:
    step: int = 0
    nominal_ranks: float | None = None
    tiling: dict | None = None  # None if the checkpoint could not be looked into.
    logs: dict = field(default_factory=dict)  # Empty unless the run goes on with the folder's job.


def origin_name(runner: Runner, path: str) -> str:
    """How a checkpoint names a file that its run, or one before it, was told to start from."""
    if runner.checkpoints.folder_with(path):  # The job's folders may be moved.
        return os.path.basename(path)
    return str(without_tokens(path)) if '://' in path else os.path.abspath(os.path.expanduser(path))


def origin_stamp(meta: Mapping) -> str:
    """By this, such a file is known under another path too."""
    return '/'.join(str(meta.get(key)) for key in ('experiment_name', 'time', 'iter'))


def decide_start(
    runner: Runner, request: StartRequest, settings: Settings, is_restart: bool
) -> Start:
    """On rank 0. A restart goes on from its job's newest checkpoint, or else does as it was told."""
    start = _as_requested(runner, request, settings, is_restart)
    if not start.is_newest:
        _refuse_parts_in_the_folder(runner, settings)
    if not (start.path and start.resumes):  # The job may have ended before its first checkpoint.
        return replace(start, logs=Precedents.of(Path(runner.log_dir, FOLDER)).logs)
    with suppress(RuntimeError):  # A file from before torch 1.6 cannot be mapped.
        if _is_file(start.path):
            checkpoint = read_checkpoint(
                runner.checkpoints.fetch(start.path), is_own=start.is_newest, mmap=True
            )
            meta = checkpoint.get('meta', {})
            logs = stored_log(meta) if runner.checkpoints.folder_with(start.path) else {}
            ranks = ranks_at_start(checkpoint, settings, runner.world_size)
            step, tiling = meta.get('iter', 0), stored_tiling(checkpoint)
            return replace(start, step=step, nominal_ranks=ranks, tiling=tiling, logs=logs)
    return start


def _refuse_parts_in_the_folder(runner: Runner, settings: Settings) -> None:
    """Unlike ``load_from``, the files of an ``init_cfg`` or a teacher are read at every start."""
    names = CheckpointNames(checkpoint_hooks(runner))
    for key, value in settings.items():
        path = value.strip('\'"')
        is_checkpoint = key.startswith('model.') and names.parse(os.path.basename(path))
        if is_checkpoint and runner.checkpoints.folder_with(path):
            raise ValueError(
                f'{key}={value} is an earlier checkpoint of this folder, which this run would set '
                'aside and then miss at a resume: copy it elsewhere and name the copy, or give '
                'this job another work_dir'
            )


def _as_requested(
    runner: Runner, request: StartRequest, settings: Settings, is_restart: bool
) -> Start:
    source = request.load_from and str(request.load_from)
    if is_restart and not request.takes_newest:
        choice = runner.checkpoints.find_newest(job_env.job_name, source)
        _tell_of(runner, choice)
        if choice.path:
            return Start(choice.path, resumes=True, is_newest=not choice.has_rival)
    if request.checkpoint:
        return _from_named(runner, request.checkpoint)
    if not request.takes_newest:
        return Start(source)

    choice = runner.checkpoints.find_newest(weights=source)
    may_be_point = request.resume and not (request.flag and choice.path)
    origins = choice.meta.get(ORIGINS_KEY, ())
    if source and may_be_point and _is_new_point(runner, source, settings, origins):
        return _from_named(runner, source)
    if not choice.path and (choice.damaged or runner.checkpoints.had_any()):
        raise ValueError(
            f'{runner.checkpoints.saving[0].location} had checkpoints, but none can be resumed '
            f'({_faults(choice) or "they are gone"}). Name one with --resume FILE, or train from '
            'the start, with resume=False and no --resume.'
        )
    _tell_of(runner, choice)
    if choice.path:
        return Start(choice.path, resumes=True, is_newest=not choice.has_rival)
    origin = f'the weights of {without_tokens(source)}' if source else "the config's weights"
    location = runner.checkpoints.saving[0].location
    runner.logger.info(f'{location} has no checkpoint to resume: starting from {origin}.')
    return Start(source)


def _from_named(runner: Runner, path: str) -> Start:
    remedy = '--resume without a file takes the newest checkpoint that is whole.'
    try:
        fault = _is_file(path) and damage(runner.checkpoints.fetch(path))
    except FileNotFoundError:
        raise FileNotFoundError(f'{path} cannot be resumed: it is missing. {remedy}') from None
    if fault:
        raise ValueError(f'{path} cannot be resumed: {fault}. {remedy}')
    return Start(path, resumes=True)


def _is_file(path: str) -> bool:
    """MMEngine's loaders for other addresses wait for all ranks, so rank 0 alone cannot look."""
    return '://' not in path or is_on_store(path)


def _is_new_point(runner: Runner, path: str, settings: Settings, origins: Collection[str]) -> bool:
    """Beside ``resume=True``, ``load_from`` may be pretrained weights or a point to go on from."""
    if origin_name(runner, path) in origins:
        return False
    try:
        file = runner.checkpoints.fetch(path) if _is_file(path) else None
    except FileNotFoundError:
        file = None
    if file is None or damage(file):  # One of the job's own is then refused, for that reason.
        return bool(runner.checkpoints.folder_with(path))
    checkpoint = read_checkpoint(file)
    if not ({'optimizer', KEY} & set(checkpoint) and 'message_hub' in checkpoint):
        return False  # As mmdet's published weights are.
    meta, stored = checkpoint['meta'], stored_settings(checkpoint)
    if origin_stamp(meta) in origins:
        return False
    if runner.checkpoints.folder_with(path):
        return True
    classes = classes_of(getattr(runner.train_dataloader.dataset, 'metainfo', None))
    if set(classes) != set(classes_of(meta.get('dataset_meta'))):
        return False
    if stored is not None and _label_files(stored) != _label_files(settings):
        return False
    by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
    if meta['epoch'] < runner.max_epochs if by_epoch else meta['iter'] < runner.max_iters:
        return True
    awaits_validation = runner.val_loop and not checkpoint.get(KEY, {}).get('validated', True)
    return bool(awaits_validation) and not changes_between(stored, settings)


def _label_files(settings: Mapping[str, str]) -> set[str]:
    """Without their folders, since data is moved."""
    files = (value for key, value in settings.items() if key.endswith('.ann_file'))
    return {os.path.basename(file.strip('\'"')) for file in files}


def _faults(choice: Choice) -> str:
    return '; '.join(f'{path}: {fault}' for path, fault in choice.damaged.items())


def _tell_of(runner: Runner, choice: Choice) -> None:
    if choice.damaged:
        source = choice.path or 'its start'
        message = f'Passed over {_faults(choice)}. Training goes on from {source}.'
        finding = Finding('damaged_checkpoint', 0, message)
        Recorder(runner, 'checkpoints').warn(finding, files=list(choice.damaged))


def report_restart(runner: Runner, source: str | None) -> None:
    recorder = Recorder(runner, 'restarts')
    if runner.rank == 0:
        earlier = attempts_up_to(recorder.folder)[:-1]
        cause = f' The run before it {earlier[-1].ending}.' if earlier else ''
        where = f'after step {runner.iter}, from {source}' if source else 'from the start'
        recorder.warn(
            Finding('restarted', 0, f'Restart {job_env.restarts} goes on {where}.{cause}')
        )
