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
from tempfile import NamedTemporaryFile

import torch
from mmengine.dist import all_reduce
from mmengine.hooks import IterTimerHook
from mmengine.runner import Runner

from mmext.compat.runners import (
    accumulation_of,
    as_on_rank_0,
    bare_model,
    done_on_rank_0,
    optim_wrappers,
    trained_weights,
    training_loss,
)
from mmext.compat.safe_loading import read_checkpoint, trusting
from mmext.compat.torch_internals import norms
from mmext.core.errors import DeliberateError, error_line, is_lost_contact
from mmext.core.protocols import DataBatch
from mmext.engine.checkpoint.checkpoint_hook import checkpoint_hooks
from mmext.engine.checkpoint.saver import Saver, save_between_steps
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .backups import BufferBackup
from .defusing import WithoutNaN
from .divergence import LossWatch
from .policy import Diverged
from .snapshot import ModelParts, Snapshot

START = '.start.{}'  # In the work folder: where a run began, until it has a healthy checkpoint.
_PROOF = 5  # Steps. An update shows what it has done only in the losses that follow it.
_WITNESSES = 3  # Batches.
_WORSE = 1.5  # Times the healthy checkpoint's loss on the same batches.


@dataclass
class KnownCheckpoint:
    name: str  # Its path if it lies outside the job's folders.
    step: int
    loss: float  # At that time, or 0.
    size: float  # The sum of its parameters' norms.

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

    @classmethod
    def from_record(cls, record: dict | None) -> 'Health':
        if not record:
            return cls()
        known: dict = {
            k: record[k] and KnownCheckpoint(**record[k]) for k in ('healthy', 'on_trial')
        }
        return cls(
            LossWatch(**record['watch']),
            **known,
            left_out=record['left_out'],
            rollbacks=record['rollbacks'],
        )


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
        self._counted = runner.iter  # The latest step that was not left out.
        saver.on_save = self._note_checkpoint

    def as_record(self) -> dict:
        return asdict(self._health)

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
        self._newest = own
        self._spare()

    def _known(self, path: str) -> KnownCheckpoint:
        name = (
            os.path.basename(path)
            if self._runner.checkpoints.folder_with(path)
            else os.path.abspath(path)
        )
        # Within a step's hooks, the runner has not yet counted it.
        step = self._runner.train_loop.tracker.progress.steps
        return KnownCheckpoint(name, step, self._health.watch.level, self._weights_size())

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
        except (OSError, TypeError) as error:
            runner.logger.warning(f'No rollback can come before a checkpoint: {error_line(error)}')
            name = ''
        return (
            KnownCheckpoint(name, runner.iter, 0, self._weights_size())
            if (name := as_on_rank_0(name))
            else None
        )

    def _note_checkpoint(self, path: str) -> None:
        if self._is_watching:
            health, self._newest = self._health, self._known(path)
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
        released, checkpoints.spared = checkpoints.spared - needed, needed
        for name in released:
            self._saver.remove_if_old(name)
        for start in Path(runner.work_dir).glob(START.format('*')) if runner.rank == 0 else ():
            checkpoints.remove(checkpoints.work, start.name)

    def _weights_size(self) -> float:
        trained = (p.detach() for p in self._runner.model.parameters() if p.requires_grad)
        return float(sum(norms(list(trained), 2)))

    # Noticing a divergence

    def before_step(self, batches: list[DataBatch]) -> None:
        """A model may change its batch, so one that may be needed as evidence is copied."""
        self._copies = copy.deepcopy(batches) if self._health.watch.onset else []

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
        if (
            not self._is_watching or step != self._counted
        ):  # A step that was left out proves nothing.
            return
        accumulation = accumulation_of(self._wrappers[0])
        if health.watch.is_due(accumulation):
            self._judge()
        is_proven = health.on_trial and step >= health.on_trial.step + _PROOF + accumulation - 1
        if is_proven and health.watch.is_healthy:
            self._promote()

    def _have_weights_grown(self, times: float = 2) -> bool:
        healthy = self._health.healthy
        return healthy is not None and not self._weights_size() <= times * healthy.size

    def blames_weights(self) -> bool:
        """For steps that are not finite, one after another: whether the weights have run away."""
        return self.is_possible and bool(self._health.watch.onset or self._have_weights_grown())

    def check_after_error(self) -> None:
        """Weights that have run away can make a model raise before any loss shows it."""
        if self._have_weights_grown():
            self._counted = self._runner.iter
            raise Diverged(
                f'An error has come after step {self._counted}, and the weights have run away'
            )

    def finish(self, last_batches: list[DataBatch]) -> None:
        """Training has ended, and no later loss will show what the last updates did."""
        health, watch = self._health, self._health.watch
        if health.healthy and last_batches and watch.losses and self.blames_weights():
            now, spoilt = self._loss_on(last_batches)
            if spoilt > 2 * self._loss_on(last_batches, self._healthy_weights())[1]:
                now = math.inf
            self._witnesses = deque([(last_batches, now)], _WITNESSES)
            for _ in range(_PROOF if len(watch.since) < _PROOF else 1):
                watch.add(self._counted + 1, now, 0, watch.rates[-1])
            if watch.onset:
                self._judge()
        health.healthy = health.on_trial = None
        self._spare()

    def _healthy_weights(self) -> dict:
        assert self._health.healthy
        with self._local_copy(self._health.healthy) as file:
            return trained_weights(read_checkpoint(file, is_own=self._health.healthy.is_own))

    def _judge(self) -> None:
        """The weights are to blame if those of the healthy checkpoint do better on the same batches."""
        watch, healthy = self._health.watch, self._health.healthy
        witnesses, self._witnesses = self._witnesses, deque(maxlen=_WITNESSES)
        if watch.has_collapsed() and self._have_weights_grown(1.25):
            raise Diverged(
                f'From step {watch.onset} on, the weights grew and the loss collapsed from about '
                f'{watch.usual:.3g} to {watch.level:.3g}'
            )
        if not (watch.seems_diverged() and healthy and witnesses):
            return watch.acquit(has_other_data=watch.has_collapsed())
        now = sum(loss for _, loss in witnesses) / len(witnesses)
        weights = self._healthy_weights()
        then = sum(self._loss_on(batches, weights)[0] for batches, _ in witnesses) / len(witnesses)
        # An explosion can also undo all that was learned, and leave a loss like that of the start.
        has_forgotten = then < _WORSE * min(now, healthy.loss or watch.start)
        if not now <= _WORSE * then or has_forgotten:
            raise Diverged(
                f'From step {watch.onset} on, the loss rose from about {watch.usual:.3g} to '
                f'{now:.3g}, on batches where the weights of step {healthy.step} have {then:.3g}'
            )
        return watch.acquit(has_other_data=True)

    def _loss_on(self, batches: list[DataBatch], weights: dict | None = None) -> list[float]:
        """The loss, and how many operators gave a number that is not finite, as means over the ranks.

        It leaves no trace in the model or the random generators.
        """
        model, buffers = bare_model(self._runner), BufferBackup(self._runner.model)
        batches = copy.deepcopy(batches)
        before, tensors = Snapshot(ModelParts(model), None), model.state_dict()
        others = {n: t for n, t in (weights or {}).items() if torch.is_tensor(tensors.get(n))}
        own = {name: tensors[name].to('cpu', copy=True) for name in others}
        defuser = WithoutNaN(tames_layers=False)
        buffers.keep()
        model.train()
        try:
            with torch.no_grad(), self._wrappers[0].optim_context(model):
                for name, tensor in others.items():
                    tensors[name].copy_(tensor)
                with defuser:
                    loss = sum(training_loss(model, batch) for batch in batches) / len(batches)
        except Exception as error:
            if is_lost_contact(error):
                raise
            # Its train_step is of its own kind, so the rise of the loss has to be evidence enough.
            loss = torch.zeros(())
        finally:
            for name, tensor in own.items():
                tensors[name].copy_(tensor)
            buffers.restore()
            before.restore()
        all_reduce(means := torch.tensor([float(loss), defuser.replacements]), 'mean')
        return means.tolist()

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
        self._counted = runner.iter
        for hook in checkpoint_hooks(runner):
            hook.forget_after(runner)
        path = self._saver.write()
        self._promote()
        self._saver.remove_later()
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
