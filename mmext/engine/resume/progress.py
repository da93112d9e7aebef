"""How far a loop and its schedules have come, as ``checkpoint['mmext']`` stores it."""

import math
from dataclasses import asdict, dataclass

from mmengine.hooks import ParamSchedulerHook
from mmengine.runner import Runner

from mmext.core.errors import check_format
from mmext.core.protocols import Batch
from mmext.data.position import Position, Segment, Sharding

KEY = 'mmext'
FORMAT = 1


@dataclass
class Pace:
    """Keeps schedules that count steps in time with the epochs, once an epoch's length has changed.

    Such a schedule was laid out for the first job's epochs, and a resume restores it as it was.
    Rewriting it would take knowledge of every scheduler. It is stepped more or less often instead.
    """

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


class PacedSchedulerHook(ParamSchedulerHook):
    pace: Pace | None = None

    def after_train_iter(self, runner: Runner, batch_idx: int, **kwargs: object) -> None:
        times = 1
        if self.pace:
            length = runner.train_loop.tracker.progress.epoch_steps
            times = self.pace.catch_up(runner.epoch, max(0, length - batch_idx - 1), length)
        for _ in range(times):
            super().after_train_iter(runner, batch_idx=batch_idx, **kwargs)


@dataclass
class Progress:
    position: Position
    by_epoch: bool
    epoch_steps: int  # The len() of the dataloader.
    steps: int = 0  # Trained so far.
    epochs: int = 0  # Ended so far, by the epoch loop.
    validated: bool = False  # Since the last step.
    last_batch: Batch | None = None  # Shows on resume whether the order has really come back.
    pace: Pace | None = None

    @property
    def epoch_ended(self) -> bool:
        """Whether the position's epoch is over, its hooks included."""
        return self.epochs > self.position.epoch

    @property
    def moment(self) -> tuple[int, int, bool]:
        """Differs between any two points of a run at which a checkpoint would."""
        return self.steps, self.epochs, self.validated

    def as_record(self) -> dict:
        """In built-in types, so that the checkpoint loads where mmext is not installed."""
        record = dict(format=FORMAT, **asdict(self))
        segments = [
            dict(segment.sharding._asdict(), steps=segment.steps)
            for segment in self.position.segments
        ]
        record['position'] = dict(seed=self.position.seed, epoch=self.position.epoch, legs=segments)
        return record

    @classmethod
    def from_record(cls, record: dict) -> 'Progress':
        check_format(record['format'], FORMAT, "the checkpoint's position")
        stored, pace = record['position'], record['pace']
        segments = tuple(
            Segment(
                Sharding(segment['world_size'], segment['batch_size'], segment['machines']),
                segment['steps'],
            )
            for segment in stored['legs']
        )
        plain = ('by_epoch', 'epoch_steps', 'steps', 'epochs', 'validated', 'last_batch')
        return cls(
            Position(stored['seed'], stored['epoch'], segments),
            pace=pace and Pace(**pace),
            **{name: record[name] for name in plain},
        )
