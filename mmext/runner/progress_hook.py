"""Carries a loop's progress into checkpoints and back out of them."""

from collections.abc import Callable
from dataclasses import dataclass

from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.upstream.loops import mute_lost_gradient_warning

from .options import HasResilience
from .progress import KEY, Progress
from .rank_state import RankState

_PARTS = dict(
    state_dict='weights', optimizer='optimizer', param_schedulers='schedules', ema_state_dict='EMA'
)


@dataclass(frozen=True)
class Loaded:
    """What is kept of a checkpoint until the loop starts."""

    record: dict | None = None
    parts: tuple[str, ...] = ()  # For the log: those that MMEngine restores.


class ProgressHook(Hook):
    """Each resumable loop adds this hook to its runner, and sets the first two attributes."""

    # Before any hook that may save a checkpoint.
    priority = 'HIGHEST'

    progress: Progress
    count_step: Callable[[], None]

    def __init__(self) -> None:
        self.loaded = Loaded()
        self.source = 'the checkpoint'
        self.rank_states: list[RankState] | None = None  # For the checkpoint that is being saved.

    def after_train_iter(self, runner: Runner, **_: object) -> None:
        self.count_step()

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        self.progress.validated = True

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        checkpoint[KEY] = dict(self.progress.as_record(), ranks=self.rank_states)

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        record = checkpoint.get(KEY)
        self.loaded = Loaded(record, tuple(_PARTS[key] for key in _PARTS if key in checkpoint))
        if record and record.get('ranks') and isinstance(runner, HasResilience):
            mute_lost_gradient_warning(runner)
