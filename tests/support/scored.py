"""A generated COCO validation set, and a plausible detector's results on it."""

import cv2
import numpy as np
import torch
from pycocotools import mask as coco_mask


def _outline(box, corners):
    turn = np.linspace(0, 2 * np.pi, corners, endpoint=False)
    centre, radii = box[:2] + box[2:] / 2, box[2:] / 2
    return (centre + radii * np.column_stack([np.cos(turn), np.sin(turn)])).round(2)


def _boxes(rng, count, size):
    sides = np.exp(rng.uniform(np.log(0.02), np.log(0.8), (count, 1))) * size
    sides = np.minimum(sides * rng.uniform(0.6, 1.4, (count, 2)), size)
    return np.hstack([rng.uniform(0, size - sides), sides]).round(2)


def _painted(box, size):
    mask = np.zeros(size[::-1], np.uint8)
    return cv2.fillPoly(mask, [_outline(box, 24).round().astype(np.int32)], 1)


def coco_set(images, classes, size=(640, 480), seed=0, crowds=0.01):
    """About 7 objects an image, each a polygon of 24 corners, or run lengths for a crowd."""
    rng, annotations = np.random.default_rng(seed), []
    for image in range(images):
        count = rng.geometric(1 / 8.3) - 1
        kinds = rng.choice(rng.integers(classes, size=3), count)
        for box, kind in zip(_boxes(rng, count, np.array(size)), kinds.tolist(), strict=True):
            crowd, outline = bool(rng.random() < crowds), [_outline(box, 24).ravel().tolist()]
            area = float(coco_mask.area(coco_mask.frPyObjects(outline, *size[::-1]))[0])
            if crowd:
                column = np.concatenate([[0], _painted(box, size).T.ravel(), [2]])
                runs = np.diff(np.flatnonzero(np.diff(column)), prepend=0).tolist()
                outline = dict(size=size[::-1], counts=runs)
            ids = dict(id=len(annotations) + 1, image_id=3 * image + 1, category_id=2 * kind + 1)
            shape = dict(bbox=box.tolist(), area=area, segmentation=outline, iscrowd=int(crowd))
            annotations.append(ids | shape)
    return dict(
        info={},
        images=[
            dict(id=3 * n + 1, file_name=f'{n:012}.jpg', width=size[0], height=size[1])
            for n in range(images)
        ],
        categories=[dict(id=2 * n + 1, name=f'class {n}') for n in range(classes)],
        annotations=annotations,
    )


def class_names(content):
    return tuple(category['name'] for category in content['categories'])


def results(content, detections=100, masks=False, seed=0, decimals=6):
    """Samples as a metric gets them: near misses of each object, and clutter of low scores."""
    rng, by_image = np.random.default_rng(seed), {}
    labels = {category['id']: n for n, category in enumerate(content['categories'])}
    for annotation in content['annotations']:
        by_image.setdefault(annotation['image_id'], []).append(annotation)
    for image in content['images']:
        size, own = (image['width'], image['height']), by_image.get(image['id'], [])
        boxes = _boxes(rng, detections, np.array(size))
        kinds = rng.choice(rng.integers(len(labels), size=12), detections)
        scores = rng.uniform(0, 0.5, detections)
        for place, real in enumerate((own * 3)[: detections // 2]):
            box = np.array(real['bbox'])
            boxes[place] = box + rng.normal(0, 0.06, 4) * np.tile(box[2:], 2)
            kinds[place], scores[place] = labels[real['category_id']], rng.uniform(0.2, 1)
        found = dict(
            bboxes=torch.tensor(np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])).float(),
            scores=torch.tensor(scores.round(decimals)).float(),
            labels=torch.tensor(kinds),
        )
        if masks:
            painted = np.array([_painted(box, size) for box in boxes], np.uint8).view(bool)
            found['masks'] = torch.from_numpy(painted.reshape(-1, *size[::-1]))
        instances = [
            dict(
                bbox=[*a['bbox'][:2], a['bbox'][0] + a['bbox'][2], a['bbox'][1] + a['bbox'][3]],
                bbox_label=labels[a['category_id']],
                ignore_flag=a['iscrowd'],
                mask=a['segmentation'],
            )
            for a in own
        ]
        yield dict(
            img_id=image['id'], ori_shape=size[::-1], pred_instances=found, instances=instances
        )
