import numpy as np
import pytest
import torch
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData
from pycocotools import mask as coco_mask

import mmext
from mmext.geo.targets.rle import rle_pixels
from tests.support.scenes import PIPELINE, tiles, write_scene


@pytest.mark.parametrize('count', [0, 4])
@pytest.mark.parametrize('metric', ['SceneCocoMetric', 'SceneF1Metric'])
def test_rotated_boxes_are_not_taken_for_upright_ones(tmp_path, metric, count):
    init_default_scope('mmdet')
    write_scene(tmp_path / 'a.tif', 64, 64)
    sample = tiles(tmp_path, test_mode=True, pipeline=PIPELINE)[0]['data_samples']
    sample.pred_instances = InstanceData(
        bboxes=torch.rand(count, 5), scores=torch.ones(count), labels=torch.zeros(count, dtype=int)
    )
    with pytest.raises(ValueError, match='boxes of 5 numbers'):
        getattr(mmext, metric)().process(None, [sample.to_dict()])


@pytest.mark.parametrize('share', [0, 0.02, 0.5, 1])
def test_run_lengths_give_the_pixels_that_pycocotools_has_encoded(share):
    pixels = (np.random.default_rng(0).random((37, 301)) < share).astype(np.uint8)
    assert (rle_pixels(coco_mask.encode(np.asfortranarray(pixels))) == pixels).all()
