"""Stops MMEngine's epoch loop when its sampler never ends, since the loop itself would not."""

from collections.abc import Sized

from mmengine.runner import BaseLoop, EpochBasedTrainLoop

from mmext.core.errors import DeliberateError
from mmext.core.protocols import base_sampler

from .patches import Patches
from .steps import Layer, Step, add_layer
from .stock_samplers import is_endless, most_batches


def refuse_endless_epochs(patches: Patches, loop: BaseLoop) -> None:
    """Raise now for a sampler known to be endless, and for any other once it overruns an epoch."""
    if not isinstance(loop, EpochBasedTrainLoop):
        return
    batches = loop.dataloader.batch_sampler
    stock = type(loop).run_epoch is EpochBasedTrainLoop.run_epoch
    if not stock or batches is None or not isinstance(loop.dataloader.dataset, Sized):
        return
    error = DeliberateError(
        f'{type(base_sampler(batches)).__name__} draws without end, so EpochBasedTrainLoop would '
        f"never finish an epoch of {len(batches)} steps: set runner_type='ResilientRunner', which "
        'ends each epoch there, or use IterBasedTrainLoop'
    )
    if is_endless(batches):
        raise error
    limits: dict[int, int] = {}  # An epoch -> the last step that it may reach.

    def count(step: Step) -> object:
        if loop.epoch not in limits:  # len() of mmdet's multi-dataset batch sampler is slow.
            limits[loop.epoch] = loop.iter + most_batches(len(batches))
        if loop.iter > limits[loop.epoch]:
            raise error
        return step()

    add_layer(patches, loop, Layer.EPOCH_LIMIT, count)
