"""Makes a resumed run train what the config says now, or refuses the checkpoint."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mmengine.hooks import EMAHook, Hook
from mmengine.runner import EpochBasedTrainLoop, Runner

from mmext.compat.runners import bare_model, optim_wrappers, trained_weights
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .progress import KEY, Pace, Progress
from .replay_schedules import (
    Elapsed,
    affects_rates,
    all_schedulers,
    by_optimizer,
    first_rate,
    parameter_names,
    replay_schedules,
    with_own_groups,
)
from .restore import LoadedState
from .settings import (
    Change,
    Settings,
    changes_between,
    classes_of,
    put_settings,
    stored_parameters,
    stored_settings,
    why_not_resumable,
)

_LISTED = 20  # In the finding's message. Its record has all changes.


class EditsHook(Hook):
    """Changes a checkpoint between MMEngine's reading it and putting it over the config's objects."""

    priority = 'HIGHEST'  # EMAHook fails on weights that do not fit, without a word of why.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.meta: dict = {}  # Of the checkpoint that was resumed last.
        self.pace: Pace | None = None  # Of its schedules, if they were laid out anew.
        self._source: str | None = None
        self._with_schedules = True
        self._at_step_0: tuple[list, list] | None = None
        # It gets the checkpoint before the optimizer and the schedules are built.
        self.before_building: Callable[[dict], None] | None = None

    def before_run(self, runner: Runner) -> None:
        """A rollback resumes a second time, when the schedules are no longer at their start."""
        if optim_wrappers(runner.optim_wrapper) and not runner.iter:
            groups = [
                {k: v for k, v in group.items() if k != 'params'} for group in _groups(runner)
            ]
            self._at_step_0 = copy.deepcopy(
                (groups, [s.state_dict() for s in all_schedulers(runner)])
            )

    def _rewind_schedules(self, runner: Runner) -> None:
        if self._at_step_0:
            groups, states = copy.deepcopy(self._at_step_0)
            for group, values in zip(_groups(runner), groups, strict=False):
                group.update(values)
            for scheduler, state in zip(all_schedulers(runner), states, strict=True):
                scheduler.load_state_dict(state)

    @contextmanager
    def resuming(self, source: str, with_schedules: bool) -> Iterator[None]:
        """Outside this block, a checkpoint is loaded for its weights alone."""
        self._source, self._with_schedules, self.pace = source, with_schedules, None
        try:
            yield
        finally:
            self._source = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        names = _names(runner) if 'optimizer' in checkpoint else {}
        put_settings(checkpoint['meta'], self.settings, names)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        if self._source is None:
            return
        if not {'state_dict', 'message_hub'} <= set(checkpoint):
            self._refuse('holds weights, and no point in training to go on from')
        self.meta = checkpoint['meta']
        stored = stored_settings(checkpoint)
        changes = changes_between(stored, self.settings)
        classes = classes_of(getattr(runner.train_dataloader.dataset, 'metainfo', None))
        if reason := why_not_resumable(checkpoint, bare_model(runner), classes, changes):
            self._refuse(reason)

        if self.before_building:
            self.before_building(checkpoint)
        self._rewind_schedules(runner)
        runner.optim_wrapper = runner.build_optim_wrapper(runner.optim_wrapper)
        if runner.param_schedulers is not None:
            runner.param_schedulers = runner.build_param_scheduler(runner.param_schedulers)
        changes += _rescaled_rate(runner, checkpoint) + _without_averages(runner, checkpoint)
        if any(change.parts[1:] in (['type'], ['loss_scale']) for change in _of_wrapper(changes)):
            _drop_scaled_state(checkpoint)
        # A checkpoint that does not tell its config may have had another.
        may_keep = stored is not None and _stored_rates_hold(runner, checkpoint, changes)
        if self._with_schedules and not may_keep:
            self._follow_config(runner, checkpoint)
        if 'optimizer' not in checkpoint:
            runner.logger.warning(f'{self._source} has no optimizer, whose state starts afresh.')
        if changes and runner.rank == 0:
            self._report(runner, changes)

    def _refuse(self, reason: str) -> None:
        raise ValueError(
            f'{self._source} {reason}. It cannot be resumed with this config: undo the edit, or '
            f'fine-tune from its weights instead, by starting once with load_from={self._source!r}, '
            'resume=False and no --resume.'
        )

    def _follow_config(self, runner: Runner, checkpoint: dict) -> None:
        before = _elapsed(runner, checkpoint)
        elapsed = before
        if isinstance(runner.train_loop, EpochBasedTrainLoop):
            elapsed = before.with_epochs_of(len(runner.train_dataloader))
        if elapsed != before:
            self.pace = Pace(elapsed.epoch_steps, elapsed.steps)
        runner.logger.info(f"Stepping the config's schedules up to step {elapsed.steps}")
        replay_schedules(runner, elapsed, checkpoint['message_hub']['log_scalars'])
        checkpoint.pop('param_schedulers', None)
        if 'optimizer' not in checkpoint:
            return
        stored, states = by_optimizer(runner, checkpoint['optimizer']), {}
        wrappers = by_optimizer(runner, runner.optim_wrapper)
        for key, names in _names(runner).items():
            old_names = stored_parameters(checkpoint).get(key, names)
            if len(old_names) != _parameter_count(stored[key]):
                self._refuse("has an optimizer for other parameters than the config's")
            states[key] = with_own_groups(wrappers[key], stored[key], old_names, names)
        checkpoint['optimizer'] = states.get('', states)

    def _report(self, runner: Runner, changes: Sequence[Change]) -> None:
        more = f'; and {len(changes) - _LISTED} more' if len(changes) > _LISTED else ''
        message = (
            f'The config has changed since {self._source}, and training goes on as it says now: '
            f'{"; ".join(map(str, changes[:_LISTED]))}{more}.'
        )
        Recorder(runner, 'config').warn(
            Finding('config_changed', 0, message),
            step=self.meta['iter'],
            changes=[change._asdict() for change in changes],
        )


def _groups(runner: Runner) -> list[dict]:
    return [group for each in optim_wrappers(runner.optim_wrapper) for group in each.param_groups]


def _names(runner: Runner) -> dict[str, list[str]]:
    wrappers = by_optimizer(runner, runner.optim_wrapper)
    return {key: parameter_names(wrapper, bare_model(runner)) for key, wrapper in wrappers.items()}


def _parameter_count(state: dict) -> int:
    return sum(len(group['params']) for group in state['param_groups'])


def _of_wrapper(changes: Sequence[Change]) -> list[Change]:
    return [change for change in changes if change.parts[0] == 'optim_wrapper']


def _rescaled_rate(runner: Runner, checkpoint: dict) -> list[Change]:
    """``auto_scale_lr`` makes the rate follow the number of ranks, which is in no config."""
    if not ((runner.auto_scale_lr or {}).get('enable') and 'optimizer' in checkpoint):
        return []
    key, wrapper = next(iter(by_optimizer(runner, runner.optim_wrapper).items()))
    old = first_rate(by_optimizer(runner, checkpoint['optimizer'])[key]['param_groups'])
    new = first_rate(wrapper.optimizer.param_groups)
    return [Change('auto_scale_lr.scaled_lr', f'{old:g}', f'{new:g}')] if old != new else []


def _without_averages(runner: Runner, checkpoint: dict) -> list[Change]:
    has_hook = any(isinstance(hook, EMAHook) or hasattr(hook, 'ema_model') for hook in runner.hooks)
    if has_hook or 'steps' not in checkpoint.get('ema_state_dict', ()):
        return []
    checkpoint['state_dict'].update(trained_weights(checkpoint))
    del checkpoint['ema_state_dict']
    return [Change('custom_hooks.EMAHook', 'set', None)]


def _drop_scaled_state(checkpoint: dict) -> None:
    """Under mixed precision, the gradients of an accumulation are multiplied by the loss's scale."""
    checkpoint.get('optimizer', {}).pop('loss_scaler', None)
    for rank in LoadedState.of(checkpoint).ranks:
        rank['gradients'] = {}


def _stored_rates_hold(runner: Runner, checkpoint: dict, changes: Sequence[Change]) -> bool:
    """If so they are loaded as they are, with anything that a hook has done to them."""
    lacks_schedules = runner.param_schedulers and 'param_schedulers' not in checkpoint
    if 'optimizer' not in checkpoint or lacks_schedules or any(map(affects_rates, changes)):
        return False
    # Freezing a stage can take its parameters out of the optimizer.
    stored, old_names = by_optimizer(runner, checkpoint['optimizer']), stored_parameters(checkpoint)
    return all(
        old_names.get(key, names) == names and _parameter_count(stored[key]) == len(names)
        for key, names in _names(runner).items()
    )


def _elapsed(runner: Runner, checkpoint: dict) -> Elapsed:
    meta, by_epoch = checkpoint['meta'], isinstance(runner.train_loop, EpochBasedTrainLoop)
    progress = Progress.from_record(checkpoint[KEY]) if KEY in checkpoint else None
    if progress and LoadedState.of(checkpoint).fits(by_epoch, meta['iter']):
        pace = progress.pace or Pace(progress.epoch_steps, progress.steps)
        return Elapsed(pace.taken, progress.epochs if by_epoch else 0, pace.epoch_steps)
    facts = checkpoint['message_hub']['runtime_info']
    length = round(facts.get('max_iters', 0) / (facts.get('max_epochs') or 1))
    epochs = meta['epoch'] if by_epoch else 0
    return Elapsed(meta['iter'], epochs, length or len(runner.train_dataloader))
