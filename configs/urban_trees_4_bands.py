# The urban trees with near-infrared as a fourth channel.
_base_ = 'urban_trees.py'

model = dict(
    data_preprocessor=dict(
        _delete_=True, type='BandPreprocessor', channels=4, bgr_to_rgb=True, pad_size_divisor=32
    )
)
train_dataloader = dict(dataset=dict(bands=[3, 2, 1, 4]))
val_dataloader = test_dataloader = dict(dataset=dict(bands=[3, 2, 1, 4]))
