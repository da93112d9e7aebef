"""``mmext init`` says what it finds, and writes a config that trains as it stands."""

import re
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, MODELS, init_default_scope
from rasterio import Affine
from shapely import Point, box

from mmext.cli import main
from mmext.compat import object_stores
from tests.support.projects import SPOTS, init, said, train_briefly, write_plots
from tests.support.runs import On, build
from tests.support.scenes import TRANSFORM, scene_boxes, write_labels, write_scene


@pytest.mark.slow
@pytest.mark.stack
def test_from_points_on_16_bit_bands_to_a_map(tmp_path, capsys):
    # MMEngine would put a variable of the environment in place of the second name.
    kinds = ["King's oak", '{{$HOME:x}}'] * 12 + ["king's  OAK"]
    write_plots(tmp_path, list(map(Point, SPOTS)), kinds, count=5, dtype='uint16')
    assert init('--label-field', 'kind', scenes=sorted(tmp_path.glob('plots/*.tif'))) == 0
    text = said(capsys)
    for fact in (
        'Scenes 5, of 96 x 96 px Bands 1, 2, 3, 4, 5; uint16 Range 1 to 119,',
        'Resolution 0.5 m a pixel',
        "Classes King's oak (65), {{$HOME:x}} (60)",
        'up to 25 objects in a tile',
        '100 objects to train on, 25 to validate on',
    ):
        assert fact in text
    config = Config.fromfile('c.py')
    dataset = config.train_dataloader.dataset
    assert dataset.scenes == f'{tmp_path}/plots/*.tif' and dataset.metainfo.classes == tuple(
        kinds[:2]
    )
    assert (
        dataset.pipeline[1].in_range == [(1, 119)] * 5 and config.val_evaluator[0].max_distance > 0
    )
    assert len((tmp_path / 'c.py').read_text().splitlines()) < 80

    checkpoint = train_briefly()
    assert 'mmext_score_thr' in torch.load(checkpoint, weights_only=False)['meta']
    assert main(['predict', 'c.py', checkpoint, 'plots', '-o', 'map.gpkg']) == 0
    assert pyogrio.read_info('map.gpkg')['crs'] == 'EPSG:32611'


@pytest.mark.parametrize(('gap', 'size', 'metres'), [(6, 12, 5), (12, 16, 5), (24, 32, 10)])
def test_a_points_box_is_wider_than_the_gaps_but_a_hit_goes_by_those(tmp_path, gap, size, metres):
    steps = range(10, 90, gap)
    write_plots(tmp_path, [Point(x, y) for x in steps for y in steps])
    assert init() == 0
    config = Config.fromfile('c.py')
    assert config.train_dataloader.dataset.point_size == size
    assert config.val_evaluator[0].max_distance == metres
    assert 'RandomTurn' in str(config.train_dataloader)


def test_a_box_that_was_drawn_is_never_turned(tmp_path):
    write_plots(tmp_path, [*map(Point, SPOTS), box(40, 40, 60, 46)])
    assert init() == 0 and 'RandomTurn' not in Path('c.py').read_text()


def test_raising_max_epochs_trains_a_finished_job_on(tmp_path):
    write_plots(tmp_path, [box(x, y, x + 9, y + 9) for x, y in SPOTS[:3]], side=64)
    assert init() == 0

    def rates(work_dir, epochs):
        config, seen = Config.fromfile('c.py'), []
        config.merge_from_dict({'train_cfg.max_epochs': epochs, 'resume': True})
        config.train_dataloader.update(num_workers=0, persistent_workers=False)
        config.update(val_cfg=None, val_dataloader=None, val_evaluator=None)
        look = On(before_train_iter=lambda runner, **_: seen.append(runner.optim_wrapper.get_lr()))
        build(work_dir, config.to_dict(), [look]).train()
        return seen

    first = rates('run', 1)
    assert rates('run', 2) == rates('whole', 2)[len(first) :] != []


@pytest.mark.parametrize(
    'model',
    [
        'cascade_rcnn/cascade-rcnn_r50_fpn_1x_coco.py',
        'rtmdet/rtmdet-ins_tiny_8xb32-300e_coco.py',
        'yolox/yolox_nano_8xb8-300e_coco.py',
    ],
)
def test_any_model_of_mmdet_is_fitted_to_the_project(tmp_path, model):
    """init itself tries a loss and a prediction."""
    write_plots(tmp_path, [box(x, y, x + 9, y + 9) for x, y in SPOTS[:3]], side=64, count=1)
    assert init('--model', f'mmdet::{model}') == 0
    config = Config.fromfile('c.py')
    assert not config.get('custom_hooks') and 'coco' not in str(config.test_dataloader)
    if 'cascade' in model:
        assert [head.num_classes for head in config.model.roi_head.bbox_head] == [1] * 3
        assert config.model.rpn_head.anchor_generator.scales == [2]
        assert config.model.backbone.frozen_stages == -1
        assert config.model.train_cfg.rpn.assigner.ignore_iof_thr == 0.3


def test_a_model_that_needs_its_own_pipeline_is_refused(tmp_path, capsys):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    assert init('--model', 'mmdet::centernet/centernet_r18_8xb16-crop512-140e_coco.py') == 2
    assert "fails on these tiles (KeyError: 'border')" in said(capsys)
    assert not (tmp_path / 'c.py').exists()


def test_odd_scenes_do_not_spoil_the_stretch(tmp_path, capsys):
    pixels = np.random.default_rng(0).uniform(8, 9, (96, 96, 1)).astype(np.float32)
    write_plots(tmp_path, list(map(Point, SPOTS)), pixels=pixels)
    write_scene(tmp_path / 'plots/blank.tif', pixels=0 * pixels, nodata=0)
    write_scene(tmp_path / 'plots/wide.tif', pixels=100 * pixels)
    assert init() == 0 and 'wide.tif has a far wider range' in said(capsys)
    (span,) = Config.fromfile('c.py').train_dataloader.dataset.pipeline[1].in_range
    assert span == pytest.approx((8, 9), abs=0.02)
    pixels[:9] = -9999
    write_scene(tmp_path / 'plots/wide.tif', pixels=pixels)
    assert init('--force') == 2 and 'wide.tif has many pixels of -9999' in said(capsys)


def test_scenes_whose_colours_differ_in_order_are_refused(tmp_path, capsys):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    with rasterio.open(tmp_path / 'plots/3.tif', 'r+') as raster:
        raster.colorinterp = raster.colorinterp[::-1]
    assert init() == 2 and '3.tif has blue, green, red' in said(capsys)


@pytest.mark.parametrize('plot', range(5))
def test_a_class_of_one_plot_is_trained_on(tmp_path, plot):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    place = TRANSFORM * Affine.translation(192 * plot, 0)
    write_labels(tmp_path / f'plots/{plot}.json', list(map(Point, SPOTS)), ['dead'] * 25, place)
    assert init('--label-field', 'kind') == 0
    init_default_scope('mmdet')
    dataset = DATASETS.build(Config.fromfile('c.py').train_dataloader.dataset)
    assert [0] * 25 in map(dataset.get_cat_ids, range(len(dataset)))


def test_folders_stay_folders_and_a_picture_does_not_become_a_scene(tmp_path, capsys):
    for year in ('2019', '2023'):
        write_plots(tmp_path / year, list(map(Point, SPOTS)))
    assert init(scenes=['2019/plots', '2023/plots']) == 0
    assert main(['browse', 'c.py', '-o', '2019/plots/tiles.png']) == 2
    assert 'would be taken for one of the scenes' in said(capsys) and not list(
        tmp_path.glob('**/*.png')
    )


def test_tiles_and_caps_suit_the_objects(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=np.ones((2000, 2000, 1), np.uint8), compress='deflate')
    crowd = [Point(x, y) for x in range(4, 2000, 8) for y in range(4, 260, 8)]
    large = [box(x, y, x + 180, y + 150) for x in range(0, 1800, 300) for y in range(0, 1800, 300)]
    configs = []
    for shapes in (crowd, large):
        write_labels(tmp_path / 'a.json', shapes)
        assert init('--force', scenes=['a.tif']) == 0
        configs.append(Config.fromfile('c.py'))
    assert configs[0].model.test_cfg.max_per_img > 2048 < configs[0].model.test_cfg.nms_pre / 2
    assert [c.model.bbox_head.anchor_generator.strides[0] for c in configs] == [4, 8]
    tiling = configs[1].val_dataloader.dataset
    assert tiling.tile_size >= 512 and tiling.overlap > 180


def test_ground_without_labels_is_pointed_out_unless_an_aoi_explains_it(tmp_path, capsys):
    write_scene(tmp_path / 'a.tif', pixels=np.ones((2048, 2048, 1), np.uint8), compress='deflate')
    write_labels(
        tmp_path / 'a.json', [Point(x, y) for x in range(9, 512, 30) for y in range(9, 512, 30)]
    )
    write_labels(tmp_path / 'aoi.json', [box(0, 0, 512, 512)])
    assert init(scenes=['a.tif']) == 0
    assert '94% of the tiles have no label. If only part of the ground was surveyed' in said(capsys)
    assert init('--aoi', 'aoi.json', '--force', scenes=['a.tif']) == 0
    assert 'Without labels 0% of the tiles in the aoi' in said(capsys)
    assert Config.fromfile('c.py').val_dataloader.dataset.aoi == 'aoi.json'
    write_labels(tmp_path / 'a.json', [Point(x, 9) for x in range(9, 2048, 30)])
    assert init('--force', scenes=['a.tif']) == 0
    assert '88% of the tiles have no label. If only part of the ground was surveyed' in said(capsys)


@pytest.mark.parametrize(('fourth', 'bands'), [('mask', [3, 2, 1]), ('image', [3, 2, 1, 4])])
def test_a_band_tagged_as_alpha_is_used_if_it_holds_an_image(tmp_path, fourth, bands):
    pixels = np.random.default_rng(0).integers(1, 250, (96, 96, 4)).astype(np.uint8)
    if fourth == 'mask':
        pixels[..., 3] = np.where(np.arange(96) < 30, 0, 255)
    else:
        pixels[:, :55] = 255  # A white collar.
    write_plots(tmp_path, list(map(Point, SPOTS)), pixels=pixels, photometric='RGB', alpha='YES')
    assert init() == 0
    config = Config.fromfile('c.py')
    assert config.train_dataloader.dataset.bands == bands
    assert config.model.data_preprocessor.channels == len(bands)


def test_nms_spares_objects_that_lie_side_by_side(tmp_path):
    write_plots(tmp_path, [box(x, x, x + 40, x + 40) for x in range(0, 50, 7)])  # An IoU of 0.52.
    assert init() == 0 and Config.fromfile('c.py').model.test_cfg.nms.iou_threshold == 0.6
    write_plots(tmp_path, [box(9, 9, 30, 30), box(9, 9, 30, 30), box(50, 50, 70, 70)])
    assert init('--force') == 0 and Config.fromfile('c.py').model.test_cfg.nms.iou_threshold == 0.3


def built(mode='test', **options):
    init_default_scope('mmdet')
    return DATASETS.build(dict(Config.fromfile('c.py')[f'{mode}_dataloader'].dataset, **options))


@pytest.mark.parametrize(('flags', 'side'), [([], 20), (['--resolution', 0.25], 40)])
def test_scenes_are_brought_to_one_resolution_in_metres(tmp_path, flags, side):
    write_plots(tmp_path, [box(10, 10, 30, 30)])
    for name, crs, size in (('coarse', 'EPSG:32611', 1), ('feet', 'EPSG:2229', 0.25 / 0.3048)):
        place = dict(crs=crs, transform=Affine(size, 0, 6.5e5, 0, -size, 1.9e6))
        write_scene(tmp_path / f'plots/{name}.tif', 96, 96, **place)
        ten_metres = 10 if name == 'coarse' else 40
        write_labels(tmp_path / f'plots/{name}.json', [box(0, 0, ten_metres, ten_metres)], **place)
    assert init(*flags) == 0
    boxes = scene_boxes(built(split=None, tile_size=512))
    assert len(boxes) == 7 and boxes[:, 2:] - boxes[:, :2] == pytest.approx(side, abs=0.3)


def test_scenes_with_unlike_offsets_give_equal_tiles(tmp_path):
    pixels = np.random.default_rng(0).integers(200, 1700, (96, 96, 1)).astype(np.uint16)
    write_plots(tmp_path, list(map(Point, SPOTS)), pixels=pixels)
    with rasterio.open(tmp_path / 'plots/1.tif', 'r+') as raster:
        raster.write(pixels[..., 0] + 1000, 1)
        raster.scales, raster.offsets = [1e-4], [-0.1]
    assert init() == 0
    dataset = built(split=None)
    assert (
        torch.equal(dataset[0]['inputs'], dataset[1]['inputs'])
        and dataset[0]['inputs'].max() == 255
    )


def test_objects_count_once_and_labels_may_be_in_several_files(tmp_path, capsys):
    for n in range(6):
        place = TRANSFORM * Affine.translation(100 * n, 0)
        write_scene(tmp_path / f'plots/{n}.tif', 160, 160, seed=n, transform=place)
    for name, y in (('one', 20), ('two', 100)):
        write_labels(
            tmp_path / f'{name}.json', [box(x, y, x + 20, y + 20) for x in range(5, 630, 30)]
        )
    assert init('--labels', 'two.json', labels='one.json') == 0
    text = said(capsys)
    assert 'Labels 42 objects' in text and 'object (42)' in text


def test_real_buildings_count_once(real_data, capsys):
    folder = real_data / 'banepa'
    assert init(scenes=[folder / 'imagery'], labels=folder / 'buildings.geojson') == 0
    assert 'Labels 1414 objects' in said(capsys)


def test_a_new_config_keeps_the_split_of_the_one_it_replaces(tmp_path):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    assert init() == 0
    text = re.sub(
        r'val=0\.2, seed=\d+, cell=[^)]+', 'val=0.4, seed=3, cell=32', Path('c.py').read_text()
    )
    Path('c.py').write_text(text)
    assert init('--force') == 0
    assert built('val').split == ('val', 0.4, 3, 32)


def test_a_file_a_band_and_yolo_numbers(tmp_path):
    for n in range(5):
        for band in ('B02', 'B03', 'B04'):
            place = TRANSFORM * Affine.translation(200 * n, 0)
            write_scene(tmp_path / f's/{n}_{band}.tif', 96, 96, 1, transform=place)
        (tmp_path / f's/{n}.txt').write_text('0 0.3 0.3 0.2 0.2\n2 0.7 0.7 0.2 0.2\n')
    assert init('--bands', 'B04,B03,B02', scenes=['s/*_{band}.tif'], labels='s/{stem}.txt') == 0
    options = Config.fromfile('c.py').val_dataloader.dataset
    init_default_scope('mmdet')
    assert options.bands == ['B02', 'B03', 'B04'] and options.metainfo.classes == ('0', '1', '2')
    assert DATASETS.build(options).get_cat_ids(0) == [0, 2]


@pytest.mark.parametrize(
    ('flags', 'message'),
    [
        ([], 'c.py exists: choose another name, or replace it with --force'),
        (['--force', '--model', 'mmdet::nothing.py'], '--model mmdet::nothing.py is no config'),
        (
            ['--force', '--model', 'mmdet::htc/htc_r50_fpn_1x_coco.py'],
            'from boxes or outlines alone',
        ),
        (['--force', '--bands', '9'], 'has no band 9'),
        (['--force', '--label-field', 'species'], "'species': set --label-field to one of"),
        (['--force', '--point-size', '0'], '--point-size=0.0 must be a number above 0'),
    ],
)
def test_a_mistake_is_named_and_the_file_is_kept(tmp_path, capsys, flags, message):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    (tmp_path / 'c.py').write_text('mine')
    assert init(*flags) == 2 and message in said(capsys)
    assert (tmp_path / 'c.py').read_text() == 'mine'


def test_weights_that_cannot_be_had_are_left_out(tmp_path, capsys, monkeypatch):
    write_plots(tmp_path, list(map(Point, SPOTS)))
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_OFFLINE', True)
    monkeypatch.setattr('huggingface_hub.constants.HF_HUB_CACHE', str(tmp_path / 'empty'))
    assert main(['init', 'plots', '--labels', 'plots/{stem}.json', '-o', 'c.py']) == 0
    assert 'hf://timm/resnet18.a1_in1k cannot be had' in said(capsys)
    assert 'init_cfg' not in Config.fromfile('c.py').model.backbone


def test_real_project_starts_from_real_weights(real_data):
    try:
        weights = object_stores.load_from_hub('hf://timm/resnet18.a1_in1k')
    except OSError as error:
        pytest.skip(f'Hugging Face is out of reach: {error}')
    scenes = real_data / 'urban-trees/val'
    assert main(['init', str(scenes), '--labels', '{dir}/{stem}.csv', '-o', 'c.py']) == 0
    init_default_scope('mmdet')
    detector = MODELS.build(Config.fromfile('c.py').model)
    detector.init_weights()
    stem = detector.backbone.conv1.weight
    assert stem.shape[1] == 4 and torch.equal(stem[:, :3], weights['conv1.weight'])
    assert torch.equal(detector.backbone.layer3[1].bn2.weight, weights['layer3.1.bn2.weight'])
