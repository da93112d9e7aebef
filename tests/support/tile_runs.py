"""Configs of real runs on tiles."""

from .detectors import detector_config
from .scenes import PIPELINE

SCENE_METRIC = dict(type='SceneCocoMetric')


def tile_config(root, dataset, metric=SCENE_METRIC, **overrides):
    """Two epochs of a small one-class detector on the tiles of ``root``, which ``metric`` scores."""
    usual = dict(scenes='*.tif', metainfo=dict(classes=('tree',)), tile_size=64, pipeline=PIPELINE)
    dataset = dict(usual, type='CachedRasterDataset', data_root=str(root)) | dataset
    loader = dict(batch_size=2, sampler=dict(type='DefaultSampler', shuffle=False))
    config = detector_config(
        train_dataloader=dict(loader, dataset=dataset),
        train_cfg=dict(by_epoch=True, max_epochs=2),
        custom_imports=dict(imports=['mmext']),
    )
    config['model']['bbox_head']['num_classes'] = 1
    for mode in ('val', 'test') if metric else ():
        config[f'{mode}_dataloader'] = dict(loader, dataset=dict(dataset, test_mode=True))
        config |= {f'{mode}_cfg': {}, f'{mode}_evaluator': metric}
    return config | overrides
