"""mmseg's sliding window on one scene, with a config's model and tiles. benchmarks/segment.py runs it.

Usage: python -m benchmarks.with_mmseg CONFIG CHECKPOINT SCENE OUTPUT.tif
"""

import sys

import numpy as np
import rasterio
from mmengine.config import Config
from mmseg.apis import inference_model, init_model

if __name__ == '__main__':
    config_path, checkpoint, scene, output = sys.argv[1:]
    config = Config.fromfile(config_path)
    tiles = config.test_dataloader.dataset
    crop, stride = (tiles.tile_size,) * 2, (tiles.tile_size - tiles.overlap,) * 2
    config.model.test_cfg = dict(mode='slide', crop_size=crop, stride=stride)
    config.test_pipeline = [dict(type='LoadImageFromFile'), dict(type='PackSegInputs')]
    model = init_model(config, checkpoint, 'cpu')
    with rasterio.open(scene) as source:
        image, profile = np.dstack(source.read((3, 2, 1))), source.profile
    classes = inference_model(model, image).pred_sem_seg.data.numpy().astype(np.uint8)
    with rasterio.open(output, 'w', **dict(profile, count=1, photometric='MINISBLACK')) as target:
        target.write(classes)
