"""Explains an out-of-memory error. The error is still raised."""

import traceback
from collections import defaultdict, deque
from contextlib import suppress
from functools import partial
from statistics import median_low

from mmengine.runner import Runner

from mmext.core.sizes import MIB, format_size
from mmext.memory.batch import BatchInfo, describe_batch, size_divisor
from mmext.memory.model import model_memory
from mmext.memory.oom_causes import (
    Evidence,
    at_the_failure,
    is_out_of_memory,
    likeliest_cause,
    requested_bytes,
)
from mmext.memory.trend import Trend
from mmext.upstream.runners import built_loops
from mmext.upstream.steps import Layer, Step, add_layer

from .findings.finding import Finding
from .hook import MonitorHook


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
        self._recent: dict[str, deque[BatchInfo]] = defaultdict(lambda: deque(maxlen=101))
        self._held, self._batch, self._step = Trend(), BatchInfo(), 0
        for mode, loop in built_loops(self.runner).items():
            add_layer(self.run.patches, loop, Layer.OOM_REPORT, partial(self._around_step, mode))
        if self.snapshot and self.run.probe:
            self.run.probe.start_history()
            self.run.patches.callback(self.run.probe.stop_history)

    def _before_iter(self, runner: Runner, batch_idx: int, data_batch: object, mode: str) -> None:
        self._batch = describe_batch(data_batch, self._divisor)
        self._step = (runner.iter if mode == 'train' else batch_idx) + 1
        if mode == 'train' and self.run.probe:
            self._held.add(self._step, self.run.probe.allocated())

    def _around_step(self, mode: str, step: Step) -> object:
        try:
            outputs = step()
        except Exception as error:
            if is_out_of_memory(error):
                self.attempt(self._report, mode, error)
            raise
        self._recent[mode].append(self._batch)
        return outputs

    def _report(self, mode: str, error: Exception) -> None:
        runner, probe, recent = self.runner, self.run.probe, self._recent[mode]
        usual = None
        if recent:
            typical = sorted(recent, key=lambda batch: batch.pixels)[len(recent) // 2]
            boxes = median_low(batch.boxes for batch in recent)
            most_boxes = median_low(batch.most_boxes for batch in recent)
            usual = BatchInfo(typical.shape, boxes, most_boxes)
        on_host = isinstance(error, MemoryError) or 'CPUAllocator' in str(error)
        memory = None
        if probe and not on_host:
            # A failed CUDA call can leave the device unable to answer.
            with suppress(RuntimeError):
                memory = at_the_failure(probe.memory(), error)
        evidence = Evidence(
            mode,
            self._batch,
            usual,
            memory,
            model_memory(runner.model, runner.optim_wrapper, training=mode == 'train'),
            requested_bytes(error),
            self._held.growth(least=32 * MIB),
            tuple(frame.f_code.co_filename for frame, _ in traceback.walk_tb(error.__traceback__)),
        )
        cause, explanation = likeliest_cause(evidence)
        details = _details(evidence)
        snapshot = self.journal.folder / f'oom.rank{runner.rank}.pickle'
        if self.snapshot and probe:
            details += f'\n  snapshot: {snapshot} (open it at pytorch.org/memory_viz)'
        kind = 'host memory' if on_host else 'memory'
        message = f'Rank {runner.rank} ran out of {kind} in {mode} step {self._step}. {explanation}'
        self.journal.alarm(Finding(f'oom_{cause}', runner.rank, message), details)
        if self.snapshot and probe:
            probe.dump_snapshot(str(snapshot))


def _details(evidence: Evidence) -> str:
    batch, memory = evidence.batch, evidence.memory
    usual = evidence.usual or 'not known yet: this is the first step'
    parts = dict(evidence.model)
    lines = [f'batch: {batch}', f'usual: {usual}']
    if batch.files:
        lines.append(
            f'files: {", ".join(batch.files[:8])}{", ..." if len(batch.files) > 8 else ""}'
        )
    if memory:
        parts['activations and the rest'] = max(0, memory.allocated - sum(parts.values()))
    lines.append(f'held: {", ".join(f"{name} {format_size(n)}" for name, n in parts.items())}')
    if memory:
        lines.append(
            f'device: {format_size(memory.total)} in all, {format_size(memory.free)} free, '
            f'{format_size(memory.reserved - memory.allocated)} reserved but unused, '
            f'{format_size(memory.outside)} other processes and contexts, {memory.retries} retries'
        )
    if evidence.requested:
        lines.append(f'asked for: {format_size(evidence.requested)} more')
    return '\n'.join(f'  {line}' for line in lines)
