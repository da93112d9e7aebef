"""Programs, configs, checkpoints and records made with a release work with this version."""

import json
from importlib import import_module
from itertools import islice
from pathlib import Path

import mmdet.registry
import pytest
from mmengine.config import Config
from mmengine.dataset import DefaultSampler, InfiniteSampler
from torch.utils.data import BatchSampler

import mmext
from mmext.cli import main
from tests.support.ranks import python, run_ranks

from . import freeze

RELEASE = Path(__file__).parent / '0.1.0'


def frozen(name):
    return json.loads((RELEASE / f'{name}.json').read_text())


@pytest.mark.parametrize(('name', 'was'), frozen('names').items())
def test_name_keeps_its_paths_and_arguments(name, was):
    thing = getattr(mmext, name)
    assert getattr(import_module(was['module']), name) is thing
    if name[0].isupper():
        assert getattr(mmdet.registry, was['registry'] or 'DATA_SAMPLERS').get(name) is thing
    now = freeze.arguments(thing)
    named = [argument for argument in was['arguments'] if not argument[1].startswith('VAR_')]
    assert now[: len(named)] == named
    assert all(argument in now for argument in was['arguments'])
    assert all(argument in was['arguments'] for argument in now if argument[2] == 'required')
    assert [member for member in was['members'] if not hasattr(thing, member)] == []


def test_pure_python_config_imports_by_the_released_paths(tmp_path):
    names = frozen('names')
    lines = [
        f'from {was["module"]} import {name}\nuse_{name} = dict(type={name})'
        for name, was in names.items()
    ]
    (tmp_path / 'pure.py').write_text('\n'.join(lines))
    config = Config.fromfile(tmp_path / 'pure.py')
    assert all(config[f'use_{name}'].type is getattr(mmext, name) for name in names)


def test_modules_that_came_with_the_package():
    code = 'import mmext; print(mmext.devices.select_devices.__name__, mmext.version.__version__)'
    assert f'select_devices {mmext.__version__}' in python(code)


@pytest.mark.parametrize('module', frozen('modules'))
def test_module_keeps_its_functions_and_classes(module):
    missing = [n for n in frozen('modules')[module] if not hasattr(import_module(module), n)]
    assert missing == []


@pytest.mark.parametrize('kind', [DefaultSampler, InfiniteSampler])
def test_helpers_of_the_released_loop(kind):
    from mmext.sampling.loop import EndlessBatches

    from mmext.sampling.orders import iterates_as

    sampler = kind(range(6), shuffle=False)
    batches = EndlessBatches(BatchSampler(sampler, 2, drop_last=False), start=4)
    assert list(islice(batches, 3)) == [[2, 3], [4, 5], [0, 1]]
    assert iterates_as(sampler) == ('mmengine', kind.__name__)


@pytest.mark.parametrize(('command', 'was'), frozen('flags').items())
def test_command_keeps_its_flags(command, was):
    now = freeze.flags()[command]
    assert {name: now.get(name) for name in was} == was
    assert not any(required for name, (_, _, required, _) in now.items() if name not in was)
    assert [name for name in now if name[0] != '-'] == [name for name in was if name[0] != '-']


def test_samplers_keep_their_order_for_a_seed(tmp_path, fresh_cache):
    assert freeze.orders(tmp_path) == frozen('orders')


@pytest.mark.parametrize(('checkpoint', 'steps'), [('epoch_1.pth', 6), ('iter_8.pth', 8)])
def test_checkpoint_resumes_in_its_order(tmp_path, checkpoint, steps):
    config = freeze.JOBS[checkpoint] | dict(resume=True, load_from=str(RELEASE / checkpoint))
    rest = [whole[steps:] for whole in frozen('batches')[checkpoint]]
    assert run_ranks(freeze.batches, 2, tmp_path, config) == rest


def test_run_is_read_whole(tmp_path, capsys):
    assert main(['report', str(RELEASE / 'run'), '--json']) == 0
    now, was = json.loads(capsys.readouterr().out), frozen('report')
    assert {key: now[key] for key in was} == was and was['peaks'] and was['phases']
    assert main(['report', str(RELEASE / 'run'), '-o', str(tmp_path / 'page.html')]) == 0
    assert 'Time by phase' in (tmp_path / 'page.html').read_text()
