"""Signals, kills and restarts, with the launcher that users run."""

import json
import os
import signal
import sys
from contextlib import contextmanager

import psutil
import pytest
import torch
from mmengine.config import Config

from mmext.cli import main
from mmext.core.errors import DeliberateError
from mmext.dist.env import free_port
from mmext.engine.recovery.policy import why_not_restart
from tests.engine.jobs import EPOCHS, STEPS, both_loops, job, report, saving, train, with_validation
from tests.support.faults import fault, with_faults
from tests.support.forked import forked, forked_output
from tests.support.ranks import command, run_ranks, wait_until
from tests.support.runs import log_text
from tests.support.toy import toy_loader

pytestmark = pytest.mark.timeout(300)


def launched(loop, *faults, **overrides):
    config = job(loop, toy_loader(num_workers=1, persistent_workers=True), resilience={})
    config |= dict(custom_imports=dict(imports=['mmext', 'tests.support.faults']), **overrides)
    return with_faults(saving(config, by_epoch=False, interval=4), *faults)


def words(folder, config, *more, ranks=2):
    Config(config).dump(folder / 'job.py')
    nproc = ('--nproc', ranks) if ranks else ()
    return '-m', 'mmext', 'train', folder / 'job.py', *nproc, '--work-dir', folder / 'run', *more


def weights(work_dir):
    last = torch.load((work_dir / 'last_checkpoint').read_text(), weights_only=False)
    tensors = last['state_dict'] | last['ema_state_dict']
    return last['meta']['seed'], {name: tensor.tolist() for name, tensor in tensors.items()}


def check_is_the_unbroken_run(folder, loop):
    seed, _ = broken = weights(folder / 'run')
    run_ranks(train, 2, folder / 'whole', launched(loop, randomness=dict(seed=seed)))
    assert broken == weights(folder / 'whole')


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextmanager
def paused_job(folder, config, seconds, *more, ranks=2):
    """Gives the launcher and all its processes, while rank 0 waits in step 6."""
    config = with_faults(config, fault('wait', 5, seconds=seconds, flag=str(folder / 'flag')))
    with forked(*words(folder, config, *more, ranks=ranks)) as launcher:
        wait_until(lambda: (folder / 'flag').exists() or launcher.poll() is not None, 120)
        processes = psutil.Process(launcher.pid).children(recursive=True)
        yield launcher, processes
        wait_until(lambda: all(map(is_gone, processes)), 3)


@pytest.mark.parametrize(
    ('loop', 'target', 'number'),
    [
        (EPOCHS, 'launcher', signal.SIGUSR1),
        (STEPS, 'launcher', signal.SIGTERM),
        (EPOCHS, 'all', signal.SIGINT),
        (STEPS, 'rank', signal.SIGTERM),
    ],
)
@pytest.mark.slow
@pytest.mark.stack
def test_signal_stops_the_job_without_a_restart(tmp_path, loop, target, number):
    with paused_job(tmp_path, launched(loop), 2, '--max-restarts', 2) as (launcher, processes):
        assert len(processes) == 4 and report(tmp_path / 'run')['status'] == 'running'
        pids = [process.pid for process in processes]
        for pid in dict(launcher=[launcher.pid], all=[launcher.pid, *pids], rank=pids[:1])[target]:
            os.kill(pid, number)
        output = launcher.communicate(timeout=60)[0]
    assert launcher.returncode == 128 + number and 'Traceback' not in output
    assert report(tmp_path / 'run')['status'] == 'stopped'
    assert len(run_ranks(train, 2, tmp_path / 'run', launched(loop, resume=True))[0].batches) < 15
    check_is_the_unbroken_run(tmp_path, loop)


@pytest.mark.slow
@pytest.mark.stack
def test_signal_while_the_ranks_are_still_importing(tmp_path):
    with command(sys.executable, *words(tmp_path, launched(EPOCHS))) as launcher:
        wait_until(lambda: len(psutil.Process(launcher.pid).children()) == 2, 120)
        launcher.send_signal(signal.SIGUSR1)
        output = launcher.communicate(timeout=120)[0]
    assert launcher.returncode == 138 and 'stopped the job during start-up' in output


@pytest.mark.parametrize('ranks', [2, None])
@pytest.mark.slow
@pytest.mark.stack
def test_second_ctrl_c_ends_a_stuck_job(tmp_path, ranks):
    with paused_job(tmp_path, launched(EPOCHS), 600, ranks=ranks) as (launcher, _):
        os.killpg(launcher.pid, signal.SIGINT)
        with pytest.raises(Exception, match='timed out'):
            launcher.wait(1)
        os.killpg(launcher.pid, signal.SIGINT)
        assert launcher.wait(5) == 130
    assert report(tmp_path / 'run')['status'] == 'killed'


@pytest.mark.slow
@pytest.mark.stack
def test_killed_launcher_takes_its_ranks_along(tmp_path):
    with paused_job(tmp_path, launched(EPOCHS), 600) as (launcher, processes):
        launcher.kill()
    assert len(processes) == 4


@both_loops
@pytest.mark.slow
@pytest.mark.stack
def test_each_restart_resumes(tmp_path, loop):
    """The first comes before any checkpoint, so it must not take the earlier job's."""
    run_ranks(train, 2, tmp_path / 'run', launched(loop))
    faults = [
        fault('signal_rank', 2, rank=1, name='SIGKILL'),
        fault('kill_worker', 5, rank=0, restart=1),
        fault('wait', 5, rank=0, restart=1, seconds=5),
        fault('wait', 13, rank=1, restart=2, seconds=600),
        dict(type='HangWatchdogHook', timeout=4),
    ]
    forked_output(*words(tmp_path, launched(loop, *faults), '--max-restarts', 3))
    told = report(tmp_path / 'run')
    restarts = [f['message'] for f in told['findings'] if f['kind'] == 'restarted']
    assert told['status'] == 'finished' and len(restarts) == 3
    assert 'from the start. The run before it was killed' in restarts[0]
    assert 'after step 5' in restarts[1] and 'DataLoader worker' in restarts[1]
    (hang,) = (finding for finding in told['findings'] if finding['kind'] == 'hang')
    assert hang['rank'] == 1 and 'rank 0 waits for it in all_reduce' in hang['message']
    assert 'after step 13' in restarts[2] and 'which hung' in restarts[2]
    kinds = [event['kind'] for event in told['timeline']]
    assert kinds == ['killed', 'restarted', 'failed', 'restarted', 'failed', 'restarted']
    assert told['timeline'][4]['seconds'] > 4 and 'Steps lost: 0.' in told['timeline'][4]['message']
    check_is_the_unbroken_run(tmp_path, loop)
    assert main(['report', str(tmp_path / 'run'), '-o', str(tmp_path / 'page.html')]) == 0
    page = (tmp_path / 'page.html').read_text()
    assert 'Status: finished' in page and page.count('<td>restarted</td>') == 3


@pytest.mark.slow
@pytest.mark.stack
def test_two_machines_restart_and_stop_together(tmp_path):
    faults = [
        fault('signal_rank', 6, rank=1, name='SIGKILL'),
        fault('signal_rank', 9, rank=1, restart=1, name='SIGTERM'),
    ]
    line = words(tmp_path, launched(STEPS, *faults), '--max-restarts', 2, ranks=1)
    env = dict(NNODES=2, PORT=free_port())
    with forked(*line, env=env | dict(NODE_RANK=1)) as second:
        output = forked_output(*line, env=env | dict(NODE_RANK=0), status=143)
        second.communicate(timeout=30)
    assert second.returncode == 143 and 'Restart 1 goes on after step 4' in output


@pytest.mark.slow
@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize('dead', [0, 1])
def test_two_machines_go_on_once_the_one_that_died_is_back(tmp_path, dead):
    flag, port = tmp_path / 'flag', free_port()
    pause = dict(type='WaitOnce', step=6, rank=dead, flag=str(flag))
    line = words(tmp_path, launched(STEPS, pause), '--resume', '--max-restarts', 2, ranks=1)

    def machine(number):
        return forked(*line, env=dict(NNODES=2, PORT=port, NODE_RANK=number))

    with machine(1 - dead) as survivor:
        with machine(dead) as victim:
            wait_until(flag.exists, 120)
            for process in psutil.Process(victim.pid).children(recursive=True):
                process.suspend()
            victim.kill()
        with machine(dead) as back:
            outputs = [each.communicate(timeout=140)[0] for each in (back, survivor)]
    assert (back.returncode, survivor.returncode) == (0, 0), outputs
    check_is_the_unbroken_run(tmp_path, STEPS)


@pytest.mark.slow
@pytest.mark.stack
def test_a_mistake_on_the_first_machine_ends_the_second_too(tmp_path):
    faults = [fault('fail', 6, restart=number) for number in range(3)]
    line = words(tmp_path, launched(STEPS, *faults), '--max-restarts', 3, ranks=1)
    env = dict(NNODES=2, PORT=free_port())
    with forked(*line, env=env | dict(NODE_RANK=1)) as second:
        output = forked_output(*line, env=env | dict(NODE_RANK=0), status=1)
        second.communicate(timeout=30)
    assert second.returncode == 1 and 'this error has come twice at the same step' in output


@pytest.mark.slow
def test_a_stop_holds_although_a_rank_is_killed_as_it_saves(tmp_path):
    faults = fault('signal_rank', 5, name='SIGTERM'), fault('die_within_save', 5)
    forked_output(*words(tmp_path, launched(STEPS, *faults), '--max-restarts', 2), status=143)
    assert log_text(tmp_path / 'run').count('System environment') == 1


@pytest.mark.parametrize('ranks', [2, None])
@pytest.mark.slow
def test_a_validation_that_failed_shows_in_the_status(tmp_path, ranks):
    faults = [
        fault('fail', 6 if ranks else 12, at='after_val_iter'),
        fault('signal_rank', 14, name='SIGKILL'),
    ]
    config = with_validation(launched(EPOCHS, *faults[: ranks or 1]), 1)
    line = words(tmp_path, config, *('--max-restarts', 1) * bool(ranks), ranks=ranks)
    assert '[validation_failed]' in forked_output(*line, status=3)
    assert report(tmp_path / 'run')['status'] == 'finished'


def test_launcher_that_waits_for_another_machine_ends_at_a_signal(tmp_path):
    port = free_port()
    with forked(*words(tmp_path, launched(EPOCHS)), env=dict(NNODES=2, PORT=port)) as launcher:
        sockets = psutil.Process(launcher.pid).net_connections
        wait_until(lambda: any(socket.laddr.port == port for socket in sockets()), 120)
        launcher.terminate()
        assert launcher.wait(10) == -signal.SIGTERM


@pytest.mark.slow
@pytest.mark.stack
def test_mistake_in_the_config_is_tried_once(tmp_path):
    config = launched(EPOCHS, optim_wrapper=dict(optimizer=dict(type='SGD', lr=0.1, momemtum=0.9)))
    output = forked_output(*words(tmp_path, config, '--max-restarts', 3), status=1)
    assert 'no restart, since the job failed before it had trained a step' in output
    assert log_text(tmp_path / 'run').count('System environment') == 1
    assert 'momemtum' in report(tmp_path / 'run')['error']


@pytest.mark.parametrize(
    ('error', 'times', 'has_trained', 'restarts'),
    [
        (RuntimeError('CUDA error: uncorrectable ECC error'), 1, True, True),
        (RuntimeError('size mismatch'), 2, True, False),
        (KeyError('img'), 1, False, False),
        (FileNotFoundError('labels.json'), 1, False, False),
        (OSError('Stale file handle'), 3, False, True),
        (DeliberateError('10 steps in a row'), 1, True, False),
    ],
)
def test_which_errors_are_worth_a_restart(error, times, has_trained, restarts):
    assert (why_not_restart(error, times, has_trained) is None) == restarts


@pytest.mark.slow
def test_stock_runner_dies_of_a_signal_and_refuses_restarts(tmp_path):
    config = launched(EPOCHS, runner_type='Runner')
    with paused_job(tmp_path, config, 600, ranks=1) as (launcher, processes):
        launcher.terminate()
        assert launcher.wait(20) == 143
        wait_until(lambda: all(map(is_gone, processes)), 15)
    output = forked_output(*words(tmp_path, config, '--max-restarts', 1, ranks=1), status=1)
    assert "--max-restarts needs runner_type = 'ResilientRunner'" in output


def test_status_of_a_run_on_another_machine(tmp_path, capsys):
    train(0, tmp_path, saving(job(EPOCHS)))
    (path,) = tmp_path.glob('*/mmext/status.rank0.jsonl')
    start = json.loads(path.read_text().splitlines()[0]) | dict(place='elsewhere')
    (path.parent / 'alive.json').unlink(missing_ok=True)
    for age, status in ((10, 'running'), (1000, 'killed')):
        path.write_text(json.dumps(start | dict(time=start['time'] - age)) + '\n')
        assert report(tmp_path)['status'] == status


@pytest.mark.slow
@pytest.mark.stack
def test_a_crash_ends_a_rank_that_cannot_hear_torchrun_once_it_has_saved(tmp_path):
    """Rank 0 sleeps as it would wait in NCCL. It is writing a checkpoint when rank 1 dies."""
    faults = [
        fault('save_slowly', 3, seconds=4),
        fault('wait', 4, seconds=100),
        fault('signal_rank', 4, rank=1, name='SIGKILL'),
    ]
    output = forked_output(*words(tmp_path, launched(STEPS, *faults)), status=1)
    assert 'closing signal SIGTERM' in output and 'forcefully exiting' not in output
    assert (tmp_path / 'run/last_checkpoint').read_text().endswith('iter_4.pth')
