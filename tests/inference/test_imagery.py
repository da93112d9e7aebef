"""Imagery that is unlike the training data is brought to it, warned of, or refused."""

import numpy as np
import pytest
import rasterio
import shapely
import torch
from mmengine.config import Config
from rasterio import Affine
from rasterio.enums import ColorInterp

import mmext
from mmext.adapter.trained_imagery import TrainedImagery
from mmext.geo.io.geometry import reproject
from tests.support.runs import build, log_text
from tests.support.scenes import CRS, PIPELINE, TRANSFORM, tiles, write_labels, write_scene
from tests.support.spots import config_for, in_pixels, predict, read_map

BOX = [20, 12, 44, 36]
RGB = dict(photometric='RGB')


def town(count=3):
    """Only its blue band shows the object, and the model looks at the first channel alone."""
    pixels = np.random.default_rng(0).integers(40, 90, (64, 96, count)).astype(np.uint8)
    pixels[BOX[1] : BOX[3], BOX[0] : BOX[2], 2] = 204
    return pixels


def trained_on(root, pixels, steps=(), bands=None, **profile):
    write_scene(root / 'train.tif', pixels=pixels, **RGB | profile)
    meta, pipeline = {}, [PIPELINE[0], *(dict(step, type='RescaleBands') for step in steps)]
    TrainedImagery.measure([tiles(root, 'train.tif', pipeline=pipeline, bands=bands)]).put_into(
        meta
    )
    torch.save(dict(state_dict={}, meta=meta), root / 'none.pth')
    return dict(pipeline=[*pipeline, *PIPELINE[1:]], bands=bands)


def tagged(path, *colours):
    with rasterio.open(path, 'r+') as raster:
        raster.colorinterp = [ColorInterp[colour] for colour in colours]


def test_like_imagery_gets_no_word(tmp_path, log):
    trained_on(tmp_path, town())
    write_scene(tmp_path / 'a.tif', pixels=town(), transform=TRANSFORM * Affine.scale(1.1), **RGB)
    assert len(predict(tmp_path)[0]) == 1 and 'a.tif' not in log()


@pytest.mark.parametrize(('across', 'down', 'word'), [(4, 4, '0.12 m'), (1, 2, '0.5 x 0.25 m')])
def test_finer_pixels_are_resampled(tmp_path, log, across, down, word):
    trained_on(tmp_path, town())
    fine = town().repeat(down, 0).repeat(across, 1)
    place = TRANSFORM * Affine.scale(1 / across, 1 / down)
    write_scene(tmp_path / 'a.tif', pixels=fine, transform=place, **RGB)
    steps = []
    shapes, scores, _ = predict(tmp_path, progress=lambda *step: steps.append(step))
    assert in_pixels(shapes) == [BOX] and scores == [0.8] and steps[-1] == (2, 2)
    assert f'a.tif has pixels of {word}, and the model was trained on 0.5 m' in log()
    predict(tmp_path, as_is=True, progress=lambda *step: steps.append(step))
    assert steps[-1][1] > 2


def test_degrees_and_an_aoi_are_resampled_too(tmp_path):
    trained_on(tmp_path, town())
    place = Affine(1e-6, 0, -117, 0, -1e-6, 60)
    write_scene(
        tmp_path / 'a.tif',
        pixels=town().repeat(4, 0).repeat(8, 1),
        transform=place,
        crs='EPSG:4326',
        **RGB,
    )
    for right, count in ((300, 1), (200, 0)):  # The object's centre is at 256.
        write_labels(
            tmp_path / 'aoi.json', [shapely.box(0, 0, right, 256)], transform=place, crs='EPSG:4326'
        )
        shapes = predict(tmp_path, aoi=tmp_path / 'aoi.json')[0]
        assert len(shapes) == count
    sides = shapely.bounds(reproject(predict(tmp_path)[0], 'EPSG:4326', CRS))[0]
    assert sides[2:] - sides[:2] == pytest.approx([10.7, 10.7], abs=0.7)


def test_coarser_pixels_are_warned_of_and_far_coarser_ones_refused(tmp_path, log):
    trained_on(tmp_path, town())
    write_scene(
        tmp_path / 'a.tif', pixels=town()[::2, ::2], transform=TRANSFORM * Affine.scale(2), **RGB
    )
    assert in_pixels(predict(tmp_path)[0]) == [pytest.approx(BOX, abs=1)]
    assert 'expect more misses' in log()
    write_scene(tmp_path / 'a.tif', pixels=town(), transform=TRANSFORM * Affine.scale(20), **RGB)
    with pytest.raises(ValueError, match=r'pixels of 10 m, .* on 0\.5 m.*too far.*--as-is'):
        predict(tmp_path)
    write_scene(tmp_path / 'a.png', pixels=town(), driver='PNG', crs=None, transform=None)
    assert len(predict(tmp_path, scene='a.png')[0]) == 1 and 'a.png has no CRS' in log()


@pytest.mark.parametrize(
    ('dtype', 'gain'), [('float32', 1 / 255), ('float64', 1), ('uint16', 257), ('int16', 1)]
)
def test_8_bits_in_a_wider_type_are_converted(tmp_path, log, dtype, gain):
    trained_on(tmp_path, town())
    write_scene(tmp_path / 'in/a.tif', pixels=(town().astype(float) * gain).astype(dtype), **RGB)
    lake = (town() // 10).astype(float) * gain  # Too dark to tell its unit by itself.
    write_scene(tmp_path / 'in/b.tif', pixels=lake.astype(dtype), **RGB)
    shapes, scores, _ = predict(tmp_path, scene='in')
    assert in_pixels(shapes) == [BOX] and scores == [0.8]
    assert log().count('was trained on uint8') == 1 and 'Likewise 1 more' in log()
    assert 'b.tif has, once converted, uint8 values of 4 to 20' in log()


def test_12_bits_are_refused_until_their_range_is_given(tmp_path):
    trained_on(tmp_path, town())
    write_scene(tmp_path / 'in/a.tif', pixels=town().astype('uint16') * 16, **RGB)
    with pytest.raises(ValueError, match=r'a\.tif has uint16 values of 640 to 3264.*RescaleBands'):
        predict(tmp_path, scene='in')
    steps = [PIPELINE[0], dict(type='RescaleBands', in_range=(0, 255 * 16)), *PIPELINE[1:]]
    assert predict(tmp_path, scene='in', dataset=dict(pipeline=steps))[1] == [0.8]
    write_scene(tmp_path / 'in/b.tif', pixels=town(), **RGB)
    assert len(predict(tmp_path, scene='in', skip_bad=True)[0]) == 1
    assert 'a.tif has uint16' in (tmp_path / 'out.gpkg.skipped.txt').read_text()


@pytest.mark.parametrize(
    ('dtype', 'gain', 'fate'),
    [
        ('float32', 16, ''),
        ('uint16', 4, 'warned'),
        ('uint16', 100, 'warned'),
        ('float32', 16e-4, 'refused'),
        ('uint8', 1, 'refused'),
    ],
)
def test_values_against_a_fixed_stretch(tmp_path, log, dtype, gain, fate):
    dataset = trained_on(tmp_path, town().astype('uint16') * 16, [dict(in_range=(0, 4080))])
    write_scene(tmp_path / 'a.tif', pixels=(town().astype(float) * gain).astype(dtype), **RGB)
    if fate == 'refused':
        with pytest.raises(ValueError, match='the model expects 640 to 3264'):
            predict(tmp_path, dataset=dataset)
    else:
        predict(tmp_path, dataset=dataset)
        assert ('Check its map by eye' in log()) == bool(fate)


def test_a_stretch_by_percentiles_takes_any_unit(tmp_path, log):
    dataset = trained_on(tmp_path, town().astype('uint16') * 16, [dict(percentiles=(1, 99))])
    write_scene(tmp_path / 'a.tif', pixels=town().astype('float32') / 1e4, **RGB)
    assert in_pixels(predict(tmp_path, dataset=dataset)[0]) == [BOX] and 'a.tif' not in log()


@pytest.mark.parametrize('bands', [None, [3, 2, 1]])
def test_colours_go_by_their_tags_or_else_as_in_training(tmp_path, log, bands):
    dataset = trained_on(tmp_path, town(), bands=bands)
    write_scene(tmp_path / 'a.tif', pixels=town()[..., ::-1], photometric='MINISBLACK')
    tagged(tmp_path / 'a.tif', 'blue', 'green', 'red')
    assert in_pixels(predict(tmp_path, dataset=dataset)[0]) == [BOX]
    write_scene(tmp_path / 'b.tif', pixels=town(), photometric='MINISBLACK')
    assert in_pixels(predict(tmp_path, scene='b.tif', dataset=dataset)[0]) == [BOX]
    assert 'b.tif does not tag its colours' in log()
    assert len(predict(tmp_path, scene='b.tif', dataset=dict(bands=[1, 2, 3]))[0]) == 0


def test_missing_bands_and_a_mask_in_place_of_one_are_refused(tmp_path):
    trained_on(tmp_path, town())
    write_scene(tmp_path / 'a.tif', pixels=town()[..., :1])
    with pytest.raises(ValueError, match='gives 1 bands, and the model was trained on 3'):
        predict(tmp_path)
    dataset = trained_on(tmp_path, town(4), bands=[3, 2, 1, 4], alpha='YES')
    assert len(predict(tmp_path, scene='train.tif', dataset=dataset)[0]) == 1
    masked = np.dstack([town(), np.full((64, 96), 255, np.uint8)])
    write_scene(tmp_path / 'a.tif', pixels=masked, alpha='YES', **RGB)
    with pytest.raises(ValueError, match=r'band 4 of .*a\.tif only marks which pixels are empty'):
        predict(tmp_path, dataset=dataset)


def test_a_checkpoint_without_the_record_or_with_a_later_one(tmp_path, log):
    write_scene(tmp_path / 'a.tif', pixels=town().astype('uint16'), **RGB)
    assert len(predict(tmp_path)[0]) == 1 and 'does not say what imagery' in log()
    torch.save(
        dict(state_dict={}, meta=dict(mmext_imagery=dict(version=99))), tmp_path / 'none.pth'
    )
    with pytest.raises(ValueError, match=r'imagery is in format 99.*upgrade'):
        predict(tmp_path)


def test_a_test_is_refused_where_predict_would_convert(tmp_path):
    trained_on(tmp_path, town())

    def test(**options):
        config = config_for(tmp_path, **options) | dict(load_from=str(tmp_path / 'none.pth'))
        build(tmp_path, config).test()
        return config

    write_scene(tmp_path / 'a.tif', pixels=town(), photometric='MINISBLACK')
    with pytest.raises(ValueError, match=r'set test_dataloader\.dataset\.bands=\[3, 2, 1\]'):
        test()
    test(bands=[3, 2, 1]), test(bands=[1, 2, 3])
    write_scene(tmp_path / 'a.tif', pixels=town(), transform=TRANSFORM * Affine.scale(0.2), **RGB)
    with pytest.raises(ValueError, match=r'trained on 0\.5 m: set .*gsd=0\.5, or 0\.1 to score it'):
        test()
    test(gsd=0.5), test(gsd=0.1)
    assert (
        log_text(tmp_path).count('a.tif has pixels of 0.1 m, and the model was trained on 0.5 m')
        == 1
    )
    config = config_for(tmp_path) | dict(load_from=str(tmp_path / 'none.pth'))
    mmext.predict_scenes(
        Config(config), config['load_from'], tmp_path / 'a.tif', tmp_path / 'o.fgb'
    )
    assert len(read_map(tmp_path / 'o.fgb')[0]) == 1
