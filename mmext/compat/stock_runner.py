"""What the stock Runner needs to serve mmext's hooks, samplers and datasets."""

from collections.abc import Callable, Sized
from functools import cache

from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner

from mmext.core.errors import DeliberateError
from mmext.core.protocols import HasMeanBatchSize, base_sampler

from .patches import Patches, process_patches
from .steps import Layer, Step, add_layer
from .stock_samplers import is_endless, most_batches


@cache
def let_runner_scale_lr_by_mean_batch() -> None:
    """Wrap ``Runner.scale_lr``, which multiplies the config's batch_size and fails on a list.

    No hook runs between building the sampler and scaling, so a hook cannot do this.
    """
    process_patches.wrap(Runner, 'scale_lr', _scale_by_mean_batch)


def _scale_by_mean_batch(
    scale_lr: Callable, runner: Runner, *args: object, **kwargs: object
) -> None:
    config = runner._train_dataloader
    with Patches() as patches:
        if isinstance(config, dict) and isinstance(config.get('batch_size'), list | tuple):
            batches = runner.train_dataloader.batch_sampler
            if isinstance(batches, HasMeanBatchSize):
                with_mean = {**config, 'batch_size': batches.mean_batch_size}
                patches.set(runner, '_train_dataloader', with_mean)
        scale_lr(runner, *args, **kwargs)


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
