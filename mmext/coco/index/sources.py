"""The files that an index was built from, and whether they have changed since."""

import os
import sys
from dataclasses import dataclass, field
from hashlib import blake2b
from stat import S_ISDIR

Stamp = tuple[int, int, int] | bytes | None  # None for a file that is not there.

_NOT_DATA = ('/proc/', '/sys/', '/dev/null', '/dev/urandom', '/dev/tty')


def _stamp(path: str) -> Stamp:
    try:
        stat = os.stat(path)
        if S_ISDIR(
            stat.st_mode
        ):  # Not its times, which even a file that came and went has changed.
            return blake2b(b'/'.join(sorted(os.listdir(os.fsencode(path))))).digest()
    except (OSError, ValueError):
        return None
    # `cp -p` and rsync restore the time of modification, but nothing can restore the other.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass
class Sources:
    stamps: dict[str, Stamp] = field(default_factory=dict)
    remote: bool = False  # Some came over the network, where no change would be noticed.

    def add(self, path: str) -> None:
        if '://' in path or path.startswith('/vsi'):
            self.remote = True
        elif (path := os.path.abspath(path)) not in self.stamps and not path.startswith(_NOT_DATA):
            self.stamps[path] = None  # Listing a folder for its stamp leads back here.
            self.stamps[path] = _stamp(path)

    def add_all_that_python_reads(self) -> None:
        """From now until this process ends. It misses what a C library opens by itself."""

        def hear(event: str, arguments: tuple) -> None:
            if event == 'socket.connect':
                self.remote = True
            elif event in ('open', 'os.listdir', 'os.scandir'):
                path = arguments[0] or '.'
                writes = event == 'open' and arguments[2] & (os.O_WRONLY | os.O_CREAT)
                imports = sys._getframe(1).f_code.co_filename.startswith('<frozen importlib')
                if not (isinstance(path, int) or writes or imports):
                    self.add(os.fsdecode(path))

        sys.addaudithook(hear)

    def changed(self) -> str | None:
        """One that has changed, appeared or gone."""
        return next((path for path, stamp in self.stamps.items() if _stamp(path) != stamp), None)
