"""Puts ResilientRunner's guards around its loops."""

from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from mmext.compat.collectives import CollectiveRecord
from mmext.compat.datasets import leaves
from mmext.compat.patches import Patches
from mmext.compat.runners import Mode, built_loops
from mmext.compat.steps import Layer, add_layer
from mmext.monitor.records.recorder import Recorder

from .checkpoint.saver import Saver
from .dataloader import shield_workers
from .oom.recoveries import RecoveryReports
from .oom.retry import EvaluationRetry
from .oom.training_retry import TrainingRetry, why_no_retry
from .recovery.bad_samples import BadSamples
from .recovery.buffers import BufferBackup
from .recovery.non_finite import NonFiniteGuard
from .recovery.sample_guard import guard_samples
from .recovery.step_sync import StepSync
from .recovery.stopping import Stopper
from .resilience import Resilience
from .resume.tracker import Tracker


def guard_loop(
    patches: Patches, loop: BaseLoop, tracker: Tracker, options: Resilience, bad_samples: list[dict]
) -> Stopper:
    """``bad_samples`` are those that the resumed checkpoint lists."""
    runner = loop.runner
    recorder = Recorder(runner, 'guards')
    _guard_loaders(patches, runner)
    size = sum(map(len, leaves(loop.dataloader.dataset)))
    tracker.bad_samples = BadSamples(runner, recorder, options.bad_sample_limit(size), bad_samples)
    saver = Saver(
        runner, options.checkpoint_minutes, lambda: tracker.progress.moment, tracker.source
    )
    sync = StepSync(runner, saver.is_due)
    most_skips = options.max_skipped_steps if options.on_non_finite == 'skip' else None
    buffers = BufferBackup(runner.model)
    retry = (
        _retry_in_training(patches, loop, recorder, buffers) if options.on_oom == 'retry' else None
    )
    guard = NonFiniteGuard(
        runner, patches, sync, recorder, buffers, most_skips, lambda: tracker.batch
    )
    if retry:
        retry.on_failure.append(guard.forget_terms)
    stopper = Stopper(runner, sync, saver, recorder)
    add_layer(patches, loop, Layer.NON_FINITE, guard.around_step)
    add_layer(patches, loop, Layer.STOP, stopper.around_step)
    return stopper


def guard_evaluation(patches: Patches, loop: BaseLoop, mode: Mode, options: Resilience) -> None:
    """For a validation or a test that runs by itself."""
    runner = loop.runner
    guard_samples(patches, loop.dataloader)
    if options.on_oom == 'retry':
        recoveries = RecoveryReports(runner, patches, Recorder(runner, 'guards'))
        retry = EvaluationRetry(runner, mode, CollectiveRecord(patches), recoveries)
        add_layer(patches, loop, Layer.RETRY, retry.around_step)


def _retry_in_training(
    patches: Patches, loop: BaseLoop, recorder: Recorder, buffers: BufferBackup
) -> TrainingRetry | None:
    runner = loop.runner
    collectives, recoveries = CollectiveRecord(patches), RecoveryReports(runner, patches, recorder)
    if val_loop := built_loops(runner).get('val'):
        validation = EvaluationRetry(runner, 'val', collectives, recoveries)
        add_layer(patches, val_loop, Layer.RETRY, validation.around_step)
    if reason := why_no_retry(runner):
        runner.logger.info(
            f'A training step that runs out of memory is not retried, since {reason}.'
        )
        return None
    training = TrainingRetry(runner, patches, collectives, recoveries, buffers)
    add_layer(patches, loop, Layer.RETRY, training.around_step)
    return training


def _guard_loaders(patches: Patches, runner: Runner) -> None:
    for mode, loop in built_loops(runner).items():
        if mode != 'test' and isinstance(loop.dataloader, DataLoader):
            guard_samples(patches, loop.dataloader)
            shield_workers(patches, loop.dataloader)
