"""A job ends as it would without ``fast_step``, and its hooks see what they would see."""

import copy
from pathlib import Path

import numpy as np
import pytest
import torch
from mmdet.evaluation import CocoMetric
from mmengine.registry import MODELS, init_default_scope
from pycocotools.cocoeval import COCOeval
from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

import mmext
from mmext.fast_step import merged_groups
from mmext.fast_step.batched_ema import AVERAGES, adopt_average
from mmext.fast_step.merged_groups import adopt_optimizer, merge_groups
from tests.support.runs import On, build, log_text, plain_config
from tests.support.same_weights import SPED_UP, assert_same_weights
from tests.support.zoo import zoo_job


@pytest.mark.slow
@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize('name', SPED_UP)
def test_mmdets_configs_end_with_the_stock_runners_checkpoint(tmp_path, name):
    assert_same_weights(tmp_path, name, SPED_UP[name])


def _grouped(**overrides):
    decays = dict(bias_decay_mult=0, custom_keys={'layers.2': dict(lr_mult=0.5)})
    config = plain_config([], runner_type='ResilientRunner', randomness=dict(seed=0), **overrides)
    config['optim_wrapper'].update(paramwise_cfg=decays)
    config['optim_wrapper']['optimizer']['weight_decay'] = 0.1
    config['model']['depth'] = 4
    return config


def test_torch_steps_as_few_groups_as_differ_while_hooks_see_and_change_the_configs(tmp_path):
    def run(fast_step):
        stepped, seen = [], []

        def slow_one_down(runner, batch_idx, **_):
            groups = runner.optim_wrapper.optimizer.param_groups
            seen.append(len(groups))
            groups[0]['lr'] *= 1 - 0.9 * (batch_idx == 1)

        def note(optimizer, *_):
            stepped.append(len(optimizer.param_groups))

        config = _grouped(resilience=dict(fast_step=fast_step))
        runner = build(tmp_path / str(fast_step), config, [On(after_train_iter=slow_one_down)])
        # This kind of hook is torch's own way in, and is called within the step.
        handle = register_optimizer_step_pre_hook(note)
        try:
            return runner.train().state_dict(), stepped, seen
        finally:
            handle.remove()

    (weights, stepped, seen), (stock_weights, stock_stepped, stock_seen) = run(True), run(False)
    assert stepped == [3, 3, 4, 4] and seen == stock_seen == stock_stepped == [8] * 4
    torch.testing.assert_close(weights, stock_weights, rtol=0, atol=0)


def _optimizer(kind=torch.optim.SGD):
    groups = [dict(params=[nn.Parameter(torch.ones(4))]) for _ in range(5)]
    for group in groups:
        group['params'][0].grad = torch.ones(4)
    return kind(groups, lr=0.1)


def test_an_optimizers_own_hooks_see_its_own_groups_once_also_after_loading_a_state():
    seen, optimizer = [], _optimizer()
    assert adopt_optimizer(optimizer)
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.register_step_pre_hook(lambda own, *_: seen.append(len(own.param_groups)))
    optimizer.step()
    assert seen == [5]


def test_a_step_that_fails_leaves_the_groups_as_they_were():
    adopt_optimizer(optimizer := _optimizer(torch.optim.AdamW))
    weight = optimizer.param_groups[3]['params'][0]
    weight.grad = weight.grad.to_sparse()
    with pytest.raises(RuntimeError, match='sparse'):
        optimizer.step()
    assert [len(group['params']) for group in optimizer.param_groups] == [1] * 5


def test_a_merged_group_has_a_limit(monkeypatch):
    monkeypatch.setattr(merged_groups, '_MOST_NUMBERS', 8)
    merged = merge_groups(_optimizer().param_groups, ['lr'])
    assert [len(group['params']) for group in merged] == [2, 2, 1]


def test_a_users_optimizer_is_left_alone_and_the_log_says_so(tmp_path):
    class ByGroup(torch.optim.SGD):
        pass

    config = _grouped()
    runner = build(tmp_path, config)
    runner.optim_wrapper = dict(optimizer=ByGroup(runner.model.parameters(), lr=0.1))
    runner.train()
    assert type(runner.optim_wrapper.optimizer) is ByGroup
    assert 'and leaves alone ByGroup.' in log_text(tmp_path)


@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize('update_buffers', [False, True])
@pytest.mark.parametrize('path', AVERAGES)
def test_an_average_of_shared_weights_and_of_buffers_is_the_same(path, update_buffers):
    init_default_scope('mmdet')
    model = nn.Sequential(shared := nn.Linear(3, 3), nn.BatchNorm1d(3), shared, nn.Linear(3, 70))
    options = dict(momentum=0.1, interval=2, update_buffers=update_buffers)
    config = dict(type=path.rpartition('.')[2], **options)
    stock, batched = (MODELS.build(config, default_args=dict(model=model)) for _ in range(2))
    assert adopt_average(batched)
    for _ in range(5):
        model(torch.randn(4, 3))
        for weight in model.parameters():
            weight.data += torch.randn_like(weight)
        stock.update_parameters(model)
        batched.update_parameters(model)
        torch.testing.assert_close(batched.state_dict(), stock.state_dict(), rtol=0, atol=0)


@pytest.mark.stack
def test_the_fast_metric_and_collate_come_unasked_for_the_same_figures(tmp_path):
    pytest.importorskip('hotcoco')
    config, found, seen = zoo_job('RetinaNet', tmp_path), {}, []
    note = On(before_val_iter=lambda *_, **__: seen.append(Path('/proc/self/maps').read_text()))
    config['val_dataloader']['num_workers'] = 1
    for fast_step in (True, False):
        options = dict(resilience=dict(fast_step=fast_step))
        runner = build(tmp_path / str(fast_step), copy.deepcopy(config) | options, [note])
        (metric,) = runner.val_evaluator.metrics
        # As a script may. An untrained model finds something only at such overlaps.
        metric.iou_thrs, metric.img_ids = np.array([0.01, 0.02]), [0, 1, 3]
        found[fast_step] = runner.val()['coco/bbox_mAP']
        assert type(metric) is (mmext.FastCocoMetric if fast_step else CocoMetric)
        assert ('mmext-batch' in seen.pop()) is fast_step
    assert found[True] == found[False] > 0


@pytest.mark.parametrize('change', ['use_mp_eval', 'summarize'])
def test_a_metric_that_caps_detections_otherwise_is_left_alone(tmp_path, monkeypatch, change):
    config = zoo_job('RetinaNet', tmp_path)
    config['val_evaluator']['use_mp_eval'] = change == 'use_mp_eval'
    if change == 'summarize':
        monkeypatch.setattr(COCOeval, 'summarize', lambda self: None)
    assert type(build(tmp_path, config).val_evaluator.metrics[0]) is CocoMetric


def test_a_hook_can_wrap_the_loaders_collate(tmp_path):
    def wrap(runner):
        stock = runner.train_dataloader.collate_fn
        runner.train_dataloader.collate_fn = lambda samples: {**stock(samples), 'extra': 1}

    seen, config = [], _grouped()
    config['train_dataloader']['num_workers'] = 1
    note = On(before_train_iter=lambda _, data_batch, **__: seen.append(data_batch['extra']))
    build(tmp_path, config, [On(before_train=wrap), note]).train()
    assert seen == [1] * 4


@pytest.mark.parametrize(
    'buffer', [torch.eye(2).to_sparse(), torch.empty(0)], ids=['sparse', 'empty']
)
def test_an_average_of_tensors_that_fit_no_list_is_left_alone(buffer):
    (model := nn.Linear(2, 2)).register_buffer('odd', buffer)
    assert not adopt_average(MODELS.build(dict(type='ExponentialMovingAverage', model=model)))
