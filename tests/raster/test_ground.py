"""Which ground a dataset uses: its aoi, its part of a split, and where its tiles move."""

import shutil

import numpy as np
import pytest
import shapely
from mmengine.registry import init_default_scope
from rasterio import Affine
from rasterio.transform import from_origin
from rasterio.warp import transform as convert
from shapely import Point, Polygon, box

import mmext
from mmext.raster.scenes.geometry import reproject
from tests.support.runs import On, build, log_text
from tests.support.scenes import (
    CRS,
    TRANSFORM,
    cut,
    on_map,
    scene_boxes,
    tiles,
    write_labels,
    write_scene,
)
from tests.support.tile_runs import tile_config


def windows_of(dataset):
    return [dataset.get_data_info(i)['window'] for i in range(len(dataset))]


def blank_scene(path, width, height, **profile):
    write_scene(path, pixels=np.ones((height, width, 1), np.uint8), compress='deflate', **profile)


def ground_of(dataset):
    """What its tiles show, in metres of the first scene's CRS."""
    shown = []
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        (col, row, width, height), grid = info['window'], info['reader'].scene.grid
        area = on_map(box(col, row, col + width, row + height), grid.transform)
        shown += list(reproject(np.array([area]), grid.crs, dataset.readers[0].scene.grid.crs))
    return shapely.union_all(shown)


def part(root, name, seed=0, val=0.2, **options):
    return tiles(root, split=dict(part=name, val=val, seed=seed), **options)


@pytest.fixture
def plot(tmp_path):
    """A triangle has been surveyed. Trees lie inside it, across its edge and outside."""
    pixels = write_scene(tmp_path / 'a.tif', 300, 300)[..., ::-1]
    write_labels(tmp_path / 'aoi.json', [Polygon([(0, 0), (200, 0), (0, 200)])])
    trees = [
        box(10, 10, 30, 30),
        box(130, 50, 160, 60),
        box(75, 120, 95, 140),
        box(250, 250, 270, 270),
    ]
    write_labels(tmp_path / 'trees.json', trees)
    return pixels, dict(aoi='aoi.json', ann_file='trees.json', tile_size=100)


def test_outside_the_aoi_teaches_nothing(tmp_path, plot, log):
    pixels, options = plot
    dataset = tiles(tmp_path, **options)
    assert [window[:2] for window in windows_of(dataset)] == [(0, 0), (100, 0), (0, 100)]
    rows, cols = np.indices((300, 300))
    for index in range(3):
        sample = dataset[index]
        outside = cut(rows + cols + 1 - 200, sample['window'])
        assert not sample['img'][outside > 0].any()
        assert (sample['img'] == cut(pixels, sample['window']))[outside < 0].all()
    assert scene_boxes(dataset).tolist() == [
        [10, 10, 30, 30],
        [130, 50, 150, 60],
        [75, 120, 80, 125],
    ]
    assert dataset.get_cat_ids(2) == [] and '2 objects are in the aoi' in log()


def test_scored_tiles_keep_their_pixels_and_whole_objects(tmp_path, plot):
    pixels, options = plot
    dataset = tiles(tmp_path, test_mode=True, **options)
    np.testing.assert_array_equal(dataset[1]['img'], pixels[:100, 100:200])
    flags = [[one['ignore_flag'] for one in dataset[i]['instances']] for i in range(3)]
    assert flags == [[0], [0], [1]] and scene_boxes(dataset)[1].tolist() == [130, 50, 160, 60]


def test_aoi_for_each_scene_and_aois_that_are_wrong(tmp_path, log):
    for name in 'ab':
        write_scene(tmp_path / f'{name}.tif', 256, 256)
    write_labels(tmp_path / 'b.json', [box(0, 0, 128, 128)])
    dataset = tiles(tmp_path, aoi='{stem}.json')
    assert len(dataset) == 1 and dataset[0]['img_path'].endswith('b.tif')
    assert '1 scenes are left out, since they have no aoi file' in log()
    with pytest.raises(FileNotFoundError, match=r'no aoi file at .*c\.json'):
        tiles(tmp_path, aoi='c.json')
    for shape, message in (
        (Point(5, 5), 'only polygons'),
        (box(900, 0, 990, 90), 'meets no scene'),
    ):
        write_labels(tmp_path / 'c.json', [shape])
        with pytest.raises(ValueError, match=message):
            tiles(tmp_path, aoi='c.json')


def test_a_metric_of_tiles_is_refused_where_it_would_score_the_outside(tmp_path, plot):
    config = tile_config(tmp_path, dict(plot[1], scenes='a.tif'), dict(type='CocoMetric'))
    with pytest.raises(ValueError, match='CocoMetric would count detections outside the aoi'):
        build(tmp_path, config).val()


@pytest.mark.parametrize('seed', range(4))
def test_split_shares_no_ground_between_years_zones_and_tilings(tmp_path, seed):
    rng = np.random.default_rng(seed)
    blank_scene(tmp_path / '2019.tif', 1500, 1300)
    shifted = TRANSFORM * Affine.translation(*rng.uniform(-500, 500, 2)) * Affine.scale(0.7)
    blank_scene(tmp_path / '2021.tif', 1700, 1700, transform=shifted)
    (x,), (y,) = convert(CRS, 'EPSG:32610', *zip(TRANSFORM * tuple(rng.uniform(0, 700, 2))))
    blank_scene(
        tmp_path / '2023.tif', 700, 700, crs='EPSG:32610', transform=from_origin(x, y, 0.6, 0.6)
    )
    train = ground_of(part(tmp_path, 'train', seed, tile_size=128))
    val = ground_of(part(tmp_path, 'val', seed, tile_size=200, overlap=50))
    everything = ground_of(tiles(tmp_path)).area
    assert (train & val).buffer(-0.02).is_empty  # Nothing as wide as a tenth of a pixel.
    assert 0.12 < val.area / everything < 0.27 and (train | val).area > 0.95 * everything


def test_tiles_of_a_split_keep_their_size_where_they_can(tmp_path):
    blank_scene(tmp_path / 'a.tif', 900, 900)
    for size, sides in ((256, {256}), (512, {450, 512})):
        train, val = (part(tmp_path, name, tile_size=size) for name in ('train', 'val'))
        assert {side for w in windows_of(val) for side in w[2:]} <= sides
        assert size == 512 or {side for w in windows_of(train) for side in w[2:]} == sides
        assert (ground_of(train) & ground_of(val)).area == 0
        assert ground_of(val).area == 225**2 and ground_of(train).area > 0.7 * 450**2


@pytest.mark.parametrize('placed', [True, False])
def test_small_scenes_go_whole_and_only_the_seed_decides_which(tmp_path, placed):
    for n in range(10):
        place = dict(transform=TRANSFORM * Affine.translation(300 * n, 0))
        nowhere = dict(crs=None, transform=Affine.identity())
        blank_scene(tmp_path / f'one/{n}.tif', 128, 128, **(place if placed else nowhere))
    shutil.copytree(tmp_path / 'one', tmp_path / 'two')

    def names(dataset):
        assert set(windows_of(dataset)) == {(0, 0, 128, 128)}
        return {int(dataset.get_data_info(i)['img_path'][-5]) for i in range(len(dataset))}

    val = names(part(tmp_path / 'one', 'val'))
    assert val == (
        {0, 7} if placed else {7, 9}
    )  # Checkpoints that users have were trained on the rest.
    assert names(part(tmp_path / 'one', 'train')) == set(range(10)) - val
    assert names(part(tmp_path / 'two', 'val', scenes=[f'{n}.tif' for n in range(10)][::-1])) == val
    assert names(part(tmp_path / 'one', 'val', seed=1)) != val


def test_share_is_that_of_the_surveyed_ground(tmp_path):
    blank_scene(tmp_path / 'a.tif', 5000, 5000)
    write_labels(tmp_path / 'aoi.json', [area := box(3000, 3100, 3900, 3800)])
    shares = [
        (ground_of(part(tmp_path, name, aoi='aoi.json')) & on_map(area)).area / on_map(area).area
        for name in ('train', 'val')
    ]
    assert 0.13 < shares[1] < 0.27 and 0.95 < sum(shares) <= 1


@pytest.mark.parametrize(
    ('split', 'message'),
    [
        (dict(part='test'), 'must have a part'),
        (dict(part='val', share=0.2), 'may have val and seed'),
        (dict(part='val', val=20), 'split.val=20 must be from 0 to 1'),
        (dict(part='val', val=0), 'leaves one part empty'),
        ('val', 'must be a dict'),
    ],
)
def test_bad_split(tmp_path, split, message):
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, split=split)


def test_part_without_a_label_is_refused(tmp_path):
    blank_scene(tmp_path / 'a.tif', 900, 900)
    col, row, *_ = windows_of(part(tmp_path, 'train'))[0]
    write_labels(tmp_path / 'a.json', [box(col + 9, row + 9, col + 20, row + 20)])
    with pytest.raises(ValueError, match='lies in the val part of the split: try another'):
        part(tmp_path, 'val', ann_file='a.json')


@pytest.mark.parametrize('scored', [dict(part='train', val=0.25), None])
def test_run_whose_parts_overlap_is_refused(tmp_path, scored):
    write_scene(tmp_path / 'a.tif', 512, 512)
    write_labels(tmp_path / 'a.json', [box(x, y, x + 9, y + 9) for x in (9, 400) for y in (9, 400)])
    config = tile_config(tmp_path, dict(ann_file='a.json', split=dict(part='train', val=0.25)))
    config['val_dataloader']['dataset']['split'] = scored
    with pytest.raises(ValueError, match=r'training on .*a\.tif would see ground that is scored'):
        build(tmp_path, config).train()
    runner = build(tmp_path / 'test', config)
    assert runner.train_loop and runner.test()  # A test set may be given, so it is only a warning.
    assert 'The score may flatter the model' in log_text(tmp_path / 'test')


def scattered(root, side=600, count=150, seed=0):
    pixels = write_scene(root / 'a.tif', side, side)[..., ::-1]
    corners = np.random.default_rng(seed).uniform(0, side - 20, (count, 2)).round()
    shapes = [
        Point(x + 10, y + 10).buffer(10) if x % 2 else Point(x + 10, y + 10) for x, y in corners
    ]
    write_labels(root / 'a.json', shapes)
    return pixels, shapes, dict(ann_file='a.json', point_size=20, random_windows=True)


def test_moved_tiles_show_the_pixels_and_objects_of_their_place(tmp_path):
    pixels, shapes, options = scattered(tmp_path)
    dataset, seen = tiles(tmp_path, **options), set()
    shapes = np.array([s if s.area else s.buffer(10, cap_style='square') for s in shapes])
    np.random.seed(0)
    for index in [*range(len(dataset))] * 2:
        sample = dataset[index]
        col, row, width, height = window = sample['window']
        seen.add(window)
        assert max(abs(np.subtract(window, windows_of(dataset)[index]))) <= 64
        np.testing.assert_array_equal(sample['img'], cut(pixels, window))
        parts = shapely.intersection(shapes, box(col, row, col + width, row + height))
        visible = shapely.area(parts) / shapely.area(shapes)
        expected = shapely.bounds(parts[visible > 0]) - (col, row, col, row)
        found = sample['instances']
        np.testing.assert_allclose(
            np.reshape([one['bbox'] for one in found], (-1, 4)), expected, atol=1e-3
        )
        clear = abs(visible[visible > 0] - 0.3) > 1e-3
        assert (np.array([one['ignore_flag'] for one in found]) == (visible[visible > 0] < 0.3))[
            clear
        ].all()
    assert len(seen) > 1.7 * len(dataset)
    assert tiles(tmp_path, test_mode=True, **options)[7]['window'] == windows_of(dataset)[7]


def test_moved_tiles_stay_in_their_part_and_are_blank_outside_the_aoi(tmp_path):
    pixels, _, options = scattered(tmp_path)
    write_labels(tmp_path / 'aoi.json', [box(0, 0, 500, 600)])
    options['aoi'] = 'aoi.json'
    pixels[:, 500:], scored = 0, np.zeros((600, 600), bool)
    for window in windows_of(part(tmp_path, 'val', test_mode=True, **options)):
        cut(scored, window)[...] = True
    dataset = part(tmp_path, 'train', **options)
    np.random.seed(0)
    for sample in (dataset[index] for index in [*range(len(dataset))] * 8):
        assert not cut(scored, sample['window']).any() and sample['img'].any()
        np.testing.assert_array_equal(sample['img'], cut(pixels, sample['window']))


def test_resumed_run_has_the_windows_of_the_unbroken_one(tmp_path):
    init_default_scope('mmdet')
    options = dict(scattered(tmp_path, 128, 20)[2], tile_size=64)
    config = tile_config(tmp_path, options, None, runner_type='ResilientRunner')
    config['default_hooks'] = dict(
        checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=1)
    )

    def windows(folder, **more):
        seen = []
        note = On(
            before_train_iter=lambda _, data_batch, **__: seen.append(
                [sample.window for sample in data_batch['data_samples']]
            )
        )
        build(tmp_path / folder, config | more, [note]).train()
        return seen

    whole = windows('whole')
    assert len(whole) == 4 and set(whole[0] + whole[1]) != set(whole[2] + whole[3])
    assert windows('rest', resume=True, load_from=str(tmp_path / 'whole/iter_1.pth')) == whole[1:]


def test_moving_costs_the_cache_little(tmp_path):
    write_scene(tmp_path / 'a.tif', 4096, 4096, 1, tiled=True, blockxsize=512, blockysize=512)
    misses = []
    for moves in (False, True):
        dataset = tiles(tmp_path, tile_size=256, random_windows=moves, cache=dict(size='8MiB'))
        before = dataset.cache_counters()['misses']
        np.random.seed(0)
        for index in mmext.TileSampler(dataset, seed=0):
            dataset[index]
        misses.append(dataset.cache_counters()['misses'] - before)
    assert misses[1] <= 2 * 64  # The scene's blocks. In a random order there are some 290 misses.


@pytest.mark.parametrize(('ratio', 'empty'), [(0, 0), (0.2, 1), (0.5, 5), (1, 95)])
def test_empty_ratio(tmp_path, ratio, empty):
    blank_scene(tmp_path / 'a.tif', 640, 640)
    write_labels(tmp_path / 'a.json', [box(x + 2, 2, x + 12, 12) for x in range(0, 640, 128)])
    options = dict(ann_file='a.json', tile_size=64, filter_cfg=dict(empty_ratio=ratio))
    dataset = tiles(tmp_path, random_windows=True, **options)
    assert len(dataset) == 5 + empty and len(tiles(tmp_path, test_mode=True, **options)) == 100
    np.random.seed(0)
    for _ in range(5):
        shown = [dataset[i]['instances'] for i in range(len(dataset))]
        assert sum(all(one['ignore_flag'] for one in own) for own in shown) <= empty
