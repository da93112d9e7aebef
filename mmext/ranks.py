"""What ranks know of one another without a collective."""

import os
from typing import Any

import torch.distributed as dist


def job_store() -> Any:
    """The key-value store behind the default process group, or None without one."""
    if dist.is_available() and dist.is_initialized():
        return dist.distributed_c10d._get_default_store()
    return None


def agree(key: str, proposal: str) -> str:
    """The proposal of whichever rank came first. It waits for no rank that comes later."""
    store = job_store()
    if store is None:
        return proposal
    # Not compare_set: in torch 2.1.2 it crashes the interpreter.
    if store.add(f'mmext/{key}/proposals', 1) == 1:
        store.set(f'mmext/{key}', proposal)
    return store.get(f'mmext/{key}').decode()


def machine_count(world_size: int) -> int:
    """The machines of the job, as torchrun or Slurm state it."""
    # The first two are the same on every rank even where machines differ in size.
    for name in ('GROUP_WORLD_SIZE', 'SLURM_STEP_NUM_NODES'):
        if name in os.environ:
            return min(int(os.environ[name]), world_size)
    return max(1, world_size // int(os.environ.get('LOCAL_WORLD_SIZE', world_size)))
