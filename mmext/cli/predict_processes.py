"""Which of the processes of ``mmext predict`` this is, under ``--nproc``, torchrun or Slurm."""

import argparse
import os
import secrets
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from mmext.core.processes import die_with_parent
from mmext.dist.env import job_env
from mmext.inference.store_server import (
    LOOPBACK,
    SECRET_VARIABLE,
    StoreClient,
    hosting,
    join,
    users_secret,
)

from .launch import check_gpu_count

if TYPE_CHECKING:
    from mmext.dist.store import JobStore

_CHILD = 'MMEXT_HELPER'  # Holds the parent's process id, the child's local rank, and the port.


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
    def store(self) -> Iterator['JobStore | None']:
        """Yields the job's store, or None for a lone process. Also puts the process on its GPU."""
        import torch

        from mmext.dist.store import JobStore, as_job_store

        if self.launched == self.sharers == 1:
            yield None
            return
        # Through the job's store, the processes of a machine find their one cache.
        with self._connection() as client, as_job_store(store := JobStore(client)):
            if gpus := torch.cuda.device_count():  # Slurm may show each task only its own.
                torch.cuda.set_device(self.local_rank % gpus)
            yield store

    @contextmanager
    def _connection(self) -> Iterator[StoreClient]:
        from mmext.dist.store import torchrun_store

        secret, key = self.secret or users_secret(), f'predict/{job_env.torchrun_restarts}'
        # If torchrun holds the job's port, its store tells the helpers the leader's port.
        notices = torchrun_store(timeout=600) if job_env.torchrun_has_port else None
        if self.leads:
            with hosting(0 if notices else self.port, secret, self.is_one_machine) as port:
                if notices:
                    notices.set(key, str(port))
                yield join(LOOPBACK, port, secret)
        else:
            port = int(notices.get(key)) if notices else self.port
            yield join(LOOPBACK if self.is_one_machine else self.address, port, secret)


@contextmanager
def current_process(args: argparse.Namespace) -> Iterator[PredictProcess]:
    """With ``--nproc``, this process starts the others of its machine, and they end with it."""
    if launcher := args.launcher or (job_env.is_torchrun and 'pytorch'):
        if args.nproc:
            raise ValueError(f'--launcher {launcher} has started the processes: leave out --nproc')
        yield _launched(launcher)
        return
    if not args.nproc:
        yield PredictProcess()
        return
    machines, machine, address, port = job_env.rendezvous()
    process = PredictProcess(machine, machines, 0, args.nproc, address, port, machines == 1)
    if _CHILD in os.environ:
        parent, number, parent_port = map(int, os.environ[_CHILD].split())
        die_with_parent()
        if os.getppid() != parent:
            sys.exit(1)
        yield process._replace(local_rank=number, port=parent_port, is_child=True)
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
                f'mmext predict: {len(ended)} of the processes ended early, with status '
                f'{ended[0]}. The others have done their work.',
                file=sys.stderr,
            )
    finally:
        for child in children:
            child.kill()
            child.wait()


def _launched(launcher: str) -> PredictProcess:
    rank, ranks, local_rank = job_env.rank_info(launcher)
    # Slurm gives each task cores of its own.
    sharers = 1 if launcher == 'slurm' else job_env.local_ranks(ranks)
    meeting = job_env.address(launcher), job_env.port, job_env.is_one_machine(launcher)
    return PredictProcess(rank, ranks, local_rank, sharers, *meeting)
