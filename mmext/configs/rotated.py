# A slim Oriented R-CNN on ResNet-18, for rotated boxes. It needs mmrotate, and trains on a CPU too.
# `mmext init` writes a config on top of this, with the data, the classes and the weights.
_base_ = '_common.py'

_proposals = dict(nms_pre=1000, nms=dict(type='nms', iou_threshold=0.8), min_bbox_size=0)

model = dict(
    type='FasterRCNN',
    data_preprocessor=dict(boxtype2tensor=False),
    neck=dict(num_outs=4, norm_cfg=dict(type='GN', num_groups=8)),
    rpn_head=dict(
        type='mmrotate.OrientedRPNHead',
        in_channels=64,
        feat_channels=64,
        anchor_generator=dict(
            type='AnchorGenerator',
            scales=[6],
            ratios=[0.5, 1.0, 2.0],
            strides=[4, 8, 16, 32],
            use_box_type=True,
        ),
        bbox_coder=dict(
            type='mmrotate.MidpointOffsetCoder',
            angle_version='le90',
            target_means=(0, 0, 0, 0, 0, 0),
            target_stds=(1, 1, 1, 1, 0.5, 0.5),
        ),
        loss_bbox=dict(type='L1Loss'),
    ),
    roi_head=dict(
        type='StandardRoIHead',
        bbox_roi_extractor=dict(
            type='mmrotate.RotatedSingleRoIExtractor',
            roi_layer=dict(type='RoIAlignRotated', output_size=7, sampling_ratio=1, clockwise=True),
            out_channels=64,
            featmap_strides=[4, 8, 16],
            finest_scale=28,
        ),
        bbox_head=dict(
            type='Shared2FCBBoxHead',
            predict_box_type='rbox',
            num_classes=1,
            in_channels=64,
            fc_out_channels=256,
            bbox_coder=dict(
                type='mmrotate.DeltaXYWHTRBBoxCoder',
                angle_version='le90',
                edge_swap=True,
                proj_xy=True,
                target_stds=(0.1, 0.1, 0.2, 0.2, 0.1),
            ),
            reg_class_agnostic=True,
            loss_bbox=dict(type='SmoothL1Loss'),
        ),
    ),
    # mmrotate's first stage cannot leave out ignored boxes, so the dataset blanks those out.
    train_cfg=dict(
        rpn=dict(
            assigner=dict(
                type='MaxIoUAssigner',
                pos_iou_thr=0.6,
                neg_iou_thr=0.3,
                min_pos_iou=0.2,
                iou_calculator=dict(type='mmrotate.RBbox2HBboxOverlaps2D'),
            ),
            sampler=dict(
                type='RandomSampler', num=256, pos_fraction=0.5, add_gt_as_proposals=False
            ),
            allowed_border=-1,
            pos_weight=-1,
        ),
        rpn_proposal=dict(max_per_img=300, **_proposals),
        rcnn=dict(
            assigner=dict(
                type='MaxIoUAssigner',
                pos_iou_thr=0.5,
                neg_iou_thr=0.5,
                match_low_quality=False,
                iou_calculator=dict(type='mmrotate.RBboxOverlaps2D'),
            ),
            sampler=dict(type='RandomSampler', num=128, pos_fraction=0.33),
            pos_weight=-1,
        ),
    ),
    test_cfg=dict(
        rpn=dict(max_per_img=1000, **_proposals),
        rcnn=dict(score_thr=0.05, nms=dict(type='nms_rotated', iou_threshold=0.1), max_per_img=300),
    ),
)
visualizer = dict(type='mmrotate.RotLocalVisualizer')
