"""Real hangs. Each rank has a work directory of its own, as on machines without a shared disk."""

import os
import re
import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mmext.monitor.findings.hang import diagnose
from mmext.monitor.probes.heartbeat import RankState
from mmext.monitor.records.run_records import RunRecords
from tests.monitor.test_phase_timer_hook import SlowNoise, slow_down
from tests.support.gpu import on_a_late_device
from tests.support.ranks import run_ranks, started, wait_until
from tests.support.runs import On, build, findings, log_text, plain_config

TIMEOUT = 3


def hanging(rank, root, fault, culprit, abort=False):
    config = plain_config([dict(type='HangWatchdogHook', timeout=TIMEOUT, abort=abort)], size=60)
    config['train_dataloader']['dataset']['type'] = 'SlowNoise'
    config['default_hooks']['checkpoint'] = dict(type='CheckpointHook')

    def at_step_4(runner, **_):
        if runner.iter != 3:
            return
        if fault == 'skipped' and rank != culprit:
            dist.all_reduce(torch.ones(1), group=side_group)
        if fault in ('stopped', 'dead'):
            time.sleep(1)  # So that every rank has been heard.
            if rank == culprit:
                os.kill(os.getpid(), signal.SIGSTOP if fault == 'stopped' else signal.SIGKILL)
            if fault == 'dead':  # gloo would notice at once, where NCCL waits.
                time.sleep(60)

    side_group = dist.new_group() if dist.is_initialized() else None
    runner = build(root / str(rank), config, [On(after_train_iter=at_step_4)])
    if fault == 'loader' and rank == culprit:
        SlowNoise.delay = staticmethod(lambda: 60 * (runner.iter == 4))
    if fault == 'metric':
        slow_down(runner.val_evaluator.metrics[0], 'compute_metrics', lambda: 1.7 * TIMEOUT)
    if fault == 'checkpoint':
        runner.register_hook(On(before_save_checkpoint=lambda *_, **__: time.sleep(1.7 * TIMEOUT)))
    if fault == 'crash':
        runner.model.forward = lambda *_, **__: 1 / 0
        with pytest.raises(ZeroDivisionError):
            runner.train()
        return time.sleep(1.5 * TIMEOUT)
    runner.train()


@pytest.mark.parametrize(
    ('fault', 'culprit', 'sentence'),
    [
        (
            'loader',
            1,
            r'rank 1 has waited for data at step 5 for \d+ s; rank 0 waits for it in backward',
        ),
        (
            'skipped',
            1,
            'rank 1 has run ahead to backward at step 5, so it skipped a collective; '
            'rank 0 waits for it in all_reduce',
        ),
        ('stopped', 1, r'rank 1 is stopped: .* step 4 \(hooks\); rank 0 waits for it in backward'),
        ('stopped', 0, r'rank 0 is stopped: .* step 4 \(hooks\); rank 1 waits for it in backward'),
        ('dead', 0, 'rank 0 is dead'),
    ],
)
@pytest.mark.slow
@pytest.mark.stack
def test_hang_is_explained_and_aborted(tmp_path, fault, culprit, sentence):
    reporter = 1 if culprit == 0 else 0
    with started(hanging, 2, tmp_path, fault, culprit, True) as job:
        wait_until(lambda: job.processes[reporter].exitcode is not None, 40)
        if fault in ('loader', 'skipped'):
            job.outcomes(10)
        # A rank may also die of the closed connection.
        assert 124 in [process.exitcode for process in job.processes]
    (finding,) = findings(tmp_path / str(reporter))
    assert (finding['kind'], finding['rank']) == ('hang', culprit)
    assert re.match(sentence, finding['message']), finding['message']
    text = log_text(tmp_path / str(reporter))
    assert text.count('waits in  epoch') == 1
    assert ('in __getitem__' if fault == 'loader' else 'in at_step_4') in text


@pytest.mark.slow
def test_without_abort_the_job_goes_on_once_the_rank_does(tmp_path):
    with started(hanging, 3, tmp_path, 'stopped', 2) as job:
        wait_until(lambda: any(tmp_path.glob('0/*/mmext')), 40)
        (finding,) = wait_until(lambda: findings(tmp_path / '0'), 40)
        os.kill(job.processes[2].pid, signal.SIGCONT)
        assert all(returned for returned, _ in job.outcomes())
    assert finding['message'].endswith('2 ranks wait for it in backward.')
    assert [len(findings(tmp_path / str(rank))) for rank in range(3)] == [1, 0, 0]


@pytest.mark.parametrize(
    ('fault', 'doing'), [('metric', 'computing metrics'), ('checkpoint', 'saving')]
)
@pytest.mark.slow
def test_waiting_for_rank_0s_own_work_is_not_aborted(tmp_path, fault, doing):
    run_ranks(hanging, 2, tmp_path, fault, 0, True)
    (finding,) = findings(tmp_path / '0')
    assert finding['kind'] == 'long_wait' and f'rank 0 has been {doing}' in finding['message']
    assert 'rank 1 waits for it' in finding['message']


def slow_stock_resume(rank, work_dir):
    hooks = [dict(type='HangWatchdogHook', timeout=1, abort=True)]
    config = plain_config(hooks, size=60, train_cfg=dict(by_epoch=False, max_iters=21))
    config['train_dataloader'].update(num_workers=1, dataset=dict(type='SlowNoise', size=60))
    SlowNoise.delay = staticmethod(lambda: 0.05)
    runner = build(work_dir, config)
    runner.train_loop._iter = 20
    runner.train()


def test_the_stock_loops_slow_resume_is_not_aborted(tmp_path):
    run_ranks(slow_stock_resume, 1, tmp_path)
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'long_wait' and 'ResumableIterBasedTrainLoop' in finding['message']


@pytest.mark.slow
def test_it_stops_watching_after_a_crash(tmp_path):
    run_ranks(hanging, 1, tmp_path, 'crash', 0, True)
    assert not findings(tmp_path / '0')


def test_ranks_that_all_compute_are_told_apart_by_their_stacks():
    states = [RankState(rank, 'compute', step=9, stack=['item']) for rank in range(3)]
    states[2].stack = ['my_loss']
    assert diagnose(states).rank == 2
    states[0].waits = states[2].waits = 1
    assert diagnose(states).rank == 1
    states[1].phase = 'data'
    assert diagnose(states).message.startswith('rank 1 has waited for data at step 9')


def test_rank_that_finished_early():
    states = [RankState(0, 'compute', 'backward', step=9), RankState(1, step=8, finished=True)]
    assert diagnose(states).message.startswith('rank 1 has finished after step 8')


def hanging_behind_a_late_device(rank, root, fault, rank_0_waits_in):
    """Rank 1 goes wrong in step 4. Rank 0 runs on until it needs its device."""
    config = plain_config([dict(type='HangWatchdogHook', timeout=TIMEOUT, abort=True)], size=60)
    config['default_hooks']['checkpoint'] = dict(type='CheckpointHook', by_epoch=False, interval=4)
    runner = build(root / str(rank), config)
    late = on_a_late_device(runner)

    def average_a_count(*_):
        is_due = (rank, runner.iter) == (1, 3)
        if is_due and fault == 'stuck':
            time.sleep(60)
        if not is_due or fault != 'skipped':
            dist.all_reduce(torch.ones(1))
        if rank_0_waits_in == 'the loss':
            late.synchronize()

    runner.model.module.register_forward_hook(average_a_count)
    needs_device = dict.fromkeys([rank_0_waits_in], lambda *_, **__: late.synchronize())
    runner.register_hook(On(before_train_iter=lambda _, **__: late.synchronize(), **needs_device))
    runner.train()


@pytest.mark.parametrize(
    ('fault', 'rank_0_waits_in', 'sentence'),
    [
        ('stuck', 'the loss', 'been computing at step 4 .* rank 0 waits for it in the step'),
        ('stuck', 'after_train_iter', 'been computing .* rank 0 waits for it in the phase hooks'),
        (
            'stuck',
            'before_save_checkpoint',
            'been computing .* waits for it in the phase checkpoint',
        ),
        ('skipped', 'the loss', 'run ahead at step [45], and skipped a call of all_reduce'),
    ],
)
@pytest.mark.slow
@pytest.mark.stack
def test_when_collectives_return_at_once_rank_0_is_not_blamed(
    tmp_path, fault, rank_0_waits_in, sentence
):
    with started(hanging_behind_a_late_device, 2, tmp_path, fault, rank_0_waits_in) as job:
        wait_until(lambda: job.processes[0].exitcode is not None, 40)
    (finding,) = findings(tmp_path / '0')
    assert (finding['kind'], finding['rank']) == ('hang', 1)
    assert re.match(f'rank 1 has {sentence}', finding['message']), finding['message']


def test_on_gpus_rank_0s_own_work_is_a_long_wait_only_if_it_is_behind():
    states = [RankState(0, 'metric', issued=7), RankState(1, 'metric', 'broadcast', issued=8)]
    assert diagnose(states).kind == 'long_wait'
    states = [RankState(0, 'compute', issued=9), RankState(1, finished=True, step=3, issued=8)]
    assert diagnose(states).message.startswith('rank 1 has finished after step 3')


def slower_than_the_group_allows(rank, work_dir):
    dist.destroy_process_group()
    store = f'file://{work_dir}/store'
    dist.init_process_group('gloo', store, timedelta(seconds=5), world_size=2, rank=rank)
    runner = build(work_dir, plain_config([dict(type='HangWatchdogHook')]))
    slow_down(runner.val_evaluator.metrics[0], 'compute_metrics', lambda: 7)
    runner.train()


@pytest.mark.slow
@pytest.mark.stack
def test_a_long_wait_is_reported_before_the_process_group_gives_up(tmp_path):
    with started(slower_than_the_group_allows, 2, tmp_path) as job:
        assert 'Timed out' in job.outcomes()[1][1]
    first = findings(tmp_path)[0]
    assert first['kind'] == 'long_wait'
    assert 'has waited 5 s' in first['message'] and 'env_cfg.dist_cfg' in first['message']


def in_two_time_zones(rank, work_dir, options):
    os.environ['TZ'] = ('AAA+8', 'BBB-5:45')[rank]
    time.tzset()
    hooks = [dict(type='HangWatchdogHook', timeout=2, abort=True), dict(type='PhaseTimerHook')]
    config = plain_config(hooks, size=120, **options)
    config['default_hooks']['checkpoint'] = dict(type='CheckpointHook')
    build(work_dir, config, [On(after_train_iter=lambda *_, **__: time.sleep(0.12))]).train()


@pytest.mark.parametrize('options', [{}, dict(runner_type='ResilientRunner')], ids=str)
@pytest.mark.slow
def test_machines_in_different_time_zones_are_one_job(tmp_path, options):
    run_ranks(in_two_time_zones, 2, tmp_path, options, machines=2)
    run = RunRecords.load(tmp_path)
    assert run.findings == [] and set(run.phases()) == {0, 1}
    assert len(list(tmp_path.glob('*/mmext'))) == (1 if options else 2)
