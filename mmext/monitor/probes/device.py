"""Everything that mmext asks of a GPU. Tests replace ``find_probe``, and nothing else."""

import ctypes
from dataclasses import dataclass

import torch

from mmext.compat import torch_internals
from mmext.dist.devices import loaded_driver


@dataclass(frozen=True)
class DeviceMemory:
    """In bytes. The first four are PyTorch's allocator in this process; the rest is the device."""

    allocated: int
    reserved: int
    peak: int
    retries: int
    free: int
    total: int

    @property
    def outside(self) -> int:
        """Held by other processes, and by this one's CUDA context and libraries."""
        return max(0, self.total - self.free - self.reserved)


class CudaProbe:
    def __init__(self) -> None:
        self.index = torch.cuda.current_device()

    def _stats(self) -> dict:
        # memory_stats() and the functions on top of it flatten and sort this on every call.
        return torch.cuda.memory_stats_as_nested_dict(self.index)

    def allocated(self) -> int:
        return self._stats()['allocated_bytes']['all']['current']

    def peak(self) -> int:
        return self._stats()['allocated_bytes']['all']['peak']

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats(self.index)

    def memory(self) -> DeviceMemory:
        stats = self._stats()
        allocated, reserved = stats['allocated_bytes']['all'], stats['reserved_bytes']['all']
        return DeviceMemory(
            allocated['current'],
            reserved['current'],
            allocated['peak'],
            stats['num_alloc_retries'],
            *torch.cuda.mem_get_info(self.index),
        )

    def visible_count(self) -> int:
        return torch.cuda.device_count()

    def other_contexts(self) -> list[int]:
        """The other GPUs on which this process has a context. Asking creates none."""
        driver, found = loaded_driver(), []
        for index in range(self.visible_count()):
            if driver is not None and index != self.index:
                device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
                driver.cuDeviceGet(ctypes.byref(device), index)
                driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
                if active.value == 1:
                    found.append(index)
        return found

    def bus_id(self, index: int) -> str:
        """What names the GPU in nvidia-smi too, whichever GPUs are visible and in whatever order."""
        text = ctypes.create_string_buffer(32)
        if driver := loaded_driver():
            device = ctypes.c_int()
            driver.cuDeviceGet(ctypes.byref(device), index)
            driver.cuDeviceGetPCIBusId(text, len(text), device)
        return text.value.decode()

    def mark(self) -> torch.cuda.Event:
        """A point in the device's queue of work. It does not synchronise."""
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds_between(self, start: torch.cuda.Event, end: torch.cuda.Event) -> float | None:
        """None until the device has passed both marks."""
        return start.elapsed_time(end) / 1000 if start.query() and end.query() else None

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.index).synchronize()

    def keeps_history(self) -> bool:
        """The allocator cudaMallocAsync does not, and raises if it is asked to."""
        return torch.cuda.get_allocator_backend() == 'native'

    start_history = staticmethod(torch_internals.start_allocator_history)
    stop_history = staticmethod(torch_internals.stop_allocator_history)
    dump_snapshot = staticmethod(torch_internals.dump_allocator_history)


def find_probe() -> CudaProbe | None:
    if not torch.cuda.is_available():
        return None
    torch.cuda.init()  # Until then the allocator has no statistics.
    return CudaProbe()
