"""torch.distributed's process groups, through whose methods every collective from Python passes."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, NoReturn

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
_ONLY_ONCE = 'the step calls a collective, which the other ranks call only once'
_Issue = Callable[[], 'dist.Work | None']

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
        self.stop()
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            if hasattr(dist.ProcessGroup, name):
                patches.wrap(dist.ProcessGroup, name, partial(self._around, name))

    def stop(self) -> None:
        self.obstacle: str | None = None  # Why the step cannot be repeated.
        self._made: list[_Made] = []
        self._to_replay: deque[_Made] = deque()
        self._handle: Callable | None = None

    def start(self) -> None:
        self.stop()
        self._handle = self._record

    def rewind(self) -> None:
        """Answer collectives from the record, and past its end issue them."""
        self._to_replay = deque(self._made)

    @property
    def is_caught_up(self) -> bool:
        return not self._to_replay

    def watch(self) -> None:
        """For a step that will be repeated in parts: any collective is then an obstacle."""
        self.stop()
        self._handle = self._note

    def forbid(self) -> None:
        self._handle = self._refuse

    def _around(
        self, name: str, issue: Callable, group: dist.ProcessGroup, *args: object, **kwargs: object
    ) -> dist.Work | None:
        if self._handle is None:
            return issue(group, *args, **kwargs)
        return self._handle(partial(issue, group, *args, **kwargs), name, group, _tensors(args[:1]))

    def _note(self, issue: _Issue, *_: object) -> dist.Work | None:
        self.obstacle = _ONLY_ONCE
        return issue()

    def _refuse(self, *_: object) -> NoReturn:
        raise CannotRepeat(_ONLY_ONCE)

    def _record(
        self, issue: _Issue, name: str, group: dist.ProcessGroup, results: list[torch.Tensor]
    ) -> dist.Work | None:
        call = name, group, [(result.shape, result.dtype) for result in results]
        if self._to_replay:
            return self._replay(call, results)
        if name in _POINT_TO_POINT:
            self.obstacle = 'the step sends tensors from rank to rank'
            return issue()
        # Callers go on to change the results. Copying them must not be what runs out of memory.
        copies = [torch.empty_like(result) for result in results]
        try:
            if (work := issue()) is not None:
                work.wait()  # Under NCCL the stream waits, and not the host.
        except Exception:
            self.obstacle = 'it failed within a collective'
            raise
        _copy_all(copies, results)
        self._made.append(_Made(call, copies, work))
        return work

    def _replay(self, call: tuple, results: list[torch.Tensor]) -> dist.Work | None:
        made = self._to_replay.popleft()
        if call != made.call:
            raise CannotRepeat('the second attempt called other collectives than the first')
        _copy_all(results, made.results)
        return made.work


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _tensors(value: object) -> list[torch.Tensor]:
    """Through .data, since autograd does not see what a collective writes."""
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value.data] if isinstance(value, torch.Tensor) else []
