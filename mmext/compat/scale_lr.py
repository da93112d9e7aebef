"""Makes ``auto_scale_lr`` work with a batch size for each source."""

from collections.abc import Callable
from functools import cache

from mmengine.runner import Runner

from mmext.core.protocols import HasMeanBatchSize

from .patches import Patches, process_patches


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
