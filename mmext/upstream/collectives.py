"""torch.distributed's process groups, through whose methods every collective from Python passes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from mmext.core.errors import CannotRepeat

from .patches import Patches

# Each of these writes its results into its first argument.
_COLLECTIVES = (
    *('allreduce', 'allreduce_coalesced', 'reduce', 'broadcast', 'gather', 'scatter'),
    *('allgather', '_allgather_base', 'allgather_coalesced', 'allgather_into_tensor_coalesced'),
    *('reduce_scatter', '_reduce_scatter_base', 'reduce_scatter_tensor_coalesced'),
    *('alltoall', 'alltoall_base', 'barrier', 'monitored_barrier'),
)
_POINT_TO_POINT = ('send', 'recv', 'recv_anysource')

# For mmext's own collectives in a backward pass, which a repeated pass does not make again.
unrecorded_all_reduce = dist.ProcessGroup.allreduce
unrecorded_all_gather = dist.ProcessGroup.allgather


def issued_collectives() -> int | None:
    """How many this rank has issued in the default group, DDP's included. None if that is unknown."""
    with suppress(RuntimeError):  # Only gloo, NCCL and UCC count them.
        if dist.is_initialized():
            return dist.group.WORLD._get_sequence_number_for_group()
    return None


def group_timeout() -> float | None:
    """The seconds after which the default group gives up on a collective, and ends the job."""
    with suppress(RuntimeError, AttributeError):  # MPI has none.
        if dist.is_initialized():
            device = torch.device('cuda' if 'nccl' in dist.get_backend() else 'cpu')
            return dist.group.WORLD._get_backend(device).options._timeout.total_seconds()
    return None


class _Made(NamedTuple):
    call: tuple  # The method, the group, and the shapes and types of the results.
    results: list[torch.Tensor]
    work: dist.Work | None


class CollectiveRecord:
    """Keeps the results of a step's collectives, so that one rank can repeat the step alone."""

    def __init__(self, patches: Patches) -> None:
        self.obstacle: str | None = None  # Why the record cannot be replayed.
        self._made: list[_Made] = []
        self._place = 0
        self._is_on = self._forbids = False
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            if hasattr(dist.ProcessGroup, name):
                patches.wrap(dist.ProcessGroup, name, partial(self._around, name))

    def __len__(self) -> int:
        return len(self._made)

    @property
    def is_caught_up(self) -> bool:
        return self._place == len(self._made)

    def start(self) -> None:
        self.stop()
        self._is_on = True

    def rewind(self) -> None:
        """Answer collectives from the record, and past its end issue them."""
        self._place = 0

    def forbid(self) -> None:
        self._forbids = True

    def stop(self) -> None:
        self._made, self._place, self.obstacle = [], 0, None
        self._is_on = self._forbids = False

    def _around(
        self, name: str, issue: Callable, group: dist.ProcessGroup, *args: object, **kwargs: object
    ) -> dist.Work | None:
        if not self._is_on:
            return issue(group, *args, **kwargs)
        if self._forbids:
            raise CannotRepeat('the step calls a collective, which the other ranks call only once')
        if name in _POINT_TO_POINT:
            self.obstacle = 'the step sends tensors from rank to rank'
            return issue(group, *args, **kwargs)
        results = _tensors(args[:1])
        call = name, group, [(result.shape, result.dtype) for result in results]
        if not self.is_caught_up:
            return self._replay(call, results)
        # Callers go on to change the results. Copying them must not be what runs out of memory.
        copies = [torch.empty_like(result) for result in results]
        earlier, self.obstacle = self.obstacle, 'it failed within a collective'
        work = issue(group, *args, **kwargs)
        if work is not None:
            work.wait()  # Under NCCL the stream waits, and not the host.
        for copy, result in zip(copies, results, strict=True):
            copy.copy_(result)
        self._made.append(_Made(call, copies, work))
        self._place, self.obstacle = self._place + 1, earlier
        return work

    def _replay(self, call: tuple, results: list[torch.Tensor]) -> dist.Work | None:
        made = self._made[self._place]
        if call != made.call:
            raise CannotRepeat('the second attempt called other collectives than the first')
        self._place += 1
        for result, recorded in zip(results, made.results, strict=True):
            result.copy_(recorded)
        return made.work


def _tensors(value: object) -> list[torch.Tensor]:
    """Through .data, since autograd does not see what a collective writes."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value.data] if isinstance(value, torch.Tensor) else []
