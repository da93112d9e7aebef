import json

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from mmext.check.dry_run import DryRun, count_step
from mmext.check.forecast import Forecast, Load
from mmext.check.verdict import check_job
from mmext.check.worst_batch import find_worst_batch
from mmext.cli import main
from mmext.core.sizes import GIB, MIB
from tests.support.coco import stock_config, write_coco
from tests.support.detectors import detector_config
from tests.support.mask_rcnn import STOCK_CONFIGS


def test_counter_follows_allocations_views_and_frees():
    model = torch.nn.Linear(1000, 1000)

    def step():
        first = torch.empty(1000, dtype=torch.uint8)
        views = [first[:10], first.view(10, 100), model.weight.t()]
        second = torch.empty(500, dtype=torch.uint8)
        del first, views
        return second, torch.empty(700, dtype=torch.uint8)

    assert count_step(model, [], step) == dict(input=1500)


def test_forecast_finds_a_peak_that_small_sizes_hide():
    def measure(load):
        pixels = load.batch * load.shape[0] * load.shape[1]
        return dict(
            optimizer=10**9,
            backbone=100 * pixels,
            masks=load.batch * load.original[0] * load.original[1],
        )

    target = Load(4, (4000, 3000), (4000, 3000))
    forecast = Forecast(measure, target, pastes_masks=True)
    assert forecast(target) == pytest.approx(4.8e9)
    assert forecast(Load(1, (100, 100), (100, 100))) == pytest.approx(1e9)
    assert forecast(Load(1, (100, 100), (10**5, 10**5))) == pytest.approx(1e10)


@pytest.mark.slow
@pytest.mark.stack
def test_forecast_is_near_the_count_at_full_size():
    config = Config(detector_config(loader=dict(batch_size=3)))
    for source in config.train_dataloader.dataset.datasets:
        source.update(sides=(800, 800), boxes=40)
    verdict = check_job(config, gpu_memory=GIB + 480 * MIB)

    rehearsal = DryRun(config)
    batch = next(iter(Runner.build_dataloader(config.train_dataloader, seed=0)))
    resident = verdict.parts['parameters'] + verdict.parts['optimizer']

    def counted(size):
        part = {key: values[:size] for key, values in batch.items()}
        return resident + max(rehearsal.measure(part, training=True).values())

    assert verdict.peak_tensor_bytes == pytest.approx(counted(3), rel=0.03)
    # The rest is for the CUDA context, and a fifth more than was counted.
    assert counted(verdict.max_batch_size) <= 400 * MIB < counted(verdict.max_batch_size + 1)
    assert sum(verdict.parts.values()) == verdict.peak_tensor_bytes
    assert verdict.steps_per_epoch == 16


def test_worst_batch_is_found_by_source_and_after_the_pipeline():
    config = detector_config(loader=dict(batch_size=[2, 30]))
    first, second = config['train_dataloader']['dataset']['datasets']
    first.update(sides=(60, 100), boxes=7)
    second.update(portrait=[False] * 200, sides=(20, 40))
    init_default_scope('mmdet')
    worst = find_worst_batch(Runner.build_dataloader(config['train_dataloader'], seed=0), 32)
    assert (worst.load[:2], worst.boxes) == ((30, (32, 64)), 1)
    config['train_dataloader']['batch_size'] = 2
    worst = find_worst_batch(Runner.build_dataloader(config['train_dataloader'], seed=0), 32)
    assert (worst.load[:2], worst.boxes) == ((2, (128, 128)), 7)


def small_retinanet(root, scale):
    config = stock_config('retinanet/retinanet_r18_fpn_1x_coco.py', root, scale)
    config.model.backbone.update(base_channels=8, stem_channels=8)
    config.model.neck.update(in_channels=[8, 16, 32, 64], out_channels=16)
    config.model.bbox_head.update(in_channels=16, feat_channels=16, stacked_convs=1, num_classes=4)
    config.model.test_cfg.nms_pre = 50
    config.dump(root / 'config.py')
    return ['check', str(root / 'config.py'), '--gpu-memory', '2GiB']


@pytest.mark.slow
def test_without_the_resize_no_number_of_gpus_helps(tmp_path, capsys):
    write_coco(tmp_path, 4000, 3000)
    command = small_retinanet(tmp_path, scale=None)
    for world_size, steps in ((1, 32), (8, 4), (16, 2)):
        assert main([*command, '--world-size', str(world_size)]) == 1
        output = capsys.readouterr().out
        assert "won't fit" in output and '4000 x 3008 px' in output
        assert 'More GPUs will not help' in output
        assert ['steps', 'an', 'epoch', str(steps)] in map(str.split, output.splitlines())

    command = small_retinanet(tmp_path, scale=(1333, 800))
    assert main(command) == 0
    assert 'The job fits in 2.0 GiB' in capsys.readouterr().out
    assert main([*command, '--json']) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer['fits'] and answer['max_batch_size'] >= 2 and answer['steps_per_epoch'] == 32
    assert 0 < answer['peak_tensor_bytes'] < 512 * MIB


@pytest.mark.parametrize(('ranks', 'outside'), [(1, GIB), (2, 1.5 * GIB)])
def test_the_verdict_keeps_room_for_what_is_not_counted(ranks, outside):
    config = Config(detector_config(loader=dict(batch_size=3)))
    first = check_job(config, ranks)
    assert first.needed_bytes == pytest.approx(1.2 * first.peak_tensor_bytes + outside, abs=1)
    short, enough = (check_job(config, ranks, first.needed_bytes + more) for more in (-99, 99))
    assert (short.fits, short.max_batch_size, enough.fits, enough.max_batch_size) == (0, 2, 1, 3)
    assert 'batch_size=2' in short.advice[0]


def test_gpu_memory_needs_a_unit(capsys):
    assert main(['check', 'any.py', '--gpu-memory', '16']) == 2
    assert 'add a unit' in capsys.readouterr().err


@pytest.mark.parametrize(
    ('name', 'side'),
    [
        ('yolox/yolox_nano_8xb8-300e_coco.py', 640),
        ('ssd/ssdlite_mobilenetv2-scratch_8xb24-600e_coco.py', 128),
    ],
)
def test_stock_models_with_a_batch_resize_or_batch_norm_on_one_pixel(tmp_path, name, side):
    write_coco(tmp_path, 128, 128, images=4)
    config = stock_config('retinanet/retinanet_r18_fpn_1x_coco.py', tmp_path)
    config.val_dataloader = None
    config.model = Config.fromfile(STOCK_CONFIGS / name).model
    assert check_job(config).worst_batches['train']['shape'] == [2, 3, side, side]
