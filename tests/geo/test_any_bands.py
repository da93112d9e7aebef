"""Models and transforms that were made for three channels, on tiles with any number."""

import random

import numpy as np
import pytest
import torch
from mmdet.datasets import MultiImageMixDataset
from mmdet.datasets.transforms import Pad
from mmdet.registry import MODELS
from mmengine.config import Config
from mmengine.hub import get_config
from mmengine.registry import init_default_scope
from shapely import Point, box

import mmext
from mmext.cli import main
from tests.support.runs import build
from tests.support.scenes import PIPELINE, tiles, write_labels, write_scene
from tests.support.tile_runs import tile_config


@pytest.fixture
def pixels(tmp_path):
    init_default_scope('mmdet')
    write_labels(tmp_path / 'a.json', [box(10, 10, 40, 40), box(70, 20, 110, 50)])
    noise = np.random.default_rng(0).integers(1, 30, (64, 128, 7))
    scene = (noise * np.arange(1, 8)).astype(np.uint8)
    return write_scene(tmp_path / 'a.tif', pixels=scene, photometric='minisblack')


def augmented(root, bands, step):
    dataset = tiles(root, bands=bands, ann_file='a.json', tile_size=64, pipeline=PIPELINE[:2])
    mixed = MultiImageMixDataset(
        dataset,
        [dict(type='Resize', scale=(48, 48))]
        * ('Mix' not in step['type'] and 'Mosaic' not in step['type'])
        + [step],
    )
    random.seed(1)
    np.random.seed(1)
    return [mixed[index % 2] for index in range(7)][-1]


@pytest.mark.parametrize(
    'step',
    [
        dict(type='Mosaic', img_scale=(64, 64)),
        dict(type='MixUp', img_scale=(64, 64)),
        dict(type='CachedMosaic', img_scale=(64, 64), max_cached_images=5),
        dict(type='CachedMixUp', img_scale=(64, 64), max_cached_images=3),
        dict(type='RandomAffine'),
        dict(type='Rotate', level=9),
        dict(type='Pad', size=(80, 80), pad_val=dict(img=(114, 114, 114))),
        dict(type='CutOut', n_holes=2, cutout_shape=(9, 9)),
    ],
    ids=lambda step: step['type'],
)
def test_each_band_is_moved_as_it_would_be_among_three(tmp_path, pixels, step):
    usual = [augmented(tmp_path, bands, step) for bands in ([1, 2, 3], [4, 5, 6], [7, 7, 7])]
    planes = np.dstack([sample['img'] for sample in usual])
    for count in (1, 2, 4, 7):
        sample = augmented(tmp_path, list(range(1, count + 1)), step)
        np.testing.assert_array_equal(sample['img'], planes[..., :count])
        assert torch.equal(sample['gt_bboxes'].tensor, usual[0]['gt_bboxes'].tensor)


@pytest.mark.parametrize(
    'step',
    [
        dict(type='PhotoMetricDistortion'),
        dict(type='FastPhotoMetricDistortion'),
        dict(type='Brightness', level=2),
    ],
    ids=lambda step: step['type'],
)
def test_other_bands_follow_the_brightness_of_the_colours(tmp_path, pixels, step):
    colours, grey = (augmented(tmp_path, bands, step)['img'] for bands in ([1, 2, 3], [4, 4, 4]))
    plain = augmented(tmp_path, [4], dict(type='RandomFlip', prob=0.0))['img']
    assert abs(grey[..., :1] - plain.astype(float)).mean() > 1
    four, one = (augmented(tmp_path, bands, step)['img'] for bands in ([1, 2, 3, 4], [4]))
    np.testing.assert_allclose(four, np.dstack([colours, grey[..., 0]]), atol=0.01)
    np.testing.assert_allclose(one, grey[..., :1], atol=0.01)


@pytest.mark.parametrize('bitmaps', [True, False])
def test_transposed_tile_keeps_its_objects_on_their_pixels(tmp_path, pixels, bitmaps):
    steps = [PIPELINE[0], dict(type='LoadAnnotations', with_mask=True, poly2mask=bitmaps)]
    plain, turned = (
        tiles(tmp_path, ann_file='a.json', pipeline=[*steps, mmext.RandomTranspose(prob)])[0]
        for prob in (0, 1)
    )
    np.testing.assert_array_equal(turned['img'], pixels.transpose(1, 0, 2))
    assert turned['gt_bboxes'].tensor.tolist() == [[10, 10, 40, 40], [20, 70, 50, 110]]
    masks = [sample['gt_masks'].to_ndarray() for sample in (plain, turned)]
    assert masks[0].any() and turned['img_shape'] == (128, 64)
    np.testing.assert_array_equal(masks[1], masks[0].transpose(0, 2, 1))


def turned(root, bands, seed):
    np.random.seed(seed)
    steps = [*PIPELINE[:2], dict(type='RandomTurn', prob=1, degrees=180)]
    return tiles(root, bands=bands, ann_file='spots.json', point_size=12, pipeline=steps)[0]


@pytest.fixture
def spots(tmp_path):
    """Band N has a round spot around point N alone."""
    init_default_scope('mmdet')
    centres = [(64, 32), (50.3, 20.6), (80, 41), (10, 10), (117, 53), (30, 32)]
    rows, columns = np.mgrid[:64, :128] + 0.5
    planes = [250 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 4) for x, y in centres]
    write_scene(tmp_path / 'a.tif', pixels=np.dstack(planes).astype('u1'), photometric='minisblack')
    write_labels(tmp_path / 'spots.json', [Point(centre) for centre in centres])


def test_a_turned_box_follows_its_point_and_keeps_its_size(tmp_path, spots):
    rows, columns = np.mgrid[:64, :128] + 0.5
    dropped = ignored = 0
    for seed in range(20):
        sample = turned(tmp_path, [1, 2, 3, 4, 5, 6], seed)
        boxes, flags = sample['gt_bboxes'].tensor.numpy(), sample['gt_ignore_flags']
        assert len(boxes) == len(flags) == len(sample['gt_bboxes_labels'])
        sides = boxes[:, 2:] - boxes[:, :2]
        assert flags.tolist() == (sides.prod(axis=1) < 0.4 * 144).tolist()
        shown = [plane for plane in sample['img'].transpose(2, 0, 1) if plane.sum() > 100]
        found = np.array([[np.average(v, weights=p) for v in (columns, rows)] for p in shown])
        inside = found[((found > 6.5) & (found < [121.5, 57.5])).all(axis=1)]
        assert len(inside) >= 3 and abs(inside[1] - [50.3, 20.6]).max() > 0.2
        for centre in inside:
            assert abs(boxes - [*(centre - 6), *(centre + 6)]).max(axis=1).min() < 0.15
        dropped, ignored = dropped + 6 - len(boxes), ignored + flags.sum()
    assert dropped and ignored


def test_each_band_is_turned_alike(tmp_path, spots):
    six = turned(tmp_path, [1, 2, 3, 4, 5, 6], 0)['img']
    for count in (1, 3, 5):
        some = turned(tmp_path, list(range(1, count + 1)), 0)['img']
        np.testing.assert_allclose(some, six[..., :count].astype(float), atol=1)


def test_masks_are_not_left_behind_by_a_turn(tmp_path, pixels):
    steps = [PIPELINE[0], dict(type='LoadAnnotations', with_mask=True), mmext.RandomTurn()]
    with pytest.raises(ValueError, match='RandomTurn moves only the upright boxes'):
        tiles(tmp_path, ann_file='a.json', pipeline=steps)[0]


def band_config(root, count, **overrides):
    bands = list(range(1, count + 1))
    config = tile_config(root, dict(ann_file='a.json', bands=bands), **overrides)
    config['model']['data_preprocessor'] = dict(
        type='BandPreprocessor', channels=count, bgr_to_rgb=True
    )
    return config


@pytest.mark.parametrize('count', [1, 5])
def test_pretrained_stem_is_extended_and_trains_and_the_normalisation_is_kept(
    tmp_path, pixels, count
):
    rgb = MODELS.build(band_config(tmp_path, 3)['model']).backbone.state_dict()
    torch.save(rgb, tmp_path / 'rgb.pth')
    config = band_config(tmp_path, count, runner_type='ResilientRunner')
    config['default_hooks'] = dict(checkpoint=dict(type='CheckpointHook', interval=2))
    start = dict(type='Pretrained', checkpoint=str(tmp_path / 'rgb.pth'))
    config['model']['backbone'].update(frozen_stages=1, norm_eval=True, init_cfg=start)
    build(tmp_path, config).train()

    stored = torch.load(tmp_path / 'epoch_2.pth', weights_only=False)['state_dict']
    stem, was = stored['backbone.conv1.weight'], rgb['conv1.weight']
    began = was.sum(1, keepdim=True) if count == 1 else torch.cat([was, 0 * was[:, :2]], 1)
    assert (stem - began).abs().amax((0, 2, 3)).min() > 0 and (stem - began).abs().max() < 0.02
    assert torch.equal(stored['backbone.layer1.0.conv1.weight'], rgb['layer1.0.conv1.weight'])
    values = pixels[..., :count].reshape(-1, count)
    np.testing.assert_allclose(stored['data_preprocessor.band_mean'], values.mean(0), 1e-5)
    np.testing.assert_allclose(stored['data_preprocessor.band_std'], values.std(0), 1e-5)

    # Other data does not change what the weights were trained with.
    write_scene(tmp_path / 'a.tif', pixels=pixels // 2, photometric='minisblack')
    runner = build(tmp_path / 'on', dict(config, load_from=str(tmp_path / 'epoch_2.pth')))
    image = torch.tensor(pixels[..., :count]).permute(2, 0, 1)
    seen = runner.train().data_preprocessor(dict(inputs=[image], data_samples=None))['inputs'][0]
    expected = (pixels[..., :count] - values.mean(0)) / values.std(0)
    order = [2, 1, 0, 3, 4] if count == 5 else [0]
    np.testing.assert_allclose(seen.permute(1, 2, 0), expected[..., order], atol=1e-4)


@pytest.mark.parametrize(
    'name', ['yolox/yolox_nano_8xb8-300e_coco.py', 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py']
)
def test_backbone_without_in_channels_starts_as_its_rgb_weights_left_it(name):
    init_default_scope('mmdet')
    options = get_config(f'mmdet::{name}').model
    rgb = MODELS.build(options).eval()
    wide = MODELS.build(
        dict(options, data_preprocessor=dict(type='BandPreprocessor', channels=4))
    ).eval()
    wide.backbone.load_state_dict(rgb.backbone.state_dict())
    image = torch.rand(1, 4, 64, 64)
    torch.testing.assert_close(wide.backbone.stem(image), rgb.backbone.stem(image[:, :3]))


def test_weights_of_other_bands_and_tiles_of_other_bands_are_refused(tmp_path, pixels):
    rgb = band_config(
        tmp_path, 3, default_hooks=dict(checkpoint=dict(type='CheckpointHook', interval=2))
    )
    build(tmp_path, rgb).train()
    wide = band_config(tmp_path, 4)
    files = tmp_path / 'epoch_2.pth', tmp_path / 'a.tif', tmp_path / 'a.gpkg'
    with pytest.raises(ValueError, match='gives 4 bands, and the model was trained on 3'):
        mmext.predict_scenes(Config(wide), *files)
    with pytest.raises(ValueError, match='load a checkpoint that was trained with this config'):
        mmext.predict_scenes(Config(wide), *files, as_is=True)
    with pytest.raises(ValueError, match='channels=4, but a tile has 3'):
        build(tmp_path, dict(rgb, model=wide['model'])).train()


@pytest.mark.parametrize('count', [2, 5])
def test_pictures(tmp_path, pixels, count):
    Config(band_config(tmp_path, count)).dump(tmp_path / 'c.py')
    assert main(['browse', str(tmp_path / 'c.py'), '-o', str(tmp_path / 'tiles.png')]) == 0
    assert (tmp_path / 'tiles.png').stat().st_size > 20_000


def test_a_transform_that_is_added_later_is_fitted_too_and_no_other(tmp_path, pixels):
    dataset = tiles(tmp_path, bands=[1, 2, 3, 4, 5], tile_size=64)
    dataset[0]
    dataset.pipeline.transforms.append(Pad(size=(80, 80), pad_val=dict(img=7)))
    assert (dataset[0]['img'][64:] == 7).all() and dataset[0]['img'].shape == (80, 80, 5)
    assert Pad(size=(80, 80)).__call__.__module__.startswith('mmcv.')
