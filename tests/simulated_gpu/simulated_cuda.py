"""The Python half of the simulated GPU: ``torch.cuda``, NCCL's name, and SyncBN's kernels."""

import ctypes
import os
import sys
import time
from contextlib import nullcontext
from importlib.util import spec_from_file_location
from itertools import takewhile
from pathlib import Path
from types import SimpleNamespace

# Before torch, which asks only once whether it has CUDA.
_library = ctypes.CDLL(os.environ['SIMULATED_GPU_LIBRARY'], ctypes.RTLD_GLOBAL)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def _shared(name):
    return ctypes.c_int64.in_dll(_library, name)


gpus, driver_pid = _shared('gpus'), _shared('driver_pid')  # Both 0 until the driver has started.
allocated, peak, limit = map(_shared, ('allocated', 'peak', 'limit'))  # Bytes, of this process.
launches, waits = _shared('launches'), _shared('waits')  # Kernels, and the host's waits for them.
TOTAL = 16 * 2**30
_own = torch.ops.simulated


def _device_count():
    """Like CUDA, it reads the variable until the driver starts, and stops at a number it lacks."""
    if driver_pid.value:
        return gpus.value
    known = [str(number) for number in range(int(os.environ['SIMULATED_GPUS']))]
    named = os.environ.get('CUDA_VISIBLE_DEVICES', ','.join(known)).split(',')
    return len(list(takewhile(known.__contains__, named)))


def _is_available():
    if not driver_pid.value:
        gpus.value, driver_pid.value = _device_count(), os.getpid()
    return gpus.value > 0


def _is_in_bad_fork():
    return driver_pid.value not in (0, os.getpid())


def _init():
    if _is_in_bad_fork():
        raise RuntimeError('Cannot re-initialize CUDA in forked subprocess')
    if not _is_available():
        raise RuntimeError('No CUDA GPUs are available')
    torch.cuda._initialized = True


def _current_device():
    _init()
    return _own.device()


def _exchange_device(device):
    before = _current_device()
    index = device if isinstance(device, int) else torch.device(device).index
    if index >= gpus.value:
        raise RuntimeError('CUDA error: invalid device ordinal')
    if index >= 0:
        _own.set_device(index)
    return before


def _memory_stats(device=None):
    sizes = dict(all=dict(current=allocated.value, peak=peak.value))
    return dict(allocated_bytes=sizes, reserved_bytes=sizes, num_alloc_retries=0)


def _wait(*_):
    waits.value += 1


def _nothing(*_, **__):
    pass


class _Event:
    """All work is done as it is launched, so an event has always passed."""

    def __init__(self, enable_timing=False):
        self._time = None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end._time - self._time)

    def query(self):
        return True

    synchronize = _wait


def _install_cuda():
    generator = torch.Generator()
    _own.use_generator(generator)
    limit.value = TOTAL
    stream = SimpleNamespace(synchronize=_wait, wait_stream=_nothing)
    functions = dict(
        _lazy_init=_init,
        is_available=_is_available,
        device_count=_device_count,
        _is_in_bad_fork=_is_in_bad_fork,
        current_device=_current_device,
        set_device=_exchange_device,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        get_device_name=lambda device=None: 'simulated GPU',
        get_device_capability=lambda device=None: (9, 0),
        is_bf16_supported=lambda including_emulation=True: True,
        current_stream=lambda device=None: stream,
        Stream=type('Stream', (), dict(__init__=_nothing)),
        stream=lambda _: nullcontext(),
        is_current_stream_capturing=lambda: False,
        synchronize=_wait,
        set_sync_debug_mode=lambda mode: setattr(_shared('warns'), 'value', mode == 'warn'),
        # Other numbers than the CPU's generator gives for that seed.
        manual_seed=lambda seed: generator.manual_seed(seed ^ 1),
        manual_seed_all=lambda seed: generator.manual_seed(seed ^ 1),
        get_rng_state=lambda device='cuda': generator.get_state(),
        set_rng_state=lambda state, device='cuda': generator.set_state(state),
        empty_cache=_nothing,
        get_allocator_backend=lambda: 'native',
        mem_get_info=lambda device=None: (TOTAL - allocated.value, TOTAL),
        memory_stats_as_nested_dict=_memory_stats,
        reset_peak_memory_stats=lambda device=None: setattr(peak, 'value', allocated.value),
        set_per_process_memory_fraction=lambda share: setattr(limit, 'value', int(share * TOTAL)),
    )
    for name, function in functions.items():
        for module in (torch.cuda, torch.cuda.memory):
            # torch.compile refuses a function that it finds under two names.
            setattr(module, name, lambda *args, _do=function, **kwargs: _do(*args, **kwargs))
    torch.cuda.Event = _Event
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    torch._C._cuda_getDevice = _current_device
    torch._C._accelerator_getDeviceIndex = _current_device
    torch._C._accelerator_setDeviceIndex = _exchange_device
    os.environ['PYTORCH_DDP_USE_SIDE_STREAM'] = '0'

    def moved(storage, *, device, non_blocking=False):  # For torch.load.
        as_bytes = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return as_bytes.to(device, copy=True).untyped_storage()

    torch.UntypedStorage.to = moved
    torch.UntypedStorage.clone = lambda storage: moved(storage, device=storage.device)


class _Nccl(dist.ProcessGroupGloo):
    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)


# SyncBN's kernels, which torch has for CUDA alone. Statistics are float32 in mixed precision too.


def _sums(values):
    return values.float().transpose(0, 1).flatten(1).sum(1)


def _spread(numbers, like):
    return numbers.reshape(-1, *[1] * (like.ndim - 2))


def batch_norm_stats(x, eps):
    count = x.numel() / x.shape[1]
    mean = _sums(x) / count
    return mean, (_sums((x - _spread(mean, x)) ** 2) / count + eps) ** -0.5


def batch_norm_gather_stats_with_counts(x, means, scales, run_mean, run_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    squares = counts @ (scales**-2 - eps + (means - mean) ** 2)
    if run_mean is not None:
        run_mean += momentum * (mean - run_mean)
        run_var += momentum * (squares / (total - 1) - run_var)
    return mean, (squares / total + eps) ** -0.5


def batch_norm_elemt(x, weight, bias, mean, scale, eps):
    return ((x - _spread(mean, x)) * _spread(scale * weight, x) + _spread(bias, x)).to(x.dtype)


def batch_norm_backward_reduce(dy, x, mean, scale, weight, *wanted):
    products = _sums(dy * (x - _spread(mean, x)))
    return _sums(dy), products, products * scale, _sums(dy)


def batch_norm_backward_elemt(dy, x, mean, scale, weight, sum_dy, products, counts):
    along = (x - _spread(mean, x)) * _spread(products * scale**2, x) + _spread(sum_dy, x)
    return ((dy - along / counts.sum()) * _spread(scale * weight, x)).to(x.dtype)


def _as_kernel(function):
    """One launch, which allocates only its results."""
    each_tensor = torch.utils._pytree.tree_map_only

    def kernel(*args):
        def on_device(values):
            made = torch.empty_like(values, device=args[0].device)
            _own.on_host(made).copy_(values)
            return made

        launches.value += 1
        on_host = each_tensor(torch.Tensor, lambda tensor: _own.on_host(tensor.detach()), args)
        return each_tensor(torch.Tensor, on_device, function(*on_host))

    return kernel


class _SuppliedOperators:
    """mmcv's own were compiled without CUDA, so mmext's take their place."""

    @staticmethod
    def find_spec(name, path, target=None):
        file = Path(__file__).parents[2] / 'mmext/compat/mmcv_ops.py'
        return spec_from_file_location(name, file) if name == 'mmcv._ext' else None


_kernels = torch.library.Library('aten', 'IMPL', 'CUDA')


def install():
    _install_cuda()
    vars(dist.distributed_c10d).update(_NCCL_AVAILABLE=True, ProcessGroupNCCL=_Nccl)
    for name, function in globals().items():
        if name.startswith('batch_norm_'):
            _kernels.impl(name, _as_kernel(function))
    sys.meta_path.insert(0, _SuppliedOperators)
