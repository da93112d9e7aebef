"""Turns the ``scenes`` option into paths, and describes many scenes at a time."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from mmext.core.protocols import DependsOn

from .network import AT_ONCE
from .scene import Scene
from .scene_names import BAND, absolute, holder, is_url, join, public_name
from .view import Band, band_scenes

# What a folder or a wildcard picks up. A file that is named outright may be anything GDAL opens.
SUFFIXES = ('.tif', '.tiff', '.jp2', '.vrt', '.png', '.jpg', '.jpeg', '.img', '.ntf', '.webp')

SceneSpec = str | os.PathLike | Sequence[str | os.PathLike]


def find_scenes(
    scenes: SceneSpec,
    root: str = '',
    prefix: str = '',
    bands: Sequence[Band] | None = None,
    keep_missing: bool = False,
) -> list[str]:
    """Scenes are looked for in ``root/prefix``, and a .txt list of them in ``root``.

    Args:
        keep_missing: Also give the path of a file that is named outright, and is not there.
    """
    entries = [scenes] if isinstance(scenes, str | os.PathLike) else scenes
    if not isinstance(entries, Iterable) or isinstance(entries, Mapping | bytes):
        raise ValueError(f'scenes={scenes!r} must be a glob, a folder, a path or a list of those')
    folder = join(root, prefix)
    paths = []
    for entry in map(str, entries):
        if entry.lower().endswith('.txt') and not is_url(entry):
            paths += _listed(Path(join(root, entry)), folder, keep_missing)
        elif found := _matching(entry, folder, bands or ()):
            paths += found
        elif keep_missing and entry.lower().endswith(SUFFIXES) and glob.escape(entry) == entry:
            paths.append(join(folder, entry))
        else:
            raise FileNotFoundError(
                f'no scene matches {public_name(absolute(join(folder, entry)))!r}: correct the '
                f'path (folders and wildcards pick up {", ".join(SUFFIXES)}; for subfolders '
                "write 'FOLDER/**/*')"
            )
    if not paths:
        raise ValueError(f'scenes={scenes!r} names no scene: give a glob, a folder or a list')
    unique: dict[str, str] = {}
    for path in paths:
        unique.setdefault(absolute(path), path)
    return list(unique.values())


def _is_there(path: str) -> bool:
    """The container of a subdataset may be a folder, as in Zarr."""
    if is_url(path) or BAND in path:
        return True
    file = holder(path)
    return os.path.isfile(file) or (file != path and os.path.isdir(file))


def _matching(entry: str, folder: str, bands: Sequence[Band]) -> list[str]:
    if BAND not in entry:
        return _expand(entry, folder)
    if is_url(path := join(folder, entry)):
        return [path]
    return band_scenes(entry, bands, partial(_expand, folder=folder))


def _expand(entry: str, folder: str) -> list[str]:
    path = join(folder, entry)
    if _is_there(path):
        return [path]
    if os.path.isdir(path):
        folder, entry = path, '*'
    elif os.path.isdir(os.path.dirname(path)):  # A bracket in a folder's name is no wildcard.
        folder, entry = os.path.split(path)
    stem, suffix = os.path.splitext(os.path.expanduser(entry))
    exact_suffix = re.fullmatch(r'\.\w+', suffix)
    if exact_suffix:
        suffix = re.sub('[A-Za-z]', lambda m: f'[{m[0].lower()}{m[0].upper()}]', suffix)
    names = glob.glob(stem + suffix, root_dir=folder or None, recursive=True)
    return sorted(join(folder, n) for n in names if exact_suffix or n.lower().endswith(SUFFIXES))


def _listed(listing: Path, folder: str, keep_missing: bool) -> list[str]:
    try:
        lines = listing.read_text(encoding='utf-8-sig').splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(f'{listing} is not UTF-8 text ({error}): save it as UTF-8') from None
    paths = []
    for number, line in enumerate(lines, 1):
        name = line.strip().replace('\\', '/')
        name = name.strip('"') if holder(name) == name else name
        if not name or name.startswith('#'):
            continue
        # Lists of a data split often give bare names.
        endings = ('', *SUFFIXES, *map(str.upper, SUFFIXES))
        bases = folder, str(listing.parent)
        places = (join(base, name + end) for base in bases for end in endings)
        path = next(filter(_is_there, places), join(folder, name) if keep_missing else None)
        if path is None:
            raise FileNotFoundError(
                f'{listing}, line {number}: no scene {name!r} in {os.path.abspath(folder)} or '
                'beside the list; give one path a line, or the folder as '
                "data_prefix=dict(img='...')"
            )
        paths.append(path)
    return paths


def describe_all(paths: Sequence[str], describe: Callable[[str], Scene]) -> Iterator[Scene]:
    """Yields the scenes in order. Remote scenes are opened concurrently."""
    if not any(map(is_url, paths)):
        yield from map(describe, paths)
        return
    with ThreadPoolExecutor(AT_ONCE, 'mmext-survey') as threads:
        yield from threads.map(describe, paths)


class WithSidecars:
    """Reports a file to ``depends_on``, with the sidecar files that GDAL may open beside it."""

    def __init__(self, depends_on: DependsOn) -> None:
        self._depends_on = depends_on
        self._listings: dict[str, dict[str, list[str]]] = {}  # By folder, then by base name.

    def __call__(self, path: str) -> None:
        path = holder(path)
        self._depends_on(path)
        if is_url(path):
            return
        folder, name = os.path.split(path)
        for sidecar in self._listed(folder).pop(_base_name(name), ()):
            self._depends_on(os.path.join(folder, sidecar))
        if os.path.isdir(path):  # A format such as .gdb is a folder.
            for parts in self._listed(path).values():
                for part in parts:
                    self._depends_on(os.path.join(path, part))

    def _listed(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._listings:
            self._depends_on(folder or '.')
            self._listings[folder] = defaultdict(list)
            with suppress(OSError):
                for name in os.listdir(folder or '.'):
                    self._listings[folder][_base_name(name)].append(name)
        return self._listings[folder]


def _base_name(name: str) -> str:
    return name.partition('.')[0].lower()
