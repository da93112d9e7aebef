"""Each test meets a message about training, does what it says, and goes on with the job."""

import re
from contextlib import nullcontext

import pytest
import torch
from mmengine.config import Config
from mmengine.registry import DATASETS, RUNNERS

from mmext.core.errors import DeliberateError
from tests.support.families import family_job
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.toy import Numbered, toy_loader

from .jobs import (
    EPOCHS,
    STEPS,
    edited,
    job,
    outcomes,
    saving,
    stopped_after,
    train,
    with_validation,
)
from .varied import MixedOnCpu

RESUME = dict(resume=True, randomness=dict(seed=1))


@pytest.mark.parametrize(
    'edit',
    [{'optim_wrapper.optimizer.lr': 1e-4}, {'optim_wrapper.clip_grad': dict(max_norm=1e-3)}],
    ids=['lower the rate', 'clip'],
)
def test_divergence(tmp_path, edit):
    """Its rate is harmless during the warm-up, and far too high after it."""
    warm_up = dict(type='ConstantLR', factor=1e-4, by_epoch=False, end=13)
    config = saving(job(EPOCHS, param_scheduler=[warm_up], **RESUME), by_epoch=False, interval=12)
    config['optim_wrapper'] = dict(optimizer=dict(type='SGD', lr=100))
    config['resilience'] = dict(max_rollbacks=1)
    with pytest.raises(
        DeliberateError, match=r'stops at step (\d+).* Lower optim_wrapper'
    ) as error:
        train(0, tmp_path, config)
    step = int(re.search(r'stops at step (\d+)', str(error.value))[1])
    assert len(train(0, tmp_path, edited(config, edit)).batches) == 36 - step
    assert findings(tmp_path)[0]['kind'] == 'config_changed' and len(findings(tmp_path)) == 1


def test_half_the_batch_and_accumulation(tmp_path):
    config = saving(job(EPOCHS, toy_loader(batch_size=4), **RESUME))
    config['optim_wrapper']['accumulative_counts'] = 1
    whole = train(0, tmp_path / 'whole', config)
    stopped_after(8, tmp_path, config)
    edits = {'train_dataloader.batch_size': 2, 'optim_wrapper.accumulative_counts': 2}
    rest = train(0, tmp_path, edited(config, edits))
    assert [n for batch in rest.batches for n in batch] == [n for b in whole.batches[8:] for n in b]
    assert rest.rates[1::2] == whole.rates[8:]


@pytest.fixture(scope='module')
def two_stages(tmp_path_factory):
    """Faster R-CNN with a group for each parameter, after two of its three steps."""
    folder = tmp_path_factory.mktemp('two_stages')
    config = family_job('faster_rcnn', 2, resilience=dict(hooks=False), resume=True)
    config = saving(config, by_epoch=False)
    config['optim_wrapper']['paramwise_cfg'] = dict(bias_lr_mult=2)
    build(folder, config).train()
    return folder / 'iter_2.pth', edited(config, {'train_cfg.max_iters': 3})


def went_on(tmp_path, two_stages, edits, hooks=()):
    checkpoint, config = two_stages
    (tmp_path / checkpoint.name).write_bytes(checkpoint.read_bytes())
    runner = build(tmp_path, edited(config, edits), hooks)
    runner.train()
    assert (runner.first_step, runner.iter) == (2, 3)
    return runner


def test_frozen_stages(tmp_path, two_stages):
    momenta = []

    def look(runner):
        state = runner.optim_wrapper.optimizer.state[runner.model.roi_head.bbox_head.fc_reg.bias]
        momenta.append(state['momentum_buffer'].clone())

    runner = went_on(
        tmp_path, two_stages, {'model.backbone.frozen_stages': 3}, [On(before_train=look)]
    )
    stored = torch.load(two_stages[0], weights_only=False)
    for name, is_frozen in (('layer3', True), ('layer4', False)):
        key = f'backbone.{name}.0.downsample.0.weight'
        assert runner.model.state_dict()[key].equal(stored['state_dict'][key]) == is_frozen
    place = stored['meta']['mmext_settings']['parameters'][''].index(
        'roi_head.bbox_head.fc_reg.bias'
    )
    assert momenta[0].equal(stored['optimizer']['state'][place]['momentum_buffer'])


def test_fewer_detections_and_an_assigner_on_the_host(tmp_path, two_stages):
    edits = {
        'model.test_cfg.rcnn.max_per_img': 5,
        'model.test_cfg.rcnn.score_thr': 0.4,
        'model.test_cfg.rpn.nms_pre': 10,
        'model.train_cfg.rpn.assigner.gpu_assign_thr': 100,
    }
    model = went_on(tmp_path, two_stages, edits).model
    assert (
        model.roi_head.test_cfg.max_per_img == 5 and model.rpn_head.assigner.gpu_assign_thr == 100
    )


def test_smaller_images(tmp_path, two_stages):
    (source,) = two_stages[1]['train_dataloader']['dataset']['datasets']
    *load, pack = source['pipeline']
    smaller = [source | dict(pipeline=[*load, dict(type='Resize', scale=(48, 32)), pack])]
    shapes = []
    look = On(
        before_train_iter=lambda _, batch_idx, data_batch: shapes.append(data_batch['inputs'])
    )
    went_on(tmp_path, two_stages, {'train_dataloader.dataset.datasets': smaller}, [look])
    assert shapes[0][0].shape == (3, 32, 48)


@pytest.mark.parametrize(
    'edit',
    [
        {'optim_wrapper.optimizer': dict(type='Adagrad', lr=1e-3)},
        {'model.roi_head.bbox_head.fc_out_channels': 8},
    ],
    ids=['lighter optimizer', 'smaller model'],
)
def test_fine_tuning_after_a_refusal(tmp_path, two_stages, edit):
    with pytest.raises(ValueError, match='resume=False and no --resume') as refusal:
        went_on(tmp_path, two_stages, edit)
    (source,) = re.findall("load_from='(.*)'", str(refusal.value))
    config, seen = edited(two_stages[1], edit) | dict(load_from=source), []
    look = On(before_train=lambda runner: seen.append(runner.model.rpn_head.rpn_cls.bias.clone()))
    build(tmp_path, config | dict(resume=False), [look]).train()
    assert seen[0].equal(
        torch.load(source, weights_only=False)['state_dict']['rpn_head.rpn_cls.bias']
    )
    later = build(tmp_path, edited(config, {'train_cfg.max_iters': 4}))
    later.train()
    assert (later.first_step, later.iter) == (3, 4)


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='this torch scales only on GPUs')
@pytest.mark.parametrize('kinds', [('OptimWrapper', MixedOnCpu), (MixedOnCpu, 'OptimWrapper')])
@pytest.mark.stack(every_case=True)
def test_mixed_precision_within_an_accumulation(tmp_path, kinds):
    before, after = (edited(job(STEPS, **RESUME), {'optim_wrapper.type': kind}) for kind in kinds)
    stopped_after(6, tmp_path, before)
    rest, whole = train(0, tmp_path, after), train(0, tmp_path / 'whole', after)
    key = '0.layers.3.bias'  # Scaled gradients that were taken for plain ones would wreck it.
    assert rest.rates == whole.rates[6:] and rest.state[key] == pytest.approx(
        whole.state[key], abs=0.05
    )


def test_find_unused_parameters(tmp_path):
    config = job(STEPS, model=dict(type='FragileNet', spare=True), **RESUME)
    config['optim_wrapper']['accumulative_counts'] = 1
    used = (fault('spoil', n, rank=rank, how='use_spare') for n in range(3) for rank in (0, 1))
    config = with_faults(config, *used)
    assert 'Expected to have finished reduction' in outcomes(train, tmp_path, config)[0]
    assert 'set find_unused_parameters = True' in log_text(tmp_path)
    rest = run_ranks(train, 2, tmp_path, config | dict(find_unused_parameters=True))
    assert len(rest[0].batches) in (16, 17)  # DDP notices in that step or the next.


@DATASETS.register_module(force=True)
class Flawed(Numbered):
    def prepare_data(self, index):
        if self.numbers[index] >= 22:
            raise OSError('cannot be decoded')
        return super().prepare_data(index)


@pytest.mark.parametrize('mode', ['train', 'val'])
@pytest.mark.parametrize('cure', [dict(type='Numbered'), dict(size=22)], ids=['repair', 'take out'])
def test_samples_that_cannot_be_loaded(tmp_path, mode, cure):
    config = with_validation(job(EPOCHS, toy_loader(sizes=(24,)), **RESUME), 1)
    config[f'{mode}_dataloader']['dataset'] = flawed = dict(type='Flawed', size=24)
    with pytest.raises(DeliberateError) if mode == 'train' else nullcontext():
        train(0, tmp_path, config)
    assert 'Repair it, or take it out' in str(findings(tmp_path))
    flawed.update(cure)
    train(0, tmp_path, config)
    log = log_text(tmp_path).rpartition('Resumed')[2]
    assert re.search(r'Epoch\(val\) \[3\].* toy/loss', log) and 'Repair' not in log


def test_starting_anew_where_no_checkpoint_is_whole(tmp_path):
    config = saving(job(EPOCHS, **RESUME), interval=3)
    train(0, tmp_path, config)
    (tmp_path / 'epoch_3.pth').write_text('spoilt')
    with pytest.raises(ValueError, match='train from the start, with resume=False'):
        train(0, tmp_path, config)
    assert len(train(0, tmp_path, config | dict(resume=False)).batches) == 36
    assert [path.read_text() for path in tmp_path.glob('*/checkpoints/*')] == ['spoilt']


def test_loop_of_the_users_own_derived_from_a_resumable_one(tmp_path):
    from mmengine.runner import EpochBasedTrainLoop

    from mmext import ResumableEpochBasedTrainLoop

    plain, derived = (
        type('Own', (base,), {}) for base in (EpochBasedTrainLoop, ResumableEpochBasedTrainLoop)
    )
    config = saving(job(EPOCHS | dict(type=plain), **RESUME), interval=1)
    with pytest.raises(RuntimeError, match='broken'):
        train(0, tmp_path, with_faults(config, fault('fail', 14)))
    assert 'derive it from ResumableEpochBasedTrainLoop' in log_text(tmp_path)
    assert len(train(0, tmp_path, edited(config, {'train_cfg.type': derived})).batches) == 24


def test_flexible_runner_for_a_strategy(tmp_path):
    config = job(STEPS, strategy=dict(type='SingleDeviceStrategy'), work_dir=str(tmp_path))
    config['env_cfg'] = dict(dist_cfg=dict(backend='nccl'))  # As mmdet's configs have it.
    with pytest.raises(ValueError, match="runner_type = 'FlexibleRunner'"):
        RUNNERS.build(Config(config))
    runner = RUNNERS.build(
        Config(saving(config) | dict(runner_type='FlexibleRunner', custom_hooks=[]))
    )
    runner.train()
    assert runner.iter == 20
