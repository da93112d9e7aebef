# A one-class ATSS that trains in minutes on two CPU cores. Use a real backbone on GPUs.
default_scope = 'mmdet'

# The demo's model.
model = __import__('runpy').run_path('{{ fileDirname }}/../../mmext/demo/config.py')['model']
model['data_preprocessor'].update(mean=[110, 110, 100], std=[50, 50, 50])
model['bbox_head']['num_classes'] = 1

train_cfg = dict(type='EpochBasedTrainLoop', max_epochs=30, val_interval=10)
val_cfg = dict(type='ValLoop')
test_cfg = dict(type='TestLoop')
optim_wrapper = dict(optimizer=dict(type='AdamW', lr=3e-3))
param_scheduler = [dict(type='CosineAnnealingLR', T_max=30, convert_to_iter_based=True)]
auto_scale_lr = dict(base_batch_size=4)
randomness = dict(seed=0)
default_hooks = dict(checkpoint=dict(type='CheckpointHook', interval=10))
