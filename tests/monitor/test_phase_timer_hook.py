"""Faults planted in real two-rank runs."""

import multiprocessing
import os
import time

import pytest
import torch
from mmengine.hooks import RuntimeInfoHook
from mmengine.registry import DATASETS

from mmext.monitor.findings.phase_times import TimeJudge
from mmext.monitor.probes import device
from mmext.monitor.probes.timeline import PHASES
from mmext.monitor.records.run_records import RunRecords
from tests.support.detectors import detector_config
from tests.support.gpu import FakeProbe, on_a_late_device
from tests.support.ranks import run_ranks
from tests.support.runs import Noise, On, build, findings, log_text, plain_config
from tests.support.scenes import PIPELINE, write_scene

HOOK = [dict(type='PhaseTimerHook')]


def slow_down(owner, name, seconds):
    """``seconds`` is a function, so that it can grow."""
    original = getattr(owner, name)

    def slower(*args, **kwargs):
        time.sleep(seconds())
        return original(*args, **kwargs)

    setattr(owner, name, slower)


def found(work_dir):
    return sorted((finding['kind'], finding['rank']) for finding in findings(work_dir))


def slow_rank(rank, work_dir, config, on_gpu):
    runner = build(work_dir, config)
    if on_gpu:
        late = on_a_late_device(runner)
        (reader,) = (hook for hook in runner.hooks if isinstance(hook, RuntimeInfoHook))
        slow_down(reader, 'after_train_iter', lambda: late.synchronize() or 0)
    if rank == 1:
        slow_down(runner.model.module, 'forward', lambda: 0.1)
    runner.train()


@pytest.mark.parametrize('on_gpu', [False, True])
@pytest.mark.parametrize('waits_in', ['backward', 'the loss'])
def test_slow_rank(tmp_path, waits_in, on_gpu):
    config = plain_config(HOOK, size=80)
    if waits_in == 'the loss':  # ATSS averages its number of positives over the ranks.
        config = detector_config(custom_hooks=HOOK, train_cfg=dict(by_epoch=True, max_epochs=2))
    run_ranks(slow_rank, 2, tmp_path, config, on_gpu)
    assert found(tmp_path) == [('straggler', 1)]
    phases = RunRecords.load(tmp_path).phases()
    assert phases[0]['wait'] > 1 and phases[1]['compute'] > 2


@DATASETS.register_module(force=True)
class SlowNoise(Noise):
    delay = staticmethod(lambda: 0)

    def __getitem__(self, index):
        time.sleep(self.delay())
        return super().__getitem__(index)


def planted(rank, work_dir, fault):
    config = plain_config(HOOK, size=20, epochs=3)
    config['default_hooks']['checkpoint'] = dict(type='CheckpointHook', interval=3)
    if fault in ('data', 'val_data'):
        config['train_dataloader' if fault == 'data' else 'val_dataloader']['dataset']['type'] = (
            'SlowNoise'
        )
    runner = build(work_dir, config)
    growing = lambda: 0.6 * (runner.epoch - 1)  # noqa: E731
    if rank == 1 and fault in ('data', 'val_data'):
        SlowNoise.delay = staticmethod((lambda: 0.06) if fault == 'data' else lambda: growing() / 2)
    if rank == 1 and fault == 'val_step':
        slow_down(runner.model, 'val_step', growing)
    if fault == 'metric':
        runner.train_loop.val_interval = 3
        slow_down(runner.val_evaluator.metrics[0], 'compute_metrics', lambda: 1.5)
    if fault == 'checkpoint':
        runner.register_hook(On(before_save_checkpoint=lambda *_, **__: time.sleep(1.5)))
    times = []
    clock = lambda _: times.append(time.perf_counter())  # noqa: E731
    runner.register_hook(On('HIGHEST', before_run=clock))
    runner.register_hook(On('LOWEST', after_train=clock))
    runner.train()
    return times[1] - times[0]


@pytest.mark.parametrize(
    ('phase', 'kind', 'rank', 'words'),
    [
        ('data', 'data_starved', 1, 'num_workers'),
        ('val_step', 'val_slowdown', 1, 'in its steps'),
        ('val_data', 'val_slowdown', 1, 'in its data'),
        ('metric', 'slow_metric', 0, 'Computing metrics'),
        ('checkpoint', 'slow_checkpoint', 0, 'Saving checkpoints'),
    ],
)
def test_fault_is_named_with_its_rank_and_phase(tmp_path, phase, kind, rank, words):
    wall_times = run_ranks(planted, 2, tmp_path, phase)
    assert found(tmp_path) == [(kind, rank)] and words in findings(tmp_path)[0]['message']
    phases = RunRecords.load(tmp_path).phases()
    assert phases[rank][phase] >= 1.5 > phases[1 - rank][phase]
    for own, wall_time in zip(phases.values(), wall_times, strict=True):
        assert sum(own.values()) == pytest.approx(wall_time, rel=0.01)
    assert log_text(tmp_path).count('Seconds by phase') == 3
    assert 'cache.size' not in log_text(tmp_path)


def test_runtime_info_hook_is_accounted_for(tmp_path, probe):
    runner = build(tmp_path, plain_config(HOOK))
    (hook,) = [hook for hook in runner.hooks if isinstance(hook, RuntimeInfoHook)]
    slow_down(hook, 'before_run', lambda: 0.3)
    slow_down(hook, 'after_train_iter', lambda: 0.1)  # As reading the loss does on a busy GPU.
    runner.register_hook(On(after_train_iter=lambda *_, **__: time.sleep(0.05)))
    runner.train()
    phases = RunRecords.load(tmp_path).phases()[0]
    assert phases['other'] >= 0.3 and phases['compute'] >= 0.4 and phases['hooks'] >= 0.2


def spin():
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        pass


def healthy(rank, work_dir):
    # Rank 1 shares its core with two busy processes.
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[-rank]})
    for _ in range(2 * rank):
        multiprocessing.get_context('fork').Process(target=spin, daemon=True).start()
    names = ('GPUMemory', 'HostMemory', 'OOMReport', 'PhaseTimer', 'HangWatchdog')
    hooks = [dict(type=f'{name}Hook') for name in names]
    build(work_dir, plain_config(hooks, size=32, side=96, val_side=96, width=32, epochs=4)).train()


@pytest.mark.slow
def test_healthy_run_on_a_noisy_machine_has_no_finding(tmp_path):
    run_ranks(healthy, 2, tmp_path)
    assert not findings(tmp_path) and 'failed and is off' not in log_text(tmp_path)
    periods = RunRecords.load(tmp_path).periods[1]
    assert sum(period['unscheduled']['compute'] for period in periods) > 0  # The noise was real.


def test_iteration_loop_gets_a_table_each_validation(tmp_path, no_gpu):
    loop = dict(type='ResumableIterBasedTrainLoop', max_iters=9, val_interval=3)
    runner = build(tmp_path, plain_config(HOOK, train_cfg=loop))
    runner.train()
    assert [(p['step'], p['steps']) for p in RunRecords.load(tmp_path).periods[0]] == [
        (3, 3),
        (6, 3),
        (9, 3),
    ]
    assert 'call_hook' not in vars(runner)


@pytest.mark.parametrize(('visible', 'expected'), [(1, []), (8, [('idle_gpu', 0)])])
def test_forgotten_launcher(tmp_path, probe, visible, expected):
    probe.visible = visible
    build(tmp_path, plain_config(HOOK)).train()
    assert found(tmp_path) == expected


@pytest.mark.parametrize(('resumed', 'kinds'), [(False, ['slow_metric']), (True, [])])
def test_first_metric_after_a_resume_is_not_judged_by_the_few_steps_before_it(resumed, kinds):
    idle = dict.fromkeys(PHASES, 0.0)
    period = dict(rank=0, steps=2, warm_up=0, validated=True, unscheduled=idle)
    period['seconds'], judge = idle | dict(compute=1, metric=90), TimeJudge(resumed)
    assert [finding.kind for finding in judge.judge([period])] == kinds
    assert [finding.kind for finding in judge.judge([period])] == ['slow_metric']


@pytest.mark.slow
def test_a_starved_raster_dataset_is_told_of_its_cache(tmp_path, fresh_cache):
    write_scene(tmp_path / 'a.tif')
    pipeline = [lambda sample: time.sleep(0.1) or sample, *PIPELINE]
    dataset = dict(
        type='CachedRasterDataset', scenes=str(tmp_path), tile_size=64, pipeline=pipeline
    )
    loader = dict(
        batch_size=2, sampler=dict(type='TileSampler'), batch_sampler=None, dataset=dataset
    )
    loop = dict(by_epoch=False, max_iters=12)
    build(
        tmp_path / 'run', detector_config(loader=loader, custom_hooks=HOOK, train_cfg=loop)
    ).train()
    (finding,) = findings(tmp_path / 'run')
    assert finding['kind'] == 'data_starved' and 'cache.size' in finding['message']


def wraps_collectives(rank, work_dir, options):
    group, seen = torch.distributed.ProcessGroup, []
    plain = vars(group)['allreduce']
    look = On(before_train=lambda _: seen.append(vars(group)['allreduce'] is not plain))
    torch.compile = lambda function: function  # The default backend would take minutes.
    build(work_dir, plain_config(HOOK, compile=options), [look]).train()
    return seen[0]


@pytest.mark.parametrize(('options', 'expected'), [({}, False), (True, False), (False, True)])
def test_a_compiled_model_keeps_its_graphs(tmp_path, options, expected):
    assert run_ranks(wraps_collectives, 2, tmp_path, options) == [expected] * 2


@pytest.mark.parametrize(
    ('backlog', 'runner_type'), [(0, None), (0, 'ResilientRunner'), (0.02, 'ResilientRunner')]
)
def test_a_gpu_that_keeps_up_with_its_host_is_reported(tmp_path, monkeypatch, backlog, runner_type):
    probe, waits = FakeProbe(), []
    probe.synchronize = lambda: waits.append(backlog and time.sleep(backlog))
    monkeypatch.setattr(device, 'find_probe', lambda: probe)
    config = plain_config(HOOK, size=120, epochs=3)
    config |= dict(runner_type=runner_type) if runner_type else {}
    config |= dict.fromkeys(('val_dataloader', 'val_cfg', 'val_evaluator'))
    config['optim_wrapper']['optimizer']['lr'] = 0
    build(tmp_path, config).train()
    messages = [each['message'] for each in findings(tmp_path) if each['kind'] == 'host_bound']
    assert len(waits) == 10 and len(messages) == (not backlog)
    assert all(('fast_step' in text) == (runner_type is None) for text in messages)
