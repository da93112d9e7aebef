"""Repeats a step that has run out of memory, and reports that. Validation goes image by image."""

import gc
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from operator import itemgetter

import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmext.compat.patches import Patches
from mmext.compat.runners import Mode, built_loops
from mmext.compat.torch_internals import release_frames
from mmext.core.errors import CannotRepeat, causes, error_line, is_lost_contact
from mmext.core.nested import columns, map_columns
from mmext.core.protocols import DataBatch
from mmext.engine.recovery.policy import Rung, rung_for
from mmext.engine.recovery.snapshot import ModelParts, Snapshot
from mmext.monitor.findings.out_of_memory import (
    Evidence,
    Recovery,
    explain_recoveries,
    gather_evidence,
)
from mmext.monitor.hooks.oom_report_hook import OOMReportHook
from mmext.monitor.probes import device
from mmext.monitor.probes.batch import describe_batch, size_divisor
from mmext.monitor.probes.oom_errors import is_out_of_memory
from mmext.monitor.records.recorder import Recorder

from .collective_record import CollectiveRecord

# A job in which every step fails must not flood its log and its report.
_REPORTED_SINGLY, _THEN_TOGETHER = 10, 100
Outputs = dict | Sequence  # A training step's losses, or the predictions.
ModelStep = Callable[[DataBatch], Outputs]
Cure = Callable[[ModelStep, DataBatch, float], Outputs]  # The number is when the step began.


class RecoveryReports:
    def __init__(self, runner: Runner, patches: Patches, recorder: Recorder) -> None:
        self._runner, self._recorder = runner, recorder
        self._unreported: list[Recovery] = []
        self._counts: Counter = Counter()  # By mode.
        patches.callback(self._report)

    def evidence(self, mode: str, batch: DataBatch, error: BaseException) -> Evidence:
        if hook := self._report_hook():  # It also knows the usual batch.
            return hook.evidence(mode, error)
        described = describe_batch(batch, size_divisor(self._runner.model))
        return gather_evidence(self._runner, mode, described, error, device.find_probe())

    def add(self, evidence: Evidence, seconds: float) -> None:
        mode = evidence.mode
        if self._unreported and self._unreported[0].evidence.mode != mode:
            self._report()
        self._counts[mode] += 1
        step = self._runner.iter + (mode == 'train') if 'train' in built_loops(self._runner) else 0
        self._unreported.append(Recovery(evidence, step, seconds, self._counts[mode]))
        if self._counts[mode] <= _REPORTED_SINGLY or len(self._unreported) == _THEN_TOGETHER:
            self._report()

    def explain_failure(self, words: str) -> None:
        if hook := self._report_hook():
            hook.retry_outcome = words
        else:
            self._runner.logger.error(f'The retry of the step that ran out of memory: {words}.')

    def _report_hook(self) -> OOMReportHook | None:
        hooks = (hook for hook in self._runner.hooks if isinstance(hook, OOMReportHook))
        return next((hook for hook in hooks if hook.active), None)

    def _report(self) -> None:
        if recoveries := self._unreported:
            self._unreported = []
            finding, details, files = explain_recoveries(self._runner.rank, recoveries)
            seconds = sum(recovery.seconds for recovery in recoveries)
            step = recoveries[-1].step
            self._recorder.alarm(finding, details, files=files, seconds=seconds, step=step)


RetryParts = tuple[CollectiveRecord, RecoveryReports]


def build_retry_parts(runner: Runner, patches: Patches, recorder: Recorder) -> RetryParts:
    """What the retries of one run share, in training and in its validations."""
    return CollectiveRecord(patches), RecoveryReports(runner, patches, recorder)


class Retry(ABC):
    """Repeats the model's step, and not the hooks around it. The other ranks only wait."""

    def __init__(
        self, runner: Runner, mode: Mode, collectives: CollectiveRecord, recoveries: RecoveryReports
    ) -> None:
        self._runner, self._mode = runner, mode
        self._collectives, self._recoveries = collectives, recoveries
        self._parts = ModelParts(runner.model)
        self._usual_seconds = 0.0

    @abstractmethod
    def _start(self, before: Snapshot) -> None:
        """The first attempt is about to begin."""

    def obstacle(self, error: Exception) -> str | None:
        """Why the attempt that has just failed cannot be repeated."""
        if is_lost_contact(error):  # NCCL allocates for itself, and is of no use after an error.
            return 'it failed within a collective'
        return self._collectives.obstacle()

    def undo(self, before: Snapshot) -> None:
        """Put back what the failed attempt has changed, and let go of its tensors."""
        before.restore()

    @abstractmethod
    def _repeat(self, model_step: ModelStep, batch: DataBatch) -> Outputs:
        """The step with less on the device. Raises CannotRepeat rather than go wrong."""

    def _ddps_collectives(self) -> int:
        """How many the failed attempt has had DDP issue, which a repeat leaves out."""
        return 0

    def _refuse_unrecorded(self) -> None:
        """A repeat would issue such a collective again, and the ranks would wait for ever."""
        if (count := self._collectives.unrecorded()) and count != self._ddps_collectives():
            raise CannotRepeat('the step calls a collective that mmext cannot record')

    def run(self, step: Callable, batch: DataBatch, *args: object, **kwargs: object) -> Outputs:
        """``step(batch, ...)``, and once more if that fails in a way that a repeat can cure."""

        def model_step(batch: DataBatch) -> Outputs:
            return step(batch, *args, **kwargs)

        began, before = time.perf_counter(), Snapshot(self._parts, batch)
        self._start(before)
        try:
            try:
                outputs = model_step(batch)
            except Exception as error:
                if not (cure := self._cure_for(error, before, batch)):
                    raise
                failure = error
            else:
                self._usual_seconds = time.perf_counter() - began
                return outputs
            self._free_memory(failure, before)
            return cure(model_step, batch, began)
        finally:
            self._collectives.stop()

    def _cure_for(self, error: Exception, before: Snapshot, batch: DataBatch) -> Cure | None:
        is_wanted = self._runner.resilience.on_oom == 'retry' and is_out_of_memory(error)
        if not is_wanted or rung_for(error) is not Rung.TRY_AGAIN or self._gives_up(error, before):
            return None
        evidence = self._recoveries.evidence(self._mode, batch, error)

        def with_less_memory(model_step: ModelStep, batch: DataBatch, began: float) -> Outputs:
            outputs = self._or_raise(error, partial(self._repeat, model_step, batch))
            seconds = time.perf_counter() - began - self._usual_seconds
            self._recoveries.add(evidence, max(0, seconds))
            return outputs

        return with_less_memory

    def _gives_up(self, error: Exception, before: Snapshot) -> bool:
        if obstacle := self.obstacle(error) or before.obstacle():
            self._recoveries.explain_failure(f'not tried, since {obstacle}')
        return obstacle is not None

    def _free_memory(self, failure: BaseException, before: Snapshot) -> None:
        for cause in causes(failure):
            release_frames(cause)
        self.undo(before)
        gc.collect()
        torch.cuda.empty_cache()  # cuDNN and cuBLAS cannot use what the allocator has cached.

    def _or_raise(self, failure: Exception, repeat: Callable[[], Outputs]) -> Outputs:
        try:
            return repeat()
        except Exception as error:
            if rung_for(error) in (Rung.STOP, Rung.ROLL_BACK) or is_lost_contact(error):
                raise
            if is_out_of_memory(error):
                self._recoveries.explain_failure('it ran out of memory too')
                raise
            reason = error if isinstance(error, CannotRepeat) else f'it raised {error_line(error)}'
            self._recoveries.explain_failure(f'given up, since {reason}')
            raise failure from error


class EvaluationRetry(Retry):
    def _start(self, before: Snapshot) -> None:
        self._collectives.watch()

    def _repeat(self, model_step: ModelStep, batch: DataBatch) -> list:
        self._collectives.forbid()
        sizes = {len(column) for column in columns(batch)}
        if len(sizes) != 1:
            raise CannotRepeat('the batch cannot be cut into its images')
        outputs = []
        for index in range(sizes.pop()):
            self._refuse_unrecorded()
            outputs.append(
                _on_host(model_step(map_columns(batch, itemgetter(slice(index, index + 1)))))
            )
        return outputs


def _on_host(outputs: object) -> object:
    """An image's prediction, whose masks would otherwise take the next image's memory."""
    if not isinstance(outputs, list | tuple) or len(outputs) != 1:
        raise CannotRepeat('the model does not return just one prediction for an image')
    return outputs[0].cpu() if isinstance(outputs[0], BaseDataElement) else outputs[0]
