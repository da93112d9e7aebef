"""Turns COCO JSON as labelling tools export it into what mmdet and pycocotools expect."""

import math
from collections.abc import Sequence

from mmext.core.turned_boxes import cvat_rotation, turned_corners


def in_file_order(categories: Sequence[dict], classes: Sequence[str]) -> list[str]:
    """The classes in the order in which mmdet numbers them by itself."""
    wanted = set(classes)
    listed = [one['name'] for one in categories if one['name'] in wanted]
    return list(dict.fromkeys([*listed, *classes]))


def list_by_name(content: dict, classes: Sequence[str]) -> bool:
    """Gives each class one category, and lists those first, in order. Returns True on a change.

    mmdet numbers the categories as the file lists them, but names the numbers by ``classes``.
    """
    categories, wanted = content['categories'], set(classes)
    if [one['name'] for one in categories if one['name'] in wanted] == list(classes):
        return False
    if len(wanted) < len(classes):
        twice = next(name for name in classes if classes.count(name) > 1)
        raise ValueError(f"the metainfo's classes have {twice!r} twice: name each class once")
    # Roboflow lists a heading first, which may have the name of the class under it.
    by_name = {one['name']: one for one in categories}
    twins = {
        one['id']: by_name[one['name']]['id']
        for one in categories
        if one['name'] in wanted and one is not by_name[one['name']]
    }
    for annotation in content.get('annotations', ()) if twins else ():
        annotation['category_id'] = twins.get(annotation['category_id'], annotation['category_id'])
    ids = [one['id'] for one in categories]
    for number, name in enumerate(classes, 1):
        if name not in by_name:
            is_text = any(isinstance(key, str) for key in ids)
            by_name[name] = dict(id=name if is_text else max(ids, default=0) + number, name=name)
    others = [one for one in categories if one['name'] not in wanted]
    content['categories'] = [*(by_name[name] for name in classes), *others]
    return True


def turn_boxes(annotations: list[dict]) -> None:
    if not annotations or 'attributes' not in annotations[0]:  # CVAT gives those to every label.
        return
    for annotation in annotations:
        if (angle := cvat_rotation(annotation)) and has_box(annotation):
            corners = turned_corners(annotation['bbox'], angle)
            low, high = corners.min(axis=0), corners.max(axis=0)
            annotation['bbox'] = [*low.tolist(), *(high - low).tolist()]
            annotation['segmentation'] = [corners.ravel().tolist()]


def has_box(annotation: dict) -> bool:
    box = annotation.get('bbox')
    is_four = isinstance(box, list) and len(box) == 4
    return is_four and all(isinstance(n, int | float) and math.isfinite(n) for n in box or ())


def fill_area(annotation: dict) -> bool:
    """Returns whether the area was lacking. mmdet drops an area of 0, and fails without one."""
    if isinstance(area := annotation.get('area'), int | float) and area > 0:
        return False
    annotation['area'] = annotation['bbox'][2] * annotation['bbox'][3]
    return True


def mend_for_scoring(content: dict) -> None:
    content.setdefault('info', {})
    content['annotations'] = annotations = list(filter(has_box, content.get('annotations', ())))
    turn_boxes(annotations)
    # pycocotools takes a match with the id 0 for a miss, and labels that share an id for one.
    for number, annotation in enumerate(annotations, 1):
        annotation.update(id=number, iscrowd=int(bool(annotation.get('iscrowd'))))
        fill_area(annotation)
        if (rings := annotation.get('segmentation')) and isinstance(rings, list):
            # pycocotools takes two points for a box. The fallback ring covers no pixel.
            rings = rings if isinstance(rings[0], list) else [rings]
            whole = [ring for ring in rings if len(ring) >= 6]
            annotation['segmentation'] = whole or [annotation['bbox'][:2] * 3]
