"""A run's records, gathered for the report."""

import math
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from . import record_files
from .curve import read_curve
from .history import Attempt, attempts_up_to, timeline

# Enough points for a plot, however long the run.
_POINTS = 200


@dataclass(frozen=True)
class RunRecords:
    log_dir: Path
    findings: list[dict]  # Also of the runs that this one goes on from.
    device: dict[int, list[dict]]
    host: dict[int, list[dict]]
    periods: dict[int, list[dict]]
    attempts: list[Attempt] = field(default_factory=list)  # This run is the last.
    curve: list[dict] = field(default_factory=list)  # Of the whole job.
    undone: list[list[dict]] = field(default_factory=list)  # What rollbacks and crashes took of it.

    @classmethod
    def load(cls, work_dir: Path) -> 'RunRecords':
        """The latest run under ``work_dir``, which may also be one run's own folder."""
        if not work_dir.is_dir():
            raise FileNotFoundError(f'there is no folder at {work_dir.absolute()}')
        own = work_dir / record_files.FOLDER
        folders = record_files.run_folders(work_dir) + [own] * any(own.glob('*.jsonl'))
        if not folders:
            raise FileNotFoundError(
                f'{work_dir.absolute()} has no records of a run: give the work directory of one '
                "that had mmext's hooks, which runner_type='ResilientRunner' adds"
            )
        folder = max(folders)  # Runs are named by their start time.
        attempts = attempts_up_to(folder.absolute())
        earlier = [attempt.folder for attempt in attempts[:-1]]
        return cls(
            folder.parent,
            _findings([*earlier, folder]),
            record_files.read(folder, 'gpu_memory', _POINTS),
            record_files.read(folder, 'host_memory', _POINTS),
            record_files.read(folder, 'phases'),
            attempts,
            *read_curve([*earlier, folder]),
        )

    def timeline(self) -> list[dict]:
        return timeline(self.attempts, list(map(self._with_undone_steps, self.findings)))

    def _with_undone_steps(self, finding: dict) -> dict:
        if finding['kind'] != 'diverged':
            return finding
        earlier = [stretch for stretch in self.undone if stretch[-1]['time'] <= finding['time']]
        lost = sum(record.get('seconds', 0) for stretch in earlier[-1:] for record in stretch)
        return dict(finding, seconds=finding['seconds'] + lost)

    def goodput(self) -> dict | None:
        """Seconds: in the steps that were kept, within runs, and from the job's start to its end."""
        if not (self.curve and self.attempts):
            return None
        return dict(
            kept=round(sum(record.get('seconds', 0) for record in self.curve), 3),
            running=round(sum(run.last['time'] - run.start['time'] for run in self.attempts), 3),
            wall=round(self.attempts[-1].last['time'] - self.attempts[0].start['time'], 3),
        )

    def phases(self) -> dict[int, dict[str, float]]:
        """Seconds by rank and phase, over the whole run."""
        totals: dict[int, Counter] = {rank: Counter() for rank in self.periods}
        for rank, periods in self.periods.items():
            for period in periods:
                totals[rank].update(period['seconds'])
        return {rank: {p: round(s, 6) for p, s in sums.items()} for rank, sums in totals.items()}

    def peaks(self) -> list[dict]:
        """Each rank's highest record of each mode, highest first. Without a GPU, its largest batch."""

        def height(record: dict) -> int:
            return record.get('peak', math.prod(record['batch']['shape']))

        best: dict[tuple, dict] = {}
        for rank, own in self.device.items():
            for record in own:
                key = (rank, record['mode'])
                best[key] = max(best.get(key, record), record, key=height)
        return sorted(best.values(), key=height, reverse=True)

    def as_json(self) -> dict:
        run = self.attempts[-1] if self.attempts else None
        return dict(
            format=record_files.FORMAT,
            log_dir=str(self.log_dir),
            status=run and run.status,
            error=run.error['error'] if run and run.error else None,
            goodput=self.goodput(),
            timeline=self.timeline(),
            findings=self.findings,
            phases=self.phases(),
            peaks=self.peaks(),
        )


def _findings(folders: list[Path]) -> list[dict]:
    """In order of time. A run that repeats lost steps finds their bad samples again."""
    ranks = (own for folder in folders for own in record_files.read(folder, 'findings').values())
    findings = sorted((f for own in ranks for f in own), key=lambda finding: finding['time'])
    unique: dict[object, dict] = {}
    outage_ended = 0.0
    for number, finding in enumerate(findings):
        if finding['kind'] == 'storage_outage':  # Every rank may have waited for the same one.
            if finding['began'] < outage_ended:
                continue
            outage_ended = finding['began'] + finding['seconds']
        is_about_one_file = finding['kind'] == 'bad_sample' and len(finding['files']) == 1
        unique.setdefault(finding['files'][0] if is_about_one_file else number, finding)
    return list(unique.values())
