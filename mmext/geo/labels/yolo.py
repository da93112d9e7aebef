"""Labels as YOLO's text: a file for each image, and a line for each box or outline."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import shapely
import yaml

from mmext.geo.io.geometry import polygonal
from mmext.geo.io.scene_names import file_name, is_url, public_name

from .in_pixels import PixelFile
from .label_file import LabelOptions, Labels, OtherFormat, class_name
from .label_text import number, read_text

# Where labelling tools keep the names of the classes, in the labels' folder or up to two above it.
NAME_FILES = ('classes.txt', 'obj.names', 'data.yaml', 'dataset.yaml')
_MOST_OVERHANG = 0.5  # Of the image's side. A coordinate further out is not a share.


def read_yolo(path: str, options: LabelOptions) -> PixelFile:
    if file_name(path).suffix.lower() != '.txt':
        raise OtherFormat
    known, source = _stored_names(path)
    if not known and not any(key.isdecimal() for key in options.mapped):
        known, source = dict(enumerate(options.classes)), "the dataset's classes"
    shapes, names = [], []
    for count, line in enumerate(read_text(path).splitlines(), 1):
        if not (cells := line.partition('#')[0].split()):
            continue
        place = f'{public_name(path)}, line {count}'
        if len(cells) in (15, 16) and cells[0].isalpha():  # As in KITTI's labels.
            raise OtherFormat
        kind, *values = (number(cell, place) for cell in cells)
        is_mapped = class_name(kind) in options.mapped
        if not is_mapped and (kind not in known if known else kind < 0 or not kind.is_integer()):
            listed = f', and {source} has {len(known)}' if known else ''
            raise ValueError(
                f'{place}: {cells[0]} is not the number of a class. They count from 0{listed}: '
                "name them all, or choose some as in class_map={'0': 'tree'}"
            )
        shapes.append(_shape(values, place))
        names.append(class_name(kind if is_mapped else known.get(int(kind), kind)))
    labels = Labels(np.array(shapes, object), np.array(names, object), np.zeros(len(names), bool))
    return PixelFile.of_one_image(path, labels, options.scenes, in_shares=True)


def _shape(values: Sequence[float], place: str) -> shapely.Geometry:
    is_box = len(values) in (4, 5)  # A model's output ends in a score.
    if not is_box and (len(values) < 6 or len(values) % 2):
        raise ValueError(
            f'{place} has {len(values)} numbers after the class: give x, y, width and height, or '
            'the x and y of each corner'
        )
    if far := [value for value in values if abs(value - 0.5) > 0.5 + _MOST_OVERHANG]:
        raise ValueError(
            f"{place}: {far[0]:g} is not a share of the image's side: divide pixels by its width "
            'and height'
        )
    if is_box:
        x, y, width, height = values[:4]
        return shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return polygonal(shapely.Polygon(np.reshape(values, (-1, 2))))


def name_files(path: str) -> list[Path]:
    """The files that may name the classes of a label file, the nearest first."""
    if is_url(path) or not path.lower().endswith('.txt'):
        return []
    folders = Path(os.path.abspath(path)).parents[:3]
    return [folder / name for folder in folders for name in NAME_FILES]


def _stored_names(path: str) -> tuple[dict[int, object], str]:
    """The name of each class number, and the file that gives them."""
    for file in filter(os.path.isfile, name_files(path)):
        text = read_text(str(file))
        if file.suffix != '.yaml':
            return dict(enumerate(text.strip().splitlines())), str(file)
        try:
            content = yaml.safe_load(text)
        except yaml.YAMLError as error:
            raise ValueError(f'{file} is not valid YAML ({error}): repair it') from None
        if isinstance(content, dict) and isinstance(names := content.get('names'), dict | list):
            return by_number(names, file), str(file)
    return {}, ''


def by_number(names: dict | list, file: Path) -> dict[int, object]:
    """From the ``names`` of a data.yaml."""
    pairs = names.items() if isinstance(names, dict) else list(enumerate(names))
    if odd := [key for key, _ in pairs if not str(key).isdecimal()]:
        raise ValueError(f'{file} has {odd[0]!r} for the number of a class: count them from 0')
    return {int(key): name for key, name in pairs}
