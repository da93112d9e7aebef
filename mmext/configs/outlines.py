# A slim Mask R-CNN on ResNet-18, for outlines. It trains on a CPU too.
# `mmext init` writes a config on top of this, with the data, the classes and the weights.
_base_ = '_common.py'

_norm = dict(type='GN', num_groups=8)
_regions = dict(type='SingleRoIExtractor', out_channels=64, featmap_strides=[4, 8, 16])
# ignore_iof_thr keeps the slivers at a tile's edge from being learned as background.
_assigner = dict(type='MaxIoUAssigner', ignore_iof_thr=0.3)
_proposals = dict(nms_pre=1000, nms=dict(type='nms', iou_threshold=0.7), min_bbox_size=0)

model = dict(
    type='MaskRCNN',
    data_preprocessor=dict(pad_mask=True),
    neck=dict(num_outs=4, norm_cfg=_norm),
    rpn_head=dict(
        type='RPNHead',
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(
            type='AnchorGenerator', scales=[6], ratios=[0.5, 1.0, 2.0], strides=[4, 8, 16, 32]
        ),
        loss_bbox=dict(type='L1Loss'),
    ),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=dict(
            roi_layer=dict(type='RoIAlign', output_size=7, sampling_ratio=1),
            finest_scale=28,
            **_regions,
        ),
        bbox_head=dict(
            type='Shared2FCBBoxHead',
            num_classes=1,
            in_channels=64,
            fc_out_channels=256,
            reg_class_agnostic=True,
            loss_bbox=dict(type='L1Loss'),
        ),
        mask_roi_extractor=dict(
            roi_layer=dict(type='RoIAlign', output_size=14, sampling_ratio=1), **_regions
        ),
        mask_head=dict(
            type='FCNMaskHead',
            num_classes=1,
            class_agnostic=True,
            num_convs=3,
            in_channels=64,
            conv_out_channels=32,
            norm_cfg=_norm,
        ),
    ),
    train_cfg=dict(
        rpn=dict(
            assigner=dict(pos_iou_thr=0.6, neg_iou_thr=0.3, min_pos_iou=0.2, **_assigner),
            sampler=dict(
                type='RandomSampler', num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(max_per_img=300, **_proposals),
        rcnn=dict(
            assigner=dict(pos_iou_thr=0.5, neg_iou_thr=0.5, min_pos_iou=0.5, **_assigner),
            sampler=dict(type='RandomSampler', num=96, pos_fraction=0.33),
            mask_size=28,
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(max_per_img=1000, **_proposals),
        rcnn=dict(
            score_thr=0.05,
            nms=dict(type='nms', iou_threshold=0.3),
            max_per_img=300,
            mask_thr_binary=0.5,
        ),
    ),
)
