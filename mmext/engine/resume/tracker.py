"""A loop's place in its data: loads what follows it, and moves it on with each step."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, takewhile
from typing import NamedTuple

import torch
from mmengine.dist import get_rank
from mmengine.hooks import DistSamplerSeedHook, Hook
from mmengine.runner import Runner

from mmext.compat.runners import mute_lost_gradient_warning, seed_of_rank
from mmext.compat.stock_samplers import is_endless
from mmext.core.protocols import Batch, DataBatch, base_sampler
from mmext.core.random_state import seed_generators
from mmext.data.position import Position
from mmext.data.samplers.stored_seed import save_order
from mmext.engine.checkpoint.rank_state import SavedRank
from mmext.engine.dataloader import GuardedLoader
from mmext.engine.recovery.bad_samples import BadSamples
from mmext.engine.recovery.sample_guard import Replaceable
from mmext.engine.runner_options import HasResilience

from .fast_forward import FastForward
from .progress import KEY, Pace, Progress
from .restore import LoadedState, ResumeNote, resume
from .sampler_recipe import SamplerRecipe


@dataclass(frozen=True)
class SeededBatch:
    """A batch's indices, which seed the generators for each sample as the loader comes to it.

    It must not derive from list: pickle iterates over such an object to send it to a worker, which
    would seed the generators of the rank's own process.
    """

    indices: Batch
    seed: int
    step: int
    rank: int

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, place: int) -> int:
        return self.indices[place]

    def __iter__(self) -> Iterator[int]:
        for place, index in enumerate(self.indices):
            seed_generators('sample', self.seed, self.step, self.rank, place)
            yield index


class DrawnBatch(NamedTuple):
    epoch: int
    indices: Batch


def load(
    loader: GuardedLoader,
    batches: Iterable[DrawnBatch],
    first_step: int,
    seed: int | None,
    bad_samples: BadSamples | None,
    start_state: torch.Tensor | None = None,
) -> Iterator[tuple[DrawnBatch, DataBatch]]:
    """Each of ``batches`` paired with its loaded samples, however far the workers have read ahead.

    Args:
        seed: If given, each sample is seeded from this, its step, its rank and its place.
        bad_samples: If given, the loader is guarded, and replaces a sample that fails.
        start_state: If given, the loader starts as if torch's generator were in this state.
    """
    loading: deque[DrawnBatch] = deque()
    rank = get_rank()

    def requests() -> Iterator[Iterable]:
        for step, drawn in zip(count(first_step), batches):
            loading.append(drawn)
            indices = (
                drawn.indices if seed is None else SeededBatch(drawn.indices, seed, step, rank)
            )
            yield Replaceable(indices, f'{seed} {step} {rank}') if bad_samples else indices

    with torch.random.fork_rng([], enabled=start_state is not None):
        if start_state is not None:
            torch.set_rng_state(start_state)
        loaded = loader.load(requests())
    for samples in loaded:
        yield loading.popleft(), bad_samples.unpack(samples) if bad_samples else samples


class Tracker:
    """Owns the loop's ``progress``. ``ProgressHook`` tells it of steps, validations and checkpoints."""

    def __init__(
        self,
        runner: Runner,
        loader: GuardedLoader,
        recipe: SamplerRecipe,
        by_epoch: bool,
        seed_steps: bool,
    ) -> None:
        self._runner, self._loader, self._recipe = runner, loader, recipe
        self.by_epoch, self.seed_steps = by_epoch, seed_steps
        self.progress = Progress(Position(recipe.seed), by_epoch, len(loader))
        self.loaded = LoadedState()
        self.source: str | None = None  # The file that was resumed. Only ResilientRunner tells.
        self.pace: Pace | None = None  # Of schedules that were laid out anew for this run.
        self.bad_samples: BadSamples | None = None
        self.batch: DataBatch = None  # The one that the loop took last.
        self._unwritten_note: ResumeNote | None = None

    def start(self) -> LoadedState:
        """Take over the progress of the checkpoint that the runner has resumed, and return that."""
        runner, loaded, self.loaded = self._runner, self.loaded, LoadedState()
        # A job that is stopped during start-up saves step 0, which has its sampler's seed.
        if resumes := runner.iter or (self.source and loaded.fits(self.by_epoch, 0)):
            self.progress, note = resume(
                runner, loaded, self._recipe, self.by_epoch, self._new_fast_forward
            )
            self.progress.pace, self.pace = self.pace or self.progress.pace, None
            # The note checks the checkpoint's last batch, which is rank 0's.
            self._unwritten_note = note if runner.rank == 0 else None
        elif self.by_epoch:
            self.progress.epochs = runner.epoch
        self._fast_forward = self._new_fast_forward()
        self._loaded_up_to = self.progress.position, self.progress.last_batch
        save_order(runner.message_hub, self._recipe.seed, base_sampler(self._loader.batch_sampler))
        return loaded if resumes else LoadedState()

    def count_step(self) -> None:
        """Move the position past the batch that the loop took last, which is now trained on."""
        progress = self.progress
        progress.position, progress.last_batch = self._loaded_up_to
        progress.steps, progress.validated = self._runner.iter + 1, False

    def load_epoch(self) -> tuple[Iterator[DataBatch], int]:
        """What is left of the epoch, and how many steps that is if ``len()`` is right."""
        batches, position = filter(None, self._rest_of_epoch()), self.progress.position
        left = len(self._loader) - position.steps
        if position.needs_reshard(self._recipe.sharding):
            # An endless sampler's epoch ends after len() steps, on any number of ranks.
            most = max(0, left) if is_endless(self._loader.batch_sampler) else None
            listed = list(islice(batches, most))
            batches, left = filter(None, listed), len(listed)
        return self._load(DrawnBatch(position.epoch, batch) for batch in batches), left

    def load_all_epochs(
        self, restart_workers: bool, start_state: torch.Tensor | None
    ) -> Iterator[DataBatch]:
        """Batches without end. ``restart_workers`` for each pass, as the stock loop does."""
        passes = self._all_epochs(self._rest_of_epoch())
        if not restart_workers:
            yield from self._load(filter(None, passes))
        while True:
            yield from self._load(filter(None, takewhile(bool, passes)), start_state)
            start_state = None

    def _new_fast_forward(self) -> FastForward:
        # Without this hook, the stock epoch loop leaves set_epoch to the user.
        has_hook = any(isinstance(hook, DistSamplerSeedHook) for hook in self._runner.hooks)
        seeds = partial(seed_of_rank, self._runner) if self.seed_steps else None
        return FastForward(
            self._loader, self._recipe, self.by_epoch, has_hook or not self.by_epoch, seeds
        )

    def _rest_of_epoch(self) -> Iterator[Batch | None]:
        """The batches that the position's epoch has left, or the next epoch's if it has ended."""
        progress = self.progress
        if progress.epoch_ended:
            if self._unwritten_note:
                self._write_note(self._replay_ended_epoch())
            progress.position = Position(progress.position.seed, progress.epochs)
            progress.last_batch = None
        rest = self._fast_forward.rest(progress.position)
        self._write_note(rest.last_used)
        return rest.batches

    def _replay_ended_epoch(self) -> Batch | None:
        """Its last batch as the sampler now gives it, or None if there is none to compare with."""
        position = self.progress.position
        if not self.progress.last_batch or position.needs_reshard(self._recipe.sharding):
            return None
        rest = self._fast_forward.rest(position)
        deque(rest.batches, maxlen=0)  # A sampler that keeps state must reach the epoch's end.
        return rest.last_used

    def _write_note(self, replayed_batch: Batch | None) -> None:
        if note := self._unwritten_note:
            source = self.source or 'the checkpoint'
            rescales = bool((self._runner.auto_scale_lr or {}).get('enable')) and bool(self.source)
            line = note.line(
                source, self._recipe.sharding, replayed_batch, self.seed_steps, rescales
            )
            self._runner.logger.log(*line)
            self._unwritten_note = None

    def _all_epochs(self, batches: Iterator[Batch | None]) -> Iterator[DrawnBatch | None]:
        """``batches`` and then all later epochs, with a None after each pass over the data."""
        for epoch in count(self.progress.position.epoch):
            for batch in batches:
                yield None if batch is None else DrawnBatch(epoch, batch)
            yield None
            batches = self._fast_forward.epochs.batches(epoch + 1)

    def _load(
        self, batches: Iterator[DrawnBatch], start_state: torch.Tensor | None = None
    ) -> Iterator[DataBatch]:
        runner, position = self._runner, self.progress.position
        seed = runner.seed if self.seed_steps else None
        loaded = load(self._loader, batches, runner.iter, seed, self.bad_samples, start_state)
        for drawn, self.batch in loaded:
            position = position.after_step(drawn.epoch, self._recipe.sharding)
            self._loaded_up_to = position, drawn.indices
            yield self.batch


class ProgressHook(Hook):
    """A resumable loop adds this hook to its runner. No config names it."""

    # The position must have moved on before any other hook can save a checkpoint.
    priority = 'HIGHEST'

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self._ranks: list[SavedRank] | None = None

    @contextmanager
    def saving(self, ranks: list[SavedRank] | None) -> Iterator[None]:
        """A checkpoint that is saved in this block gets the ranks' states."""
        self._ranks = ranks
        try:
            yield
        finally:
            self._ranks = None

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        self.tracker.count_step()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.tracker.progress.validated = True

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        progress, bad_samples = self.tracker.progress, self.tracker.bad_samples
        listed = bad_samples.as_records() if bad_samples else []
        checkpoint[KEY] = dict(progress.as_record(), ranks=self._ranks, bad_samples=listed)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        loaded = self.tracker.loaded = LoadedState.of(checkpoint)
        fits = loaded.fits(self.tracker.by_epoch, checkpoint.get('meta', {}).get('iter', 0))
        if fits and loaded.has_gradients and isinstance(runner, HasResilience):
            mute_lost_gradient_warning(runner)
