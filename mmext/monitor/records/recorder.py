"""Carries each rank's records to its file and to rank 0, without a collective."""

import json
import logging
import os
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from mmengine.runner import Runner

from mmext.core.tokens import without_tokens
from mmext.dist.store import StoreQueue, job_store
from mmext.monitor.findings.finding import Finding

from .record_files import FOLDER, append, record_file, stamp, zone_free

# Ranks make their recorders in the same order, so this count gives them the same keys in the store.
_opened: Counter = Counter()
# A round that some rank never completes is released when this many newer ones exist.
_PATIENCE = 3


class Recorder:
    """One hook's channel for one run. The n-th records of all ranks make up *round* n."""

    def __init__(self, runner: Runner, channel: str) -> None:
        self.folder = Path(runner.log_dir) / FOLDER
        self.rank, self.world_size = runner.rank, runner.world_size
        run = zone_free(runner.timestamp)
        _opened[run, channel] += 1
        self.store = job_store().under(f'{run}/{channel}/{_opened[run, channel]}')
        queue = StoreQueue(self.store.under('records'), self.rank, self.world_size)
        self._queue = queue if self.world_size > 1 else None
        self._channel, self._runner = channel, runner
        self._written = self._released = 0
        self._has_just_written = False
        self._rounds: dict[int, dict[int, dict]] = defaultdict(dict)
        self._found: set[tuple[str, int]] = set()

    def write(self, fields: dict, share: bool = True) -> None:
        record = stamp({'round': self._written, **fields}, self.rank)
        self._written, self._has_just_written = self._written + 1, True
        _append(record_file(self.folder, self._channel, self.rank), record)
        if self.rank == 0:
            self._rounds[record['round']][0] = record
        elif share and self._queue:
            self._queue.post(json.dumps(record))

    def rounds(self, final_wait: float | None = None) -> list[list[dict]]:
        """On rank 0, the rounds that are newly complete. The last call may wait for the rest."""
        # The other ranks are writing at this same moment, so asking the store now would be in vain.
        too_soon, self._has_just_written = self._has_just_written and final_wait is None, False
        if not self._rounds or (too_soon and self._queue):
            return []
        deadline = time.monotonic() + (final_wait or 0)
        released = []
        while self._rounds:
            self._fetch()
            last_call = final_wait is not None and time.monotonic() >= deadline
            for number in sorted(self._rounds):
                overdue = last_call or number < self._written - _PATIENCE
                if len(self._rounds[number]) < self.world_size and not overdue:
                    break
                released.append([record for _, record in sorted(self._rounds.pop(number).items())])
                self._released = number + 1
            if final_wait is None or not self._rounds:
                break
            time.sleep(0.01)
        return released

    def _fetch(self) -> None:
        for text in self._queue.fetch(remove=True) if self._queue else ():
            record = json.loads(text)
            if record['round'] >= self._released:
                self._rounds[record['round']][record['rank']] = record
            # Without a shared disk, this machine's report would lack the other machines.
            if not os.path.exists(record_file(self.folder, self._channel, record['rank'])):
                _append(record_file(self.folder, self._channel, record['rank'], True), record)

    def warn(self, finding: Finding, **facts: object) -> None:
        """Record and log a finding, once for each kind and rank."""
        if (finding.kind, finding.rank) not in self._found:
            self._found.add((finding.kind, finding.rank))
            self._record(finding, '', facts)
            self._runner.logger.warning(without_tokens(f'[{finding.kind}] {finding.message}'))

    def alarm(self, finding: Finding, details: str = '', **facts: object) -> None:
        """Record a finding, and get it to the console and the log file from any rank."""
        self._record(finding, details, facts)
        text = without_tokens(f'[{finding.kind}] {finding.message}\n{details}').rstrip()
        logger = self._runner.logger
        if logger.log_file and not any(isinstance(h, logging.FileHandler) for h in logger.handlers):
            with suppress(OSError), open(logger.log_file, 'a', encoding='utf-8') as file:
                file.write(f'{time.strftime("%Y/%m/%d %H:%M:%S")} - rank {self.rank} - {text}\n')
        logger.error(text)

    def _record(self, finding: Finding, details: str, facts: dict) -> None:
        fields = {**asdict(finding), 'details': details, 'step': self._runner.iter, **facts}
        _append(record_file(self.folder, 'findings', self.rank), stamp(fields, self.rank))


def _append(path: Path, record: dict) -> None:
    with suppress(OSError):  # On a full disk, the console still gets the findings.
        append(path, record)
