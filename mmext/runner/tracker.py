"""A loop's place in its data: resumes it, and loads what follows it."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, takewhile

import torch
from mmengine.hooks import DistSamplerSeedHook
from mmengine.runner import Runner
from torch.utils.data import DataLoader

from mmext.core.position import Position
from mmext.core.protocols import Batch
from mmext.sampling.stored_seed import save_seed, stored_order
from mmext.upstream.loops import set_epoch, set_step
from mmext.upstream.runners import add_hook

from . import counters, feed
from .finder import Finder, rescaled
from .options import Resilience
from .progress import Progress
from .progress_hook import Loaded, ProgressHook
from .rank_state import restore_rank_state
from .recipe import SamplerRecipe
from .resume_note import ResumeNote


class Tracker:
    """``resilience`` is None under the stock Runner, where only the order of samples is resumed."""

    def __init__(
        self,
        runner: Runner,
        loader: DataLoader,
        recipe: SamplerRecipe,
        by_epoch: bool,
        resilience: Resilience | None,
    ) -> None:
        self._runner, self._loader, self._recipe = runner, loader, recipe
        self._by_epoch, self._resilient = by_epoch, resilience is not None
        self.seeds = resilience is not None and resilience.seed_steps
        self.hook = add_hook(runner, ProgressHook())
        self.hook.progress = Progress(Position(recipe.seed), by_epoch, len(loader))
        self.hook.count_step = self._count_step
        self._note: ResumeNote | None = None  # Until the order has been checked.

    @property
    def progress(self) -> Progress:
        return self.hook.progress

    def start(self) -> None:
        """Take over the progress of the checkpoint that the runner has resumed, if it has."""
        runner, loaded = self._runner, self.hook.loaded
        self.hook.loaded = Loaded()
        if runner.iter:
            self._resume(loaded)
        elif self._by_epoch:
            self.progress.epochs = runner.epoch
        self._finder = self._new_finder()
        self._loaded_up_to = self.progress.position, self.progress.last_batch
        save_seed(runner.message_hub, self._recipe.seed)

    def _new_finder(self) -> Finder:
        # Without this hook, the stock epoch loop leaves set_epoch to the user.
        has_hook = any(isinstance(hook, DistSamplerSeedHook) for hook in self._runner.hooks)
        sets_epoch = has_hook or not self._by_epoch
        return Finder(self._loader, self._recipe, self._by_epoch, sets_epoch, self.seeds)

    def _resume(self, loaded: Loaded) -> None:
        runner, recipe = self._runner, self._recipe
        parts = [*loaded.parts, 'the place in the data']
        doubts: list[str] = []
        saved = Progress.from_record(loaded.record) if loaded.record else None
        # MMEngine's counter is one off in a checkpoint that a hook saves before a step. If it is
        # further off, somebody has set it on purpose.
        if saved and saved.by_epoch == self._by_epoch and abs(saved.steps - runner.iter) <= 1:
            recipe.reseed(saved.position.seed, runner.rank)
            set_step(runner.train_loop, saved.steps)
            if self._by_epoch:
                set_epoch(runner.train_loop, saved.epochs)
            if self._resilient and loaded.record and (states := loaded.record['ranks']):
                restore_rank_state(runner, states)
                parts.insert(-1, "each rank's buffers")
                if any(state['gradients'] for state in states):
                    parts.insert(-1, 'accumulated gradients')
        else:
            saved = self._progress_from_counters(doubts)

        self._note = ResumeNote(self.hook.source, parts, saved, self.seeds, doubts)
        self.hook.progress = progress = replace(saved)
        split_changed = any(leg.split != recipe.split for leg in saved.position.legs)
        if split_changed and not recipe.can_build and not saved.epoch_ended:
            progress.position = rescaled(saved.position, recipe.split)
            saved.last_batch = None
            doubts.append('the sampler was not given as a config, so it cannot be built again')

    def _progress_from_counters(self, doubts: list[str]) -> Progress:
        runner, recipe = self._runner, self._recipe
        if order := stored_order(runner.message_hub):
            recipe.reseed(order.seed, runner.rank)
        elif recipe.uses_runner_seed:  # Which the runner has restored by now.
            recipe.reseed(runner.seed, runner.rank)
        elif recipe.seed_was_drawn:
            doubts.append("the checkpoint does not have the sampler's seed")
        ranks = order.world_size if order else None
        if self._by_epoch:
            return counters.progress_in_epoch_loop(runner, recipe, ranks)
        has_epochs = self._new_finder().epochs.jumps
        return counters.progress_in_iteration_loop(runner, recipe, ranks, has_epochs)

    def _rest_of_epoch(self) -> Iterator[Batch | None]:
        """The batches that the position's epoch has left. The first call writes the resume's note."""
        progress, finder, note = self.progress, self._finder, self._note
        if progress.epoch_ended:
            # Replay the ended epoch only to check its last batch.
            check = note and progress.last_batch and not finder.needs_redeal(progress.position)
            ended, last_used = finder.rest(progress.position) if check else (iter(()), None)
            deque(ended, maxlen=0)
            progress.position = Position(progress.position.seed, progress.epochs)
            progress.last_batch = None
            rest = finder.rest(progress.position).batches
        else:
            rest, last_used = finder.rest(progress.position)
            last_used = last_used or []
        if note:
            note.write(self._runner.logger, self._recipe.split, last_used)
            self._note = None
        return rest

    def load_epoch(self) -> tuple[Iterator[object], int]:
        """What is left of the epoch, and how many steps that is if ``len()`` is right."""
        batches, position = filter(None, self._rest_of_epoch()), self.progress.position
        left = len(self._loader) - position.steps
        if self._finder.needs_redeal(position):
            listed = list(batches)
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

    def _all_epochs(self, batches: Iterator[Batch | None]) -> Iterator[feed.Drawn | None]:
        for epoch in count(self.progress.position.epoch):
            for batch in batches:
                yield None if batch is None else feed.Drawn(epoch, batch)
            yield None
            batches = self._finder.epochs.batches(epoch + 1)

    def _load(
        self, batches: Iterator[feed.Drawn], start_state: torch.Tensor | None = None
    ) -> Iterator[object]:
        runner, position = self._runner, self.progress.position
        seed = runner.seed if self.seeds else None
        for drawn, samples in feed.load(self._loader, batches, runner.iter, seed, start_state):
            position = position.after_step(drawn.epoch, self._recipe.split)
            self._loaded_up_to = position, drawn.indices
            yield samples

    def _count_step(self) -> None:
        """The model has trained on the batch that was loaded last, and hooks may now save that."""
        progress = self.progress
        progress.position, progress.last_batch = self._loaded_up_to
        progress.steps, progress.validated = self._runner.iter + 1, False
