# GFL on all of ResNet-18, for objects of some 24 to 1,000 pixels.
_base_ = 'small_objects.py'

model = dict(
    backbone=dict(
        num_stages=4, strides=(1, 2, 2, 2), dilations=(1, 1, 1, 1), out_indices=(1, 2, 3)
    ),
    neck=dict(in_channels=[128, 256, 512], num_outs=4),
    bbox_head=dict(anchor_generator=dict(strides=[8, 16, 32, 64]), reg_max=16),
)
