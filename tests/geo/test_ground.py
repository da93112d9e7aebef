"""Which ground a dataset uses: its aoi, and where its tiles move."""

import numpy as np
import pytest
import shapely
from mmengine.registry import init_default_scope
from shapely import Point, Polygon, box

import mmext
from tests.support.runs import On, build
from tests.support.scenes import (
    cut,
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


def part(root, name, seed=0, val=0.2, cell=None, **options):
    return tiles(root, split=dict(part=name, val=val, seed=seed, cell=cell), **options)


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
