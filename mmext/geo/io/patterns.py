"""The file that a pattern such as ``{dir}/{stem}.xml`` names for a scene."""

import os
from typing import NamedTuple
from urllib.parse import quote

from .scene_names import file_name, holder, is_url, is_web, join, public_name, scene_stem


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
        head, tail = (
            part.replace('{stem}', escaped(scene_stem(scene_path))) for part in (head, tail)
        )
        if not marker:
            return head
        if is_beside:  # Wherever the scene is, also outside the root.
            file = holder(scene_path)
            return (os.path.dirname(public_name(file) if is_url(file) else file) or '.') + tail
        folder = os.path.relpath(file_name(scene_path).parent, file_name(self.root))
        return head + escaped(folder) + tail
