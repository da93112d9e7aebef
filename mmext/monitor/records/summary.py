"""A run's records, gathered for the report."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from . import files

# Enough points for a plot, however long the run.
_POINTS = 200


@dataclass(frozen=True)
class RunRecords:
    log_dir: Path
    findings: list[dict]
    device: dict[int, list[dict]]
    host: dict[int, list[dict]]
    periods: dict[int, list[dict]]

    @classmethod
    def load(cls, work_dir: Path) -> 'RunRecords':
        """The latest run under ``work_dir``, which may also be one run's own folder."""
        if not work_dir.is_dir():
            raise FileNotFoundError(f'there is no folder at {work_dir.absolute()}')
        patterns = (f'*/{files.FOLDER}/*.jsonl', f'{files.FOLDER}/*.jsonl')
        folders = {path.parent for pattern in patterns for path in work_dir.glob(pattern)}
        if not folders:
            raise FileNotFoundError(
                f'{work_dir.absolute()} has no records of a run: give the work directory of one '
                "that had mmext's hooks, which runner_type='ResilientRunner' adds"
            )
        folder = max(folders)  # Runs are named by their start time.
        findings = [f for found in files.read(folder, 'findings').values() for f in found]
        return cls(
            folder.parent,
            sorted(findings, key=lambda finding: finding['time']),
            files.read(folder, 'gpu_memory', _POINTS),
            files.read(folder, 'host_memory', _POINTS),
            files.read(folder, 'phases'),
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
        return dict(
            format=files.FORMAT,
            log_dir=str(self.log_dir),
            findings=self.findings,
            phases=self.phases(),
            peaks=self.peaks(),
        )
