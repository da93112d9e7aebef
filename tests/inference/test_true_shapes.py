"""Outlines and rotated boxes are merged, scored and written by their own shape."""

import csv
import sqlite3
from importlib.util import find_spec

import numpy as np
import pyogrio
import pytest
import shapely
from mmengine.config import Config
from pyproj import Geod
from rasterio import Affine
from shapely import Point, box

import mmext
from mmext.geo.io.geometry import apply_affine, reproject
from mmext.geo.stitching.footprints import Footprints, simplified
from mmext.geo.targets.shapes import shape_iou, traced
from tests.support.runs import build
from tests.support.scenes import CRS, TRANSFORM, write_labels, write_scene
from tests.support.spots import config_for, drawn, no_weights, slanted, write_part

needs_mmrotate = pytest.mark.skipif(not find_spec('mmrotate'), reason='mmrotate is not installed')
KINDS = ['outlines', pytest.param('rotated', marks=needs_mmrotate)]
# Their upright bounds have an IoU of 0.7.
QUAY = [slanted(70 + 11 * n, 60, 80, 6, 45) for n in range(4)]


def config_of(root, kind, model=(), **dataset):
    own = dict(
        box_type='rotated', pipeline=[dict(type='LoadRasterTile'), dict(type='PackDetInputs')]
    )
    config = config_for(root, **(own if kind == 'rotated' else {}) | dataset)
    return config | dict(model=dict(type='GreyShapes', rotated=kind == 'rotated', **dict(model)))


def mapped(root, config, name='map.gpkg', scenes='*.tif', **options):
    mmext.predict_scenes(Config(config), no_weights(root), root / scenes, root / name, **options)
    meta, _, wkb, values = pyogrio.raw.read(root / name)
    return shapely.from_wkb(wkb), dict(zip(meta['fields'], values, strict=True))


def best_first(shapes, fields):
    return apply_affine(shapes[np.argsort(-fields['score'])], ~TRANSFORM)


def scores(root, config):
    metrics = [dict(type='SceneF1Metric'), dict(type='SceneCocoMetric')]
    return build(root / 'run', config | dict(test_evaluator=metrics)).test()


def corners(shape):
    return shapely.get_num_coordinates(shape) - 1


def stepped(shape):
    return traced(drawn([shape], 200, 200)[..., 0] > 1, 0, 0)


@pytest.mark.parametrize('degrees', range(0, 90, 13))
def test_steps_and_round_corners_become_straight_sides(degrees):
    building = slanted(100, 100, 70, 40, degrees)
    clean = simplified(stepped(building.buffer(-6).buffer(6)))
    assert corners(clean) == 4 and shape_iou(clean, building) > 0.93
    wings = building - shapely.affinity.rotate(box(100, 100, 150, 150), degrees, (100, 100))
    clean = simplified(stepped(wings))
    assert 6 <= corners(clean) <= 8 and shape_iou(clean, wings) > 0.9


def test_a_crown_stays_round_and_keeps_its_area_and_a_courtyard_stays_open():
    crown = Point(100, 100).buffer(30)
    clean = simplified(stepped(crown | box(150, 150, 153, 153)) - box(99, 99, 101, 101))
    assert 8 <= corners(clean) <= 16 and clean.geom_type == 'Polygon' and not clean.interiors
    assert clean.area == pytest.approx(crown.area, rel=0.02)
    assert len(simplified(stepped(box(20, 20, 120, 120) - box(50, 50, 90, 90))).interiors) == 1


def settled(shapes, labels):
    kept = Footprints(sqlite3.connect(':memory:'), None)
    kept.add(0, np.array(shapes), np.array(labels), np.linspace(0.9, 0.5, len(shapes)))
    kept.settle()
    return shapely.from_wkb([row[3] for row in kept.rows()])


def test_the_stronger_keeps_the_ground_and_a_panel_stays_on_its_roof():
    roof, next_door, panel = box(0, 0, 40, 40), box(30, 0, 80, 40), box(5, 5, 15, 15)
    first, second, twice, part, on_top = settled(
        [roof, next_door, box(2, 2, 42, 42), panel, panel], [0, 0, 1, 0, 1]
    )
    assert first.equals(roof) and second.bounds == pytest.approx((40, 0, 80, 40), abs=0.3)
    assert twice is None and part is None and on_top.equals(panel)


@pytest.mark.parametrize('seed', range(3))
def test_no_two_of_a_crowd_overlap_and_a_threshold_changes_none_that_it_keeps(seed):
    rng = np.random.default_rng(seed)
    spots = rng.uniform((20, 20, 8, 4, 0), (180, 180, 50, 30, 180), (80, 5))
    shapes = [stepped(slanted(*s) | Point(s[:2]).buffer(s[3] * 0.7)) for s in spots]
    kept = settled(shapes, [0] * 80)
    assert kept[:30].tolist() == settled(shapes[:30], [0] * 30).tolist()
    kept = kept[shapely.is_geometry(kept)]
    assert len(kept) > 25 and shapely.is_valid(kept).all()
    assert np.equal(*shapely.STRtree(kept).query(kept, 'intersects')).all()


@pytest.mark.parametrize('kind', KINDS)
@pytest.mark.parametrize('cut', ['overlap', 'no overlap', 'files', 'overlapping files'])
def test_ships_at_a_quay_come_out_whole_and_once(tmp_path, kind, cut):
    pixels, options = drawn(QUAY), dict(tile_size=96, overlap=32 * (cut == 'overlap'))
    if 'files' in cut:
        write_part(tmp_path / 'a.tif', pixels, 0, 0, 86 if cut == 'files' else 100, 128)
        write_part(tmp_path / 'b.tif', pixels, 86, 0, 106, 128)
        options = dict(tile_size=256, mosaic=False, scenes='*.tif')
    else:
        write_scene(tmp_path / 'a.tif', pixels=pixels)
    write_labels(tmp_path / 'ships.json', QUAY)
    config = config_of(tmp_path, kind, ann_file='ships.json', **options)
    found = best_first(*mapped(tmp_path, config))
    assert len(found) == 4 and shape_iou(found, np.array(QUAY)).min() > 0.75
    assert corners(found).max() <= (4 if kind == 'rotated' else 8)
    figures = scores(tmp_path, config)
    assert (figures['f1/hits'], figures['f1/f1'], figures['coco/bbox_mAP_50']) == (4, 1, 1)


@pytest.mark.parametrize('kind', KINDS)
def test_two_ships_that_two_tiles_each_see_one_of_stay_two(tmp_path, kind):
    write_scene(tmp_path / 'a.tif', pixels=drawn(QUAY[1:3], 160))
    config = config_of(tmp_path, kind, dict(blind=(250, 245)), tile_size=128, overlap=96)
    found = best_first(*mapped(tmp_path, config))
    assert len(found) == 2 and shape_iou(found, np.array(QUAY[1:3])).min() > 0.75


@pytest.mark.parametrize('kind', KINDS)
def test_a_ship_across_its_label_is_no_hit(tmp_path, kind):
    """The two have the same upright box."""
    write_scene(tmp_path / 'a.tif', pixels=drawn([slanted(70, 60, 80, 8, 45)]))
    write_labels(tmp_path / 'ships.json', [slanted(70, 60, 80, 8, -45)])
    figures = scores(tmp_path, config_of(tmp_path, kind, ann_file='ships.json', tile_size=256))
    key = 'coco/bbox_mAP_50' if kind == 'rotated' else 'coco/segm_mAP_50'
    assert (figures['f1/false_alarms'], figures['f1/misses'], figures[key]) == (1, 1, 0)


@pytest.mark.parametrize('name', ['map.gpkg', 'map.geojson', 'map.shp'])
def test_neighbours_do_not_overlap_within_a_file_or_across_two(tmp_path, name):
    terrace = [slanted(96, 64, 24, 40, 0).buffer(0)]
    terrace = [shapely.affinity.translate(terrace[0], 24 * n) for n in range(-3, 3)]
    pixels = drawn([shapely.affinity.rotate(house, 15, (96, 64)) for house in terrace])
    write_part(tmp_path / 'a.tif', pixels, 0, 0, 120, 128)
    write_part(tmp_path / 'b.tif', pixels, 50, 0, 142, 128)
    config = config_of(tmp_path, 'outlines', dict(grown=2), tile_size=256, mosaic=False)
    shapes, fields = mapped(tmp_path, config, name, picture=tmp_path / 'pictures/map.png')
    assert len(shapes) == 6 and len(set(fields['scene'])) == 2
    assert np.equal(*shapely.STRtree(shapes).query(shapes, 'intersects')).all()
    assert corners(shapes).max() <= 10


@needs_mmrotate
@pytest.mark.parametrize('name', ['m.gpkg', 'm.geojson', 'm.fgb', 'm.shp', 'm.parquet', 'm.csv'])
def test_length_width_and_bearing_are_those_on_the_ground(tmp_path, name):
    """A pixel of this Web Mercator is 0.5 m, and the image is turned by 10 degrees."""
    place = Affine(1, 0, 1e6, 0, -1, 8_399_738) * Affine.rotation(10)
    write_scene(
        tmp_path / 'a.tif',
        pixels=drawn([slanted(90, 60, 100, 20, 30)]),
        crs='EPSG:3857',
        transform=place,
    )
    config = Config(config_of(tmp_path, 'rotated', tile_size=256))
    mmext.predict_scenes(config, no_weights(tmp_path), tmp_path / 'a.tif', tmp_path / name)
    if name == 'm.csv':
        (row,) = csv.DictReader((tmp_path / name).read_text('utf-8-sig').splitlines())
    elif name == 'm.parquet':
        (row,) = pytest.importorskip('pyarrow.parquet').read_table(tmp_path / name).to_pylist()
    else:
        meta, _, _, values = pyogrio.raw.read(tmp_path / name)
        row = {key: value for key, (value,) in zip(meta['fields'], values, strict=True)}
    measured = [float(row[key]) for key in ('length', 'width', 'bearing')]
    assert measured == pytest.approx([50, 10, 130], abs=0.4)


@needs_mmrotate
def test_the_bearing_is_from_true_north_and_points_and_boxes_can_be_had(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=drawn([box(90, 10, 100, 110)]))
    config = config_of(tmp_path, 'rotated', tile_size=256)
    shapes, fields = mapped(tmp_path, config, points=True)
    ends = reproject(
        apply_affine(shapely.points([(95, 110), (95, 10)]), TRANSFORM), CRS, 'EPSG:4326'
    )
    grid_north = Geod(ellps='WGS84').inv(*shapely.get_coordinates(ends).ravel())[0]
    assert grid_north < -0.5 and fields['bearing'] == pytest.approx([180 + grid_north], abs=0.06)
    assert shapes[0].geom_type == 'Point'
    assert 'bearing' not in mapped(tmp_path, config, boxes_only=True)[1]


def test_rotated_boxes_are_not_written_as_upright_ones(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=drawn(QUAY))
    config = config_for(tmp_path) | dict(model=dict(type='GreyShapes', rotated=True))
    with pytest.raises(ValueError, match=r"dataset\.box_type='rotated'"):
        mapped(tmp_path, config)


@needs_mmrotate
@pytest.mark.parametrize('converts', [False, True])
def test_rotated_labels_follow_their_pixels_through_the_augmentation(tmp_path, converts):
    from mmdet.structures.bbox import get_box_tensor
    from mmengine.registry import DATASETS, init_default_scope

    from mmext.geo.targets.rotation import rotated_shapes

    ship = slanted(90, 60, 90, 16, 25)
    write_scene(tmp_path / 'a.tif', pixels=drawn([ship], 192, 100))
    corner_text = ' '.join(map(str, shapely.get_coordinates(ship)[:4].ravel()))
    (tmp_path / 'a.txt').write_text(f'{corner_text} tree 0\n')
    pipeline = [
        dict(type='LoadRasterTile'),
        dict(type='LoadAnnotations', box_type='qbox'),
        *[dict(type='mmrotate.ConvertBoxType', box_type_mapping=dict(gt_bboxes='rbox'))] * converts,
        dict(type='RandomTranspose'),
        dict(type='RandomFlip', prob=0.75, direction=['horizontal', 'vertical', 'diagonal']),
        dict(type='PackDetInputs'),
    ]
    options = config_of(tmp_path, 'rotated', ann_file='a.txt', pipeline=pipeline, tile_size=128)
    init_default_scope('mmdet')
    np.random.seed(0)
    dataset = DATASETS.build(
        options['test_dataloader']['dataset'] | dict(test_mode=False, random_windows=True)
    )
    seen = 0
    for sample in (dataset[n % len(dataset)] for n in range(24)):
        for shape in rotated_shapes(
            get_box_tensor(sample['data_samples'].gt_instances.bboxes).numpy()
        ):
            pixels = traced(sample['inputs'][0].numpy() > 100, 0, 0)
            assert shape_iou(shape, pixels) > 0.8
            seen += 1
    assert seen > 16


def test_a_shapefile_replaces_all_of_an_older_one_and_no_other_file(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=drawn(QUAY))
    config = config_of(tmp_path, 'outlines', metainfo=dict(classes=('Bäume, 木',)), tile_size=256)
    (tmp_path / 'map.prj').write_text('mine')
    with pytest.raises(ValueError, match=r'map\.prj, which belongs to another file'):
        mapped(tmp_path, config, 'map.shp')
    (tmp_path / 'map.prj').unlink()
    assert len(mapped(tmp_path, config, 'map.shp', score_thr=1.0)[0]) == 0
    (tmp_path / 'map.qix').write_text('the index of the older map')
    shapes, fields = mapped(tmp_path, config, 'map.shp')
    assert fields['class'].tolist() == ['Bäume, 木'] * 4 and len(shapes) == 4
    assert sorted(path.suffix for path in tmp_path.glob('map.*')) == [
        '.cpg',
        '.dbf',
        '.prj',
        '.shp',
        '.shx',
    ]
    assert pyogrio.read_info(tmp_path / 'map.shp')['crs'] == CRS
    config = config_of(tmp_path, 'outlines', metainfo=dict(classes=('木' * 90,)))
    with pytest.raises(ValueError, match='254 bytes'):
        mapped(tmp_path, config, 'map.shp')
