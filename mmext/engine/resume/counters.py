"""Works out the progress of a checkpoint that stores no position, from MMEngine's counters.

Stock loops write such checkpoints, and so did mmext 0.1.0.
"""

from mmengine.runner import Runner

from mmext.data.position import Leg, Position, Split

from .progress import Progress
from .sampler_recipe import SamplerRecipe


def progress_in_epoch_loop(runner: Runner, recipe: SamplerRecipe, ranks: int | None) -> Progress:
    """``ranks`` is the world size that wrote the checkpoint, if that is known."""
    hub, split, length = runner.message_hub, recipe.split, len(runner.train_dataloader)
    old_length = round(hub.get_info('max_iters', length) / (hub.get_info('max_epochs') or 1))
    old_length = old_length or length
    # An unknown world size is inferred from how the epoch's length has changed, which assumes the
    # same data and batch size.
    split = _on_ranks(split, ranks or max(1, round(split.world_size * length / old_length)))
    # The hub holds the epoch that ran last, and the runner the epoch that comes next.
    if hub.get_info('epoch', -1) < runner.epoch:
        epoch, steps = runner.epoch - 1, old_length
    else:
        epoch, steps = runner.epoch, min(runner.iter - runner.epoch * old_length, old_length)
    position = Position(recipe.seed, epoch, (Leg(split, steps),) if steps > 0 else ())
    return Progress(position, True, old_length, runner.iter, runner.epoch, validated=True)


def progress_in_iteration_loop(
    runner: Runner, recipe: SamplerRecipe, ranks: int | None, has_epochs: bool
) -> Progress:
    split, length = recipe.split, len(runner.train_dataloader)
    if ranks is not None and ranks != split.world_size:
        split = _on_ranks(split, ranks)
        estimate = max(1, length * recipe.split.world_size // ranks)
        length = len(recipe.build(split, 0)) if recipe.can_build else estimate
    epoch, before = divmod(runner.iter - 1, length) if has_epochs else (0, runner.iter - 1)
    position = Position(recipe.seed, epoch, (Leg(split, before + 1),))
    return Progress(position, False, length, runner.iter, validated=True)


def _on_ranks(split: Split, ranks: int) -> Split:
    return split if ranks == split.world_size else Split(ranks, split.batch_size)
