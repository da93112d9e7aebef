"""Which phase a rank is in, and how long it has spent in each."""

import os
import time
from collections import defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

import torch
import torch.distributed as dist
from mmengine.hooks import RuntimeInfoHook
from mmengine.runner import Runner
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from mmext.compat.collectives import issued_collectives
from mmext.compat.patches import Patches
from mmext.compat.runners import built_loops, compiles, reloads_batches_to_resume
from mmext.core.protocols import Evaluates
from mmext.monitor.findings.hang import MOST_CALLS

from .device import CudaProbe
from .model_memory import optim_wrappers

T = TypeVar('T')

PHASES = (
    *('data', 'compute', 'wait', 'workers'),
    *('val_data', 'val_step', 'metric', 'checkpoint', 'hooks', 'other'),
)
# Ranks wait in these as well as in backward: many losses average a count, and SyncBN its statistics.
_COLLECTIVES = (
    *('all_reduce', 'all_gather', 'all_gather_into_tensor', 'all_gather_object', 'barrier'),
    *('broadcast', 'broadcast_object_list', 'gather', 'gather_object', 'reduce'),
    'all_gather_single',  # Only newer torch has it.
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
    """Follows a run by wrapping what its loops call. The watchdog reads it from another thread."""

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
        # On a GPU: the latest collectives from Python, each after how many of any kind.
        self.calls: deque[tuple[int, str]] = deque(maxlen=MOST_CALLS)
        self.skipping = training and reloads_batches_to_resume(runner.train_loop)
        self.moved = started  # When the phase last changed, or a wait began or ended.
        self.seconds: dict[str, float] = defaultdict(float)
        self.unscheduled: dict[str, float] = defaultdict(float)  # Of those, waiting for a CPU.
        self._probe, self._bucket = probe, 'other'
        self._next = _phases_after_hooks(runner)
        self._wait_mark: torch.cuda.Event | None = None
        self._device_waits: deque[tuple[torch.cuda.Event, torch.cuda.Event]] = deque()
        self._schedstat = -1
        with suppress(OSError):
            self._schedstat = os.open('/proc/thread-self/schedstat', os.O_RDONLY)
            patches.callback(os.close, self._schedstat)
        self._delay = self._scheduler_delay()
        self._follow(runner, patches, training)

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
            waited = self._probe.seconds_between(*self._device_waits[0])
            if waited is None:
                return
            self._device_waits.popleft()
            self.seconds['compute'] -= waited
            self.seconds['wait'] += waited

    def begin_wait(self, where: str) -> None:
        if self.waiting_in is None:
            self.waiting_in, self.waits = where, self.waits + 1
            # On a GPU the host only queues a step's collectives, so they are timed on the device.
            if self._probe and self.phase == 'compute':
                self._wait_mark = self._probe.mark()
            else:
                self._charge('wait')

    def end_wait(self) -> None:
        if self._probe and self._wait_mark is not None:
            self._device_waits.append((self._wait_mark, self._probe.mark()))
        elif self.waiting_in is not None:
            self._charge(self.phase)
        self.waiting_in = self._wait_mark = None

    def _follow(self, runner: Runner, patches: Patches, training: bool) -> None:
        patches.wrap(runner, 'call_hook', self._around_hooks)
        # A GPU runs behind its host. The host waits for it when RuntimeInfoHook reads the loss.
        self._loss_readers = [hook for hook in runner.hooks if isinstance(hook, RuntimeInfoHook)]
        for hook in self._loss_readers:
            patches.wrap(hook, 'after_train_iter', self._around_loss_reading)
        patches.wrap(runner, 'save_checkpoint', partial(self._within, 'checkpoint'))
        for loop in built_loops(runner).values():
            if isinstance(loop, Evaluates):
                patches.wrap(loop.evaluator, 'evaluate', partial(self._within, 'metric'))
        # Under torch.compile, these wrappers would break its graphs.
        if runner.world_size > 1 and not compiles(runner):
            for name in filter(partial(hasattr, dist), _COLLECTIVES):
                patches.wrap(dist, name, partial(self._around_collective, name))
            if training and isinstance(runner.model, DistributedDataParallel):
                self._follow_backward(runner, patches)

    def _around_hooks(self, call_hook: Callable, fn_name: str, **kwargs: object) -> None:
        if self.phase == 'checkpoint':  # Only rank 0 calls hooks while it saves: no new stage.
            return call_hook(fn_name, **kwargs)
        self.stage, self.waits = self.stage + 1, 0
        self.skipping &= fn_name != 'before_train_iter'
        if fn_name != 'after_train_iter' or not self._loss_readers:
            self.enter('hooks')
        call_hook(fn_name, **kwargs)
        self.enter('other' if self.skipping else self._next.get(fn_name, 'other'))
        return None

    def _around_loss_reading(self, read: Callable, *args: object, **kwargs: object) -> None:
        read(*args, **kwargs)
        self.enter('hooks')

    def _within(self, phase: str, action: Callable[..., T], *args: object, **kwargs: object) -> T:
        outer = self.phase
        self.enter(phase)
        try:
            return action(*args, **kwargs)
        finally:
            self.enter(outer)

    def _around_collective(
        self, name: str, call: Callable[..., T], *args: object, **kwargs: object
    ) -> T:
        before = issued_collectives() if self._probe else None
        result = self.waiting(name, call, *args, **kwargs)
        # A retried step's calls, and those of other groups, leave the count as it is.
        if before is not None and issued_collectives() != before:
            self.calls.append((before, name))
        return result

    def waiting(self, where: str, action: Callable[..., T], *args: object, **kwargs: object) -> T:
        self.begin_wait(where)
        try:
            result = action(*args, **kwargs)
            if self._probe and self.phase == 'metric':  # On a GPU, the action was only queued.
                self._probe.synchronize()
            return result
        finally:
            self.end_wait()

    def _follow_backward(self, runner: Runner, patches: Patches) -> None:
        """From a rank's last gradient to the end of backward, it waits for the others.

        A hook on every parameter would be slow, so the first step finds the one whose gradient
        comes last, and only that one keeps its hook.
        """
        parameters = [p for p in runner.model.parameters() if p.requires_grad]
        arrivals: list[torch.Tensor] = []
        handles = [p.register_hook(lambda _, p=p: arrivals.append(p)) for p in parameters]

        def remove_hooks() -> None:
            while handles:
                handles.pop().remove()

        def around_backward(backward: Callable, *args: object, **kwargs: object) -> None:
            try:
                backward(*args, **kwargs)
            finally:
                self.end_wait()
            if arrivals:
                remove_hooks()
                handles.append(arrivals[-1].register_hook(lambda _: self.begin_wait('backward')))
                arrivals.clear()

        patches.callback(remove_hooks)
        for wrapper in optim_wrappers(runner.optim_wrapper):
            patches.wrap(wrapper, 'backward', around_backward)
