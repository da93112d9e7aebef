"""Datasets that come whole, with their own split: YOLO's ``data.yaml``, and Roboflow's exports."""

import glob
import os
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import yaml

from mmext.geo.io.find_scenes import SUFFIXES, find_scenes
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.labels.label_file import class_name
from mmext.geo.labels.label_text import read_text

_PARTS = dict(train=('train',), val=('val', 'valid'), test=('test',))
_FOR_ALL = ('_annotations.coco.json', '_annotations.csv')  # Roboflow puts one beside the images.


class LabelledScenes(NamedTuple):
    scenes: list[str]
    labels: list[str]


class Bundle(NamedTuple):
    parts: dict[str, LabelledScenes]  # 'train', and perhaps 'val' and 'test'.
    classes: list[str]  # Empty where the labels name them.

    @classmethod
    def at(cls, given: str) -> 'Bundle':
        path = Path(os.path.abspath(given))
        if path.is_dir() and (path / 'data.yaml').is_file():
            path /= 'data.yaml'
        if path.suffix.lower() in ('.yaml', '.yml'):
            return _described(path)
        parts = {
            part: _labelled([str(folder / 'images' if (folder / 'images').is_dir() else folder)])
            for part, names in _PARTS.items()
            for folder in filter(Path.is_dir, map(path.joinpath, names))
        }
        if 'train' not in parts:
            remedy = 'unpack it, and give its folder' if path.suffix == '.zip' else 'give --labels'
            raise ValueError(
                f"{given} is neither YOLO's data.yaml nor a folder with train/ and its labels: {remedy}"
            )
        return cls(parts, [])


def _described(path: Path) -> Bundle:
    try:
        content = yaml.safe_load(read_text(str(path)))
    except yaml.YAMLError as error:
        raise ValueError(f'{path} is not valid YAML ({error}): repair it') from None
    if not (isinstance(content, dict) and content.get('train')):
        raise ValueError(f"{path} has no 'train', which says where the images are: add it")
    if 'kpt_shape' in content:
        raise ValueError(
            f'{path} is for keypoints, which mmext does not learn: export boxes or outlines'
        )
    parts = {}
    for part, keys in _PARTS.items():
        if entries := next(filter(None, map(content.get, keys)), None):
            listed = entries if isinstance(entries, list) else [entries]
            found = [_located(path, str(content.get('path') or ''), str(one)) for one in listed]
            if None not in found:
                parts[part] = _labelled([one for place in found if place for one in _images(place)])
            elif part != 'test':  # Roboflow names that one even if it has no image.
                raise FileNotFoundError(
                    f'{path} has {part}: {listed[found.index(None)]}, which is not there: give '
                    "it from that file's folder"
                )
    names = content.get('names') or []
    if isinstance(names, dict):
        names = [names.get(number, number) for number in range(max(names) + 1)]
    # The smallest sample datasets validate on their training images.
    parts = {key: one for key, one in parts.items() if key == 'train' or one != parts['train']}
    return Bundle(parts, list(map(class_name, names)))


def _located(description: Path, root: str, entry: str) -> Path | None:
    """``path`` is often of its author's machine. Roboflow writes ../train for the train beside it."""
    here, entry = description.parent, entry.replace('\\', '/')
    roots = here / os.path.expanduser(root), here.parent / Path(root).name, here, Path(root)
    names = entry.removeprefix('../'), entry
    places = (base / name for name in names for base in (roots if root else [here]))
    return next((Path(os.path.abspath(place)) for place in places if place.exists()), None)


def _images(place: Path) -> list[str]:
    """YOLO also looks in subfolders."""
    if place.is_file():
        return find_scenes(str(place), str(place.parent))
    folders = {file.parent for file in place.rglob('*') if file.name.lower().endswith(SUFFIXES)}
    return sorted(map(str, folders or [place]))


def _labelled(scenes: list[str]) -> LabelledScenes:
    paths = find_scenes(scenes)
    labels = list(dict.fromkeys(map(_labels_for, dict.fromkeys(Path(p).parent for p in paths))))
    stem, count = Counter(map(scene_stem, paths)).most_common(1)[0]
    if count > 1:
        raise ValueError(
            f'{count} images in {scenes[0]} and beside it are named {stem!r}, so their labels '
            'cannot be told apart: rename them'
        )
    return LabelledScenes(scenes, labels)


def _labels_for(images: Path) -> str:
    head, found, tail = f'{images}/'.rpartition('/images/')
    folders = [Path(f'{head}/{name}/{tail}') for name in ('labels', 'labelTxt') if found]
    for folder in filter(Path.is_dir, folders):
        return f'{folder}/{{stem}}.txt'
    for file in filter(Path.is_file, map(images.joinpath, _FOR_ALL)):
        return str(file)
    for suffix in ('xml', 'txt', 'json'):
        if glob.glob(f'{glob.escape(str(images))}/[!_]*.{suffix}'):
            return f'{images}/{{stem}}.{suffix}'
    raise FileNotFoundError(
        f'{images} has no labels, neither beside the images nor in a folder labels/: export them '
        'as YOLO, COCO or Pascal VOC, or give the images and --labels'
    )
