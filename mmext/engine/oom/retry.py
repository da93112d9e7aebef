"""Repeats a step that has run out of memory: in validation and test, one image at a time."""

import gc
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import torch
from mmengine.runner import Runner
from mmengine.structures import BaseDataElement

from mmext.compat.runners import Mode
from mmext.core.errors import CannotRepeat, DeliberateError, error_line, is_lost_contact
from mmext.monitor.probes.oom_errors import is_out_of_memory

from .collective_record import CollectiveRecord
from .recoveries import RecoveryReports
from .snapshot import ModelParts, Snapshot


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
    def _start(self) -> None:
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
    def _repeat(self, model_step: Callable[[object], object], batch: object) -> object:
        """The step with less on the device. Raises CannotRepeat rather than go wrong."""

    def _ddps_collectives(self) -> int:
        """How many the failed attempt has had DDP issue, which a repeat leaves out."""
        return 0

    def _refuse_unrecorded(self) -> None:
        """A repeat would issue such a collective again, and the ranks would wait for ever."""
        if (count := self._collectives.unrecorded()) and count != self._ddps_collectives():
            raise CannotRepeat('the step calls a collective that mmext cannot record')

    def run(self, step: Callable, batch: object, *args: object, **kwargs: object) -> object:
        """``step(batch, ...)``, and once more if that runs out of memory."""

        def model_step(batch: object) -> object:
            return step(batch, *args, **kwargs)

        began, before = time.perf_counter(), Snapshot(self._parts, batch)
        self._start()
        try:
            try:
                outputs = model_step(batch)
            except Exception as error:
                if not is_out_of_memory(error) or self._gives_up(error, before):
                    raise
                failure, evidence = error, self._recoveries.evidence(self._mode, batch, error)
            else:
                self._usual_seconds = time.perf_counter() - began
                return outputs
            self._free_memory(failure, before)
            outputs = self._or_raise(failure, partial(self._repeat, model_step, batch))
        finally:
            self._collectives.stop()
        self._recoveries.add(evidence, max(0, time.perf_counter() - began - self._usual_seconds))
        return outputs

    def _gives_up(self, error: Exception, before: Snapshot) -> bool:
        if obstacle := self.obstacle(error) or before.obstacle():
            self._recoveries.explain_failure(f'not tried, since {obstacle}')
        return obstacle is not None

    def _free_memory(self, failure: BaseException, before: Snapshot) -> None:
        cause: BaseException | None = failure
        while cause:  # A traceback keeps the variables of its frames.
            traceback.clear_frames(cause.__traceback__)
            cause = cause.__context__
        self.undo(before)
        gc.collect()
        torch.cuda.empty_cache()  # cuDNN and cuBLAS cannot use what the allocator has cached.

    def _or_raise(self, failure: Exception, repeat: Callable[[], object]) -> object:
        try:
            return repeat()
        except Exception as error:
            if isinstance(error, DeliberateError) or is_lost_contact(error):
                raise
            if is_out_of_memory(error):
                self._recoveries.explain_failure('it ran out of memory too')
                raise
            reason = error if isinstance(error, CannotRepeat) else f'it raised {error_line(error)}'
            self._recoveries.explain_failure(f'given up, since {reason}')
            raise failure from error


class EvaluationRetry(Retry):
    def _start(self) -> None:
        self._collectives.watch()

    def _repeat(self, model_step: Callable[[object], object], batch: object) -> list:
        self._collectives.forbid()
        sizes = {len(column) for column in _columns(batch)}
        if len(sizes) != 1:
            raise CannotRepeat('the batch cannot be cut into its images')
        outputs = []
        for index in range(sizes.pop()):
            self._refuse_unrecorded()
            outputs.append(_on_host(model_step(_one(batch, index))))
        return outputs


def _is_nested(value: object) -> bool:
    """Collating turns each sample's list, such as its views for TTA, into a list of columns."""
    return isinstance(value, list | tuple) and all(
        isinstance(part, list | tuple | dict) for part in value
    )


def _columns(value: object) -> Iterator[list | tuple | torch.Tensor]:
    """The parts of a batch that have an entry for each image."""
    if isinstance(value, dict):
        yield from chain.from_iterable(map(_columns, value.values()))
    elif isinstance(value, list | tuple) and _is_nested(value):
        yield from chain.from_iterable(map(_columns, value))
    elif isinstance(value, list | tuple | torch.Tensor):
        yield value


def _one(value: object, index: int) -> object:
    if isinstance(value, dict):
        return {key: _one(part, index) for key, part in value.items()}
    if isinstance(value, list | tuple) and _is_nested(value):
        return [_one(part, index) for part in value]
    return value[index : index + 1] if isinstance(value, list | tuple | torch.Tensor) else value


def _on_host(outputs: object) -> object:
    """An image's prediction, whose masks would otherwise take the next image's memory."""
    if not isinstance(outputs, list | tuple) or len(outputs) != 1:
        raise CannotRepeat('the model does not return just one prediction for an image')
    return outputs[0].cpu() if isinstance(outputs[0], BaseDataElement) else outputs[0]
