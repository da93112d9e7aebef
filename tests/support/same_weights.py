"""A config of the zoo under the stock Runner and under ``fast_step``."""

import torch

from .runs import build, log_text
from .zoo import zoo_job


def _trained(folder, config):
    runner = build(folder, config)
    runner.train()
    saved = torch.load((folder / 'last_checkpoint').read_text(), weights_only=False)
    return {key: saved.get(key) for key in ('state_dict', 'ema_state_dict', 'optimizer')}


def assert_same_weights(folder, name, speeds_up, **optim_wrapper):
    """Also the averaged weights, and the optimizer's groups and state as a checkpoint has them."""
    config = zoo_job(name, folder, ranks=1)
    config['optim_wrapper'].update(optim_wrapper)
    found = _trained(folder / 'fast', config | dict(resilience=dict(seed_steps=False)))
    del config['runner_type']
    wanted = _trained(folder / 'stock', config)
    assert repr(found['optimizer'].pop('param_groups')) == repr(
        wanted['optimizer'].pop('param_groups')
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    assert f'fast_step speeds up {speeds_up}.' in log_text(folder / 'fast')


SPED_UP = {
    'RTMDet': 'AdamW, ExpMomentumEMA, DetDataPreprocessor, RTMDetSepBNHead, DynamicSoftLabelAssigner',
    'YOLOX': 'SGD, ExpMomentumEMA, DetDataPreprocessor, YOLOXHead, SimOTAAssigner',
    'DINO': 'AdamW, DetDataPreprocessor, DINOHead',
    'DETR': 'AdamW, DetDataPreprocessor, DETRHead',
    'Deformable DETR': 'AdamW, DetDataPreprocessor, DeformableDETRHead',
    'TOOD': 'SGD, DetDataPreprocessor, ATSSAssigner',
    'Mask R-CNN': 'SGD, DetDataPreprocessor',
}
