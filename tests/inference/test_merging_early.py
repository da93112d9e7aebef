"""The map is merged and written while the model runs, and is the same as if that came after."""

import os
import signal
import sqlite3
from contextlib import closing

import numpy as np
import pyogrio
import pytest
import shapely
from rasterio import Affine

from mmext.geo.io.grid import Grid
from mmext.geo.stitching import features
from mmext.geo.stitching.merge import Detections
from mmext.geo.stitching.object_store import ObjectStore, SceneObjects
from mmext.geo.stitching.seams import Borders
from mmext.geo.writers import table
from mmext.inference.merger import Merger
from mmext.inference.replicas import Replicas
from tests.support.ranks import run_ranks, wait_until
from tests.support.scenes import CRS, TRANSFORM
from tests.support.spots import in_pixels, orchard, painted, planted, predict, write_map, write_part

from .test_formats import read_any

TREES = orchard(240)
APART = dict(overlap=24, dataset=dict(mosaic=False))


@pytest.fixture
def strips(tmp_path, monkeypatch):
    """Five scenes that adjoin, and a writer that takes few features at a time."""
    monkeypatch.setattr(table, '_AT_A_TIME', 2)
    monkeypatch.setattr(features, '_AT_A_TIME', 2)
    for number in range(5):
        write_part(tmp_path / f'in/{number}.tif', painted(TREES, 240, 240), 0, 48 * number, 240, 48)


def test_features_are_in_the_draft_before_the_last_scene_is_run(tmp_path, strips, monkeypatch):
    do, write = Replicas._do, pyogrio.raw.write

    def write_and_tell(*args, **options):
        write(*args, **options)
        (tmp_path / 'written').touch()

    def do_the_last_later(replicas, task, *args):
        if task.number == 4:
            wait_until((tmp_path / 'written').exists, 30)
            assert not (tmp_path / 'out.gpkg').exists()
        return do(replicas, task, *args)

    monkeypatch.setattr(pyogrio.raw, 'write', write_and_tell)
    monkeypatch.setattr(Replicas, '_do', do_the_last_later)
    # Outlines wait for the last scene, which may have a stronger neighbour.
    shapes = predict(tmp_path, scene='in', boxes_only=True, **APART)[0]
    assert sorted(in_pixels(shapes)) == sorted(map(list, TREES))


@pytest.mark.parametrize('seed', range(6))
def test_no_object_is_given_before_its_last_part_has_come(seed):
    rng = np.random.default_rng(seed)
    corners = [(col, row) for row in range(0, 900, 100) for col in range(0, 300, 100)]
    corners = rng.permutation(corners + corners[:2]).tolist() if seed else corners
    lows = rng.uniform(0, (280, 880), (600, 2))
    true, arriving = np.hstack([lows, lows + rng.uniform(6, 30, lows.shape)]), []
    for scene, corner in enumerate(corners):
        for boxes in np.array_split((true - corner * 2).clip(0, 100), 2):
            boxes = boxes[(boxes[:, 2:] - boxes[:, :2] > 2).all(axis=1)]
            found = Detections(boxes, rng.random(len(boxes)), np.zeros(len(boxes), int))
            cut = (abs(boxes - 50) == 50).any(axis=1)
            arriving.append((scene, SceneObjects(found, cut)))
    grids = [Grid(100, 100, TRANSFORM * Affine.translation(*corner), CRS) for corner in corners]
    with closing(sqlite3.connect(':memory:')) as file:
        store, rest = ObjectStore(file, Borders(grids), 0.3), iter(arriving)
        early, left = zip(*((o, rest.__length_hint__()) for o in store.objects(rest)), strict=True)
        assert list(early) == list(store.objects()) and max(map(len, early)) > 2
    assert seed or np.mean(np.array(left) > 0) > 0.5


def with_a_merger_that_lags(rank, root):
    taken = []

    def results():
        for number in range(40):
            taken.append(number)
            yield bytes([number]) * 2**20

    def merge(arriving):
        wait_until((root / 'go').exists, 30)
        return [next(arriving)[0] for _ in range(40)]

    with closing(Merger(merge, results())) as merger:
        for _ in range(100):
            merger.feed()
        held = len(taken)
        (root / 'go').touch()
        list(merger.drain())
        return held, merger.draft()


def test_a_merger_that_lags_holds_up_nobody_and_its_backlog_is_not_in_memory(tmp_path):
    ((held, order),) = run_ranks(with_a_merger_that_lags, 1, tmp_path)
    assert held < 10 and order == list(range(40))


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fail(*_):
    raise ValueError('a planted fault')


@pytest.mark.parametrize(
    ('fault', 'kind', 'text'),
    [(die, OSError, 'merges the tiles has died.*--resume'), (fail, ValueError, 'a planted fault')],
)
def test_the_mergers_end_is_the_runs_and_a_resume_goes_on(tmp_path, strips, fault, kind, text):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(kind, match=text):
        patch.setattr(ObjectStore, 'add', fault)
        write_map(tmp_path, scene='in', **APART)
    assert not (tmp_path / 'out.gpkg').exists()
    assert write_map(tmp_path, scene='in', **APART, resume=True) == len(TREES)


@pytest.mark.parametrize('name', ['out.gpkg', 'out.fgb', 'out.parquet'])
def test_a_late_multipolygon_makes_the_file_begin_again(tmp_path, strips, name):
    degrees = dict(crs='EPSG:4326', transform=Affine(2e-5, 0, 179.9994, 0, -1e-5, 60))
    planted(tmp_path, {(4, 10, 60, 30): 200}, 'in/9.tif', **degrees)
    assert write_map(tmp_path, name, 'in', **APART) == len(TREES) + 1
    shapes = read_any(tmp_path / name)[1]
    assert shapely.get_num_geometries(shapes).tolist() == [1] * len(TREES) + [2]
    assert len(set(shapely.to_wkb(shapes))) == len(shapes)
    if name != 'out.parquet':
        assert pyogrio.read_info(tmp_path / name)['geometry_type'] == 'MultiPolygon'
