# Semantic FPN on three stages of ResNet-18, for land cover. It trains on a CPU too.
# `mmext init` writes a config on top of this, with the data, the classes and the weights.
default_scope = 'mmseg'

model = dict(
    type='EncoderDecoder',
    data_preprocessor=dict(type='SegBandPreprocessor', channels=3, bgr_to_rgb=True),
    backbone=dict(
        type='ResNet',
        depth=18,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(0, 1, 2),
    ),
    neck=dict(type='FPN', in_channels=[64, 128, 256], out_channels=64, num_outs=3),
    decode_head=dict(
        type='FPNHead',
        num_classes=2,
        in_channels=[64, 64, 64],
        in_index=[0, 1, 2],
        feature_strides=[4, 8, 16],
        channels=64,
        norm_cfg=dict(type='BN'),
        loss_decode=[
            dict(type='CrossEntropyLoss', avg_non_ignore=True),
            dict(type='BalancedDiceLoss'),
        ],
    ),
    test_cfg=dict(mode='whole'),
)

optim_wrapper = dict(optimizer=dict(type='AdamW', lr=1e-3, weight_decay=0.05))
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
