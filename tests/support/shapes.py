"""Images of many aspect ratios, and mmdet's pipelines that give them random shapes."""

import json

import cv2
import numpy as np
from mmengine.config import Config

from mmext.compat.datasets import leaf_configs

from .mask_rcnn import STOCK_CONFIGS

FASTER_RCNN = 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
MASK_RCNN = 'mask_rcnn/mask-rcnn_r50_fpn_ms-poly-3x_coco.py'
DINO = 'dino/dino-4scale_r50_8xb2-12e_coco.py'
THE_LINE = dict(batch_sampler=dict(type='SizeBucketBatchSampler'))

# The sizes of cameras, by their rough share of COCO. The other 35% were cropped at will.
_COMMON = {
    **{(640, 480): 22, (640, 427): 12, (480, 640): 7, (640, 426): 4, (500, 375): 4},
    **{(427, 640): 4, (640, 428): 3, (640, 425): 2, (612, 612): 2, (640, 360): 2},
    **{(500, 333): 1, (375, 500): 1, (640, 640): 1},
}


def sizes_like_coco(count, rng):
    """Widths and heights."""
    common = np.array(list(_COMMON))[
        rng.choice(len(_COMMON), count, p=np.divide([*_COMMON.values()], sum(_COMMON.values())))
    ]
    short = (640 / np.exp(np.abs(rng.normal(0.35, 0.22, count)))).round().astype(int)
    cropped = np.stack([np.full(count, 640), short], axis=1)
    cropped = np.where(rng.random((count, 1)) < 0.3, cropped[:, ::-1], cropped)
    return np.where(rng.random((count, 1)) < 0.35, cropped, common)


def write_labels(path, images):
    """``images`` has a file's name, width, height and boxes (x, y, width, height) for each."""
    listed, annotations = [], []
    for number, (name, width, height, boxes) in enumerate(images):
        listed.append(dict(id=number, file_name=name, width=width, height=height))
        for x, y, w, h in boxes:
            fields = dict(bbox=[x, y, w, h], area=w * h, category_id=1, iscrowd=0, image_id=number)
            outline = [[x, y, x + w, y, x + w, y + h]]
            annotations.append(dict(fields, id=len(annotations) + 1, segmentation=outline))
    categories = [dict(id=1, name='person')]
    path.write_text(json.dumps(dict(images=listed, categories=categories, annotations=annotations)))


def write_photos(root, count, shrink=1):
    """Images of one size are one file. Each has two boxes of its own."""
    rng, images = np.random.default_rng(0), []
    root.mkdir(parents=True, exist_ok=True)
    for width, height in (sizes_like_coco(count, rng) // shrink).tolist():
        if not (file := root / f'{width}x{height}.jpg').exists():
            colours = np.random.default_rng([width, height]).integers(0, 256, (8, 8, 3), np.uint8)
            cv2.imwrite(str(file), cv2.resize(colours, (width, height)))
        shares = rng.uniform((0, 0, 0.1, 0.1), (0.6, 0.6, 0.4, 0.4), (2, 4))
        images.append((file.name, width, height, (shares * ((width, height) * 2)).tolist()))
    write_labels(root / 'labels.json', images)


def stock_loader(name, root, shrink=1):
    """The config's train_dataloader on the images in ``root``, with sizes ``shrink`` times smaller."""
    loader = Config.fromfile(STOCK_CONFIGS / name).to_dict()['train_dataloader']
    (dataset,) = leaf_configs(loader['dataset'])
    dataset.update(data_root=str(root), ann_file='labels.json', data_prefix=dict(img=''))
    dataset.update(metainfo=dict(classes=('person',)), filter_cfg=None)
    dataset['pipeline'] = _shrunk(dataset['pipeline'], shrink)
    return loader | dict(num_workers=0, persistent_workers=False)


def _shrunk(value, shrink, is_size=False):
    if isinstance(value, dict):
        sizes = 'scale', 'scales', 'crop_size'
        return {key: _shrunk(inner, shrink, key in sizes) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_shrunk(inner, shrink, is_size) for inner in value)
    return value // shrink if is_size else value


def useful_share(steps, divisor=1):
    """``steps`` has heights and widths, as steps x ranks x images. A step takes its largest batch."""
    real = computed = 0
    for step in steps:
        real += sum(np.prod(batch, axis=1).sum() for batch in step)
        padded = (len(batch) * np.prod(-(-np.max(batch, 0) // divisor) * divisor) for batch in step)
        computed += len(step) * max(padded)
    return real / computed
