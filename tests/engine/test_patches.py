"""ResilientRunner overrides what it needs, and leaves the classes of other packages as they are."""

import copy
import pickle
import sys
from functools import wraps
from itertools import count
from pathlib import Path

import pytest
import torch
from mmengine.model import MMDistributedDataParallel
from mmengine.optim import ConstantLR, OptimWrapper
from mmengine.registry import LOOPS
from mmengine.runner import EpochBasedTrainLoop, ValLoop
from shapely import box

import mmext
from tests.support.detectors import detector_config
from tests.support.ranks import run_ranks
from tests.support.runs import On, PlainNet, build, findings, plain_config, read_records
from tests.support.scenes import write_labels, write_scene
from tests.support.tile_runs import tile_config

PACKAGE = str(Path(mmext.__file__).parent)
OTHERS = ('torch', 'mmengine', 'mmcv', 'mmdet', 'rasterio')


def is_ours(value):
    value = value.fget if isinstance(value, property) else value
    is_function = type(value).__name__ == 'function'
    return is_function and value.__code__.co_filename.startswith(PACKAGE)


def replaced(runner):
    """The methods and functions of other packages, and of the run's objects, that are mmext's now."""
    modules = [m for name, m in list(sys.modules.items()) if m and name.split('.')[0] in OTHERS]
    classes = {c for m in modules for c in list(vars(m).values()) if issubclass(type(c), type)}
    foreign = [c for c in classes if not str(c.__module__).startswith('mmext')]
    loops = [runner.train_loop, runner.val_loop]
    objects = [runner, *loops, *runner.model.modules(), runner.optim_wrapper]
    objects += [hook for hook in runner.hooks if not isinstance(hook, On)]
    objects += [runner.visualizer, runner.val_evaluator, *(loop.dataloader for loop in loops)]
    found = {
        f'{owner.__name__}.{name}'
        for owner in (*modules, *foreign)
        for name, value in list(vars(owner).items())
        if is_ours(value) and owner.__name__ != 'mmcv._ext'
    }
    return found | {
        f'{type(owner).__name__}.{name}'
        for owner in objects
        for name, value in vars(owner).items()
        if callable(value)
        and hasattr(getattr(type(owner), name, None), '__code__')
        # A scheduler counts the optimizer's steps so.
        and not hasattr(value, '_with_counter')
    }


def replaced_in_steps(rank, work_dir, config):
    found = set()
    look = lambda runner, batch_idx, **_: batch_idx or found.update(replaced(runner))  # noqa: E731
    build(work_dir, config, [On(after_train_iter=look, after_val_iter=look)]).train()
    return {name for name in found if not name.startswith('ProcessGroup.')}


@pytest.mark.parametrize('runner_type', ['ResilientRunner', None])
def test_what_a_run_on_tiles_of_four_bands_replaces(tmp_path, runner_type):
    write_scene(tmp_path / 'a.tif', 128, 128, count=4, photometric='minisblack')
    write_labels(tmp_path / 'a.json', [box(10, 10, 40, 40)])
    config = tile_config(
        tmp_path, dict(ann_file='a.json'), train_cfg=dict(by_epoch=True, max_epochs=1)
    )
    config['model']['data_preprocessor'] = dict(type='BandPreprocessor', channels=4)
    config['train_dataloader'] = dict(
        config['train_dataloader'],
        sampler=dict(type='TileSampler'),
        batch_sampler=detector_config()['train_dataloader']['batch_sampler'] | dict(num_datasets=1),
    )
    config |= (
        dict(runner_type=runner_type)
        if runner_type
        else dict(custom_hooks=[dict(type='PhaseTimerHook')])
    )
    for found in run_ranks(replaced_in_steps, 2, tmp_path / 'run', config):
        if runner_type:
            assert found == {'Config.pretty_text', 'BaseModel.parse_losses'}
        else:
            assert {
                'RuntimeInfoHook.before_run',
                'EpochBasedTrainLoop.run_iter',
                'ATSS.val_step',
            } <= found


def copied(rank, work_dir):
    kinds = []

    def look(runner, **_):
        twins = copy.deepcopy(runner.model), pickle.loads(pickle.dumps(runner.model))
        kinds.extend((type(twin), 'forward_record' in vars(twin)) for twin in twins)

    config = plain_config([], size=4, runner_type='ResilientRunner')
    build(work_dir, config, [On(after_train=look)]).train()
    return kinds == [(MMDistributedDataParallel, False)] * 2


def test_a_copy_of_the_model_has_nothing_of_mmext(tmp_path):
    assert run_ranks(copied, 2, tmp_path) == [True, True]


@LOOPS.register_module(force=True)
class OwnTrainSteps(mmext.ResumableEpochBasedTrainLoop):
    """As a user writes one, without ``super()``."""

    def run_iter(self, idx, data_batch):
        if idx == 2:
            data_batch['inputs'][0] *= torch.nan
        self.runner.model.train_step(data_batch, self.runner.optim_wrapper)
        self._iter += 1


@LOOPS.register_module(force=True)
class OwnValSteps(ValLoop):
    @torch.no_grad()
    def run_iter(self, idx, data_batch):
        self.evaluator.process(self.runner.model.val_step(data_batch), data_batch)


def test_a_users_own_steps_are_guarded_too(tmp_path):
    loops = dict(
        train_cfg=dict(type='OwnTrainSteps', max_epochs=1), val_cfg=dict(type='OwnValSteps')
    )
    runner = build(tmp_path, plain_config([], runner_type='ResilientRunner', **loops))
    passes = count()

    def fail_once_in_each_mode(*_):
        if next(passes) in (1, 5):
            raise torch.cuda.OutOfMemoryError('CUDA out of memory.')

    runner.model.register_forward_pre_hook(fail_once_in_each_mode)
    assert all(parameter.isfinite().all() for parameter in runner.train().parameters())
    kinds = [finding['kind'] for finding in findings(tmp_path)]
    assert kinds == ['oom_recovered', 'non_finite', 'oom_recovered']
    assert runner.message_hub.get_scalar('val/count/samples').current() == 4


def test_a_bad_step_is_skipped_with_a_schedule_that_the_user_has_built(tmp_path):
    model = PlainNet()
    wrapper = OptimWrapper(torch.optim.SGD(model.parameters(), 0.1, weight_decay=0.5))
    config, before = plain_config([], size=2), copy.deepcopy(model.state_dict())
    spoil = On(
        before_train_iter=lambda _, data_batch, **__: data_batch['inputs'][0].fill_(torch.nan)
    )
    model.init_weights = lambda: None
    mmext.ResilientRunner(
        model,
        str(tmp_path),
        config['train_dataloader'],
        train_cfg=config['train_cfg'],
        optim_wrapper=wrapper,
        param_scheduler=[ConstantLR(wrapper, by_epoch=False)],
        custom_hooks=[spoil],
    ).train()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_users_patch_of_the_stock_steps_is_called(tmp_path, monkeypatch):
    calls = []

    def counting(run_iter):
        return wraps(run_iter)(lambda loop, *step: calls.append(1) or run_iter(loop, *step))

    for loop in (EpochBasedTrainLoop, ValLoop):
        monkeypatch.setattr(loop, 'run_iter', counting(loop.run_iter))
    build(tmp_path, plain_config([], runner_type='ResilientRunner')).train()
    assert len(calls) == 4 + 2


def test_the_hooks_go_on_after_a_validation_that_a_hook_has_asked_for(tmp_path):
    hooks = [dict(type='GPUMemoryHook', interval=1)]
    validate = On(after_train_epoch=lambda runner: runner.val())
    config = plain_config(hooks, epochs=2, runner_type='ResilientRunner')
    build(tmp_path, config, [validate]).train()
    records = read_records(tmp_path, 'gpu_memory')[0]
    assert [one['step'] for one in records if one['mode'] == 'train'] == list(range(1, 9))
