"""Labels as COCO JSON, in the pixels that the scenes' files store."""

import json
import math
from collections import Counter, defaultdict
from pathlib import Path, PurePosixPath

import numpy as np
import shapely
from pycocotools import mask as coco_mask

from mmext.raster.scenes.geometry import mask_outline, polygonal
from mmext.raster.scenes.paths import file_name
from mmext.raster.scenes.scene import Scene

from .label_file import LabelOptions, Labels, OtherFormat, class_name, from_file_pixels


def read_coco(path: str, options: LabelOptions) -> 'CocoFile':
    if path.lower().endswith('json'):
        try:
            content = json.loads(Path(path).read_bytes())
            if 'annotations' in content:
                return CocoFile(path, content)
        except KeyError as error:
            raise OtherFormat(f'as COCO JSON, it lacks the key or id {error}') from error
        except (ValueError, TypeError) as error:
            raise OtherFormat(str(error)) from error
    raise OtherFormat


class CocoFile:
    def __init__(self, path: str, content: dict) -> None:
        self.path = path
        names = {category['id']: class_name(category['name']) for category in content['categories']}
        annotations = [a for a in content['annotations'] if _is_box(a['bbox'])]
        self.flaws = Counter(unusable=len(content['annotations']) - len(annotations))
        corners = np.array([a['bbox'] for a in annotations], float).reshape(-1, 4)
        corners[:, 2:] += corners[:, :2]
        boxes = shapely.box(*corners.T)
        outlines = np.array([_coco_outline(a.get('segmentation')) for a in annotations], object)
        self.labels = Labels(
            np.where(shapely.area(outlines) > 0, outlines, boxes),
            np.array([names[a['category_id']] for a in annotations], object),
            np.array([a.get('iscrowd', 0) or a.get('ignore', 0) for a in annotations], bool),
            boxes,
        )
        self._rows = defaultdict(list)
        for row, annotation in enumerate(annotations):
            self._rows[annotation['image_id']].append(row)
        self._images = defaultdict(list)
        for image in content['images']:
            name = PurePosixPath(image['file_name'].replace('\\', '/'))
            self._images[name.stem].append((name, image))

    def whereabouts(self) -> str:
        return f'for images named like {sorted(self._images)[:3]}'

    def near(self, scene: Scene, margin: float) -> Labels:
        image = self._image(scene)
        rows = np.array(self._rows[image['id']] if image else [], int)
        labels = self.labels
        assert labels.names is not None and labels.boxes is not None
        own = Labels(
            labels.geometries[rows], labels.names[rows], labels.crowd[rows], labels.boxes[rows]
        )
        return from_file_pixels(own, scene)

    def _image(self, scene: Scene) -> dict | None:
        path = file_name(scene.path)
        found = self._images.get(path.stem, [])
        if len(found) > 1:
            found = [(n, image) for n, image in found if path.parts[-len(n.parts) :] == n.parts]
            if len(found) != 1:
                raise ValueError(
                    f'{self.path} has several images named {path.stem!r}: make the file_name of '
                    f'exactly one of them end as {scene.path} does'
                )
        if not found:
            return None
        image, actual = found[0][1], (scene.native.width, scene.native.height)
        stated = (image.get('width') or actual[0], image.get('height') or actual[1])
        if stated != actual:
            raise ValueError(
                f'{self.path} labels {path.name} at {stated} pixels, but {scene.path} has '
                f"{actual}: COCO labels must be in the scene's own pixels"
            )
        return image


def _is_box(bbox: list) -> bool:
    x, y, width, height = (math.nan if value is None else float(value) for value in bbox)
    return width > 0 and height > 0 and math.isfinite(x + y + width + height)


def _coco_outline(segmentation: list | dict | None) -> shapely.Geometry | None:
    if not segmentation:
        return None
    if isinstance(segmentation, dict):
        if isinstance(segmentation['counts'], list):
            segmentation = coco_mask.frPyObjects(segmentation, *segmentation['size'])
        return mask_outline(coco_mask.decode(segmentation))
    rings = [np.reshape(ring, (-1, 2)) for ring in segmentation if len(ring) >= 6]
    return shapely.union_all(polygonal(np.array([shapely.Polygon(ring) for ring in rings], object)))
