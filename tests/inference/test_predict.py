import json
import sys

import matplotlib.image
import numpy as np
import pyogrio
import pytest
import rasterio
import shapely
import torch
from mmengine.config import Config
from torch import nn

import mmext
from mmext.cli import main
from mmext.demo import write_demo
from mmext.geo.io.geometry import reproject
from mmext.inference.detector import Detector
from mmext.inference.request import PredictRequest
from tests.support.mask_rcnn import mask_rcnn_config
from tests.support.ranks import output_of
from tests.support.runs import On, build
from tests.support.scenes import write_scene


def detector_of(config, checkpoint):
    unused = dict.fromkeys(PredictRequest.__annotations__)
    given = dict(config=config, checkpoint=checkpoint, output='', score_thr=0.3)
    return Detector(PredictRequest.of(unused | given))


def read(path):
    meta, _, wkb, values = pyogrio.raw.read(path)
    return meta['crs'], shapely.from_wkb(wkb), dict(zip(meta['fields'], values, strict=True))


@pytest.mark.slow
@pytest.mark.stack
def test_mask_rcnn_learns_real_buildings_and_predicts_on_the_scene(real_data, tmp_path):
    scene = real_data / 'buildings/sample_geotiff.tif'
    config = mask_rcnn_config(scene, scene.with_name('geotiff_labels.geojson'), 40)
    losses = []
    watch = On(after_train_iter=lambda *_, outputs, **__: losses.append(outputs['loss'].item()))
    build(tmp_path, config, [watch]).train()
    assert np.mean(losses[-10:]) < 0.8 * np.mean(losses[:10])

    output = tmp_path / 'out.gpkg'
    count = mmext.predict_scenes(Config(config), tmp_path / 'iter_40.pth', scene, output, 0.05)
    crs, shapes, fields = read(output)
    assert crs == 'EPSG:32616' and len(shapes) == count > 0 and set(fields['class']) == {'building'}
    assert shapely.box(*rasterio.open(scene).bounds).buffer(0.5).contains(shapes).all()
    assert shapely.is_valid(shapes).all() and (shapely.get_num_coordinates(shapes) > 5).any()
    detector = detector_of(Config(config), tmp_path / 'iter_40.pth')
    assert detector.try_channels_last(1)  # mmcv's RoIAlign needs the usual layout.


@pytest.fixture(scope='module')
def trained(tmp_path_factory):
    """The demo's config and a checkpoint that has learned just enough."""
    folder = tmp_path_factory.mktemp('demo')
    path = write_demo(folder, epochs=3)
    config = Config.fromfile(path)
    config.train_dataloader.update(num_workers=0, persistent_workers=False)
    config.update(val_cfg=None, val_dataloader=None, val_evaluator=None, custom_hooks=[])
    build(folder, config.to_dict()).train()
    return path, folder / 'epoch_3.pth', folder / 'data/val'


def test_predict_command(trained, tmp_path, capsys):
    config, checkpoint, scenes = trained
    for name in ('out.gpkg', 'out.geojson'):
        words = ['predict', config, checkpoint, scenes / 'val_0.tif', '-o', tmp_path / 'new' / name]
        assert main([*map(str, words), '--score-thr', '0.2']) == 0
    crs, shapes, fields = read(tmp_path / 'new/out.gpkg')
    assert crs == 'EPSG:32611' and f'Wrote {len(shapes)} detections' in capsys.readouterr().out
    assert set(fields['class']) == {'tree', 'building'} and fields['score'].min() >= 0.2
    truth = shapely.centroid(read(scenes / 'val_0.geojson')[1])
    hits = shapely.contains(shapes[:, None], truth).sum(axis=0)
    assert (hits == 1).mean() > 0.7

    assert 'crs' not in json.loads((tmp_path / 'new/out.geojson').read_text())
    back = reproject(read(tmp_path / 'new/out.geojson')[1], 'EPSG:4326', crs)
    np.testing.assert_allclose(shapely.bounds(back), shapely.bounds(shapes), atol=0.01, rtol=0)
    assert sorted(path.name for path in (tmp_path / 'new').iterdir()) == ['out.geojson', 'out.gpkg']

    output = tmp_path / 'out.gpkg'
    write_scene(tmp_path / 'zone10.tif', crs='EPSG:32610')
    mmext.predict_scenes(
        config, checkpoint, [scenes / 'val_0.tif', tmp_path / 'zone10.tif'], output
    )
    assert read(output)[0] == 'EPSG:4326'
    assert mmext.predict_scenes(config, checkpoint, tmp_path / 'zone10.tif', output, 1) == 0
    assert len(read(output)[1]) == 0

    def interrupt(done, total):
        raise KeyboardInterrupt

    before = output.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        mmext.predict_scenes(config, checkpoint, scenes, output, progress=interrupt)
    assert output.read_bytes() == before and not list(tmp_path.glob('.*'))

    write_scene(tmp_path / 'plain.png', driver='PNG', crs=None, transform=None)
    with pytest.raises(ValueError, match=r'plain\.png has no CRS.*\.gpkg'):
        mmext.predict_scenes(config, checkpoint, tmp_path / 'plain.png', tmp_path / 'x.geojson')
    with pytest.raises(ValueError, match=r'x\.kml must end in one of'):
        mmext.predict_scenes(config, checkpoint, scenes, tmp_path / 'x.kml')


def test_training_leaves_its_imagery_in_the_checkpoint(trained):
    stored = torch.load(trained[1], weights_only=False)['meta']['mmext_imagery']
    ranges = np.array([stored.pop(name) for name in ('low', 'dimmest', 'high')])
    assert stored == dict(
        version=3,
        by_file=False,
        encoding=((1, 0),),
        heeds_all_masks=True,
        dtypes=['uint8'],
        stretched=False,
        bands=[3, 2, 1],
        colours=['blue', 'green', 'red'],
        metres=[[0.5, 0.5], [0.5, 0.5]],
    )
    assert (np.diff(ranges, axis=0) > 0).all() and ranges.min() > 20 and ranges.max() < 240


@pytest.mark.slow
def test_the_output_does_not_depend_on_processes_or_threads(trained, tmp_path):
    config, checkpoint, _ = trained
    with rasterio.open(config.parent / 'data/park/park_0.tif') as scene:
        pixels = np.tile(scene.read().transpose(1, 2, 0), (4, 3, 1))
    write_scene(tmp_path / 'a.tif', pixels=pixels)
    words = ['predict', config, checkpoint, tmp_path / 'a.tif', '--score-thr', 0.1, '-o']
    text = output_of(sys.executable, '-m', 'mmext', *words, tmp_path / 'two.csv', '--nproc', 2)
    assert text.count('Loads checkpoint') == 2
    torch.set_num_threads(2)
    try:
        assert main([*map(str, words), str(tmp_path / 'one.csv')]) == 0
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    one, two = ((tmp_path / name).read_text() for name in ('one.csv', 'two.csv'))
    assert one.count('\n') > 1000 and hash(one) == hash(two)


class ReadsMemoryInOrder(nn.Module):
    def forward(self, features):
        return features.as_strided(features.shape, torch.empty(features.shape).stride())


class Flattens(nn.Module):
    def forward(self, features):
        return features.view(-1).view(features.shape)


@pytest.mark.parametrize('layer', [nn.Identity, ReadsMemoryInOrder, Flattens])
def test_channels_go_last_only_if_the_model_gives_the_same(trained, layer):
    model = (detector := detector_of(Config.fromfile(trained[0]), trained[1])).model
    model.backbone.maxpool = nn.Sequential(model.backbone.maxpool, layer())
    assert detector.try_channels_last(3) == (layer is nn.Identity)
    assert model.backbone.conv1.weight.is_contiguous() == (layer is not nn.Identity)


def test_checkpoint_of_another_model_is_refused(trained, tmp_path):
    config, checkpoint, scenes = trained
    output = tmp_path / 'out.gpkg'
    other = Config.fromfile(config)
    other.model.bbox_head.num_classes = 5
    with pytest.raises(ValueError, match=r'epoch_3\.pth has no usable values for 2 .*atss_cls'):
        mmext.predict_scenes(other, checkpoint, scenes, output)
    for content in (b'', b'/some/text', checkpoint.read_bytes()[:5000]):
        (tmp_path / 'cut.pth').write_bytes(content)
        with pytest.raises(ValueError, match=r'cut\.pth cannot be read as a checkpoint'):
            mmext.predict_scenes(config, tmp_path / 'cut.pth', scenes, output)
    assert not output.exists()


def test_preprocessor_beside_the_model_is_used_as_in_training(trained, tmp_path):
    path, checkpoint, scenes = trained
    config, output = Config.fromfile(path), tmp_path / 'out.gpkg'
    count = mmext.predict_scenes(config, checkpoint, scenes / 'val_0.tif', output, 0.2)
    config.data_preprocessor = config.model.pop('data_preprocessor')
    assert mmext.predict_scenes(config, checkpoint, scenes / 'val_0.tif', output, 0.2) == count > 0


def test_class_names_are_the_configs_or_else_the_checkpoints(trained, tmp_path, log):
    path, checkpoint, scenes = trained
    config, output = Config.fromfile(path), tmp_path / 'out.gpkg'

    def names(classes, weights=checkpoint):
        config.test_dataloader.dataset.metainfo = classes and dict(classes=classes)
        mmext.predict_scenes(config, weights, scenes / 'val_0.tif', output, 0.2)
        return set(read(output)[2]['class'])

    assert names(None) == {'tree', 'building'} and 'was trained on' not in log()
    assert names(('a', 'b')) == {'a', 'b'} and 'was trained on' in log()
    bare = tmp_path / 'bare.pth'
    torch.save(torch.load(checkpoint, weights_only=False)['state_dict'], bare)
    with pytest.raises(ValueError, match='names the classes'):
        names(None, bare)


def test_browse_shows_true_colours_and_labels(tmp_path):
    config = write_demo(tmp_path)
    assert main(['browse', str(config), '-o', str(tmp_path / 'b.png'), '--count', '4']) == 0
    red, green, blue = matplotlib.image.imread(tmp_path / 'b.png')[:-60, :, :3].transpose(2, 0, 1)
    assert red.mean() > blue.mean() + 0.05  # The ground is yellowish.
    assert ((red > 0.9) & (green > 0.9) & (blue < 0.2)).sum() > 200  # Boxes around trees.
