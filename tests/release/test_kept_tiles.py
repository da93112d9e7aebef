"""A job that release 0.2.0 began on adjoining scenes keeps its tiles, and a new one its own."""

import json
from pathlib import Path

import pytest

import mmext

from .tile_jobs import JOBS, steps_of, tile_job, write_chips

RELEASE = Path(__file__).parent / '0.2.0'
each_job = pytest.mark.parametrize('name', JOBS)


@pytest.fixture(autouse=True)
def _chips(tmp_path, monkeypatch, fresh_cache):
    monkeypatch.chdir(tmp_path)
    write_chips(tmp_path)


def resuming(name, checkpoint=None, options=(), **overrides):
    checkpoint = checkpoint or RELEASE / f'tiles_{name}.pth'
    return tile_job(name, options, resume=True, load_from=str(checkpoint), **overrides)


def unbroken(name, first):
    steps = json.loads((RELEASE / 'tile_steps.json').read_text())[name]
    return [step for step in steps if step[0] >= first]


def columns(steps):
    return {tile[1] for step in steps if len(step) > 2 for tile in step[1]}


@each_job
def test_it_goes_on_with_the_same_tiles_and_rates_at_every_resume(name):
    first, second = (4, 8) if name == 'resilient' else (6, 12)
    assert steps_of('a', resuming(name)) == unbroken(name, first)
    assert steps_of('b', resuming(name, Path('a', JOBS[name][1][1]))) == unbroken(name, second)


@each_job
def test_so_it_does_in_a_script_that_resumes_by_itself(name):
    steps = steps_of('a', tile_job(name), lambda r: r.resume(str(RELEASE / f'tiles_{name}.pth')))
    # The stock Runner then applies the schedule's first factor twice, so rates are left out.
    expected = unbroken(name, 4 if name == 'resilient' else 6)
    assert [step[:2] for step in steps] == [step[:2] for step in expected]


@pytest.mark.parametrize('loop', ['IterBasedTrainLoop', 'ResumableIterBasedTrainLoop'])
def test_and_under_the_stock_runner_in_the_loops_of_steps(loop):
    steps = steps_of('a', resuming('stock', train_cfg=dict(type=loop, max_iters=12)))
    assert [step[1] for step in steps[:6]] == [step[1] for step in unbroken('stock', 6)[:6]]


@each_job
def test_a_config_that_asks_for_mosaics_gets_them_from_then_on(name):
    steps = steps_of('a', resuming(name, options=dict(mosaic=True)))
    assert columns(steps) == {0, 32, 64, 88}
    later = steps_of('b', resuming(name, Path('a', JOBS[name][1][1])))
    assert columns(later) == {0, 32, 64, 88}


@each_job
def test_a_new_job_keeps_its_surface(name):
    steps = steps_of('a', tile_job(name))
    assert columns(steps) == {0, 32, 64, 88}
    assert steps_of('b', resuming(name, Path('a', JOBS[name][1][0])))[-10:] == steps[5:]


def test_a_dataset_that_cannot_be_built_again_must_say_what_it_wants():
    def resume(**options):
        config = resuming('resilient')
        loader = config['train_dataloader']
        options |= {key: value for key, value in loader['dataset'].items() if key != 'type'}
        dataset = mmext.CachedRasterDataset(**options)

        def give(runner):
            runner._train_dataloader = dict(loader, dataset=dataset)

        return steps_of('a', config, give)

    with pytest.raises(ValueError, match='give it mosaic=False'):
        resume()
    assert resume(mosaic=False) == unbroken('resilient', 4)
