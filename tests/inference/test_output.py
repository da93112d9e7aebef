"""What ``predict`` writes is what the metric scored, and it is whole."""

import os
import resource
import signal

import numpy as np
import pyogrio
import pytest
import shapely
import torch
from mmengine.config import Config
from rasterio import Affine

import mmext
from tests.support.ranks import run_ranks, started
from tests.support.runs import On, build
from tests.support.scenes import write_labels, write_scene
from tests.support.spots import config_for, in_pixels, planted, predict


@pytest.mark.parametrize('boxes_only', [False, True])
def test_threshold_applies_after_merging(tmp_path, boxes_only):
    # The tiles start at 0, 48, 96 and 128. The second sees mostly the weak part of the object.
    planted(tmp_path, {(20, 10, 56, 30): 250, (56, 10, 100, 30): 110, (150, 40, 160, 50): 110})
    shapes, scores, _ = predict(tmp_path, overlap=16, score_thr=0.7, boxes_only=boxes_only)
    assert in_pixels(shapes) == [[20, 10, 100, 30]] and scores[0] > 0.8


def test_weak_whole_view_is_not_outvoted_by_a_strong_part(tmp_path):
    planted(tmp_path, {(52, 10, 64, 30): 250, (64, 10, 90, 30): 110})
    assert in_pixels(predict(tmp_path, overlap=16, score_thr=0.5)[0]) == [[52, 10, 90, 30]]
    assert len(predict(tmp_path, overlap=16, score_thr=0.7)[0]) == 0


def test_nodata_is_neither_predicted_on_nor_scored(tmp_path):
    planted(tmp_path, {(10, 10, 30, 30): 200, (100, 0, 192, 64): 255}, nodata=255)
    write_labels(tmp_path / 'a.json', [shapely.box(10, 10, 30, 30)])
    steps = []
    shapes, *_ = predict(tmp_path, progress=lambda *step: steps.append(step))
    assert in_pixels(shapes) == [[10, 10, 30, 30]] and steps[-1] == (3, 3)
    assert build(tmp_path, config_for(tmp_path, ann_file='a.json')).test()['coco/bbox_mAP'] == 1


@pytest.mark.parametrize('name', ['out.geojson', 'out.gpkg'])
@pytest.mark.parametrize(
    ('crs', 'transform'),
    [
        ('EPSG:32660', Affine(1, 0, 667_260, 0, -1, 6_655_240)),
        ('EPSG:4326', Affine(2e-5, 0, 179.9994, 0, -1e-5, 60)),
    ],
)
def test_shapes_across_the_antimeridian(tmp_path, name, crs, transform):
    patches = {(4, 10, 60, 30): 200, (140, 10, 160, 30): 200}
    planted(tmp_path, patches, 'in/a.tif', crs=crs, transform=transform)
    planted(tmp_path, {}, 'in/b.tif')  # In another CRS, so that a GeoPackage too is in degrees.
    (across, beyond), *_ = predict(tmp_path, name, 'in')
    assert across.is_valid and len(across.geoms) == 2
    assert across.bounds[::2] == (-180, 180) and -180 < beyond.bounds[0] < -179.99
    assert across.area / beyond.area == pytest.approx(56 / 20, rel=0.01)


def test_odd_names_and_a_local_crs(tmp_path):
    planted(tmp_path, {(10, 10, 30, 30): 200}, 'what?.tif', crs='LOCAL_CS["site",UNIT["metre",1]]')
    shapes, _, scenes = predict(tmp_path, 'a!b;c.gpkg', 'what?.tif')
    assert in_pixels(shapes) == [[10, 10, 30, 30]] and scenes[0] == str(tmp_path / 'what?.tif')
    with pytest.raises(ValueError, match=r'what\?\.tif has a CRS .*LOCAL_CS.*\.gpkg'):
        predict(tmp_path, 'out.geojson', 'what?.tif')


def on_a_full_disk(rank, root, name):
    """A limit on a file's size stands in for it. The cache, which is a file too, is made first."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def fill(done, total):
        if done == total:
            resource.setrlimit(resource.RLIMIT_FSIZE, (300, resource.RLIM_INFINITY))

    with pytest.raises(OSError, match=f'{name} could not be written.*older file .* is as it was'):
        predict(root, name, progress=fill)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    return True


def killed(rank, root):
    predict(root, progress=lambda *_: os.kill(os.getpid(), signal.SIGKILL))


@pytest.mark.parametrize('name', ['out.geojson', 'out.gpkg'])
def test_full_disk_leaves_the_older_file(tmp_path, name):
    planted(tmp_path, {(10, 10, 30, 30): 200})
    predict(tmp_path, name)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert run_ranks(on_a_full_disk, 1, tmp_path, name) == [True]
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


def test_the_next_run_clears_what_a_kill_has_left(tmp_path):
    planted(tmp_path, {})
    with started(killed, 1, tmp_path) as job:
        assert job.outcomes(60) == [None]
    assert sorted(os.listdir(tmp_path)) == ['a.tif', 'none.pth', 'out.gpkg.resume']
    # Of a kill within the write, and of a GIS.
    for name in ('out.gpkg.resume/scratch/map.gpkg', 'out.gpkg-wal'):
        (tmp_path / name).write_text('old')
    predict(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ['a.tif', 'none.pth', 'out.gpkg']


def test_output_that_is_an_input_is_refused(tmp_path):
    write_scene(tmp_path / 'a.gpkg', driver='GPKG')
    write_labels(tmp_path / 'a.json', [shapely.box(1, 1, 9, 9)])
    torch.save(dict(state_dict={}), tmp_path / 'none.pth')
    config = Config(config_for(tmp_path, ann_file='{stem}.json'))
    for path in (tmp_path / 'a.gpkg', tmp_path / 'a.json'):
        before = path.read_bytes()
        with pytest.raises(ValueError, match=f'{path.name} is a scene or a label file'):
            mmext.predict_scenes(config, tmp_path / 'none.pth', tmp_path / 'a.gpkg', path)
        assert path.read_bytes() == before


def test_detection_on_nodata_is_dropped_without_test_mode_too(tmp_path):
    planted(tmp_path, {(10, 10, 30, 30): 200, (80, 10, 100, 30): 255}, nodata=255)
    write_labels(tmp_path / 'a.json', [shapely.box(10, 10, 30, 30)])
    config = config_for(tmp_path, ann_file='a.json', test_mode=False)
    assert build(tmp_path, config).test()['coco/bbox_mAP'] == 1


def test_each_part_of_a_concat_is_scored(tmp_path):
    write_labels(tmp_path / 'a.json', [shapely.box(10, 2, 30, 12)])
    parts = []
    for value in (50, 200):  # Too small a difference for a sample of their bytes to show.
        planted(tmp_path, {(10, 2, 30, 12): value}, f'{value}/a.tif')
        config = config_for(tmp_path, scenes=f'{value}/a.tif', ann_file='a.json')
        parts.append(config['test_dataloader']['dataset'])
    config['test_dataloader']['dataset'] = dict(type='ConcatDataset', datasets=parts)
    ids = set()
    watch = On(after_test_iter=lambda _, outputs, **__: ids.add(outputs[0].img_id))
    assert build(tmp_path, config, [watch]).test()['coco/bbox_mAP'] == 0.505 and len(ids) == 6


def test_a_geopackage_with_other_layers_is_not_replaced(tmp_path):
    planted(tmp_path, {(10, 10, 30, 30): 200})
    predict(tmp_path)
    road = shapely.to_wkb(np.array([shapely.box(0, 0, 1, 1)]))
    options = dict(layer='roads', geometry_type='Polygon', crs='EPSG:4326')
    pyogrio.raw.write(tmp_path / 'out.gpkg', road, [], [], **options)
    with pytest.raises(ValueError, match=r"has the layers \['roads'\], which would be lost"):
        predict(tmp_path)
    assert len(pyogrio.list_layers(tmp_path / 'out.gpkg')) == 2


def test_a_box_that_barely_touches_the_imagery_is_dropped(tmp_path):
    patches = {(4, 10, 24, 30): 255, (23, 10, 24, 30): 200, (34, 10, 54, 30): 255}
    planted(tmp_path, patches | {(44, 10, 54, 30): 200}, nodata=255)
    assert in_pixels(predict(tmp_path)[0]) == [[34, 10, 54, 30]]
