"""A model is handed on as one file, and its corrected map trains it further."""

import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pyogrio
import pytest
import shapely
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from rasterio import Affine
from shapely import box

import mmext as package
from mmext.autoconfig.earlier_model import _for_classes
from mmext.compat.inert_loading import as_plain, read_inertly
from mmext.engine.checkpoint.work_folder import checkpoint_of
from mmext.export.model_file import ModelFile
from tests.support.projects import SPOTS, init, mmext, said, train_briefly, write_plots
from tests.support.scenes import TRANSFORM, tiles, write_labels, write_scene
from tests.support.spots import config_for, no_weights, planted

BOXES = [box(x, y, x + 9, y + 9) for x, y in SPOTS[:6]]
KINDS = ['oak', 'Elm'] * 3
FEW = ['--score-thr', 0.001, '--cfg-options', 'model.test_cfg.score_thr=0.001']
RELEASE = Path(__file__).parents[1] / 'release'


@pytest.fixture(scope='module')
def first_round(tmp_path_factory):
    """A project with 16-bit scenes, whose model has an EMA and whose paths hold a secret."""
    root = tmp_path_factory.mktemp('secret')
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        write_plots(root, BOXES, KINDS, count=4, dtype='uint16')
        assert init('--label-field', 'kind', '--bands', '4,2,1') == 0
        with open('c.py', 'a') as config:
            config.write("custom_hooks = [dict(type='EMAHook', momentum=0.5)]\n")
            config.write("tracker = 'https://example.org/a?sig=secret'\n")
        train_briefly()
        assert mmext('export', 'work_dirs/c', '-o', 'model.pth') == 0
    return root


def rows_of(path):
    _, _, wkb, values = pyogrio.raw.read(path)
    return list(zip(wkb, *values, strict=True))


def test_the_file_is_small_and_private_and_has_the_averaged_weights(first_round):
    exported = first_round / 'model.pth'
    last = first_round / 'work_dirs/c/epoch_2.pth'
    assert exported.stat().st_size < last.stat().st_size / 3
    assert b'secret' in last.read_bytes() and b'secret' not in exported.read_bytes()
    assert b'plots' not in exported.read_bytes()
    model, stored = torch.load(exported), torch.load(last, weights_only=False)
    name = 'bbox_head.gfl_cls.weight'
    assert torch.equal(model['state_dict'][name], stored['state_dict'][name])
    # The hook keeps the weights that train under the name of the averaged ones.
    assert not torch.equal(model['state_dict'][name], stored['ema_state_dict'][f'module.{name}'])
    assert model['meta']['mmext_score_thr'] == stored['meta']['mmext_score_thr']


def test_a_file_a_checkpoint_and_a_folder_give_the_map_of_the_config(first_round, capsys):
    scene, folder = first_round / 'plots/0.tif', first_round / 'work_dirs/c'
    shutil.copytree(folder, 'moved')
    models = [
        [first_round / 'c.py', folder / 'epoch_2.pth'],
        [first_round / 'model.pth'],
        [folder / 'epoch_2.pth'],
        ['moved'],
    ]
    for number, model in enumerate(models):
        assert mmext('predict', *model, scene, '-o', f'{number}.gpkg', *FEW) == 0
        assert rows_of(f'{number}.gpkg') == rows_of('0.gpkg') != []
    assert 'moved stands for moved/best_f1_f1_epoch_2.pth' in said(capsys)
    assert package.predict_scenes(None, 'moved', scene, 'api.gpkg', score_thr=0.001) == len(
        rows_of('0.gpkg')
    )


def test_a_checkpoint_of_a_release_is_exported():
    assert mmext('export', RELEASE / '0.2.0/spots.pth', '-o', 'model.pth') == 0
    stored, model = (
        torch.load(RELEASE / '0.2.0/spots.pth', weights_only=False),
        ModelFile.open('model.pth'),
    )
    assert model.classes == ['tree'] and model.dataset['overlap'] == 24
    assert (
        model.meta['mmext_score_thr']['score_thr'] == stored['meta']['mmext_score_thr']['score_thr']
    )
    torch.testing.assert_close(model.weights, stored['state_dict'], rtol=0, atol=0)


def test_numpys_values_in_a_checkpoint_are_read(tmp_path):
    values = dict(palette=np.array([[1, 2, 3]], np.uint8), score=np.float32(0.5), name=np.str_('é'))
    torch.save(values, 'a.pth')
    assert as_plain(read_inertly('a.pth')) == dict(palette=[[1, 2, 3]], score=0.5, name='é')


def test_a_folder_stands_for_its_best_or_else_its_last(tmp_path):
    with pytest.raises(FileNotFoundError, match='has no checkpoint yet'):
        checkpoint_of('.')
    for name in ('run', 'out'):
        os.mkdir(name)
    Path('run/last_checkpoint').write_text(f'{tmp_path}/out/epoch_9.pth')
    with pytest.raises(FileNotFoundError, match='has lost its last checkpoint'):
        checkpoint_of('run')
    for name in ('epoch_9.pth', 'best_a_epoch_3.pth'):
        Path('out', name).touch()
        assert checkpoint_of('run') == f'{tmp_path}/out/{name}'
    Path('out/best_b_epoch_5.pth').touch()
    with pytest.raises(ValueError, match='several best checkpoints'):
        checkpoint_of('run')


class Touches:
    def __reduce__(self):
        return os.system, ('touch ran',)


def changed(content, change):
    config = content['meta']['mmext_model']['config']
    model = config['model']
    if change == 'pickle':
        content['meta']['extra'] = Touches()
    elif change == 'checkpoint':
        values = ''.join(f'{key} = {value!r}\n' for key, value in config.items())
        content['meta']['cfg'] = (
            f"{values}x = open('ran', 'w')\ncustom_imports = dict(imports=['theirs'])"
        )
        del content['meta']['mmext_model']
    elif change == 'imports':
        config['custom_imports'] = dict(imports=['theirs'])
    elif change == 'scope':
        model['neck']['_scope_'] = 'theirs'
    elif change == 'teacher':
        model['teacher_config'] = 'theirs.py'
    elif change == 'key':
        model['test_cfg']["a=open('ran', 'w'), b"] = 1
    elif change == 'option':
        model['neck']['newer'] = 1
    elif change == 'nms':
        model['test_cfg']['nms']['type'] = "open('ran', 'w')"
    else:
        model['neck'] = dict(type=change, command='touch ran')
    return content


@pytest.mark.parametrize(
    ('change', 'status'),
    [
        *[(harmless, 0) for harmless in ('pickle', 'checkpoint', 'imports')],
        *[
            (kind, 2)
            for kind in (
                'key',
                'option',
                'scope',
                'teacher',
                'nms',
                'theirs',
                'theirs.X',
                'os.system',
            )
        ],
        ('mmengine.utils.misc.subprocess.call', 2),
    ],
)
def test_a_strangers_file_runs_no_code(first_round, tmp_path, monkeypatch, change, status):
    monkeypatch.syspath_prepend(tmp_path)
    Path('theirs.py').write_text("open('ran', 'w')")
    torch.save(changed(torch.load(first_round / 'model.pth'), change), 'sent.pth')
    assert mmext('predict', 'sent.pth', first_round / 'plots/0.tif', '-o', 'map.gpkg') == status
    if change in ('pickle', 'checkpoint', 'key', 'theirs'):
        given = dict(scenes=[first_round / 'plots'])
        assert init('--from', 'sent.pth', '--label-field', 'kind', **given) == status
    assert not os.path.exists('ran')


@pytest.mark.parametrize('fault', ['old pickle', 'cut', 'flipped', 'newer', 'weights'])
def test_a_file_that_is_no_whole_model_is_refused(first_round, capsys, fault):
    data, content = (first_round / 'model.pth').read_bytes(), torch.load(first_round / 'model.pth')
    content['meta']['mmext_model']['version'] = 2
    torch.save(content if fault == 'newer' else content['state_dict'], 'sent.pth')
    damaged = {
        'old pickle': pickle.dumps(Touches()),
        'cut': data[:-99],
        'flipped': data[: len(data) // 2] + b'wrong' + data[len(data) // 2 + 5 :],
    }
    if fault in damaged:
        Path('sent.pth').write_bytes(damaged[fault])
    assert mmext('export', 'sent.pth', '-o', 'out.pth') == 2 and 'sent.pth' in said(capsys)
    assert os.listdir() == ['sent.pth']


def test_export_replaces_nothing_unasked(first_round, capsys):
    shutil.copy(first_round / 'work_dirs/c/epoch_2.pth', 'a.pth')
    assert mmext('export', 'a.pth', '-o', 'a.pth') == 2 and '--force' in said(capsys)
    assert mmext('export', 'a.pth', '-o', 'a.pth', '--force') == 2 and 'would be lost' in said(
        capsys
    )


def test_a_corrected_map_is_not_replaced(first_round, capsys):
    words = 'predict', first_round / 'model.pth', first_round / 'plots/0.tif', '-o', 'map.geojson'
    assert mmext(*words) == 0
    if os.listxattr('map.geojson'):
        assert mmext(*words) == 0
    write_labels(Path('map.geojson'), BOXES)
    assert mmext(*words) == 2 and 'may have labels or corrections' in said(capsys)
    assert len(rows_of('map.geojson')) == 6


def test_a_config_spares_a_map_that_has_been_edited_too(tmp_path):
    planted(tmp_path, {(10, 10, 30, 30): 200})
    mapped_spots(tmp_path, 'map.geojson', 'a.tif')
    if not os.listxattr('map.geojson'):
        pytest.skip('this file system has no extended attributes')
    write_labels(Path('map.geojson'), BOXES)
    with pytest.raises(FileExistsError, match='corrections'):
        mapped_spots(tmp_path, 'map.geojson', 'a.tif')


def test_yolos_numbers_are_those_of_the_description_and_not_of_the_model(first_round, tmp_path):
    shutil.copytree(first_round / 'plots', 'images/all')
    os.makedirs('labels/all')
    Path('labels/all/classes.txt').write_text('stale')
    for n in range(5):
        Path(f'labels/all/{n}.txt').write_text('0 .3 .3 .1 .1\n1 .5 .5 .1 .1\n2 .7 .7 .1 .1\n')
    Path('trees.yaml').write_text("train: images/all\nnames: {'0': oak, '1': oak, '2': elm}")
    assert init('--from', first_round / 'model.pth', scenes=['trees.yaml'], labels=None) == 0
    init_default_scope('mmdet')
    dataset = DATASETS.build(Config.fromfile('c.py').val_dataloader.dataset)
    assert dataset.metainfo['classes'] == ('Elm', 'oak') and dataset.get_cat_ids(0) == [1, 1, 0]


def test_a_model_of_points_is_scored_as_before_and_takes_a_shape_without_a_class(tmp_path, capsys):
    write_plots(tmp_path, list(map(shapely.Point, SPOTS)))
    assert init('--label-field', 'kind') == 0
    train_briefly(epochs=1)
    write_map('map.gpkg', ['tree', None] * 3)
    assert init('--from', 'work_dirs/c', labels='map.gpkg', output='d.py') == 0
    assert "Labels without a class are taken as 'tree'" in said(capsys)
    first, second = (Config.fromfile(name) for name in ('c.py', 'd.py'))
    assert second.val_evaluator[0].max_distance == first.val_evaluator[0].max_distance
    assert DATASETS.build(second.val_dataloader.dataset).get_cat_ids(0) == [0] * 6
    train_briefly(name='d', epochs=1)
    assert mmext('export', 'work_dirs/d', '-o', 'd.pth') == 0


def write_map(path, kinds):
    """As ``predict`` has written it, and a GIS has added to it."""
    placed = [
        shapely.affinity.affine_transform(
            shape, (TRANSFORM * Affine.translation(192 * n, 0)).to_shapely()
        )
        for n in range(5)
        for shape in BOXES
    ]
    values = [np.array(kinds * 5, object), np.full(30, np.nan), np.full(30, None)]
    options = dict(geometry_type='Polygon', crs='EPSG:32611', layer='detections')
    pyogrio.raw.write(path, shapely.to_wkb(placed), values, ['class', 'score', 'scene'], **options)


def test_a_second_round_keeps_what_the_model_knows(first_round, tmp_path, capsys):
    for n in range(5):  # Twice as fine, and darker.
        place = TRANSFORM * Affine.translation(192 * n, 0) * Affine.scale(0.5)
        pixels = np.random.default_rng(n).integers(1, 90, (192, 192, 4)).astype(np.uint16)
        write_scene(tmp_path / f'plots/{n}.tif', pixels=pixels, transform=place)
    write_map('map.gpkg', ['OAK', 'ash'] * 3)
    shutil.copy(first_round / 'model.pth', '.')
    assert init('--from', 'model.pth', labels='map.gpkg') == 0
    assert "The classes ['ash'] are new" in said(capsys)
    os.remove('model.pth')
    old, new = (
        Config.fromfile(path).train_dataloader.dataset for path in (first_round / 'c.py', 'c.py')
    )
    assert new.metainfo.classes == ('Elm', 'oak', 'ash') and new.gsd == 0.5
    assert (new.bands, new.split, new.pipeline[1]) == (old.bands, old.split, old.pipeline[1])

    before = ModelFile.open(first_round / 'model.pth').weights
    trained = train_briefly('optim_wrapper.optimizer.lr=0', 'resume=True', epochs=1)
    after = torch.load(trained, weights_only=False)
    for name in (
        'backbone.conv1.weight',
        'data_preprocessor.band_mean',
        'bbox_head.gfl_cls.weight',
    ):
        assert torch.equal(after['state_dict'][name][: len(before[name])], before[name])
    assert after['state_dict']['bbox_head.gfl_cls.bias'][2] < -4  # It starts out as rare.
    assert mmext('predict', 'work_dirs/c', 'plots', '-o', 'map.gpkg') == 2
    assert 'would be lost' in said(capsys)


@pytest.mark.parametrize(
    ('flags', 'scenes', 'message'),
    [
        (['--task', 'outlines'], {}, 'is for --task boxes, not outlines'),
        (['--model', 'c.py'], {}, 'leave out --model'),
        ([], dict(count=3), 'has no band 4'),
        (
            [],
            dict(pixels=np.random.default_rng(0).random((96, 96, 4), np.float32)),
            'the model expects',
        ),
        ([], {}, 'give the field that has them as --label-field'),
    ],
)
def test_what_the_model_cannot_go_on_with_is_refused(
    first_round, tmp_path, capsys, flags, scenes, message
):
    write_plots(tmp_path, BOXES, **dict(count=4, dtype='uint16') | scenes)
    assert init('--from', first_round / 'model.pth', *flags) == 2 and message in said(capsys)
    assert os.listdir() == ['plots']


@pytest.mark.parametrize(
    ('name', 'old', 'new'),
    [
        ('head.fc_cls.bias', 'abB', 'ab.B'),
        ('head.retina_cls.bias', 'abAB', 'ab.AB.'),
        ('head.fc_reg.bias', 'aaaabbbb', 'aaaabbbb....'),
    ],
)
def test_each_class_keeps_its_rows_beside_a_new_one(name, old, new):
    rows = [torch.tensor(list(text.encode())) for text in (old, '.' * len(new))]
    assert bytes(_for_classes(name, *rows, 2, 3).tolist()).decode() == new


def mapped_spots(root, name, scenes, classes=('tree',)):
    config = Config(config_for(root, metainfo=dict(classes=classes)))
    package.predict_scenes(config, no_weights(root), root / scenes, root / name)


@pytest.mark.parametrize('name', ['m.gpkg', 'm.geojson', 'm.fgb', 'm.shp', 'm.parquet', 'm.csv'])
@pytest.mark.filterwarnings('ignore::rasterio.errors.NotGeoreferencedWarning')
@pytest.mark.parametrize('scenes', ['dates', 'photos'])
def test_a_map_labels_each_date_and_each_photo_with_its_own_objects(tmp_path, name, scenes):
    if (name, scenes) == ('m.geojson', 'photos'):
        pytest.skip('GeoJSON needs longitudes and latitudes')
    spots = {'2019/a.tif': [(10, 10, 30, 30)], '2023/a.tif': [(70, 20, 90, 50), (140, 9, 150, 19)]}
    for path, boxes in spots.items():
        place = dict(crs=None, transform=Affine.identity()) if scenes == 'photos' else {}
        planted(tmp_path, dict.fromkeys(boxes, 200), path, **place)
    mapped_spots(tmp_path, name, '*/a.tif', ('=1-2',))
    dataset = tiles(
        tmp_path, '*/a.tif', ('x', '=1-2'), ann_file=name, label_field='class', tile_size=256
    )
    for index, boxes in enumerate(spots.values()):
        found = sorted(one['bbox'] for one in dataset.get_data_info(index)['instances'])
        assert np.array(found) == pytest.approx(np.array(boxes), abs=0.01)
    alone = tiles(
        tmp_path, '2023/a.tif', ('=1-2',), ann_file=name, label_field='class', tile_size=256
    )
    assert len(alone.get_data_info(0)['instances']) == 2
