# Two datasets in a fixed ratio, each with its own batch size, under the iteration loop.
_base_ = 'urban_trees.py'

_train = _base_.train_dataloader.dataset

train_dataloader = dict(
    batch_size=[2, 8],
    sampler=dict(type='MultiDataSampler', dataset_ratio=[1, 2]),
    batch_sampler=dict(type='MultiDataAspectRatioBatchSampler', sync_sources=True),
    dataset=dict(
        _delete_=True,
        type='ConcatDataset',
        # Whole crops, and their quarters that show a tree. Any mmdet datasets can stand here.
        datasets=[_train, {**_train, 'tile_size': 128, 'filter_cfg': dict(filter_empty_gt=True)}],
    ),
)
train_cfg = dict(_delete_=True, type='IterBasedTrainLoop', max_iters=500, val_interval=250)
param_scheduler = [dict(type='CosineAnnealingLR', T_max=500, by_epoch=False)]
default_hooks = dict(
    checkpoint=dict(by_epoch=False, interval=250),
    logger=dict(type='LoggerHook', log_metric_by_epoch=False),
)
log_processor = dict(by_epoch=False)
