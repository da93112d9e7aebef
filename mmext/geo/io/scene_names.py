"""Parses scene paths, and fills in patterns such as ``{dir}/{stem}.xml`` for a scene."""

import os
import re
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import parse_qs, quote, unquote

from mmext.core.tokens import HIDDEN, without_queries

# Each has the groups: what precedes the file, the file, and what follows it.
_SUBDATASETS = [
    re.compile(form, re.IGNORECASE)
    for form in (
        r'((?:\w+:)+")([^"]+)(".*)',
        r'((?:GTIFF_DIR|NITF_IM|PDF|HEIF|AVIF):\d+:)(.+)()',
        r'((?:NETCDF|HDF5|GPKG|ZARR|OPENFILEGDB|SENTINEL2_\w+):)((?:\w+://[^/]*)?[^:]+)(:.*)',
    )
]
BAND = '{band}'  # In the path of a scene that has a file for each band.
_WEB = re.compile(r'(?:https?|ftp)://', re.IGNORECASE)


def _split(path: str) -> tuple[str, ...]:
    matches = (form.fullmatch(path) for form in _SUBDATASETS)
    return next((match.groups() for match in matches if match), ('', path, ''))


def holder(path: str) -> str:
    """The file that holds a subdataset such as ``NETCDF:"a.nc":red``, or else the path itself."""
    return _split(path)[1]


def is_url(path: str) -> bool:
    path = holder(path)
    return '://' in path or path.startswith('/vsi')


def is_web(path: str) -> bool:
    return bool(_WEB.search(holder(path)))


def absolute(path: str) -> str:
    before, file, after = _split(path)
    return path if is_url(file) else before + os.path.abspath(file) + after


def public_name(path: str) -> str:
    """The path without a token or password, and in characters that any log can hold."""
    before, file, after = _split(path)
    if file.startswith('/vsicurl?'):
        file = parse_qs(file.partition('?')[2]).get('url', [file])[0]
    if is_url(file):  # In a bucket, as on a disk, a question mark may be part of a name.
        file = without_queries(file.partition('?')[0] if is_web(file) else file)
    return os.fsencode(before + file + after).decode(errors='backslashreplace')


def file_name(path: str) -> PurePosixPath:
    file = holder(path)
    if not is_url(file):
        return PurePosixPath(file)
    name = public_name(file)
    name = unquote(name.partition('#')[0]) if is_web(name) else name
    return PurePosixPath(re.sub(r'^\w+://[^/]*(?=/)', '', name))


def scene_stem(path: str) -> str:
    """The stem without the band: T17 for both ``T17_{band}.tif`` and ``T17/{band}.tif``."""
    name = file_name(path)
    if BAND not in name.stem:
        return name.stem
    return re.sub(r'[-_. ]?B?\{band\}(_10m$)?', '', name.stem).strip('-_. ') or name.parent.name


def join(root: str, path: str) -> str:
    before, file, after = _split(path)
    if is_url(file):
        return path
    file = os.path.expanduser(file)
    # One token may sign a whole folder.
    folder, mark, token = root.partition('?') if is_web(root) else (root, '', '')
    signed = '' if os.path.isabs(file) else mark + token
    return before + os.path.join(folder, file) + signed + after


def for_gdal(path: str) -> str:
    """The path in a form that rasterio does not cut short at a ; or a #, and that curl takes."""
    if public_name(path) != path and not is_url(path):
        raise ValueError(
            f'{public_name(path)} has a name that is not UTF-8, which GDAL cannot open: rename it'
        )
    if HIDDEN in path:
        raise ValueError(
            f'{public_name(path)} has lost its token, which the copies of a config leave out: '
            'use the original config'
        )
    if _WEB.match(path):
        return ('/vsicurl/' if ';' in path else '') + path.replace(' ', '%20')
    return re.sub('^(s3|gs|az)://', r'/vsi\1/', path) if '#' in path else path


class FilePattern(NamedTuple):
    """``path`` has been joined to ``root``. Within it, ``{dir}`` is a folder under ``root``."""

    path: str
    root: str = ''

    @classmethod
    def under(cls, root: str | os.PathLike | None, path: str | os.PathLike) -> 'FilePattern':
        root = join('', os.fspath(root or ''))
        return cls(join(root, os.fspath(path)), root)

    def for_scene(self, scene_path: str) -> str:
        escaped = quote if is_web(self.path) else str
        head, marker, tail = self.path.partition('{dir}')
        is_beside = join(self.root, marker).startswith(head + marker)
        stem = escaped(scene_stem(scene_path))
        head, tail = head.replace('{stem}', stem), tail.replace('{stem}', stem)
        if not marker:
            return head
        if is_beside:  # Wherever the scene is, also outside the root.
            file = holder(scene_path)
            return (os.path.dirname(public_name(file) if is_url(file) else file) or '.') + tail
        folder = os.path.relpath(file_name(scene_path).parent, file_name(self.root))
        return head + escaped(folder) + tail
