"""Reads the errors by which torch and CUDA's libraries say that memory has run out."""

import re
from dataclasses import replace

import torch

from mmext.core.sizes import parse_size

from .device import DeviceMemory

# Whatever does not allocate through torch's allocator raises a plain RuntimeError.
_ON_HOST = re.compile(r'DefaultCPUAllocator|HOST_ALLOCATION_FAILED')
_SAYS_SO = re.compile(
    r'out of memory|cudaErrorMemoryAllocation|std::bad_alloc|_ALLOC(ATION)?_FAILED|'
    r"can't allocate memory|not enough memory|Allocation on device"
)
# cuDNN and cuBLAS also say these if no workspace or handle fits, but the installation may be at fault.
_MAY_MEAN_IT = re.compile(
    r'unable to find (an engine|a valid cuDNN algorithm)|CU(DNN|BLAS)_STATUS_NOT_INITIALIZED',
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.cuda.OutOfMemoryError | MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_SAYS_SO.search(str(error)) or is_unsure(error))


def is_unsure(error: BaseException) -> bool:
    """Whether the error usually means that memory has run out, but need not."""
    return bool(_MAY_MEAN_IT.search(str(error))) and not _SAYS_SO.search(str(error))


def is_on_host(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_ON_HOST.search(str(error)))


def _stated(pattern: str, error: BaseException) -> int | None:
    match = re.search(pattern.format(size=r'([\d.]+ ?(?:[KMG]iB)?)'), str(error))
    return parse_size(match[1], "the error's size") if match else None


def requested_bytes(error: BaseException) -> int:
    """The second wording is that of the allocator cudaMallocAsync."""
    return _stated('(?:[Tt]ried to allocate|Requested *:) {size}', error) or 0


def at_the_failure(memory: DeviceMemory, error: BaseException) -> DeviceMemory:
    """The memory when ``error`` was raised. Tensors freed since would look like fragmentation."""
    if (allocated := _stated('Currently allocated *: {size}', error)) is not None:
        return replace(memory, allocated=allocated, reserved=max(allocated, memory.reserved))
    unused = _stated('{size}(?:bytes)? is reserved by PyTorch but unallocated', error)
    return memory if unused is None else replace(memory, allocated=max(0, memory.reserved - unused))
