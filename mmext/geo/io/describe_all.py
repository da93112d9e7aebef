"""Describes many scenes, and names the files on which that depends."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from mmext.core.index import DependsOn

from .network import AT_ONCE
from .scene import Scene
from .scene_names import holder, is_url


def describe_all(paths: Sequence[str], describe: Callable[[str], Scene]) -> Iterator[Scene]:
    """In order. Remote scenes are opened many at a time."""
    if not any(map(is_url, paths)):
        yield from map(describe, paths)
        return
    with ThreadPoolExecutor(AT_ONCE, 'mmext-survey') as threads:
        yield from threads.map(describe, paths)


class WithSidecars:
    """Passes on a file that GDAL will open, and those beside it that GDAL may open too."""

    def __init__(self, depends_on: DependsOn) -> None:
        self._depends_on = depends_on
        self._families: dict[str, dict[str, list[str]]] = {}  # By folder, and then by first name.

    def __call__(self, path: str) -> None:
        path = holder(path)
        self._depends_on(path)
        if is_url(path):
            return
        folder, name = os.path.split(path)
        for relative in self._listed(folder).pop(_first_name(name), ()):
            self._depends_on(os.path.join(folder, relative))
        if os.path.isdir(path):  # A format such as .gdb is a folder.
            for parts in self._listed(path).values():
                for part in parts:
                    self._depends_on(os.path.join(path, part))

    def _listed(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._families:
            self._depends_on(folder or '.')
            self._families[folder] = defaultdict(list)
            with suppress(OSError):
                for name in os.listdir(folder or '.'):
                    self._families[folder][_first_name(name)].append(name)
        return self._families[folder]


def _first_name(name: str) -> str:
    return name.partition('.')[0].lower()
