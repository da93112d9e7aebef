"""CachedRasterDataset as an mmdet dataset."""

import copy

import numpy as np
import pytest
import torch
from mmdet.datasets import ConcatDataset, MultiImageMixDataset
from mmdet.evaluation import CocoMetric
from mmengine.dataset import ClassBalancedDataset
from mmengine.evaluator import Evaluator
from mmengine.registry import DefaultScope
from mmengine.structures import InstanceData
from shapely import Point, box

from tests.support.scenes import PIPELINE, cut, tiles, write_labels, write_scene


@pytest.fixture
def pixels(tmp_path):
    geometries = [Point(20, 30), box(40, 40, 70, 90), box(200, 150, 230, 180)]
    write_labels(tmp_path / 'a.json', geometries, ['tree', 'house', 'house'])
    return write_scene(tmp_path / 'a.tif')


@pytest.fixture
def labelled(tmp_path, pixels):
    options = dict(ann_file='{stem}.json', label_field='kind', point_size=10)
    return lambda **more: tiles(tmp_path, classes=('tree', 'house'), **options, **more)


def windows(dataset):
    return [dataset.get_data_info(i)['window'] for i in range(len(dataset))]


def test_last_tile_is_shifted_back_and_a_small_scene_is_one_tile(tmp_path):
    write_scene(tmp_path / 'a.tif', 300, 128)
    write_scene(tmp_path / 'b.tif', 50, 20)
    assert windows(tiles(tmp_path, overlap=28)) == [
        *((col, 0, 128, 128) for col in (0, 100, 172)),
        (0, 0, 50, 20),
    ]


def test_data_info(labelled, tmp_path):
    info = labelled().get_data_info(0)
    assert (info['img_path'], info['width'], info['height']) == (str(tmp_path / 'a.tif'), 128, 128)
    assert [(i['bbox'], i['bbox_label'], i['ignore_flag']) for i in info['instances']] == [
        ([15, 25, 25, 35], 0, 0),
        ([40, 40, 70, 90], 1, 0),
    ]


@pytest.mark.parametrize('size', ['1MiB', '100KiB', 0])
@pytest.mark.parametrize(
    ('bands', 'channels'), [(None, [2, 1, 0]), ([1, 3, 3], [0, 2, 2]), ([2], [1])]
)
def test_tiles_have_the_files_pixels(tmp_path, pixels, size, bands, channels):
    dataset = tiles(tmp_path, overlap=16, bands=bands, cache=dict(size=size))
    for _ in range(2):
        for index, window in enumerate(windows(dataset)):
            image = dataset[index]['img']
            assert image.flags.c_contiguous and image.dtype == np.uint8
            np.testing.assert_array_equal(image, cut(pixels, window)[..., channels])
            image[...] = 0


def test_filters_and_test_mode(labelled):
    options = dict(filter_cfg=dict(filter_empty_gt=True, min_size=32))
    assert [w[:2] for w in windows(labelled(**options))] == [(0, 0), (0, 72), (128, 72), (172, 72)]
    assert len(labelled(test_mode=True, **options)) == 6
    with pytest.raises(ValueError, match='leaves none of the 6 tiles'):
        labelled(filter_cfg=dict(min_size=200))


def test_indices_and_subsets(labelled):
    whole = labelled()
    every = windows(whole)
    assert windows(labelled(indices=2)) == every[:2]
    assert windows(labelled(indices=[4, 0])) == [every[4], every[0]]
    assert windows(whole.get_subset(-2)) == every[-2:]
    assert windows(copy.deepcopy(whole)) == windows(whole) == every
    assert whole.get_data_info(-1)['sample_idx'] == 5


def test_lazy_init_opens_nothing(tmp_path):
    dataset = tiles(tmp_path, lazy_init=True)
    assert dataset.metainfo['classes'] == ('tree',)
    write_scene(tmp_path / 'late.tif')
    assert len(dataset) == 6


def test_class_balanced(labelled):
    assert len(ClassBalancedDataset(labelled(), oversample_thr=0.5)) == 7


def test_mosaic_and_stock_transforms(labelled):
    with DefaultScope.overwrite_default_scope('mmdet'):
        steps = [
            dict(type='Mosaic', img_scale=(128, 128)),
            dict(type='YOLOXHSVRandomAug'),
            dict(type='Resize', scale=(96, 96)),
            dict(type='RandomFlip', prob=0.5),
            dict(type='PackDetInputs'),
        ]
        dataset = MultiImageMixDataset(labelled(pipeline=PIPELINE[:2]), steps)
    np.random.seed(0)
    samples = [dataset[i] for i in range(6)]
    assert {sample['inputs'].shape for sample in samples} == {(3, 96, 96)}
    assert sum(len(sample['data_samples'].gt_instances) for sample in samples) > 5


def test_coco_metric_on_a_concat_of_two(labelled, tmp_path):
    write_scene(tmp_path / 'b.tif')
    write_labels(tmp_path / 'b.json', [Point(100, 100)])
    dataset = ConcatDataset(
        [labelled(scenes=name, test_mode=True, pipeline=PIPELINE) for name in ('a.tif', 'b.tif')]
    )
    evaluator = Evaluator(CocoMetric())
    evaluator.dataset_meta = dataset.metainfo
    for index in range(len(dataset)):
        sample = dataset[index]['data_samples']
        truth = sample.gt_instances
        sample.pred_instances = InstanceData(
            bboxes=truth.bboxes.tensor, labels=truth.labels, scores=torch.ones(len(truth))
        )
        evaluator.process([sample])
    assert evaluator.evaluate(len(dataset))['coco/bbox_mAP'] == 1


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(overlap=128), 'overlap=128 must be smaller than tile_size=128'),
        (dict(tile_size=0), 'tile_size=0'),
        (dict(bands=[0, 1]), r'bands=\[0, 1\]'),
        (dict(bands=[4]), r'a\.tif has no band 4'),
        (dict(cache=dict(size='lots')), "cache.size='lots' is not a size"),
        (dict(cache=dict(size=4)), 'only 4 bytes'),
        (dict(cache=dict(sise=1)), 'sise'),
        (dict(cache='4GiB'), 'must be a dict'),
        (dict(filter_cfg=dict(filter_empty=True)), 'filter_empty'),
        (dict(crs='nonsense'), "crs='nonsense' is not a CRS"),
        (dict(resolution=1e-6), r'tiles, past the limit of 20,000,000.*resolution=1e-06'),
        (dict(crs='EPSG:4326', resolution=0.5), 'in the unit of the CRS, degree'),
        (dict(min_visible=30), 'min_visible=30'),
        (dict(tilesize=64), r"no option \['tilesize'\].*'test_mode', 'tile_size'"),
        (dict(pipeline=[dict(type='LoadImageFromFile')]), 'whole scene.*LoadRasterTile'),
    ],
)
def test_bad_options(tmp_path, pixels, options, message):
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, **options)
