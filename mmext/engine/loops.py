"""MMEngine's two training loops, made to stop after any step and go on from there.

They work under any Runner. ResilientRunner puts the guards of step.py before them.
"""

from collections.abc import Callable, Iterator

import torch
from mmengine.hooks import ParamSchedulerHook
from mmengine.registry import LOOPS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.utils.data import DataLoader

from mmext.compat.classes import mix_in
from mmext.compat.patches import Patches
from mmext.compat.runners import (
    add_hook,
    build_train_loader,
    seed_for_samplers,
    set_epoch_count,
    set_last_step,
    validation_is_due,
)
from mmext.core.protocols import DataBatch
from mmext.core.random_state import seed_generators
from mmext.data.position import Position

from .dataloader import GuardedLoader, loads_by_index
from .resume.progress import Pace, PacedSchedulerHook
from .resume.restore import LoadedState
from .resume.sampler_recipe import SamplerRecipe
from .resume.tracker import ProgressHook, Tracker
from .runner_options import HasResilience


class LoaderWithoutIndices(TypeError):
    def __init__(self, loader: DataLoader) -> None:
        super().__init__(
            'a resumable loop needs a DataLoader with batches of indices, which this '
            f'{type(loader).__name__} of {type(loader.dataset).__name__} is not: '
            'use IterBasedTrainLoop or EpochBasedTrainLoop'
        )
        self.loader = loader


class ResumableLoop(BaseLoop):
    """What the two loops share."""

    def _track(self, runner: Runner, dataloader: DataLoader | dict, by_epoch: bool) -> DataLoader:
        """Build the loader and its tracker."""
        loader = build_train_loader(runner, dataloader)
        if not loads_by_index(loader):
            raise LoaderWithoutIndices(loader)
        loader = mix_in(loader, GuardedLoader)
        config = dataloader if isinstance(dataloader, dict) else {}
        recipe = SamplerRecipe(loader, config, seed_for_samplers(runner))
        # None under the stock Runner, where only the order of samples is resumed.
        self._resilience = runner.resilience if isinstance(runner, HasResilience) else None
        seed_steps = self._resilience is not None and self._resilience.seed_steps
        self.tracker = Tracker(runner, loader, recipe, by_epoch, seed_steps)
        self.progress_hook = add_hook(runner, ProgressHook(self.tracker))
        # The runner may have had the hook of an earlier loop.
        self.progress_hook.tracker = self.tracker
        return loader

    @property
    def position(self) -> Position:
        return self.tracker.progress.position

    def run(self) -> torch.nn.Module:
        with Patches() as self._patches:
            self._begin_training(self.tracker.start())
            try:
                self._train_to_the_end()
                self.runner.call_hook('after_train')
            except Exception as error:
                self._before_failing(error)
                raise
        return self.runner.model

    def _train_to_the_end(self) -> None:
        """From wherever the tracker is."""
        raise NotImplementedError

    def _before_failing(self, error: Exception) -> None:
        """The error is about to end the run."""

    def _end_epoch(self) -> None:
        self._call_epoch_hooks('after_train_epoch')

    def _begin_training(self, loaded: LoadedState) -> None:
        self.runner.call_hook('before_train')

    def _seed_generators(self, purpose: str, *place: int) -> None:
        if self.tracker.seed_steps:
            seed_generators(purpose, self.runner.seed, *place)

    def _call_epoch_hooks(self, name: str) -> None:
        self._seed_generators(name, self.epoch)
        self.runner.call_hook(name)

    def _validate_if_due(self) -> None:
        if validation_is_due(self):
            self._seed_generators('validation', self.iter, self.runner.rank)
            self._run_validation()

    def _run_validation(self) -> None:
        self.runner.val_loop.run()

    def _validate_if_missed(self) -> None:
        """A checkpoint is saved before the validation that is due, on which a schedule may depend."""
        if self._resilience and self.iter and not self.tracker.progress.validated:
            self._validate_if_due()


class ResumableEpochBasedTrainLoop(ResumableLoop, EpochBasedTrainLoop):
    """``EpochBasedTrainLoop``, with the same arguments, that also resumes within an epoch."""

    def __init__(
        self, runner: Runner, dataloader: DataLoader | dict, *args: object, **kwargs: object
    ) -> None:
        super().__init__(runner, self._track(runner, dataloader, by_epoch=True), *args, **kwargs)

    def _train_to_the_end(self) -> None:
        self._has_fitted = False
        if self.tracker.progress.epoch_ended:
            self._validate_if_missed()
        while self.epoch < self.max_epochs and not self.stop_training:
            self.run_epoch()
            self._validate_if_due()

    def run_epoch(self) -> None:
        self._call_epoch_hooks('before_train_epoch')
        self.runner.model.train()
        batches, left = self.tracker.load_epoch()
        if self.iter and not self._has_fitted:
            self._fit_schedules(left)
        self._has_fitted = True
        # Hooks find the end of an epoch by comparing the index with the loader's length.
        for index, batch in enumerate(batches, max(0, len(self.dataloader) - left)):
            self.run_iter(index, batch)
        self._end_epoch()

    def _end_epoch(self) -> None:
        self.tracker.progress.epochs = self.epoch + 1
        super()._end_epoch()
        set_epoch_count(self, self.epoch + 1)

    def _fit_schedules(self, left: int) -> None:
        """If the epochs' length has changed, let the schedules still end where training ends."""
        progress, length = self.tracker.progress, len(self.dataloader)
        if progress.epoch_steps != length or self.position.steps + left != length:
            progress.pace = progress.pace or Pace(progress.epoch_steps, taken=self.iter)
            progress.epoch_steps = length
        if progress.pace:
            for hook in self.runner.hooks:
                if isinstance(hook, ParamSchedulerHook):
                    self._patches.set(mix_in(hook, PacedSchedulerHook), 'pace', progress.pace)
            later = (self.max_epochs - self.epoch - 1) * length
            set_last_step(self, self.iter + max(0, left) + later)


class ResumableIterBasedTrainLoop(ResumableLoop, IterBasedTrainLoop):
    """``IterBasedTrainLoop``, with the same arguments, that resumes at once and in the same order.

    Its workers also run on from one epoch into the next, without a pause or a restart.
    """

    def __init__(
        self, runner: Runner, dataloader: DataLoader | dict, *args: object, **kwargs: object
    ) -> None:
        loader = self._track(runner, dataloader, by_epoch=False)
        idle = IdleLoader(loader)
        super().__init__(runner, idle, *args, **kwargs)
        self.dataloader = loader
        # seed_steps=False promises the stock loop's weights. So the workers must start when that
        # loop starts them: each start takes a number from the generator that the model uses too.
        self._as_stock = self._resilience is not None and not self._resilience.seed_steps
        starts_now = self._as_stock and idle.was_started and loader.generator is None
        self._start_state = draw_workers_seed() if starts_now else None

    def _train_to_the_end(self) -> None:
        self._call_epoch_hooks('before_train_epoch')
        self._validate_if_missed()
        batches = self.tracker.load_all_epochs(self._as_stock, self._start_state)
        while self.iter < self.max_iters and not self.stop_training:
            self.runner.model.train()
            self.run_iter(next(batches))
            self._validate_if_due()
        self._end_epoch()


class IdleLoader:
    """Takes a loader's place in IterBasedTrainLoop's constructor, which may start the workers."""

    def __init__(self, loader: DataLoader) -> None:
        self.dataset, self.was_started = loader.dataset, False

    def __iter__(self) -> Iterator[DataBatch]:
        self.was_started = True
        return iter(())


def draw_workers_seed() -> torch.Tensor:
    """Make the one draw that starting a DataLoader makes. Returns the generator's earlier state."""
    state = torch.get_rng_state()
    torch.empty((), dtype=torch.int64).random_()
    return state


_RESUMABLE = {
    EpochBasedTrainLoop: ResumableEpochBasedTrainLoop,
    IterBasedTrainLoop: ResumableIterBasedTrainLoop,
}


def build_resumable(runner: Runner, build: Callable, loop: BaseLoop | dict) -> BaseLoop:
    """``build`` a stock loop's config as the resumable loop, and any other as it is."""
    stock = _loop_class(loop) if isinstance(loop, dict) else None
    if stock is None or stock not in _RESUMABLE:
        return build(loop)
    options = {key: loop[key] for key in loop if key not in ('type', 'by_epoch')}
    try:
        return build(dict(options, type=_RESUMABLE[stock]))
    except LoaderWithoutIndices as error:
        options.pop('_scope_', None)
        return stock(runner, error.loader, **options)


def plain_loop_warning(loop: BaseLoop) -> str:
    remedy = 'derive it from ResumableEpochBasedTrainLoop or ResumableIterBasedTrainLoop'
    if type(loop) in _RESUMABLE and not loads_by_index(loop.dataloader):
        remedy = 'its dataloader has no batches of indices'
    return (
        f'{type(loop).__name__} runs as it is, without seeded steps, an exact resume, or the '
        f'guards against signals, bad steps and bad samples: {remedy}.'
    )


def _loop_class(options: dict) -> type[BaseLoop] | None:
    if ('type' in options) == ('by_epoch' in options):  # The Runner refuses these.
        return None
    if 'by_epoch' in options:
        return EpochBasedTrainLoop if options['by_epoch'] else IterBasedTrainLoop
    if not isinstance(options['type'], str):
        return options['type']
    with LOOPS.switch_scope_and_registry(options.get('_scope_')) as loops:
        return loops.get(options['type'])
