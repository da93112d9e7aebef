"""Makes ``auto_scale_lr`` work with a batch size for each source."""

from functools import cache, wraps
from typing import Any

from mmengine.runner import Runner


@cache
def let_runner_scale_lr_by_mean_batch() -> None:
    """Wrap ``Runner.scale_lr``, which multiplies the config's batch_size and fails on a list.

    No hook runs between building the sampler and scaling, so nothing else can step in.
    """
    scale_lr = Runner.scale_lr

    @wraps(scale_lr)
    def scale_by_mean_batch(runner: Runner, *args: Any, **kwargs: Any) -> None:
        config = runner._train_dataloader
        if isinstance(config, dict) and isinstance(config.get('batch_size'), list | tuple):
            mean = getattr(runner.train_dataloader.batch_sampler, 'mean_batch_size', None)
            runner._train_dataloader = {**config, 'batch_size': mean or config['batch_size']}
        try:
            scale_lr(runner, *args, **kwargs)
        finally:
            runner._train_dataloader = config

    Runner.scale_lr = scale_by_mean_batch
