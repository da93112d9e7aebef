"""Explains an out-of-memory error. The error is still raised."""

from collections import defaultdict, deque
from dataclasses import replace
from statistics import median_low

from mmengine.runner import Runner

from mmext.compat.runners import Mode
from mmext.core.errors import error_line
from mmext.core.protocols import DataBatch
from mmext.core.sizes import MIB
from mmext.monitor.findings.finding import Finding
from mmext.monitor.findings.memory_use import Trend
from mmext.monitor.findings.out_of_memory import (
    Evidence,
    describe_evidence,
    find_cause,
    gather_evidence,
)
from mmext.monitor.probes.batch import BatchInfo, describe_batch, size_divisor
from mmext.monitor.probes.oom_errors import is_on_host, is_out_of_memory, is_unsure
from mmext.monitor.probes.timeline import SAMPLED_EVERY

from .monitor_hook import MonitorHook

_KEPT = 101  # Batches that tell what is usual. Once there are as many, steps are only sampled.


class OOMReportHook(MonitorHook):
    """When a step runs out of memory, its rank reports the batch, the memory and the likely cause.

    Args:
        snapshot: Record the allocator's history, which slows training, and save it with the report.
    """

    channel = 'oom'

    def __init__(self, snapshot: bool = False) -> None:
        self.snapshot = snapshot

    def begin(self) -> None:
        self._divisor = size_divisor(self.runner.model)
        self._recent: dict[str, deque[BatchInfo]] = defaultdict(lambda: deque(maxlen=_KEPT))
        self._held, self._step = Trend(), 0
        self._batch: DataBatch = None  # Of the step under way.
        self.retry_outcome: str | None = None  # Why ResilientRunner could not recover the step.
        probe, self._has_history = self.run.probe, False
        if self.snapshot and probe and probe.keeps_history():
            probe.start_history()
            self.run.patches.callback(probe.stop_history)
            self._has_history = True
        elif self.snapshot and probe:
            self.runner.logger.warning(
                'OOMReportHook will report without a snapshot: for one, take '
                'backend:cudaMallocAsync out of PYTORCH_CUDA_ALLOC_CONF.'
            )

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: DataBatch, mode: str
    ) -> None:
        self._batch, self._step = data_batch, (runner.iter if mode == 'train' else batch_idx) + 1
        if mode == 'train' and self.run.probe:
            self._held.add(self._step, self.run.probe.allocated())

    def step_ended(self, mode: Mode, error: Exception | None) -> None:
        if error is None:
            self.attempt(self._note_usual, mode)
        elif is_out_of_memory(error):
            self.attempt(self._report, mode, error)
        self._batch = None

    def _note_usual(self, mode: str) -> None:
        if len(self._recent[mode]) < _KEPT or self._step % SAMPLED_EVERY == 0:
            self._recent[mode].append(describe_batch(self._batch, self._divisor))

    def evidence(self, mode: str, error: BaseException) -> Evidence:
        """Of the step under way, beside the steps before it."""
        usual = None
        if recent := self._recent[mode]:
            typical = sorted(recent, key=lambda batch: batch.pixels)[len(recent) // 2]
            boxes = median_low(batch.boxes for batch in recent)
            most_boxes = median_low(batch.most_boxes for batch in recent)
            usual = BatchInfo(typical.shape, boxes, most_boxes)
        batch = describe_batch(self._batch, self._divisor)
        evidence = gather_evidence(self.runner, mode, batch, error, self.run.probe)
        return replace(evidence, usual=usual, growth=self._held.growth(least=32 * MIB))

    def _report(self, mode: str, error: Exception) -> None:
        rank, evidence = self.runner.rank, self.evidence(mode, error)
        cause = find_cause(evidence)
        details = describe_evidence(evidence, evidence.batch.files)
        if self.retry_outcome:
            details += f'\n  retry: {self.retry_outcome}'
        snapshot = self.recorder.folder / f'oom.rank{rank}.pickle'
        if self._has_history:
            details += f'\n  snapshot: {snapshot} (open it at pytorch.org/memory_viz)'
        kind = 'host memory' if is_on_host(error) else 'memory'
        where = f'{mode} step {self._step}'
        message = f'Rank {rank} ran out of {kind} in {where}. {cause.evidence} {cause.remedy}'
        if is_unsure(error):
            message += (
                f' The error, "{error_line(error).splitlines()[0]}", usually means that. If much of '
                "the device is free, check instead that CUDA's libraries match torch and the driver."
            )
        self.recorder.alarm(Finding(f'oom_{cause.name}', rank, message), details)
        if self._has_history and self.run.probe:
            self.run.probe.dump_snapshot(str(snapshot))
