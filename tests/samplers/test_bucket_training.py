"""SizeBucketBatchSampler under real Runners, with a real detector and DINO's pipeline."""

import re

import pytest
import torch
from mmengine.registry import DATASETS

from tests.engine.jobs import EPOCHS, STEPS, resuming, state_of
from tests.engine.jobs import train as train_toy
from tests.engine.test_rollback import JOLT, diverged, long_job
from tests.support.detectors import detector_config
from tests.support.faults import in_step
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.shapes import DINO, THE_LINE, stock_loader, write_labels, write_photos
from tests.support.toy import Numbered, toy_loader

TWO_EPOCHS, TWELVE_STEPS = EPOCHS | dict(max_epochs=2), STEPS | dict(max_iters=12)


def bucket_job(folder, loop=TWO_EPOCHS, loader=None, **overrides):
    """24 images of one size, so that a step's images have one shape if they share its draws."""
    if not (folder / 'labels.json').exists():
        write_photos(folder, 1, 16)
        (file,) = folder.glob('*.jpg')
        size = map(int, file.stem.split('x'))
        image = *size, [[2, 2, 20, 20]]
        for number in range(24):
            (folder / f'{number}.jpg').write_bytes(file.read_bytes())
        write_labels(folder / 'labels.json', [(f'{number}.jpg', *image) for number in range(24)])
    config = detector_config(
        runner_type='ResilientRunner',
        resilience=dict(hooks=False, share_datasets=False),
        train_cfg=loop,
        randomness=dict(seed=0),
        log_processor=dict(by_epoch='max_epochs' in loop),
        default_hooks=dict(checkpoint=dict(type='CheckpointHook', by_epoch=False, interval=4)),
    )
    config['model']['bbox_head']['num_classes'] = 1
    config['train_dataloader'] = stock_loader(DINO, folder, 16) | THE_LINE | (loader or {})
    return config | overrides


def train(rank, work_dir, config):
    """Each step's images with their shapes, and the weights."""
    seen = []

    def note(runner, data_batch, **_):
        seen.append([(s.img_id, s.img_shape) for s in data_batch['data_samples']])

    runner = build(work_dir, config, [On(before_train_iter=note)])
    runner.train()
    runner.train_dataloader._iterator = None
    return seen, state_of(runner)


def steps_of(ranks):
    steps = [sorted(sum(step, [])) for step in zip(*(seen for seen, _ in ranks), strict=True)]  # noqa: RUF017
    shapes = [{shape for _, shape in step} for step in steps]
    assert set(map(len, shapes)) == {1} and len(set.union(*shapes)) > 3
    return steps


@pytest.mark.stack
@pytest.mark.parametrize(
    ('loop', 'sampler'), [(TWO_EPOCHS, 'DefaultSampler'), (TWELVE_STEPS, 'InfiniteSampler')]
)
def test_a_resumed_job_is_the_unbroken_one_on_any_ranks(tmp_path, loop, sampler):
    def job(**loader):
        return bucket_job(tmp_path / 'data', loop, dict(loader, sampler=dict(type=sampler)))

    whole = run_ranks(train, 2, tmp_path / 'a', job(num_workers=1, persistent_workers=True))
    steps = steps_of(whole)
    assert sorted(number for step in steps[6:] for number, _ in step) == list(range(24))
    checkpoint = tmp_path / 'a/iter_4.pth'
    position = torch.load(checkpoint, weights_only=False)['mmext']
    assert set(map(type, position['last_batch'])) == {int}

    rest = run_ranks(train, 2, tmp_path / 'b', resuming(job(), checkpoint))
    assert rest == [(seen[4:], state) for seen, state in whole]
    assert 'The order of samples is exact' in log_text(tmp_path / 'b')
    assert steps_of([train(0, tmp_path / 'c', resuming(job(), checkpoint))]) == steps[4:]


def test_on_twice_the_ranks_the_steps_keep_their_shapes(tmp_path):
    config = bucket_job(tmp_path / 'data', loader=dict(batch_size=4))
    whole = steps_of([train(0, tmp_path / 'a', config)])
    rest = run_ranks(train, 2, tmp_path / 'b', resuming(config, tmp_path / 'a/iter_4.pth'))
    assert steps_of(rest) == whole[4:]


@pytest.mark.stack
def test_the_stock_runner_shares_shapes_as_a_run_without_seeded_steps_does(tmp_path):
    config = bucket_job(tmp_path / 'data', loader=dict(num_workers=1))
    config['resilience']['seed_steps'] = False
    unseeded = run_ranks(train, 2, tmp_path / 'a', config)
    del config['runner_type']
    stock = run_ranks(train, 2, tmp_path / 'b', config)
    assert steps_of(stock) == steps_of(unseeded)


@pytest.mark.slow
def test_spawned_workers_share_shapes(tmp_path):
    workers = dict(num_workers=1, persistent_workers=True, multiprocessing_context='spawn')
    config = bucket_job(tmp_path / 'data', loader=workers)
    assert len(steps_of([train(0, tmp_path / 'a', config)])) == 24


def test_a_stand_in_has_the_shape_of_its_step(tmp_path):
    config = bucket_job(tmp_path / 'data', loader=dict(batch_size=4))
    (tmp_path / 'data/3.jpg').write_bytes(b'')
    steps = steps_of([train(0, tmp_path / 'a', config)])
    assert 3 not in {number for step in steps for number, _ in step}
    assert [finding['kind'] for finding in findings(tmp_path / 'a')] == ['bad_sample']


class RandomSize:
    def __call__(self, results):
        return dict(results, inputs=results['inputs'].repeat(1, torch.randint(1, 9, ()), 1))


@DATASETS.register_module(force=True)
class Stretched(Numbered):
    """The model stacks its images, and so fails unless a batch shares its size."""

    def __init__(self, size):
        super().__init__(size)
        self.pipeline.transforms.append(RandomSize())


def test_after_a_rollback_it_ends_as_the_run_that_never_took_those_steps(tmp_path):
    loader = toy_loader(dataset=dict(type='Stretched', size=24)) | THE_LINE
    hit = train_toy(0, tmp_path / 'a', long_job('epochs', JOLT, loader=loader))
    (finding,) = diverged(tmp_path / 'a')
    first, last = map(int, re.findall(r'leaves out steps (\d+) to (\d+)', finding['message'])[0])
    skips = [in_step('with_nan', step) for step in range(first, last + 1)]
    assert (
        hit.state == train_toy(0, tmp_path / 'b', long_job('epochs', *skips, loader=loader)).state
    )
