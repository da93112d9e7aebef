"""Tiles and their masks under mmseg's own models, transforms and tools."""

import pickle
import sys

import cv2
import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, init_default_scope

import mmext
from mmext.cli import main
from tests.support.cover import SEG_PIPELINE, seg_config, seg_dataset, write_cover
from tests.support.ranks import python
from tests.support.runs import On, build
from tests.support.scenes import cut, write_scene

LOAD, MASK, PACK = SEG_PIPELINE
RESILIENT = dict(runner_type='ResilientRunner', resume=True, resilience=dict(hooks=False))


def tiles(root, **options):
    init_default_scope('mmseg')
    return DATASETS.build(seg_dataset(root, **options))


def test_a_sample_has_the_mask_of_its_window_also_in_a_spawned_worker(tmp_path):
    classes = write_cover(tmp_path, piece=50)
    dataset = tiles(tmp_path, random_windows=True)
    dataset[0]
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        for sample in (copy[index]['data_samples'] for index in range(len(copy))):
            np.testing.assert_array_equal(sample.gt_sem_seg.data[0], cut(classes, sample.window))


@pytest.mark.parametrize('count', [1, 3, 6])
@pytest.mark.parametrize(
    'transform',
    [
        dict(type='RandomTranspose', prob=1),
        dict(type='RandomFlip', prob=1.0, direction='diagonal'),
        dict(type='RandomRotate', prob=1, degree=(90, 90)),
        dict(type='RandomCrop', crop_size=(32, 32), cat_max_ratio=0.9),
        dict(type='RandomCutOut', prob=1, n_holes=2, cutout_shape=(8, 8), seg_fill_in=255),
        dict(type='Resize', scale_factor=2.0, interpolation='nearest'),
    ],
    ids=lambda transform: transform['type'],
)
def test_image_and_mask_move_together_with_any_bands(tmp_path, count, transform):
    classes = write_cover(tmp_path, 64, 64)
    write_scene(tmp_path / 'scenes/0_0.tif', pixels=np.dstack([classes + 1] * count))
    packed = tiles(tmp_path, pipeline=[LOAD, MASK, transform, PACK])[0]
    mask = packed['data_samples'].gt_sem_seg.data[0]
    assert len(packed['inputs']) == count and not np.array_equal(mask, classes)
    assert (packed['inputs'] == mask + 1)[:, mask != 255].all()


def test_colours_change_in_every_band(tmp_path):
    write_cover(tmp_path, 64, 64, count=5)
    plain = tiles(tmp_path)[0]['inputs']
    distorted = tiles(tmp_path, pipeline=[LOAD, MASK, dict(type='PhotoMetricDistortion'), PACK])
    np.random.seed(0)
    images = torch.stack([distorted[0]['inputs'] for _ in range(6)])
    assert (images != plain).flatten(2).any(2).any(0).tolist() == [True] * 5


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(pipeline=[dict(type='LoadImageFromFile'), MASK, PACK]), 'LoadRasterTile'),
        (dict(pipeline=[LOAD, dict(MASK, reduce_zero_label=True), PACK]), 'class_map={0: None}'),
        (dict(metainfo=dict(classes=('a', 'b'), values=(10,))), 'one for each class'),
        (dict(seg_map_suffix='.png'), "CachedRasterSegDataset has no option .'seg_map_suffix'"),
    ],
)
def test_what_would_mislead_is_refused(tmp_path, options, message):
    write_cover(tmp_path)
    with pytest.raises(ValueError, match=message):
        tiles(tmp_path, **options)[0]


def test_a_head_with_other_classes_is_refused(tmp_path):
    write_cover(tmp_path)
    config = seg_config(tmp_path)
    config['model']['decode_head']['num_classes'] = 19
    with pytest.raises(ValueError, match='decode_head has num_classes=19'):
        build(tmp_path / 'run', config).train()


@pytest.mark.parametrize(('count', 'runner'), [(3, {}), (5, RESILIENT)])
def test_it_learns_on_any_bands_and_on_scenes_of_odd_sizes(tmp_path, count, runner):
    write_cover(tmp_path, 171, 133, piece=100, count=count)
    runner = build(tmp_path / 'run', seg_config(tmp_path, count, mosaic=False) | runner)
    runner.train()
    assert runner.val()['mIoU'] > 85


def test_mmsegs_hook_draws_tiles_and_not_their_scene(tmp_path):
    write_cover(tmp_path)
    config = seg_config(tmp_path, epochs=1)
    config['default_hooks']['visualization'] = dict(
        type='SegVisualizationHook', draw=True, interval=1
    )
    config['visualizer'] = dict(
        type='SegLocalVisualizer', vis_backends=[dict(type='LocalVisBackend')]
    )
    build(tmp_path / 'run', config).train()
    pictures = list(tmp_path.glob('run/*/vis_data/vis_image/*.png'))
    assert len(pictures) > 3 and {cv2.imread(str(path)).shape for path in pictures} == {
        (64, 128, 3)
    }


def test_a_stopped_job_ends_with_the_same_weights(tmp_path):
    write_cover(tmp_path, piece=64)
    config = seg_config(tmp_path, epochs=2, random_windows=True) | RESILIENT

    def stop(runner, **_):
        if runner.iter == 7:
            raise RuntimeError('stopped')

    whole = build(tmp_path / 'whole', config).train().state_dict()
    with pytest.raises(RuntimeError, match='stopped'):
        build(tmp_path / 'run', config, [On(before_train_iter=stop)]).train()
    steps = []
    note = On(before_train_iter=lambda runner, **_: steps.append(runner.iter))
    resumed = build(tmp_path / 'run', config, [note]).train().state_dict()
    assert steps[0] == 7
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_dice_counts_a_rare_class_as_much_as_a_common_one_and_skips_ignored_pixels():
    labels = torch.zeros(1, 100, 100, dtype=torch.long)
    labels[0, 0, :5], labels[0, 50:] = 1, 255
    right = 50.0 * torch.stack([labels == 0, labels == 1, labels == 255], dim=1)
    common = 50.0 * torch.stack([labels >= 0, labels < 0, labels < 0], dim=1)
    loss = mmext.BalancedDiceLoss()
    assert loss(right, labels) == pytest.approx(0, abs=1e-6)
    assert loss(common, labels) == pytest.approx(0.5, abs=1e-3)
    assert loss(right[:, 1:2] - 25, labels) == pytest.approx(0, abs=1e-6)
    assert loss(common, torch.full_like(labels, 255)) == 0


@pytest.mark.slow
@pytest.mark.stack
def test_the_commands_need_no_mmdet(tmp_path):
    write_cover(tmp_path, piece=64)
    Config(seg_config(tmp_path) | RESILIENT).dump('c.py')
    commands = [
        'browse c.py',
        'check c.py --gpu-memory 8GiB',
        'check c.py --data',
        'train c.py',
        'test c.py run/epoch_3.pth --picture worst.png --out all.pkl',
        'test c.py run/epoch_3.pth --tta',
    ]
    code = f"""
import os, sys
sys.modules['mmdet'] = None
os.chdir({str(tmp_path)!r})
from mmext.cli import main
print([main(command.split()) for command in {commands}])
"""
    said = python(code)
    assert said.endswith(f'{[0] * len(commands)}\n') and 'The job fits' in said
    scores = [
        float(line.split('mIoU: ')[1].split()[0]) for line in said.splitlines() if 'mIoU: ' in line
    ]
    assert len(scores) == 3 and scores[0] == scores[1] != scores[2] > 85
    assert all((tmp_path / name).stat().st_size for name in ('browse.png', 'worst.png', 'all.pkl'))


@pytest.mark.parametrize('command', ['train c.py', 'init scenes --labels cover.tif -o new.py'])
def test_without_mmseg_one_line_says_what_to_install(tmp_path, monkeypatch, capsys, command):
    write_cover(tmp_path)
    Config(seg_config(tmp_path)).dump('c.py')
    monkeypatch.setitem(sys.modules, 'mmseg', None)
    assert main(command.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert 'needs mmseg: pip install mmsegmentation ftfy regex' in line
