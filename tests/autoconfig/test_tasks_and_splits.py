"""``mmext init`` takes the task from the labels, and a split from the user."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pyogrio
import pytest
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope
from PIL import Image
from rasterio import Affine
from shapely import Point, box

from tests.support.projects import SPOTS, init, mmext, said, train_briefly, write_plots
from tests.support.scenes import TRANSFORM, write_coco, write_labels, write_scene
from tests.support.spots import slanted

HAS_MMROTATE = bool(find_spec('mmrotate'))
needs_mmrotate = pytest.mark.skipif(not HAS_MMROTATE, reason='mmrotate is not installed')
SHAPES = dict(
    points=list(map(Point, SPOTS)),
    boxes=[slanted(x, y, 12, 9, 1) for x, y in SPOTS],
    rotated=[slanted(x, y, 14, 6, x + y) for x, y in SPOTS],
    outlines=[Point(spot).buffer(6, 2) for spot in SPOTS],
)


def dataset_of(mode, config='c.py'):
    config = Config.fromfile(config)
    init_default_scope(config.default_scope)
    return DATASETS.build(config[f'{mode}_dataloader'].dataset)


def files_of(mode):
    return sorted(Path(path).name for path in dataset_of(mode).scene_paths())


@pytest.mark.parametrize(
    ('shapes', 'flags', 'reason', 'model'),
    [
        ('points', [], 'boxes, because 100% of the labels are points', 'GFL'),
        ('boxes', [], 'boxes, because 100% of the labels are upright boxes', 'GFL'),
        ('outlines', [], 'outlines, because 100% of the labels are not upright', 'MaskRCNN'),
        ('outlines', ['--task', 'boxes'], 'boxes, because --task says so', 'GFL'),
        ('rotated', [], 'rotated, because 100% of the labels are boxes', 'FasterRCNN')
        if HAS_MMROTATE
        else ('rotated', [], 'outlines, because the labels are rotated boxes, but', 'MaskRCNN'),
    ],
)
def test_the_task_follows_the_labels(tmp_path, capsys, shapes, flags, reason, model):
    write_plots(tmp_path, SHAPES[shapes])
    assert init(*flags) == 0 and f'Task {reason}' in said(capsys)
    assert Config.fromfile('c.py').model.type == model


@pytest.mark.skipif(HAS_MMROTATE, reason='mmrotate is installed')
def test_rotated_boxes_without_mmrotate_name_the_extra(tmp_path, capsys):
    write_plots(tmp_path, SHAPES['rotated'])
    assert init('--task', 'rotated') == 2 and '"rotated" extra' in said(capsys)


@pytest.mark.slow
@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize('large', [False, True])
@pytest.mark.parametrize('task', ['outlines', pytest.param('rotated', marks=needs_mmrotate)])
def test_each_task_trains_and_maps(tmp_path, task, large):
    shapes = [slanted(110, 110, 190, 60, 20)] if large else SHAPES[task]
    write_plots(tmp_path, shapes, side=224 if large else 96)
    assert init('--task', task) == 0 and mmext('browse', 'c.py', '-o', 'tiles.png') == 0
    assert Config.fromfile('c.py').model.backbone.num_stages == 3 + large
    few = ['model.test_cfg.rpn.max_per_img=40', 'model.test_cfg.rpn.nms_pre=200']
    train_briefly(*few, epochs=1)
    assert (
        mmext('test', 'c.py', 'work_dirs/c', '--picture', 'worst.png', '--cfg-options', *few) == 0
    )
    assert (
        mmext('predict', 'work_dirs/c', 'plots/0.tif', '-o', 'map.gpkg', '--score-thr', 0.05) == 0
    )
    info = pyogrio.read_info('map.gpkg')
    assert info['features'] and ('bearing' in info['fields']) == (task == 'rotated')


@needs_mmrotate
@pytest.mark.parametrize(
    'model',
    [
        'oriented_rcnn/oriented-rcnn-le90_r50_fpn_1x_dota.py',
        'rotated_retinanet/rotated-retinanet-rbox-le90_r50_fpn_1x_dota.py',
    ],
)
def test_a_model_of_mmrotate_is_fitted_to_the_project(tmp_path, model):
    """init itself tries a loss and a prediction."""
    write_plots(tmp_path, SHAPES['rotated'][:2], side=64)
    assert init('--model', f'mmrotate::{model}') == 0
    assert dataset_of('train')[0]['data_samples'].gt_instances.bboxes.tensor.shape[1] == 5


@needs_mmrotate
@pytest.mark.parametrize(('latitude', 'ratio'), [(60, 2), (17, 1)])
def test_oblong_pixels_are_made_square_for_rotated_boxes(tmp_path, latitude, ratio):
    for n in range(5):
        place = dict(crs='EPSG:4326', transform=Affine(1e-5, 0, 10 + n / 100, 0, -1e-5, latitude))
        write_scene(tmp_path / f'plots/{n}.tif', 96, 96, **place)
        write_labels(tmp_path / f'plots/{n}.json', SHAPES['rotated'], **place)
    assert init('--task', 'rotated') == 0
    grid = dataset_of('train').readers[0].scene.grid
    assert grid.height / grid.width == pytest.approx(ratio, abs=0.05)


def test_the_fields_that_could_be_the_class_are_listed_and_few_labels_are_named(tmp_path, capsys):
    write_plots(tmp_path, SHAPES['points'][:10], ['oak'] * 7 + ['elm'] * 2 + [None])
    for n, path in enumerate(sorted(tmp_path.glob('plots/*.json'))):
        content = json.loads(path.read_text())
        for row, feature in enumerate(content['features']):
            feature['properties'].update(number=10 * n + row, height=row % 2 + 0.5)
        path.write_text(json.dumps(content))
    assert init() == 0
    text = said(capsys)
    assert "as --label-field: 'kind' has oak (35), elm (10), 5 blank. " in text
    assert (
        '40 objects are few to learn from' in text
        and 'rests on 10, so it may be off by 0.3' in text
    )


def test_a_validation_set_is_kept_out_of_training_with_all_that_shows_its_ground(tmp_path, capsys):
    write_plots(tmp_path, SHAPES['points'])
    place = dict(transform=TRANSFORM * Affine.translation(40, 0))
    write_scene(tmp_path / 'mine/v.tif', 96, 96, **place)
    write_labels(tmp_path / 'mine/v.json', SHAPES['points'][:7], **place)
    assert init('--val', 'mine', 'plots/4.tif') == 0
    text = said(capsys)
    assert (
        '75 objects to train on, 32 to validate on' in text and '0.tif shows the ground of' in text
    )
    assert files_of('train') == ['1.tif', '2.tif', '3.tif'] and files_of('val') == [
        '4.tif',
        'v.tif',
    ]
    assert init('--force', '--val', 'plots') == 2 and 'none is left to train on' in said(capsys)
    assert init('--force', '--val', 'mine', scenes=['plots/0.tif']) == 2
    assert 'leave out --val, for a split by ground' in said(capsys)


def write_photos(folder, names, seed=0):
    folder.mkdir(parents=True)
    for name in names:
        rng = np.random.default_rng([seed, *name.partition('.')[0].encode()])
        pixels = rng.integers(0, 255, (8, 8, 3), np.uint8).repeat(8, 0).repeat(8, 1)
        Image.fromarray(pixels).save(folder / f'{name}.jpg')


@pytest.mark.parametrize('layout', ['ultralytics', 'lists', 'roboflow', 'roboflow coco'])
def test_a_dataset_is_taken_whole(tmp_path, layout):
    root, given = tmp_path / 'my data', 'my data'
    counts = dict(train=24, valid=2, test=1)
    for part, count in counts.items():
        names = [f'{part}{n}_jpg.rf.{n:032x}' for n in range(count)]
        names += [f'valid0_jpg.rf.{"a" * 32}'] * (part == 'train')  # An augmented copy.
        images, labels = (
            root / (f'{part}/{kind}' if layout == 'roboflow' else f'{kind}/{part}')
            for kind in ('images', 'labels')
        )
        if layout == 'roboflow coco':
            write_photos(root / part, names)
            boxes = [dict(image_id=n + 1, bbox=[8, 8, 16, 16]) for n in range(len(names))]
            write_coco(root / part / '_annotations.coco.json', [f'{n}.jpg' for n in names], boxes)
            continue
        write_photos(images, names)
        labels.mkdir(parents=True)
        for name in names:
            (labels / f'{name}.txt').write_text('1 0.25 0.25 0.25 0.25\n')
        (root / f'{part}.txt').write_text(''.join(f'./images/{part}/{n}.jpg\n' for n in names))
    if layout == 'roboflow':
        text = 'train: ../train/images\nval: ../valid/images\ntest: ../test/images\nnames: [zebra, tree]'
        (root / 'data.yaml').write_text(text)
    elif layout != 'roboflow coco':
        entry = '{}.txt' if layout == 'lists' else 'images/{}'
        parts = ''.join(
            f'{k}: {entry.format(p)}\n'
            for k, p in zip(('train', 'val', 'test'), counts, strict=True)
        )
        (given := root / 'herd.yaml').write_text(
            f'path: C:/Users/me/herd\n{parts}names:\n  0: zebra\n  1: tree'
        )
    assert init(scenes=[given], labels=None) == 0
    for mode, count in zip(('train', 'val', 'test'), counts.values(), strict=True):
        dataset = dataset_of(mode)
        (instance,) = dataset.get_data_info(0)['instances']
        assert len(dataset) == count and instance['bbox'] == [8, 8, 24, 24]
        assert dataset.metainfo['classes'][instance['bbox_label']] == 'tree'


@pytest.mark.parametrize(
    ('text', 'message'),
    [
        ('names: [a]', "has no 'train'"),
        ('train: elsewhere', 'train: elsewhere, which is not there'),
        ('train: plots\nkpt_shape: [17, 3]', 'is for keypoints'),
        ('train: [', 'is not valid YAML'),
    ],
)
def test_a_description_that_cannot_be_followed_is_refused(tmp_path, capsys, text, message):
    Path('data.yaml').write_text(text)
    assert init(scenes=['data.yaml'], labels=None) == 2 and message in said(capsys)


@pytest.mark.parametrize('has_val', [False, True])
def test_parts_may_be_missing_or_unlabelled_and_repeat_their_names(tmp_path, capsys, has_val):
    for seed, part in enumerate(['train', 'test', *['valid'] * has_val]):
        write_photos(tmp_path / part / 'images', map(str, range(10)), seed)
        for n in range(0 if has_val and part == 'test' else 10):
            (tmp_path / part / 'labels').mkdir(exist_ok=True)
            (tmp_path / part / f'labels/{n}.txt').write_text('0 0.25 0.25 0.25 0.25')
    parts = 'train: ../train/images\nval: ../valid/images\ntest: ../test/images'
    Path('data.yaml').write_text(f'{parts}\nnames: [tree]\nroboflow: {{version: 1}}')
    assert init(scenes=['data.yaml'], labels=None) == 0
    assert ('test part has no labels' if has_val else 'no validation part') in said(capsys)
    assert len(dataset_of('train')) + len(dataset_of('val')) == 10 + 10 * has_val
    test = dataset_of('test')
    assert len(test) == 10 and ('valid' if has_val else 'test') == Path(test.tile(0).path).parts[-3]


def test_scenes_without_labels_are_refused(tmp_path, capsys):
    write_plots(tmp_path, [box(9, 9, 20, 20)])
    assert init(labels=None) == 2 and 'give --labels' in said(capsys)
