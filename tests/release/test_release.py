"""Programs, configs, checkpoints and records made with a release work with this version."""

import json
import shutil
from pathlib import Path

import mmdet.registry
import mmengine.registry
import pytest
import torch
from mmengine.config import Config

import mmext
from mmext.adapter.trained_imagery import TrainedImagery
from mmext.cli import main
from mmext.evaluation.threshold import Threshold
from tests.engine.jobs import edited
from tests.support.ranks import run_ranks
from tests.support.runs import findings

from . import freeze

FIRST, SECOND = RELEASES = [Path(__file__).parent / name for name in ('0.1.0', '0.2.0')]
each_release = pytest.mark.parametrize('release', RELEASES, ids=lambda path: path.name)


def frozen(release, name):
    return json.loads((release / f'{name}.json').read_text())


def entries(name):
    return [
        (release.name, *entry) for release in RELEASES for entry in frozen(release, name).items()
    ]


@pytest.mark.parametrize(('release', 'name', 'was'), entries('names'))
def test_name_keeps_its_registry_and_arguments(release, name, was):
    thing = getattr(mmext, name)
    if was['registry'] or name in mmext.registry.REPLACED:
        registries = mmengine.registry if was['registry'] == 'FUNCTIONS' else mmdet.registry
        assert getattr(registries, was['registry'] or 'DATA_SAMPLERS').get(name) is thing
    now = freeze.arguments(thing)
    named = [argument for argument in was['arguments'] if argument[1].startswith('POSITIONAL')]
    assert now[: len(named)] == named
    assert all(argument in now for argument in was['arguments'])
    assert all(argument in was['arguments'] for argument in now if argument[2] == 'required')


def test_pure_python_config_imports_each_name(tmp_path):
    names = frozen(SECOND, 'names')
    lines = [f'from mmext import {name}\nuse_{name} = dict(type={name})' for name in names]
    (tmp_path / 'pure.py').write_text('\n'.join(lines))
    config = Config.fromfile(tmp_path / 'pure.py')
    assert all(config[f'use_{name}'].type is getattr(mmext, name) for name in names)


def test_options_and_the_one_longer_import_path():
    from mmext.core.errors import JobStopped

    now, was = freeze.options(), frozen(SECOND, 'options')
    assert was['resilience'].items() <= now['resilience'].items()
    assert set(was['base_configs']) <= set(now['base_configs'])
    assert JobStopped is mmext.JobStopped and JobStopped(15).code == 143


@pytest.mark.parametrize(('release', 'command', 'was'), entries('flags'))
def test_command_keeps_its_flags(release, command, was):
    now = freeze.flags()[command]
    if (
        command == 'predict'
    ):  # Its first word may now be a model. The half-done run has the old form.
        was = {'model': was['config']} | {
            n: v for n, v in was.items() if n not in ('config', 'checkpoint')
        }
    for name, (default, count, required, choices) in was.items():
        assert now[name][:2] == [default, count] and now[name][2] <= required
        assert set(now[name][3]) >= set(choices) and bool(now[name][3]) <= bool(choices)
    assert not any(required for name, (_, _, required, _) in now.items() if name not in was)
    assert [name for name in now if name[0] != '-'] == [name for name in was if name[0] != '-']


@each_release
def test_samplers_keep_their_order_for_a_seed(tmp_path, fresh_cache, release):
    assert freeze.orders(tmp_path) == frozen(release, 'orders')


@pytest.mark.parametrize(('checkpoint', 'steps'), [('epoch_1.pth', 6), ('iter_8.pth', 8)])
def test_checkpoint_of_the_stock_runner_resumes_in_its_order(tmp_path, checkpoint, steps):
    config = freeze.JOBS[checkpoint] | dict(resume=True, load_from=str(FIRST / checkpoint))
    rest = [whole[steps:] for whole in frozen(FIRST, 'batches')[checkpoint]]
    assert run_ranks(freeze.batches, 2, tmp_path, config) == rest


def test_stopped_job_ends_as_it_did_under_the_release(tmp_path):
    shutil.copy(SECOND / 'step_9.pth', tmp_path)
    was = frozen(SECOND, 'resumed')
    for rank, now in enumerate(run_ranks(freeze.resumed, 2, tmp_path)):
        assert now['batches'] == was[str(rank)]['batches']
        # Another version of torch may round otherwise.
        torch.testing.assert_close(now, was[str(rank)], rtol=1e-4, atol=1e-6)
    assert findings(tmp_path) == []


def test_stopped_job_takes_an_edit(tmp_path):
    shutil.copy(SECOND / 'step_9.pth', tmp_path)
    config = edited(freeze.STOPPED, {'optim_wrapper.optimizer.lr': 0.02})
    doubled = [2 * rate for rate in frozen(SECOND, 'resumed')['0']['rates']]
    assert run_ranks(freeze.resumed, 2, tmp_path, config)[0]['rates'] == pytest.approx(doubled)


def test_threshold_and_imagery_are_read_whole():
    checkpoint, was = torch.load(SECOND / 'spots.pth', weights_only=False), frozen(SECOND, 'meta')
    assert dict(Threshold.of(checkpoint)._asdict(), version=1) == dict(
        was['mmext_score_thr'], f1=None
    )
    imagery = dict(was['mmext_imagery'], encoding=((1, 0),), heeds_all_masks=False, by_file=True)
    assert dict(TrainedImagery.of(checkpoint['meta'])._asdict(), version=1) == imagery


def test_half_done_predict_is_finished(tmp_path, monkeypatch, fresh_cache):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SECOND / 'map.csv.resume', 'map.csv.resume')
    steps = []
    options = dict(resume=True, progress=lambda *step: steps.append(step))
    freeze.predict(freeze.spots_job(), SECOND / 'spots.pth', 'map.csv', **options)
    assert steps[0][1] // 2 <= steps[0][0] < steps[0][1]
    assert Path('map.csv').read_text() == (SECOND / 'map.csv').read_text()


@each_release
def test_run_is_read_whole(tmp_path, capsys, release):
    assert main(['report', str(release / 'run'), '--json']) == 0
    now, was = json.loads(capsys.readouterr().out), frozen(release, 'report')
    assert {key: now[key] for key in was} == was and was['peaks'] and was['phases']
    assert main(['report', str(release / 'run'), '-o', str(tmp_path / 'page.html')]) == 0
    assert 'Time by phase' in (tmp_path / 'page.html').read_text()
