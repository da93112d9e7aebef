"""Keeps schedules that count steps in time with the epochs, once an epoch's length has changed.

Such a schedule was laid out for the first job's epochs, and a resume restores it as it was.
Rewriting it would take knowledge of every scheduler. It is stepped more or less often instead.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner

from mmext.compat.patches import Patches


@dataclass
class Pace:
    epoch_steps: int  # What the schedules take an epoch to be.
    taken: int  # How often they have been stepped.

    def catch_up(self, epoch: int, left: int, length: int) -> int:
        """How often to step the schedules, with ``left`` of the epoch's ``length`` steps to go."""
        # Rounded up, so that the schedules end an epoch with its last step and not before.
        scheduled_left = math.ceil(left * self.epoch_steps / length)
        due = (epoch + 1) * self.epoch_steps - scheduled_left
        behind = max(0, due - self.taken)
        self.taken += behind
        return behind


def pace_schedules(patches: Patches, runner: Runner, pace: Pace) -> None:
    length = len(runner.train_dataloader)

    def around(step: Callable, runner: Runner, batch_idx: int, **kwargs: object) -> None:
        left = max(0, length - batch_idx - 1)
        for _ in range(pace.catch_up(runner.epoch, left, length)):
            step(runner, batch_idx=batch_idx, **kwargs)

    for hook in runner.hooks:
        if isinstance(hook, ParamSchedulerHook):
            patches.wrap(hook, 'after_train_iter', around)
