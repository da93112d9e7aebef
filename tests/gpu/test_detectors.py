"""mmdet's own models, and the operators that they call."""

import os
import re
import sys
from importlib.util import find_spec

import pytest
import torch
from mmdet.structures.mask import encode_mask_results
from mmengine.config import Config

from mmext.evaluation.coco import mask_encoding
from tests.support.operators import CASES, IS_COMPILED, forward_and_backward, supplied
from tests.support.ranks import output_of
from tests.support.runs import log_text
from tests.support.stock_jobs import DETECTORS, train_resume_and_test


@pytest.mark.gpu("mmext's operators give on the GPU what they give on the CPU, or what mmcv's do")
@pytest.mark.parametrize('case', CASES)
def test_supplied_operators(case):
    with supplied():
        found, expected = forward_and_backward(case, 'cuda'), forward_and_backward(case)
    if IS_COMPILED:
        expected = forward_and_backward(case, 'cuda')
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.gpu('Faster R-CNN, Mask R-CNN with `--amp`, RTMDet and DINO train, resume and test')
@pytest.mark.parametrize('detector', DETECTORS)
def test_stock_detectors(tmp_path, detector):
    train_resume_and_test(tmp_path, detector, *['--amp'] * (detector == 'mask_rcnn'))
    assert re.search(r'Epoch\(train\).* memory: [1-9]', log_text(tmp_path / 'run'))


@pytest.mark.gpu("`mmext predict` gives the CPU's map, on any number of GPUs")
@pytest.mark.skipif(not find_spec('rasterio'), reason='needs the raster extra')
def test_predict(tmp_path):
    from tests.support.spots import orchard, painted, predict_words, write_part

    write_part(tmp_path / 'in/a.tif', painted(orchard(480), 480, 480), 0, 0, 480, 480)
    runs = dict(cpu=('--devices', 'cpu'), all=('--nproc', min(2, torch.cuda.device_count())))
    for name, flags in runs.items():
        output_of(
            sys.executable, '-m', 'mmext', *predict_words(tmp_path, 'in', f'{name}.csv', *flags)
        )
    assert os.path.getsize(tmp_path / 'all.csv') > 1000
    assert (tmp_path / 'all.csv').read_bytes() == (tmp_path / 'cpu.csv').read_bytes()


@pytest.mark.gpu('Masks are encoded on the GPU as pycocotools encodes them')
def test_mask_encoding(monkeypatch):
    monkeypatch.setattr(mask_encoding, '_GPU_PIXELS_AT_A_TIME', 1000)
    noise = torch.rand(4, 37, 53, generator=torch.Generator().manual_seed(0))
    masks = noise < torch.tensor([0.5, 0, 1, 0.02])[:, None, None]
    for given in (masks, masks.float(), masks.transpose(1, 2), masks[:0], masks[:1, :1]):
        assert list(mask_encoding.encode_masks(given.cuda())) == encode_mask_results(given)


@pytest.mark.gpu("A segmentor trains with `--amp`, and its map is the CPU's")
@pytest.mark.skipif(
    not (find_spec('rasterio') and find_spec('mmseg')), reason='needs the seg extra'
)
def test_land_cover(tmp_path):
    import rasterio

    from tests.support.cover import seg_config, write_cover

    write_cover(tmp_path, piece=64)
    Config(seg_config(tmp_path) | dict(runner_type='ResilientRunner')).dump(tmp_path / 'c.py')
    mmext, maps = (sys.executable, '-m', 'mmext'), []
    output_of(*mmext, 'train', tmp_path / 'c.py', '--amp')
    assert float(log_text(tmp_path / 'run').rpartition('mIoU: ')[2].split()[0]) > 85
    for flags in ([], ['--devices', 'cpu']):
        inputs = (tmp_path / name for name in ('c.py', 'run/epoch_3.pth', 'scenes'))
        output_of(*mmext, 'predict', *inputs, '-o', tmp_path / 'map.tif', *flags)
        with rasterio.open(tmp_path / 'map.tif') as result:
            maps.append(result.read())
    assert (maps[0] == maps[1]).mean() > 0.995
