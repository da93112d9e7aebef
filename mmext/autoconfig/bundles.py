"""Datasets that come whole, with their own split: YOLO's ``data.yaml``, and Roboflow's exports."""

import glob
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from mmext.geo.io.find_scenes import SUFFIXES, find_scenes
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.labels.label_file import class_name
from mmext.geo.labels.label_text import read_text
from mmext.geo.labels.yolo import by_number

_PARTS = dict(train=('train',), val=('val', 'valid'), test=('test',))
_MOST_NUMBER = 10_000
_FOR_ALL = ('_annotations.coco.json', '_annotations.csv')  # Roboflow puts one beside the images.


class LabelledScenes(NamedTuple):
    scenes: list[str]
    labels: list[str]


class Bundle(NamedTuple):
    parts: dict[str, LabelledScenes]  # 'train', and perhaps 'val' and 'test'.
    classes: list[str]  # By YOLO's numbers. Empty where the labels name them.
    notes: Sequence[str] = ()

    @classmethod
    def at(cls, given: str) -> 'Bundle':
        path = Path(os.path.abspath(given))
        if path.is_dir() and (path / 'data.yaml').is_file():
            path /= 'data.yaml'
        if path.suffix.lower() in ('.yaml', '.yml'):
            return _described(path)
        found = {
            part: [str(folder / 'images' if (folder / 'images').is_dir() else folder)]
            for part, names in _PARTS.items()
            for folder in filter(Path.is_dir, map(path.joinpath, names))
        }
        if 'train' not in found:
            remedy = 'unpack it, and give its folder' if path.suffix == '.zip' else 'give --labels'
            raise ValueError(
                f"{given} is neither YOLO's data.yaml nor a folder with train/ and its labels: {remedy}"
            )
        return _bundle(found, [])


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
                parts[part] = [one for place in found if place for one in _images(place)]
            # Roboflow names all three, also those that have no image.
            elif part == 'train' or (part == 'val' and 'roboflow' not in content):
                raise FileNotFoundError(
                    f'{path} has {part}: {listed[found.index(None)]}, which is not there: give '
                    "it from that file's folder"
                )
    names = by_number(content.get('names') or [], path)
    classes = [
        class_name(names.get(n, n)) for n in range(min(max(names, default=-1), _MOST_NUMBER) + 1)
    ]
    return _bundle(parts, classes)


def _bundle(scenes: dict[str, list[str]], classes: list[str]) -> Bundle:
    parts, notes = dict(train=_labelled(scenes['train'])), []
    # The smallest sample datasets validate on their training images.
    for part in (part for part in scenes if scenes[part] != scenes['train']):
        try:
            parts[part] = _labelled(scenes[part])
        except FileNotFoundError:
            if part == 'val':
                raise
            notes.append('The test part has no labels, so `mmext test` scores the validation part.')
    if 'val' not in parts:
        notes.append(
            'The dataset has no validation part of its own, so its training part is split.'
        )
    return Bundle(parts, classes, notes)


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
        lines = filter(None, map(str.strip, read_text(str(place)).replace('\\', '/').splitlines()))
        return [_listed(place, line) for line in lines]
    folders = {file.parent for file in place.rglob('*') if file.name.lower().endswith(SUFFIXES)}
    return sorted(map(str, folders or [place]))


def _listed(listing: Path, line: str) -> str:
    """CVAT begins each with data/, and others with a folder of their own machine."""
    parts = Path(line).parts
    for place in (listing.parent.joinpath(*parts[start:]) for start in range(len(parts))):
        if place.is_file():
            return os.path.abspath(place)
    raise FileNotFoundError(
        f"{listing} has {line}, which is not there: give it from that file's folder"
    )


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
