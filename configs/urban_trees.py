# Trees in NAIP aerial imagery, straight from GeoTIFFs and GeoJSON points. See docs/mapping.md.
_base_ = '_base_/tiny_atss.py'

custom_imports = dict(imports=['mmext'])
runner_type = 'ResilientRunner'

# Holds train/ and val/, each with NAME.tif and NAME.json. The variable URBAN_TREES overrides it.
data_root = '{{$URBAN_TREES:data/urban-trees}}'

_tiles = dict(
    type='CachedRasterDataset',
    data_root=data_root,
    metainfo=dict(classes=('tree',)),
    point_size=16,
    tile_size=256,
    bands=[3, 2, 1],  # The files hold R, G, B and near-infrared; mmdet expects B, G, R.
    cache=dict(size='1GiB'),
)
_load = [dict(type='LoadRasterTile'), dict(type='LoadAnnotations')]
_flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])

train_dataloader = dict(
    batch_size=2,
    num_workers=1,
    persistent_workers=True,
    sampler=dict(type='TileSampler'),
    dataset=dict(
        scenes='train/*.tif',
        ann_file='train/{stem}.json',
        pipeline=[*_load, _flip, dict(type='PackDetInputs')],
        **_tiles,
    ),
)
val_dataloader = test_dataloader = dict(
    batch_size=2,
    num_workers=1,
    sampler=dict(type='DefaultSampler', shuffle=False),
    dataset=dict(
        scenes='val/*.tif',
        ann_file='val/{stem}.json',
        test_mode=True,
        pipeline=[*_load, dict(type='PackDetInputs')],
        **_tiles,
    ),
)
val_evaluator = test_evaluator = dict(type='CocoMetric')
