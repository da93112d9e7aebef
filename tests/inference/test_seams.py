"""Each object comes once, however its ground is cut into scenes and bands."""

import numpy as np
import pytest
import rasterio
import shapely
from PIL import Image
from rasterio import Affine
from rasterio.warp import calculate_default_transform, reproject

from mmext.geo.io.geometry import reproject as reproject_shapes
from mmext.geo.io.grid import Grid
from mmext.geo.stitching.merge import Detections, merge_tiles
from mmext.geo.stitching.tile_results import ROW, TileResults, merge_in_bands
from mmext.geo.tiling.windows import Tiling
from tests.support.runs import build
from tests.support.scenes import CRS, TRANSFORM, on_map, write_labels, write_scene
from tests.support.spots import config_for, in_pixels, orchard, painted, predict, write_part

TREES = orchard(240)
GROUND = painted(TREES, 240, 240)
ALL = sorted(map(list, TREES))


joined_or_not = pytest.mark.parametrize(
    'dataset', [{}, dict(mosaic=False)], ids=['joined', 'apart']
)


def cut_up(root, cuts, overlap=0, order=None):
    spans = [(max(0, a - overlap), b) for a, b in zip((0, *cuts), (*cuts, 240), strict=True)]
    windows = [(x0, y0, x1 - x0, y1 - y0) for y0, y1 in spans for x0, x1 in spans]
    for name, window in zip(order or range(len(windows)), windows, strict=True):
        write_part(root / f'in/{name}.tif', GROUND, *window)


@joined_or_not
@pytest.mark.parametrize('boxes_only', [False, True])
@pytest.mark.parametrize('overlap', [0, 2, 9, 50])
def test_scenes_that_meet_or_overlap(tmp_path, overlap, boxes_only, dataset):
    cut_up(tmp_path, (57, 135), overlap, np.random.default_rng(overlap).permutation(9).tolist())
    shapes, scores, _ = predict(
        tmp_path, scene='in', dataset=dataset, overlap=24, boxes_only=boxes_only
    )
    assert sorted(in_pixels(shapes)) == ALL
    assert shapely.area(shapes) == pytest.approx(shapely.area(shapely.envelope(shapes)))
    assert sorted(scores) == pytest.approx(sorted(v / 255 for v in TREES.values()), abs=1e-4)


@pytest.mark.parametrize('order', [(0, 1, 2, 3), (0, 2, 3, 1), (3, 0, 1, 2)])
def test_an_object_on_the_corner_of_four_scenes_in_any_order(tmp_path, order):
    ground = painted({(50, 55, 90, 70): 200}, 120, 120)
    for name, (col, row) in zip(order, [(0, 0), (60, 0), (0, 60), (60, 60)], strict=True):
        write_part(tmp_path / f'in/{name}.tif', ground, col, row, 60, 60)
    assert in_pixels(predict(tmp_path, scene='in', dataset=dict(mosaic=False))[0]) == [
        [50, 55, 90, 70]
    ]


def test_a_weak_part_belongs_to_its_object_and_neighbours_stay_apart(tmp_path):
    patches = {(40, 5, 60, 20): 250, (60, 5, 70, 20): 110, (45, 24, 60, 40): 200}
    ground = painted(patches | {(60, 42, 75, 60): 200}, 120, 64)
    for col in (0, 60):
        write_part(tmp_path / f'in/{col}.tif', ground, col, 0, 60, 64)
    shapes, _, scenes = predict(tmp_path, scene='in', dataset=dict(mosaic=False), score_thr=0.7)
    assert in_pixels(shapes) == [[40, 5, 70, 20], [45, 24, 60, 40], [60, 42, 75, 60]]
    assert [name[-6:] for name in scenes] == ['/0.tif', '/0.tif', '60.tif']


def test_a_seam_through_nodata(tmp_path):
    is_left = np.add.outer(np.arange(240) // 40 * 7, np.arange(240))[..., None] < 137
    for name, own in (('left', is_left), ('right', ~is_left)):
        write_scene(tmp_path / f'in/{name}.tif', pixels=GROUND * own, nodata=0)
    assert sorted(in_pixels(predict(tmp_path, scene='in', overlap=24)[0])) == ALL
    assert len(predict(tmp_path, scene='in', overlap=24, separate=True)[0]) > len(ALL)


def test_dates_of_one_place_stay_apart_unless_asked(tmp_path):
    for year, dimmer in ((2018, 20), (2020, 0), (2022, 10)):
        write_scene(tmp_path / f'in/{year}.tif', pixels=np.maximum(GROUND, dimmer + 1) - dimmer)
    assert sorted(in_pixels(predict(tmp_path, scene='in', overlap=24)[0])) == sorted(3 * ALL)
    shapes, _, scenes = predict(tmp_path, scene='in', overlap=24, merge_dates=True)
    assert sorted(in_pixels(shapes)) == ALL and {name[-8:] for name in scenes} == {'2020.tif'}


@joined_or_not
def test_each_date_of_a_mosaic_is_joined_by_itself(tmp_path, dataset):
    for year, shift in ((2019, 0), (2023, 6)):
        ground = np.maximum(GROUND, 3 * shift + 1) - 3 * shift
        for name, col in (('west', shift), ('east', 100)):
            write_part(tmp_path / f'in/{name}_{year}.tif', ground, col, 0, 140 - shift, 240)
    shapes, _, scenes = predict(tmp_path, scene='in', dataset=dataset, overlap=24)
    years = np.array([name[-8:-4] for name in scenes])
    assert sorted(in_pixels(shapes[years == '2019'])) == ALL and len(shapes) == 2 * len(ALL)


def both_metrics(root, **options):
    metrics = [dict(type='SceneF1Metric', score_thr=0.3), dict(type='SceneCocoMetric')]
    config = config_for(root, scenes='in', overlap=24, **options) | dict(test_evaluator=metrics)
    figures = build(root / 'test', config).test()
    return [figures[f'f1/{name}'] for name in ('hits', 'false_alarms', 'misses')], figures


@pytest.mark.parametrize('labels', ['all.json', '{dir}/{stem}.json'])
@pytest.mark.parametrize('overlap', [0, 9, 50])
def test_the_metrics_count_each_object_once(tmp_path, overlap, labels):
    cut_up(tmp_path, (57, 135), overlap, np.random.default_rng(overlap).permutation(9).tolist())
    write_labels(tmp_path / 'all.json', trees := shapely.box(*np.transpose(ALL)))
    for path in tmp_path.glob('in/*.tif'):  # Each scene's own labels end at its edges.
        with rasterio.open(path) as scene:
            frame = on_map(shapely.box(*scene.bounds), ~TRANSFORM)
        write_labels(path.with_suffix('.json'), [own for t in trees if (own := t & frame).area])
    counts, figures = both_metrics(tmp_path, ann_file=labels)
    assert counts == [len(ALL), 0, 0]
    assert figures['coco/bbox_mAP'] == figures['coco/segm_mAP'] == 1


def test_each_date_is_scored_by_itself(tmp_path):
    write_scene(tmp_path / 'in/2019.tif', pixels=GROUND)
    write_scene(tmp_path / 'in/2023.tif', pixels=np.ones_like(GROUND))
    write_labels(tmp_path / 'all.json', shapely.box(*np.transpose(ALL)))
    assert both_metrics(tmp_path, ann_file='all.json')[0] == [len(ALL), 0, len(ALL)]


def test_images_without_a_place_share_nothing(tmp_path):
    (tmp_path / 'in').mkdir()
    (turned := Image.Exif())[0x0112] = 6
    for name, exif in dict(a=b'', b=b'', c=turned, d=turned).items():
        Image.fromarray(GROUND[..., 0]).save(tmp_path / f'in/{name}.png', exif=exif)
    shapes = predict(tmp_path, scene='in', overlap=24, merge_dates=True)[0]
    # A GIS shows their stored pixels below y = 0.
    assert sorted(shapely.bounds(shapes).tolist()) == sorted(
        4 * [[a, -d, c, -b] for a, b, c, d in ALL]
    )


@pytest.mark.parametrize('other', ['EPSG:32610', 'EPSG:4326', 'south-up'])
def test_a_neighbour_on_another_grid(tmp_path, other):
    write_part(tmp_path / 'in/a.tif', GROUND, 0, 0, 140, 240)
    place, right = TRANSFORM * Affine.translation(130, 0), GROUND[:, 130:, 0]
    if other == 'south-up':
        flipped = place * Affine.translation(0, 240) * Affine.scale(1, -1)
        write_scene(tmp_path / 'in/b.tif', pixels=right[::-1, :, None], transform=flipped)
    else:
        bounds = rasterio.transform.array_bounds(240, 110, place)
        target, width, height = calculate_default_transform(CRS, other, 110, 240, *bounds)
        warped = np.zeros((height, width), np.uint8)
        places = dict(src_transform=place, src_crs=CRS, dst_transform=target, dst_crs=other)
        reproject(right.copy(), warped, **places)
        write_scene(
            tmp_path / 'in/b.tif', pixels=warped[..., None], transform=target, crs=other, nodata=0
        )
    shapes = predict(tmp_path, 'out.geojson', 'in', overlap=24)[0]
    found = np.array(in_pixels(reproject_shapes(shapes, 'EPSG:4326', CRS)))
    assert len(found) == len(ALL)
    assert abs(found[:, None] - ALL).max(axis=2).min(axis=0).max() < 1.5
    write_labels(tmp_path / 'all.json', shapely.box(*np.transpose(ALL)))
    counts, figures = both_metrics(tmp_path, ann_file='all.json')
    assert counts == [len(ALL), 0, 0] and figures['coco/segm_mAP_50'] == 1


@joined_or_not
def test_the_aoi_goes_by_the_centre_of_the_whole_object(tmp_path, dataset):
    ground = painted({(40, 5, 90, 20): 200, (56, 30, 110, 45): 200}, 120, 64)
    for col in (0, 60):
        write_part(tmp_path / f'in/{col}.tif', ground, col, 0, 60, 64)
    write_labels(tmp_path / 'aoi.json', [shapely.box(0, 0, 70, 64)])
    shapes = predict(tmp_path, scene='in', dataset=dataset, aoi=tmp_path / 'aoi.json')[0]
    assert in_pixels(shapes) == [[40, 5, 90, 20]]


@pytest.mark.parametrize(('overlap', 'at_a_time'), [(0, 1), (16, 1), (40, 300)])
def test_merging_by_bands_gives_what_the_metric_scores(overlap, at_a_time):
    rng = np.random.default_rng(overlap)
    lows = rng.uniform(0, 380, (700, 2))
    true = np.hstack([lows, lows + rng.uniform(6, 20, lows.shape)])
    tiling = Tiling.of(Grid(400, 400, TRANSFORM, CRS), 64, overlap)
    parts, tiles = [], []
    for number, window in enumerate(tiling.windows().tolist()):
        boxes = (true + rng.normal(0, 0.7, true.shape) - window[:2] * 2).clip(0, 64)
        rows = np.zeros((shown := (boxes[:, 2:] - boxes[:, :2] > 2).all(axis=1)).sum(), ROW)
        rows['tile'], rows['box'], rows['score'] = number, boxes[shown], rng.random(len(rows))
        parts.append(TileResults(rows, np.full(len(rows), None)))
        tiles.append((window, Detections(rows['box'].astype(float), rows['score'], rows['label'])))
    whole = merge_tiles(tiles, (400, 400))[0]
    bands = [band.found.boxes for band in merge_in_bands(parts, tiling, 0.5, at_a_time)]
    assert len(bands) > 4
    assert sorted(np.vstack(bands).tolist()) == sorted(whole.boxes[whole.scores >= 0.5].tolist())


def test_a_scene_that_is_nowhere_on_earth_has_no_neighbour(tmp_path):
    write_scene(tmp_path / 'in/a.tif', pixels=GROUND)
    write_scene(tmp_path / 'in/b.tif', pixels=GROUND, transform=Affine(0.5, 0, 4e9, 0, -0.5, 4e9))
    assert len(predict(tmp_path, scene='in', overlap=24)[0]) == 2 * len(ALL)


@pytest.mark.parametrize(('right', 'hits'), [(70, 2), (62, 1)])
def test_the_metrics_aoi_goes_by_the_centre_of_the_whole_object(tmp_path, right, hits):
    objects = {(5, 45, 15, 55): 200, (40, 5, 90, 20): 200}
    for col in (0, 60):
        write_part(tmp_path / f'in/{col}.tif', painted(objects, 120, 64), col, 0, 60, 64)
    write_labels(tmp_path / 'all.json', [shapely.box(*own) for own in objects])
    write_labels(tmp_path / 'aoi.json', [shapely.box(0, 0, right, 64)])
    assert both_metrics(tmp_path, ann_file='all.json', aoi='aoi.json')[0] == [hits, 0, 0]
