"""A loop's place in its data: loads what follows it, and moves it on with each step."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count, islice, repeat, takewhile
from typing import NamedTuple, Protocol, cast

import torch
from mmengine.hooks import DistSamplerSeedHook, Hook
from mmengine.runner import Runner

from mmext.compat.runners import mute_lost_gradient_warning, seed_of_rank
from mmext.compat.stock_samplers import is_endless
from mmext.core.protocols import Batch, DataBatch, MicroBatches, base_sampler
from mmext.core.random_state import seed_generators
from mmext.data.position import Position
from mmext.data.samplers.stored_seed import save_order
from mmext.engine.checkpoint.rank_state import SavedRank
from mmext.engine.dataloader import GuardedLoader
from mmext.engine.recovery.bad_samples import BadSamples
from mmext.engine.recovery.sample_guard import Replaceable
from mmext.engine.runner_options import HasResilience

from .fast_forward import FastForward, first_batch
from .global_batch import join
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
            self.seed_sample(place)
            yield index

    def seed_sample(self, place: int) -> None:
        seed_generators('sample', self.seed, self.step, self.rank, place)


class DrawnBatch(NamedTuple):
    epoch: int
    indices: Batch


def load(
    loader: GuardedLoader,
    batches: Iterable[DrawnBatch],
    first_step: int,
    ranks: range,
    seed: int | None,
    bad_samples: BadSamples | None,
    start_state: torch.Tensor | None = None,
) -> Iterator[tuple[DrawnBatch, DataBatch]]:
    """Each of ``batches`` paired with its loaded samples, however far the workers have read ahead.

    Args:
        ranks: Those whose batches this rank loads.
        seed: If given, each sample is seeded from this, its step, its rank and its place.
        bad_samples: If given, the loader is guarded, and replaces a sample that fails.
        start_state: If given, the loader starts as if torch's generator were in this state.
    """
    loading: deque[DrawnBatch] = deque()

    def request(batch: Batch, step: int, rank: int) -> Iterable:
        indices = batch if seed is None else SeededBatch(batch, seed, step, rank)
        if bad_samples:
            return Replaceable(indices, f'{seed} {step} {rank}', bad_samples.waited_for)
        return indices

    def requests() -> Iterator[Iterable]:
        for step, drawn in zip(count(first_step), batches):
            loading.append(drawn)
            if len(ranks) == 1:
                yield request(drawn.indices, step, ranks[0])
            else:
                yield MicroBatches(map(request, cast(list, drawn.indices), repeat(step), ranks))

    with torch.random.fork_rng([], enabled=start_state is not None):
        if start_state is not None:
            torch.set_rng_state(start_state)
        loaded = loader.load(requests())
    for samples in loaded:
        yield loading.popleft(), bad_samples.unpack(samples) if bad_samples else samples


class HasRecord(Protocol):
    def as_record(self) -> dict: ...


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
        self.health: HasRecord | None = None
        self.nominal_ranks: float = (
            runner.world_size
        )  # On these, the config's batches are the job's.
        self.batches: list[DataBatch] = []  # Of the step that the loop took last.
        self.sizes: list[int] = []  # Of those, if the loop got them joined into one.
        self.loading_seconds = 0.0
        self._unwritten_note: ResumeNote | None = None

    @property
    def ranks(self) -> range:
        """Those whose work this rank does."""
        return self._recipe.ranks

    def keep_batch(self, nominal_ranks: float, least: int) -> float:
        """See ``SamplerRecipe.divide_as_on``. Call it before the schedules are built."""
        self.nominal_ranks = nominal_ranks
        kept = self._recipe.divide_as_on(nominal_ranks, least)
        self.progress.epoch_steps = len(self._loader)
        return kept

    @property
    def can_keep_batch(self) -> bool:
        return self._recipe.can_build

    def follow_loader(self) -> None:
        """The loader has got another dataset, before training starts."""
        self.rebuild_sampler()  # For this job's seed and batch.
        self.progress.epoch_steps = len(self._loader)

    def rebuild_sampler(self) -> None:
        """For going back within a run. Some samplers can only go on from where they are."""
        if self._recipe.can_build:
            self._recipe.rebuild()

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
            batches = self._fast_forward.batches(epoch + 1)

    def _load(
        self, batches: Iterator[DrawnBatch], start_state: torch.Tensor | None = None
    ) -> Iterator[DataBatch]:
        runner, position = self._runner, self.progress.position
        seed = runner.seed if self.seed_steps else None
        began = time.perf_counter()
        for drawn, loaded in load(
            self._loader, batches, runner.iter, self.ranks, seed, self.bad_samples, start_state
        ):
            position = position.after_step(drawn.epoch, self._recipe.sharding)
            self._loaded_up_to = position, first_batch(drawn.indices)
            self.batches = list(cast(list, loaded)) if len(self.ranks) > 1 else [loaded]
            batch, self.sizes = join(self.batches) if len(self.ranks) > 1 else (loaded, [])
            self.loading_seconds = time.perf_counter() - began
            yield batch
            began = time.perf_counter()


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
        checkpoint[KEY] = dict(
            progress.as_record(),
            ranks=self._ranks,
            bad_samples=listed,
            nominal_ranks=self.tracker.nominal_ranks,
            health=self.tracker.health and self.tracker.health.as_record(),
        )

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        loaded = self.tracker.loaded = LoadedState.of(checkpoint)
        fits = loaded.fits(self.tracker.by_epoch, checkpoint.get('meta', {}).get('iter', 0))
        if fits and loaded.has_gradients and isinstance(runner, HasResilience):
            mute_lost_gradient_warning(runner)
