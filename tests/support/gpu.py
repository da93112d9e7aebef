"""Helpers for tests on a GPU, and stand-ins for what tests/simulated_gpu cannot do.

That has no other processes, fragmentation or late results, and runs on one stack only.
"""

import gc
import os
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef

from mmext.compat.collectives import unrecorded_all_reduce
from mmext.compat.torch_internals import TorchDispatchMode, in_backward_pass, tree_flatten
from mmext.core.sizes import GIB, MIB
from mmext.monitor.probes import device
from mmext.monitor.probes.device import DeviceMemory

IS_SIMULATED = 'SIMULATED_GPUS' in os.environ
# For the sides of images. A real allocator takes large blocks, and the simulated GPU is slow.
SHRINK = 4 if IS_SIMULATED else 1


@contextmanager
def at_most(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@contextmanager
def nccl_alone(folder):
    dist.init_process_group('nccl', f'file://{folder}/store', timedelta(seconds=77), 1, 0)
    try:
        yield
    finally:
        dist.destroy_process_group()


def repeatable_kernels():
    """For a process of its own. cuDNN would choose its kernels by the memory that is free."""
    torch.backends.cudnn.enabled = False
    torch.use_deterministic_algorithms(True, warn_only=True)


class FakeProbe:
    """Keeps a peak as torch's allocator does: the most allocated since the last reset."""

    index = 0

    def __init__(self):
        self.held = self._peak = 1 * GIB
        self.reserved, self.total, self.outside = 3 * GIB, 16 * GIB, GIB // 2
        self.retries, self.visible, self.contexts = 0, 1, []
        self.history_started, self.allocator = False, 'native'

    def use(self, size):
        """Allocate ``size`` for a moment."""
        self._peak = max(self._peak, self.held + size)
        self.reserved = max(self.reserved, self._peak)

    def allocated(self):
        return self.held

    def peak(self):
        return max(self._peak, self.held)

    def reset_peak(self):
        self._peak = self.held

    def memory(self):
        free = self.total - self.reserved - self.outside
        return DeviceMemory(self.held, self.reserved, self.peak(), self.retries, free, self.total)

    def visible_count(self):
        return self.visible

    def other_contexts(self):
        return self.contexts

    def bus_id(self, index):
        return f'0000:{0x3B + index:02X}:00.0'

    def mark(self):
        return time.perf_counter()

    def seconds_between(self, start, end):
        return end - start

    def synchronize(self):
        pass

    def keeps_history(self):
        return self.allocator == 'native'

    def start_history(self):
        if not self.keeps_history():
            raise RuntimeError('cudaMallocAsync does not yet support recordHistory.')
        self.history_started = True

    def stop_history(self):
        pass

    def dump_snapshot(self, path):
        with open(path, 'wb') as file:
            file.write(b'snapshot')


class LateDevice(FakeProbe):
    """Runs behind its host, as under NCCL: a collective returns at once, and the device waits.

    The host waits in ``synchronize``. Ranks that pair unlike collectives wait for ever. Only the
    timing is real: no values are exchanged.
    """

    def __init__(self):
        super().__init__()
        self._queue = []  # For each collective, a future of the time at which it ended.

    def issue(self, kind):
        kinds, ended = torch.tensor([2**kind]), Future()

        def end(_):
            if kinds == 2**kind * dist.get_world_size():
                ended.set_result(time.perf_counter())

        unrecorded_all_reduce(dist.group.WORLD, [kinds]).get_future().then(end)
        self._queue.append(ended)

    def send_bucket(self, _, bucket):
        self.issue(8)
        sent = torch.futures.Future()
        sent.set_result(bucket.buffer())
        return sent

    def mark(self):
        return time.perf_counter(), self._queue[-4:]

    def seconds_between(self, start, end):
        if not all(future.done() for future in (*start[1], *end[1])):
            return None
        first, last = (max([when, *(f.result() for f in after)]) for when, after in (start, end))
        return last - first

    def synchronize(self):
        for future in self._queue:
            future.result(timeout=60)


def on_a_late_device(runner):
    """Call this in a process of its own, since it replaces all_reduce for good."""
    late = LateDevice()
    device.find_probe = lambda: late
    queued = SimpleNamespace(wait=lambda: True)
    dist.ProcessGroup.allreduce = lambda *_: late.issue(1) or queued
    runner.model.register_comm_hook(None, late.send_bucket)
    return late


class Allocations(TorchDispatchMode):
    """Within its block, counts the tensors that torch makes, on any stack.

    ``fail_at=('backward', 7)`` refuses that pass's eighth allocation.
    """

    def __init__(self, fail_at=None):
        super().__init__()
        self.fail_at, self.allocations = fail_at, Counter()
        self.held, self._peak, self._live = 0, 0, {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        outputs = func(*args, **(kwargs or {}))
        given = _storages((args, kwargs))
        new = {key: size for key, size in _storages(outputs).items() if key not in given}
        if (size := sum(new.values())) and func.namespace != 'c10d':
            part = 'backward' if in_backward_pass() else 'forward'
            is_planted = self.fail_at == (part, self.allocations[part])
            self.allocations[part] += 1
            if is_planted:
                raise torch.cuda.OutOfMemoryError(
                    f'CUDA out of memory. Tried to allocate {size / MIB:.2f} MiB.'
                )
            if self.held + size > self._peak:
                self.allocated()
            self._live |= new
            self.held += size
            self._peak = max(self._peak, self.held)
        return outputs

    def allocated(self):
        for key in [key for key in self._live if key.expired()]:
            self.held -= self._live.pop(key)
        return self.held

    def peak(self):
        return self._peak

    def reset_peak(self):
        self._peak = self.allocated()


def _storages(values):
    tensors = (v for v in tree_flatten(values)[0] if torch.is_tensor(v) and not v.is_sparse)
    return {StorageWeakRef(t.untyped_storage()): t.untyped_storage().nbytes() for t in tensors}
