"""The files and variables that an index was built from, and whether they have changed since."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from stat import S_ISDIR

from mmext.compat.patches import process_patches

Stamp = tuple[int, int, int] | bytes | None  # None for a file that is not there.

_NOT_DATA = ('/proc/', '/sys/', '/dev/null', '/dev/urandom', '/dev/tty')


def _stamp(path: str) -> Stamp:
    """``$NAME`` is a variable of the environment. Of ``FOLDER/``, only its presence counts."""
    if path.startswith('$'):
        value = os.environ.get(path[1:])
        return None if value is None else blake2b(os.fsencode(value)).digest()
    try:
        stat = os.stat(path)
        if path.endswith('/'):
            return b''
        # Not a folder's times, which even a file that came and went has changed.
        if S_ISDIR(stat.st_mode):
            return blake2b(b'/'.join(sorted(os.listdir(os.fsencode(path))))).digest()
    except (OSError, ValueError):
        return None
    # `cp -p` and rsync restore the time of modification, but nothing can restore the other.
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@dataclass
class Dependencies:
    stamps: dict[str, Stamp] = field(default_factory=dict)
    remote: bool = False  # Some came over the network, where no change would be noticed.

    def add(self, path: str) -> None:
        if '://' in path or path.startswith('/vsi'):
            self.remote = True
        elif not (path := os.path.abspath(path)).startswith(_NOT_DATA):
            self._note(path)

    def _note(self, source: str) -> None:
        if source not in self.stamps:
            self.stamps[source] = None  # Taking its stamp leads back here.
            self.stamps[source] = _stamp(source)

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

        def ask(ask_stock: Callable, path: object, *args: object, **kwargs: object) -> object:
            if isinstance(path, str | bytes | os.PathLike) and kwargs.get('dir_fd') is None:
                name = os.path.abspath(os.fsdecode(path))
                if name not in asked:
                    asked.add(name)
                    if os.path.isdir(name):
                        self._note(os.path.join(name, ''))
                    else:
                        self.add(name)
            return ask_stock(path, *args, **kwargs)

        def look_up(look_up_stock: Callable, environment: object, name: str) -> str:
            if environment is os.environ:
                self._note(f'${name}')
            return look_up_stock(environment, name)

        sys.addaudithook(hear)
        # No audit event tells of asking whether a file exists, or of reading the environment.
        asked: set[str] = set()
        for owner, name in ((os, 'stat'), (os, 'lstat'), (os, 'access'), (Path, 'stat')):
            process_patches.wrap(owner, name, ask)
        process_patches.wrap(type(os.environ), '__getitem__', look_up)

    def variables(self) -> 'Dependencies':
        """Another rank of the machine sees the same files, but may have other values for these."""
        return Dependencies({name: stamp for name, stamp in self.stamps.items() if name[0] == '$'})

    def changed(self) -> str | None:
        """One that has changed, appeared or gone."""
        return next((path for path, stamp in self.stamps.items() if _stamp(path) != stamp), None)
