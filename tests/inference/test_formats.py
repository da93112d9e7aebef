import csv
import json
import resource
import signal
import sys

import cv2
import numpy as np
import pyogrio
import pytest
import shapely
from matplotlib.axes import Axes
from mmengine.config import Config
from pyarrow import parquet
from pycocotools import mask as run_lengths
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from pyproj import CRS as Proj

from mmext.cli import main
from mmext.geo.io.geometry import reproject
from mmext.geo.stitching import features
from mmext.geo.writers import output, table
from mmext.geo.writers.table import as_text
from tests.support.ranks import run_ranks
from tests.support.scenes import CRS, write_coco, write_labels, write_scene
from tests.support.spots import (
    config_for,
    in_pixels,
    no_weights,
    orchard,
    painted,
    planted,
    predict_words,
    write_map,
    write_part,
)

NAMES = ['out.gpkg', 'out.geojson', 'out.fgb', 'out.parquet', 'out.csv']
TREES = orchard(200)


def read_any(path):
    """The CRS, the shapes and the fields."""
    if path.suffix == '.parquet':
        content = parquet.read_table(path)
        crs = json.loads(content.schema.metadata[b'geo'])['columns']['geometry']['crs']
        fields = content.to_pydict()
        return Proj(crs).to_string(), shapely.from_wkb(np.array(fields['geometry'], object)), fields
    if path.suffix == '.csv':
        with path.open(encoding='utf-8-sig', newline='') as file:
            header, *rows = csv.reader(file)
        fields = dict(zip(header, np.array(rows, object).reshape(-1, len(header)).T, strict=True))
        points = shapely.points(
            *(fields[name].astype(float) for name in header[header.index('scene') + 1 :][:2])
        )
        return 'EPSG:4326', shapely.from_wkt(fields['WKT']) if 'WKT' in fields else points, fields
    meta, _, wkb, values = pyogrio.raw.read(path)
    return meta['crs'], shapely.from_wkb(wkb), dict(zip(meta['fields'], values, strict=True))


@pytest.mark.parametrize('points', [False, True])
@pytest.mark.parametrize('name', NAMES)
def test_each_format_has_the_same_features_in_many_batches(tmp_path, monkeypatch, name, points):
    monkeypatch.setattr(table, '_AT_A_TIME', 7)
    monkeypatch.setattr(features, '_AT_A_TIME', 4)
    write_scene(tmp_path / 'é.tif', pixels=painted(TREES, 200, 200))
    dataset = dict(metainfo=dict(classes=('chêne, "vert"',)))
    assert write_map(tmp_path, name, 'é.tif', dataset, 24, points=points) == len(TREES)
    crs, shapes, fields = read_any(tmp_path / name)
    assert crs == ('EPSG:4326' if name[4:] in ('geojson', 'csv') else CRS)
    found = dict(
        zip(map(tuple, in_pixels(reproject(shapes, crs, CRS))), fields['score'], strict=True)
    )
    for box, value in TREES.items():
        centre = (box[0] + box[2]) / 2, (box[1] + box[3]) / 2
        assert float(found.pop(centre * 2 if points else box)) == round(value / 255, 4)
    assert not found and set(fields['class']) == {'chêne, "vert"'}
    assert set(fields['scene']) == {str(tmp_path / 'é.tif')}
    if name == 'out.geojson' and not points:
        assert shapely.is_ccw(shapely.get_exterior_ring(shapes)).all()


@pytest.mark.parametrize('name', NAMES)
def test_no_detections_and_two_crss(tmp_path, name):
    planted(tmp_path, {(10, 10, 30, 30): 200}, 'in/a.tif')
    planted(tmp_path, {(10, 10, 30, 30): 200}, 'in/b.tif', crs='EPSG:32610')
    write_map(tmp_path, name, 'in')
    crs, shapes, _ = read_any(tmp_path / name)
    west = shapely.bounds(shapes)[:, 0]
    assert crs == 'EPSG:4326' and west[0] - west[1] == pytest.approx(6)
    assert write_map(tmp_path, name, 'in', score_thr=0.9) == len(read_any(tmp_path / name)[1]) == 0


def test_csv_of_plain_images_is_in_pixels(tmp_path):
    planted(tmp_path, {(10, 10, 30, 40): 200}, 'a.png', driver='PNG', crs=None, transform=None)
    write_map(tmp_path, 'out.csv', 'a.png')
    fields = read_any(tmp_path / 'out.csv')[2]
    assert (fields['x'][0], fields['y'][0]) == ('20.0', '25.0')


def test_names_stay_text_in_a_spreadsheet(tmp_path, monkeypatch):
    for name in (
        '=1+1',
        '+x',
        '-x',
        '@SUM(A1)',
        ' =x',
        '\t=x',
        '007',
        '1E5',
        '3-4',
        'MARCH1',
        'true',
    ):
        assert as_text(name).lstrip('\t').startswith("'") and as_text(name).replace("'", '') == name
    for name in ('tree', '12', 'a=b', '2018_07.tif', 'may', 'maple 2', 'e'):
        assert as_text(name) == name
    assert as_text('a;=b') == "a;'=b"
    planted(tmp_path, {(10, 10, 30, 30): 200}, '=cmd.tif')
    monkeypatch.chdir(tmp_path)
    words = predict_words(tmp_path, '=cmd.tif', 'o.csv', metainfo=dict(classes=('@x',)))
    assert main([*words[:3], '=cmd.tif', *words[4:]]) == 0
    fields = read_any(tmp_path / 'o.csv')[2]
    assert (fields['class'][0], fields['scene'][0]) == ("'@x", "'=cmd.tif")


def test_coco_results_get_full_marks_from_pycocotools(tmp_path):
    pixels = painted({(10, 10, 90, 40): 200, (20, 20, 30, 30): 1})
    encoded = run_lengths.encode(np.asfortranarray(pixels[..., 0] > 100))
    label = dict(bbox=[10, 10, 80, 30], area=2300, iscrowd=0)
    label['segmentation'] = dict(encoded, counts=encoded['counts'].decode())
    images = [dict(id=n, file_name=f'{n}.tif', width=192, height=64) for n in (70, 9)]
    write_coco(tmp_path / 'l.json', images, [dict(label, image_id=n) for n in (70, 9)])
    for number in (70, 9):  # In one place, since each image is scored by itself.
        write_scene(tmp_path / f'in/{number}.tif', pixels=pixels)
    # The boxes are in the files' pixels, whatever the tiles' resolution.
    write_map(tmp_path, 'r.json', 'in', dict(ann_file='l.json', resolution=0.25), format='coco')
    truth = COCO(tmp_path / 'l.json')
    truth.dataset['info'] = {}
    for kind in ('bbox', 'segm'):
        scoring = COCOeval(truth, truth.loadRes(str(tmp_path / 'r.json')), kind)
        scoring.evaluate(), scoring.accumulate(), scoring.summarize()
        assert scoring.stats[0] == pytest.approx(1)

    write_scene(tmp_path / 'in/new.tif', pixels=pixels)
    with pytest.raises(ValueError, match=r'l\.json has ids for some .* none for .*new\.tif'):
        write_map(tmp_path, 'r.json', 'in', dict(ann_file='l.json'), format='coco')
    write_map(tmp_path, 'r.json', 'in', format='coco')
    results = json.loads((tmp_path / 'r.json').read_text())
    assert [(one['image_id'], one['file_name'][-5:]) for one in results] == [
        (1, '0.tif'),
        (2, '9.tif'),
        (3, 'w.tif'),
    ]


def test_a_missing_pyarrow_is_named_before_the_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, 'pyarrow', None)
    monkeypatch.delitem(sys.modules, 'mmext.geo.writers.parquet', raising=False)
    with pytest.raises(ImportError, match='GeoParquet needs pyarrow: pip install'):
        write_map(tmp_path, 'out.parquet')


def with_ever_more_room(rank, root, name):
    """A limit on a file's size stands in for a full disk, which is met only by the last step."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    write, outcomes = output.Output.write, []

    def write_within_limit(*args):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        try:
            return write(*args)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    write_map(root, name)
    whole = (root / name).read_bytes()
    output.Output.write = write_within_limit
    for limit in np.linspace(100, len(whole) - 1, 8).astype(int).tolist():  # noqa: B007
        with pytest.raises(OSError, match=f'{name} could not be written.*--resume'):
            write_map(root, name, resume=True)
        outcomes.append((root / name).read_bytes() == whole)
    return outcomes


@pytest.mark.parametrize('name', NAMES)
def test_a_write_that_fails_at_any_point_is_noticed(tmp_path, name):
    write_scene(tmp_path / 'a.tif', pixels=painted(TREES, 200, 200))
    assert run_ranks(with_ever_more_room, 1, tmp_path, name) == [[True] * 8]


def colour_shares(path):
    blue, green, red = cv2.imread(str(path))[:-60].transpose(2, 0, 1).astype(int)
    yellow = (red > 140) & (green > 140) & (blue < green - 80)
    return dict(
        yellow=yellow, blue=(blue > 150) & (red < blue - 80), red=(red > 200) & (green < 110)
    )


@pytest.mark.parametrize('profile', [{}, dict(crs=None)])
def test_picture_has_adjoining_scenes_as_one_map(tmp_path, profile):
    ground = painted({(30, 10, 90, 50): 200}, 120, 60)
    for col in (0, 60):
        write_part(tmp_path / f'in/{col}.tif', ground, col, 0, 60, 60, **profile)
    write_map(tmp_path, scene='in', picture=tmp_path / 'p.png')
    rows, cols = np.nonzero(colour_shares(tmp_path / 'p.png')['yellow'])
    grey = cv2.imread(str(tmp_path / 'p.png'), cv2.IMREAD_GRAYSCALE)[:-60]
    dark = np.flatnonzero((grey < 5).mean(axis=0) > 0.15)
    assert np.ptp(cols) / np.ptp(rows) == pytest.approx(60 / 40, rel=0.03)
    assert (cols.min() - dark[0]) / np.ptp(dark) == pytest.approx(30 / 120, abs=0.01)
    with pytest.raises(ValueError, match=r'picture .*p\.txt must be a file that ends in'):
        write_map(tmp_path, scene='in', picture=tmp_path / 'p.txt')
    with pytest.raises(ValueError, match=r'p\.png would be taken for one of the scenes'):
        write_map(tmp_path, scene='in', picture=tmp_path / 'in/p.png')
    assert len(list((tmp_path / 'in').iterdir())) == 2


@pytest.mark.parametrize('metric', ['SceneF1Metric', 'SceneCocoMetric'])
def test_a_test_draws_its_worst_tiles(tmp_path, capsys, monkeypatch, metric):
    titles = []
    monkeypatch.setattr(Axes, 'set_title', lambda _, title, **__: titles.append(title))
    planted(tmp_path, {(10, 10, 30, 30): 200, (70, 5, 90, 25): 200, (100, 5, 120, 25): 220})
    labels = [(10, 10, 30, 30), (70, 5, 90, 25), (70, 35, 90, 55), (140, 35, 160, 55)]
    write_labels(tmp_path / 'a.json', [shapely.box(*box) for box in labels])
    config = config_for(tmp_path, ann_file='a.json') | dict(test_evaluator=dict(type=metric))
    Config(config).dump(tmp_path / 'c.py')
    words = ['test', tmp_path / 'c.py', no_weights(tmp_path), '--work-dir', tmp_path / 'w']
    assert main(list(map(str, words))) == 0
    (picture,) = tmp_path.glob('w/*/worst_tiles.png')
    assert str(picture) in capsys.readouterr().out
    assert titles == [
        'a.tif at 64, 0\nhits: 1, misses: 1, false alarms: 1',
        'a.tif at 128, 0\nhits: 0, misses: 1, false alarms: 0',
        'a.tif at 0, 0\nhits: 1, misses: 0, false alarms: 0',
    ]
    drawn = {
        name: cv2.connectedComponents(np.uint8(own))[0] - 1
        for name, own in colour_shares(picture).items()
    }
    assert drawn == dict(yellow=2, blue=2, red=1)
