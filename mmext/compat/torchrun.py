"""Runs torchrun in this process, with a say in how it treats signals and when it restarts."""

import os
from collections.abc import Callable
from datetime import timedelta
from types import FrameType
from typing import Protocol

import torch.distributed as dist
from torch.distributed.elastic import multiprocessing
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.run import parse_args, run

from mmext.core.errors import JobStopped
from mmext.dist.signals import STOP_SIGNALS, fatal, held_back, stop_request

from .patches import Patches


class Supervisor(Protocol):
    def ranks_run(self, pids: list[int]) -> None:
        """Called several times a second."""

    def ranks_ended(self, store: dist.Store) -> bool:
        """Whether they may be restarted, if they have failed and restarts are left."""


def run_torchrun(arguments: list[str], supervisor: Supervisor) -> None:
    """A stop signal only sets ``stop_request``. torchrun itself would kill the ranks after 30 s."""

    def on_signal(shut_down: Callable, number: int, frame: FrameType | None) -> None:
        (stop_request.note if number in STOP_SIGNALS else shut_down)(number, frame)

    def meet(rendezvous: Callable, agent: LocalElasticAgent, group: WorkerGroup) -> None:
        # No rank is alive, and a wait for the other machines would hold off a Python handler.
        with fatal():
            if stop_request.signal:
                raise JobStopped(stop_request.signal)
            rendezvous(agent, group)

    def start(start_ranks: Callable, agent: LocalElasticAgent, group: WorkerGroup) -> object:
        with held_back():  # A rank takes seconds to import what it needs to handle a signal.
            return start_ranks(agent, group)

    def monitor(look: Callable, agent: LocalElasticAgent, group: WorkerGroup) -> RunResult:
        result = look(agent, group)
        if result.state is WorkerState.HEALTHY:
            supervisor.ranks_run([worker.id for worker in group.workers])
        elif not supervisor.ranks_ended(agent._store):
            agent._remaining_restarts = 0
        return result

    with Patches() as patches:
        patches.wrap(multiprocessing.api, '_terminate_process_handler', on_signal)
        patches.wrap(LocalElasticAgent, '_rendezvous', meet)
        patches.wrap(LocalElasticAgent, '_start_workers', start)
        patches.wrap(LocalElasticAgent, '_monitor_workers', monitor)
        run(parse_args(arguments))


def launchers_store(timeout: float = 5) -> dist.Store:
    """In a rank, the store that all of the job's launchers share. It outlasts a restart."""
    address = os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT'])
    store = dist.TCPStore(*address, is_master=False, timeout=timedelta(seconds=timeout))
    return dist.PrefixStore(os.environ['TORCHELASTIC_RUN_ID'], store)
