"""Takes a loop's progress, and each rank's state, out of the checkpoint that MMEngine has resumed."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from mmengine.runner import Runner

from mmext.compat.runners import set_epoch_count, set_step_count
from mmext.compat.stock_samplers import is_endless
from mmext.core.protocols import Batch
from mmext.data.position import Position, Segment, Sharding
from mmext.data.samplers.stored_seed import stored_order
from mmext.engine.checkpoint.rank_state import SavedRank, restore_rank_state
from mmext.engine.runner_options import HasResilience

from .fast_forward import FastForward, rescaled
from .progress import KEY, Progress
from .sampler_recipe import SamplerRecipe

_PARTS = dict(
    state_dict='weights', optimizer='optimizer', param_schedulers='schedules', ema_state_dict='EMA'
)


@dataclass
class ResumeNote:
    parts: list[str]
    saved: Progress  # As the checkpoint has it.
    caveats: list[str] = field(default_factory=list)  # Why samples may be repeated or lost.

    def line(
        self,
        source: str,
        sharding: Sharding,
        replayed_batch: Batch | None,
        seed_steps: bool,
        rescales: bool,
    ) -> tuple[int, str]:
        """The level and the text.

        Args:
            replayed_batch: What the sampler now gives for the checkpoint's last step, or None if
                that step was not drawn again.
            rescales: Whether ``auto_scale_lr`` has set the rate for this job's batch.
        """
        saved, caveats = self.saved, list(self.caveats)
        if saved.last_batch and replayed_batch is not None and replayed_batch != saved.last_batch:
            caveats.append(
                "the sampler no longer gives the checkpoint's last batch, because the dataset, the "
                'sampler or cache.size has changed, or the sampler does not follow from its seed'
            )
        changes = (
            _changes(saved.position.segments[-1].sharding, sharding)
            if saved.position.segments
            else []
        )
        if caveats:
            order = f'is not exact, and samples may be repeated or skipped: {"; ".join(caveats)}'
        elif changes:
            order = 'is not exact, but no draw of the epoch is repeated or lost, padding aside'
        elif saved.last_batch or not saved.steps:
            order = 'is exact'
        else:
            order = 'is exact if the data and the number of ranks are the same as they were'
        sentences = [
            f'Resumed {", ".join(self.parts)} from {source}, {self._where()}',
            *changes,
            f'The order of samples {order}',
        ]
        if changes:
            sentences.append(f'The learning rate is {"" if rescales else "not "}rescaled')
        elif not seed_steps:
            sentences.append("Random transforms and layers will differ from an unbroken run's")
        level = logging.WARNING if caveats or changes else logging.INFO
        return level, '. '.join(sentences) + '.'

    def _where(self) -> str:
        saved, position = self.saved, self.saved.position
        if not saved.by_epoch:
            return f'after step {saved.steps}'
        within = 'at the end of' if saved.epoch_ended else f'{position.steps} steps into'
        return f'after step {saved.steps}, {within} epoch {position.epoch + 1}'


def _changes(old: Sharding, new: Sharding) -> list[str]:
    names = 'world size', 'batch size', 'number of machines'
    return [
        f'The {name} was {was} in the checkpoint and is now {now}'
        for name, was, now in zip(names, old, new, strict=True)
        if was != now
    ]


@dataclass(frozen=True)
class LoadedState:
    """The little that is kept of a checkpoint between MMEngine's loading it and the loop's start."""

    record: dict | None = None  # checkpoint['mmext']
    parts: tuple[str, ...] = ()  # What MMEngine itself restores, in the log's words.

    @classmethod
    def of(cls, checkpoint: dict) -> 'LoadedState':
        return cls(checkpoint.get(KEY), tuple(_PARTS[key] for key in _PARTS if key in checkpoint))

    def fits(self, by_epoch: bool, step: int) -> bool:
        """Whether the record is from this kind of loop, and from the step that MMEngine resumes."""
        if not self.record or self.record.get('by_epoch') != by_epoch:
            return False
        # MMEngine's counter is one off in a checkpoint that a hook saves before a step. If it is
        # further off, somebody has set it on purpose.
        return abs(self.record['steps'] - step) <= 1

    @property
    def ranks(self) -> list[SavedRank]:
        return (self.record or {}).get('ranks') or []

    @property
    def bad_samples(self) -> list[dict]:
        return (self.record or {}).get('bad_samples', [])

    @property
    def health(self) -> dict | None:
        return (self.record or {}).get('health')

    @property
    def has_gradients(self) -> bool:
        return any(rank['gradients'] for rank in self.ranks)


def resume(
    runner: Runner,
    loaded: LoadedState,
    recipe: SamplerRecipe,
    by_epoch: bool,
    new_fast_forward: Callable[[], FastForward],
) -> tuple[Progress, ResumeNote]:
    """Set the sampler's seed, the loop's counters and this rank's state as the checkpoint has them."""
    parts = list(loaded.parts)
    caveats: list[str] = []
    if (order := stored_order(runner.message_hub)) and order.sweep:
        recipe.keep_sweep(order.sweep)
    saved = Progress.from_record(loaded.record) if loaded.record else None
    if saved and loaded.fits(by_epoch, runner.iter):
        recipe.reseed(saved.position.seed)
        set_step_count(runner.train_loop, saved.steps)
        if by_epoch:
            set_epoch_count(runner.train_loop, saved.epochs)
        if isinstance(runner, HasResilience) and loaded.ranks:
            restore_rank_state(runner, loaded.ranks)
            if 'optimizer' in parts:
                parts.append("each rank's buffers")
            if loaded.has_gradients:
                parts.append('accumulated gradients')
    else:
        ranks = _reseed_without_position(runner, recipe, caveats)
        if by_epoch:
            saved = _progress_in_epoch_loop(runner, recipe, ranks)
        else:
            has_epochs = new_fast_forward().jumps
            saved = _progress_in_iteration_loop(runner, recipe, ranks, has_epochs)

    progress = replace(saved)  # A copy, since the note describes the checkpoint.
    if saved.position.needs_reshard(recipe.sharding):
        if not recipe.can_build and not saved.epoch_ended:
            progress.position = rescaled(saved.position, recipe.sharding)
            saved.last_batch = None  # The old job's batch cannot be drawn again to compare.
            caveats.append('the sampler was not given as a config, so it cannot be built again')
        elif by_epoch and is_endless(runner.train_dataloader.batch_sampler):
            caveats.append('the sampler is endless, and its epochs now end at other draws')
    return progress, ResumeNote([*parts, 'the place in the data'], saved, caveats)


def _reseed_without_position(
    runner: Runner, recipe: SamplerRecipe, caveats: list[str]
) -> int | None:
    """Find the sampler's seed elsewhere. Returns the checkpoint's world size, if that is stored."""
    if order := stored_order(runner.message_hub):
        recipe.reseed(order.seed)
        return order.world_size
    if recipe.uses_runner_seed:  # MMEngine has restored runner.seed by now.
        recipe.reseed(runner.seed)
    elif recipe.seed_was_drawn:
        caveats.append("the checkpoint does not have the sampler's seed")
    return None


def _progress_in_epoch_loop(runner: Runner, recipe: SamplerRecipe, ranks: int | None) -> Progress:
    """For a checkpoint without a position, such as a stock loop's, from MMEngine's counters.

    ``ranks`` is the world size that wrote the checkpoint, if that is known.
    """
    hub, sharding, length = runner.message_hub, recipe.sharding, len(runner.train_dataloader)
    old_length = round(hub.get_info('max_iters', length) / (hub.get_info('max_epochs') or 1))
    old_length = old_length or length
    # An unknown world size is inferred from how the epoch's length has changed, which assumes the
    # same data and batch size.
    sharding = _on_ranks(
        sharding, ranks or max(1, round(sharding.world_size * length / old_length))
    )
    # The hub holds the epoch that ran last, and the runner the epoch that comes next.
    if hub.get_info('epoch', -1) < runner.epoch:
        epoch, steps = runner.epoch - 1, old_length
    else:
        epoch, steps = runner.epoch, min(runner.iter - runner.epoch * old_length, old_length)
    position = Position(recipe.seed, epoch, (Segment(sharding, steps),) if steps > 0 else ())
    return Progress(position, True, old_length, runner.iter, runner.epoch, validated=True)


def _progress_in_iteration_loop(
    runner: Runner, recipe: SamplerRecipe, ranks: int | None, has_epochs: bool
) -> Progress:
    sharding, length = recipe.sharding, len(runner.train_dataloader)
    if ranks is not None and ranks != sharding.world_size:
        sharding = _on_ranks(sharding, ranks)
        estimate = max(1, length * recipe.sharding.world_size // ranks)
        length = len(recipe.build(sharding, 0)) if recipe.can_build else estimate
    epoch, before = divmod(runner.iter - 1, length) if has_epochs else (0, runner.iter - 1)
    position = Position(recipe.seed, epoch, (Segment(sharding, before + 1),))
    return Progress(position, False, length, runner.iter, validated=True)


def _on_ranks(sharding: Sharding, ranks: int) -> Sharding:
    return sharding if ranks == sharding.world_size else Sharding(ranks, sharding.batch_size)
