"""What the launcher's variables say of this process and its job."""

import os
import uuid

import os

JOB_VARIABLE = 'MMEXT_JOB'  # `mmext train` and tools/slurm_train.sh set it.




def under_torchrun() -> bool:
    return 'TORCHELASTIC_RUN_ID' in os.environ


def torchrun_restarts() -> int:
    return int(os.environ.get('TORCHELASTIC_RESTART_COUNT', 0))


def restart_count() -> int:
    return torchrun_restarts() + int(os.environ.get('SLURM_RESTART_COUNT', 0))


def job_name() -> str | None:
    """The same in all attempts of a job, so that a restart can tell its own checkpoints."""
    for variable in (JOB_VARIABLE, 'SLURM_JOB_ID', 'TORCHELASTIC_RUN_ID'):
        if os.environ.get(variable, 'none') != 'none':  # torchrun's id is 'none' by default.
            return os.environ[variable]
    return f'torchrun {os.getppid()}' if under_torchrun() else None


def new_job_name() -> str:
    """For a launcher. Slurm runs a batch job again under the same id, but a shell runs many jobs."""
    is_batch_job = os.environ.get('ENVIRONMENT') == 'BATCH'
    return ((is_batch_job or JOB_VARIABLE in os.environ) and job_name()) or uuid.uuid4().hex




def machine_count(world_size: int) -> int:
    """The machines of the job, as torchrun or Slurm state it."""
    # LOCAL_WORLD_SIZE comes last: where machines differ in size, ranks would disagree about it.
    for name in ('GROUP_WORLD_SIZE', 'SLURM_STEP_NUM_NODES'):
        if name in os.environ:
            return min(int(os.environ[name]), world_size)
    return max(1, world_size // int(os.environ.get('LOCAL_WORLD_SIZE', world_size)))
