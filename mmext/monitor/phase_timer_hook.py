"""Accounts for each rank's wall time."""

import os
from collections.abc import Callable
from typing import Any

from mmengine.runner import EpochBasedTrainLoop

from ..ranks import machine_count
from .even_steps import RollCall, count_batches
from .hook import DeliberateError
from .records import Finding
from .tables import text_table
from .time_findings import TimeJudge
from .timeline import PHASES, TimelineHook

# An iteration loop that never validates still gets a table this often.
_STEPS_WITHOUT_VALIDATION = 1000


class PhaseTimerHook(TimelineHook):
    """Logs where each rank's time went, each epoch or each validation, and what is amiss."""

    channel = 'phases'

    def begin(self) -> None:
        self._judge = TimeJudge()
        self._reported: dict[str, dict] = dict(seconds={}, unscheduled={})
        self._steps, self._validated = 0, False
        self._warm_up: float | None = None
        self._by_epoch = isinstance(self.runner._train_loop, EpochBasedTrainLoop)
        self._epoch = self.runner.epoch if self.run.training else 0
        self.run.wrap(self.runner, 'call_hook', self._around_hooks)
        self._check_idle_gpus()

    def _check_idle_gpus(self) -> None:
        runner, probe = self.runner, self.run.probe
        ranks = runner.world_size // machine_count(runner.world_size)
        ranks = int(os.environ.get('LOCAL_WORLD_SIZE', ranks)) if runner.distributed else 1
        if probe and runner.rank == 0 and (gpus := probe.visible_count()) > ranks:
            message = (
                f'{gpus} GPUs are visible, but only {ranks} of them have a rank. Launch with '
                f'`mmext train CONFIG --nproc {gpus}`, or set visible_devices to those you mean.'
            )
            self.journal.warn(Finding('idle_gpu', 0, message))

    def _around_hooks(self, call_hook: Callable, fn_name: str, **kwargs: Any) -> None:
        call_hook(fn_name, **kwargs)
        # After every other hook: one of them sets the epoch, on which the count may depend.
        if fn_name == 'before_train_epoch' and self._by_epoch and self.journal.store is not None:
            self.attempt(self._check_even_steps)
        elif fn_name == 'after_train_iter' and self._warm_up is None:
            self.attempt(self._note_warm_up)

    def _check_even_steps(self) -> None:
        runner, journal = self.runner, self.journal
        if not hasattr(runner.train_dataloader.dataset, '__len__'):
            return
        prefix = f'{journal.prefix}/steps/{runner.epoch}'
        roll_call = RollCall(journal.store, prefix, runner.rank, runner.world_size)
        count = count_batches(runner.train_dataloader)
        ranks = self.timeline.waiting('the start of the epoch', roll_call.unequal_counts, count)
        if ranks:
            counts = '; '.join(f'{n} on ranks {ranks[n][:8]}' for n in sorted(ranks))
            sampler = type(runner.train_dataloader.batch_sampler)
            message = (
                f'Epoch {runner.epoch + 1} would hang: the ranks have different numbers of batches '
                f'({counts}) from {sampler.__module__}.{sampler.__name__}. Use the samplers of mmext '
                'with round_up=True, or the iteration loop.'
            )
            if roll_call.is_reporter(min(map(min, ranks.values()))):
                journal.alarm(Finding('uneven_steps', ranks[min(ranks)][0], message))
            roll_call.leave()
            raise DeliberateError(message)

    def before_train_epoch(self, runner: Any) -> None:
        if self._steps:  # Only now has the last epoch's checkpoint been saved.
            self._close_period()
        self._epoch = runner.epoch + 1

    def before_train_iter(self, runner: Any, batch_idx: int, data_batch: Any) -> None:
        super().before_train_iter(runner, batch_idx, data_batch)
        never_validates = not self._by_epoch and runner._val_loop is None
        if self._validated or (never_validates and self._steps == _STEPS_WITHOUT_VALIDATION):
            self._close_period()
        self._report()

    def after_train_iter(self, runner: Any, batch_idx: int, data_batch: Any, outputs: Any) -> None:
        self._steps += 1

    def _note_warm_up(self) -> None:
        """The first step also loads kernels and waits for late ranks."""
        self.timeline.settle()
        self._warm_up = self.timeline.seconds['compute'] - self.timeline.unscheduled['compute']

    def after_val(self, runner: Any) -> None:
        self._validated = True

    def end(self, crashed: bool) -> None:
        self._close_period(share=not crashed)
        if not crashed:
            self._report(final_wait=5)

    def _close_period(self, share: bool = True) -> None:
        self.timeline.settle()
        record: dict = dict(
            epoch=self._epoch,
            step=self.runner.iter if self.run.training else 0,
            steps=self._steps,
            validated=self._validated,
            warm_up=round(self._warm_up or 0, 6),
        )
        for name, before in self._reported.items():
            totals = getattr(self.timeline, name)
            record[name] = {
                phase: round(totals[phase] - before.get(phase, 0), 6) for phase in PHASES
            }
            before.update(totals)
        self._steps, self._validated, self._warm_up = 0, False, self._warm_up and 0.0
        self.journal.write(record, share)

    def _report(self, final_wait: float | None = None) -> None:
        for records in self.journal.rounds(final_wait):
            rows = [_row(record) for record in records]
            first = records[0]
            when = f'epoch {first["epoch"]}' if self._by_epoch else f'step {first["step"]}'
            table = text_table(['rank', *PHASES, 'total', '(no CPU)'], rows)
            self.runner.logger.info(f'Seconds by phase, up to {when}\n{table}')
            for finding in self._judge.judge(records):
                self.journal.warn(finding)


def _row(record: dict) -> list:
    totals = (sum(record[name].values()) for name in ('seconds', 'unscheduled'))
    return [
        record['rank'],
        *(f'{seconds:.2f}' for seconds in (*record['seconds'].values(), *totals)),
    ]
