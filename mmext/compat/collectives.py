"""torch.distributed's process groups, through whose methods every collective from Python passes."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from itertools import islice

import torch
import torch.distributed as dist
from torch.nn.modules import _functions

from .patches import Patches, process_patches

# Each of these writes its results into its first argument. Any other shows in the groups' counts.
_COLLECTIVES = (
    *('allreduce', 'allreduce_coalesced', 'reduce', 'broadcast', 'gather', 'scatter'),
    *('allgather', '_allgather_base', 'allgather_coalesced', 'allgather_into_tensor_coalesced'),
    *('reduce_scatter', '_reduce_scatter_base', 'reduce_scatter_tensor_coalesced'),
    *('alltoall', 'alltoall_base', 'barrier', 'monitored_barrier'),
    *('all_gather_single', 'all_gather_single_coalesced', 'all_to_all_single'),
    *('reduce_scatter_single', 'reduce_scatter_single_coalesced'),
)
_BLOCKING = {
    *('all_reduce', 'all_gather', 'all_gather_into_tensor', 'all_gather_single', 'barrier'),
    *(
        'all_gather_object',
        'broadcast',
        'broadcast_object_list',
        'gather',
        'gather_object',
        'reduce',
    ),
}
POINT_TO_POINT = ('send', 'recv', 'recv_anysource')
_MOST_WRAPPERS = 16  # Frames between a collective and the code that has called for it.
Issue = Callable[[], 'dist.Work | None']

# For mmext's own collectives in a backward pass, which a repeated pass does not make again.
unrecorded_all_reduce = dist.ProcessGroup.allreduce
unrecorded_all_gather = dist.ProcessGroup.allgather


def intercept_collectives(
    patches: Patches, around: Callable[[Issue, str, dist.ProcessGroup, tuple], object]
) -> None:
    """Make each collective call ``around(issue, name, group, arguments)``."""

    def call(
        name: str, issue: Callable, group: dist.ProcessGroup, *args: object, **kwargs: object
    ) -> object:
        return around(partial(issue, group, *args, **kwargs), name, group, args)

    for name in (*_COLLECTIVES, *POINT_TO_POINT):
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, partial(call, name))


def blocking_caller() -> str | None:
    """The function of torch.distributed that issues this collective, unless under ``async_op``."""
    name = None
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), _MOST_WRAPPERS):
        if frame.f_globals is vars(dist.distributed_c10d) and frame.f_code.co_name in _BLOCKING:
            if name is None and frame.f_locals.get('async_op'):
                return None
            name = frame.f_code.co_name  # The outermost, since all_gather_object calls all_gather.
    return name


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


def counted_collectives() -> int:
    """How many collectives all of this rank's groups have seen, from Python or not."""
    return sum(_count_of(group) or 0 for group in dist.distributed_c10d._world.pg_map)


def forget_earlier_attempts(patches: Patches, restart: int) -> None:
    """Give the process group of this restart its own keys in torchrun's store.

    Newer torch no longer does, so its ranks would try to reach the addresses of the dead ones.
    """

    def prefixed(create: Callable, *args: object, **kwargs: object) -> dist.Store:
        return dist.PrefixStore(f'restart {restart}', create(*args, **kwargs))

    patches.wrap(import_module('torch.distributed.rendezvous'), '_create_c10d_store', prefixed)


def default_store() -> dist.Store | None:
    """The key-value store behind the default process group, if there is one."""
    has_group = dist.is_available() and dist.is_initialized()
    return dist.distributed_c10d._get_default_store() if has_group else None


def comes_from_sync_bn() -> bool:
    callers = islice(traceback.walk_stack(sys._getframe()), _MOST_WRAPPERS)
    return any(frame.f_globals is vars(_functions) for frame, _ in callers)


def on_asking_for_ranks(react: Callable[[], object]) -> None:
    """For the rest of this process, every collective and question about ranks calls ``react``."""
    if dist.is_available():
        process_patches.set(dist, 'is_initialized', react)
        process_patches.set(dist.distributed_c10d, '_get_default_group', react)
