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
    files = (f for f in found if os.path.isfile(f) and not f.lower().endswith(_NOT_LABELS))
    return sorted(files) or [path]


def label_files(
    patterns: Sequence[FilePattern], scenes: Sequence[str], options: LabelOptions
) -> dict[str, list[str]]:
    """Maps each label file to its scenes' paths. A file may be missing, or have no scene."""
    files: dict[str, dict[str, None]] = defaultdict(dict)
    spellings: dict[str, str] = {}
    for pattern in patterns:
        named = defaultdict(list)
        for scene in scenes:
            named[pattern.for_scene(scene)].append(scene)
        must_match = len(patterns) > 1 and not is_url(pattern.path)
        if must_match and not any(os.path.exists(expanded(name)[0]) for name in named):
            raise FileNotFoundError(
                f'no label file matches {absolute(pattern.path)}: correct the path'
            )
        for name, group in named.items():
            found = expanded(name)
            if found == [name] or '{stem}' in pattern.path:
                assigned = dict.fromkeys(found, group)
            else:
                assigned = _assign(name, found, group, options)
            for path, labelled in assigned.items():
                files[spellings.setdefault(absolute(path), path)] |= dict.fromkeys(labelled)
    return {path: list(labelled) for path, labelled in files.items()}


def _assign(
    wildcard: str, paths: list[str], scenes: list[str], options: LabelOptions
) -> dict[str, list[str]]:
    """The scenes of each file that a wildcard found. A file may label one image or many."""
    suffixes = {scene_stem(scene): file_name(scene).suffix for scene in scenes}
    assigned: dict[str, list[str]] = {path: [] for path in paths}
    images = {}  # The path that each file's image would have if it lay beside the file.
    for path in paths:
        stem = file_name(path).stem
        if stem not in suffixes:
            file = read_labels(path, options)
            if not isinstance(file, PixelFile) or file.image is None:
                assigned[path] = scenes
                continue
            stem = as_path(file.image).stem
        if stem in suffixes:
            images[path] = os.path.join(os.path.dirname(absolute(path)), stem + suffixes[stem])
    owners = list(images)
    for scene, number in match_images(wildcard, list(images.values()), scenes).items():
        assigned[owners[number]].append(scene)
    return assigned
