"""The toolboxes' own configs, pipelines and hooks included, but narrow and on small images."""

import json
from importlib.util import find_spec
from pathlib import Path

import cv2
import numpy as np
from mmengine.config import Config

from mmext.core.nested import dicts_in

ZOO = {
    'Faster R-CNN': ('mmdet', 'faster_rcnn/faster-rcnn_r50_fpn_1x_coco'),
    'Mask R-CNN': ('mmdet', 'mask_rcnn/mask-rcnn_r50_fpn_1x_coco'),
    'Cascade R-CNN': ('mmdet', 'cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco'),
    'RetinaNet': ('mmdet', 'retinanet/retinanet_r50_fpn_1x_coco'),
    'FCOS': ('mmdet', 'fcos/fcos_r50-caffe_fpn_gn-head_1x_coco'),
    'ATSS': ('mmdet', 'atss/atss_r50_fpn_1x_coco'),
    'TOOD': ('mmdet', 'tood/tood_r50_fpn_1x_coco'),
    'RTMDet': ('mmdet', 'rtmdet/rtmdet_tiny_8xb32-300e_coco'),
    'YOLOX': ('mmdet', 'yolox/yolox_s_8xb8-300e_coco'),
    'DETR': ('mmdet', 'detr/detr_r50_8xb2-150e_coco'),
    'Deformable DETR': ('mmdet', 'deformable_detr/deformable-detr_r50_16xb2-50e_coco'),
    'DINO': ('mmdet', 'dino/dino-4scale_r50_8xb2-12e_coco'),
    'Soft Teacher': (
        'mmdet',
        'soft_teacher/soft-teacher_faster-rcnn_r50-caffe_fpn_180k_semi-0.1-coco',
    ),
    'PSPNet (mmseg)': ('mmseg', 'pspnet/pspnet_r18-d8_4xb2-80k_cityscapes-512x1024'),
    'ResNet (mmpretrain)': ('mmpretrain', 'resnet/resnet18_8xb32_in1k'),
}
CLASSES = 'disc', 'square'
_WIDTH, _HEIGHT, _NARROW = 96, 64, 32
_SIZES = 'scale', 'scales', 'img_scale', 'crop_size', 'size', 'border', 'random_size_range'
_FEW = dict(
    num_classes=len(CLASSES),
    num_queries=12,
    num_layers=1,
    num_groups=4,
    num_convs=1,
    stacked_convs=2,
    nms_pre=40,
    max_per_img=12,
    num=16,
    num_dn_queries=8,
    score_thr=0,
    widen_factor=0.0625,
    deepen_factor=0.167,
)


def write_shapes(folder, part, count):
    """Pictures of a disc and a square, with labels for each toolbox. The brighter shape is the class."""
    rng, images, objects, lines = np.random.default_rng(len(part)), [], [], []
    (folder / part).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        picture = rng.integers(0, 60, (_HEIGHT, _WIDTH, 3), np.uint8)
        mask = np.zeros((_HEIGHT, _WIDTH), np.uint8)
        for label in range(2):
            side = int(rng.integers(16, 32))
            x, y = rng.integers(0, (_WIDTH // 2 - side, _HEIGHT - side))
            x += label * _WIDTH // 2
            turns = np.linspace(0, 2 * np.pi, 4 if label else 12, endpoint=False) + np.pi / 4
            corners = np.stack([np.cos(turns), np.sin(turns)], 1)
            corners = ((corners / corners.max() + 1) * side / 2 + (x, y)).astype(np.int32)
            cv2.fillPoly(picture, [corners], (250 if label == number % 2 else 140,) * 3)
            cv2.fillPoly(mask, [corners], label)
            shape = dict(bbox=[int(x), int(y), side, side], segmentation=[corners.ravel().tolist()])
            ids = dict(id=len(objects) + 1, image_id=number, category_id=label + 1)
            objects.append(dict(**ids, **shape, area=side * side, iscrowd=0))
        cv2.imwrite(str(folder / f'{part}/{number}.jpg'), picture)
        cv2.imwrite(str(folder / f'{part}/{number}.png'), mask)
        images.append(dict(id=number, file_name=f'{number}.jpg', width=_WIDTH, height=_HEIGHT))
        lines.append(f'{number}.jpg {number % 2}\n')
    categories = [dict(id=number, name=name) for number, name in enumerate(CLASSES, 1)]
    content = dict(info={}, images=images, annotations=objects, categories=categories)
    (folder / f'{part}.json').write_text(json.dumps(content))
    (folder / f'{part}.txt').write_text(''.join(lines))


def _smaller(size):
    if isinstance(size, list | tuple):
        return type(size)(map(_smaller, size))
    return size // 8 if size < 0 else max(64, size // 8 // 32 * 32)


def narrow(model):
    width = 256 if model['type'] == 'DINO' else _NARROW  # Its decoder has that width built in.
    for part in dicts_in(model):
        few = _FEW | dict(num_feats=width // 2, allowed_border=-1)
        part.update({key: value for key, value in few.items() if key in part})
        part.update({key: None for key in ('pretrained',) if key in part})
        if part.get('std') == [1, 1, 1]:  # Only Caffe's pretrained weights can take such inputs.
            part['std'] = [58] * 3
        if 'checkpoint' in (part.get('init_cfg') or ()):
            part['init_cfg'] = None
        for key, value in part.items():
            if key.endswith(('channels', 'embed_dims')) and isinstance(value, int):
                part[key] = width
    for part in dicts_in(model):
        if 'backbone' not in part:
            continue
        backbone, neck = part['backbone'], part.get('neck') or {}
        if 'depth' in backbone:
            backbone.update(depth=18, stem_channels=8, base_channels=8)
            widths = [8 * 2**stage for stage in backbone['out_indices']]
        else:
            widths = [16, 32, 64]
        if 'in_channels' in neck:
            neck['in_channels'] = widths
        for name, stage in ('decode_head', -1), ('auxiliary_head', -2), ('head', -1):
            if name in part:
                part[name]['in_channels'] = widths[stage]
        if 'topk' in part.get('head', ()):
            part['head']['topk'] = (1,)
        if 'decoder' in part:
            part['bbox_head']['embed_dims'] = width
        if part.get('bbox_head', {}).get('type') in ('ATSSHead', 'TOODHead', 'FCOSHead'):
            part['bbox_head']['norm_cfg'] = dict(type='GN', num_groups=4)


def _on_shapes(dataset, toolbox, folder, part):
    own = dict(
        mmdet=dict(ann_file=f'{part}.json', data_prefix=dict(img=part)),
        mmseg=dict(type='BaseSegDataset', data_prefix=dict(img_path=part, seg_map_path=part)),
        mmpretrain=dict(type='CustomDataset', ann_file=f'{part}.txt', data_prefix=part),
    )
    for leaf in [each for each in dicts_in(dataset) if 'data_root' in each]:
        leaf.update(own[toolbox], data_root=str(folder), metainfo=dict(classes=CLASSES))
        leaf.pop('split', None)


def stock_config(name):
    toolbox, file = ZOO[name]
    root = Path(find_spec(toolbox).origin).parent
    return Config.fromfile(root / f'.mim/configs/{file}.py').to_dict()


def zoo_job(name, folder, images=16, epochs=2, ranks=2):
    """The config as a dict, with the two lines. An epoch has a step for each 4 images."""
    toolbox, config = ZOO[name][0], stock_config(name)
    write_shapes(folder, 'train', images)
    write_shapes(folder, 'val', 4)
    config.update(dict.fromkeys(['test_dataloader', 'test_cfg', 'test_evaluator']))
    narrow(config['model'])
    # A config uses one pipeline in several places.
    for part in {id(part): part for part in dicts_in(config)}.values():
        part.update(
            {k: _smaller(part[k]) for k in _SIZES if isinstance(part.get(k), int | list | tuple)}
        )
    for part in ('train', 'val'):
        loader = config[f'{part}_dataloader']
        _on_shapes(loader['dataset'], toolbox, folder, part)
        size = loader['sampler'].get('batch_size', 4 // ranks)
        loader.update(batch_size=size, num_workers=0, persistent_workers=False, pin_memory=False)
    for key, value in dict(ann_file=str(folder / 'val.json'), topk=(1,)).items():
        config['val_evaluator'].update({key: value} if key in config['val_evaluator'] else {})

    steps, by_epoch = images // 4, 'max_epochs' in config['train_cfg']
    length = dict(max_epochs=epochs) if by_epoch else dict(max_iters=epochs * steps)
    interval = 1 if by_epoch else steps
    config['train_cfg'].update(length, val_interval=interval, dynamic_intervals=None)
    config['default_hooks'].pop('visualization', None)
    config['default_hooks']['checkpoint'].update(interval=interval, max_keep_ckpts=1)
    config['default_hooks']['logger']['interval'] = 1
    for hook in config.get('custom_hooks', ()):  # RTMDet and YOLOX end with another pipeline.
        hook.update(
            {k: v for k, v in dict(switch_epoch=epochs - 1, num_last_epochs=0).items() if k in hook}
        )
    config['param_scheduler'] = [
        dict(type='LinearLR', start_factor=0.01, by_epoch=False, end=steps),
        dict(type='CosineAnnealingLR', by_epoch=False, begin=steps, end=epochs * steps),
    ]
    config['optim_wrapper']['optimizer']['lr'] /= 4  # For a batch of 4, and not of 16.
    config['env_cfg']['cudnn_benchmark'] = False
    config.update(custom_imports=dict(imports=['mmext']), runner_type='ResilientRunner')
    return config | dict(randomness=dict(seed=0), load_from=None, resume=False)
