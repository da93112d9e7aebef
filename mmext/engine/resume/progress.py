"""How far a loop has come, as ``checkpoint['mmext']`` stores it. See docs/records.md."""

from dataclasses import asdict, dataclass

from mmext.core.errors import check_format
from mmext.core.protocols import Batch
from mmext.data.position import Leg, Position, Split

from .pacing import Pace

KEY = 'mmext'
FORMAT = 1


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
        legs = [dict(leg.split._asdict(), steps=leg.steps) for leg in self.position.legs]
        record['position'] = dict(seed=self.position.seed, epoch=self.position.epoch, legs=legs)
        return record

    @classmethod
    def from_record(cls, record: dict) -> 'Progress':
        check_format(record['format'], FORMAT, "the checkpoint's position")
        stored, pace = record['position'], record['pace']
        legs = tuple(
            Leg(Split(leg['world_size'], leg['batch_size'], leg['machines']), leg['steps'])
            for leg in stored['legs']
        )
        plain = ('by_epoch', 'epoch_steps', 'steps', 'epochs', 'validated', 'last_batch')
        return cls(
            Position(stored['seed'], stored['epoch'], legs),
            pace=pace and Pace(**pace),
            **{name: record[name] for name in plain},
        )
