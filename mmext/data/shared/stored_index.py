"""An index in ``index_dir``. docs/records.md has the format."""

import os
import pickle
import secrets
import stat
import struct
import zlib
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from mmext.core.atomic_write import PARTIAL, atomic_write
from mmext.core.memory_file import MemoryFile
from mmext.core.sizes import MIB

from .dependencies import Dependencies

FORMAT = 1
_MAGIC = b'mmextidx'
# Magic, format, the digest of the code that built it, CRC-32 of the rest, bytes of the sources.
_HEADER = struct.Struct('<8sI16sIQ')
_CHUNK = 4 * MIB


class Outdated(Exception):
    """Says why a stored index is not used."""


class StoredIndex:
    def __init__(self, path: Path, code: bytes) -> None:
        self.path, self._code = path, code

    def load(self, file: MemoryFile) -> Dependencies:
        """Copies the body to ``file``, since another machine may replace it on disk at any time."""
        self.path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with ExitStack() as stack:
            # The checks use open descriptors, so nobody can swap the folder or file after them.
            folder = os.open(self.path.parent, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            _check_private(folder, self.path.parent)
            opener = partial(os.open, dir_fd=folder)
            try:
                stored = stack.enter_context(open(self.path.name, 'rb', opener=opener))
            except FileNotFoundError:
                raise Outdated('there was none for these options') from None
            _check_private(stored.fileno(), self.path)

            header = stored.read(_HEADER.size).ljust(_HEADER.size, b'\0')
            magic, version, code, checksum, length = _HEADER.unpack(header)
            if magic == _MAGIC and version != FORMAT:
                raise Outdated(f'it was in format {version}, and this mmext writes {FORMAT}')
            if magic != _MAGIC or length > os.fstat(stored.fileno()).st_size:
                raise Outdated('it was damaged')
            if code != self._code:
                raise Outdated("the dataset's code or a library has changed")
            sources = stored.read(length)
            found = zlib.crc32(sources)
            while chunk := stored.read(_CHUNK):
                found = zlib.crc32(chunk, found)
                file.write(chunk)
        if found != checksum:
            raise Outdated('it was damaged')
        if changed := (built_from := Dependencies(pickle.loads(sources))).changed():
            raise Outdated(f'{changed} has changed')
        return built_from

    def save(self, file: MemoryFile, sources: Dependencies) -> None:
        # A pattern such as ** may have looked into the index's own folder, which now changes.
        folder = str(self.path.parent)
        stamps = pickle.dumps({p: stamp for p, stamp in sources.stamps.items() if p != folder})
        checksum = zlib.crc32(file.view(), zlib.crc32(stamps))
        for leftover in self.path.parent.glob(PARTIAL.format(f'{self.path.name}.*')):
            leftover.unlink(missing_ok=True)
        with (
            suppress(FileNotFoundError),  # Another machine is saving it too, and began later.
            atomic_write(self.path, writer=f'.{secrets.token_hex(6)}', flush=False) as draft,
            open(draft, 'xb', opener=partial(os.open, mode=0o600)) as stored,
        ):
            stored.write(_HEADER.pack(_MAGIC, FORMAT, self._code, checksum, len(stamps)))
            stored.write(stamps)
            stored.write(file.view())


def _check_private(fd: int, path: Path) -> None:
    found = os.fstat(fd)
    if found.st_uid not in (0, os.geteuid()) or found.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise OSError(
            f'others can write to {path}, and loading an index runs code from it. Choose a folder '
            'of your own, and `chmod -R go-w` it'
        )
