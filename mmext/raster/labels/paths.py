"""Turns ``ann_file`` into label files, each with the scenes that it may label."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

from mmext.raster.scenes.names import file_name, is_url, scene_stem
from mmext.raster.scenes.paths import SUFFIXES, SceneSpec
from mmext.raster.scenes.patterns import FilePattern

from .formats import read_labels
from .in_pixels import PixelFile
from .label_file import LabelOptions
from .matching import as_path, match_images
from .yolo import NAME_FILES

# A wildcard passes over these.
_NOT_LABELS = (
    *SUFFIXES,
    *NAME_FILES,
    '.aux.xml',
    '.shp.xml',
    '.shx',
    '.dbf',
    '.prj',
    '.cpg',
    '.qmd',
)


def label_patterns(root: str | os.PathLike | None, ann_file: SceneSpec | None) -> list[FilePattern]:
    entries = [ann_file] if isinstance(ann_file, str | os.PathLike) else ann_file or ()
    return [FilePattern.under(root, entry) for entry in entries if entry]


def expanded(path: str) -> list[str]:
    """Only a star is a wildcard, since the names of scenes and folders may have brackets."""
    if is_url(path) or '*' not in path or os.path.exists(path):
        return [path]
    found = glob.glob(glob.escape(path).replace('[*]', '*'), recursive=True)
    files = (own for own in found if os.path.isfile(own) and not own.lower().endswith(_NOT_LABELS))
    return sorted(files) or [path]


def label_files(
    patterns: Sequence[FilePattern], scenes: Sequence[str], options: LabelOptions
) -> dict[str, list[str]]:
    """The paths of the scenes, by that of each file. A file need not exist."""
    by_stem = defaultdict(list)
    for scene in scenes:
        by_stem[scene_stem(scene)].append(scene)

    @cache
    def meant_by(path: str) -> Sequence[str]:
        """For a file that a wildcard has found, and that may be of any image or of many."""
        name = path
        if file_name(path).stem not in by_stem:
            file = read_labels(path, options)
            if not isinstance(file, PixelFile) or file.image is None:
                return scenes
            name = file.image or path
        return list(match_images(path, [name], by_stem.get(as_path(name).stem, ())))

    files: dict[str, dict[str, None]] = defaultdict(dict)
    for pattern in patterns:
        named = defaultdict(list)
        for scene in scenes:
            named[pattern.for_scene(scene)].append(scene)
        for name, own in named.items():
            allowed = set(own)
            for path in expanded(name):
                meant = own if path == name or '{stem}' in pattern.path else meant_by(path)
                files[path] |= dict.fromkeys(filter(allowed.__contains__, meant))
    return {path: list(own) for path, own in files.items() if own}
