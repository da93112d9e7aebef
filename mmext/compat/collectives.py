"""torch.distributed's process groups, through whose methods every collective from Python passes."""

import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from itertools import islice
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.nn.modules import _functions

from mmext.core.errors import CannotRepeat
from mmext.dist.env import torchrun_restarts

from .patches import Patches
from .torch_internals import versions

# Each of these writes its results into its first argument. Any other shows in the groups' counts.
_COLLECTIVES = (
    *('allreduce', 'allreduce_coalesced', 'reduce', 'broadcast', 'gather', 'scatter'),
    *('allgather', '_allgather_base', 'allgather_coalesced', 'allgather_into_tensor_coalesced'),
    *('reduce_scatter', '_reduce_scatter_base', 'reduce_scatter_tensor_coalesced'),
    *('alltoall', 'alltoall_base', 'barrier', 'monitored_barrier'),
    *('all_gather_single', 'all_gather_single_coalesced', 'all_to_all_single'),
    *('reduce_scatter_single', 'reduce_scatter_single_coalesced'),
)
_POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
_ONLY_ONCE = 'the step calls a collective, which the other ranks call only once'
_MOST_WRAPPERS = 16  # Frames between a collective and the code that has called for it.
_Issue = Callable[[], 'dist.Work | None']

# For mmext's own collectives in a backward pass, which a repeated pass does not make again.
unrecorded_all_reduce = dist.ProcessGroup.allreduce
unrecorded_all_gather = dist.ProcessGroup.allgather


def issued_collectives() -> int | None:
    """How many this rank has issued in the default group, DDP's included. None if that is unknown."""
    return _count_of(dist.group.WORLD) if dist.is_initialized() else None


def _count_of(group: dist.ProcessGroup) -> int | None:
    try:
        return group._get_sequence_number_for_group()
    except RuntimeError:  # Only gloo, NCCL and UCC count them.
        return None


def group_timeout() -> float | None:
    """The seconds after which the default group gives up on a collective, and ends the job."""
    with suppress(RuntimeError, AttributeError):  # MPI has none.
        if dist.is_initialized():
            device = torch.device('cuda' if 'nccl' in dist.get_backend() else 'cpu')
            return dist.group.WORLD._get_backend(device).options._timeout.total_seconds()
    return None


def _counted() -> int:
    """How many collectives all of this rank's groups have seen, from Python or not."""
    return sum(_count_of(group) or 0 for group in dist.distributed_c10d._world.pg_map)


def _comes_from_sync_bn() -> bool:
    callers = islice(traceback.walk_stack(sys._getframe()), _MOST_WRAPPERS)
    return any(frame.f_globals is vars(_functions) for frame, _ in callers)


class _Made:
    """One collective. Its caller gets this in place of torch's ``Work``, and waits when it likes."""

    def __init__(self, call: tuple, results: list[torch.Tensor]) -> None:
        self.call, self._pending = call, results
        self.work: dist.Work | None = None
        self._versions: list[int] | None = None
        # Callers go on to change the results, and copying them must not be what runs out of memory.
        # torch's SyncBN, which makes nearly all of a step's collectives, leaves its own alone.
        self.kept = results if _comes_from_sync_bn() else list(map(torch.empty_like, results))

    def wait(self, *args: object, **kwargs: object) -> bool:
        is_done = self.work.wait(*args, **kwargs) if self.work else True
        if self._versions is None:
            if self._pending is not self.kept:
                _copy_all(self.kept, self._pending)
            self._pending, self._versions = [], self._versions_now()
        return is_done

    def __getattr__(self, name: str) -> object:
        self.wait()  # Through a future, the results could change unseen.
        return getattr(self.work, name)

    def is_whole(self) -> bool:
        self.wait()
        return self._versions_now() == self._versions

    def _versions_now(self) -> list[int]:
        return versions([tensor for tensor in self.kept if not tensor.is_inference()])


class CollectiveRecord:
    """Keeps the results of a step's collectives, so that one rank can repeat the step alone."""

    def __init__(self, patches: Patches) -> None:
        self.stop()
        self._known = 0  # What the groups will have counted, if none has escaped the record.
        for name in (*_COLLECTIVES, *_POINT_TO_POINT):
            if hasattr(dist.ProcessGroup, name):
                patches.wrap(dist.ProcessGroup, name, partial(self._around, name))

    def stop(self) -> None:
        self._obstacle: str | None = None
        self._made: list[_Made] = []
        self._to_replay: deque[_Made] = deque()
        self._handle: Callable | None = None

    def start(self) -> None:
        self.stop()
        self._handle, self._known = self._record, _counted()

    def obstacle(self) -> str | None:
        """Why the step cannot be repeated. It waits for the collectives that are under way."""
        if self._obstacle or all(made.is_whole() for made in self._made):
            return self._obstacle
        return 'the step has changed the result of a collective'

    def unrecorded(self) -> int:
        """Collectives since ``start`` of a kind that this class does not know, or from C++."""
        return _counted() - self._known

    @contextmanager
    def excused(self) -> Iterator[None]:
        """For a part of the step that a repeat leaves out."""
        handle, self._handle, before = self._handle, None, _counted()
        try:
            yield
        finally:
            self._handle = handle
            self._known += _counted() - before

    def rewind(self) -> None:
        """Answer collectives from the record, and past its end issue them."""
        self._to_replay = deque(self._made)

    @property
    def is_caught_up(self) -> bool:
        return not self._to_replay

    def watch(self) -> None:
        """For a step that will be repeated in parts: any collective is then an obstacle."""
        self.start()
        self._handle = self._note

    def forbid(self) -> None:
        self._handle = self._refuse

    def _around(
        self, name: str, issue: Callable, group: dist.ProcessGroup, *args: object, **kwargs: object
    ) -> object:
        if self._handle is None:
            return issue(group, *args, **kwargs)
        return self._handle(partial(issue, group, *args, **kwargs), name, group, _tensors(args[:1]))

    def _note(self, issue: _Issue, *_: object) -> dist.Work | None:
        self._obstacle = _ONLY_ONCE
        return issue()

    def _refuse(self, *_: object) -> NoReturn:
        raise CannotRepeat(_ONLY_ONCE)

    def _record(
        self, issue: _Issue, name: str, group: dist.ProcessGroup, results: list[torch.Tensor]
    ) -> _Made | dist.Work | None:
        call = name, group, [(result.shape, result.dtype) for result in results]
        if self._to_replay:
            return self._replay(call, results)
        if name in _POINT_TO_POINT:
            self._obstacle = 'the step sends tensors from rank to rank'
            return issue()
        made = _Made(call, results)
        try:
            with self.excused():
                made.work = issue()
        except Exception:
            self._obstacle = 'it failed within a collective'
            raise
        self._made.append(made)
        if made.work is None:  # On newer torch, NCCL gives none unless async_op is set.
            made.wait()
            return None
        return made

    def _replay(self, call: tuple, results: list[torch.Tensor]) -> dist.Work | None:
        made = self._to_replay.popleft()
        if call != made.call:
            raise CannotRepeat('the second attempt called other collectives than the first')
        _copy_all(results, made.kept)
        return made.work


def _copy_all(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source)  # Autograd does not see what a collective writes.


def _tensors(value: object) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for part in value for tensor in _tensors(part)]
    return [value.detach()] if isinstance(value, torch.Tensor) else []


def forget_earlier_attempts(patches: Patches) -> None:
    """Give the process group of this restart its own keys in torchrun's store.

    Newer torch no longer does, so its ranks would try to reach the addresses of the dead ones.
    """

    def prefixed(create: Callable, *args: object, **kwargs: object) -> dist.Store:
        return dist.PrefixStore(f'restart {torchrun_restarts()}', create(*args, **kwargs))

    patches.wrap(import_module('torch.distributed.rendezvous'), '_create_c10d_store', prefixed)
