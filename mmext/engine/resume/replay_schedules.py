"""Brings the config's optimizer and schedules to a checkpoint's step, in place of the stored ones.

MMEngine's schedulers work each value out from the last one. The only way to a step's values under
another config is therefore to go through all the steps before it.
"""

import warnings
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.runner import Runner

from mmext.compat.schedulers import one_group_of_each_kind

from .settings import Change

# The wrapper's own options, which neither an optimizer's state nor a schedule holds.
_OF_THE_WRAPPER = ('clip_grad', 'accumulative_counts', 'type', 'loss_scale', 'dtype')


class Elapsed(NamedTuple):
    """How often the schedules have been stepped."""

    steps: int
    epochs: int
    epoch_steps: int

    def with_epochs_of(self, length: int) -> 'Elapsed':
        """The same share of training, for a job whose epochs have another number of steps."""
        if length == self.epoch_steps:
            return self
        share = min(max(self.steps / self.epoch_steps - self.epochs, 0), 1)
        return Elapsed(round((self.epochs + share) * length), self.epochs, length)


def by_optimizer(runner: Runner, value: object) -> dict:
    """MMEngine keeps a dict by their names if there are several optimizers, and else no dict."""
    is_several = isinstance(runner.optim_wrapper, OptimWrapperDict)
    return dict(value.items()) if is_several and hasattr(value, 'items') else {'': value}


def all_schedulers(runner: Runner) -> list:
    lists = by_optimizer(runner, runner.param_schedulers).values()
    return [scheduler for each in lists for scheduler in each or ()]


def parameter_names(wrapper: OptimWrapper, model: torch.nn.Module) -> list[str]:
    """In the order in which the optimizer numbers them."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    parameters = (p for group in wrapper.optimizer.param_groups for p in group['params'])
    return [names.get(parameter, f'#{number}') for number, parameter in enumerate(parameters)]


def affects_rates(change: Change) -> bool:
    section, *parts = change.parts
    if section == 'optim_wrapper':
        return not (parts and parts[0] in _OF_THE_WRAPPER)
    is_length = change.key in ('train_cfg.max_epochs', 'train_cfg.max_iters')
    return is_length or section in ('param_scheduler', 'auto_scale_lr')


def first_rate(groups: Sequence[Mapping]) -> float:
    """Before any schedule."""
    return groups[0].get('initial_lr', groups[0]['lr'])


def replay_schedules(runner: Runner, elapsed: Elapsed, scores: Mapping) -> None:
    """Step them as ``ParamSchedulerHook`` would have. ``scores`` are the message hub's scalars."""
    lists = by_optimizer(runner, runner.param_schedulers).values()
    schedulers = all_schedulers(runner)
    by_step = [scheduler for scheduler in schedulers if not scheduler.by_epoch]
    by_epoch = [scheduler for scheduler in schedulers if scheduler.by_epoch]
    waiting = {
        scheduler: list(scores[f'val/{scheduler.monitor}'].data[0])
        for scheduler in by_epoch
        if f'val/{getattr(scheduler, "monitor", None)}' in scores
    }
    interval, taken = getattr(runner.train_loop, 'val_interval', 1), 0
    with warnings.catch_warnings(), ExitStack() as stack:
        for each in filter(None, lists):
            stack.enter_context(one_group_of_each_kind(each))
        warnings.filterwarnings('ignore', 'Detected call of `scheduler.step')
        for epoch in range(1, elapsed.epochs + 2):
            is_ended = epoch <= elapsed.epochs
            due = min(epoch * elapsed.epoch_steps, elapsed.steps) if is_ended else elapsed.steps
            for _ in range(taken, due):
                for scheduler in by_step:
                    scheduler.step()
            taken = due
            for scheduler in by_epoch if is_ended else ():
                scheduler.step()
            for scheduler, left in waiting.items():
                for _ in range(int(epoch % interval == 0) if is_ended else len(left)):
                    if left:
                        scheduler.step({scheduler.monitor: left.pop(0)})


def with_own_groups(
    wrapper: OptimWrapper, stored: Mapping, old_names: Sequence[str], names: Sequence[str]
) -> dict:
    """A state dict with the stored state of each parameter, and the wrapper's present settings."""
    numbers = [number for group in stored['param_groups'] for number in group['params']]
    states = {name: stored['state'].get(n) for name, n in zip(old_names, numbers, strict=True)}
    groups, count = [], 0
    for group in wrapper.optimizer.param_groups:
        groups.append(dict(group, params=list(range(count, count := count + len(group['params'])))))
    state = {number: states[name] for number, name in enumerate(names) if states.get(name)}
    scaler = {key: stored[key] for key in stored if key == 'loss_scaler'}
    return dict(state=state, param_groups=groups, **scaler)
