"""Catches a job that would leave GPUs idle, hang, never finish an epoch, or lose classes."""

from collections.abc import Sized

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.compat.datasets import leaves
from mmext.compat.heads import check_num_classes, class_lists
from mmext.compat.stock_runner import refuse_endless_epochs
from mmext.compat.stock_samplers import count_batches
from mmext.core.errors import DeliberateError
from mmext.core.protocols import Samples
from mmext.dist.env import job_env
from mmext.monitor.findings.finding import Finding
from mmext.monitor.probes.even_steps import StepCountCheck

from .monitor_hook import TimelineHook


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
        dataset = getattr(self.runner.train_dataloader, 'dataset', None)
        parts = leaves(dataset) if isinstance(dataset, Samples) else ()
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
