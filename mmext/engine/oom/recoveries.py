"""Reports the steps that a rank has done again, and why one could not be."""

from collections import Counter

from mmengine.runner import Runner

from mmext.compat.patches import Patches
from mmext.compat.runners import built_loops
from mmext.monitor.findings.out_of_memory import (
    Evidence,
    Recovery,
    explain_recoveries,
    gather_evidence,
)
from mmext.monitor.hooks.oom_report_hook import OOMReportHook
from mmext.monitor.probes import device
from mmext.monitor.probes.batch import describe_batch, size_divisor
from mmext.monitor.records.recorder import Recorder

# A job in which every step fails must not flood its log and its report.
_REPORTED_SINGLY, _THEN_TOGETHER = 10, 100


class RecoveryReports:
    def __init__(self, runner: Runner, patches: Patches, recorder: Recorder) -> None:
        self._runner, self._recorder = runner, recorder
        self._unreported: list[Recovery] = []
        self._counts: Counter = Counter()  # By mode.
        patches.callback(self._report)

    def evidence(self, mode: str, batch: object, error: BaseException) -> Evidence:
        if hook := self._report_hook():  # It also knows the usual batch.
            return hook.evidence(mode, error)
        described = describe_batch(batch, size_divisor(self._runner.model))
        return gather_evidence(self._runner, mode, described, error, device.find_probe())

    def add(self, evidence: Evidence, seconds: float) -> None:
        mode = evidence.mode
        if self._unreported and self._unreported[0].evidence.mode != mode:
            self._report()
        self._counts[mode] += 1
        step = self._runner.iter + (mode == 'train') if 'train' in built_loops(self._runner) else 0
        self._unreported.append(Recovery(evidence, step, seconds, self._counts[mode]))
        if self._counts[mode] <= _REPORTED_SINGLY or len(self._unreported) == _THEN_TOGETHER:
            self._report()

    def explain_failure(self, words: str) -> None:
        if hook := self._report_hook():
            hook.retry_outcome = words
        else:
            self._runner.logger.error(f'The retry of the step that ran out of memory: {words}.')

    def _report_hook(self) -> OOMReportHook | None:
        hooks = (hook for hook in self._runner.hooks if isinstance(hook, OOMReportHook))
        return next((hook for hook in hooks if hook.active), None)

    def _report(self) -> None:
        if recoveries := self._unreported:
            self._unreported = []
            finding, details, files = explain_recoveries(self._runner.rank, recoveries)
            seconds = sum(recovery.seconds for recovery in recoveries)
            step = recoveries[-1].step
            self._recorder.alarm(finding, details, files=files, seconds=seconds, step=step)
