"""Labels as Pascal VOC's XML: a file for each image."""

from xml.etree import ElementTree

import numpy as np
import shapely

from mmext.geo.io.scene_names import public_name

from .in_pixels import PixelFile
from .label_file import LabelOptions, Labels, OtherFormat, class_name
from .label_text import number, read_xml

_CORNERS = ('xmin', 'ymin', 'xmax', 'ymax')


def read_voc(path: str, options: LabelOptions) -> PixelFile:
    root = read_xml(path)
    if root.tag.rpartition('}')[2] != 'annotation':
        raise OtherFormat

    name, objects = public_name(path), root.findall('{*}object')
    boxes, names = np.empty((len(objects), 4)), np.empty(len(objects), object)
    for row, entry in enumerate(objects):
        place = f'{name}, object {row + 1}'
        boxes[row] = [number(_text(entry, f'bndbox/{c}', place), place) for c in _CORNERS]
        names[row] = class_name(_text(entry, 'name', place))
    # VOC counts pixels from 1, and a box includes its last.
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    flags = (entry.findtext('{*}difficult', '').strip().lower() for entry in objects)
    difficult = np.array([flag in ('1', 'true') for flag in flags], bool)
    labels = Labels(shapely.box(*(low - 1).T, *high.T), names, difficult)

    sides = (root.findtext(f'{{*}}size/{{*}}{side}', '').strip() for side in ('width', 'height'))
    width, height = (number(side or '0', f'{name}, size') for side in sides)
    image = root.findtext('{*}filename', '').strip()
    return PixelFile.of_one_image(path, labels, options.scenes, image, (width, height))


def _text(entry: ElementTree.Element, tags: str, place: str) -> str:
    if not (text := entry.findtext('{*}' + tags.replace('/', '/{*}'), '').strip()):
        raise ValueError(f'{place} has no {tags}: give each object a name and a bndbox')
    return text
