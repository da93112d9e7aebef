"""A loop's place in its data: loads what follows it, and moves it on with each step."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, islice, takewhile

import torch
from mmengine.hooks import DistSamplerSeedHook
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.compat.runners import seed_of_rank
from mmext.compat.stock_samplers import is_endless
from mmext.core.protocols import Batch, base_sampler
from mmext.data.position import Position
from mmext.data.samplers.stored_seed import save_order
from mmext.engine import feed
from mmext.engine.recovery.bad_samples import BadSamples

from .fast_forward import Finder
from .pacing import Pace
from .progress import Progress
from .restore import Loaded, resume
from .resume_note import ResumeNote
from .sampler_recipe import SamplerRecipe


class Tracker:
    """Owns the loop's ``progress``. ``ProgressHook`` tells it of steps, validations and checkpoints."""

    def __init__(
        self,
        runner: Runner,
        loader: DataLoader,
        recipe: SamplerRecipe,
        by_epoch: bool,
        seed_steps: bool,
    ) -> None:
        self._runner, self._loader, self._recipe = runner, loader, recipe
        self.by_epoch, self.seed_steps = by_epoch, seed_steps
        self.progress = Progress(Position(recipe.seed), by_epoch, len(loader))
        self.loaded = Loaded()
        self.source: str | None = None  # The file that was resumed. Only ResilientRunner tells.
        self.pace: Pace | None = None  # Of schedules that were laid out anew for this run.
        self.bad_samples: BadSamples | None = None
        self.batch: object = None  # The one that the loop took last.
        self._unwritten_note: ResumeNote | None = None

    def start(self) -> Loaded:
        """Take over the progress of the checkpoint that the runner has resumed, and return that."""
        runner, loaded, self.loaded = self._runner, self.loaded, Loaded()
        # A job that is stopped during start-up saves step 0, which has its sampler's seed.
        if resumes := runner.iter or (self.source and loaded.fits(self.by_epoch, 0)):
            self.progress, note = resume(
                runner, loaded, self._recipe, self.by_epoch, self._new_finder
            )
            self.progress.pace, self.pace = self.pace or self.progress.pace, None
            # The note checks the checkpoint's last batch, which is rank 0's.
            self._unwritten_note = note if runner.rank == 0 else None
        elif self.by_epoch:
            self.progress.epochs = runner.epoch
        self._finder = self._new_finder()
        self._loaded_up_to = self.progress.position, self.progress.last_batch
        save_order(runner.message_hub, self._recipe.seed, base_sampler(self._loader.batch_sampler))
        return loaded if resumes else Loaded()

    def count_step(self) -> None:
        """Move the position past the batch that the loop took last, which is now trained on."""
        progress = self.progress
        progress.position, progress.last_batch = self._loaded_up_to
        progress.steps, progress.validated = self._runner.iter + 1, False

    def load_epoch(self) -> tuple[Iterator[object], int]:
        """What is left of the epoch, and how many steps that is if ``len()`` is right."""
        batches, position = filter(None, self._rest_of_epoch()), self.progress.position
        left = len(self._loader) - position.steps
        if position.needs_redeal(self._recipe.split):
            # An endless sampler's epoch ends after len() steps, on any number of ranks.
            most = max(0, left) if is_endless(self._loader.batch_sampler) else None
            listed = list(islice(batches, most))
            batches, left = filter(None, listed), len(listed)
        return self._load(feed.Drawn(position.epoch, batch) for batch in batches), left

    def load_all_epochs(
        self, restart_workers: bool, start_state: torch.Tensor | None
    ) -> Iterator[object]:
        """Batches without end. ``restart_workers`` for each pass, as the stock loop does."""
        passes = self._all_epochs(self._rest_of_epoch())
        if not restart_workers:
            yield from self._load(filter(None, passes))
        while True:
            yield from self._load(filter(None, takewhile(bool, passes)), start_state)
            start_state = None

    def _new_finder(self) -> Finder:
        # Without this hook, the stock epoch loop leaves set_epoch to the user.
        has_hook = any(isinstance(hook, DistSamplerSeedHook) for hook in self._runner.hooks)
        seeds = partial(seed_of_rank, self._runner) if self.seed_steps else None
        return Finder(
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
        rest = self._finder.rest(progress.position)
        self._write_note(rest.last_used)
        return rest.batches

    def _replay_ended_epoch(self) -> Batch | None:
        """Its last batch as the sampler now gives it, or None if there is none to compare with."""
        position = self.progress.position
        if not self.progress.last_batch or position.needs_redeal(self._recipe.split):
            return None
        rest = self._finder.rest(position)
        deque(rest.batches, maxlen=0)  # A sampler that keeps state must reach the epoch's end.
        return rest.last_used

    def _write_note(self, replayed_batch: Batch | None) -> None:
        if note := self._unwritten_note:
            source = self.source or 'the checkpoint'
            rescales = bool((self._runner.auto_scale_lr or {}).get('enable')) and bool(self.source)
            line = note.line(source, self._recipe.split, replayed_batch, self.seed_steps, rescales)
            self._runner.logger.log(*line)
            self._unwritten_note = None

    def _all_epochs(self, batches: Iterator[Batch | None]) -> Iterator[feed.Drawn | None]:
        """``batches`` and then all later epochs, with a None after each pass over the data."""
        for epoch in count(self.progress.position.epoch):
            for batch in batches:
                yield None if batch is None else feed.Drawn(epoch, batch)
            yield None
            batches = self._finder.epochs.batches(epoch + 1)

    def _load(
        self, batches: Iterator[feed.Drawn], start_state: torch.Tensor | None = None
    ) -> Iterator[object]:
        runner, position = self._runner, self.progress.position
        seed = runner.seed if self.seed_steps else None
        loaded = feed.load(self._loader, batches, runner.iter, seed, self.bad_samples, start_state)
        for drawn, self.batch in loaded:
            position = position.after_step(drawn.epoch, self._recipe.split)
            self._loaded_up_to = position, drawn.indices
            yield self.batch
