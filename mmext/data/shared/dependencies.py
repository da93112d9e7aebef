"""What an index depends on, and whether that has changed: files, variables, options and code."""

import os
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from pathlib import Path
from stat import S_ISDIR

import numpy as np

from mmext.compat.patches import process_patches
from mmext.core.errors import CannotShare, error_line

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

        def audit(event: str, arguments: tuple) -> None:
            if event == 'socket.connect':
                self.remote = True
            elif event in ('open', 'os.listdir', 'os.scandir'):
                path = arguments[0] or '.'
                writes = event == 'open' and arguments[2] & (os.O_WRONLY | os.O_CREAT)
                imports = sys._getframe(1).f_code.co_filename.startswith('<frozen importlib')
                if not (isinstance(path, int) or writes or imports):
                    self.add(os.fsdecode(path))

        def on_stat(stock: Callable, path: object, *args: object, **kwargs: object) -> object:
            if isinstance(path, str | bytes | os.PathLike) and kwargs.get('dir_fd') is None:
                name = os.path.abspath(os.fsdecode(path))
                if name not in asked:
                    asked.add(name)
                    if os.path.isdir(name):
                        self._note(os.path.join(name, ''))
                    else:
                        self.add(name)
            return stock(path, *args, **kwargs)

        def on_getenv(getenv: Callable, environment: object, name: str) -> str:
            if environment is os.environ:
                self._note(f'${name}')
            return getenv(environment, name)

        sys.addaudithook(audit)
        # No audit event tells of asking whether a file exists, or of reading the environment.
        asked: set[str] = set()
        for owner, name in ((os, 'stat'), (os, 'lstat'), (os, 'access'), (Path, 'stat')):
            process_patches.wrap(owner, name, on_stat)
        process_patches.wrap(type(os.environ), '__getitem__', on_getenv)

    def variables(self) -> 'Dependencies':
        """Only the variables, in which the ranks of a machine may differ. They share the files."""
        return Dependencies({name: stamp for name, stamp in self.stamps.items() if name[0] == '$'})

    def changed(self) -> str | None:
        """The name of a dependency that has changed, appeared or gone, if any."""
        return next((path for path, stamp in self.stamps.items() if _stamp(path) != stamp), None)


def options_digest(kind: type, options: Mapping[str, object]) -> str:
    # Relative paths start from the working folder.
    facts = [kind.__module__, kind.__qualname__, os.getcwd(), options]
    return blake2b(_as_text(facts).encode(errors='backslashreplace'), digest_size=12).hexdigest()


def _as_text(value: object) -> str:
    """Unlike a pickle, this text depends neither on a set's order nor on objects' identity."""
    if isinstance(value, str):  # A SignedUrl's own repr leaves its query out.
        return str.__repr__(value)
    if isinstance(value, bytes | int | float | Path | None):
        return repr(value)
    if isinstance(value, Mapping):
        parts = [f'{_as_text(key)}: {_as_text(item)}' for key, item in value.items()]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_as_text, value))
    elif isinstance(value, list | tuple):
        parts = list(map(_as_text, value))
    else:
        try:
            parts = [blake2b(pickle.dumps(value)).hexdigest()]
        except Exception as error:
            raise CannotShare(
                f'an option cannot be pickled, or a global variable ({error_line(error)})'
            ) from error
    return f'{type(value).__name__}({", ".join(parts)})'


def code_digest(kind: type) -> bytes:
    """Covers the modules of the class and its bases, mmext, and Python's and numpy's versions."""
    modules = (sys.modules.get(base.__module__) for base in kind.__mro__)
    files = [Path(name) for module in modules if (name := getattr(module, '__file__', None))]
    files += sorted(Path(__file__).parents[2].rglob('*.py'))
    digest = blake2b(f'{sys.version_info[:2]} {np.__version__}'.encode(), digest_size=16)
    for file in filter(Path.is_file, files):
        digest.update(file.read_bytes())
    return digest.digest()
