"""Real hangs. Each rank has a work directory of its own, as on machines without a shared disk."""

import os
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from mmext.monitor.findings.hang import RankState, diagnose
from tests.monitor.test_phase_timer_hook import SlowNoise, slow_down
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


def test_without_abort_the_job_goes_on_once_the_rank_does(tmp_path):
    with started(hanging, 3, tmp_path, 'stopped', 2) as job:
        (finding,) = wait_until(lambda: findings(tmp_path / '0'), 40)
        os.kill(job.processes[2].pid, signal.SIGCONT)
        assert all(returned for returned, _ in job.outcomes())
    assert finding['message'].endswith('2 ranks wait for it in backward.')
    assert [len(findings(tmp_path / str(rank))) for rank in range(3)] == [1, 0, 0]


@pytest.mark.parametrize(
    ('fault', 'doing'), [('metric', 'computing metrics'), ('checkpoint', 'saving')]
)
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


def test_it_stops_watching_after_a_crash(tmp_path):
    run_ranks(hanging, 1, tmp_path, 'crash', 0, True)
    assert not findings(tmp_path / '0')


def test_on_gpus_waiting_ranks_look_busy():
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
