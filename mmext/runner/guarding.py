"""Puts ResilientRunner's guards around a resumable loop."""

from mmengine.runner import BaseLoop, Runner
from torch.utils.data import DataLoader

from mmext.monitor.records.journal import Journal
from mmext.upstream.datasets import leaves
from mmext.upstream.patches import Patches
from mmext.upstream.runners import built_loops
from mmext.upstream.steps import Layer, add_layer
from mmext.upstream.workers import shield_workers

from .checkpoints.saver import Saver
from .guards.bad_samples import BadSamples
from .guards.non_finite import NonFiniteGuard
from .guards.poll import Poll
from .guards.samples import guard_samples
from .guards.stopping import Stopper
from .options import Resilience
from .tracker import Tracker


def guard_loop(
    patches: Patches, loop: BaseLoop, tracker: Tracker, options: Resilience, bad_samples: list[dict]
) -> Stopper:
    """``bad_samples`` are those that the resumed checkpoint lists."""
    runner = loop.runner
    journal = Journal(runner, 'guards')
    _guard_loaders(patches, runner)
    size = sum(map(len, leaves(loop.dataloader.dataset)))
    tracker.bad_samples = BadSamples(runner, journal, options.bad_sample_limit(size), bad_samples)
    saver = Saver(
        runner, patches, options.checkpoint_minutes, lambda: tracker.progress.moment, tracker.source
    )
    poll = Poll(runner, patches, saver.is_due)
    most_skips = options.max_skipped_steps if options.on_non_finite == 'skip' else None
    guard = NonFiniteGuard(runner, patches, poll, journal, most_skips, lambda: tracker.batch)
    stopper = Stopper(runner, poll, saver, journal)
    add_layer(patches, loop, Layer.NON_FINITE, guard.around_step)
    add_layer(patches, loop, Layer.STOP, stopper.around_step)
    return stopper


def _guard_loaders(patches: Patches, runner: Runner) -> None:
    for mode, loop in built_loops(runner).items():
        if mode != 'test' and isinstance(loop.dataloader, DataLoader):
            guard_samples(patches, loop.dataloader)
            shield_workers(patches, loop.dataloader)
