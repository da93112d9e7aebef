"""SAHI on one scene, with a config's model, tiles and threshold. benchmarks/predict.py runs it.

Usage: python -m benchmarks.with_sahi CONFIG CHECKPOINT SCENE OUTPUT.npy
"""

import sys
from pathlib import Path

import numpy as np
import torch
from mmengine.config import Config
from sahi import AutoDetectionModel
from sahi.predict import get_sliced_prediction

from mmext.evaluation.threshold import Threshold

if __name__ == '__main__':
    config_path, checkpoint, scene, output = sys.argv[1:]
    config = Config.fromfile(config_path)
    tiles = config.test_dataloader.dataset
    # SAHI insists on these steps. The Resize changes nothing.
    steps = dict(type='LoadImageFromFile'), dict(type='Resize', scale_factor=1.0)
    tiles.pipeline = [*steps, dict(type='PackDetInputs')]
    config.dump(own_config := str(Path(output).with_suffix('.py')))
    model = AutoDetectionModel.from_pretrained(
        'mmdet',
        model_path=checkpoint,
        config_path=own_config,
        confidence_threshold=Threshold.of(torch.load(checkpoint, weights_only=False)).score_thr,
        device='cpu',
    )
    found = get_sliced_prediction(
        scene,
        model,
        slice_height=tiles.tile_size,
        slice_width=tiles.tile_size,
        overlap_height_ratio=tiles.overlap / tiles.tile_size,
        overlap_width_ratio=tiles.overlap / tiles.tile_size,
        perform_standard_pred=False,  # A pass over the whole scene would only cost it time.
    ).object_prediction_list
    np.save(output, [[*one.bbox.to_xyxy(), one.score.value] for one in found])
