"""Input past a limit is refused, and input within it is served, under caps on memory and time."""

import json
import resource

import numpy as np
import psutil
import pytest
import rasterio
from mmengine.registry import init_default_scope
from shapely import Point, box

import mmext
from mmext.core.sizes import MIB
from tests.support.ranks import ROOT, run_ranks
from tests.support.scenes import CRS, TRANSFORM, tiles, write_coco, write_labels, write_scene


def empty_scene(path, side, count=1, dtype='uint8'):
    """It takes no room on the disk."""
    profile = dict(driver='GTiff', crs=CRS, transform=TRANSFORM, tiled=True, sparse_ok=True)
    rasterio.open(path, 'w', width=side, height=side, count=count, dtype=dtype, **profile).close()


def capped(rank, action, root, room):
    """The message of the action's error, or its result. The caps are on top of what imports took."""
    write_scene(root / 'warm/a.tif')
    tiles(root / 'warm', cache=dict(size=0))[0]
    process = psutil.Process()
    memory = process.memory_info().vms + room * MIB
    seconds = int(sum(process.cpu_times()[:2])) + 30
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    try:
        return action(root)
    except ValueError as error:
        return str(error)


def outcome(action, root, room=400):
    return run_ranks(capped, 1, action, root, room)[0]


def uncached(root, **options):
    return tiles(root, cache=dict(size=0), **options)


def too_many_tiles(root):
    empty_scene(root / 'a.tif', 50_000)
    uncached(root, tile_size=8)


def too_large_a_tile(root):
    empty_scene(root / 'a.tif', 50_000, count=3)
    uncached(root, tile_size=50_000)


def too_large_a_scene_by_path(root):
    empty_scene(root / 'a.tif', 50_000, count=3)
    mmext.LoadRasterTile()(dict(img_path=str(root / 'a.tif')))


def polygon_over_too_many_tiles(root):
    empty_scene(root / 'a.tif', 100_000)
    write_labels(root / 'a.json', [Point(50_000, 50_000).buffer(49_000)])
    uncached(root, ann_file='a.json', tile_size=64)


def polygon_with_too_many_vertices(root):
    empty_scene(root / 'a.tif', 20_000)
    write_labels(root / 'a.json', [Point(10_000, 10_000).buffer(9_000, quad_segs=10_000)])
    uncached(root, ann_file='a.json')


def too_many_instances(root):
    empty_scene(root / 'a.tif', 20_000)
    write_labels(root / 'a.json', [box(0, 0, 20_000, 20_000)] * 1000)
    uncached(root, ann_file='a.json')


@pytest.mark.parametrize(
    ('action', 'limit'),
    [
        (too_many_tiles, '20,000,000'),
        (too_large_a_tile, '4.0 GiB'),
        (too_large_a_scene_by_path, '4.0 GiB'),
        (polygon_over_too_many_tiles, '100,000'),
        (polygon_with_too_many_vertices, '500,000,000'),
        (too_many_instances, '20,000,000'),
    ],
)
def test_limit_is_refused_and_is_in_the_reference(tmp_path, action, limit):
    message = outcome(action, tmp_path)
    assert limit in message and 'a.tif' in message
    assert limit.replace('.0', '') in (ROOT / 'docs/reference.md').read_text()


def large_bent_polygon(root):
    """Rounding makes it invalid, and it meets 1,600 tiles."""
    empty_scene(root / 'a.tif', 5120)
    circle = Point(2560, 2560).buffer(2559, quad_segs=4000)
    write_labels(root / 'a.json', [circle - box(2560, 0, 2560.00001, 2560)])
    dataset = uncached(root, ann_file='a.json')
    return sum(len(dataset.get_cat_ids(i)) + 1 for i in range(0, len(dataset), 820))


def run_lengths_on_a_large_scene(root):
    side = 100_000
    empty_scene(root / 'a.tif', side)
    runs = dict(size=[side, side], counts=[side + 5, 10, side - 10, 10, side**2 - 2 * side - 15])
    write_coco(root / 'a.json', ['a.tif'], [dict(bbox=[1, 5, 2, 10], segmentation=runs)])
    (ring,) = uncached(root, ann_file='a.json', tile_size=4096).get_data_info(0)['instances'][0][
        'mask'
    ]
    return sorted({*zip(ring[::2], ring[1::2], strict=True)})


def hundreds_of_bands(root):
    empty_scene(root / 'a.tif', 1024, count=200, dtype='uint16')
    with rasterio.open(root / 'a.tif', 'r+') as raster:
        ramp = np.tile(np.arange(256, dtype=np.uint16), (200, 256, 1))
        raster.write(ramp, window=((0, 256), (0, 256)))
    steps = [mmext.LoadRasterTile(), mmext.RescaleBands(percentiles=(0, 100))]
    return uncached(root, pipeline=steps)[0]['img'][5, 100].tolist()


@pytest.mark.slow
def test_large_input_within_the_limits_takes_little_memory(tmp_path):
    assert outcome(large_bent_polygon, tmp_path) == 2
    assert outcome(run_lengths_on_a_large_scene, tmp_path) == [(1, 5), (1, 15), (3, 5), (3, 15)]
    assert outcome(hundreds_of_bands, tmp_path) == [100] * 200


def cache_beyond_the_disk(root):
    write_scene(root / 'a.tif')
    with pytest.raises(OSError) as refusal:
        tiles(root, cache=dict(size='900TiB', dir=root / 'cache'))
    return str(refusal.value)


def test_cache_size_is_refused_under_the_caps(tmp_path):
    assert 'lower cache.size' in outcome(cache_beyond_the_disk, tmp_path)


@pytest.mark.parametrize('size', ['900TiB', 1e30])
def test_cache_that_no_disk_could_hold(tmp_path, size):
    write_scene(tmp_path / 'a.tif')
    with pytest.raises(OSError, match=r'cache\.size=.* cannot be made in .*: lower cache\.size'):
        tiles(tmp_path, cache=dict(size=size, dir=tmp_path / 'cache'))


@pytest.mark.parametrize(
    'options',
    [
        dict(scenes=5),
        dict(ann_file=['a.json', 5]),
        dict(data_prefix='images'),
        dict(min_visible='0.3'),
        dict(label_field=['kind']),
        dict(filter_cfg=['filter_empty_gt']),
        dict(pipeline=dict(type='LoadRasterTile')),
        dict(indices='3'),
        dict(test_mode='False'),
        dict(bands=[[1], [2, 3]]),
        dict(crs=[4326]),
    ],
    ids=lambda options: next(iter(options)),
)
def test_option_of_the_wrong_type_is_named(tmp_path, options):
    write_scene(tmp_path / 'a.tif')
    with pytest.raises(ValueError, match=rf'^{next(iter(options))}=.* (must be|is not a CRS)'):
        tiles(tmp_path, **options)


@pytest.mark.parametrize(
    ('build', 'message'),
    [
        (lambda root: tiles(root, filter_cfg=dict(min_size='32')), "min_size='32' must be"),
        (lambda root: tiles(root, filter_cfg=dict(filter_nodata='no')), "filter_nodata='no' must"),
        (lambda root: tiles(root, classes=('a', 'b', 'a')), r"lists \['a'\] twice"),
        (lambda root: mmext.LoadRasterTile(nan_value='zero'), "nan_value='zero' must be"),
        (lambda root: mmext.RescaleBands(in_range='0-255'), "in_range='0-255' must be"),
        (lambda root: mmext.RescaleBands(percentiles=('a', 'b')), 'percentiles=.* must be'),
        (lambda root: mmext.SceneCocoMetric(classwise='no'), "classwise='no' must be"),
        (lambda root: mmext.predict_scenes('', '', '', 'a.gpkg', '0.3'), "score_thr='0.3' must"),
        (lambda root: mmext.SceneCocoMetric().evaluate(0), 'has no sample to score'),
        (lambda root: mmext.FastCocoMetric().evaluate(0), 'has no sample to score'),
    ],
)
def test_other_mistakes_are_named(tmp_path, build, message):
    write_scene(tmp_path / 'a.tif')
    with pytest.raises(ValueError, match=message):
        build(tmp_path)


def test_empty_coco_set(tmp_path):
    init_default_scope('mmdet')
    (tmp_path / 'none.json').write_text(json.dumps(dict(images=[], annotations=[], categories=[])))
    with pytest.raises(
        ValueError, match=r'CocoDataset has no samples: .*none\.json lists no image'
    ):
        mmext.SharedDataset(dict(type='CocoDataset', ann_file=str(tmp_path / 'none.json')))
