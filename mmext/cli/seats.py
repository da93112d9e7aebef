"""Which of the processes of ``mmext predict`` this is, under ``--nproc``, torchrun or Slurm."""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from mmext.core.attempts import torchrun_restarts, under_torchrun
from mmext.core.processes import die_with_parent

from .launch import check_gpu_count, meeting_place

if TYPE_CHECKING:
    from torch.distributed import Store

_CHILD = 'MMEXT_HELPER'  # Its parent's process id, its own number on the machine, and the port.


class Seat(NamedTuple):
    rank: int = 0
    launched: int = 1  # The processes of all machines, without those that --nproc has added.
    local_rank: int = 0
    sharers: int = 1  # The processes on this machine.
    address: str = ''
    port: int = 0
    is_child: bool = False

    @property
    def leads(self) -> bool:
        return self.rank == 0 and not self.is_child

    @contextmanager
    def store(self) -> Iterator['Store | None']:
        """Also puts this process on its GPU. None for one that is alone."""
        import torch

        from mmext.mapping.work.crew import connect
        from mmext.upstream.store import as_job_store

        if self.launched == self.sharers == 1:
            yield None
            return
        if gpus := torch.cuda.device_count():  # Slurm may show each task only its own.
            torch.cuda.set_device(self.local_rank % gpus)
        hosts = self.leads and os.environ.get('TORCHELASTIC_USE_AGENT_STORE') != 'True'
        store = connect(self.address, self.port, hosts, torchrun_restarts())
        with as_job_store(store):  # Through it, a machine's processes find their one cache.
            yield store


@contextmanager
def seated(args: argparse.Namespace) -> Iterator[Seat]:
    """With ``--nproc``, this process starts the others of its machine, and they end with it."""
    if launcher := args.launcher or (under_torchrun() and 'pytorch'):
        if args.nproc:
            raise ValueError(f'--launcher {launcher} has started the processes: leave out --nproc')
        yield _launched(launcher)
        return
    if not args.nproc:
        yield Seat()
        return
    machines, machine, address, port = meeting_place()
    seat = Seat(int(machine), int(machines), 0, args.nproc, address, int(port))
    if _CHILD in os.environ:
        parent, number, own_port = map(int, os.environ[_CHILD].split())
        die_with_parent()
        if os.getppid() != parent:
            sys.exit(1)
        yield seat._replace(local_rank=number, port=own_port, is_child=True)
        return

    children = [
        subprocess.Popen(
            [sys.executable, '-m', 'mmext', *args.argv],
            env=os.environ | {_CHILD: f'{os.getpid()} {number} {port}'},
            start_new_session=True,  # Ctrl-C is for this process alone.
        )
        for number in range(1, args.nproc)
    ]
    try:
        check_gpu_count(args.nproc)
        yield seat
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


def _launched(launcher: str) -> Seat:
    env = os.environ
    port = int(env.get('MASTER_PORT', 29500))
    try:
        if launcher == 'pytorch':
            numbers = env['RANK'], env['WORLD_SIZE'], env['LOCAL_RANK'], env['LOCAL_WORLD_SIZE']
            address = env['MASTER_ADDR']
        else:  # Slurm gives each task cores of its own.
            numbers = env['SLURM_PROCID'], env['SLURM_NTASKS'], env['SLURM_LOCALID'], '1'
            address = env.get('MASTER_ADDR') or _first_host(
                env.get('SLURM_STEP_NODELIST') or env['SLURM_NODELIST']
            )
    except KeyError as name:
        program = 'torchrun' if launcher == 'pytorch' else 'srun'
        raise ValueError(f'--launcher {launcher} needs {name}: start it with {program}') from None
    rank, ranks, local_rank, sharers = map(int, numbers)
    return Seat(rank, ranks, local_rank, sharers, address, port)


def _first_host(nodes: str) -> str:
    return subprocess.check_output(['scontrol', 'show', 'hostname', nodes], text=True).split()[0]
