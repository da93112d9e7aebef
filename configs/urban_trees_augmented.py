# The urban trees with colour augmentation, in the pipeline that loads fastest. See docs/waiting.md.
_base_ = 'urban_trees.py'

train_dataloader = dict(
    collate_fn=dict(type='compact_collate'),
    dataset=dict(
        pipeline=[
            dict(type='LoadRasterTile'),
            dict(type='LoadAnnotations'),
            # Flipping first lets the next step do both in one pass.
            dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
            dict(type='FastPhotoMetricDistortion'),
            dict(type='PackDetInputs'),
        ]
    ),
)
val_evaluator = test_evaluator = dict(type='FastCocoMetric')
