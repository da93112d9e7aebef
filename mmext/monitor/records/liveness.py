"""Tells a run that is still going from one that was killed, also from another machine."""

import json
import os
import socket
import time
from pathlib import Path

import psutil

from mmext.core.atomic_write import atomic_write

from .record_files import stamp

BEAT = 1.0  # Seconds.
# A network file system may show a write this late, and two machines' clocks may differ.
_SILENCE = 120.0
_FILE = 'alive.json'


def _place() -> str:
    """Within which a process id means something. Containers may share a host name."""
    return f'{socket.gethostname()} {os.path.basename(os.path.realpath("/proc/self/ns/pid"))}'


def whoami() -> dict:
    return dict(place=_place(), pid=os.getpid(), born=psutil.Process().create_time())


def beat(folder: Path, step: int) -> None:
    with atomic_write(folder / _FILE, flush=False) as file:
        file.write_text(json.dumps(stamp({'step': step}, rank=0)))


def last_beat(folder: Path) -> dict | None:
    try:
        return json.loads((folder / _FILE).read_bytes())
    except (FileNotFoundError, ValueError):  # A machine that loses power can leave the file empty.
        return None


def is_alive(start: dict, last_seen: float) -> bool:
    """Whether the process runs that wrote the record ``start``."""
    if start['place'] != _place():
        return time.time() - last_seen < _SILENCE
    try:
        process = psutil.Process(start['pid'])
        # The time of birth moves a little when the machine's clock is set.
        same = abs(process.create_time() - start['born']) < 5
        return same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
