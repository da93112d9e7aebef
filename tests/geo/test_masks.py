"""Masks from label rasters and polygons, against answers that share no code with them."""

import json
import pickle
import shlex
import subprocess
import sys
from xml.sax.saxutils import escape

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
from PIL import Image
from pyproj import Transformer
from rasterio import Affine
from rasterio.enums import Resampling
from shapely import Point, box

from mmext.geo.io.band_stack import describe_scene
from mmext.geo.io.view import View
from mmext.geo.labels import raster_survey
from mmext.geo.labels.label_paths import label_patterns
from mmext.geo.labels.legend import read_legend
from mmext.geo.labels.raster_matching import is_label_raster
from mmext.geo.mask_tiles import MaskTiles
from tests.support.scenes import (
    CRS,
    TRANSFORM,
    class_pixels,
    cut,
    write_coco,
    write_labels,
    write_scene,
)

CLASSES = ('background', 'water', 'tree')


def patches(width=300, height=200, count=3, side=7, seed=0):
    coarse = np.random.default_rng(seed).integers(
        count, size=(height // side + 1, width // side + 1)
    )
    return coarse.repeat(side, 0).repeat(side, 1)[:height, :width].astype(np.uint8)


def write_mask(path, values, **profile):
    write_scene(path, pixels=np.atleast_3d(values), **profile)


def at(col, row, scale=1):
    return TRANSFORM * Affine.translation(col, row) * Affine.scale(scale)


def masks(root, labels='cover.tif', scenes='a.tif', **options):
    return MaskTiles(scenes, labels, root, **(dict(classes=CLASSES, tile_size=128) | options))


def joined(dataset):
    """The mask of the first tile's scene. It is -1 where there is no tile."""
    grid = dataset.tile(0).reader.scene.grid
    whole = np.full((grid.height, grid.width), -1)
    for sample in map(dataset.__getitem__, range(len(dataset))):
        assert sample['mask'].dtype == np.uint8
        cut(whole, sample['window'])[...] = sample['mask']
    return whole


def agrees(dataset, truth):
    """Only ground without a label may lack a tile."""
    return np.array_equal(joined(dataset).astype(np.uint8), truth)


def centres(width, height):
    return np.meshgrid(np.arange(width) + 0.5, np.arange(height) + 0.5)


def sampled(path, grid):
    """Asks PROJ for each pixel's centre."""
    with rasterio.open(path) as raster:
        x, y = grid.transform * centres(grid.width, grid.height)
        x, y = Transformer.from_crs(grid.crs, raster.crs, always_xy=True).transform(x, y)
        cols, rows = np.floor(np.array(~raster.transform * (x, y)) + 1e-6).astype(int)
        values = np.pad(raster.read(1, masked=True).filled(255), 1, constant_values=255)
        return values[rows.clip(-1, raster.height) + 1, cols.clip(-1, raster.width) + 1]


def legend(root, labels='cover.tif'):
    return read_legend(label_patterns(root, labels), [describe_scene(str(root / 'a.tif'), View())])


@pytest.fixture
def root(tmp_path):
    write_scene(tmp_path / 'a.tif')
    return tmp_path


def _in(crs, size):
    x, y = Transformer.from_crs(CRS, crs, always_xy=True).transform(*at(20, 10) * (0, 0))
    return dict(crs=crs, transform=Affine(size, 0, x, 0, -size, y))


GRIDS = dict(
    same={},
    shifted=dict(transform=at(-40, 30)),
    half_a_pixel_off=dict(transform=at(0.5, 0.5)),
    coarser=dict(transform=at(-3.3, 1.2, 2.7)),
    finer=dict(transform=at(10, 10, 0.5)),
    turned=dict(transform=at(50, -20) * Affine.rotation(20)),
    south_up=dict(transform=at(0, 200) * Affine.scale(1, -1)),
    albers=_in('EPSG:5070', 0.7),
    degrees=_in('EPSG:4326', 4e-6),
    world=dict(crs='EPSG:4326', transform=Affine(1.2, 0, -180, 0, -0.9, 90)),
)


@pytest.mark.parametrize('grid', GRIDS)
def test_a_pixel_has_the_value_under_its_centre_in_any_window(root, grid):
    write_mask(root / 'cover.tif', patches(count=4, side=2, seed=1), nodata=3, **GRIDS[grid])
    with rasterio.open(root / 'cover.tif', 'r+') as raster:
        raster.build_overviews([2, 4], Resampling.average)
    for options in ({}, dict(tile_size=77, cache=dict(size=0)), dict(gsd=1.3)):
        dataset = masks(root, **options)
        assert agrees(dataset, sampled(root / 'cover.tif', dataset.readers[0].scene.grid))


def test_a_far_finer_raster_is_read_in_parts(tmp_path):
    write_scene(tmp_path / 'a.tif', 60, 50)
    write_mask(tmp_path / 'cover.tif', patches(2700, 2250, side=11), transform=at(0, 0, 1 / 45))
    assert agrees(masks(tmp_path), patches(2700, 2250, side=11)[22::45, 22::45])


@pytest.mark.parametrize(
    ('dtype', 'values', 'nodata'),
    [
        ('uint8', (11, 255, 0), 7),
        ('uint16', (111, 523, 60_000), 0),
        ('int16', (-1, 0, 95), -9999),
        ('int32', (10, 100, 70_000), -1),
        ('float32', (0, 1, 2), -3.4e38),
        ('float64', (10, 20, 30), np.nan),
    ],
)
def test_codes_of_any_type(root, dtype, values, nodata):
    truth = patches(count=4)
    write_mask(root / 'cover.tif', np.array([*values, nodata], dtype)[truth], nodata=nodata)
    assert agrees(masks(root, values=values), np.where(truth == 3, 255, truth))
    assert legend(root).values == tuple(sorted(values))


@pytest.mark.parametrize('mode', ['L', 'P', 'RGB', 'RGBA', 'LA', '1'])
def test_a_png_without_georeference_lies_on_its_scene(root, mode):
    truth = patches(count=2)
    picture = Image.fromarray(truth * 255).convert(mode)
    picture.save(root / 'a_mask.png', **dict(transparency=0) if mode == 'P' else {})
    found = legend(root, '{stem}_mask.png')
    assert found.classes == ('background', 'foreground') and not found.class_map
    assert agrees(masks(root, '{stem}_mask.png', classes=found.classes, values=found.values), truth)
    picture.resize((150, 100)).save(root / 'a_mask.png')
    with pytest.raises(ValueError, match=r'150 x 100 pixels and .*a.tif 300 x 200'):
        masks(root, '{stem}_mask.png')


def test_a_mask_of_colours(root):
    colours = np.array([(0, 0, 0, 255), (0, 0, 255, 255), (0, 200, 0, 255), (9, 8, 7, 0)], np.uint8)
    truth = patches(count=4)
    Image.fromarray(colours[truth]).save(root / 'cover.png')
    found = legend(root, 'cover.png')
    assert found.values == (0, '#0000ff', '#00c800') and found.palette[1] == (0, 0, 255)
    assert agrees(masks(root, 'cover.png', values=found.values), np.where(truth == 3, 255, truth))


def test_what_has_no_label_or_no_imagery_is_ignored(tmp_path):
    pixels = np.ones((200, 300, 3), np.uint8)
    pixels[:20] = 0
    write_scene(tmp_path / 'a.tif', pixels=pixels, nodata=0)
    truth = patches()
    write_mask(tmp_path / 'cover.tif', truth)
    with rasterio.open(tmp_path / 'cover.tif', 'r+') as raster:
        raster.write_mask(np.tile(np.arange(300) >= 64, (200, 1)))
    write_labels(tmp_path / 'aoi.json', [box(0, 0, 250, 150)])
    truth[:20] = truth[:, :64] = truth[150:] = truth[:, 250:] = 255
    dataset = masks(tmp_path, aoi='aoi.json')
    assert agrees(dataset, truth)
    shown = np.pad(pixels[:150, :250], ((0, 50), (0, 50), (0, 0)))
    for sample in (dataset[index] for index in range(len(dataset))):
        assert np.array_equal(sample['image'], cut(shown, sample['window']))


@pytest.mark.parametrize('labels', ['cover.tif', 'cover.json'])
def test_tiles_and_the_split_follow_the_labelled_ground(tmp_path, labels):
    write_scene(tmp_path / 'a.tif', 1024, 1024, 1)
    truth = np.full((1024, 1024), 255, np.uint8)
    truth[520:900, 130:300], truth[520:900, 300:500] = 0, 1
    write_mask(tmp_path / 'cover.tif', truth, nodata=255)
    write_labels(tmp_path / 'cover.json', [box(130, 520, 300, 900), box(300, 520, 500, 900)], 'ab')
    options = dict(classes=('a', 'b'), label_field='kind', tile_size=64)
    dataset = masks(tmp_path, labels, **options)
    assert agrees(dataset, truth) and len(dataset) == 6 * 7
    assert class_pixels(dataset, 2).tolist() == [380 * 170, 380 * 200]
    train, val = (
        joined(masks(tmp_path, labels, split=dict(part=part), **options))
        for part in ('train', 'val')
    )
    assert not ((train >= 0) & (val >= 0)).any()
    assert 0.1 < np.isin(val, (0, 1)).sum() / (truth < 2).sum() < 0.35


def test_a_value_that_is_no_class_is_an_error_with_remedies_that_work(root, monkeypatch):
    truth = patches()
    truth[199, 299] = 9
    write_mask(root / 'cover.tif', truth)
    with pytest.raises(ValueError, match=r"values \[9\].*\{9: 'tree'\}.*\{9: None\}"):
        masks(root)
    assert joined(masks(root, class_map={9: 'tree'}))[199, 299] == 2
    assert joined(masks(root, class_map={'9': None}))[199, 299] == 255
    with pytest.raises(ValueError, match=r'values \[0\]'):
        masks(root, classes=('water', 'tree'), class_map={1: 'water', 2: 'tree', 9: 'tree'})

    truth = patches(1100, 2048)
    truth[-1, -1] = 9
    write_scene(root / 'a.tif', 1100, 2048, 1)
    write_mask(root / 'cover.tif', truth)
    monkeypatch.setattr(raster_survey, 'MOST_PIXELS', 1000)
    monkeypatch.setattr(raster_survey, '_SAMPLED_PIXELS', 1000)
    dataset = masks(root)
    assert 'in a sample' in dataset.summary()[0] and 'sample' in legend(root).notes[0]
    with pytest.raises(ValueError, match=r'values \[9\]'):
        dataset[len(dataset) - 1]


@pytest.mark.parametrize('driver', ['GTiff', 'COG', 'PNG'])
def test_a_background_that_is_tagged_as_nodata_is_refused(root, driver):
    write_mask(root / 'cover.tif', patches(count=2), nodata=0, driver=driver)
    with pytest.raises(ValueError, match='only the class 1'):
        legend(root)
    with pytest.raises(ValueError, match="class 'background'") as error:
        masks(root, classes=CLASSES[:2])
    _, *arguments = shlex.split(str(error.value).split('`')[1])
    subprocess.run([sys.executable, *arguments], check=True, timeout=60)
    assert agrees(masks(root, classes=CLASSES[:2]), patches(count=2))


@pytest.mark.parametrize(
    ('pixels', 'profile', 'problem'),
    [
        (np.random.default_rng(0).random((200, 300), np.float32), {}, 'measurements'),
        (np.arange(60_000, dtype=np.uint16).reshape(200, 300), {}, 'over 255 different'),
        (np.ones((200, 300, 5), np.uint8), {}, '5 bands'),
        (patches(), dict(compress='jpeg'), 'JPEG'),
        (patches(), dict(crs='EPSG:32612'), 'meets no scene'),
        (patches(), dict(crs=None, transform=at(5, 5)), 'label_crs'),
        (patches() * 0 + 9, dict(nodata=9), 'no label on the scenes'),
    ],
)
def test_what_is_no_label_raster_for_the_scene_is_refused(root, pixels, profile, problem):
    write_mask(root / 'cover.tif', pixels, **profile)
    with pytest.raises(ValueError, match=problem):
        masks(root)


@pytest.mark.parametrize(
    ('options', 'problem'),
    [
        (dict(classes=['tree']), 'at least two'),
        (dict(classes=range(256)), 'limit of 255'),
        (dict(values=(1, 1, 2)), 'another value to each'),
        (dict(values=(0, 1, 2.5)), 'whole numbers'),
        (dict(class_map={1: 'road'}), 'not among'),
        (dict(labels='{stem}.png'), 'no label file matches'),
        (dict(labels=['cover.tif', 'more.json']), 'of one kind'),
    ],
)
def test_bad_options(root, options, problem):
    write_mask(root / 'cover.tif', patches())
    with pytest.raises((ValueError, FileNotFoundError), match=problem):
        masks(root, **options)


NAMES = {11: 'Open water', 41: 'Forêt <&>', 95: 'Wetland'}
COLOURS = {11: (70, 107, 159), 41: (104, 171, 95), 95: (108, 159, 184)}


def _sidecar(path, text):
    band = f'<PAMDataset><PAMRasterBand band="1">{text}</PAMRasterBand></PAMDataset>'
    path.with_suffix('.tif.aux.xml').write_text(band, encoding='utf-8')


@pytest.mark.parametrize('kind', ['categories', 'tags', 'table', 'dbf'])
def test_names_and_colours_come_from_the_file(root, kind):
    path, truth = root / 'cover.tif', patches()
    write_mask(path, np.array(list(NAMES), np.uint8)[truth])
    rows = [(value, 5, *COLOURS[value], name) for value, name in NAMES.items()]
    fields = 'Value', 'Count', 'Red', 'Green', 'Blue', 'Land_Cover'
    if kind in ('categories', 'tags'):
        with rasterio.open(path, 'r+') as raster:
            raster.write_colormap(1, COLOURS)
            raster.update_tags(1, **{f'CLASS_{v}': n for v, n in NAMES.items() if kind == 'tags'})
    if kind == 'categories':
        names = ''.join(f'<Category>{escape(NAMES.get(n, ""))}</Category>' for n in range(96))
        _sidecar(path, f'<CategoryNames>{names}</CategoryNames>')
    elif kind == 'table':
        text = ''.join(
            f'<FieldDefn index="{n}"><Name>{name}</Name><Type>{2 * (n == 5)}</Type>'
            '<Usage>0</Usage></FieldDefn>'
            for n, name in enumerate(fields)
        )
        for n, row in enumerate(rows):
            text += f'<Row index="{n}">{"".join(f"<F>{escape(str(c))}</F>" for c in row)}</Row>'
        _sidecar(path, f'<GDALRasterAttributeTable>{text}</GDALRasterAttributeTable>')
    elif kind == 'dbf':
        columns = [np.array(column) for column in zip(*rows, strict=True)]
        columns[-1] = columns[-1].astype(object)
        pyogrio.raw.write(f'{path}.vat.dbf', None, columns, fields, driver='ESRI Shapefile')
    found = legend(root)
    assert found == (tuple(NAMES.values()), tuple(NAMES), list(COLOURS.values()), [], {})
    assert agrees(masks(root, classes=found.classes, values=found.values), truth)


def test_255_beside_several_classes_means_no_label(root):
    truth = np.array([0, 1, 2, 255], np.uint8)[patches(count=4)]
    write_mask(root / 'cover.tif', truth)
    found = legend(root)
    assert found.classes == ('class 0', 'class 1', 'class 2') and len(set(found.palette)) == 3
    assert agrees(masks(root, values=found.values, class_map=found.class_map), truth)


@pytest.fixture
def pieces(tmp_path):
    """Three files that overlap a little, around a gap, and their labels in several layouts."""
    truth, pixels = patches(), write_scene(tmp_path / 'whole.tif')
    windows = dict(a=(0, 0, 160, 100), b=(150, 0, 150, 100), c=(0, 100, 150, 100))
    for folder in ('png', 'json'):
        (tmp_path / folder).mkdir()
    for name, window in windows.items():
        place, own = dict(transform=at(*window[:2])), cut(truth, window)
        write_scene(tmp_path / f'images/{name}.tif', pixels=cut(pixels, window), **place)
        Image.fromarray(own).save(tmp_path / f'png/{name}.png')
    for col in (0, 111, 222):
        write_mask(tmp_path / f'tiles/{col}.tif', truth[:, col : col + 111], transform=at(col, 0))
    write_mask(tmp_path / 'cover.tif', truth)
    truth[100:, 150:] = 255
    return truth


@pytest.mark.parametrize(
    'labels',
    ['cover.tif', 'png/{stem}.png', 'png', 'tiles/*', ['tiles/0.tif', 'cover.tif']],
    ids=str,
)
def test_the_mask_of_a_surface(tmp_path, pieces, labels):
    dataset = masks(tmp_path, labels, 'images')
    assert len(dataset.readers) == 1 and agrees(dataset, pieces)
    assert agrees(pickle.loads(pickle.dumps(dataset)), pieces)


def test_a_scene_without_a_label_file_is_left_out(tmp_path, pieces):
    (tmp_path / 'png/c.png').unlink()
    dataset = masks(tmp_path, 'png/{stem}.png', 'images')
    assert agrees(dataset, pieces[:100]) and 'c.tif' in dataset.summary()[1][0]

    write_labels(tmp_path / 'json/c.json', [box(0, 110, 50, 150)])
    truth = np.zeros((100, 150))
    truth[10:50, :50] = 1
    assert agrees(masks(tmp_path, 'json/{stem}.json', 'images', classes=CLASSES[::2]), truth)
    write_coco(tmp_path / 'coco.json', ['c.tif'], [dict(bbox=[0, 10, 50, 40])])
    assert agrees(masks(tmp_path, 'coco.json', 'images', classes=CLASSES[::2]), truth)


def test_polygons_on_a_warped_surface(tmp_path, pieces):
    shape = Point(170, 60).buffer(55)
    write_labels(tmp_path / 'cover.json', [shape])
    dataset = masks(tmp_path, 'cover.json', 'images', classes=CLASSES[::2], gsd=0.73)
    grid, mask = dataset.readers[0].scene.grid, joined(dataset)
    x, y = ~TRANSFORM * grid.transform * centres(grid.width, grid.height)
    assert np.array_equal(mask[:68], shapely.contains_xy(shape, x, y)[:68])


def test_each_date_takes_its_own_labels(tmp_path):
    for year in (2019, 2021):
        write_scene(tmp_path / f'images/{year}.tif', seed=year)
        write_mask(tmp_path / f'cover/{year}.tif', patches(seed=year))
    dataset = masks(tmp_path, 'cover', 'images', tile_size=300)
    assert [dataset[n]['mask'].tolist() for n in (0, 1)] == [
        patches(seed=year).tolist() for year in (2019, 2021)
    ]
    (tmp_path / 'cover/2019.tif').rename(tmp_path / 'cover/old.tif')
    with pytest.raises(ValueError, match='both label the ground'):
        masks(tmp_path, 'cover', 'images')


def test_polygons_with_holes_and_the_smaller_on_top(root):
    lake = Point(100, 100).buffer(80, 200) - Point(80, 90).buffer(30, 50)
    forest, island = box(130.2, -50, 400, 170.7), Point(150, 100).buffer(12)
    write_labels(root / 'cover.json', [island, lake, forest], ['Tree', 'water', 'tree'])
    x, y = centres(300, 200)
    truth = np.zeros((200, 300), np.uint8)
    for shape, number in ((forest, 2), (lake, 1), (island, 2)):
        truth[shapely.contains_xy(shape, x, y)] = number
    assert agrees(masks(root, 'cover.json', label_field='kind'), truth)
    options = dict(label_field='kind', cache=dict(size=0), tile_size=50)
    assert agrees(masks(root, 'cover.json', classes=CLASSES[1:], **options), truth - 1)
    options['classes'] = 'tree', 'Background'
    with pytest.raises(ValueError, match=r"\{'water': 'background'\}.*\{'water': None\}"):
        masks(root, 'cover.json', **options)
    for target, number in ((None, 255), ('background', 1)):
        dataset = masks(root, 'cover.json', class_map={'water': target}, **options)
        assert agrees(dataset, np.array([1, number, 0])[truth])


def test_a_crowd_is_ignored_and_points_are_refused(root):
    labels = [dict(bbox=[0, 0, 50, 50]), dict(bbox=[100, 0, 50, 50], iscrowd=1)]
    write_coco(root / 'coco.json', ['a.tif'], labels)
    truth = np.zeros((200, 300))
    truth[:50, :50], truth[:50, 100:150] = 1, 255
    assert agrees(masks(root, 'coco.json', classes=CLASSES[::2]), truth)
    write_labels(root / 'points.json', [Point(5, 5)])
    with pytest.raises(ValueError, match='points, which give no mask'):
        masks(root, 'points.json', classes=CLASSES[::2], point_size=9)


def test_a_polygon_of_a_million_vertices(tmp_path):
    write_scene(tmp_path / 'a.tif', 1500, 1500, 1, tiled=True)
    turn = np.linspace(0, 2 * np.pi, 1_000_000, endpoint=False)
    radius = 700 + 90 * np.sin(40 * turn)
    ring = np.column_stack(TRANSFORM * (750 + radius * np.cos(turn), 750 + radius * np.sin(turn)))
    wkb = shapely.to_wkb([shapely.Polygon(ring)])
    pyogrio.raw.write(tmp_path / 'lake.gpkg', wkb, [], [], geometry_type='Polygon', crs=CRS)
    x, y = np.subtract(centres(1500, 1500), 750)
    depth = 700 + 90 * np.sin(40 * np.arctan2(y, x)) - np.hypot(x, y)
    mask = joined(masks(tmp_path, 'lake.gpkg', classes=CLASSES[:2], tile_size=500))
    assert np.array_equal(mask[abs(depth) > 1e-3], depth[abs(depth) > 1e-3] > 0)


def test_filters_and_random_windows(tmp_path):
    pixels = write_scene(tmp_path / 'a.tif', 640, 640)
    truth = np.zeros((640, 640), np.uint8)
    truth[66:70, :256] = 1
    write_mask(tmp_path / 'cover.tif', truth)
    options = dict(classes=CLASSES[:2], tile_size=64)
    assert len(masks(tmp_path, filter_cfg=dict(empty_ratio=0.5), **options)) == 8
    options['filter_cfg'] = dict(filter_empty_gt=True)
    assert len(masks(tmp_path, test_mode=True, **options)) == 100
    dataset = masks(tmp_path, random_windows=True, **options)
    samples = [dataset[n % 4] for n in range(60)]
    assert len(dataset) == 4 and len({sample['window'] for sample in samples}) > 12
    for sample in samples:
        assert sample['mask'].any() and np.array_equal(sample['mask'], cut(truth, sample['window']))
        assert np.array_equal(sample['image'][..., ::-1], cut(pixels, sample['window']))


def test_masks_are_cached_and_datasets_do_not_get_each_others(root):
    write_mask(root / 'cover.tif', patches())
    dataset = masks(root)
    assert dataset.decoded_bytes == 300 * 200 * 4 and agrees(dataset, patches())
    misses = dataset.cache_counters()['misses']
    assert agrees(dataset, patches()) and dataset.cache_counters()['misses'] == misses
    assert agrees(masks(root, values=(2, 1, 0)), 2 - patches())
    write_mask(root / 'cover.tif', patches(seed=1))
    assert agrees(masks(root), patches(seed=1))


def test_which_labels_are_rasters(root):
    write_mask(root / 'rasters/a.TIF', patches())
    (root / 'rasters/a.tfw').touch()
    write_mask(root / 'mixed/a.tif', patches())
    (root / 'mixed/a.json').write_text(json.dumps({}))
    paths = 'rasters', 'rasters/*', 'x/{stem}.png', 'mixed', 'mixed/*', 'a.gpkg', 'none/*'
    assert [is_label_raster(root / path) for path in paths] == [True] * 3 + [False] * 4


@pytest.mark.parametrize('neighbour', ['no file', 'nodata'])
def test_a_label_survives_under_a_file_that_has_none_there(tmp_path, neighbour):
    pixels, truth = write_scene(tmp_path / 'whole.tif', 96, 64), patches(96, 64)
    for name, col in (('a', 0), ('b', 32)):
        write_scene(
            tmp_path / f'in/{name}.tif', pixels=pixels[:, col : col + 64], transform=at(col, 0)
        )
    write_mask(tmp_path / 'cover/a.tif', truth[:, :64])
    if neighbour == 'nodata':
        own = np.where(np.arange(64) < 32, 255, truth[:, 32:]).astype(np.uint8)
        write_mask(tmp_path / 'cover/b.tif', own, transform=at(32, 0), nodata=255)
    dataset = masks(tmp_path, 'cover/{stem}.tif', 'in/*.tif')
    assert np.array_equal(joined(dataset), truth if neighbour == 'nodata' else truth[:, :64])


@pytest.mark.parametrize('drift', [0, 0.1])
@pytest.mark.parametrize('labels', ['raster', 'aoi', 'polygons'])
def test_resampled_seams_keep_their_labels(tmp_path, labels, drift):
    for col, row in ((0, 0), (63, 0), (0, 63), (63, 63)):
        place = at(col + drift * bool(col), row + drift * bool(row))
        write_scene(tmp_path / f'in/{col}_{row}.tif', 63, 63, transform=place)
    write_mask(tmp_path / 'cover.tif', np.ones((130, 130), np.uint8))
    write_labels(tmp_path / 'aoi.json', [box(-9, -9, 140, 140)])
    edges = [(0, 63), (63 + drift, 127)]
    write_labels(tmp_path / 'water.json', [box(a, c, b, d) for a, b in edges for c, d in edges])
    options = dict(
        raster={},
        aoi=dict(aoi='aoi.json'),
        polygons=dict(labels='water.json', classes=CLASSES[:2]),
    )[labels]
    dataset = masks(tmp_path, scenes='in/*.tif', gsd=2 * TRANSFORM.a, **options)
    assert joined(dataset).shape == (63, 63) and (joined(dataset) == 1).all()
