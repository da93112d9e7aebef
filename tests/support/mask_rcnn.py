"""mmdet's Mask R-CNN, made small, on single-band 16-bit scenes."""

from pathlib import Path

import mmdet
from mmengine.config import Config

STOCK_CONFIGS = Path(mmdet.__file__).parent / '.mim/configs'


def mask_rcnn_config(scenes, ann_file, iterations):
    model = Config.fromfile(STOCK_CONFIGS / '_base_/models/mask-rcnn_r50_fpn.py').model
    model.data_preprocessor.update(mean=[128], std=[64], bgr_to_rgb=False)
    model.backbone.update(depth=18, in_channels=1, base_channels=8, stem_channels=8)
    model.backbone.update(frozen_stages=-1, norm_eval=False, init_cfg=None)
    model.neck.update(in_channels=[8, 16, 32, 64], out_channels=16)
    model.rpn_head.update(in_channels=16, feat_channels=16)
    head = model.roi_head
    head.bbox_roi_extractor.out_channels = head.mask_roi_extractor.out_channels = 16
    head.bbox_head.update(in_channels=16, fc_out_channels=32, num_classes=1)
    head.mask_head.update(in_channels=16, conv_out_channels=16, num_convs=1, num_classes=1)
    model.train_cfg.rpn_proposal.update(nms_pre=100, max_per_img=50)
    model.train_cfg.rcnn.sampler.num = 32
    model.test_cfg.rpn.update(nms_pre=100, max_per_img=30)
    model.test_cfg.rcnn.max_per_img = 10
    dataset = dict(
        type='CachedRasterDataset',
        scenes=str(scenes),
        ann_file=str(ann_file),
        metainfo=dict(classes=('building',)),
        tile_size=192,
        overlap=48,
        filter_cfg=dict(filter_empty_gt=True),
        pipeline=[
            dict(type='LoadRasterTile'),
            dict(type='RescaleBands'),
            dict(type='LoadAnnotations', with_mask=True),
            dict(type='PackDetInputs'),
        ],
    )
    loader = dict(batch_size=2, num_workers=0, sampler=dict(type='TileSampler'), dataset=dataset)
    return dict(
        default_scope='mmdet',
        model=model.to_dict(),
        train_dataloader=loader,
        train_cfg=dict(type='ResumableIterBasedTrainLoop', max_iters=iterations),
        test_dataloader=loader,
        test_cfg={},
        test_evaluator=dict(type='SceneCocoMetric'),
        optim_wrapper=dict(optimizer=dict(type='AdamW', lr=3e-3)),
        default_hooks=dict(
            checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=iterations)
        ),
        randomness=dict(seed=0),
    )
