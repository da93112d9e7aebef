"""Turns ``ann_file`` into label files, each with the scenes that it may label."""

import glob
import os
from collections import defaultdict
from collections.abc import Sequence

from mmext.geo.io.find_scenes import SUFFIXES, SceneSpec
from mmext.geo.io.scene_names import FilePattern, absolute, file_name, is_url, scene_stem

from .formats import read_labels
from .in_pixels import PixelFile
from .label_file import LabelOptions
from .matching import as_path, match_images
from .yolo import NAME_FILES

# A wildcard passes over these.
_SIDECARS = ('.aux.xml', '.shp.xml', '.shx', '.dbf', '.prj', '.cpg', '.qmd')
_NOT_LABELS = (*SUFFIXES, *NAME_FILES, *_SIDECARS)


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
    """The paths of the scenes, by that of each file. A file need not exist, or have any."""
    files: dict[str, dict[str, None]] = defaultdict(dict)
    spellings: dict[str, str] = {}
    for pattern in patterns:
        named = defaultdict(list)
        for scene in scenes:
            named[pattern.for_scene(scene)].append(scene)
        is_local = not is_url(pattern.path)
        if (
            len(patterns) > 1
            and is_local
            and not any(os.path.exists(expanded(n)[0]) for n in named)
        ):
            raise FileNotFoundError(
                f'no label file matches {absolute(pattern.path)}: correct the path'
            )
        for name, own in named.items():
            found = expanded(name)
            is_plain = found == [name] or '{stem}' in pattern.path
            dealt = dict.fromkeys(found, own) if is_plain else _dealt(name, found, own, options)
            for path, meant in dealt.items():
                files[spellings.setdefault(absolute(path), path)] |= dict.fromkeys(meant)
    return {path: list(own) for path, own in files.items()}


def _dealt(
    wildcard: str, paths: list[str], scenes: list[str], options: LabelOptions
) -> dict[str, list[str]]:
    """The scenes of each file that a wildcard has found, which may be of one image or of many."""
    suffixes = {scene_stem(scene): file_name(scene).suffix for scene in scenes}
    dealt: dict[str, list[str]] = {path: [] for path in paths}
    images = {}  # Where the image of each file would lie, if it were beside that.
    for path in paths:
        stem = file_name(path).stem
        if stem not in suffixes:
            file = read_labels(path, options)
            if not isinstance(file, PixelFile) or file.image is None:
                dealt[path] = scenes
                continue
            stem = as_path(file.image).stem
        if stem in suffixes:
            images[path] = os.path.join(os.path.dirname(absolute(path)), stem + suffixes[stem])
    owners = list(images)
    for scene, number in match_images(wildcard, list(images.values()), scenes).items():
        dealt[owners[number]].append(scene)
    return dealt
