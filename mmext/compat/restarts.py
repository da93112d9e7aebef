"""Lets the ranks of a job that torchrun has restarted find one another."""

from collections.abc import Callable
from importlib import import_module

import torch.distributed as dist

from mmext.dist.env import torchrun_restarts

from .patches import Patches


def forget_earlier_attempts(patches: Patches) -> None:
    """Give the process group of this restart its own keys in torchrun's store.

    Newer torch no longer does, so its ranks would try to reach the addresses of the dead ones.
    """

    def prefixed(create: Callable, *args: object, **kwargs: object) -> dist.Store:
        return dist.PrefixStore(f'restart {torchrun_restarts()}', create(*args, **kwargs))

    patches.wrap(import_module('torch.distributed.rendezvous'), '_create_c10d_store', prefixed)
