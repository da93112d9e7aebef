"""The training sampler's seed in a checkpoint: the "sample order" of docs/records.md.

The Runner builds the sampler before it reads the checkpoint, so with ``seed=None`` a resumed job
would draw another order. The resumable loops tell the sampler its seed themselves. For any other
loop, this module does so when training starts.
"""

from collections.abc import Iterable
from typing import NamedTuple

from mmengine.dist import get_world_size
from mmengine.logging import MessageHub
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.compat.stock_runner import at_every_run, refuse_endless_epochs
from mmext.core.errors import check_format
from mmext.core.log import get_logger
from mmext.core.protocols import GroupsDraws, HasGlobalOrder, Seeded, Sweeps, WrapsSampler
from mmext.data.position import OwnsPosition

# The record is kept in the message hub, because every Runner saves that with each checkpoint.
KEY = 'mmext/sample_order'
FORMAT = 1


class SampleOrder(NamedTuple):
    seed: int
    world_size: int
    sweep: dict | None


def stored_order(hub: MessageHub) -> SampleOrder | None:
    record = hub.get_info(KEY)
    if record is None:
        return None
    check_format(record['format'], FORMAT, "the checkpoint's sample order")
    return SampleOrder(record['seed'], record['world_size'], record.get('sweep'))


def save_order(hub: MessageHub, seed: int, sampler: Iterable | Seeded) -> None:
    record = dict(format=FORMAT, seed=int(seed), world_size=get_world_size())
    basis = sampler.sweep_basis if isinstance(sampler, Sweeps) else None
    hub.update_info(KEY, dict(record, sweep=basis) if basis else record)


def serve_stock_loops() -> None:
    """Make every Runner store and restore its training sampler's seed."""
    at_every_run('before_train', _before_train)


def _before_train(runner: Runner) -> None:
    loop = runner.train_loop
    if isinstance(loop, OwnsPosition) or not isinstance(loop.dataloader, DataLoader):
        return
    samplers = [loop.dataloader.batch_sampler]
    while isinstance(samplers[-1], WrapsSampler):
        samplers.append(samplers[-1].sampler)
    if not any(isinstance(sampler, GroupsDraws | HasGlobalOrder) for sampler in samplers):
        return  # Training uses no sampler of mmext's.
    refuse_endless_epochs(runner)
    if isinstance(sampler := samplers[-1], Seeded) and sampler.seed is not None:
        # A new run must not take up a seed that is in the hub already: Runners that start within
        # one second share their message hub.
        if runner.iter and (order := stored_order(runner.message_hub)):
            _follow(order, sampler)
        save_order(runner.message_hub, sampler.seed, sampler)


def _follow(order: SampleOrder, sampler: Seeded) -> None:
    if order.world_size != get_world_size():
        get_logger().warning(
            f'The world size was {order.world_size} in the checkpoint and is now '
            f'{get_world_size()}. Training goes on, but samples may be repeated or skipped: '
            "runner_type='ResilientRunner' would go on with those that the epoch has not used."
        )
    sampler.seed = order.seed
    if order.sweep and isinstance(sampler, Sweeps):
        sampler.keep_sweep(order.sweep)
