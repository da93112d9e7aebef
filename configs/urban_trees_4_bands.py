# The urban trees with near-infrared as a fourth channel.
_base_ = 'urban_trees.py'

model = dict(
    # The preprocessor takes one mean or three, and its bgr_to_rgb works only on three channels.
    data_preprocessor=dict(mean=[128], std=[64], bgr_to_rgb=False),
    backbone=dict(in_channels=4),
)

_load = [
    dict(type='LoadRasterTile'),
    # Gives the bands a like range. It is also what brings 16-bit and float scenes to uint8.
    dict(type='RescaleBands', percentiles=(1, 99)),
    dict(type='LoadAnnotations'),
]
_flip = dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal'])
_pack = dict(type='PackDetInputs')

train_dataloader = dict(dataset=dict(bands=[3, 2, 1, 4], pipeline=[*_load, _flip, _pack]))
val_dataloader = test_dataloader = dict(dataset=dict(bands=[3, 2, 1, 4], pipeline=[*_load, _pack]))
