"""A signal stops all ranks at one step, and the resumed run is the unbroken one."""

import multiprocessing
import os
import signal
import subprocess
import time

import psutil
import pytest

from mmext.core.errors import JobStopped
from mmext.dist import signals
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks, started
from tests.support.runs import On, build, log_text
from tests.support.toy import numbers_into, toy_loader

from .jobs import (
    EPOCHS,
    both_loops,
    job,
    outcomes,
    report,
    saving,
    train,
    with_validation,
)


def stop_and_resume(rank, folder, config, faults):
    batches = []
    runner = build(folder / 'broken', with_faults(config, *faults), [numbers_into(batches)])
    with pytest.raises(JobStopped) as stop:
        runner.train()
    assert psutil.Process().children() == []
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    stopped = report(folder / 'broken') if rank == 0 else None
    rest = train(rank, folder / 'broken', config | dict(resume=True))
    whole = train(rank, folder / 'whole', config | dict(randomness=dict(seed=rest.seed)))
    assert batches + rest.batches == whole.batches and rest.state == whole.state
    return stop.value.code, len(batches), stopped


@both_loops
@pytest.mark.parametrize(
    ('do', 'name', 'ranks'),
    [
        ('signal_rank', 'SIGTERM', [0]),
        ('signal_rank', 'SIGUSR1', [1]),
        ('signal_rank_and_workers', 'SIGTERM', [0, 1]),
        ('signal_rank_and_workers', 'SIGINT', [1]),
        ('signal_rank_and_workers', 'SIGUSR1', [0, 1]),
    ],
)
def test_signal_in_a_step(tmp_path, loop, do, name, ranks):
    """It comes after the step's poll, so the ranks need another batch from their workers."""
    config = saving(job(loop, toy_loader(num_workers=1, persistent_workers=True), resilience={}))
    faults = [fault(do, 7, at='after_train_iter', rank=rank, name=name) for rank in ranks]
    faults += [fault('wait', 8, rank=rank, seconds=0.1) for rank in ranks]
    first, second = run_ranks(stop_and_resume, 2, tmp_path, config, faults)
    assert first[:2] == second[:2] == (128 + signal.Signals[name], 9)
    (finding,) = first[2]['findings']
    assert first[2]['status'] == finding['kind'] == 'stopped'
    assert name in finding['message'] and 'step_9.pth' in finding['message']
    after = report(tmp_path / 'broken')
    assert after['status'] == 'finished' and after['findings'] == [finding]
    assert [(e['kind'], e['step']) for e in after['timeline']] == [('stopped', 9), ('resumed', 9)]


@both_loops
@pytest.mark.parametrize(('at', 'rank'), [('before_val_iter', 0), ('after_val_iter', 1)])
def test_signal_in_validation(tmp_path, loop, at, rank):
    """Rank 0 has two batches and rank 1 has one. EMA has swapped the weights at the time."""
    config = with_validation(saving(job(loop)), 1 if 'max_epochs' in loop else 6)
    sampler = dict(type='DefaultSampler', round_up=False)
    config['val_dataloader'] = toy_loader(sampler, sizes=(5,), num_workers=1)
    faults = [fault('signal_rank_and_workers', 6, at=at, rank=rank, name='SIGTERM')]
    first, second = run_ranks(stop_and_resume, 2, tmp_path, config, faults)
    assert first[:2] == second[:2] == (143, 6)
    assert 'in the validation after step 6' in first[2]['findings'][0]['message']
    scores = [log_text(tmp_path / name).count('toy/loss') for name in ('broken', 'whole')]
    assert scores[0] == scores[1] >= 3


@both_loops
def test_signal_in_start_up(tmp_path, loop):
    faults = [fault('signal_rank', 0, at='before_run', rank=1, name='SIGINT')]
    first, second = run_ranks(stop_and_resume, 2, tmp_path, saving(job(loop)), faults)
    assert first[:2] == second[:2] == (130, 0) and (tmp_path / 'broken/step_0.pth').exists()


def test_step_that_is_saved_already_is_not_saved_again(tmp_path):
    faults = [fault('signal_rank', 4, name='SIGTERM')]
    ((_, _, stopped),) = run_ranks(stop_and_resume, 1, tmp_path, job(EPOCHS), faults)
    assert 'iter_5.pth' in stopped['findings'][0]['message']
    assert list(tmp_path.glob('broken/step_*')) == []


def train_and_go_on(rank, folder, faults):
    seen = []
    signal.signal(signal.SIGTERM, lambda *_: seen.append('signal'))
    train(rank, folder, with_faults(saving(job(EPOCHS)), *faults))
    return seen


def test_signal_after_the_last_step_reaches_the_users_program(tmp_path):
    late = [fault('signal_rank', 36, at='after_train', name='SIGTERM')]
    assert run_ranks(train_and_go_on, 1, tmp_path, late) == [['signal']]


def signal_the_job(_):
    subprocess.run(['sh', '-c', f'kill -TERM {os.getpid()} {os.getppid()}'], check=True)
    return time.sleep(0.2) or 'done'


def stop_within_a_pool(rank, folder):
    answers = []

    def use_pool(runner):
        with multiprocessing.get_context('fork').Pool(1) as pool:
            answers.extend(pool.map(signal_the_job, [0]))
            pool.apply_async(time.sleep, (600,))  # Leaving the block must still end this.
            time.sleep(0.2)

    with pytest.raises(JobStopped):
        train(rank, folder, saving(job(EPOCHS)), [On(after_train_epoch=use_pool)])
    return answers


def test_a_metrics_pool_outlasts_the_signal_but_not_its_block(tmp_path):
    assert run_ranks(stop_within_a_pool, 1, tmp_path, timeout=40) == [['done']]


def terminate_twice(rank, folder, echo):
    signals._ECHO = echo
    twice = [fault('signal_rank', 2, name='SIGTERM')] * 2
    with pytest.raises(JobStopped):
        train(rank, folder, with_faults(job(EPOCHS), *twice))


@pytest.mark.parametrize(('echo', 'status'), [(30, 'stopped'), (0, 'killed')])
def test_only_a_late_second_sigterm_ends_the_job_at_once(tmp_path, echo, status):
    outcomes(terminate_twice, tmp_path, echo, ranks=1)
    assert report(tmp_path)['status'] == status


def test_stopping_a_run_that_lacks_resume_by_mistake_loses_nothing(tmp_path):
    config = saving(job(EPOCHS))
    for step, at in ((14, 'before_train_iter'), (0, 'before_run')):
        with pytest.raises(JobStopped):
            train(
                0, tmp_path, with_faults(config, fault('signal_rank', step, at=at, name='SIGINT'))
            )
    assert len(train(0, tmp_path, config | dict(resume=True)).batches) == 36 - 15


def warned_and_then_stuck(rank, folder, pause):
    signals._ECHO = 0.5
    faults = [fault('signal_rank', 2, name='SIGUSR1'), fault('wait', 2, seconds=pause)]
    faults += [fault('signal_rank', 2, name='SIGTERM'), fault('wait', 2, seconds=60)]
    train(rank, folder, with_faults(job(EPOCHS), *faults))


@pytest.mark.parametrize('pause', [0, 0.6], ids=['soon', 'late'])
def test_one_sigterm_ends_a_job_that_has_not_heeded_a_warning(tmp_path, pause):
    with started(warned_and_then_stuck, 1, tmp_path, pause) as ranks:
        ranks.outcomes(timeout=30)
    assert ranks.processes[0].exitcode == 143
