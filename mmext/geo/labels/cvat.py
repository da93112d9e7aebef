"""Labels as CVAT's XML for images: one file for all of them."""

from collections.abc import Iterator
from xml.etree.ElementTree import Element

import numpy as np
import shapely
from shapely import affinity

from mmext.core.turned_boxes import turned_corners
from mmext.geo.io.geometry import mask_outline
from mmext.geo.io.scene_names import public_name

from .in_pixels import DrawnShape, PixelFile, ellipse, gathered, polygon
from .label_file import LabelOptions, OtherFormat, reading_as
from .label_text import read_xml
from .matching import refuse_namesakes


def read_cvat(path: str, options: LabelOptions) -> PixelFile:
    root = read_xml(path)
    if root.tag != 'annotations':
        raise OtherFormat
    if root.find('track') is not None:
        raise ValueError(
            f"{public_name(path)} has the tracks of a video: export it as 'CVAT for images'"
        )
    # An export has the images of each subset in a folder of that name.
    entries = list(root.iter('image'))
    listed = [f'{image.get("subset", "")}/{image.get("name")}'.lstrip('/') for image in entries]
    refuse_namesakes(path, listed)
    images = dict(zip(listed, entries, strict=True))
    with reading_as("CVAT's XML"):
        sizes = {name: _numbers(image, 'width', 'height') for name, image in images.items()}
        labels, names = gathered(
            DrawnShape(shape, entry.attrib['label'], name, int(entry.get('group_id', 0)) or None)
            for name, image in images.items()
            for entry in image
            if entry.tag != 'tag'
            for shape in _shapes(entry)
        )
    return PixelFile(path, labels, options.scenes, names, sizes)


def _numbers(entry: Element, *names: str) -> tuple:
    return tuple(float(entry.attrib[name]) for name in names)


def _shapes(entry: Element) -> Iterator[shapely.Geometry | None]:
    angle = float(entry.get('rotation', 0))
    if entry.tag == 'box':
        left, top, right, bottom = _numbers(entry, 'xtl', 'ytl', 'xbr', 'ybr')
        yield polygon(turned_corners((left, top, right - left, bottom - top), angle))
    elif entry.tag == 'ellipse':
        x, y, across, down = _numbers(entry, 'cx', 'cy', 'rx', 'ry')
        yield ellipse(x, y, across, down, angle)
    elif entry.tag == 'mask':  # Runs go along the rows of the box. The first run is background.
        left, top, width, height = _numbers(entry, 'left', 'top', 'width', 'height')
        runs = np.array(entry.attrib['rle'].split(','), int)
        if runs.sum() != width * height:
            raise ValueError("a mask's runs do not fill its box")
        pixels = np.repeat(np.arange(len(runs)) % 2 > 0, runs).reshape(int(height), int(width))
        yield affinity.translate(mask_outline(pixels), left, top)
    elif entry.tag in ('polygon', 'points'):
        points = np.array([pair.split(',') for pair in entry.attrib['points'].split(';')], float)
        yield from shapely.points(points) if entry.tag == 'points' else [polygon(points)]
    else:
        yield None
