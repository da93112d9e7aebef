"""What samplers tell the run: the seed that its checkpoints must keep, and lines for its log."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

from mmengine.dist import get_dist_info
from mmengine.logging import MessageHub, MMLogger

from ..registration import REPLACED

KEY = 'mmext/sample_order'
FORMAT = 1

# The message hub is saved with each checkpoint and restored on resume. State in it that is not
# the very object that was put there has therefore come from a checkpoint.
_written: WeakKeyDictionary = WeakKeyDictionary()


def resumed_seed(hub: MessageHub) -> int | None:
    """The sampler seed of a checkpoint that was just resumed, if it has one."""
    state = hub.get_info(KEY)
    if state is None or state is _written.get(hub):
        return None
    if state['format'] > FORMAT:
        raise ValueError(
            f'the checkpoint keeps its sample order in format {state["format"]}, and this mmext '
            f'reads up to format {FORMAT}: upgrade mmext'
        )
    world_size = get_dist_info()[1]
    if state['world_size'] != world_size:
        MMLogger.get_current_instance().warning(
            f'The world size was {state["world_size"]} in the checkpoint and is now {world_size}. '
            'Training goes on, but the order of samples will differ from an unbroken run.'
        )
    return state['seed']


def save_seed(hub: MessageHub, seed: int) -> None:
    _written[hub] = dict(format=FORMAT, seed=int(seed), world_size=get_dist_info()[1])
    hub.update_info(KEY, _written[hub])


def follow_checkpoint(sampler: Any) -> None:
    """Give a sampler its checkpoint's seed: the Runner builds it before it reads the checkpoint."""
    if getattr(sampler, 'seed', None) is None or not getattr(sampler, 'shuffle', True):
        return
    hub = MessageHub.get_current_instance()
    seed = resumed_seed(hub)
    if seed is not None:
        sampler.seed = seed
    save_seed(hub, sampler.seed)


def announce_replacement() -> None:
    _announce(MMLogger.get_current_instance())


@cache
def _announce(logger: MMLogger) -> None:
    logger.info(f"mmext replaces mmdet's {', '.join(REPLACED)}")
