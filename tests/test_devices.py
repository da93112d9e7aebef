import os
import sys
from argparse import Namespace
from contextlib import nullcontext

import pytest
import torch
from mmengine.config import Config

import mmext
from mmext.cli import main
from mmext.cli.launch import build_runner
from mmext.dist import devices
from mmext.dist.rank_setup import setting_up_rank
from tests.support.ranks import output_of
from tests.support.runs import build, plain_config

VISIBLE = 'CUDA_VISIBLE_DEVICES'


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setattr(os, 'environ', {})
    monkeypatch.setattr(devices, 'driver_started', lambda: False)


def test_numbers_index_into_the_inherited_list():
    os.environ[VISIBLE] = '4, 5,GPU-abc,7'
    mmext.select_devices([2, 3])
    assert os.environ[VISIBLE] == 'GPU-abc,7'
    mmext.select_devices([2, 3])  # As each rank does again.
    assert os.environ[VISIBLE] == 'GPU-abc,7'
    mmext.select_devices(1)
    assert os.environ[VISIBLE] == '5'


@pytest.mark.parametrize(
    ('given', 'order'),
    [
        ({}, 'PCI_BUS_ID'),
        (dict(CUDA_DEVICE_ORDER='FASTEST_FIRST'), 'FASTEST_FIRST'),
        ({VISIBLE: '0,1'}, None),  # Another order would make them other GPUs.
    ],
)
def test_numbers_are_those_of_nvidia_smi(given, order):
    os.environ.update(given)
    mmext.select_devices([1])
    assert os.environ.get('CUDA_DEVICE_ORDER') == order


@pytest.mark.parametrize('runner_type', ['Runner', 'ResilientRunner'])
@pytest.mark.parametrize(('gpus', 'expected'), [(1, 0), (8, 5)])
def test_slurm_task_takes_a_gpu_that_it_can_see(monkeypatch, runner_type, gpus, expected):
    """MMEngine's own start under Slurm, up to where it chooses the device."""

    def set_device(index):
        raise SystemExit((index, os.environ['LOCAL_RANK']))

    os.environ.update(SLURM_PROCID='5', SLURM_LOCALID='5', SLURM_NTASKS='8', SLURM_NODELIST='a')
    monkeypatch.setattr('subprocess.getoutput', lambda _: '127.0.0.1')
    for module in ('mmengine.device', 'mmext.dist.rank_setup'):
        monkeypatch.setattr(f'{module}.get_device', lambda: 'cuda')
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: gpus)
    monkeypatch.setattr(torch.cuda, 'set_device', set_device)
    config = Config(plain_config([], runner_type=runner_type, launcher='slurm', work_dir='.'))
    with pytest.raises(SystemExit) as chosen:
        build_runner(config, Namespace(max_restarts=0, launcher='slurm', command='train'))
    assert chosen.value.code == (expected, str(expected)) and os.environ['SLURM_LOCALID'] == '5'


@pytest.mark.parametrize('inherited', ['4,5', ''])
def test_never_outside_the_inherited_list(inherited):
    os.environ[VISIBLE] = inherited
    with pytest.raises(ValueError, match=r'visible_devices=\[2\] reaches outside'):
        mmext.select_devices([2])
    assert os.environ[VISIBLE] == inherited


@pytest.mark.parametrize('choice', [[], [1, 1], [-1], '2,3'])
def test_bad_choices(choice):
    with pytest.raises(ValueError, match='visible_devices'):
        mmext.select_devices(choice)


def test_too_late_is_an_error_unless_nothing_would_change(monkeypatch):
    mmext.select_devices([2, 3])
    monkeypatch.setattr(devices, 'driver_started', lambda: True)
    mmext.select_devices([2, 3])
    with pytest.raises(RuntimeError, match=r'too late .* CUDA_VISIBLE_DEVICES=1 in the shell'):
        mmext.select_devices([1])
    assert os.environ[VISIBLE] == '2,3'


@pytest.mark.parametrize(
    ('flags', 'expected'), [([], '96,97'), (['--devices', '0'], '94'), (['--devices', 'cpu'], '')]
)
def test_commands_choose_before_any_import_can_start_cuda(tmp_path, monkeypatch, flags, expected):
    monkeypatch.undo()
    (tmp_path / 'spy.py').write_text(
        'import os, sys\n'
        f'print("sees", os.environ["{VISIBLE}"], "mmengine.device" in sys.modules)\nsys.exit(0)'
    )
    (tmp_path / 'c.py').write_text(
        "custom_imports = dict(imports=['mmext', 'spy'])\nvisible_devices = [2, 3]"
    )
    words = (sys.executable, '-m', 'mmext', 'train', 'c.py', *flags)
    output = output_of(*words, cwd=tmp_path, env={VISIBLE: '94,95,96,97'})
    assert f'sees {expected} False' in output


def test_a_gpu_that_does_not_exist(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
    (tmp_path / 'c.py').write_text('visible_devices = [2, 7]')
    assert main(['train', str(tmp_path / 'c.py')]) == 2
    assert 'visible_devices=[2, 7] gives 1 usable GPUs' in capsys.readouterr().err


@pytest.fixture
def device_files(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, '_DEVICE_FILES', tmp_path)
    (tmp_path / 'nvidiactl').touch()
    return tmp_path


@pytest.mark.parametrize(
    ('given', 'has_gpu', 'sign'),
    [
        ({}, False, None),
        ({}, True, 'nvidia3'),
        ({VISIBLE: '0,1'}, False, f'{VISIBLE}=0,1'),
        ({VISIBLE: '', 'SLURM_JOB_ID': '7', 'SLURM_JOB_GPUS': '0'}, True, None),
        ({VISIBLE: 'NoDevFiles'}, True, None),
        (dict(SLURM_JOB_ID='7'), True, None),
        (dict(SLURM_JOB_ID='7', SLURM_STEP_GPUS='0'), False, 'SLURM_STEP_GPUS=0'),
    ],
)
def test_a_job_with_gpus_does_not_train_on_the_cpu(device_files, given, has_gpu, sign):
    os.environ.update(given)
    if has_gpu:
        (device_files / 'nvidia3').touch()
    config = plain_config([], runner_type='ResilientRunner')
    with pytest.raises(ValueError, match=f'{sign}.*--devices cpu') if sign else nullcontext():
        build(device_files, config)
    mmext.select_devices('cpu')
    build(device_files, config)


@pytest.mark.parametrize(
    ('cuda', 'remedy'), [(None, 'CONDA_OVERRIDE_CUDA=12.8 make env'), ('13.0', 'of 13 or more')]
)
@pytest.mark.parametrize(
    'words', ['train c.py --nproc 2', 'test c.py c.py', 'predict c.py c.py . -o m.csv']
)
def test_each_command_says_why(device_files, monkeypatch, capsys, words, cuda, remedy):
    monkeypatch.chdir(device_files)
    monkeypatch.setattr(torch.version, 'cuda', cuda)
    (device_files / 'c.py').write_text('visible_devices = [2, 3]')
    assert main(words.split()) == 2
    error = capsys.readouterr().err
    assert 'this job has GPUs (visible_devices=[2, 3])' in error and remedy in error


def test_nccl_that_cannot_reach_the_other_tasks_gpus(monkeypatch):
    os.environ['SLURM_LOCALID'] = '1'
    monkeypatch.setattr('mmext.dist.rank_setup.get_device', lambda: 'cuda')
    monkeypatch.setattr(torch.cuda, 'device_count', lambda: 1)
    with (
        pytest.raises(ValueError, match='--gpu-bind=none'),
        setting_up_rank(dict(launcher='slurm')),
    ):
        raise RuntimeError(
            "NCCL error in: NCCLUtils.cpp:77, Cuda failure 101 'invalid device ordinal'"
        )
