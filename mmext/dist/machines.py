"""How a job's ranks are spread over machines."""

import os


def machine_count(world_size: int) -> int:
    """The machines of the job, as torchrun or Slurm state it."""
    # LOCAL_WORLD_SIZE comes last: where machines differ in size, ranks would disagree about it.
    for name in ('GROUP_WORLD_SIZE', 'SLURM_STEP_NUM_NODES'):
        if name in os.environ:
            return min(int(os.environ[name]), world_size)
    return max(1, world_size // int(os.environ.get('LOCAL_WORLD_SIZE', world_size)))
