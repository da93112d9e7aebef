"""Scenes that come as a file for each band."""

import numpy as np
import pytest
from rasterio import Affine
from shapely import box

import mmext
from tests.support.scenes import TRANSFORM, mosaic, scene_boxes, tiles, write_labels, write_scene


def write_band(path, coarseness=1, seed=0, dtype='uint16', **profile):
    """Returns its pixels on the finest grid."""
    profile.setdefault('transform', TRANSFORM * Affine.scale(coarseness))
    side = 240 // coarseness
    pixels = write_scene(path, side, side, 1, dtype, seed, **profile)
    return pixels.repeat(coarseness, 0).repeat(coarseness, 1)


@pytest.mark.parametrize('cache', [None, dict(size=0)])
def test_bands_come_in_the_order_asked_for_on_the_finest_grid(tmp_path, cache):
    bands = dict(B11=2, B1=6, B04=1)
    pixels = [
        write_band(tmp_path / f'S2A/T17_{band}.tif', coarseness, coarseness)
        for band, coarseness in bands.items()
    ]
    write_labels(tmp_path / 'S2A/T17.json', [box(10, 20, 30, 40)])
    options = dict(bands=list(bands), ann_file='{dir}/{stem}.json', cache=cache)
    dataset = tiles(tmp_path, 'S2*/*_{band}.tif', **options)
    np.testing.assert_array_equal(mosaic(dataset), np.dstack(pixels))
    assert scene_boxes(dataset).tolist() == [[10, 20, 30, 40]]
    whole = dataset.pipeline(dict(img_path=tmp_path / 'S2A/T17_{band}.tif'))['img']
    np.testing.assert_array_equal(whole, np.dstack(pixels))


def test_sentinel_2_has_a_folder_for_each_resolution(tmp_path):
    red = write_band(tmp_path / 'IMG_DATA/R10m/T17_B04_10m.tif')
    write_band(tmp_path / 'IMG_DATA/R20m/T17_B04_20m.tif', 2, seed=1)
    swir = write_band(tmp_path / 'IMG_DATA/R20m/T17_B11_20m.tif', 2, seed=2)
    dataset = tiles(tmp_path, '**/*_{band}_*.tif', bands=('B04', 'B11'))
    assert len(dataset.readers) == 1
    np.testing.assert_array_equal(mosaic(dataset), np.dstack([red, swir]))


def test_band_whose_name_is_also_in_the_scenes_name_and_types_that_differ(tmp_path):
    first = write_band(tmp_path / '4_2024.tif', dtype='uint8')
    second = write_band(tmp_path / '2_2024.tif', seed=1, dtype='float32')
    pixels = mosaic(tiles(tmp_path, '{band}_*.tif', bands=(4, 2)))
    assert pixels.dtype == np.float32
    np.testing.assert_array_equal(pixels, np.dstack([first, second]))


def test_a_warp_gives_what_it_gives_for_one_file(tmp_path):
    planes = [write_band(tmp_path / f'a_{band}.tif', seed=seed) for seed, band in enumerate('xy')]
    write_scene(tmp_path / 'one.tif', pixels=np.dstack(planes))
    view = dict(crs='EPSG:3857', resolution=1)
    stacked = tiles(tmp_path, 'a_{band}.tif', bands=('x', 'y'), **view)
    np.testing.assert_array_equal(mosaic(stacked), mosaic(tiles(tmp_path, 'one.tif', **view)))


def test_remote_bands(tmp_path, server):
    planes = [write_band(tmp_path / f'a_{band}.tif', band, band) for band in (1, 2)]
    dataset = tiles('', f'http://127.0.0.1:{server.port}/a_{{band}}.tif', bands=(1, 2))
    np.testing.assert_array_equal(mosaic(dataset), np.dstack(planes))


def test_what_is_wrong_with_the_bands_is_named(tmp_path):
    for name in ('a_B02', 'a_B03', 'b_B03'):
        write_band(tmp_path / f'{name}.tif')
    with pytest.raises(FileNotFoundError, match=r"lacks the band 'B02': there is no .*b_B02\.tif"):
        tiles(tmp_path, '*_{band}.tif', bands=('B02', 'B03'))
    with pytest.raises(ValueError, match='so it needs their names'):
        tiles(tmp_path, '*_{band}.tif')
    with pytest.raises(ValueError, match=r'has names, but .* is one file'):
        tiles(tmp_path, 'a_B02.tif', bands=('B02',))
    write_band(tmp_path / 'b_B02.tif', transform=TRANSFORM * Affine.translation(100, 0))
    with pytest.raises(ValueError, match='do not show the same ground'):
        tiles(tmp_path, '*_{band}.tif', bands=('B02', 'B03'))


def test_a_replaced_band_is_noticed_and_nodata_is_each_bands_own(tmp_path):
    blank = np.zeros((240, 240, 1), np.uint16)
    blank[:, 200:] = 5
    for band in 'xy':
        write_scene(tmp_path / f'a_{band}.tif', pixels=blank, nodata=0)
    options = dict(bands=('x', 'y'), tile_size=120, filter_cfg=dict(filter_nodata=True))
    dataset = tiles(tmp_path, 'a_{band}.tif', cache=dict(size=0), **options)
    assert [dataset.get_data_info(i)['window'][0] for i in range(len(dataset))] == [120, 120]
    assert mmext.RescaleBands()(dataset[0])['img'].shape == (120, 120, 2)
    write_band(tmp_path / 'a_y.tif')
    with pytest.raises(OSError, match=r'a_y\.tif has been replaced'):
        dataset[1]
