"""The RAM that each rank and its workers take, and what the machine has left."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from mmengine.runner import Runner

from mmext.compat.datasets import cached_leaves
from mmext.compat.runners import built_datasets
from mmext.core.options import whole_number
from mmext.core.protocols import DataBatch
from mmext.core.sizes import MIB, format_size
from mmext.monitor.findings.memory_use import HostJudge
from mmext.monitor.probes.process_tree import TreeGauge

from .monitor_hook import MonitorHook


class HostMemoryHook(MonitorHook):
    """Logs the RAM of all ranks and the raster cache's counters every ``interval`` steps."""

    channel = 'host_memory'

    def __init__(self, interval: int = 50) -> None:
        self.interval = whole_number(interval, 'interval')

    def begin(self) -> None:
        self._cached = cached_leaves(built_datasets(self.runner).values())
        self._judge, self._gauge = HostJudge(), TreeGauge()
        self._steps = 0
        self._pending: tuple[dict, Future] | None = None
        # The kernel walks every page of every worker to answer, which can take longer than a step.
        self._thread = self.run.patches.enter_context(ThreadPoolExecutor(1, 'mmext-host-memory'))

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: DataBatch,
        outputs: Sequence | dict | None,
        mode: str,
    ) -> None:
        # Ranks must sample at the same steps, and their validation steps may differ in number.
        if mode == 'val' and self.run.training:
            return
        self._steps += 1
        self._mode, self._step = mode, (runner.iter if mode == 'train' else batch_idx) + 1
        if self._steps % self.interval == 0:
            self._sample()
        elif self._pending and self._pending[1].done():
            self._harvest()
        self._report()

    def end(self, crashed: bool) -> None:
        if not crashed:
            if self._steps % self.interval:
                self._sample()
            self._harvest()
            self._report(final_wait=5)

    def _sample(self) -> None:
        self._harvest()
        cache = self._cached[0].cache_counters() if self._cached else None
        fields = dict(mode=self._mode, step=self._step, cache=cache)
        self._pending = fields, self._thread.submit(self._gauge.measure)

    def _harvest(self) -> None:
        if self._pending:
            (fields, measurement), self._pending = self._pending, None
            self.recorder.write(fields | measurement.result())

    def _report(self, final_wait: float | None = None) -> None:
        for records in self.recorder.rounds(final_wait):
            first = records[0]
            lines = '\n'.join(map(_line, records))
            self.runner.logger.info(f'Host memory at step {first["step"]}\n{lines}')
            scalars = {f'host_memory/rank{r["rank"]}_pss_mib': r['pss'] / MIB for r in records}
            scalars['host_memory/available_mib'] = min(r['available'] for r in records) / MIB
            scalars |= {f'cache/{name}': count for name, count in (first['cache'] or {}).items()}
            self.runner.visualizer.add_scalars(scalars, step=first['step'])
            for record in records:
                for finding in self._judge.judge(record):
                    self.recorder.warn(finding)


def _line(record: dict) -> str:
    line = (
        f'  rank {record["rank"]}: {format_size(record["pss"])} with {record["workers"]} workers; '
        f'{format_size(record["available"])} of {format_size(record["limit"])} left'
    )
    if cache := record['cache']:
        line += (
            f'; cache {format_size(cache["bytes"])} of {format_size(cache["size"])}, '
            f'{cache["hits"]} hits, {cache["misses"]} misses, {cache["evictions"]} evictions'
        )
    return line
