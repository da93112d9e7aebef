# What `mmext demo` trains: a small ATSS on a mix of two raster datasets. It needs no other file.
custom_imports = dict(imports=['mmext'])
runner_type = 'ResilientRunner'
default_scope = 'mmdet'

data_root = 'work_dirs/demo/data'
max_epochs = 8

_tiles = dict(
    type='CachedRasterDataset',
    data_root=data_root,
    metainfo=dict(classes=('tree', 'building')),
    label_field='kind',
    point_size=16,
    tile_size=128,
    overlap=32,
    cache=dict(size='32MiB'),
)
_load = [dict(type='LoadRasterTile'), dict(type='LoadAnnotations')]
_flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
_train = dict(pipeline=[*_load, _flip, dict(type='PackDetInputs')], **_tiles)

train_dataloader = dict(
    batch_size=[4, 2],
    num_workers=1,
    persistent_workers=True,
    sampler=dict(type='MultiDataSampler', dataset_ratio=[1, 1]),
    batch_sampler=dict(type='MultiDataAspectRatioBatchSampler'),
    dataset=dict(
        type='ConcatDataset',
        datasets=[
            dict(scenes='park/*.tif', ann_file='park/{stem}.geojson', **_train),
            dict(scenes='town/*.tif', ann_file='town/{stem}.geojson', **_train),
        ],
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=4,
    num_workers=0,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        scenes='val/*.tif',
        ann_file='val/{stem}.geojson',
        test_mode=True,
        pipeline=[*_load, dict(type='PackDetInputs')],
        **_tiles,
    ),
)
val_evaluator = test_evaluator = dict(type='SceneCocoMetric')

model = dict(
    type='ATSS',
    data_preprocessor=dict(
        type='DetDataPreprocessor',
        mean=[140, 135, 105],
        std=[40, 40, 40],
        bgr_to_rgb=True,
        pad_size_divisor=32,
    ),
    backbone=dict(
        type='ResNet',
        depth=18,
        stem_channels=32,
        base_channels=32,
        num_stages=2,
        strides=(1, 2),
        dilations=(1, 1),
        out_indices=(0, 1),
        norm_eval=False,
    ),
    neck=dict(type='FPN', in_channels=[32, 64], out_channels=32, num_outs=2),
    bbox_head=dict(
        type='ATSSHead',
        num_classes=2,
        in_channels=32,
        feat_channels=32,
        stacked_convs=1,
        norm_cfg=dict(type='GN', num_groups=8),
        anchor_generator=dict(
            type='AnchorGenerator',
            ratios=[1.0],
            octave_base_scale=4,
            scales_per_octave=1,
            strides=[4, 8],
        ),
        bbox_coder=dict(type='DeltaXYWHBBoxCoder', target_stds=[0.1, 0.1, 0.2, 0.2]),
        loss_cls=dict(type='FocalLoss', use_sigmoid=True),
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

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=max_epochs, val_interval=4)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-3))
param_scheduler = [dict(type='CosineAnnealingLR', T_max=max_epochs, convert_to_iter_based=True)]
auto_scale_lr = dict(base_batch_size=6)
randomness = dict(seed=0)

default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=4, max_keep_ckpts=1))
# ResilientRunner adds the other hooks.
custom_hooks = [dict(type='HostMemoryHook', interval=20)]
