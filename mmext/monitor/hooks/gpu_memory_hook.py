"""Each rank's device memory, with the batch behind its peak."""

from collections.abc import Sequence
from dataclasses import asdict

from mmengine.runner import Runner

from mmext.compat.classes import mix_in
from mmext.compat.runners import FullPeakLogProcessor, Mode, built_loops
from mmext.core.options import whole_number
from mmext.core.protocols import DataBatch
from mmext.core.sizes import MIB, format_size
from mmext.data.position import describe_sharding
from mmext.monitor.findings.memory_use import MemoryJudge
from mmext.monitor.probes.batch import BatchInfo, describe_batch, size_divisor
from mmext.monitor.probes.model_memory import model_memory

from .monitor_hook import MonitorHook

_PARTS = ('parameters', 'gradients', 'optimizer', 'buckets', 'ema')
_SIDES = ('size', 'channels', 'height', 'width')
_SCALARS = (*_PARTS, 'activations', 'allocated', 'reserved', 'peak', 'free', 'outside')


class GPUMemoryHook(MonitorHook):
    """Logs the memory of all ranks every ``interval`` training steps, and once a val or test run."""

    # LoggerHook resets the peak at priority 60, so read it before.
    priority = 55
    channel = 'gpu_memory'

    def __init__(self, interval: int = 50) -> None:
        self.interval = whole_number(interval, 'interval')

    def begin(self) -> None:
        self._judge = MemoryJudge()
        self._loops = built_loops(self.runner)
        self._divisor = size_divisor(self.runner.model)
        self._mode: str | None = None  # Of the open window of steps.
        self._batch = BatchInfo()
        self._peak = self._retries = self._hidden_peak = 0
        if self.run.probe is None:
            self.runner.logger.info(
                'GPUMemoryHook: there is no GPU, so it logs only the sizes of model and batch'
            )
        else:
            processor = mix_in(self.runner.log_processor, FullPeakLogProcessor)
            self.run.patches.set(processor, 'hidden_peak', self._take_hidden_peak)

    def _take_hidden_peak(self) -> int:
        """The highest peak that this hook has reset before MMEngine's log could read it."""
        hidden, self._hidden_peak = self._hidden_peak, 0
        return hidden

    def before_train(self, runner: Runner) -> None:
        runner.logger.info(describe_sharding(runner.train_dataloader, runner.world_size))

    def _before_iter(
        self, runner: Runner, batch_idx: int, data_batch: DataBatch, mode: str
    ) -> None:
        if self._mode is None:
            self._mode, self._peak = mode, -1
            if probe := self.run.probe:
                self._hidden_peak = max(self._hidden_peak, probe.peak())
                probe.reset_peak()

    def _after_iter(
        self,
        runner: Runner,
        batch_idx: int,
        data_batch: DataBatch,
        outputs: Sequence | dict | None,
        mode: Mode,
    ) -> None:
        if self.run.probe is None:  # Without a GPU, report the window's largest batch.
            batch = describe_batch(data_batch, self._divisor)
            if (elements := batch.size * max(1, batch.pixels)) > self._peak:
                self._peak, self._batch = elements, batch
        elif (peak := self.run.probe.peak()) > self._peak:
            self._peak, self._batch = peak, describe_batch(data_batch, self._divisor)

        if mode == 'train':
            self._step = runner.iter + 1
            due = self._step % self.interval == 0
        else:
            # Write at the last batch: once the metric has gathered its results, rank 0 is then
            # sure to have every rank's record.
            self._step = runner.iter if 'train' in self._loops else 0
            due = batch_idx + 1 == len(self._loops[mode].dataloader)
        if due:
            self._close_window()
        self._report()

    def before_val(self, runner: Runner) -> None:
        self._close_window()

    def _after_epoch(self, runner: Runner, mode: str) -> None:
        if mode != 'train':
            self._close_window()
        self._report()

    def end(self, crashed: bool) -> None:
        if not crashed:
            self._close_window()
            self._report(final_wait=5)

    def _close_window(self) -> None:
        mode, self._mode = self._mode, None
        if mode is None:
            return
        runner, probe = self.runner, self.run.probe
        parts = model_memory(runner.model, runner.optim_wrapper, mode == 'train', runner.hooks)
        record: dict = dict(mode=mode, step=self._step)
        if probe:
            memory, others = probe.memory(), probe.other_contexts()
            record.update(
                asdict(memory),
                peak=self._peak,
                activations=max(0, self._peak - sum(parts.values())),
                outside=memory.outside,
                new_retries=memory.retries - self._retries,
                device=probe.index,
                other_contexts=others,
                buses=[probe.bus_id(index) for index in (probe.index, *others)],
            )
            self._retries = memory.retries
        self.recorder.write(record | parts | dict(batch=asdict(self._batch)))

    def _report(self, final_wait: float | None = None) -> None:
        for records in self.recorder.rounds(final_wait):
            mode, step = records[0]['mode'], records[0]['step']
            lines = '\n'.join(map(_line, records))
            self.runner.logger.info(f'Memory({mode}) at step {step}\n{lines}')
            scalars: dict[str, float] = {}
            for record in records:
                prefix = f'memory_{mode}/rank{record["rank"]}'
                scalars |= {f'{prefix}/{k}_mib': record[k] / MIB for k in _SCALARS if k in record}
                shape = record['batch']['shape']
                sides = zip(_SIDES, shape if len(shape) == 4 else shape[:1], strict=False)
                scalars |= {f'{prefix}/batch_{name}': side for name, side in sides}
            self.runner.visualizer.add_scalars(scalars, step=step)
            for finding in self._judge.judge(records):
                self.recorder.warn(finding)


def _line(record: dict) -> str:
    def sizes(*names: str) -> str:
        return ', '.join(f'{name} {format_size(record[name])}' for name in names if name in record)

    start = f'  rank {record["rank"]}: batch {BatchInfo(**record["batch"])}; '
    if 'peak' not in record:
        return start + sizes(*_PARTS)
    return start + (
        f'{sizes("peak")} ({sizes(*_PARTS, "activations")}); '
        f'{sizes("allocated", "reserved")} ({format_size(record["reserved"] - record["allocated"])} '
        f'unused), {sizes("free")}, other processes and contexts {format_size(record["outside"])}, '
        f'retries {record["retries"]}'
    )
