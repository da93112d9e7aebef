"""``predict`` with a model that gives each pixel a class."""

import resource
import signal
from xml.etree import ElementTree

import cv2
import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
import torch
from mmengine.config import Config
from PIL import Image
from rasterio import Affine, features
from rasterio.vrt import WarpedVRT

import mmext
from mmext.cli import main
from mmext.dist.env import free_port
from mmext.geo.io.geometry import reproject
from mmext.geo.io.grid import Grid
from mmext.geo.stitching.regions import regions
from mmext.geo.writers.geotiff import MapKey, write_cog
from mmext.inference import tasks
from tests.support.cover import (
    CLASSES,
    PALETTE,
    VALUES,
    imagery_of,
    patches,
    seg_config,
    write_classes,
    write_cover,
)
from tests.support.ranks import python, run_ranks
from tests.support.runs import build
from tests.support.scenes import CRS, TRANSFORM, write_labels, write_scene
from tests.support.spots import no_weights, planted, write_map, write_part

from .test_finishing import damage
from .test_formats import read_any
from .test_imagery import trained_on
from .test_surfaces import on_a_machine

IoUMetric = pytest.importorskip('mmseg.evaluation').IoUMetric
TRUTH = patches(200, 150)
IMAGE, CODES = imagery_of(TRUTH), np.array(VALUES)[TRUTH]


def exact_config(root, **dataset):
    return Config(
        seg_config(root, bands=[1, 2, 3], **dataset) | dict(model=dict(type='BrightestBand'))
    )


def mapped(root, name='map.tif', scene='in', dataset=None, **options):
    config = exact_config(root, **dataset or {})
    return mmext.predict_scenes(config, no_weights(root), root / scene, root / name, **options)


def pixels_of(path):
    with rasterio.open(path) as raster:
        return raster.read(1)


@pytest.fixture
def halves(tmp_path):
    write_part(tmp_path / 'in/west.tif', IMAGE, 0, 0, 90, 150, compress='deflate')
    write_part(tmp_path / 'in/east.tif', IMAGE, 90, 0, 110, 150, compress='deflate')


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp('cover')
    write_cover(root, 256, 192)
    Config(config := seg_config(root, epochs=1)).dump(root / 'c.py')
    build(root / 'run', config).train()
    return root / 'c.py', root / 'run/epoch_1.pth'


@pytest.mark.stack
def test_the_metric_scores_the_map_and_pieces_give_that_of_the_whole(trained, tmp_path):
    root = trained[0].parent
    truth = write_cover(tmp_path, 256, 192, piece=100)
    assert mmext.predict_scenes(*trained, root / 'scenes', tmp_path / 'whole.tif') == truth.size
    mmext.predict_scenes(*trained, tmp_path / 'scenes', tmp_path / 'pieces.tif')
    assert (tmp_path / 'whole.tif').read_bytes() == (tmp_path / 'pieces.tif').read_bytes()

    theirs = IoUMetric()
    theirs.dataset_meta = dict(classes=CLASSES)
    maps = np.searchsorted(VALUES, pixels_of(tmp_path / 'whole.tif')), truth
    predicted, true = (dict(data=torch.tensor(classes[None])) for classes in maps)
    theirs.process({}, [dict(pred_sem_seg=predicted, gt_sem_seg=true)])
    ours = build(tmp_path, seg_config(root) | dict(load_from=str(trained[1]))).test()
    for name, value in theirs.evaluate(1).items():
        assert ours[name] == pytest.approx(value, abs=0.011) and 50 < value < 100


@pytest.mark.slow
def test_processes_and_a_resume_give_the_same_bytes(trained, tmp_path, monkeypatch):
    write_cover(tmp_path, 300, 200, piece=120)
    words = 'predict', *trained, tmp_path / 'scenes', '-o', tmp_path / 'two.tif'
    assert run_ranks(on_a_machine, 2, tmp_path, free_port(), [words] * 2) == [0, 0]
    monkeypatch.setattr(tasks, '_TASK_PIXELS', 6 * 64**2)
    steps = []

    def stop_once(done, total):
        steps.append(done)
        if len(steps) == 1:
            raise KeyboardInterrupt

    arguments = *trained, tmp_path / 'scenes', tmp_path / 'one.tif'
    with pytest.raises(KeyboardInterrupt):
        mmext.predict_scenes(*arguments, progress=stop_once)
    assert not (tmp_path / 'one.tif').exists()
    mmext.predict_scenes(*arguments, progress=stop_once, resume=True)
    assert steps == [6, 6, 12, 18, 24]
    assert (tmp_path / 'one.tif').read_bytes() == (tmp_path / 'two.tif').read_bytes()


@pytest.mark.stack
def test_the_geotiff(tmp_path, capsys):
    truth = patches(1100, 1060, side=200)
    image = imagery_of(truth)
    image[:40, :300] = 0
    write_scene(tmp_path / 'a.tif', pixels=image, nodata=0)
    names = ('<water> & "ice"', 'forêt=1', 'town')
    metainfo = dict(classes=names, values=(10, 255, 0), palette=PALETTE)
    exact_config(tmp_path, metainfo=metainfo, tile_size=400).dump(tmp_path / 'c.py')
    for stale in ('map.tif.ovr', 'map.tif.aux.xml'):
        (tmp_path / stale).write_text('of an older map')
    words = tmp_path / 'c.py', no_weights(tmp_path), tmp_path / 'a.tif', '-o', tmp_path / 'map.tif'
    assert main(['predict', *map(str, words)]) == 0
    assert sorted(path.name for path in tmp_path.glob('map*')) == ['map.tif', 'map.tif.aux.xml']

    expected = np.where(image.any(axis=2), np.array([10, 255, 0])[truth], 254)
    rasterio.shutil.copy(tmp_path / 'map.tif', tmp_path / 'seen.vrt', 'VRT')
    categories = [one.text for one in ElementTree.parse(tmp_path / 'seen.vrt').iter('Category')]
    assert (categories[10], categories[255], categories[0]) == names
    (tmp_path / 'map.tif.aux.xml').unlink()
    with rasterio.open(tmp_path / 'map.tif') as raster:
        assert raster.tags(ns='IMAGE_STRUCTURE')['LAYOUT'] == 'COG' and raster.overviews(1) == [
            2,
            4,
        ]
        assert (raster.crs, raster.transform, raster.nodata) == (CRS, TRANSFORM, 254)
        assert raster.dtypes == ('uint8',) and (raster.read(1) == expected).all()
        assert [raster.colormap(1)[value][:3] for value in (10, 255, 0)] == PALETTE
        assert tuple(raster.tags(1)[f'CLASS_{value}'] for value in (10, 255, 0)) == names
        small = raster.read(1, out_shape=(265, 275))
    assert (
        set(np.unique(small)) == {0, 10, 254, 255} and (small == expected[2::4, 2::4]).mean() > 0.97
    )
    hectares = (expected == 0).sum() * 0.25 / 10_000
    assert f'town {hectares:.2f} ha' in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.parametrize(
    ('values', 'dtype', 'written'),
    [
        ((1, 2, 4110), 'uint16', None),
        ((-1, 0, 1), 'int16', None),
        (('#ff0000',) * 3, 'uint8', (0, 1, 2)),
    ],
)
def test_class_codes_of_any_size(tmp_path, halves, values, dtype, written):
    mapped(tmp_path, dataset=dict(metainfo=dict(classes=CLASSES, values=values)))
    codes = pixels_of(tmp_path / 'map.tif')
    assert codes.dtype == dtype and (codes == np.array(written or values)[TRUTH]).all()


def test_the_aoi_and_a_bad_file_are_nodata(tmp_path, halves):
    write_labels(tmp_path / 'aoi.json', [area := shapely.Polygon([(5, 5), (80, 20), (30, 140)])])
    mapped(tmp_path, aoi=tmp_path / 'aoi.json')
    inside = features.geometry_mask([area], (150, 90), Affine.identity(), invert=True)
    assert (pixels_of(tmp_path / 'map.tif') == np.where(inside, CODES[:, :90], 255)).all()

    good = damage(tmp_path / 'in/east.tif')
    assert mapped(tmp_path, skip_bad=True) == 150 * 90
    assert (pixels_of(tmp_path / 'map.tif') == np.where(np.arange(200) < 90, CODES, 255)).all()
    (tmp_path / 'in/east.tif').write_bytes(good)
    mapped(tmp_path, resume=True)
    assert (pixels_of(tmp_path / 'map.tif') == CODES).all()


def test_resampled_pieces_give_one_map_in_which_black_is_no_hole(tmp_path):
    trained_on(tmp_path, IMAGE, bands=[1, 2, 3])
    fine = IMAGE.repeat(3, 0).repeat(3, 1)
    fine[:30, :30] = 0
    for start, end in ((0, 271), (271, 600)):
        place = TRANSFORM * Affine.scale(1 / 3) * Affine.translation(start, 0)
        write_scene(tmp_path / f'in/{start}.tif', pixels=fine[:, start:end], transform=place)
    assert mapped(tmp_path) == TRUTH.size
    assert (pixels_of(tmp_path / 'map.tif')[10:] == CODES[10:]).mean() > 0.999


def test_scenes_on_other_grids_share_a_map_and_their_polygons(tmp_path, log):
    write_part(tmp_path / 'in/a.tif', IMAGE, 0, 0, 110, 150)
    write_part(tmp_path / 'b.tif', IMAGE, 100, 0, 100, 150, nodata=0)
    with rasterio.open(tmp_path / 'b.tif') as plain, WarpedVRT(plain, crs='EPSG:32610') as turned:
        rasterio.shutil.copy(turned, tmp_path / 'in/b.tif')
    mapped(tmp_path)
    with rasterio.open(tmp_path / 'map.tif') as raster:
        codes = raster.read(1, window=raster.window(400_000, 3_749_925, 400_100, 3_750_000))
    assert (codes[:, :110] == CODES[:, :110]).all() and (codes == CODES).mean() > 0.98
    assert 'b.tif overlap, and are taken for one date' in log()
    mapped(tmp_path, 'out.geojson')
    shapes = reproject(read_any(tmp_path / 'out.geojson')[1], 'EPSG:4326', CRS)
    assert shapely.area(shapes).sum() == pytest.approx(TRUTH.size / 4, rel=0.01)
    assert shapely.area(shapes).sum() == pytest.approx(shapely.union_all(shapes).area, rel=1e-4)


def test_two_dates_need_a_map_each_or_a_word(tmp_path, halves):
    later = np.roll(IMAGE, 1, axis=2)
    write_scene(tmp_path / 'in/z.tif', pixels=later)
    with pytest.raises(ValueError, match=r'two dates of the same ground.*map_\{stem\}\.tif'):
        mapped(tmp_path)
    assert not list(tmp_path.glob('map*'))
    mapped(tmp_path, 'map_{stem}.tif')
    assert (pixels_of(tmp_path / 'map_z.tif') == np.array(VALUES)[(TRUTH + 1) % 3]).all()
    with rasterio.open(tmp_path / 'map_east.tif') as east:
        assert (east.read(1) == CODES[:, 90:]).all() and east.transform.c == 400_045
    mapped(tmp_path, merge_dates=True)
    assert (pixels_of(tmp_path / 'map.tif') == CODES).all()
    mapped(tmp_path, 'out.gpkg')
    assert shapely.area(read_any(tmp_path / 'out.gpkg')[1]).sum() == 2 * TRUTH.size / 4

    with pytest.raises(ValueError, match=r'east\.tif is a scene or a label file'):
        mapped(tmp_path, 'in/{stem}.tif', 'in/east.tif')
    write_scene(tmp_path / 'in/more/z.tif', pixels=later)
    with pytest.raises(ValueError, match=r'would both be mapped to .*map_z\.tif'):
        mapped(tmp_path, 'map_{stem}.tif', 'in/**/*.tif')


@pytest.mark.filterwarnings('ignore:Dataset has no geotransform')
def test_photographs_and_scenes_far_apart_get_a_map_each(tmp_path):
    (tmp_path / 'in').mkdir()
    (turned := Image.Exif())[0x0112] = 6
    for name, exif in dict(a=b'', b=turned).items():
        Image.fromarray(IMAGE).save(tmp_path / f'in/{name}.png', exif=exif)
    with pytest.raises(ValueError, match=r'a\.png and .*b\.png cannot share a map.*\{stem\}'):
        mapped(tmp_path)
    mapped(tmp_path, '{stem}.tif', picture=tmp_path / 'p.png')
    assert (pixels_of(tmp_path / 'a.tif') == CODES).all()
    assert (pixels_of(tmp_path / 'b.tif') == np.rot90(CODES, -1)).all()

    for name, shift in dict(a=0, b=100_000).items():
        place = TRANSFORM * Affine.translation(shift, shift)
        write_scene(tmp_path / f'far/{name}.tif', pixels=IMAGE, transform=place)
    with pytest.raises(ValueError, match=r'so far apart.*\{stem\}'):
        mapped(tmp_path, scene='far')
    assert mapped(tmp_path, '{stem}.tif', 'far') == 2 * TRUTH.size


@pytest.mark.parametrize('name', ['out.gpkg', 'out.fgb', 'out.parquet', 'out.geojson', 'out.csv'])
def test_polygons_give_the_map_back(tmp_path, halves, name):
    count = mapped(tmp_path, name, dataset=dict(metainfo=dict(classes=('Background', 'b', 'c'))))
    crs, shapes, fields = read_any(tmp_path / name)
    shapes, labels = reproject(shapes, crs, CRS), np.searchsorted(['', 'b', 'c'], fields['class'])
    back = features.rasterize(zip(shapes, labels, strict=True), TRUTH.shape, transform=TRANSFORM)
    assert (back == TRUTH).all() and shapely.is_valid(shapes).all() and 'score' not in fields
    parts = (cv2.connectedComponents(np.uint8(n == TRUTH), connectivity=4)[0] - 1 for n in (1, 2))
    assert count == len(shapes) == sum(parts)
    west, _, east, _ = shapely.bounds(shapes).T - 400_045
    is_west = np.char.endswith(np.array(fields['scene'], str), 'west.tif')
    assert is_west[east < 0].all() and not is_west[west > 0].any()


@pytest.mark.parametrize('seed', range(3))
def test_regions_are_whole_and_valid_across_blocks(seed):
    classes = np.random.default_rng(seed).choice([0, 1, 255], (45, 50), p=[0.55, 0.4, 0.05])
    classes, corners = (
        classes.astype(np.uint8),
        [(x, y) for y in range(0, 45, 8) for x in range(0, 50, 8)],
    )
    for col, row in (corners.pop(10), *corners[20:27]):
        classes[row : row + 8, col : col + 8] = 255
    cut = (((x, y), classes[y : y + 8, x : x + 8]) for x, y in corners)
    found = list(regions((((*at, *own.shape[::-1]), own) for at, own in cut), [0, 1]))
    shapes, labels = map(np.concatenate, zip(*found, strict=True))
    whole = [(shapely.geometry.shape(s), n) for s, n in features.shapes(classes, classes < 255)]
    assert shapely.is_valid(shapes).all() and set(shapely.get_type_id(shapes)) == {3}
    assert sorted(zip(shapely.area(shapes), labels, strict=True)) == sorted(
        (s.area, n) for s, n in whole
    )
    assert (features.rasterize(zip(shapes, labels, strict=True), (45, 50), 255) == classes).all()


def test_the_picture_has_the_map_beside_its_imagery(tmp_path, halves):
    mapped(tmp_path, 'out.gpkg', picture=tmp_path / 'p.png')
    picture = cv2.imread(str(tmp_path / 'p.png'))[..., ::-1]
    left, right = np.array_split(picture[:-60], 2, axis=1)
    counts = np.array([(right == colour).all(axis=2).sum() for colour in PALETTE])
    assert counts / counts.sum() == pytest.approx(np.bincount(TRUTH.ravel()) / TRUTH.size, abs=0.02)
    assert (left < 250).any(axis=2).mean() > 0.5 and not (left == PALETTE[2]).all(axis=2).any()


@pytest.mark.parametrize(
    ('name', 'options', 'text'),
    [
        ('map.tif', dict(score_thr=0.3), 'leave out --score-thr'),
        ('out.gpkg', dict(boxes_only=True, points=True), 'leave out --boxes and --points'),
        ('out.json', dict(format='coco'), 'leave out --format coco'),
        ('map.tif', dict(format='gpkg'), 'leave out --format gpkg'),
        ('map.png', {}, r"must end in one of \['\.tif'"),
        ('{stem}.gpkg', {}, 'only for the name of a GeoTIFF'),
        ('in/map.tif', {}, 'would be taken for one of the scenes'),
        ('labels/a.tif', dict(dataset=dict(ann_file='labels')), 'is a scene or a label file'),
        ('cover.tif', {}, 'is a scene or a label file'),
        ('scenes/0_0.tif', {}, 'is a scene or a label file'),
    ],
)
def test_refusals(tmp_path, halves, name, options, text):
    write_classes(tmp_path / 'labels/a.tif', write_cover(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.rglob('*.tif*')}
    with pytest.raises(ValueError, match=text):
        mapped(tmp_path, name, **options)
    assert {path: path.read_bytes() for path in tmp_path.rglob('*.tif*')} == before


def test_a_detector_writes_no_geotiff(tmp_path):
    planted(tmp_path, {})
    with pytest.raises(ValueError, match=r'the model is a detector.*map\.gpkg'):
        write_map(tmp_path, 'map.tif')


def with_ever_more_room(rank, root):
    """A limit on a file's size stands in for a full disk."""
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    blocks = [((0, 0, 600, 600), patches(600, 600))]
    arguments = Grid(600, 600, TRANSFORM, CRS), blocks, MapKey(CLASSES, VALUES, PALETTE)
    write_cog(root / 'whole.tif', *arguments)
    for limit in np.linspace(100, (root / 'whole.tif').stat().st_size - 5, 12).astype(int):
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(OSError, match='the disk may be full'):
            write_cog(root / f'{limit}.tif', *arguments)
    resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)


def test_a_write_that_fails_at_any_point_is_noticed(tmp_path):
    run_ranks(with_ever_more_room, 1, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize('absent', ['mmdet', 'mmseg'])
def test_it_needs_mmseg_and_not_mmdet(trained, tmp_path, absent):
    words = ['predict', *trained, trained[0].with_name('scenes'), '-o', tmp_path / 'map.tif']
    text = python(
        f'import sys; sys.modules[{absent!r}] = None; sys.stderr = sys.stdout\n'
        f'from mmext.cli import main; main({list(map(str, words))})'
    )
    last = 'Wrote a map of 256 x 192' if absent == 'mmdet' else 'needs mmseg: pip install'
    assert last in text.splitlines()[-1]
