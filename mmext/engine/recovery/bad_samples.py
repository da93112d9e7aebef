"""Counts the job's bad samples across its ranks and its runs, and reports each file once."""

import json
from textwrap import indent
from typing import NoReturn

from mmengine.runner import Runner

from mmext.core.errors import DeliberateError
from mmext.core.protocols import DataBatch, MicroBatches
from mmext.dist.store import StoreQueue
from mmext.monitor.findings.finding import Finding
from mmext.monitor.records.recorder import Recorder

from .sample_guard import RepairedBatch, SampleFailure, try_to_load

_LISTED = 20


class BadSamples:
    """Ranks post each new failure to the store, and read the others' when they need the total.

    Args:
        earlier: What ``as_records`` gave for the checkpoint that this run has resumed.
    """

    def __init__(self, runner: Runner, recorder: Recorder, limit: int, earlier: list[dict]) -> None:
        self._runner, self._recorder, self._limit = runner, recorder, limit
        self._store = recorder.store.under('samples')
        failures = (SampleFailure(**record, traceback='', seconds=0) for record in earlier)
        self._known = {failure.name: failure for failure in failures}
        self.waited_for: frozenset[int] = frozenset()  # In vain, while other samples loaded.
        self._unconfirmed = set(self._known)  # They may have been repaired since.
        self._reported_earlier = {failure.file for failure in self._known.values()}
        self._queue = StoreQueue(self._store.under('failures'), runner.rank, runner.world_size)

    def as_records(self) -> list[dict]:
        self._fetch()
        fields = ('sample', 'file', 'name', 'error')
        return [{key: getattr(failure, key) for key in fields} for failure in self._known.values()]

    def unpack(self, loaded: DataBatch) -> DataBatch:
        """The batch, once its failures are counted."""
        if isinstance(loaded, MicroBatches):
            return MicroBatches(map(self.unpack, loaded))
        if not isinstance(loaded, RepairedBatch):
            return loaded
        self._runner.storage.outages += loaded.outages
        for failure in loaded.failures:
            self._unconfirmed.discard(failure.name)
            if failure.name not in self._known and self._is_first('sample', failure.name):
                self._queue.post(json.dumps(failure))
            self._note(failure)
        self._fetch()
        if len(self._known) > self._limit:
            self._forget_repaired()
        if len(self._known) > self._limit:
            self._give_up(
                f'more than the {self._limit} that resilience.max_bad_samples allows', loaded
            )
        if loaded.batch is None:
            self._give_up('and no other sample of their source could take their place', loaded)
        for failure in loaded.failures:
            if failure.file not in self._reported_earlier and self._is_first('file', failure.file):
                self._report(failure)
        return loaded.batch

    def _is_first(self, kind: str, name: str) -> bool:
        return self._store.is_first(f'{kind}/{name!a}')

    def _fetch(self) -> None:
        for text in self._queue.fetch():
            self._note(SampleFailure(*json.loads(text)))

    def _note(self, failure: SampleFailure) -> None:
        self._known.setdefault(failure.name, failure)
        if failure.is_storage:
            self.waited_for |= {failure.sample}

    def _forget_repaired(self) -> None:
        dataset = self._runner.train_dataloader.dataset
        while self._unconfirmed:
            old = self._known[self._unconfirmed.pop()]
            again = try_to_load(dataset, old.sample) if old.sample < len(dataset) else None
            if not (isinstance(again, SampleFailure) and again.name == old.name):
                del self._known[old.name]

    def _report(self, failure: SampleFailure) -> None:
        message = (
            f'{failure.file} cannot be loaded, so another sample takes its place: '
            f'{_one_line(failure)}. Repair it, or take it out of the annotations.'
        )
        self._alarm(message, [failure.file], failure, seconds=failure.seconds)

    def _give_up(self, reason: str, loaded: RepairedBatch) -> NoReturn:
        errors = {failure.file: _one_line(failure) for failure in self._known.values()}
        lines = [f'  {file}: {errors[file]}' for file in list(errors)[:_LISTED]]
        if len(errors) > _LISTED:
            lines.append(f'  and {len(errors) - _LISTED} more files')
        message = (
            f'{len(self._known)} training samples cannot be loaded, {reason}. Check data_root, '
            'data_prefix and the pipeline; `mmext check CONFIG --data` tries every sample.'
        )
        self._alarm(message, list(errors), loaded.failures[0])
        raise DeliberateError('\n'.join([message, *lines]))

    def _alarm(
        self, message: str, files: list[str], example: SampleFailure, **facts: object
    ) -> None:
        details = f'  files: {", ".join(files)}\n{indent(example.traceback, "  ")}'
        finding = Finding('bad_sample', self._runner.rank, message)
        self._recorder.alarm(finding, details, files=files, **facts)


def _one_line(failure: SampleFailure) -> str:
    return ' '.join(failure.error.split()).rstrip('.')
