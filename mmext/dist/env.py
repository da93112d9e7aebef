"""What the variables of torchrun, Slurm, MPI and mmext's own launchers say of this process."""

import multiprocessing
import os
import socket
import subprocess
import uuid
from pathlib import Path
from typing import NamedTuple

import psutil

JOB_VARIABLE = 'MMEXT_JOB'  # `mmext train` and tools/slurm_train.sh set it.
# tools/slurm_train.sh sets these. The ranks report into that folder how they have ended.
_ATTEMPT, _RESTARTS, _REPORTS = 'MMEXT_ATTEMPT', 'MMEXT_MAX_RESTARTS', 'MMEXT_REPORTS'
# By launcher: its program, and its variables for the fields of RankInfo.
_LAUNCHERS = dict(
    pytorch=('torchrun', 'RANK', 'WORLD_SIZE', 'LOCAL_RANK'),
    slurm=('srun', 'SLURM_PROCID', 'SLURM_NTASKS', 'SLURM_LOCALID'),
    mpi=('mpirun', 'OMPI_COMM_WORLD_RANK', 'OMPI_COMM_WORLD_SIZE', 'OMPI_COMM_WORLD_LOCAL_RANK'),
)


class RankInfo(NamedTuple):
    rank: int
    world_size: int
    local_rank: int


class Rendezvous(NamedTuple):
    """Where the machines of a job with ``--nproc`` meet."""

    machines: int
    machine: int  # This one's number.
    address: str  # The first one's.
    port: int


class JobEnv:
    """The one reader of those variables. Use ``job_env``, which reads them anew at each question."""

    @property
    def is_torchrun(self) -> bool:
        return 'TORCHELASTIC_RUN_ID' in os.environ

    @property
    def is_slurm_job(self) -> bool:
        return 'SLURM_JOB_ID' in os.environ

    @property
    def is_slurm_script(self) -> bool:
        """Whether tools/slurm_train.sh has started this task."""
        return JOB_VARIABLE in os.environ and 'SLURM_PROCID' in os.environ

    @property
    def slurm_gpus(self) -> str | None:
        """The variable that names this job's GPUs, with its value."""
        names = (name for name in ('SLURM_STEP_GPUS', 'SLURM_JOB_GPUS') if os.environ.get(name))
        return next((f'{name}={os.environ[name]}' for name in names), None)

    @property
    def slurm_local_rank(self) -> int | None:
        return int(task) if (task := os.environ.get('SLURM_LOCALID')) else None

    @property
    def torchrun_restarts(self) -> int:
        return int(os.environ.get('TORCHELASTIC_RESTART_COUNT', 0))

    @property
    def own_restarts(self) -> int:
        """Those after a failure, without Slurm's requeues."""
        return self.torchrun_restarts + int(os.environ.get(_ATTEMPT, 0))

    @property
    def restarts(self) -> int:
        return self.own_restarts + int(os.environ.get('SLURM_RESTART_COUNT', 0))

    @property
    def restarts_left(self) -> int:
        most = os.environ.get(_RESTARTS) or os.environ.get('TORCHELASTIC_MAX_RESTARTS', '0')
        return max(0, int(most) - self.own_restarts)

    @property
    def reports_folder(self) -> str | None:
        return os.environ.get(_REPORTS)

    @property
    def torchrun_id(self) -> str:
        return os.environ['TORCHELASTIC_RUN_ID']

    @property
    def torchrun_has_port(self) -> bool:
        """Whether torchrun's own store listens on the job's port."""
        return os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True'

    @property
    def job_name(self) -> str | None:
        """The same in all attempts of a job, so that a restart can tell its own checkpoints."""
        for variable in (JOB_VARIABLE, 'SLURM_JOB_ID', 'TORCHELASTIC_RUN_ID'):
            if os.environ.get(variable, 'none') != 'none':  # torchrun's id is 'none' by default.
                return os.environ[variable]
        return f'torchrun {os.getppid()}' if self.is_torchrun else None

    def new_job_name(self) -> str:
        """Slurm runs a batch job again under the same id, but a shell runs many jobs."""
        keeps_name = os.environ.get('ENVIRONMENT') == 'BATCH' or JOB_VARIABLE in os.environ
        return (keeps_name and self.job_name) or uuid.uuid4().hex

    def launcher(self) -> str:
        """Names the process that has started this machine's ranks, or this one if it is alone.

        It needs no process group. Under Lightning's ``ddp``, that process is itself rank 0.
        """
        try:
            forker = multiprocessing.parent_process()
            process = psutil.Process(forker and forker.pid)
            while _was_launched(process) and (parent := process.parent()):
                process = parent
            status = Path(f'/proc/{process.pid}/stat').read_text().rpartition(')')[2].split()
        except (psutil.Error, OSError):  # It has ended, or /proc hides it.
            return uuid.uuid4().hex
        # Its start, and the address of its stack, which other users cannot read or guess.
        return f'{process.pid}-{status[19]}-{status[25]}'

    def rank_info(self, launcher: str) -> RankInfo:
        return RankInfo(*(int(_required(launcher, name)) for name in _LAUNCHERS[launcher][1:]))

    def machines(self, world_size: int) -> int:
        # LOCAL_WORLD_SIZE comes last: where machines differ in size, ranks would disagree about it.
        for name in ('GROUP_WORLD_SIZE', 'SLURM_STEP_NUM_NODES'):
            if name in os.environ:
                return min(int(os.environ[name]), world_size)
        return max(1, world_size // int(os.environ.get('LOCAL_WORLD_SIZE', world_size)))

    def local_ranks(self, world_size: int) -> int:
        """Those on this machine. Only torchrun states that, so otherwise it is an even share."""
        even_share = -(-world_size // self.machines(world_size))
        return min(int(os.environ.get('LOCAL_WORLD_SIZE', even_share)), world_size)

    def is_one_machine(self, launcher: str) -> bool:
        """False unless the launcher says so."""
        if launcher == 'slurm':
            return os.environ.get('SLURM_STEP_NUM_NODES') == '1'
        return os.environ.get('LOCAL_WORLD_SIZE') == str(self.rank_info(launcher).world_size)

    def address(self, launcher: str) -> str:
        """That of rank 0's machine. A step of Slurm's need not have the job's first machine."""
        if launcher != 'slurm' or os.environ.get('MASTER_ADDR'):
            return _required(launcher, 'MASTER_ADDR')
        nodes = os.environ.get('SLURM_STEP_NODELIST') or _required(launcher, 'SLURM_NODELIST')
        hosts = subprocess.check_output(['scontrol', 'show', 'hostname', nodes], text=True)
        return hosts.split()[0]

    @property
    def port(self) -> int:
        return int(os.environ.get('MASTER_PORT', 29500))

    def rendezvous(self) -> Rendezvous:
        """From the variables that mmdet's tools/dist_train.sh takes."""
        variables = dict(NNODES='1', NODE_RANK='0', MASTER_ADDR='127.0.0.1', PORT='')
        machines, machine, address, port = (os.environ.get(k) or v for k, v in variables.items())
        # Alone, any free port will do, and two jobs on one machine do not collide.
        number = int(port) if port else free_port() if machines == '1' else 29500
        return Rendezvous(int(machines), int(machine), address, number)


job_env = JobEnv()


def _was_launched(process: psutil.Process) -> bool:
    try:
        variables, command = process.environ(), ' '.join(process.cmdline())
    except psutil.Error:  # Another user's, such as Slurm's daemon.
        return False
    # A spawned process imports its script before multiprocessing can name its parent.
    is_spawned = '-c from multiprocessing.' in command
    is_rank = bool({'LOCAL_RANK', 'OMPI_COMM_WORLD_LOCAL_RANK'} & set(variables))
    return is_spawned or is_rank or variables.get('SLURM_STEP_NUM_TASKS', '1') != '1'


def _required(launcher: str, name: str) -> str:
    if name not in os.environ:
        raise ValueError(
            f'--launcher {launcher} needs {name}: start it with {_LAUNCHERS[launcher][0]}, or use '
            '--nproc instead'
        )
    return os.environ[name]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(('127.0.0.1', 0))
        return probe.getsockname()[1]
