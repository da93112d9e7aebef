"""Runs torchrun in this process, with a say in how it treats signals and when it restarts."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from types import FrameType
from typing import Protocol

import torch.distributed as dist
from torch.distributed.elastic import multiprocessing
from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup, WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.run import parse_args, run

from .patches import Patches


class Supervisor(Protocol):
    def takes_signal(self, number: int) -> bool:
        """Whether torchrun is to leave it alone. torchrun would kill the ranks after 30 s."""

    def meeting(self) -> AbstractContextManager:
        """Around the wait for the other machines, while no rank is alive."""

    def attempt(self, store: dist.Store) -> int:
        """The number of restarts so far, for the ranks that are about to start."""

    def starting(self) -> AbstractContextManager:
        """Around the start of the ranks."""

    def ranks_run(self, pids: list[int], store: dist.Store) -> None:
        """Called several times a second."""

    def ranks_ended(self, store: dist.Store, have_failed: bool) -> bool:
        """Whether they are restarted, if they have failed."""


def run_torchrun(arguments: list[str], supervisor: Supervisor) -> None:
    def on_signal(shut_down: Callable, number: int, frame: FrameType | None) -> None:
        if not supervisor.takes_signal(number):
            shut_down(number, frame)

    def start(start_workers: Callable, agent: LocalElasticAgent, group: WorkerGroup) -> dict:
        agent._remaining_restarts = group.spec.max_restarts - supervisor.attempt(agent._store)
        with supervisor.starting():
            return start_workers(agent, group)

    def monitor(look: Callable, agent: LocalElasticAgent, group: WorkerGroup) -> RunResult:
        result = look(agent, group)
        if result.state is WorkerState.HEALTHY:
            supervisor.ranks_run([worker.id for worker in group.workers], agent._store)
        elif not supervisor.ranks_ended(agent._store, result.state is not WorkerState.SUCCEEDED):
            agent._remaining_restarts = 0
        return result

    with Patches() as patches:
        patches.wrap(multiprocessing.api, '_terminate_process_handler', on_signal)
        patches.enclose(LocalElasticAgent, '_rendezvous', supervisor.meeting)
        patches.wrap(LocalElasticAgent, '_start_workers', start)
        patches.wrap(LocalElasticAgent, '_monitor_workers', monitor)
        run(parse_args(arguments))
