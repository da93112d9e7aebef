"""Which of the processes of ``mmext predict`` this is, under ``--nproc``, torchrun or Slurm."""

import argparse
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mmext.core.processes import die_with_parent
from mmext.dist.env import torchrun_restarts, under_torchrun
from mmext.inference.store_server import (
    LOOPBACK,
    SECRET_VARIABLE,
    StoreClient,
    hosting,
    join,
    users_secret,
)

from .launch import check_gpu_count, meeting_place

_CHILD = 'MMEXT_HELPER'  # Its parent's process id, its own number on the machine, and the port.


class PredictProcess(NamedTuple):
    rank: int = 0
    launched: int = 1  # The processes of all machines, without those that --nproc has added.
    local_rank: int = 0
    sharers: int = 1  # The processes on this machine.
    address: str = ''
    port: int = 0
    is_one_machine: bool = True
    secret: str = ''  # By default the user's.
    is_child: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0 and not self.is_child

    @contextmanager
    def store(self) -> Iterator[StoreClient | None]:
        """Also puts this process on its GPU. None for one that is alone."""
        import torch

        from mmext.dist.store import as_job_store

        if self.launched == self.sharers == 1:
            yield None
            return
        with self._meeting() as store, as_job_store(store):  # There they find their one cache.
            if gpus := torch.cuda.device_count():  # Slurm may show each task only its own.
                torch.cuda.set_device(self.local_rank % gpus)
            yield store

    @contextmanager
    def _meeting(self) -> Iterator[StoreClient]:
        from mmext.compat.torchrun import launchers_store

        secret, key = self.secret or users_secret(), f'mmext/predict/{torchrun_restarts()}'
        # If torchrun has the job's port, its store tells the others which one the store has.
        is_taken = os.environ.get('TORCHELASTIC_USE_AGENT_STORE') == 'True'
        notices = launchers_store(timeout=600) if is_taken else None
        if self.leads:
            with hosting(0 if is_taken else self.port, secret, self.is_one_machine) as port:
                if notices:
                    notices.set(key, str(port))
                yield join(LOOPBACK, port, secret)
        else:
            port = int(notices.get(key)) if notices else self.port
            yield join(LOOPBACK if self.is_one_machine else self.address, port, secret)


@contextmanager
def own_process(args: argparse.Namespace) -> Iterator[PredictProcess]:
    """With ``--nproc``, this process starts the others of its machine, and they end with it."""
    if launcher := args.launcher or (under_torchrun() and 'pytorch'):
        if args.nproc:
            raise ValueError(f'--launcher {launcher} has started the processes: leave out --nproc')
        yield _launched(launcher)
        return
    if not args.nproc:
        yield PredictProcess()
        return
    machines, machine, address, port = meeting_place()
    process = PredictProcess(
        int(machine), int(machines), 0, args.nproc, address, int(port), machines == '1'
    )
    if _CHILD in os.environ:
        parent, number, own_port = map(int, os.environ[_CHILD].split())
        die_with_parent()
        if os.getppid() != parent:
            sys.exit(1)
        yield process._replace(local_rank=number, port=own_port, is_child=True)
        return

    secret = secrets.token_hex() if process.is_one_machine else users_secret()
    children = [
        subprocess.Popen(
            [sys.executable, '-m', 'mmext', *args.argv],
            env=os.environ | {_CHILD: f'{os.getpid()} {number} {port}', SECRET_VARIABLE: secret},
            start_new_session=True,  # Ctrl-C is for this process alone.
        )
        for number in range(1, args.nproc)
    ]
    try:
        check_gpu_count(args.nproc)
        yield process._replace(secret=secret)
        if ended := [child.returncode for child in children if child.poll()]:
            print(
                f'mmext predict: {len(ended)} of the processes ended early, with status {ended[0]}. '
                'The others have done their work.',
                file=sys.stderr,
            )
    finally:
        for child in children:
            child.kill()
            child.wait()


def _launched(launcher: str) -> PredictProcess:
    env = os.environ
    port = int(env.get('MASTER_PORT', 29500))
    try:
        if launcher == 'pytorch':
            numbers = env['RANK'], env['WORLD_SIZE'], env['LOCAL_RANK'], env['LOCAL_WORLD_SIZE']
            address, is_one_machine = env['MASTER_ADDR'], numbers[1] == numbers[3]
        else:  # Slurm gives each task cores of its own.
            numbers = env['SLURM_PROCID'], env['SLURM_NTASKS'], env['SLURM_LOCALID'], '1'
            is_one_machine = env.get('SLURM_STEP_NUM_NODES') == '1'
            address = env.get('MASTER_ADDR') or _first_host(
                env.get('SLURM_STEP_NODELIST') or env['SLURM_NODELIST']
            )
    except KeyError as name:
        program = 'torchrun' if launcher == 'pytorch' else 'srun'
        raise ValueError(f'--launcher {launcher} needs {name}: start it with {program}') from None
    rank, ranks, local_rank, sharers = map(int, numbers)
    return PredictProcess(rank, ranks, local_rank, sharers, address, port, is_one_machine)


def _first_host(nodes: str) -> str:
    return subprocess.check_output(['scontrol', 'show', 'hostname', nodes], text=True).split()[0]
