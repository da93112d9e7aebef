"""What the runner makes of a config, and the ways to launch it."""

import gc
import multiprocessing
import re
from pathlib import Path

import mmdet
import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, LOOPS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop

import mmext
from mmext.cli import main
from mmext.compat.classes import plain_class
from mmext.demo import write_demo
from mmext.dist.env import free_port
from tests.support.detectors import Paint, detector_config
from tests.support.forked import forked_output
from tests.support.mask_rcnn import STOCK_CONFIGS
from tests.support.ranks import python, run_ranks
from tests.support.runs import build, findings, log_text
from tests.support.toy import Jitter, toy_loader

from .jobs import EPOCHS, STEPS, job, resuming, train, with_validation
from .jobs import LOOPS as JOB_LOOPS

HOOKS = [name for name in mmext.registry.EXPORTS if name.endswith('Hook')]


def stock_and_ours(rank, work_dir, config):
    stock = {key: config[key] for key in config if key != 'runner_type'}
    return [train(rank, work_dir, each).state for each in (stock, config)]


@pytest.mark.parametrize('loop', JOB_LOOPS)
@pytest.mark.parametrize(
    ('ranks', 'loader'),
    [
        (1, {}),
        (1, dict(num_workers=1)),
        (2, dict(num_workers=1, persistent_workers=True)),
        (1, dict(sampler='TileSampler', batch_sampler='AspectRatioBatchSampler')),
    ],
)
def test_without_seed_steps_the_weights_are_the_stock_runners(tmp_path, loop, ranks, loader):
    config = job(
        JOB_LOOPS[loop] | (dict(max_iters=24 // ranks // 2 + 3) if loop == 'steps' else {}),
        toy_loader(**loader),
        resilience=dict(seed_steps=False),
        randomness=dict(seed=3),
        default_scope='mmdet',
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=5)),
    )
    for stock, ours in run_ranks(stock_and_ours, ranks, tmp_path, with_validation(config, 2)):
        assert stock == ours


@pytest.mark.parametrize(
    ('loop', 'resumable'),
    [
        (dict(by_epoch=True, max_epochs=1), 'ResumableEpochBasedTrainLoop'),
        (dict(by_epoch=False, max_iters=1), 'ResumableIterBasedTrainLoop'),
        (dict(type=EpochBasedTrainLoop, max_epochs=1), 'ResumableEpochBasedTrainLoop'),
        (dict(type='mmengine.IterBasedTrainLoop', max_iters=1), 'ResumableIterBasedTrainLoop'),
        (dict(EPOCHS, _scope_='mmdet'), 'ResumableEpochBasedTrainLoop'),
    ],
)
def test_stock_loop_becomes_the_resumable_one(tmp_path, loop, resumable):
    assert plain_class(build(tmp_path, job(loop)).train_loop) is getattr(mmext, resumable)


def test_hooks_that_the_config_lacks_are_added(tmp_path):
    own = [dict(type='GPUMemoryHook', interval=7)]
    runner = build(tmp_path, job(EPOCHS, custom_hooks=own, resilience={}))
    runner.train()
    ours = {type(hook).__name__: hook for hook in runner.hooks if type(hook).__name__ in HOOKS}
    assert sorted(type(hook).__name__ for hook in runner.hooks if hook in ours.values()) == sorted(
        HOOKS
    )
    assert ours['GPUMemoryHook'].interval == 7 and findings(tmp_path) == []
    assert 'failed and is off' not in log_text(tmp_path) and 'run_iter' not in vars(
        runner.train_loop
    )
    assert not {type(hook).__name__ for hook in build(tmp_path, job(EPOCHS)).hooks} & set(HOOKS)


@LOOPS.register_module(force=True)
class OwnLoop(EpochBasedTrainLoop):
    pass


def test_loop_of_the_users_own_runs_as_it_is(tmp_path):
    assert len(train(0, tmp_path, job(EPOCHS | dict(type='OwnLoop'))).batches) == 36
    assert 'OwnLoop runs as it is, without seeded steps, an exact resume' in log_text(tmp_path)


@DATASETS.register_module(force=True)
class Stream(torch.utils.data.IterableDataset):
    def __len__(self):
        return 60

    def __iter__(self):
        return (Jitter()(dict(number=number)) for number in range(60))


def test_iterable_dataset_keeps_the_stock_loop(tmp_path):
    loader = dict(batch_size=2, num_workers=0, sampler=None, dataset=dict(type='Stream'))
    runner = build(tmp_path, job(STEPS, loader))
    runner.train()
    assert type(runner.train_loop) is IterBasedTrainLoop and runner.iter == 20
    assert 'has no batches of indices' in log_text(tmp_path)


@pytest.mark.parametrize(
    ('options', 'message'),
    [
        (dict(seed_step=False), r"resilience=.*seed_step.* keys among .*'seed_steps', 'hooks'"),
        (dict(checkpoint_minutes=0), 'resilience.checkpoint_minutes=0 must be a number above 0'),
        (dict(on_non_finite='zero'), "on_non_finite='zero' must be 'skip' or 'raise'"),
        (dict(on_oom=True), "on_oom=True must be 'retry' or 'raise'"),
        (dict(max_skipped_steps=0), 'max_skipped_steps=0 must be a whole number, 1 or more'),
        (dict(max_bad_samples=0.01), "max_bad_samples=0.01 must be a share such as '1%'"),
        (dict(max_bad_samples='120%'), "max_bad_samples='120%' must be a share"),
        (dict(hooks='no'), "resilience.hooks='no' must be True or False"),
        (True, 'resilience=True must be a dict'),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        build(tmp_path, job(EPOCHS, resilience=options))


def test_transforms_that_keep_state_are_named_once(tmp_path):
    mosaic = dict(type='CachedMosaic', img_scale=(32, 32), max_cached_images=4)
    steps = [dict(type='LoadAnnotations'), dict(type='RandomChoice', transforms=[[mosaic]])]
    config = detector_config((6, 6), runner_type='ResilientRunner')
    for source in config['train_dataloader']['dataset']['datasets']:
        source['pipeline'] = [Paint(), *steps, dict(type='PackDetInputs')]
    build(tmp_path, config).train()
    assert log_text(tmp_path).count('CachedMosaic in the pipeline') == 1


def test_epoch_loop_under_the_stock_runner_resumes_the_order(tmp_path):
    config = job(EPOCHS | dict(type='ResumableEpochBasedTrainLoop'))
    del config['runner_type']
    whole = train(0, tmp_path, config)
    rest = train(0, tmp_path / 'again', resuming(config, tmp_path / 'iter_17.pth'))
    assert rest.batches == whole.batches[17:]
    assert 'Random transforms and layers will differ' in log_text(tmp_path / 'again')


@pytest.mark.slow
@pytest.mark.stack
def test_mmengine_alone_is_enough(tmp_path):
    code = f"""
import sys
sys.modules.update(dict.fromkeys(['mmdet', 'mmcv', 'rasterio', 'shapely', 'pyogrio', 'pyproj']))
from tests.engine.jobs import EPOCHS, job, resuming, train
folder, config = {str(tmp_path)!r}, job(EPOCHS, resilience={{}})
whole = train(0, folder, config)
print(train(0, folder, resuming(config, folder + '/iter_17.pth')).state == whole.state)
"""
    output = python(code)
    assert output.endswith('True\n') and 'failed and is off' not in output


SHORT = [f'train_dataloader.dataset.datasets.{n}.indices=12' for n in (0, 1)]
SHORT += ['val_dataloader.dataset.indices=2']


@pytest.mark.slow
def test_mmdets_own_tool_on_two_cpu_ranks(tmp_path):
    tool = Path(mmdet.__file__).parent / '.mim/tools/train.py'
    output = forked_output(
        *('-m', 'torch.distributed.run', '--nproc_per_node=2'),
        *(f'--master_port={free_port()}', tool, write_demo(tmp_path, epochs=1)),
        *('--launcher', 'pytorch', '--work-dir', tmp_path, '--cfg-options', *SHORT),
    )
    checkpoint = torch.load(tmp_path / 'epoch_1.pth', weights_only=False)
    assert 'bbox_mAP' in output and len(checkpoint['mmext']['ranks']) == 2


def train_rtmdet(rank, folder, loop):
    model = Config.fromfile(STOCK_CONFIGS / 'rtmdet/rtmdet_tiny_8xb32-300e_coco.py').model.to_dict()
    model['backbone']['init_cfg'] = None
    config = detector_config((4, 4), model=model, runner_type='ResilientRunner', train_cfg=loop)
    for source in config['train_dataloader']['dataset']['datasets']:
        source['sides'] = (64, 64)
    runner = build(folder, config | dict(log_processor=dict(by_epoch=loop['by_epoch'])))
    runner.train()
    return runner.iter


@pytest.mark.parametrize(
    'loop', [dict(by_epoch=True, max_epochs=2), dict(by_epoch=False, max_iters=2)]
)
def test_rtmdet_trains_on_two_cpu_ranks_and_the_log_says_how(tmp_path, loop):
    assert run_ranks(train_rtmdet, 2, tmp_path, loop) == [2, 2] and findings(tmp_path) == []
    (line,) = (line for line in log_text(tmp_path).splitlines() if 'SyncBN needs' in line)
    assert re.search(r'CPU ranks \d\d of its layers are plain BatchNorm', line)


@pytest.mark.slow
def test_any_runner_type_keeps_the_default_scope(tmp_path, fresh_cache, capsys):
    words = ['train', str(write_demo(tmp_path, epochs=1)), '--work-dir', str(tmp_path)]
    assert main([*words, '--cfg-options', *SHORT, 'runner_type=Runner']) == 0
    assert 'mmext' not in torch.load(tmp_path / 'epoch_1.pth', weights_only=False)
    assert main([*words, '--cfg-options', 'runner_type=ResilientRuner']) == 2
    assert "runner_type='ResilientRuner' is not a registered runner" in capsys.readouterr().err


def collect_in_a_fork(rank, folder):
    gc.disable()
    for name in ('first', 'second'):
        train(rank, folder / name, job(EPOCHS))
    child = multiprocessing.get_context('fork').Process(target=gc.collect)
    child.start()
    child.join(20)
    child.kill()
    return child.exitcode


def test_a_later_worker_can_collect_what_a_run_has_left(tmp_path):
    """A process group among the garbage would crash or hang it."""
    assert run_ranks(collect_in_a_fork, 2, tmp_path) == [0, 0]
