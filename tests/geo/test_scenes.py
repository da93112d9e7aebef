"""Finding scenes, and reading whatever GDAL opens."""

import warnings

import numpy as np
import pytest
import rasterio
from rasterio import Affine
from rasterio.enums import ColorInterp, Resampling
from rasterio.warp import transform
from shapely import Point

import mmext
from mmext.geo.io.find_scenes import find_scenes
from tests.support.scenes import (
    CRS,
    TRANSFORM,
    mosaic,
    scene_boxes,
    tiles,
    write_labels,
    write_scene,
)

NAMES = ['a b.tif', 'b[1].tif', 'forêt.TIF']


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / 'my [data]'
    (root / 'x').mkdir(parents=True)
    for name in (*NAMES, 'a b.tif.aux.xml', 'a b.tif.ovr', 'a b.tfw', 'a b.json', '._a b.tif'):
        (root / 'x' / name).touch()
    return root


@pytest.mark.parametrize(
    'scenes', ['x', 'x/*', 'x/*.tif', '**/*.tif*', [f'x/{name}' for name in NAMES]]
)
def test_ways_to_name_scenes(folder, scenes):
    expected = NAMES[:2] if scenes == '**/*.tif*' else NAMES
    assert find_scenes(scenes, str(folder)) == [f'{folder}/x/{name}' for name in expected]


@pytest.mark.parametrize(
    ('text', 'prefix'),
    [
        ('x/a b.tif\nx/b[1].tif\nx/forêt.TIF', ''),
        ('\ufeff# train\r\n"x\\a b.tif"\r\n\r\n x\\b[1].tif \r\nx\\forêt.TIF\r\n', ''),
        ('a b\nb[1]\nforêt\n', 'x'),
    ],
)
def test_list_files(folder, text, prefix):
    (folder / 'train.txt').write_bytes(text.encode())
    assert find_scenes('train.txt', str(folder), prefix) == [f'{folder}/x/{name}' for name in NAMES]


def test_missing_and_broken_scenes_are_named(folder):
    with pytest.raises(FileNotFoundError, match=r'no scene matches .*x/\*\.jp2'):
        tiles(folder, 'x/*.jp2')
    (folder / 'list.txt').write_text('x/a b.tif\nx/gone.tif')
    with pytest.raises(FileNotFoundError, match=r"list\.txt, line 2: no scene 'x/gone\.tif'"):
        tiles(folder, 'list.txt')
    with pytest.raises(OSError, match=r'a b\.tif cannot be opened as a raster'):
        tiles(folder, 'x')


@pytest.mark.slow
@pytest.mark.stack
def test_every_real_raster_equals_rasterios_read(real_data):
    paths = sorted((real_data / 'rasters').iterdir())
    assert len(paths) >= 17
    for path in paths:
        with warnings.catch_warnings(), rasterio.open(path) as raster:
            expected, colours = raster.read().transpose(1, 2, 0), raster.colorinterp
            if colours[0] == ColorInterp.palette:
                table = np.array(
                    [raster.colormap(1)[value][2::-1] for value in range(256)], np.uint8
                )
                expected = table[expected[..., 0]]
            elif ColorInterp.red in colours:
                order = (ColorInterp.blue, ColorInterp.green, ColorInterp.red)
                expected = expected[..., [colours.index(colour) for colour in order]]
        pixels = mosaic(tiles(path.parent, path.name, tile_size=700, cache=dict(size='48MiB')))
        assert pixels.dtype == expected.dtype, path.name
        assert np.array_equal(pixels, np.nan_to_num(expected)), path.name


@pytest.mark.parametrize(
    'dtype', ['int8', 'uint16', 'int16', 'uint32', 'int64', 'float32', 'float64']
)
@pytest.mark.parametrize('count', [1, 3, 7])
def test_types_and_band_counts(tmp_path, dtype, count):
    limits = np.iinfo(dtype) if 'int' in dtype else np.finfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1], dtype)
    pixels = np.random.default_rng(0).choice(values, (20, 30, count))
    write_scene(tmp_path / 'a.tif', pixels=pixels, photometric='minisblack')
    loaded = mosaic(tiles(tmp_path))
    assert loaded.dtype == dtype and np.array_equal(loaded, pixels)


@pytest.mark.parametrize('warp', [{}, dict(resolution=0.25)])
@pytest.mark.parametrize('tag', [dict(nodata=7), dict(photometric='rgb', alpha='yes')])
def test_nodata_and_alpha_alter_no_pixel(tmp_path, tag, warp):
    pixels = np.random.default_rng(0).integers(0, 9, (40, 50, 4), np.uint8)
    write_scene(tmp_path / 'a.tif', pixels=pixels, **tag)
    scale = 2 if warp else 1
    loaded = mosaic(tiles(tmp_path, bands=[1, 2, 3, 4], **warp))
    np.testing.assert_array_equal(loaded, pixels.repeat(scale, 0).repeat(scale, 1))


def test_palette(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=np.array([[[0], [1]]], np.uint8), photometric='palette')
    with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:
        raster.write_colormap(1, {0: (1, 2, 3), 1: (4, 5, 6)})
    assert mosaic(tiles(tmp_path)).tolist() == [[[3, 2, 1], [6, 5, 4]]]
    assert mosaic(tiles(tmp_path, bands=[1, 2, 3])).tolist() == [[[1, 2, 3], [4, 5, 6]]]
    assert mosaic(tiles(tmp_path, bands=[1])).tolist() == [[[0], [1]]]


def test_nan_is_announced(tmp_path, log):
    write_scene(tmp_path / 'a.tif', pixels=np.array([[[np.nan], [2]]], np.float32))
    assert mosaic(tiles(tmp_path)).ravel().tolist() == [0, 2]
    assert 'a.tif has NaN' in log() and 'become 0.0' in log()
    assert np.isnan(mosaic(tiles(tmp_path, pipeline=[mmext.LoadRasterTile(None)]))[0, 0])
    assert 'are kept' in log()


@pytest.mark.parametrize('blank', ['nodata', 'nan', 'mask'])
def test_filter_nodata(tmp_path, blank):
    pixels = np.full((128, 384, 2), np.nan if blank == 'nan' else 5, np.float32)
    pixels[100, 200, 1] = 1
    write_scene(tmp_path / 'a.tif', pixels=pixels, nodata=5 if blank == 'nodata' else None)
    if blank == 'mask':
        with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:
            raster.write_mask(pixels[..., 1] == 1)
    dataset = tiles(tmp_path, filter_cfg=dict(filter_nodata=True))
    assert len(dataset) == 1 and dataset.get_data_info(0)['window'][0] == 128


PLACES = dict(
    north_up=TRANSFORM,
    south_up=Affine(0.5, 0, 400_000, 0, 0.5, 3_750_000),
    rotated=TRANSFORM * Affine.rotation(25),
)
WARPS = [{}, dict(resolution=0.8), dict(crs='EPSG:3857'), dict(crs=4326, resolution=4e-6)]


@pytest.mark.parametrize('warp', WARPS)
@pytest.mark.parametrize('place', PLACES)
def test_labels_stay_on_their_pixels(tmp_path, place, warp):
    pixels = np.ones((600, 700, 1), np.uint8)
    pixels[520:530, 610:620] = 200
    write_scene(tmp_path / 'a.tif', pixels=pixels, transform=PLACES[place])
    write_labels(tmp_path / 'a.json', [Point(615, 525)], transform=PLACES[place])
    options = dict(ann_file='a.json', point_size=2, tile_size=2000, **warp)
    dataset = tiles(tmp_path, **options)
    loaded = mosaic(dataset)
    centre = np.argwhere(loaded[..., 0] == 200).mean(axis=0)[::-1] + 0.5
    np.testing.assert_allclose(scene_boxes(dataset)[0, :2] + 1, centre, atol=0.6)
    misses = dataset.cache_counters()['misses']
    np.testing.assert_array_equal(mosaic(dataset), loaded)
    assert dataset.cache_counters()['misses'] == misses > 0
    np.testing.assert_array_equal(mosaic(tiles(tmp_path, cache=dict(size=0), **options)), loaded)


def test_one_label_file_for_scenes_in_two_zones(tmp_path):
    (x,), (y,) = transform(CRS, 'EPSG:32610', [400_020], [3_749_970])
    write_scene(tmp_path / 'a.tif', 100, 100)
    write_scene(
        tmp_path / 'b.tif', 100, 100, crs='EPSG:32610', transform=Affine(1, 0, x - 9, 0, -1, y + 7)
    )
    write_labels(tmp_path / 'all.geojson', [Point(40, 60)])
    boxes = scene_boxes(tiles(tmp_path, ann_file='all.geojson', point_size=2))
    np.testing.assert_allclose(boxes, [(39, 59, 41, 61), (8, 6, 10, 8)], atol=0.01)


def test_warping_goes_through_overviews(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=np.full((512, 512, 1), 9, np.uint8), tiled=True)
    with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:
        raster.build_overviews([2, 4], Resampling.nearest)
    with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:  # The overviews keep the old value.
        raster.write(np.full((1, 512, 512), 1, np.uint8))
    assert np.unique(mosaic(tiles(tmp_path, resolution=0.8))).tolist() == [1]
    coarse = mosaic(tiles(tmp_path, resolution=2))
    assert coarse.shape == (128, 128, 1) and np.unique(coarse).tolist() == [9]


def test_scene_without_georeference(tmp_path):
    write_scene(tmp_path / 'a.png', 100, 100, driver='PNG', crs=None, transform=None)
    write_labels(tmp_path / 'a.json', [Point(40, 60)], transform=Affine.identity(), crs=None)
    dataset = tiles(tmp_path, '*.png', ann_file='a.json', point_size=2)
    assert scene_boxes(dataset).tolist() == [[39, 59, 41, 61]]
    with pytest.raises(ValueError, match=r'a\.png has no CRS, so it cannot be warped'):
        tiles(tmp_path, '*.png', resolution=1)


def rescaled(root, **options):
    return mosaic(tiles(root, pipeline=[mmext.LoadRasterTile(), mmext.RescaleBands(**options)]))


def test_rescale_by_a_fixed_range(tmp_path):
    write_scene(
        tmp_path / 'a.tif', pixels=np.array([[[0, 0], [1200, 1200], [9000, 1600]]], np.uint16)
    )
    assert rescaled(tmp_path, in_range=(1000, 2000)).tolist() == [[[0, 0], [51, 51], [255, 153]]]
    assert rescaled(tmp_path, in_range=[(1000, 2000), (0, 2400)])[0, 2].tolist() == [255, 170]
    with pytest.raises(ValueError, match=r'in_range has 3 pairs, but .* loads 2 channels'):
        rescaled(tmp_path, in_range=[(0, 1)] * 3)
    with pytest.raises(ValueError, match='low < high'):
        mmext.RescaleBands(in_range=(5, 5))


def test_rescale_by_the_scenes_percentiles_ignores_nodata(tmp_path):
    pixels = np.tile(np.arange(400, dtype=np.float32), (50, 1))[..., None]
    pixels[:20], pixels[20] = -3.4e38, np.nan
    write_scene(tmp_path / 'a.tif', pixels=pixels, nodata=-3.4e38)
    loaded = rescaled(tmp_path, percentiles=(25, 75))
    assert loaded.dtype == np.uint8 and not loaded[:21].any()
    np.testing.assert_allclose(
        loaded[30, :, 0], np.interp(range(400), (99.75, 299.25), (0, 255)), atol=1
    )


@pytest.mark.parametrize(
    ('dtype', 'blank'), [('int16', -9999), ('uint16', 65535), ('float32', np.nan)]
)
def test_nodata_in_one_band_is_left_out_of_its_range_alone(tmp_path, dtype, blank):
    pixels = np.tile(np.arange(256), (2, 40, 1)).transpose(1, 2, 0).astype(dtype)
    pixels[:, 128:, 1] = blank
    write_scene(tmp_path / 'a.tif', pixels=pixels, nodata=blank)
    loaded = rescaled(tmp_path, percentiles=(0, 100))
    np.testing.assert_array_equal(loaded[0, :, 0], range(256))
    np.testing.assert_allclose(loaded[0, :128, 1], np.linspace(0, 255, 128), atol=0.51)


def test_masked_pixels_are_left_out_of_the_range(tmp_path):
    write_scene(tmp_path / 'a.tif', pixels=np.array([[[0], [1000], [1100]]], np.uint16))
    with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:
        raster.write_mask(np.array([[False, True, True]]))
    assert rescaled(tmp_path, percentiles=(0, 100)).ravel().tolist() == [0, 0, 255]
