"""The launch scripts, run as a user runs them."""

import pickle
import sys
from pathlib import Path

import mmdet
import pytest

from mmext.cli import main
from mmext.demo import write_demo
from mmext.dist.env import free_port
from tests.support.forked import forked_output
from tests.support.ranks import ROOT, command, output_of
from tests.support.runs import log_text

SHORT = (
    *('--cfg-options', 'train_dataloader.dataset.datasets.0.indices=12'),
    *('train_dataloader.dataset.datasets.1.indices=12', 'val_dataloader.dataset.indices=4'),
    'test_dataloader.dataset.indices=5',
)


@pytest.fixture
def config(tmp_path):
    return write_demo(tmp_path / 'my data', epochs=1)


@pytest.fixture
def srun(tmp_path):
    """Plays srun: shows its options, and runs the command as two tasks."""
    path = tmp_path / 'bin/srun'
    path.parent.mkdir()
    path.write_text(
        '#!/bin/bash\nwhile [[ $1 == -* ]]; do echo "srun $1"; shift; done\n'
        'export SLURM_NTASKS=2 MASTER_ADDR=127.0.0.1\n'
        'SLURM_PROCID=1 SLURM_LOCALID=1 "$@" &\nSLURM_PROCID=0 SLURM_LOCALID=0 "$@" && wait $!\n'
    )
    path.chmod(0o755)
    path.with_name('sbatch').symlink_to('/bin/false')  # As if it refused an option of srun's.
    return path


@pytest.mark.timeout(360)
@pytest.mark.slow
@pytest.mark.stack
def test_train_on_two_nodes_resume_under_slurm_and_test(config, srun, tmp_path, forks):
    run = tmp_path / 'run'
    words = (
        'tools/dist_train.sh',
        config,
        1,
        '--amp',
        '--auto-scale-lr',
        '--work-dir',
        run,
        *SHORT,
    )
    env = forks | dict(NNODES=2, PORT=free_port(), MASTER_ADDR='127.0.0.1')
    with command(*words, env=env | dict(NODE_RANK=1)) as second:
        output = output_of(*words, env=env | dict(NODE_RANK=0))
        second.communicate(timeout=30)
    assert second.returncode == 0
    assert '  rank 1: batch' in output and 'Mixed precision needs a GPU' in output
    assert 'Scaling the original LR by 0.888' in output  # 2 ranks x 24 images / 9 batches / 6.

    env = forks | dict(
        PATH=f'{srun.parent}:/usr/bin:/bin', GPUS=2, GPUS_PER_NODE=2, PORT=free_port()
    )
    words = ('tools/slurm_train.sh', 'main', 'my job', config, run, '--resume', *SHORT)
    output = output_of(*words, 'train_cfg.max_epochs=2', env=env | dict(SRUN_ARGS='--exclusive'))
    for option in ('--partition=main', '--job-name=my job', '--gres=gpu:2', '--exclusive'):
        assert f'srun {option}\n' in output
    assert 'without a requeue' in output and 'srun --signal=USR1@180\n' in output
    assert 'GPU number: 2' in output and 'resumed epoch: 1' in output

    out = tmp_path / 'out.pkl'
    words = ('tools/dist_test.sh', config, run / 'epoch_2.pth', 2, '--work-dir', run)
    assert 'Memory(test)' in output_of(*words, '--out', out, '--tta', *SHORT, env=forks)
    assert len(pickle.loads(out.read_bytes())) == 5


@pytest.mark.slow
@pytest.mark.stack
def test_torchruns_output_ends_with_the_ranks_error(config, tmp_path):
    words = ('-m', 'mmext', 'train', config, '--nproc', 1, '--work-dir', tmp_path)
    output = forked_output(
        *words, *SHORT, 'train_dataloader.sampler.dataset_ratio=[1,2,3]', status=1
    )
    assert 'dataset_ratio=[1, 2, 3] must list one number' in output.partition('Root Cause')[2]


@pytest.mark.slow
@pytest.mark.stack
def test_stock_mmdet_train_script(config, tmp_path):
    script = Path(mmdet.__file__).parent / '.mim/tools/train.py'
    output_of(sys.executable, script, config, '--work-dir', tmp_path, *SHORT, 'visible_devices=[1]')
    text = log_text(tmp_path)
    assert "mmext replaces mmdet's" in text and 'Memory(val)' in text
    assert 'visible_devices=[1] has NOT been applied' in text


def test_a_config_in_the_work_folder_stays_as_it_is(config):
    before = config.read_text()
    no_workers = 'train_dataloader.num_workers=0', 'train_dataloader.persistent_workers=False'
    words = 'train', str(config), '--work-dir', str(config.parent), '--resume', *SHORT, *no_workers
    assert main(words) == 0 and config.read_text() == before


@pytest.mark.parametrize(
    ('words', 'message'),
    [
        (['train', 'absent.py'], 'no config file at'),
        (['train', ROOT / 'configs/demo.py', '--cfg-options', 'lr'], "KEY=VALUE, not 'lr'"),
        (['test', ROOT / 'configs/demo.py', 'absent.pth'], 'no checkpoint at'),
        (['train', ROOT / 'configs/demo.py', '--resume', 'absent.pth'], 'no checkpoint at'),
        (['test', ROOT / 'configs/demo.py', 'last_checkpoint'], 'only names a checkpoint'),
        (['check', 'open.py'], "open.py or one of its bases is not valid Python: '(' was never"),
        (['test', ROOT / 'configs/demo.py', 'a.pth', '--show-dir', 'x'], 'need a hook that'),
        (['test', 'plain.py', 'a.pth', '--show'], 'DetVisualizationHook'),
        (['report', 'absent'], 'no folder at'),
    ],
)
def test_mistakes_get_one_line(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path('last_checkpoint').write_text('a.pth')
    Path('a.pth').touch()
    Path('open.py').write_text('model = dict(\n')
    Path('plain.py').write_text("test_dataloader = dict(dataset=dict(type='CocoDataset'))")
    assert main(list(map(str, words))) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
