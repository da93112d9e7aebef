"""Which phase a rank is in, and how long it has spent in each."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

import torch
import torch.distributed as dist
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle

from mmext.compat.collectives import (
    Issue,
    blocking_caller,
    comes_from_sync_bn,
    intercept_collectives,
    issued_collectives,
)
from mmext.compat.patches import Patches
from mmext.compat.runners import add_hook, built_loops, compiles, reloads_batches_to_resume

from .device import CudaProbe

MOST_CALLS = 64  # How many recent collectives a rank remembers.
# What would cost too much in every step is measured in one of this many. A prime, so that it
# falls in step with no accumulation or logging.
SAMPLED_EVERY = 17
# Seconds. A longer wait in one SyncBN layer is an accident, which the other steps have not had.
_USUAL_WAIT = 0.005
T = TypeVar('T')

PHASES = (
    *('data', 'compute', 'wait', 'workers'),
    *('val_data', 'val_step', 'metric', 'checkpoint', 'hooks', 'other'),
)


def _phases_after_hooks(runner: Runner) -> dict[str, str]:
    """What a loop does once each set of hooks has run. Testing counts as validation."""
    # In the iteration loop, the wait for the next batch follows validation directly.
    phases = dict(after_val='data')
    for mode, loop in built_loops(runner).items():
        step, data = ('compute', 'data') if mode == 'train' else ('val_step', 'val_data')
        has_workers = isinstance(loop.dataloader, DataLoader) and loop.dataloader.num_workers
        phases[f'before_{mode}_epoch'] = 'workers' if has_workers else data
        phases[f'before_{mode}_iter'], phases[f'after_{mode}_iter'] = step, data
    return phases


class Timeline:
    """``RunMonitor`` tells it what the runner does. The watchdog reads it from another thread."""

    def __init__(
        self,
        runner: Runner,
        patches: Patches,
        probe: CudaProbe | None,
        training: bool,
        started: float,
    ) -> None:
        self.phase = 'other'
        self.waiting_in: str | None = None
        self.stage = 0  # How often the hooks have been called, which is the same on all ranks.
        self.waits = 0  # The waits that have begun since the hooks were last called.
        # On a GPU: the sequence number and the name of each recent collective from Python.
        self.calls: deque[tuple[int, str]] = deque(maxlen=MOST_CALLS)
        self.is_reloading = training and reloads_batches_to_resume(runner.train_loop)
        self.moved = started  # When the phase last changed, or a wait began or ended.
        self.seconds: dict[str, float] = defaultdict(float)
        self.unscheduled: dict[str, float] = defaultdict(float)  # Of those, waiting for a CPU.
        self._probe, self._bucket = probe, 'other'
        self._next = _phases_after_hooks(runner)
        self._wait_mark: torch.cuda.Event | None = None
        # The marks around each, and the number of steps for which it stands.
        self._device_waits: deque[tuple[torch.cuda.Event, torch.cuda.Event, int]] = deque()
        self._steps = self._sync_bn_calls = 0
        self._wait_weight = 1
        # For sampled backward passes: the seconds to launch one, and those that the GPU then needed.
        self.backlogs: list[tuple[float, float]] = []
        # In these cases DDP itself waits for the GPU at the end of the pass.
        self._sees_backlog = not getattr(runner.model, 'find_unused_parameters', False) and (
            runner.world_size == 1 or 'nccl' in dist.get_backend()
        )
        self._schedstat = -1
        with suppress(OSError):
            self._schedstat = os.open('/proc/thread-self/schedstat', os.O_RDONLY)
            patches.callback(os.close, self._schedstat)
        self._delay = self._scheduler_delay()
        patches.set(add_hook(runner, _LossReadHook()), 'timeline', self)
        self._arrivals: list[torch.Tensor] = []
        self._handles: list[RemovableHandle] = []
        # Under torch.compile, these would break its graphs.
        if runner.world_size > 1 and not compiles(runner):
            # Many losses average a count, and SyncBN its statistics.
            intercept_collectives(patches, self._around_collective)
            if training and isinstance(runner.model, DistributedDataParallel):
                trained = (p for p in runner.model.parameters() if p.requires_grad)
                note = self._arrivals.append
                self._handles = [p.register_hook(lambda _, p=p: note(p)) for p in trained]
                patches.callback(self._remove_handles)

    def _scheduler_delay(self) -> float:
        return 0 if self._schedstat < 0 else int(os.pread(self._schedstat, 64, 0).split()[1]) / 1e9

    def _charge(self, next_bucket: str) -> None:
        now, delay = time.perf_counter(), self._scheduler_delay()
        self.seconds[self._bucket] += now - self.moved
        self.unscheduled[self._bucket] += delay - self._delay
        self._bucket, self.moved, self._delay = next_bucket, now, delay

    def enter(self, phase: str) -> None:
        self._charge(phase)
        self.phase = phase

    def settle(self) -> None:
        """Bring ``seconds`` up to now, as far as the device has got."""
        self._charge(self._bucket)
        self.collect_device_waits()

    def collect_device_waits(self) -> None:
        while self._probe and self._device_waits:
            start, end, weight = self._device_waits[0]
            if (waited := self._probe.seconds_between(start, end)) is None:
                return
            self._device_waits.popleft()
            waited += (weight - 1) * min(waited, _USUAL_WAIT)
            self.seconds['compute'] -= waited
            self.seconds['wait'] += waited

    def begin_wait(self, where: str, weight: int = 1) -> None:
        """``weight`` is the number of steps for which it stands on a GPU. With 0 it is not timed."""
        if self.waiting_in is None:
            self.waiting_in, self.waits, self._wait_weight = where, self.waits + 1, weight
            # On a GPU the host only queues a step's collectives, so they are timed on the device.
            if self._probe and self.phase == 'compute':
                self._wait_mark = self._probe.mark() if weight else None
            else:
                self._charge('wait')

    def end_wait(self) -> None:
        if self._probe and self._wait_mark is not None:
            self._device_waits.append((self._wait_mark, self._probe.mark(), self._wait_weight))
        elif self._bucket == 'wait':
            self._charge(self.phase)
        self.waiting_in = self._wait_mark = None

    def hooks_begin(self, event: str) -> None:
        if self.phase != 'checkpoint':  # Only rank 0 calls hooks while it saves: no new stage.
            self.stage, self.waits = self.stage + 1, 0
            if event == 'before_train_iter':
                self.is_reloading, self._steps, self._sync_bn_calls = False, self._steps + 1, 0
            if event != 'after_train_iter':  # See _LossReadHook.
                self.enter('hooks')

    def hooks_end(self, event: str) -> None:
        if self.phase != 'checkpoint':
            self.enter('other' if self.is_reloading else self._next.get(event, 'other'))

    def backward_ended(self, is_complete: bool, seconds: float) -> None:
        """From a rank's last gradient to the end of backward, it waits for the others.

        A hook on every parameter would be slow, so the first step finds the one whose gradient
        comes last, and only that one keeps its hook.
        """
        self.end_wait()
        if is_complete and self._arrivals:
            self._remove_handles()
            self._handles = [
                self._arrivals[-1].register_hook(lambda _: self.begin_wait('backward'))
            ]
            self._arrivals.clear()
        if is_complete and self._probe and self._sees_backlog and self._is_sampled:
            launched = time.perf_counter()
            self._probe.synchronize()  # The step's loss is about to be read anyway.
            self.backlogs.append((seconds, time.perf_counter() - launched))

    @property
    def _is_sampled(self) -> bool:
        return self._steps % SAMPLED_EVERY == 0

    def _remove_handles(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def waiting(self, where: str, action: Callable[[], T], weight: int = 1) -> T:
        self.begin_wait(where, weight)
        try:
            result = action()
            # On a GPU the action was only queued. The host is about to wait for it anyway.
            if self._probe and (self.phase == 'metric' or 'object' in where):
                self._probe.synchronize()
            return result
        finally:
            self.end_wait()

    def _around_collective(self, issue: Issue, *_: object) -> dist.Work | None:
        if (name := blocking_caller()) is None:
            return issue()

        def issue_and_wait() -> dist.Work | None:
            before = issued_collectives() if self._probe else None
            work = issue()
            # A collective of another group leaves the count as it is.
            if before is not None and issued_collectives() != before:
                self.calls.append((before, name))
            if work is not None:
                work.wait()  # The caller's own wait then returns at once.
            return work

        return self.waiting(name, issue_and_wait, self._weight_of_collective())

    def _weight_of_collective(self) -> int:
        """SyncBN calls hundreds in a step. The first waits for ranks that have begun the step late."""
        if not (self._probe and comes_from_sync_bn()):
            return 1
        self._sync_bn_calls += 1
        return 1 if self._sync_bn_calls == 1 else SAMPLED_EVERY * self._is_sampled


class _LossReadHook(Hook):
    """A GPU runs behind its host, so a step lasts until RuntimeInfoHook has read the loss."""

    priority = 11  # RuntimeInfoHook's is 10.
    timeline: Timeline | None = None

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        if self.timeline:
            self.timeline.enter('hooks')
