"""Accounts for each rank's wall time."""

from collections.abc import Sequence

from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.compat.datasets import cached_leaves
from mmext.compat.runners import add_hook, built_loops
from mmext.core.log import text_table
from mmext.core.protocols import DataBatch, Samples
from mmext.monitor.findings.phase_times import TimeJudge, is_host_bound
from mmext.monitor.probes.timeline import PHASES

from .launch_checks import LaunchChecks
from .monitor_hook import TimelineHook
from .padding_check import PaddingCheck

# An iteration loop that never validates still gets a table this often.
_STEPS_WITHOUT_VALIDATION = 1000


class PhaseTimerHook(TimelineHook):
    """Logs where each rank's time went, each epoch or each validation, and what is amiss."""

    channel = 'phases'

    def join(self) -> None:
        super().join()
        for check in (LaunchChecks(), PaddingCheck()):
            add_hook(self.runner, check).before_run(self.runner)

    def begin(self) -> None:
        dataset = self.runner.train_dataloader.dataset if self.run.training else None
        has_cache = isinstance(dataset, Samples) and bool(cached_leaves([dataset]))
        is_fast = getattr(getattr(self.runner, 'resilience', None), 'fast_step', False)
        self._judge = TimeJudge(self.runner.iter > 0, has_cache, is_fast)
        self._reported: dict[str, dict] = dict(seconds={}, unscheduled={})
        self._steps, self._validated = 0, False
        self._warm_up: float | None = None
        loops = built_loops(self.runner)
        self._by_epoch = isinstance(loops.get('train'), EpochBasedTrainLoop)
        self._never_validates = not self._by_epoch and 'val' not in loops
        self._epoch = self.runner.epoch if self.run.training else 0

    def before_train_epoch(self, runner: Runner) -> None:
        if self._steps:  # Not in after_train_epoch, which runs before the epoch's checkpoint.
            self._close_period()
        self._epoch = runner.epoch + 1

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: DataBatch) -> None:
        super().before_train_iter(runner, batch_idx, data_batch)
        self._note_warm_up()
        if self._validated or (self._never_validates and self._steps == _STEPS_WITHOUT_VALIDATION):
            self._close_period()
        self._report()

    def after_train_iter(
        self, runner: Runner, batch_idx: int, data_batch: DataBatch, outputs: Sequence | dict | None
    ) -> None:
        self._steps += 1

    def _note_warm_up(self) -> None:
        """Measure the first step, which is slow because it loads kernels and waits for late ranks."""
        if self._steps and self._warm_up is None:
            self.timeline.settle()
            self._warm_up = self.timeline.seconds['compute'] - self.timeline.unscheduled['compute']

    def after_val(self, runner: Runner) -> None:
        self._validated = True

    def end(self, crashed: bool) -> None:
        self._close_period(share=not crashed)
        if not crashed:
            self._report(final_wait=5)

    def _close_period(self, share: bool = True) -> None:
        self._note_warm_up()
        self.timeline.settle()
        record: dict = dict(
            epoch=self._epoch,
            step=self.runner.iter if self.run.training else 0,
            steps=self._steps,
            validated=self._validated,
            warm_up=round(self._warm_up or 0, 6),
        )
        clocks = dict(seconds=self.timeline.seconds, unscheduled=self.timeline.unscheduled)
        for name, totals in clocks.items():
            before = self._reported[name]
            record[name] = {
                phase: round(totals[phase] - before.get(phase, 0), 6) for phase in PHASES
            }
            before.update(totals)
        backlogs, self.timeline.backlogs = self.timeline.backlogs, []
        record.update(sampled=len(backlogs), host_bound=sum(is_host_bound(*b) for b in backlogs))
        self._steps, self._validated, self._warm_up = 0, False, self._warm_up and 0.0
        self.recorder.write(record, share)

    def _report(self, final_wait: float | None = None) -> None:
        for records in self.recorder.rounds(final_wait):
            rows = [_row(record) for record in records]
            first = records[0]
            when = f'epoch {first["epoch"]}' if self._by_epoch else f'step {first["step"]}'
            table = text_table(['rank', *PHASES, 'total', '(no CPU)'], rows)
            self.runner.logger.info(
                f'Seconds by phase, in the period that ends with {when}\n{table}'
            )
            for finding in self._judge.judge(records):
                self.recorder.warn(finding)


def _row(record: dict) -> list:
    totals = (sum(record[name].values()) for name in ('seconds', 'unscheduled'))
    return [
        record['rank'],
        *(f'{seconds:.2f}' for seconds in (*record['seconds'].values(), *totals)),
    ]
