"""On whatever ranks come back, a job makes the same updates from the same images."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mmengine.registry import MODELS

from mmext.core.errors import JobStopped
from mmext.engine.resume.global_batch import divide, join, split
from tests.support.faults import fault, in_step, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import build, log_text
from tests.support.toy import ToyNet, toy_loader

from .jobs import EPOCHS, STEPS, both_loops, edited, job, resuming, train

SIZES = (24, 24)


def parameters(outcome):
    """With their averages. BatchNorm's statistics follow each batch, and not each step."""
    state = {name.replace('module.', ''): value for name, value in outcome.state.items()}
    return {k: torch.tensor(v) for k, v in state.items() if k.endswith(('weight', 'bias'))}


def images(outcomes):
    return [
        sorted(n for batch in step for n in batch)
        for step in zip(*(o.batches for o in outcomes), strict=True)
    ]


@both_loops
@pytest.mark.parametrize(('before', 'after', 'workers'), [(2, 1, 1), (4, 2, 0)])
def test_on_half_the_ranks_it_is_the_unbroken_run(tmp_path, loop, before, after, workers):
    """Step 5 lies within an accumulation."""
    loader = toy_loader(sizes=SIZES, num_workers=workers)
    config = job(loop, loader, auto_scale_lr=dict(enable=True, base_batch_size=2))
    whole = run_ranks(train, before, tmp_path / 'a', config)
    rest = run_ranks(train, after, tmp_path / 'b', resuming(config, tmp_path / 'a/iter_5.pth'))
    assert images(rest) == images(whole)[5:] and rest[0].rates == whole[0].rates[5:]
    torch.testing.assert_close(parameters(rest[0]), parameters(whole[0]))
    log = log_text(tmp_path / 'b')
    assert f'each of {after} ranks takes 2 x 2 in a step' in log and 'samples is exact' in log

    back = run_ranks(train, before, tmp_path / 'c', resuming(config, tmp_path / 'b/iter_10.pth'))
    torch.testing.assert_close(parameters(back[0]), parameters(whole[0]))


def test_on_more_ranks_the_batches_are_smaller(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=SIZES, batch_size=4))
    whole = train(0, tmp_path / 'a', config)
    rest = run_ranks(train, 2, tmp_path / 'b', resuming(config, tmp_path / 'a/iter_5.pth'))
    assert images(rest) == images([whole])[5:] and rest[1].rates == whole.rates[5:]
    assert {len(batch) for batch in rest[1].batches} == {2}


@pytest.mark.parametrize('scales', [True, False])
def test_where_the_numbers_do_not_divide(tmp_path, scales):
    config = job(
        STEPS, toy_loader(sizes=SIZES), auto_scale_lr=dict(enable=scales, base_batch_size=4)
    )
    whole = run_ranks(train, 2, tmp_path / 'a', config)
    rest = run_ranks(train, 3, tmp_path / 'b', resuming(config, tmp_path / 'a/iter_8.pth'))
    assert list(map(len, images(rest))) == [3] * 12
    assert rest[0].rates == pytest.approx(np.array(whole[0].rates[8:]) * (0.75 if scales else 1))
    assert "nearest to the job's 16" in log_text(tmp_path / 'b')
    again = run_ranks(train, 2, tmp_path / 'c', resuming(config, tmp_path / 'b/iter_12.pth'))
    assert again[0].rates == pytest.approx(whole[0].rates[12:])


def test_global_batch_from_the_start_and_an_edit_afterwards(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=SIZES), randomness=dict(seed=0))
    two = run_ranks(train, 2, tmp_path / 'two', config)
    config['resilience']['global_batch'] = 16
    one = train(0, tmp_path / 'one', config)
    assert images([one]) == images(two) and one.rates == two[0].rates
    torch.testing.assert_close(parameters(one), parameters(two[0]))
    slower = edited(config, {'optim_wrapper.optimizer.lr': 0.005, 'resilience.global_batch': None})
    rest = train(0, tmp_path / 'rest', resuming(slower, tmp_path / 'one/iter_7.pth'))
    assert rest.rates == pytest.approx(np.array(one.rates[7:]) / 2)


def test_a_batch_size_that_the_user_has_fitted_to_the_new_ranks_stands(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=SIZES))
    run_ranks(train, 2, tmp_path / 'a', config)
    fitted = edited(config, {'train_dataloader.batch_size': 4})
    rest = train(0, tmp_path / 'b', resuming(fitted, tmp_path / 'a/iter_5.pth'))
    assert [len(batch) for batch in rest.batches] == [4] * 31


def test_a_script_that_resumes_by_itself(tmp_path):
    config = job(EPOCHS, toy_loader(sizes=SIZES), custom_hooks=[])
    run_ranks(train, 2, tmp_path / 'a', config)
    runner = build(tmp_path / 'b', config)
    runner.resume(str(tmp_path / 'a/iter_5.pth'))
    runner.train()
    assert runner.iter == 36 and len(runner.train_dataloader) == 12


@pytest.mark.parametrize('end', [fault('signal_rank', 5, name='SIGTERM'), fault('fail', 6)])
def test_a_stop_and_a_nan_within_steps_of_several_batches(tmp_path, end):
    config = job(
        STEPS, toy_loader(sizes=SIZES), resume=True, randomness=dict(seed=0), default_hooks={}
    )
    config['resilience']['global_batch'] = 24
    config = with_faults(config, in_step('with_nan', 3))
    with pytest.raises((JobStopped, RuntimeError)):
        train(0, tmp_path, with_faults(config, end))
    rest = train(0, tmp_path, config)
    assert len(rest.batches) == 14 and rest.state == train(0, tmp_path / 'b', config).state


@MODELS.register_module(force=True)
class UpdatesByItself(ToyNet):
    def train_step(self, data, optim_wrapper):
        loss, terms = self.parse_losses(self(**data, mode='loss'))
        optim_wrapper.zero_grad()
        optim_wrapper.backward(loss)
        optim_wrapper.step()
        return terms


def test_a_model_that_updates_by_itself_does_so_once_a_step(tmp_path):
    config = job(STEPS, resilience=dict(global_batch=6), randomness=dict(seed=0))
    config['optim_wrapper']['accumulative_counts'] = 1
    own = train(0, tmp_path / 'a', config | dict(model=dict(type='UpdatesByItself')))
    assert own.state == train(0, tmp_path / 'b', config).state


@MODELS.register_module(force=True)
class PooledNet(ToyNet):
    def __init__(self):
        super().__init__()
        self.layers.insert(1, torch.nn.AdaptiveAvgPool2d(1))


def test_batch_norm_after_global_pooling_never_gets_one_image(tmp_path):
    config = job(STEPS, model=dict(type='PooledNet'), resilience=dict(global_batch=4))
    assert {len(batch) for batch in train(0, tmp_path, config).batches} == {2}


def test_what_cannot_be_kept_is_refused(tmp_path):
    batches = dict(type='MultiDataAspectRatioBatchSampler')
    config = job(
        EPOCHS, toy_loader('DefaultSampler', batches, batch_size=[1, 3]), default_scope='mmdet'
    )
    with pytest.raises(ValueError, match='global_batch=8 does not go with a batch_size for each'):
        train(0, tmp_path, config | dict(resilience=dict(global_batch=8)))


@settings(derandomize=True, max_examples=200)
@given(st.integers(1, 64), st.integers(1, 64), st.integers(1, 32))
def test_no_batch_grows_and_the_total_is_near(before, after, size):
    wanted = before * size / after
    batches, each = divide(wanted, size)
    assert 1 <= each <= size and abs(batches * each - wanted) <= max(1, 0.15 * wanted)
    assert before % after or (batches, each) == (before // after, size)


def test_batches_are_joined_for_the_hooks_if_they_can_be():
    batches = [dict(inputs=dict(a=[n, None], b=torch.full((2, 3), n)), kind='x') for n in (1, 2)]
    joined, sizes = join(batches)
    assert joined['inputs']['a'] == [1, None, 2, None] and joined['inputs']['b'].shape == (4, 3)
    assert str(split(joined, sizes)) == str(batches)
    boxes = [dict(inputs=torch.ones(2, 3), boxes=torch.ones(n, 6)) for n in (5, 7)]
    assert join(boxes) == (boxes[0], [])
