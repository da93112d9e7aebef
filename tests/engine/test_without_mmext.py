"""mmdet's inference API works on a run's checkpoints and configs where mmext is not installed."""

import json
import sys

import numpy as np
import pytest
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.visualization import DetLocalVisualizer
from mmengine.config import Config
from shapely import box

from mmext.cli import main
from tests.support.families import family_job
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.operators import needs_compiled_mmcv
from tests.support.ranks import output_of
from tests.support.scenes import write_coco, write_labels, write_scene
from tests.support.tile_runs import tile_config

from .jobs import saving

COLLEAGUE = """
import glob, json, sys
sys.modules['mmext'] = None
from mmdet.apis import DetInferencer, inference_detector, init_detector
found = {}
for folder in sys.argv[1:]:
    weights, image = f'{folder}/run/epoch_1.pth', f'{folder}/a.tif'
    try:
        scores = [DetInferencer(weights=weights, device='cpu')(image)['predictions'][0]['scores']]
        for config in (f'{folder}/run/job.py', min(glob.glob(f'{folder}/run/*/vis_data/config.py'))):
            model = init_detector(config, weights, device='cpu')
            scores.append(inference_detector(model, image).pred_instances.scores.tolist())
    except ImportError as error:
        scores = str(error)
    found[folder] = scores
print('\\n' + json.dumps(found))
"""


def on_photos(folder):
    """mmdet's own pipelines, in a dataset that mmext shares."""
    write_scene(folder / 'a.tif', 96, 64, photometric='RGB')
    image = dict(file_name='a.tif', width=96, height=64)
    write_coco(folder / 'a.json', [image], [dict(bbox=[8, 8, 30, 30], area=900)])
    stock = Config.fromfile(STOCK_CONFIGS / 'atss/atss_r50_fpn_1x_coco.py').to_dict()
    config = family_job('atss', 1, train_cfg=dict(by_epoch=True, max_epochs=1), log_processor={})
    config['model']['bbox_head']['num_classes'] = 1
    for key in ('train_dataloader', 'test_dataloader'):
        dataset = stock[key]['dataset'] | dict(data_root=str(folder), ann_file='a.json')
        dataset |= dict(data_prefix=dict(img=''), metainfo=dict(classes=('tree',)))
        next(step for step in dataset['pipeline'] if 'scale' in step)['scale'] = 96, 64
        shared = dict(type='SharedDataset', dataset=dataset)
        config[key] = stock[key] | dict(dataset=shared, num_workers=0, persistent_workers=False)
    return config | dict(test_cfg={}, test_evaluator=dict(type='FastCocoMetric'))


def on_tiles(folder, count=3):
    """As `mmext init` has it: tiles, and a normalisation that is measured."""
    pixels = np.random.default_rng(0).integers(1, 60, (64, 96, count)) * np.arange(1, count + 1)
    write_scene(folder / 'a.tif', pixels=np.uint8(pixels), photometric='RGB')
    write_labels(folder / 'a.json', [box(8, 8, 38, 38)])
    config = tile_config(folder, dict(ann_file='a.json', bands=[3, 2, 1, 4][:count]))
    config['model']['data_preprocessor'] = dict(
        type='BandPreprocessor', channels=count, bgr_to_rgb=True, pad_size_divisor=32
    )
    return config | dict(train_cfg=dict(by_epoch=True, max_epochs=1))


@needs_compiled_mmcv
@pytest.mark.slow
@pytest.mark.stack
def test_a_colleague_gets_the_same_detections_or_is_told_why_not(tmp_path, fresh_cache):
    folders = photos, tiles, infrared = [
        tmp_path / name for name in ('photos', 'tiles', 'infrared')
    ]
    configs = on_photos(photos), on_tiles(tiles), on_tiles(infrared, 4)
    for folder, config in zip(folders, configs, strict=True):
        DetLocalVisualizer._instance_dict.clear()  # Or it would write to the first run's folder.
        config |= dict(custom_imports=dict(imports=['mmext']), runner_type='ResilientRunner')
        config['visualizer'] = dict(
            type='DetLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')]
        )
        config['model']['test_cfg'] |= dict(score_thr=0, max_per_img=5)
        Config(saving(config, interval=1)).dump(folder / 'job.py')
        assert main(['train', str(folder / 'job.py'), '--work-dir', str(folder / 'run')]) == 0
    # A run that saves nothing dumps its config again.
    DetLocalVisualizer._instance_dict.clear()
    assert main(['train', str(tiles / 'job.py'), '--work-dir', str(tiles / 'run'), '--resume']) == 0

    found = json.loads(output_of(sys.executable, '-c', COLLEAGUE, *folders).splitlines()[-1])
    assert 'This model needs mmext' in found[str(infrared)]
    for folder in (photos, tiles):
        # With mmext, the dumped config is still the one that was trained.
        assert 'mmext' in Config.fromfile(folder / 'run/job.py').custom_imports.imports
        model = init_detector(folder / 'run/job.py', str(folder / 'run/epoch_1.pth'), device='cpu')
        ours = inference_detector(model, str(folder / 'a.tif')).pred_instances.scores
        torch.testing.assert_close(torch.tensor(found[str(folder)]), ours.expand(3, 5))
