"""What the stock Runner needs to serve mmext's hooks, samplers and datasets.

``ResilientRunner`` and its loops make the same calls themselves, so they get none of these patches.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial
from typing import Literal, Protocol

from mmengine.hooks import Hook, RuntimeInfoHook
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.core.errors import DeliberateError
from mmext.core.protocols import Evaluates, HasMeanBatchSize, base_sampler

from .patches import Patches, process_patches
from .runners import Mode, add_hook, built_loops, optim_wrappers
from .stock_samplers import is_endless, most_batches

Event = Literal['before_run', 'after_load', 'before_train']
_actions: dict[Event, dict[Callable[[Runner], None], None]] = defaultdict(dict)
_unpatched_blocks: list[None] = []


class NeedsNoPatches:
    """The base of a runner or a loop that makes these calls itself."""


class Monitor(Protocol):
    """Each method gives a context for something that a runner does."""

    def loop(self, mode: Mode) -> AbstractContextManager: ...

    def step(self, mode: Mode) -> AbstractContextManager: ...

    def hooks(self, event: str) -> AbstractContextManager: ...

    def phase(self, name: str) -> AbstractContextManager: ...

    def backward(self) -> AbstractContextManager: ...


def report_to(monitor: Monitor, runner: Runner, patches: Patches) -> None:
    """Wraps loops, steps, metrics and saving in the monitor's contexts, which no hook could."""
    for mode, loop in built_loops(runner).items():
        if isinstance(loop, NeedsNoPatches):
            continue
        patches.enclose(loop, 'run', partial(monitor.loop, mode))
        if hasattr(loop, 'run_iter'):  # A loop of the user's own need not have steps.
            patches.enclose(loop, 'run_iter', partial(monitor.step, mode))
        if isinstance(loop, Evaluates):
            patches.enclose(loop.evaluator, 'evaluate', partial(monitor.phase, 'metric'))
        for wrapper in optim_wrappers(runner.optim_wrapper) if mode == 'train' else ():
            patches.enclose(wrapper, 'backward', monitor.backward)

    def call_hook(call: Callable, fn_name: str, **kwargs: object) -> None:
        with monitor.hooks(fn_name):
            call(fn_name, **kwargs)

    if not isinstance(runner, NeedsNoPatches):
        patches.wrap(runner, 'call_hook', call_hook)
        patches.enclose(runner, 'save_checkpoint', partial(monitor.phase, 'checkpoint'))


@contextmanager
def needing_no_patches() -> Iterator[None]:
    """Samplers and datasets that are built in this block do not patch the stock Runner."""
    _unpatched_blocks.append(None)
    try:
        yield
    finally:
        _unpatched_blocks.pop()


def needs_patches() -> bool:
    return not _unpatched_blocks


def at_every_run(event: Event, action: Callable[[Runner], None]) -> None:
    """For a sampler or a dataset, which is given no Runner and cannot count on a hook of mmext's."""
    _actions[event][action] = None
    if needs_patches():
        _patch_loading() if event == 'after_load' else _patch_runtime_info(event)


def run_actions(runner: Runner, event: Event) -> None:
    for action in list(_actions[event]):
        action(runner)


@cache
def _patch_runtime_info(event: Event) -> None:
    """Every stock Runner has this hook."""

    def call(stock: Callable, hook: RuntimeInfoHook, runner: Runner) -> None:
        stock(hook, runner)
        if not isinstance(runner, NeedsNoPatches):
            run_actions(runner, event)

    process_patches.wrap(RuntimeInfoHook, event, call)


@cache
def _patch_loading() -> None:
    """No hook runs between a resume and the loop's start."""

    def load_or_resume(stock: Callable, runner: Runner) -> None:
        stock(runner)
        if not isinstance(runner, NeedsNoPatches):
            run_actions(runner, 'after_load')

    process_patches.wrap(Runner, 'load_or_resume', load_or_resume)


@contextmanager
def with_mean_batch_size(runner: Runner, factor: float = 1) -> Iterator[None]:
    """For ``scale_lr``, which multiplies the config's batch_size, and fails on a list.

    Args:
        factor: A rank's step has this many times the config's batch.
    """
    config = runner._train_dataloader
    with Patches() as patches:
        if isinstance(config, dict) and isinstance(size := config.get('batch_size'), list | tuple):
            batches = runner.train_dataloader.batch_sampler
            if isinstance(batches, HasMeanBatchSize):  # Its own sizes may differ from the config's.
                mean = batches.mean_batch_size * size[0] / vars(batches)['batch_size'][0]
                patches.set(runner, '_train_dataloader', {**config, 'batch_size': mean * factor})
        elif factor != 1:
            patches.set(
                runner, '_train_dataloader', {**config, 'batch_size': config['batch_size'] * factor}
            )
        yield


def let_runner_scale_lr_by_mean_batch() -> None:
    """No hook runs between building the sampler and scaling, so a hook cannot do this."""
    if needs_patches():
        _patch_scale_lr()


@cache
def _patch_scale_lr() -> None:
    def scale_lr(stock: Callable, runner: Runner, *args: object, **kwargs: object) -> None:
        with with_mean_batch_size(runner):
            stock(runner, *args, **kwargs)

    process_patches.wrap(Runner, 'scale_lr', scale_lr)


class _EpochLimitHook(Hook):
    priority = 'HIGHEST'
    error: DeliberateError
    last_steps: dict[int, int]  # An epoch -> the last step that it may reach.

    def before_train_iter(self, runner: Runner, **_: object) -> None:
        if runner.epoch not in self.last_steps:  # len() of mmdet's batch samplers can be slow.
            length = len(runner.train_dataloader.batch_sampler)
            self.last_steps[runner.epoch] = runner.iter + most_batches(length)
        if runner.iter > self.last_steps[runner.epoch]:
            raise self.error


def refuse_endless_epochs(runner: Runner) -> None:
    """Raise now for a sampler known to be endless, and for any other once it overruns an epoch."""
    loop = runner.train_loop
    if getattr(type(loop), 'run_epoch', None) is not EpochBasedTrainLoop.run_epoch:
        return
    batches = loop.dataloader.batch_sampler
    if batches is None or not isinstance(loop.dataloader.dataset, Sized):
        return
    error = DeliberateError(
        f'{type(base_sampler(batches)).__name__} draws without end, so EpochBasedTrainLoop would '
        f"never finish an epoch of {len(batches)} steps: set runner_type='ResilientRunner', which "
        'ends each epoch there, or use IterBasedTrainLoop'
    )
    if is_endless(batches):
        raise error
    hook = add_hook(runner, _EpochLimitHook())
    hook.error, hook.last_steps = error, {}
