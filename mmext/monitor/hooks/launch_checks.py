"""Catches a job that would leave GPUs idle, hang, never finish an epoch, or lose classes."""

from collections import defaultdict
from collections.abc import Sized
from contextlib import suppress

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.compat.datasets import leaves
from mmext.compat.heads import check_num_classes, class_lists
from mmext.compat.runners import built_datasets
from mmext.compat.stock_runner import refuse_endless_epochs
from mmext.compat.stock_samplers import count_batches
from mmext.core.errors import DeliberateError
from mmext.dist.env import job_env
from mmext.dist.signals import stop_request
from mmext.dist.store import JobStore
from mmext.monitor.findings.finding import Finding

from .monitor_hook import TimelineHook

# Seconds that a rank waits for the others. One that comes later still finds any difference.
PATIENCE = 30.0


class LaunchChecks(TimelineHook):
    """``PhaseTimerHook`` adds this hook to its runner."""

    # After DistSamplerSeedHook, which sets the epoch on which the count of batches may depend.
    priority = 100
    channel = 'launch'

    def begin(self) -> None:
        self._check_idle_gpus()
        if self.run.training:
            refuse_endless_epochs(self.runner)
            self._check_classes()

    def _check_classes(self) -> None:
        """Sources may each have only some of the model's classes."""
        dataset = built_datasets(self.runner).get('train')
        parts = () if dataset is None else leaves(dataset)
        if spare := check_num_classes(self.runner.model, class_lists(parts), allows_spare=True):
            self.runner.logger.warning(spare)

    def _check_idle_gpus(self) -> None:
        runner, probe = self.runner, self.run.probe
        ranks = job_env.local_ranks(runner.world_size)
        if probe and runner.rank == 0 and (gpus := probe.visible_count()) > ranks:
            message = (
                f'{gpus} GPUs are visible, but only {ranks} of them have a rank. Launch with '
                f'`mmext train CONFIG --nproc {gpus}`, or set visible_devices to those you mean.'
            )
            self.recorder.warn(Finding('idle_gpu', 0, message))

    def before_train_epoch(self, runner: Runner) -> None:
        """Stop the job if its ranks have different numbers of batches."""
        recorder, loader = self.recorder, runner.train_dataloader
        by_epoch = isinstance(runner.train_loop, EpochBasedTrainLoop)
        if runner.world_size == 1 or not by_epoch or not isinstance(loader.dataset, Sized):
            return
        store = recorder.store.under(f'steps/{runner.epoch}')
        check = StepCountCheck(store, runner.rank, runner.world_size)
        count = count_batches(loader)
        ranks = self.timeline.waiting('the start of the epoch', lambda: check.unequal_counts(count))
        if ranks:
            counts = '; '.join(f'{n} on ranks {ranks[n][:8]}' for n in sorted(ranks))
            sampler = type(loader.batch_sampler)
            message = (
                f'Epoch {runner.epoch + 1} would hang: the ranks have different numbers of batches '
                f'({counts}) from {sampler.__module__}.{sampler.__name__}. Use the samplers of mmext '
                'with round_up=True, or the iteration loop.'
            )
            if check.is_reporter(min(map(min, ranks.values()))):
                recorder.alarm(Finding('uneven_steps', ranks[min(ranks)][0], message))
            check.leave()
            raise DeliberateError(message)


class StepCountCheck:
    """For one epoch, whose keys ``store`` has."""

    def __init__(self, store: JobStore, rank: int, world_size: int) -> None:
        self._store, self._rank, self._world_size = store, rank, world_size

    def _barrier(self, key: str, ranks: int) -> bool:
        # torchrun sends SIGTERM when a rank has died, and that rank will not come.
        return self._store.barrier(key, ranks, PATIENCE, lambda: stop_request.signal)

    def unequal_counts(self, count: int) -> dict[int, list[int]]:
        """The ranks by their count, or nothing if all that have come agree."""
        store = self._store
        store.add(f'count/{self._rank}', count + 1)
        if store.is_first(f'with/{count}'):
            store.add('distinct')
        all_came = self._barrier('arrived', self._world_size)
        if store.count('distinct') == 1:
            if not all_came:
                store.add('went_on')
            return {}
        ranks = defaultdict(list)
        for other in range(self._world_size):
            if stored := store.count(f'count/{other}'):
                ranks[stored - 1].append(other)
        return dict(ranks)

    def is_reporter(self, lowest_rank: int) -> bool:
        """True on one rank: the lowest, or the first to ask if some rank has stopped waiting."""
        if self._store.count('went_on'):
            return self._store.is_first('reporters')
        return self._rank == lowest_rank

    def leave(self) -> None:
        """Wait until all ranks know of the difference: the first rank to exit may end the job."""
        with suppress(RuntimeError):  # Rank 0 saw that all know, and closed the store.
            self._barrier('leaving', self._store.count('arrived') - self._store.count('went_on'))
