"""A run's records on disk: ``<log_dir>/mmext/<channel>.rank<N>.jsonl``. See docs/records.md."""

import json
import re
import time
from collections import defaultdict
from pathlib import Path

from mmext.core.errors import check_format
from mmext.core.tokens import without_tokens

FORMAT = 1
FOLDER = 'mmext'


def stamp(fields: dict, rank: int) -> dict:
    return {'format': FORMAT, 'rank': rank, 'time': round(time.time(), 3), **fields}


def zone_free(name: str) -> str:
    """The part of a run's name, its local time, that is the same in all time zones."""
    match = re.fullmatch(r'\d{8}_\d\d(\d\d)(\d\d)', name)
    return f'{int(match[1]) % 15}m{match[2]}s' if match else name  # Zones differ by quarter hours.


def run_folders(work_dir: Path) -> list[Path]:
    """Those with records, oldest first.

    Under the stock Runner, a machine in another time zone has a folder apart from that of rank 0.
    """
    folders = sorted({path.parent for path in work_dir.glob(f'*/{FOLDER}/*.jsonl')})
    of_rank_0 = {path.parent for path in work_dir.glob(f'*/{FOLDER}/*.rank0.jsonl')}
    taken = {zone_free(folder.parent.name) for folder in of_rank_0}
    return [f for f in folders if f in of_rank_0 or zone_free(f.parent.name) not in taken]


def record_file(folder: Path, channel: str, rank: int, relayed: bool = False) -> Path:
    return folder / f'{channel}.rank{rank}{".relayed" if relayed else ""}.jsonl'


def append(path: Path, record: dict) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open('a', encoding='utf-8') as file:
        file.write(without_tokens(json.dumps(record, separators=(',', ':'))) + '\n')


def read(folder: Path, channel: str, most: int | None = None) -> dict[int, list[dict]]:
    """Each rank's records. Past about ``most`` a rank they are thinned, keeping the peaks."""
    records: dict[int, list[dict]] = {}
    # A rank's own file sorts before the copy that rank 0 keeps for it.
    for path in sorted(folder.glob(f'{channel}.rank*.jsonl')):
        match = re.search(r'\.rank(\d+)\.', path.name)
        if match and int(match[1]) not in records:
            # What follows the last newline is being written, or was when the job died.
            lines = path.read_bytes().split(b'\n')[:-1]
            parsed = (_parse(line, path) for line in _thin(lines, most or len(lines)))
            records[int(match[1])] = [record for record in parsed if record]
    return {rank: records[rank] for rank in sorted(records) if records[rank]}


def read_from(path: Path, offset: int) -> tuple[list[dict], int]:
    """The whole records past that byte, and where they end."""
    with path.open('rb') as file:
        file.seek(offset)
        lines = file.read().split(b'\n')[:-1]
    records = [record for line in lines if (record := _parse(line, path))]
    return records, offset + sum(len(line) + 1 for line in lines)


_PEAK = re.compile(rb'"peak":(\d+)')
_MODE = re.compile(rb'"mode":"(\w+)"')


def _thin(lines: list[bytes], most: int) -> list[bytes]:
    if len(lines) <= most:
        return lines
    # Regular expressions, since parsing all lines of a long run as JSON takes most of a minute.
    buckets = defaultdict(list)
    for number, line in enumerate(lines):
        mode, peak = _MODE.search(line), _PEAK.search(line)
        bucket = (number * most // len(lines), mode and mode[1])
        buckets[bucket].append((int(peak[1]) if peak else 0, number))
    kept = {max(bucket)[1] for bucket in buckets.values()} | {len(lines) - 1}
    return [lines[number] for number in sorted(kept)]


def _parse(line: bytes, path: Path) -> dict | None:
    try:
        record = json.loads(without_tokens(line.decode()))  # Older records may have them.
    except ValueError:  # Cut short by a full disk or a crash.
        return None
    check_format(record['format'], FORMAT, str(path))
    return record
