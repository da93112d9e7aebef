# GFL on three stages of ResNet-18, for objects of some 8 to 150 pixels. It trains on a CPU too.
# `mmext init` writes a config on top of this, with the data, the classes and the weights.
_base_ = '_common.py'

model = dict(
    type='GFL',
    bbox_head=dict(
        type='GFLHead',
        num_classes=1,
        in_channels=64,
        feat_channels=64,
        stacked_convs=2,
        norm_cfg=dict(type='GN', num_groups=8),
        anchor_generator=dict(
            type='AnchorGenerator',
            ratios=[1.0],
            octave_base_scale=4,
            scales_per_octave=1,
            strides=[4, 8, 16],
        ),
        reg_max=8,
        loss_cls=dict(type='QualityFocalLoss', use_sigmoid=True),
        loss_bbox=dict(type='GIoULoss', loss_weight=2.0),
    ),
    train_cfg=dict(
        # ignore_iof_thr keeps the slivers at a tile's edge from being learned as background.
        assigner=dict(type='ATSSAssigner', topk=9, ignore_iof_thr=0.3),
        allowed_border=-1,
        pos_weight=-1,
    ),
    test_cfg=dict(
        nms_pre=1000, score_thr=0.05, nms=dict(type='nms', iou_threshold=0.3), max_per_img=300
    ),
)
