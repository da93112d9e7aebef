"""Keeps the last healthy checkpoint, and takes training back to it after a divergence."""

import copy
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import fmean
from tempfile import NamedTemporaryFile

from mmengine.hooks import IterTimerHook
from mmengine.runner import Runner

from mmext.compat.runners import (
    accumulation_of,
    as_on_rank_0,
    done_on_rank_0,
    optim_wrappers,
    trained_weights,
)
from mmext.compat.safe_loading import read_checkpoint, trusting
from mmext.compat.torch_internals import norms
from mmext.core.errors import DeliberateError, error_line, is_lost_contact
from mmext.core.protocols import DataBatch
from mmext.engine.checkpoint.checkpoint_hook import checkpoint_hooks
from mmext.engine.checkpoint.saver import Saver, save_between_steps
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .divergence import LossWatch
from .policy import Diverged
from .trial import trial_loss

START = '.start.{}'  # In the work folder: where a run began, until it has a healthy checkpoint.
_PROOF = 5  # Steps. An update shows what it has done only in the losses that follow it.
# Steps. Weights may rightly grow a lot in the course of training, but not this fast.
_WEIGHING = 20
_WITNESSES = 3  # Batches.
_WORSE = 1.5  # Times the healthy checkpoint's loss on the same batches.


@dataclass
class KnownCheckpoint:
    name: str  # Its path if it lies outside the job's folders.
    step: int
    loss: float  # At that time, or 0.

    @property
    def is_own(self) -> bool:
        return os.sep not in self.name


@dataclass
class Health:
    """What a checkpoint stores of all this."""

    watch: LossWatch = field(default_factory=LossWatch)
    healthy: KnownCheckpoint | None = None
    on_trial: KnownCheckpoint | None = None  # The next healthy one, if the loss stays in order.
    left_out: list[tuple[int, int]] = field(default_factory=list)  # First and last steps.
    rollbacks: int = 0
    sizes: list[float] = field(default_factory=list)  # Of the weights, at the last two weighings.
    overdue: list[str] = field(default_factory=list)  # Spared, and past max_keep_ckpts.

    @classmethod
    def from_record(cls, record: dict | None) -> 'Health':
        if not record:
            return cls()
        parts: dict = {
            k: record[k] and KnownCheckpoint(**record[k]) for k in ('healthy', 'on_trial')
        }
        parts['watch'] = LossWatch(**record['watch'])
        return cls(**{**record, **parts})


class Rollback:
    """Every rank makes the same calls of it."""

    def __init__(
        self, runner: Runner, saver: Saver, recorder: Recorder, record: dict | None
    ) -> None:
        self._runner, self._saver, self._recorder = runner, saver, recorder
        self._health, self._most = Health.from_record(record), runner.resilience.max_rollbacks
        self._wrappers = optim_wrappers(runner.optim_wrapper)
        # The losses of a GAN, which has several optimizers, rise and fall as a matter of course.
        self._is_watching = self._most is not None and len(self._wrappers) == 1
        self._newest: KnownCheckpoint | None = None
        self._witnesses: deque[tuple[list[DataBatch], float]] = deque(maxlen=_WITNESSES)
        self._copies: list[DataBatch] = []
        # The loss is too high for a healthy checkpoint, but has not exploded.
        self._is_puzzled = False
        self._counted = runner.iter  # The latest step that was not left out.
        saver.on_save = self._note_checkpoint

    def as_record(self) -> dict:
        checkpoints = self._runner.checkpoints
        going = checkpoints.overdue.union(*(hook.going for hook in checkpoint_hooks(self._runner)))
        return asdict(self._health) | dict(overdue=sorted(going & checkpoints.spared))

    def leaves_out(self, step: int) -> bool:
        return any(first <= step <= last for first, last in self._health.left_out)

    # The healthy checkpoint

    def begin(self, resumed: str | None) -> None:
        """Once the run has claimed its folders."""
        runner, health = self._runner, self._health
        if not self._is_watching:
            health.healthy = health.on_trial = None
            return
        source = resumed if resumed and runner.iter == runner.first_step else None
        wanted = [health.healthy, health.on_trial, source and self._known(source)]
        healthy, on_trial, own = done_on_rank_0(lambda: [self._if_present(k) for k in wanted])
        healthy = healthy or own or self._save_start()
        health.healthy, health.on_trial = healthy, on_trial or (own if own != healthy else None)
        self._newest, health.sizes = own, health.sizes or [self._weights_size()]
        runner.checkpoints.overdue = set(health.overdue)
        self._spare()

    def _known(self, path: str) -> KnownCheckpoint:
        name = (
            os.path.basename(path)
            if self._runner.checkpoints.folder_with(path)
            else os.path.abspath(path)
        )
        # Within a step's hooks, the runner has not yet counted it.
        step = self._runner.train_loop.tracker.progress.steps
        return KnownCheckpoint(name, step, self._health.watch.level)

    def _if_present(self, known: KnownCheckpoint | str | None) -> KnownCheckpoint | None:
        return known if isinstance(known, KnownCheckpoint) and self._path_of(known) else None

    def _path_of(self, known: KnownCheckpoint) -> str | None:
        checkpoints = self._runner.checkpoints
        own = (f.path(known.name) for f in checkpoints.own if known.name in checkpoints.names_in(f))
        return next(own, known.name if os.path.isfile(known.name) else None)

    def _save_start(self) -> KnownCheckpoint | None:
        runner, name = self._runner, START.format(self._runner.timestamp)
        try:
            save_between_steps(runner, runner.work_dir, name)
        except Exception as error:  # A user's hook may count on a step before any checkpoint.
            if is_lost_contact(error):
                raise
            runner.logger.warning(f'No rollback can come before a checkpoint: {error_line(error)}')
            name = ''
        return KnownCheckpoint(name, runner.iter, 0) if (name := as_on_rank_0(name)) else None

    def _note_checkpoint(self, path: str) -> None:
        if self._is_watching:
            health, self._newest = self._health, self._known(path)
            self._is_puzzled = health.on_trial is not None and health.watch.is_high
            health.on_trial = health.on_trial or self._newest
            self._spare()

    def _promote(self) -> None:
        health = self._health
        is_newer = self._newest and health.on_trial and self._newest.step > health.on_trial.step
        health.healthy, health.on_trial = health.on_trial, self._newest if is_newer else None
        self._spare()

    def _spare(self) -> None:
        """Keep the two checkpoints that a rollback may need, and let go of those before them."""
        runner, checkpoints = self._runner, self._runner.checkpoints
        needed = {known.name for known in (self._health.healthy, self._health.on_trial) if known}
        checkpoints.spare(needed)
        for start in Path(runner.work_dir).glob(START.format('*')) if runner.rank == 0 else ():
            checkpoints.remove(checkpoints.work, start.name)

    def _weights_size(self) -> float:
        trained = (p.detach() for p in self._runner.model.parameters() if p.requires_grad)
        return float(sum(norms(list(trained), 2)))

    # Noticing a divergence

    def before_step(self, batches: list[DataBatch]) -> None:
        """A model may change its batch, so one that may be needed as evidence is copied."""
        is_needed = self._health.watch.onset or self._is_puzzled
        self._copies = copy.deepcopy(batches) if is_needed else []

    def add_step(self, loss: float, gradient: float) -> None:
        """For a step that counts, before a hook can save it."""
        # If it raises a suspicion, that begins with any steps before it that were not finite.
        since, self._counted = self._counted + 1, self._runner.iter + 1
        if self._is_watching:
            rate = float(self._wrappers[0].param_groups[0]['lr'])
            self._health.watch.add(since, loss, gradient, rate)
        if self._copies:
            self._witnesses.append((self._copies, loss))

    def after_step(self) -> None:
        """Raises ``Diverged``."""
        health, step = self._health, self._runner.iter
        # A step that was left out proves nothing.
        if not self._is_watching or step != self._counted:
            return
        accumulation = accumulation_of(self._wrappers[0])
        if health.watch.is_due(accumulation):
            self._judge()
        elif self._is_puzzled and len(self._witnesses) == _WITNESSES and not health.watch.onset:
            self._is_puzzled, (now, then) = False, self._compare()
            if then is not None and now <= _WORSE * then:
                health.watch.start = health.watch.level
        if step % _WEIGHING == 0 and not health.watch.onset:
            health.sizes = [*health.sizes[-1:], self._weights_size()]
        is_proven = health.on_trial and step >= health.on_trial.step + _PROOF + accumulation - 1
        if is_proven and health.watch.is_healthy:
            self._promote()

    def _have_weights_grown(self, times: float = 2) -> bool:
        """Of late. The last weighing may have come after the update that did it."""
        sizes = self._health.sizes
        return self.is_possible and bool(sizes) and not self._weights_size() <= times * sizes[0]

    def blames_weights(self) -> bool:
        """For steps that are not finite, one after another: whether the weights have run away."""
        return self.is_possible and bool(self._health.watch.onset or self._have_weights_grown())

    def check_after_error(self) -> None:
        """Weights that have run away can make a model raise before any loss shows it."""
        if self._have_weights_grown(10):
            self._counted = self._runner.iter
            raise Diverged(
                f'An error has come after step {self._counted}, and the weights have run away'
            )

    def finish(self, last_batches: list[DataBatch]) -> None:
        """Training has ended, and no later loss will show what the last updates did."""
        health, watch = self._health, self._health.watch
        if health.healthy and last_batches and watch.losses and self.blames_weights():
            now, then = (
                trial_loss(self._runner, last_batches, w) for w in (None, self._healthy_weights())
            )
            if now and then:
                loss = math.inf if now.spoilt > 2 * then.spoilt else now.loss
                self._witnesses = self._witnesses or deque([(last_batches, loss)])
                # One batch can show an explosion, but not a collapse: it may have no object.
                for _ in range(_PROOF if loss > watch.usual and len(watch.since) < _PROOF else 0):
                    watch.add(self._counted + 1, loss, 0, watch.rates[-1])
            if watch.onset:
                self._judge()
        health.healthy = health.on_trial = None
        self._spare()

    def _healthy_weights(self) -> dict:
        assert self._health.healthy
        with self._local_copy(self._health.healthy) as file:
            return trained_weights(read_checkpoint(file, is_own=self._health.healthy.is_own))

    def _compare(self) -> tuple[float, float | None]:
        """The loss on the latest batches, and the healthy checkpoint's if that can be found."""
        witnesses, self._witnesses = self._witnesses, deque(maxlen=_WITNESSES)
        weights = self._healthy_weights()
        trials = [trial_loss(self._runner, batches, weights) for batches, _ in witnesses]
        then = fmean(trial.loss for trial in trials if trial) if all(trials) else None
        return fmean(loss for _, loss in witnesses), then

    def _judge(self) -> None:
        """The weights are to blame if those of the healthy checkpoint do otherwise on the same batches."""
        watch, healthy = self._health.watch, self._health.healthy
        has_collapsed = watch.has_collapsed() and self._have_weights_grown(1.25)
        if not (healthy and self._witnesses and (has_collapsed or watch.seems_diverged())):
            self._witnesses.clear()
            return watch.acquit(has_other_data=watch.has_collapsed())
        now, then = self._compare()
        if then is None:
            is_guilty = watch.has_exploded()
        elif has_collapsed:
            is_guilty = then > 100 * abs(now)
        else:
            # An explosion can also undo all that was learned, and leave a loss like that of the start.
            has_forgotten = then < _WORSE * min(now, healthy.loss or watch.start)
            is_guilty = has_forgotten or not now <= _WORSE * then
        if not is_guilty:
            return watch.acquit(has_other_data=True)
        where = (
            f', on batches where the weights of step {healthy.step} have {then:.3g}' if then else ''
        )
        raise Diverged(
            f'From step {watch.onset} on, the loss {"collapsed" if has_collapsed else "rose"} from '
            f'about {watch.usual:.3g} to {now:.3g}{where}'
        )

    @contextmanager
    def _local_copy(self, known: KnownCheckpoint) -> Iterator[str]:
        """The machines need not share a disk."""

        def read() -> bytes:
            if not (path := self._path_of(known)):
                raise DeliberateError(
                    f'{known.name}, the last healthy checkpoint, has been removed'
                )
            return runner.storage.call(lambda: runner.checkpoints.fetch(path).read_bytes(), path)

        runner = self._runner
        with NamedTemporaryFile(dir=runner.work_dir, prefix='.') as file:
            file.write(done_on_rank_0(read))
            file.flush()
            yield file.name

    # Going back

    @property
    def is_possible(self) -> bool:
        return self._health.healthy is not None

    @contextmanager
    def going_back(self, cause: str) -> Iterator[None]:
        """Resumes the healthy checkpoint. The block takes the loop there, and then this saves."""
        runner, health, began = self._runner, self._health, time.monotonic()
        assert health.healthy and self._most is not None
        target = health.healthy
        onset, is_last_straw = (
            health.watch.onset or self._counted + 1,
            health.rollbacks >= self._most,
        )
        with self._local_copy(target) as file, trusting(target.is_own):
            record = _resume_within_a_run(runner, file, target.name)
        yield

        watch = Health.from_record(record.get('health')).watch
        # The gradient that did it may be that of any batch of the update before.
        first = max(target.step + 1, onset - accumulation_of(self._wrappers[0]))
        trigger = health.watch.trigger if health.watch.onset else onset
        steps = first, max(first, min(trigger + 2 * 4**health.rollbacks, runner.max_iters))
        left_out = health.left_out + [steps] * (not is_last_straw)
        # The way on after a stop is an edit to the config, which gets its own rollbacks.
        self._health = Health(
            watch, target, None, left_out, (health.rollbacks + 1) * (not is_last_straw)
        )
        self._witnesses.clear()
        self._health.sizes, self._counted = [self._weights_size()], runner.iter
        for hook in checkpoint_hooks(runner):
            hook.forget_after(runner)
        path = self._saver.write()
        self._promote()
        self._saver.set_later_aside()
        self._saver.wait()

        if is_last_straw:
            outcome = (
                f'That is once more than resilience.max_rollbacks={self._most}, so the job stops at '
                f'step {target.step}, in {path}. Lower optim_wrapper.optimizer.lr to a third or set '
                'optim_wrapper.clip_grad, and go on with --resume.'
            )
        else:
            outcome = (
                f'Training goes back to step {target.step}, and leaves out steps {steps[0]} to '
                f'{steps[1]}. If this recurs, lower the learning rate or set clip_grad.'
            )
        if runner.rank == 0:
            finding, seconds = (
                Finding('diverged', 0, f'{cause}. {outcome}'),
                time.monotonic() - began,
            )
            self._recorder.alarm(finding, step=onset, seconds=seconds, back_to=target.step)
        if is_last_straw:
            raise DeliberateError(f'Training has diverged. {cause}. {outcome}')


def _resume_within_a_run(runner: Runner, file: str, name: str) -> dict:
    """Returns the checkpoint's record of its position."""
    hub, first_step = runner.message_hub, runner.first_step
    # The best checkpoint so far keeps its score, wherever training goes on from.
    best = {key: value for key, value in hub.runtime_info.items() if key.startswith('best_')}
    hub.log_scalars.clear()  # Or the log's means would go on with the losses that are undone.
    for wrapper in optim_wrappers(runner.optim_wrapper):
        wrapper.zero_grad()
    runner.resume(file)
    hub.update_info_dict(best)
    runner.first_step, runner.train_loop.tracker.source = min(first_step, runner.iter), name
    runner.optim_wrapper.initialize_count_status(runner.model, runner.iter, runner.max_iters)
    for hook in runner.hooks:
        if isinstance(hook, IterTimerHook):  # It divides by the steps since the run began.
            hook.start_iter, hook.time_sec_tot = runner.iter, 0
    return runner.train_loop.tracker.loaded.record or {}
