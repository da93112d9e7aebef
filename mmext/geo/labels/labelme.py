"""Labels as LabelMe's JSON: a file for each image."""

import base64
import io
from collections.abc import Iterator

import numpy as np
import shapely
from PIL import Image
from shapely import affinity

from mmext.geo.io.geometry import mask_outline

from .in_pixels import DrawnShape, PixelFile, ellipse, gathered, polygon
from .label_file import LabelOptions, OtherFormat, reading_as
from .label_text import read_json


def read_labelme(path: str, options: LabelOptions) -> PixelFile:
    content = read_json(path)
    if not isinstance(content, dict) or 'shapes' not in content:
        raise OtherFormat
    with reading_as('LabelMe JSON'):
        labels, _ = gathered(
            DrawnShape(shape, item['label'], '', item.get('group_id'), bool(item.get('difficult')))
            for item in content['shapes']
            for shape in _shapes(item)
        )
        size = float(content.get('imageWidth') or 0), float(content.get('imageHeight') or 0)
        image = str(content.get('imagePath') or '')
    return PixelFile.of_one_image(path, labels, options.scenes, image, size)


def _shapes(entry: dict) -> Iterator[shapely.Geometry | None]:
    kind = entry.get('shape_type') or 'polygon'
    points = np.array(entry['points'], float).reshape(-1, 2)
    if kind in ('point', 'points'):
        yield from shapely.points(points)
    elif kind == 'rectangle' and len(points) == 2:  # From any corner to the opposite one.
        yield shapely.box(*points.min(axis=0), *points.max(axis=0))
    elif kind == 'circle':
        radius = float(np.linalg.norm(points[1] - points[0]))
        yield ellipse(points[0, 0], points[0, 1], radius, radius)
    elif kind == 'mask':
        png = Image.open(io.BytesIO(base64.b64decode(entry['mask'])))
        outline = mask_outline(np.asarray(png.convert('L')) > 0)
        yield affinity.translate(outline, *points.min(axis=0))
    else:
        yield None if kind in ('line', 'linestrip') else polygon(points)
