"""Stock mmdet configs on a few large photographs."""

import json

import cv2
import numpy as np
from mmengine.config import Config

from mmext.compat.datasets import leaf_configs

from .mask_rcnn import STOCK_CONFIGS


def write_coco(root, width, height, images=64, boxes=12):
    """Every image is the same file."""
    rng = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    small = rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    cv2.imwrite(str(root / 'photo.jpg'), cv2.resize(small, (width, height)))
    annotations = []
    for number in range(images * boxes):
        x, y, w, h = (
            rng.uniform((0, 0, 0.05, 0.05), (0.7, 0.7, 0.3, 0.3)) * (width, height, width, height)
        ).tolist()
        outline = [[x, y, x + w, y, x + w / 2, y + h]]
        fields = dict(bbox=[x, y, w, h], area=w * h, segmentation=outline, category_id=1, iscrowd=0)
        annotations.append(dict(fields, id=number, image_id=number // boxes))
    content = dict(
        images=[
            dict(id=i, file_name='photo.jpg', width=width, height=height) for i in range(images)
        ],
        categories=[dict(id=1, name='person')],
        annotations=annotations,
    )
    (root / 'labels.json').write_text(json.dumps(content))


def write_likeness(root, images=200):
    """Random boxes on images with COCO's sizes and crowding: 7 an image, and 93 in the fullest."""
    rng = np.random.default_rng(0)
    root.mkdir(parents=True, exist_ok=True)
    sizes = [(640, 480), (640, 427), (480, 640), (427, 640), (640, 360), (360, 640), (612, 612)]
    for width, height in sizes:
        small = rng.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        cv2.imwrite(str(root / f'{width}x{height}.jpg'), cv2.resize(small, (width, height)))
    listed, annotations = [], []
    for number, count in enumerate([93, *rng.geometric(1 / 7, images - 1)]):
        width, height = sizes[number % len(sizes)]
        listed.append(
            dict(id=number, file_name=f'{width}x{height}.jpg', width=width, height=height)
        )
        for _ in range(count):
            w, h = (np.exp(rng.uniform(np.log(0.02), np.log(0.7), 2)) * (width, height)).tolist()
            x, y = rng.uniform(0, (width - w, height - h)).tolist()
            outline = [[x, y, x + w, y, x + w, y + h, x, y + h]]
            fields = dict(bbox=[x, y, w, h], area=w * h, segmentation=outline, iscrowd=0)
            annotations.append(dict(fields, id=len(annotations), image_id=number, category_id=1))
    content = dict(images=listed, categories=[dict(id=1, name='person')], annotations=annotations)
    (root / 'labels.json').write_text(json.dumps(content))


def stock_job(name, root):
    """The stock config, with its own pipelines, on the images in ``root`` and without validation."""
    config = Config.fromfile(STOCK_CONFIGS / name)
    for dataset in leaf_configs(config.train_dataloader.dataset):
        dataset.update(data_root=str(root), ann_file='labels.json', data_prefix=dict(img=''))
    config.val_dataloader = config.val_cfg = config.val_evaluator = None
    config.test_dataloader = config.test_cfg = config.test_evaluator = None
    return config


def stock_config(name, root, scale=None, batch=2):
    """``scale=None`` is the pipeline with its resize removed."""
    config = Config.fromfile(STOCK_CONFIGS / name)
    masks = 'mask' in name
    for loader in (config.train_dataloader, config.val_dataloader):
        resize = [dict(type='Resize', scale=scale or (1, 1), keep_ratio=True)]
        training = loader is config.train_dataloader
        if scale is None:
            resize = [] if training else [dict(type='Resize', scale_factor=1.0)]
        steps = [
            dict(type='LoadImageFromFile'),
            dict(type='LoadAnnotations', with_mask=masks),
            *resize,
        ]
        loader.dataset.update(
            data_root=str(root),
            ann_file='labels.json',
            data_prefix=dict(img=''),
            pipeline=[*steps, dict(type='PackDetInputs')],
        )
    config.train_dataloader.batch_size = batch
    config.custom_hooks = []
    return config


def write_album(root, images=24):
    """Small photographs, each its own file and shade, of which every third is portrait."""
    root.mkdir(parents=True, exist_ok=True)
    listed = []
    for number in range(images):
        height, width = (48, 32) if number % 3 == 0 else (32, 48)
        cv2.imwrite(str(root / f'{number}.jpg'), np.full((height, width, 3), 9 * number, np.uint8))
        listed.append(dict(id=number, file_name=f'{number}.jpg', width=width, height=height))
    box = dict(bbox=[4, 4, 20, 20], area=400, category_id=1, iscrowd=0)
    content = dict(
        images=listed,
        categories=[dict(id=1, name='common'), dict(id=2, name='rare')],
        annotations=[dict(box, id=number, image_id=number) for number in range(images)],
    )
    (root / 'labels.json').write_text(json.dumps(content))
    load = [dict(type='LoadImageFromFile'), dict(type='LoadAnnotations')]
    return dict(
        type='CocoDataset',
        data_root=str(root),
        ann_file='labels.json',
        data_prefix=dict(img=''),
        metainfo=dict(classes=('common', 'rare')),
        pipeline=[*load, dict(type='Resize', scale_factor=1.5), dict(type='PackDetInputs')],
    )
