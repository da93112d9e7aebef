"""`mmext check --data`."""

import json
from pathlib import Path

import cv2
import numpy as np
import pytest
from mmengine.config import Config

from mmext.cli import main
from mmext.demo import write_demo
from tests.support.coco import write_album


def write_config(folder, train, val=None):
    loaders = dict(train_dataloader=dict(dataset=train), val_dataloader=val and dict(dataset=val))
    Config(dict(loaders, default_scope='mmdet')).dump(folder / 'job.py')
    return folder / 'job.py'


def check(capsys, config, status):
    assert main(['check', str(config), '--data', '--json']) == status
    answer = json.loads(capsys.readouterr().out)
    return answer['samples'], [(p['kind'], Path(p['file']).name) for p in answer['problems']]


def test_healthy_data(tmp_path, capsys):
    config = write_config(tmp_path, *[write_album(tmp_path)] * 2)
    assert main(['check', str(config), '--data']) == 0
    shown = capsys.readouterr()
    counts = f'{tmp_path}/labels.json has the labels common 24, rare 0. Left out: none.\n'
    assert shown.out == counts + 'Tried 24 samples. Problems: none.\n' and '24/24' in shown.err


@pytest.mark.parametrize(
    ('old', 'new', 'kinds'),
    [
        ('"area": 400, ', '', []),
        ('"iscrowd": 0', '"iscrowd": 1', ['labels']),
        ('"width": 48, ', '', ['unreadable']),
        ('"annotations"', '', ['unreadable']),
        ('[4, 4, 20, 20]', 'null', ['labels']),
    ],
)
def test_odd_annotations_give_an_answer(tmp_path, capsys, old, new, kinds):
    config, labels = write_config(tmp_path, write_album(tmp_path, 4)), tmp_path / 'labels.json'
    labels.write_text(labels.read_text().replace(old, new))
    assert [kind for kind, _ in check(capsys, config, int(bool(kinds)))[1]] == kinds


@pytest.mark.parametrize('ignore_empty', [False, True])
def test_each_kind_of_problem(tmp_path, capsys, ignore_empty):
    train, val = write_album(tmp_path / 'train'), write_album(tmp_path / 'val', 4)
    train['pipeline'][0]['ignore_empty'] = ignore_empty
    (tmp_path / 'train/10.jpg').write_bytes(b'')
    (tmp_path / 'val/3.jpg').unlink()
    cv2.imwrite(str(tmp_path / 'train/11.jpg'), np.zeros((48, 32, 3), np.uint8))
    labels = json.loads((tmp_path / 'train/labels.json').read_text())
    boxes = {13: [4, 4, 0, 9], 14: [40, 4, 20, 9], 16: [400, 4, 20, 9], 17: [-0.5, 0, 49, 32]}
    for number, box in boxes.items():
        labels['annotations'][number]['bbox'] = box
    (tmp_path / 'train/labels.json').write_text(json.dumps(labels))
    config = write_config(tmp_path, dict(type='RepeatDataset', times=3, dataset=train), val)
    assert check(capsys, config, status=1) == (
        28,
        [
            *(('unreadable', '10.jpg'), ('wrong_size', '11.jpg'), ('empty_box', '13.jpg')),
            *(('outlying_box', '14.jpg'), ('outlying_box', '16.jpg'), ('unreadable', '3.jpg')),
        ],
    )
    assert main(['check', str(config), '--data']) == 1
    assert '11.jpg: it has 32 x 48 pixels, and its labels give 48 x 32\n' in capsys.readouterr().out


def test_jpeg_that_is_cut_short_but_not_a_png_under_its_name(tmp_path, capsys):
    config = write_config(tmp_path, write_album(tmp_path))
    noise = np.random.default_rng(0).integers(0, 256, (32, 48, 3), np.uint8)
    (tmp_path / '1.jpg').write_bytes(cv2.imencode('.jpg', noise)[1].tobytes()[:-500])
    (tmp_path / '2.jpg').write_bytes(cv2.imencode('.png', noise)[1].tobytes())
    assert check(capsys, config, status=1)[1] == [('unreadable', '1.jpg')]


def test_scene_that_is_cut_short_is_listed_once(tmp_path, capsys, fresh_cache):
    config = write_demo(tmp_path)
    assert check(capsys, config, status=0)[0] > 100
    scene = tmp_path / 'data/val/val_0.tif'
    scene.write_bytes(scene.read_bytes()[: scene.stat().st_size // 2])
    assert check(capsys, config, status=1)[1] == [('unreadable', 'val_0.tif')]
