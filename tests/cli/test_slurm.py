"""tools/slurm_train.sh, with scripts that play Slurm's commands."""

import pytest
from mmengine.config import Config

from mmext.dist.env import free_port
from tests.engine.jobs import EPOCHS, report
from tests.support.faults import fault
from tests.support.ranks import output_of

from .test_survival import check_is_the_unbroken_run, launched

COMMANDS = dict(
    srun="""
while [[ $1 == -* ]]; do shift; done
export SLURM_NTASKS=2 MASTER_ADDR=127.0.0.1
SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &
SLURM_PROCID=0 SLURM_LOCALID=0 "$@"
status=$?; wait; exit $status
""",
    scontrol='[ "$*" = "requeue 7" ] && touch "$0.requeued"',
    sbatch="""
[ "$1" = --test-only ] && exit
printf '%s\\n' "$@" >"$0.options"
for word; do [[ $word == --output=* ]] && log=${word#--output=}; done
echo '7;cluster'
export SLURM_JOB_ID=7 SLURM_RESTART_COUNT=0
until sh -c "${@: -1}" >>"${log//%%/%}" 2>&1; do
    status=$?
    rm "${0%/*}/scontrol.requeued" 2>/dev/null || exit $status
    SLURM_RESTART_COUNT=$((SLURM_RESTART_COUNT + 1))
done
""",
)


@pytest.fixture
def submit(tmp_path, forks):
    folder = tmp_path / "it's 100% $(mine)"
    folder.mkdir()
    for name, script in COMMANDS.items():
        (tmp_path / name).write_text(f'#!/bin/bash\n{script}')
        (tmp_path / name).chmod(0o755)

    def run(config, *flags, status=0, **env):
        Config(config).dump(folder / 'job.py')
        env |= dict(PATH=f'{tmp_path}:/usr/bin:/bin', GPUS=2, PORT=free_port(), SLURM_JOB_ID=None)
        words = 'tools/slurm_train.sh', 'main', 'my job', folder / 'job.py', folder / 'run'
        return folder, output_of(*words, *flags, env=env | forks, status=status)

    return run


def warning(step, restart=0):
    options = dict(name='SIGUSR1', restart=restart)
    return [fault('signal_rank_and_workers', step, rank=rank, **options) for rank in (0, 1)]


@pytest.mark.slow
def test_warned_job_is_requeued_and_resumes(tmp_path, submit):
    folder, output = submit(
        launched(EPOCHS, *warning(6)), WARN_SECONDS=90, SRUN_ARGS='--gpus-per-task=1'
    )
    options = (tmp_path / 'sbatch.options').read_text().splitlines()
    assert {'--requeue', '--signal=USR1@90', '--job-name=my job', '--wait'} <= set(options)
    assert [word for word in options if 'gpu' in word] == ['--gpus-per-task=1', '--gpu-bind=none']
    assert 'Restart 1 goes on after step 7' in output
    assert [event['kind'] for event in report(folder / 'run')['timeline']] == [
        'stopped',
        'restarted',
    ]
    check_is_the_unbroken_run(folder, EPOCHS)


@pytest.mark.slow
def test_cancelled_job_is_not_requeued(submit):
    folder, _ = submit(launched(EPOCHS, fault('signal_rank', 6, name='SIGTERM')), status=143)
    assert report(folder / 'run')['status'] == 'stopped'


@pytest.mark.slow
def test_stock_runner_trains_on_after_the_warning(submit):
    folder, _ = submit(launched(EPOCHS, *warning(6), runner_type='Runner'))
    assert (folder / 'run/iter_18.pth').exists()


@pytest.mark.slow
def test_restarts_after_a_crash_and_a_hang(submit):
    faults = [fault('fail', 5, rank=1), fault('wait', 9, restart=1, seconds=600)]
    config = launched(EPOCHS, *faults, dict(type='HangWatchdogHook', timeout=3))
    folder, output = submit(config, '--max-restarts=2')
    assert 'Restart 1 goes on after step 5' in output and 'Restart 2 goes on after step 9' in output
    assert not list(folder.glob('run/.reports*'))
    check_is_the_unbroken_run(folder, EPOCHS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ('faults', 'status', 'runs'),
    [
        ([fault('fail', 5, restart=number) for number in range(3)], 1, 2),
        ([fault('signal_rank', 5, name='SIGTERM'), fault('die_within_save', 5)], 143, 1),
    ],
    ids=['a mistake', 'a stop'],
)
def test_what_no_restart_follows(submit, faults, status, runs):
    folder, _ = submit(launched(EPOCHS, *faults), '--max-restarts', 3, status=status)
    assert len(list(folder.glob('run/*/mmext'))) == runs
