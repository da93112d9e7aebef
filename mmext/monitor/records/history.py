"""A job's runs: how each ended, and what its stops, restarts and skips have cost."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from . import liveness, record_files


@dataclass(frozen=True)
class Attempt:
    """One run, as its status records tell it. Times are Unix seconds."""

    folder: Path  # Of its records.
    start: dict
    loop: dict | None  # None if it ended during start-up.
    saves: list[dict]
    last: dict  # Its last sign of life.
    status: str
    error: dict | None
    events: list[dict]  # Of all ranks.

    @classmethod
    def read(cls, folder: Path) -> 'Attempt | None':
        """None for a run that kept no status."""
        ranks = [_latest_run(records) for records in record_files.read(folder, 'status').values()]
        if not (ranks := [records for records in ranks if records]):
            return None
        first = ranks[0]
        ends = [records[-1] for records in ranks if records[-1]['event'] == 'end']
        signs = [first[-1], *ends, *filter(None, [liveness.last_beat(folder)])]
        last = max(signs, key=lambda record: record['time'])
        errors = [end for end in ends if 'error' in end]
        # The first error that is not just the echo of another rank's end.
        error = min(errors, key=lambda e: (e.get('lost_contact', False), e['time']), default=None)
        if error and error.get('lost_contact') and len(ends) < len(ranks):
            status, error = 'killed', None
        elif error:
            status = 'failed'
        elif first[-1]['event'] == 'end':
            status = first[-1]['status']
        else:
            status = 'running' if liveness.is_alive(first[0], last['time']) else 'killed'
        loop = next((record for record in first if record['event'] == 'loop'), None)
        saves = [record for record in first if record['event'] == 'save']
        return cls(
            folder, first[0], loop, saves, last, status, error, [r for own in ranks for r in own]
        )

    @property
    def ending(self) -> str:
        """What completes 'The run ...'."""
        step = self.last['step']
        if self.error:
            lines = self.error['error'].strip().splitlines()
            # An error from a worker has the worker's traceback ahead of its own words.
            reason = lines[-1 if ' Caught ' in lines[0] else 0].rstrip('.:')
            return f'failed on rank {self.error["rank"]} after step {self.error["step"]}: {reason}'
        words = dict(killed='was killed after about', running='has done about')
        return f'{words.get(self.status, f"{self.status} after")} step {step}'

    def time_at(self, step: int) -> float:
        """When the run had saved that step, or else when its loop began."""
        saved = [save['time'] for save in self.saves if save['step'] == step]
        # After a hang or an error, a step is saved long after it was done.
        rescues = (r for r in self.events if r['event'] == 'rescue' and r['step'] == step)
        saved = [rescue['since'] for rescue in rescues] or saved
        return max(saved, default=(self.loop or self.start)['time'])


def _latest_run(records: list[dict]) -> list[dict]:
    """A Runner has one folder, however often it trains and tests."""
    starts = [number for number, record in enumerate(records) if record['event'] == 'start']
    return records[starts[-1] :] if starts else []


def attempts_up_to(folder: Path) -> list[Attempt]:
    """The run with these records, and before it those that it goes on from. Oldest first."""
    if not (latest := Attempt.read(folder)):
        return []
    chain = [latest]
    others = reversed(record_files.run_folders(folder.parents[1]))
    for earlier in (Attempt.read(other) for other in others if other < folder):
        start, loop = chain[0].start, chain[0].loop
        if start['mode'] != 'train' or not (start['resumes'] or start['restart']):
            break
        if earlier and earlier.start['mode'] == 'train':
            reached = max(record['step'] for record in (earlier.last, *earlier.saves))
            if loop and earlier.loop and loop['step'] > reached:
                break  # The checkpoint came from somewhere else.
            chain.insert(0, earlier)
    return chain


class Precedents(NamedTuple):
    """What a run must know of the job's earlier ones, and no checkpoint could hold."""

    steps: frozenset[int]  # Those in which an error came that a NaN may have caused.
    validation: int | None  # The step after which one has ended the last run.
    failed_validations: set[int]  # Their steps, since a user last started the job.
    has_failed: bool  # Whether the last run has ended by an error.
    logs: dict  # Those of the last run, as they began, if it did not finish.

    @classmethod
    def of(cls, folder: Path) -> 'Precedents':
        attempts = attempts_up_to(folder)
        earlier = attempts[:-1]
        restarts = attempts[-1 - attempts[-1].start['restart'] : -1] if attempts else []

        def events(attempts: list, event: str) -> list[dict]:
            return [r for attempt in attempts for r in attempt.events if r['event'] == event]

        steps = frozenset(r['step'] + 1 for r in events(earlier, 'fatal') if r['of'] == 'step')
        last = [attempt for attempt in earlier[-1:] if attempt.status != 'finished']
        validation = next((r['step'] for r in events(last, 'fatal') if r['of'] != 'step'), None)
        failed = {r['step'] for r in events(restarts, 'validation_failed')}
        logs: dict = next((r['backends'] for r in events(last, 'logs')), {})
        return cls(steps, validation, failed, any(attempt.error for attempt in last), logs)


def timeline(attempts: list[Attempt], findings: list[dict]) -> list[dict]:
    """What has cost the job time, in order. No second is counted twice."""
    events = [
        _event(finding, finding['kind'], finding['seconds'], finding['message'])
        for finding in findings
        if 'seconds' in finding
    ]
    for number, attempt in enumerate(attempts[:-1]):
        later = attempts[number + 1 :]
        if attempt.status in ('failed', 'killed'):
            events.append(_lost_work(attempt, later))
        if attempt.status != 'finished':
            events.append(_downtime(attempt, later[0]))
    return sorted(events, key=lambda event: event['time'])


def _lost_work(attempt: Attempt, later: list[Attempt]) -> dict:
    saved = [save['step'] for save in attempt.saves] or [(attempt.loop or attempt.last)['step']]
    kept = next((other.loop['step'] for other in later if other.loop), saved[-1])
    steps = max(0, attempt.last['step'] - kept) if attempt.loop else 0
    seconds = attempt.last['time'] - attempt.time_at(kept) if attempt.loop else 0
    message = f'The run {attempt.ending}. Steps lost: {steps}.'
    return _event(attempt.last, attempt.status, seconds, message)


def _downtime(attempt: Attempt, following: Attempt) -> dict:
    kind = 'restarted' if following.start['restart'] else 'resumed'
    ready = following.loop or following.last
    outcome = f'goes on after step {ready["step"]}' if following.loop else 'has not begun to train'
    message = f'Run {following.folder.parent.name} {outcome}.'
    return _event(ready, kind, ready['time'] - attempt.last['time'], message)


def _event(when: dict, kind: str, seconds: float, message: str) -> dict:
    cost = round(max(0, seconds), 3)
    return dict(kind=kind, time=when['time'], step=when['step'], seconds=cost, message=message)
