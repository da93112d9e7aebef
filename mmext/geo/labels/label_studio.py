"""Labels as Label Studio's JSON or JSON-MIN. Coordinates are percentages of the image's sides."""

import re
from collections.abc import Iterator
from urllib.parse import unquote

import numpy as np
import shapely
from shapely import affinity

from mmext.core.turned_boxes import turned_corners
from mmext.geo.io.scene_names import file_name, public_name

from .in_pixels import DrawnShape, PixelFile, ellipse, gathered, polygon
from .label_file import LabelOptions, OtherFormat, reading_as
from .label_text import read_json
from .matching import refuse_namesakes

_UPLOADED = re.compile(r'/data/upload/(\d+/)?([0-9a-f]{8}-)?|/data/local-files/\?d=')


def read_label_studio(path: str, options: LabelOptions) -> PixelFile:
    content = read_json(path)
    tasks = [content] if isinstance(content, dict) else content
    first = tasks[0] if isinstance(tasks, list) and tasks else None
    if not isinstance(first, dict) or not {'data', 'annotation_id'} & set(first):
        raise OtherFormat
    assert isinstance(tasks, list)
    with reading_as("Label Studio's JSON"):
        # JSON-MIN repeats a task for each person who has labelled it. The last with labels counts.
        regions: dict[str, list[dict]] = {}
        for task in tasks:
            regions[_image(task)] = list(_regions(task)) or regions.get(_image(task), [])
    # An upload loses the spaces and brackets of its name.
    names = (file_name(scene).name for scene in options.scenes)
    uploaded = {re.sub(r'[^-\w.]', '', name.replace(' ', '_')): name for name in names}
    plain = {image: unquote(_UPLOADED.sub('', image)) for image in regions}
    plain = {image: uploaded.get(name, name) for image, name in plain.items()}
    refuse_namesakes(path, list(plain.values()))
    regions = {plain[image]: drawn for image, drawn in regions.items()}
    if any('rle' in region for drawn in regions.values() for region in drawn):
        raise ValueError(
            f'{public_name(path)} has brush labels, which cannot be read: export them with '
            "Label Studio's format 'Brush labels to COCO'"
        )
    with reading_as("Label Studio's JSON"):
        labels, images = gathered(
            DrawnShape(_shape(region), _name(region), image)
            for image, drawn in regions.items()
            for region in drawn
        )
    sizes = dict.fromkeys(regions, (0.0, 0.0))
    return PixelFile(path, labels, options.scenes, images, sizes, in_shares=True)


def _image(task: dict) -> str:
    data = task.get('data', task)
    texts = (value for value in data.values() if isinstance(value, str))
    return data.get('image') or next((text for text in texts if '/' in text), None) or data['image']


def _regions(task: dict) -> Iterator[dict]:
    regions: dict[object, dict] = {}  # A shape and its class may be two results.
    if 'data' not in task:
        for item in (item for value in task.values() if isinstance(value, list) for item in value):
            if isinstance(item, dict) and 'original_width' in item:
                shape = repr([item.get(key) for key in ('x', 'y', 'width', 'height', 'points')])
                regions.setdefault(shape, {}).update(item)
        yield from regions.values()
        return
    done = [entry for entry in task['annotations'] if not entry.get('was_cancelled')]
    done.sort(key=lambda entry: (bool(entry.get('ground_truth')), entry.get('updated_at') or ''))
    for number, result in enumerate(done[-1]['result'] if done else ()):
        if 'original_width' in result:
            regions.setdefault(result.get('id', number), {}).update(result | result['value'])
    yield from regions.values()


def _name(region: dict) -> object:
    return next((names[0] for key, names in region.items() if key.endswith('labels') and names), '')


def _shape(region: dict) -> shapely.Geometry | None:
    """In shares of the sides. Angles refer to pixels, so shapes are rotated before scaling."""
    size = np.array([region['original_width'], region['original_height']], float)
    if 'points' in region:
        return polygon(np.array(region['points'], float) / 100)
    x, y = np.array([region['x'], region['y']], float) * size / 100
    angle = float(region.get('rotation') or 0)
    if 'radiusX' in region:
        across, down = np.array([region['radiusX'], region['radiusY']], float) * size / 100
        shape = ellipse(x, y, across, down, angle)
    elif 'height' in region:
        width, height = np.array([region['width'], region['height']], float) * size / 100
        shape = polygon(turned_corners((x, y, width, height), angle, pivot=(x, y)))
    else:
        shape = shapely.Point(x, y) if np.isfinite(x + y) else None
    return shape and affinity.scale(shape, *1 / size, origin=(0, 0))
