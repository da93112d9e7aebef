"""Labels as COCO JSON, in the pixels of the scenes' files."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import shapely

from mmext.core.turned_boxes import cvat_rotation, turned_corners
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import public_name
from mmext.geo.targets.rle import coco_outline

from .in_pixels import check_size
from .label_file import LabelOptions, Labels, OtherFormat, class_name, from_file_pixels
from .label_text import read_json
from .matching import as_path, match_images, namesake_warnings


def coco_content(path: str) -> dict:
    content = read_json(path)
    if not isinstance(content, dict) or not {'annotations', 'images'} & set(content):
        raise OtherFormat
    if 'data' in content and 'images' not in content:  # A task of Label Studio.
        raise OtherFormat
    return content


def read_coco(path: str, options: LabelOptions) -> 'CocoFile':
    content = coco_content(path)
    try:
        return CocoFile(path, content, options.scenes)
    except KeyError as error:
        raise OtherFormat(f'as COCO JSON, it lacks the key or id {error}') from error
    except (TypeError, AttributeError) as error:
        raise OtherFormat(f'as COCO JSON, it has a value of the wrong type: {error}') from error


class CocoFile:
    """Ids and numbers may be written as text. ``scenes`` are the paths that the file may label."""

    remedy = "make each image's file_name end as its scene's path does"

    def __init__(self, path: str, content: dict, scenes: Sequence[str]) -> None:
        self.path, self.flaws = path, Counter[str]()
        self._images = content['images']
        numbers = self._by_id('images', range(len(self._images)), content)
        names = (class_name(category['name']) for category in content['categories'])
        classes = self._by_id('categories', list(names), content)

        listed = [a for a in content['annotations'] if class_name(a['image_id']) in numbers]
        annotations = [a for a in listed if _is_box(a['bbox'])]
        self.flaws['orphaned'] = len(content['annotations']) - len(listed)
        self.flaws['unusable'] = len(listed) - len(annotations)
        corners = np.array([a['bbox'] for a in annotations], float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        boxes = shapely.box(*corners.T)
        outlines = np.array([self._outline(a.get('segmentation')) for a in annotations], object)
        for row, annotation in enumerate(annotations):
            if angle := cvat_rotation(annotation):
                turned = turned_corners(list(map(float, annotation['bbox'])), angle)
                boxes[row] = outlines[row] = shapely.Polygon(turned)
        crowd = [_is_set(a.get('iscrowd')) or _is_set(a.get('ignore')) for a in annotations]
        self.labels = Labels(
            np.where(shapely.area(outlines) > 0, outlines, boxes),
            np.array([classes[class_name(a['category_id'])] for a in annotations], object),
            np.array(crowd, bool),
            boxes,
            np.array([_number(a.get('area')) for a in annotations]),
        )
        self._rows = defaultdict(list)
        for row, annotation in enumerate(annotations):
            self._rows[numbers[class_name(annotation['image_id'])]].append(row)
        self._names = [image['file_name'] for image in self._images]
        self._matches = match_images(path, self._names, scenes) if scenes else {}
        unlisted = [scene for scene in scenes if scene not in self._matches]
        self.unlisted = frozenset(unlisted)
        self.warnings: Sequence[str] = namesake_warnings(path, unlisted, self._names, self.remedy)

    def _by_id(self, key: str, values: Sequence, content: dict) -> dict:
        found: dict[str, object] = {}
        for entry, value in zip(content[key], values, strict=True):
            if found.setdefault(class_name(entry['id']), value) != value:
                raise ValueError(
                    f'{public_name(self.path)} has two {key} with the id {entry["id"]!r}, as after '
                    'joining two files: give each its own'
                )
        return found

    def _outline(self, segmentation: list | dict | None) -> shapely.Geometry | None:
        try:
            return coco_outline(segmentation) if segmentation else None
        except (ValueError, OverflowError):  # The box is used instead.
            self.flaws['repaired'] += 1
            return None

    def whereabouts(self) -> str:
        names = sorted(os.path.splitext(as_path(name))[0] for name in self._names)
        return f'for images named like {names[:3]}'

    def near(self, scene: Scene, margin: float) -> Labels:
        rows = []
        if (number := self._matches.get(scene.path)) is not None:
            image = self._images[number]
            size = _number(image.get('width')), _number(image.get('height'))
            check_size(self.path, size, scene)
            rows = self._rows[number]
        return from_file_pixels(self.labels.take(np.array(rows, int)), scene)


def _number(value: str | float | None) -> float:
    try:
        return float(math.nan if value is None else value)
    except ValueError:
        return math.nan


def _is_set(flag: str | float | None) -> bool:
    return str(flag).lower() == 'true' or _number(flag) > 0


def _is_box(bbox: list | None) -> bool:
    if not bbox or len(bbox) != 4:
        return False
    x, y, width, height = map(_number, bbox)
    return width > 0 and height > 0 and math.isfinite(x + y + width + height)
