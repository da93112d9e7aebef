"""Files that are cut short, corrupt or replaced give the right values, or an error that names them."""

import logging
import os
import shutil
import subprocess
import time
import zipfile

import numpy as np
import pyogrio
import pytest
import rasterio
import rasterio.shutil
import shapely

from tests.support.scenes import (
    CRS,
    TRANSFORM,
    cut,
    mosaic,
    on_map,
    scene_boxes,
    tiles,
    write_coco,
    write_mosaic,
    write_scene,
)
from tests.support.servers import Server

pytestmark = pytest.mark.filterwarnings('ignore')

TILED = dict(tiled=True, blockxsize=64, blockysize=64)
RASTERS = {
    'strips.tif': dict(driver='GTiff'),
    'deflate.tif': dict(driver='GTiff', compress='deflate', **TILED),
    'jpeg.tif': dict(driver='GTiff', compress='jpeg', **TILED),
    'packbits.tif': dict(driver='GTiff', compress='packbits', interleave='band'),
    'edited.tif': dict(driver='GTiff', **TILED),
    'cog.tif': dict(driver='COG', blocksize=128),
    'a.png': dict(driver='PNG'),
    'a.jpg': dict(driver='JPEG'),
    'progressive.jpg': dict(driver='JPEG', progressive='ON'),
    'a.jp2': dict(driver='JP2OpenJPEG', blockxsize=64, blockysize=64),
    'a.webp': dict(driver='WEBP'),
    'erdas.img': dict(driver='HFA'),
    'envi.img': dict(driver='ENVI'),
    'a.bil': dict(driver='EHdr'),
    'a.ntf': dict(driver='NITF'),
    'a.bmp': dict(driver='BMP'),
    'a.gpkg': dict(driver='GPKG'),
    'a.pix': dict(driver='PCIDSK'),
    'a.ppm': dict(driver='PNM'),
    'a.vrt': dict(driver='VRT'),
}


def lengths(size, seed):
    """All over the file, and more at both ends, where formats keep their tables."""
    rng, edge = np.random.default_rng(seed), min(size, 600)
    spots = [rng.integers(0, size, 14), rng.integers(0, edge, 5), size - rng.integers(1, edge, 9)]
    return sorted({0, size - 1, *np.concatenate(spots).tolist()})


def right_or_named(read, path, name):
    """Cuts ``path`` at many lengths. Returns how many of them were refused."""
    truth, content, refused = read(), path.read_bytes(), 0
    for length in lengths(len(content), len(path.name)):
        path.write_bytes(content[:length])
        try:
            values = read()
        except (OSError, ValueError) as error:
            assert name in str(error), f'{path.name} at {length} bytes'
            refused += 1
        else:
            np.testing.assert_equal(values, truth, f'{path.name} at {length} bytes')
    path.write_bytes(content)
    return refused


def pixels_and_place(root, name, **options):
    dataset = tiles(root, name, **options)
    grid = dataset.readers[0].scene.grid
    return mosaic(dataset), grid.crs, tuple(grid.transform)


@pytest.mark.parametrize('name', RASTERS)
def test_raster_cut_at_many_lengths(tmp_path, name):
    write_scene(tmp_path / 'source/whole.tif', 170, 150)
    rasterio.shutil.copy(tmp_path / 'source/whole.tif', tmp_path / name, **RASTERS[name])
    if name == 'edited.tif':  # Its directory moves to the end.
        with rasterio.open(tmp_path / name, 'r+') as raster:
            raster.update_tags(note='x' * 50)
    assert right_or_named(lambda: pixels_and_place(tmp_path, name), tmp_path / name, name) > 5


def test_sidecar_with_the_georeference_cut_at_many_lengths(tmp_path):
    write_scene(tmp_path / 'a.png', 20, 20, driver='PNG')
    notes = tmp_path / 'a.png.aux.xml'
    assert right_or_named(lambda: pixels_and_place(tmp_path, 'a.png'), notes, notes.name) > 20
    notes.unlink()
    (tmp_path / 'a.pgw').write_text('0.5\n0\n0\n-0.5\n4000')
    with pytest.raises(OSError, match=r'a\.pgw is cut short'):
        tiles(tmp_path, 'a.png')


def test_envi_header_that_lost_its_interleave(tmp_path):
    write_scene(tmp_path / 'a.img', 20, 20, driver='ENVI', interleave='bip')
    header = tmp_path / 'a.hdr'
    header.write_text(header.read_text().partition('interleave')[0])
    with pytest.raises(OSError, match=r'a\.hdr is cut short'):
        tiles(tmp_path, 'a.img')


@pytest.mark.parametrize('line', ['header offset = 0.0', 'header offset = ', '; see {notes'])
def test_envi_header_that_is_only_untidy(tmp_path, line):
    pixels = write_scene(tmp_path / 'a.img', 20, 20, count=1, driver='ENVI')
    header = tmp_path / 'a.hdr'
    header.write_text(header.read_text().replace('header offset = 0', line))
    np.testing.assert_array_equal(mosaic(tiles(tmp_path, 'a.img')), pixels)


def test_tiled_pcidsk_file_is_read_with_a_warning(tmp_path, log):
    pixels = write_scene(tmp_path / 'a.tif', count=1)
    rasterio.shutil.copy(tmp_path / 'a.tif', tmp_path / 'a.pix', 'PCIDSK', interleaving='TILED')
    np.testing.assert_array_equal(mosaic(tiles(tmp_path, 'a.pix')), pixels)
    assert 'a.pix is a tiled PCIDSK file, which could be cut short' in log()


def test_picture_for_which_gdal_gives_no_transform_at_all(tmp_path):
    (tmp_path / 'a.pgm').write_bytes(b'P5 4 2 255 ' + bytes(range(8)))
    pixels, _, transform = pixels_and_place(tmp_path, 'a.pgm')
    assert pixels.ravel().tolist() == list(range(8)) and transform[:6] == (1, 0, 0, 0, 1, 0)
    (tmp_path / 'a.wld').write_text('2\n0\n0\n-2\n11\n19\n')
    assert pixels_and_place(tmp_path, 'a.pgm')[2][:6] == (2, 0, 10, 0, -2, 20)


def test_mask_file_cut_at_many_lengths(tmp_path):
    write_scene(tmp_path / 'a.tif', 256, 128, count=1)
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=False), rasterio.open(tmp_path / 'a.tif', 'r+') as r:
        r.write_mask(np.tile(np.arange(256) < 128, (128, 1)))

    def read():
        return len(tiles(tmp_path, filter_cfg=dict(filter_nodata=True)))

    assert read() == 1 and right_or_named(read, tmp_path / 'a.tif.msk', 'a.tif') > 5


@pytest.mark.parametrize('way', ['mosaic', 'archive', 'server'])
def test_short_envi_file_is_found_wherever_it_lies(tmp_path, server, way):
    write_scene(tmp_path / 'a.img', 64, 64, count=1, driver='ENVI')
    os.truncate(tmp_path / 'a.img', 3000)
    write_mosaic(tmp_path / 'all.vrt', ['a.img'], 64)
    with zipfile.ZipFile(tmp_path / 'a.zip', 'w') as archive:
        for name in ('a.img', 'a.hdr'):
            archive.write(tmp_path / name, name)
    scenes = dict(
        mosaic='all.vrt',
        archive=f'/vsizip/{tmp_path}/a.zip/a.img',
        server=f'http://127.0.0.1:{server.port}/a.img',
    )
    with pytest.raises(OSError, match=r'a\.img is cut short, at 3,000 of 4,096 bytes'):
        tiles(tmp_path, scenes[way])


def test_narrow_window_of_a_wide_raw_file_that_is_cut(tmp_path):
    write_scene(tmp_path / 'a.bil', 60_000, 8, count=1, driver='EHdr')
    os.truncate(tmp_path / 'a.bil', 60_000 * 7)
    with pytest.raises(OSError, match=r'a\.bil'):
        tiles(tmp_path, 'a.bil', cache=dict(size=0))[0]


@pytest.mark.parametrize('muted', [False, True])
def test_damaged_jpeg_block(tmp_path, muted, request):
    path = tmp_path / 'a.tif'
    write_scene(path, 1024, 128, compress='jpeg', **TILED)
    with rasterio.open(path) as raster:
        start = int(raster.get_tag_item('BLOCK_OFFSET_15_1', 'TIFF', 1))
    with path.open('r+b') as file:
        os.pwrite(file.fileno(), b'\xff\xd9', start + 300)
    if muted:
        logging.disable()
        request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    dataset = tiles(tmp_path)
    dataset[0]
    for _ in range(2):
        with pytest.raises(OSError, match=r'a\.tif: cannot read .*Corrupt JPEG'):
            dataset[7]


LABELS = [
    'geojson',
    'gpkg',
    'shp',
    'shx',
    'dbf',
    'prj',
    'shp.zip',
    'fgb',
    'gml',
    'coco',
]


@pytest.mark.parametrize('form', LABELS)
def test_labels_cut_at_many_lengths(tmp_path, form):
    write_scene(tmp_path / 'a.tif', 128, 128, count=1)
    boxes = [(3 * n, 10, 3 * n + 2, 20) for n in range(40)]
    name = 'trees.' + dict(shx='shp', dbf='shp', prj='shp', coco='json').get(form, form)
    if form == 'coco':
        write_coco(tmp_path / name, ['a.tif'], [dict(bbox=[x, y, 2, 10]) for x, y, *_ in boxes])
    else:
        wkb = shapely.to_wkb([on_map(shapely.box(*corners)) for corners in boxes])
        kinds, driver = np.array(['tree'] * 40, object), 'ESRI Shapefile' if 'zip' in form else None
        options = dict(crs=CRS, geometry_type='Polygon', driver=driver)
        pyogrio.raw.write(str(tmp_path / name), wkb, [kinds], ['kind'], **options)

    def read():
        return scene_boxes(tiles(tmp_path, ann_file=name, label_field='kind'))

    assert len(read()) == 40
    path = tmp_path / (name if form == 'coco' else f'trees.{form}')
    assert right_or_named(read, path, 'trees.') > 5


def test_geojson_sequence_cut_within_a_line(tmp_path):
    write_scene(tmp_path / 'a.tif')
    path, wkb = tmp_path / 'a.geojsonl', shapely.to_wkb([on_map(shapely.box(1, 1, 9, 9))] * 3)
    pyogrio.raw.write(str(path), wkb, [], [], crs=CRS, geometry_type='Polygon')
    path.write_bytes(path.read_bytes().rstrip())
    assert len(scene_boxes(tiles(tmp_path, ann_file=path.name))) == 3
    os.truncate(path, path.stat().st_size - 9)
    with pytest.raises(OSError, match=r'a\.geojsonl is cut short'):
        tiles(tmp_path, ann_file=path.name)


def plain(path, value, width=1024):
    write_scene(path, pixels=np.full((512, width, 1), value, np.uint8), tiled=True)


@pytest.mark.parametrize('cache', ['8MiB', 0])
@pytest.mark.parametrize('how', ['renamed', 'copied', 'same times', 'removed'])
def test_scene_that_is_replaced_during_a_job(tmp_path, how, cache):
    old, new = tmp_path / 'a.tif', tmp_path / 'new/a.tif'
    plain(old, 1)
    dataset = tiles(tmp_path, tile_size=512, overlap=256, cache=dict(size=cache))
    assert dataset[0]['img'].max() == 1
    time.sleep(0.02)  # A file's times move in ticks.
    plain(new, 2)
    if how == 'same times':
        shutil.copystat(old, new)
    dict(copied=shutil.copyfile, removed=lambda _, path: path.unlink()).get(how, os.replace)(
        new, old
    )
    with pytest.raises(OSError, match=r'a\.tif has been replaced, changed or removed'):
        dataset[1]


def test_changes_that_leave_the_pixels_alone(tmp_path):
    pixels = write_scene(tmp_path / 'a.tif')
    dataset = tiles(tmp_path, bands=[1, 2, 3])
    time.sleep(0.02)
    subprocess.run(['touch', '-a', tmp_path / 'a.tif'], check=True, timeout=30)
    (tmp_path / 'a.tif').chmod(0o400)
    os.link(tmp_path / 'a.tif', tmp_path / 'backup')
    (tmp_path / 'a.tif.aux.xml').write_text('<PAMDataset/>')  # As a GIS does on showing it.
    np.testing.assert_array_equal(mosaic(dataset), pixels)


def test_overviews_that_are_replaced(tmp_path):
    for name, value in dict(a=1, b=2).items():
        plain(tmp_path / f'{name}.tif', value)
        with rasterio.Env(TIFF_USE_OVR=True), rasterio.open(tmp_path / f'{name}.tif', 'r+') as r:
            r.build_overviews([2])
    coarse, fine = tiles(tmp_path, 'a.tif', resolution=1), tiles(tmp_path, 'a.tif')
    time.sleep(0.02)
    os.replace(tmp_path / 'b.tif.ovr', tmp_path / 'a.tif.ovr')
    assert fine[0]['img'].max() == 1
    with pytest.raises(OSError, match=r'a\.tif\.ovr has been replaced'):
        coarse[0]


def test_mosaic_in_a_linked_folder(tmp_path):
    plain(tmp_path / 'disk/a.tif', 1, 512)
    (tmp_path / 'disk/mosaics').mkdir()
    write_mosaic(tmp_path / 'disk/mosaics/all.vrt', ['../a.tif'], 512)
    (tmp_path / 'data').symlink_to('disk/mosaics')
    with rasterio.open(tmp_path / 'data/all.vrt') as raster:
        if not all(map(os.path.isfile, raster.files)):
            pytest.skip('this GDAL resolves the .. without following the link')
    dataset = tiles(tmp_path, 'data/all.vrt', cache=dict(size=0))
    assert dataset[0]['img'].max() == 1
    time.sleep(0.02)
    plain(tmp_path / 'disk/a.tif', 2, 512)
    with pytest.raises(OSError, match=r'a\.tif has been replaced'):
        dataset[1]


def test_source_of_a_mosaic_that_is_replaced(tmp_path):
    names = [f'{number}.tif' for number in range(3)]
    for name in names:
        plain(tmp_path / name, 1, 512)
    write_mosaic(tmp_path / 'all.vrt', names, 512)
    dataset = tiles(tmp_path, 'all.vrt', tile_size=512)
    time.sleep(0.02)
    plain(tmp_path / '2.tif', 2, 512)
    assert dataset[0]['img'].max() == 1
    with pytest.raises(OSError, match=r'all\.vrt: .*2\.tif has been replaced'):
        dataset[2]


@pytest.mark.parametrize('headers', ['X-Key: a, b', 'Accept: */*,X-Key: a, b', 'X-Key: a, b\r\n'])
def test_remote_scene_that_is_replaced(tmp_path, no_pauses_and_no_proxy, monkeypatch, headers):
    pixels = write_scene(tmp_path / 'a.tif', 2048, 512, count=1, tiled=True, transform=TRANSFORM)
    monkeypatch.setenv('GDAL_HTTP_HEADERS', headers)
    with Server(tmp_path, key='a, b') as server:
        url = f'http://127.0.0.1:{server.port}/a.tif'
        dataset = tiles('', url, tile_size=512, cache=dict(size=0))
        np.testing.assert_array_equal(dataset[0]['img'], cut(pixels, (0, 0, 512, 512)))
        write_scene(tmp_path / 'a.tif', 2048, 512, count=1, tiled=True, seed=1)
        os.utime(tmp_path / 'a.tif', (time.time() + 5,) * 2)  # HTTP's times are in whole seconds.
        with pytest.raises(OSError, match=r'a\.tif has been replaced'):
            dataset[3]


def test_server_whose_clock_is_ahead(tmp_path, server):
    pixels = write_scene(tmp_path / 'a.tif', 1024, 512, count=1, tiled=True)
    os.utime(tmp_path / 'a.tif', (time.time() + 3600,) * 2)
    for _ in range(2):  # GDAL has kept the header, so the second opening asks the server nothing.
        dataset = tiles('', f'http://127.0.0.1:{server.port}/a.tif', cache=dict(size=0))
        np.testing.assert_array_equal(dataset[0]['img'], cut(pixels, (0, 0, 128, 128)))
    np.testing.assert_array_equal(mosaic(dataset), pixels)
