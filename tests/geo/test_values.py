"""A scene's place and values: control points, masks, scales, offsets and resolutions."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from mmengine.config import Config
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.rpc import RPC
from rasterio.warp import transform as convert

import mmext
from mmext.adapter.trained_imagery import TrainedImagery
from tests.support.ranks import python
from tests.support.runs import On, build
from tests.support.scenes import PIPELINE, TRANSFORM, scene_boxes, tiles, write_scene
from tests.support.spots import config_for, in_pixels, painted, predict, write_map
from tests.support.tile_runs import tile_config

SPOT = 97, 97, 103, 103


def label(path, lon, lat):
    wkb = shapely.to_wkb([shapely.Point(lon, lat)])
    pyogrio.raw.write(str(path), wkb, [], [], crs='EPSG:4326', geometry_type='Point')
    return dict(ann_file=path.name, point_size=6, tile_size=4096)


def with_control_points(path, metres):
    """Returns the place of its bright spot."""

    def place(col, row):
        east, north = 375_000 + metres * col, 7_850_000 - metres * row
        return [own[0] for own in convert('EPSG:32633', 'EPSG:4326', [east], [north])]

    steps = range(0, 701, 100)
    points = [GroundControlPoint(row, col, *place(col, row)) for row in steps for col in steps]
    pixels = painted({SPOT: 255}, 700, 700)
    write_scene(path, pixels=pixels, gcps=points, crs='EPSG:4326', transform=None)
    return place(100, 100)


def test_control_points_that_fit_no_grid_are_refused_with_a_remedy_that_works(tmp_path):
    options = label(tmp_path / 'l.gpkg', *with_control_points(tmp_path / 'near.tif', 1))
    assert scene_boxes(tiles(tmp_path, 'near.tif', **options))[0] == pytest.approx(SPOT, abs=0.1)

    options = label(tmp_path / 'l.gpkg', *with_control_points(tmp_path / 'a.tif', 250))
    for attempt in (lambda: write_map(tmp_path), lambda: tiles(tmp_path, 'a.tif', **options)):
        with pytest.raises(ValueError, match=r'a\.tif is placed by control points') as caught:
            attempt()
    assert write_map(tmp_path, 'out.json', format='coco') == 1
    program, *words = str(caught.value).split('`')[1].replace('SCENE', 'a.tif').split()
    if not (program := Path(sys.executable).with_name(program)).exists():
        pytest.skip("needs GDAL's programs, which pip's rasterio lacks")
    subprocess.run([program, *words], cwd=tmp_path, check=True)
    sample = tiles(tmp_path, 'rectified.tif', **options)[0]
    left, top, right, bottom = map(round, sample['instances'][0]['bbox'])
    assert sample['img'][(top + bottom) // 2, (left + right) // 2] == 255


def test_degrees_are_not_taken_for_the_pixels_of_a_scene_with_rpcs(tmp_path):
    one, across, down = (np.eye(20)[place].tolist() for place in range(3))
    rpcs = RPC(0, 500, 48.1, -0.001, one, down, 99.5, 100, 11.5, 0.001, one, across, 99.5, 100)
    write_scene(tmp_path / 'a.tif', 200, 200, crs=None, transform=None, rpcs=rpcs)
    with pytest.raises(ValueError, match=r'a\.tif is placed by RPCs.*gdalwarp -rpc'):
        tiles(tmp_path, **label(tmp_path / 'l.gpkg', 11.5, 48))


def with_white_collar(path, fourth='mask'):
    pixels = np.random.default_rng(0).integers(50, 101, (100, 400, 4)).astype(np.uint8)
    pixels[:, 100:, :3] = 255
    if fourth == 'mask':
        pixels[..., 3] = np.where(np.arange(400) < 100, 255, 0)
    else:
        pixels[:, 300:, 3] = 0  # Deep water, in near-infrared.
    write_scene(path, pixels=pixels, photometric='RGB', alpha='YES')


STRETCH = [PIPELINE[0], dict(type='RescaleBands', percentiles=(0, 100))]


@pytest.mark.parametrize('view', [{}, dict(resolution=1), dict(gsd=0.25)])
def test_what_an_alpha_band_hides_is_nodata(tmp_path, view):
    with_white_collar(tmp_path / 'a.tif')
    side = round(50 / (view.get('resolution') or view.get('gsd') or 0.5))
    options = dict(view, tile_size=side, filter_cfg=dict(filter_nodata=True))
    (sample,) = (dataset := tiles(tmp_path, pipeline=STRETCH, **options)) and [dataset[0]]
    assert len(dataset) == 1 and ('gsd' in view or 115 < sample['img'].mean() < 140)
    with_white_collar(tmp_path / 'b.tif', 'near-infrared')
    assert len(tiles(tmp_path, 'b.tif', **options)) == 4


def test_a_mask_holds_for_a_warped_scene_too(tmp_path):
    write_scene(tmp_path / 'a.tif', 400, 100)
    with rasterio.open(tmp_path / 'a.tif', 'r+') as raster:
        raster.write_mask(np.tile(np.arange(400) < 100, (100, 1)))
    assert (
        len(tiles(tmp_path, resolution=1, tile_size=50, filter_cfg=dict(filter_nodata=True))) == 1
    )


@pytest.mark.parametrize(('version', 'found'), [(1, 0), (2, 1)])
def test_a_model_gets_the_stretch_that_it_was_trained_with(tmp_path, version, found):
    """With the collar in the stretch, as in format 1, the spot stays too dark to be found."""
    pixels = np.tile(painted({(10, 10, 30, 30): 90, (96, 0, 192, 64): 255}), 4)
    pixels[..., 3] = np.where(np.arange(192) < 96, 255, 0)
    write_scene(tmp_path / 'a.tif', pixels=pixels, photometric='RGB', alpha='YES')
    options, meta = dict(pipeline=[*STRETCH, *PIPELINE[1:]]), {}
    TrainedImagery.measure([tiles(tmp_path, **options)]).put_into(meta)
    if version == 1:
        del meta['mmext_imagery']['heeds_all_masks'], meta['mmext_imagery']['encoding']
        meta['mmext_imagery']['version'] = 1
    torch.save(dict(state_dict={}, meta=meta), tmp_path / 'none.pth')
    assert write_map(tmp_path, dataset=options) == found
    seen, config = [], config_for(tmp_path, **options) | dict(load_from=str(tmp_path / 'none.pth'))
    look = On(before_test_iter=lambda _, data_batch, **__: seen.append(data_batch['inputs'][0]))
    build(tmp_path / 'test', config, [look]).test()
    assert seen[0].max() == (255 if found else 89)


def encoded(path, pixels, scale, offset, **profile):
    write_scene(path, pixels=pixels, **profile)
    with rasterio.open(path, 'r+') as raster:
        raster.scales, raster.offsets = [scale] * raster.count, [offset] * raster.count


@pytest.mark.parametrize('view', [{}, dict(gsd=1)])
def test_scenes_with_unlike_scales_and_offsets(tmp_path, view):
    ground = np.random.default_rng(0).integers(100, 3000, (64, 64, 2)).astype(np.uint16)
    ground[:8] = 0
    encoded(tmp_path / '2021.tif', ground, 1e-4, 0, nodata=0)
    encoded(tmp_path / '2023.tif', (ground + 1000) * (ground > 0), 1e-4, -0.1, nodata=0)
    encoded(tmp_path / '2024.tif', ground * 2, 5e-5, 0, nodata=0)
    with pytest.raises(
        ValueError, match=r'2023\.tif has \(0.0001, -0.1\).* scale_offset=\(0.0001, 0.0\)'
    ):
        tiles(tmp_path, '202[13].tif')
    first, *others = (one['img'] for one in tiles(tmp_path, scale_offset=(1e-4, 0), **view))
    assert others[0].dtype == np.uint16 and not first[:4].any()
    assert all(np.allclose(first, other, 0, 1) for other in others)
    values = tiles(tmp_path, scale_offset=(1, 0))[1]['img']
    np.testing.assert_allclose(values, ground / 10_000, atol=1e-6)
    assert tiles(tmp_path, scale_offset=False)[1]['img'].max() > 3900
    assert len(tiles(tmp_path, pipeline=STRETCH)) == 3


def test_validation_test_and_predict_follow_the_training_imagerys_offset(tmp_path):
    ground = painted({(10, 10, 30, 30): 200}).astype(np.uint16) * 10 + 200
    encoded(tmp_path / 'old.tif', ground, 1e-4, 0)
    encoded(tmp_path / 'a.tif', ground + 1000, 1e-4, -0.1)
    steps = [PIPELINE[0], dict(type='RescaleBands', in_range=(0, 2550)), *PIPELINE[1:]]
    meta, options = {}, dict(pipeline=steps)
    TrainedImagery.measure([tiles(tmp_path, 'old.tif', **options)]).put_into(meta)
    torch.save(dict(state_dict={}, meta=meta), tmp_path / 'none.pth')
    assert in_pixels(predict(tmp_path, dataset=options)[0]) == [[10, 10, 30, 30]]
    config = config_for(tmp_path, **options) | dict(load_from=str(tmp_path / 'none.pth'))
    with pytest.raises(
        ValueError, match=r'the training imagery has .* scale_offset=\(0.0001, 0.0\)'
    ):
        build(tmp_path / 'test', config).test()
    config = tile_config(tmp_path, dict(options, scenes='old.tif'))
    config['val_dataloader']['dataset']['scenes'] = 'a.tif'
    with pytest.raises(ValueError, match='unlike scales and offsets'):
        build(tmp_path / 'train', config).train()


def test_offset_in_the_xml_of_a_sentinel_2_product(tmp_path):
    ground = np.full((32, 32, 1), 700, np.uint16)
    added = '<BOA_ADD_OFFSET band_id="0">-1000</BOA_ADD_OFFSET>'
    for year, offset in ((2021, 0), (2023, 1000)):
        path = tmp_path / f'{year}.SAFE/GRANULE/L2A/IMG_DATA/R10m/T_{year}_B04_10m.jp2'
        write_scene(
            path, pixels=ground + offset, driver='JP2OpenJPEG', reversible=True, quality=100
        )
        text = '<BOA_QUANTIFICATION_VALUE unit="none">10000</BOA_QUANTIFICATION_VALUE>'
        (tmp_path / f'{year}.SAFE/MTD_MSIL2A.xml').write_text(text + added * bool(offset))
    options = dict(scenes='**/*_{band}_*.jp2', bands=['B04'])
    with pytest.raises(ValueError, match='unlike scales and offsets'):
        tiles(tmp_path, **options)
    dataset = tiles(tmp_path, scale_offset=(1e-4, 0), **options)
    assert [dataset[i]['img'].max() for i in (0, 1)] == [700, 700]


def test_a_resolution_in_two_units_is_refused(tmp_path):
    write_scene(tmp_path / 'a.tif')
    write_scene(tmp_path / 'b.tif', crs='EPSG:2229', transform=TRANSFORM * Affine.scale(1 / 0.3048))
    with pytest.raises(ValueError, match='give gsd=METRES instead'):
        tiles(tmp_path, resolution=1)
    assert [reader.scene.grid.width for reader in tiles(tmp_path, gsd=1).readers] == [150, 150]
    with pytest.raises(ValueError, match='give gsd=1 or resolution=1, not both'):
        mmext.LoadRasterTile(gsd=1, resolution=1)


@pytest.mark.slow
@pytest.mark.parametrize('name', ['c.py', 'c.json'])
def test_the_stock_runner_copies_no_token(tmp_path, name):
    url = 'https://example.invalid/a.tif?sig=SECRET'
    config = dict(
        custom_imports=dict(imports=['mmext']), work_dir=str(tmp_path / 'run'), scenes=url
    )
    Config(dict(config, model=dict(type='BaseDataPreprocessor'))).dump(tmp_path / name)
    code = f"""
from mmengine.config import Config
config = Config.fromfile({str(tmp_path / name)!r})
from mmengine.runner import Runner
runner = Runner.from_cfg(config)
assert runner.cfg.scenes == {url!r} and 'SECRET' in config.pretty_text
"""
    assert 'SECRET' not in python(code)
    written = [path.read_text() for path in (tmp_path / 'run').rglob('*') if path.is_file()]
    assert sum('TOKEN_HIDDEN' in text for text in written) >= 2 and 'SECRET' not in ''.join(written)


@pytest.mark.parametrize(('dtype', 'nodata'), [('float32', -9999), ('uint16', 65535)])
@pytest.mark.parametrize('gsd', [1, 0.3])
def test_resampling_blends_no_nodata_into_its_neighbours(tmp_path, dtype, nodata, gsd):
    pixels = np.full((64, 64, 1), 50, dtype)
    pixels[:, :31] = nodata
    write_scene(tmp_path / 'a.tif', pixels=pixels, nodata=nodata)
    assert set(tiles(tmp_path, gsd=gsd)[0]['img'].round(3).flat) == {50, nodata}


def test_a_conversion_keeps_nodata_and_valid_pixels_apart(tmp_path):
    encoded(tmp_path / 'a.tif', np.uint16([[[0], [990], [1500]]]), 1e-4, -0.1, nodata=0)
    assert tiles(tmp_path, scale_offset=(1e-4, 0))[0]['img'].ravel().tolist() == [0, 1, 500]
