"""Labels as DOTA's text: a file for each image, and a line with four corners for each object."""

import re

from mmext.geo.io.scene_names import file_name, public_name

from .in_pixels import DrawnShape, PixelFile, gathered, polygon
from .label_file import LabelOptions, OtherFormat
from .label_text import number, read_text

_HEADER = re.compile(r'(imagesource|gsd|acquisition dates?)\s*:', re.IGNORECASE)
# YOLO's lines have only numbers, and none after the first is 2 or more.
_OBJECT = re.compile(r'([-+.\deE]+\s+){8}(?![-+.\deE]+(\s|$))\S|(?=.+\s\d\d)(\S+\s+){9}[012]$')


def read_dota(path: str, options: LabelOptions) -> PixelFile:
    if file_name(path).suffix.lower() != '.txt':
        raise OtherFormat
    lines = [line.partition('#')[0].strip() for line in read_text(path).splitlines()]
    if not any(_HEADER.match(line) or _OBJECT.match(line) for line in lines):
        raise OtherFormat
    labels, _ = gathered(
        _object(line.split(), f'{public_name(path)}, line {count}')
        for count, line in enumerate(lines, 1)
        if line and not _HEADER.match(line)
    )
    return PixelFile.of_one_image(path, labels, options.scenes)


def _object(cells: list[str], place: str) -> DrawnShape:
    if len(cells) < 9:
        raise ValueError(f'{place} has {len(cells)} values: give four corners, and then the class')
    is_difficult = len(cells) > 9 and cells[-1].isdecimal() and int(cells.pop()) > 0
    corners = [number(cell, place) for cell in cells[:8]]
    return DrawnShape(polygon(corners), ' '.join(cells[8:]), ignored=is_difficult)
