"""After a divergence, training goes back to its last healthy checkpoint. A healthy run never does."""

import re
import signal
from contextlib import suppress

import numpy as np
import pytest
import torch
from mmengine.registry import MODELS

from mmext.core.errors import DeliberateError, JobStopped
from mmext.engine.recovery.divergence import LossWatch
from tests.support.faults import fault, in_step, with_faults, with_loss_times
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, scalars
from tests.support.toy import ToyNet, toy_loader

from .jobs import EPOCHS, STEPS, edited, job, report, saving, state_of, states, train

LONG = dict(epochs=EPOCHS | dict(max_epochs=6), steps=STEPS | dict(max_iters=72))
JOLT = in_step('with_rate', 33, rate=30)


def long_job(loop='epochs', *faults, loader=None, **overrides):
    config = job(LONG[loop], loader, resume=True, randomness=dict(seed=0))
    config['param_scheduler'] = [dict(type='CosineAnnealingLR', by_epoch=False, T_max=100)]
    config['optim_wrapper']['accumulative_counts'] = 1
    config = saving(config, by_epoch=False, interval=10, max_keep_ckpts=1)
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=1)
    return with_faults(config | overrides, *faults)


def diverged(folder):
    return [found for found in report(folder)['findings'] if found['kind'] == 'diverged']


def names(folder):
    return sorted(
        path.name for path in folder.iterdir() if path.suffix == '.pth' or '.start' in path.name
    )


@pytest.mark.stack
@pytest.mark.parametrize(
    ('loop', 'loader'),
    [
        ('epochs', toy_loader(num_workers=1, persistent_workers=True)),
        ('steps', toy_loader('InfiniteSampler')),
    ],
)
def test_it_ends_as_the_run_that_never_took_those_steps(tmp_path, loop, loader):
    hit = run_ranks(
        train, 2, tmp_path / 'hit', long_job(loop, JOLT, loader=loader | dict(batch_size=1))
    )
    (finding,) = diverged(tmp_path / 'hit')
    assert 'back to step 20, and leaves out steps 33 to 36' in finding['message']
    skips = [in_step('with_nan', step) for step in range(33, 37)]
    other = run_ranks(
        train, 2, tmp_path / 'b', long_job(loop, *skips, loader=loader | dict(batch_size=1))
    )
    assert states(hit) == states(other) and hit[1].batches[-52:] == other[1].batches[20:]
    assert names(tmp_path / 'hit') == names(tmp_path / 'b') == ['iter_72.pth']
    logged = [line for line in scalars(tmp_path / 'hit') if 'loss' in line]
    assert [line['step'] for line in logged] == list(range(1, 73))
    assert max(line['loss'] for line in logged) < 10


@pytest.mark.parametrize(
    'jolt',
    [
        in_step('with_rate', 3, rate=3000),
        in_step('with_rate', 68, rate=1e30),
        in_step('with_rate', 72, rate=3000),
        in_step('with_loss_times', 72, factor=1e5),
    ],
    ids=['before any checkpoint', 'NaN to the end', 'the last rate', 'the last gradient'],
)
def test_at_either_end_of_training(tmp_path, jolt):
    weights = train(0, tmp_path, long_job('epochs', jolt)).state['0.layers.3.weight']
    assert len(diverged(tmp_path)) == 1 and np.abs(weights).max() < 2
    saved = torch.load(tmp_path / 'iter_72.pth', weights_only=False)
    assert saved['state_dict']['layers.3.weight'].abs().max() < 2


@pytest.mark.parametrize('stop', [40, 58], ids=['under suspicion', 'after the rollback'])
def test_a_resume_knows_what_is_healthy_and_what_is_left_out(tmp_path, stop):
    config, seen = long_job('epochs', JOLT), []

    def stop_once(runner, **_):
        seen.append(runner.iter)
        if len(seen) == stop:
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(JobStopped):
        train(0, tmp_path / 'a', config, [On(before_train_iter=stop_once)])
    assert train(0, tmp_path / 'a', config).state == train(0, tmp_path / 'b', config).state
    assert len(diverged(tmp_path / 'a')) == 1 and names(tmp_path / 'a')[0] == 'iter_72.pth'


def test_a_rollback_past_an_edit_keeps_the_edited_rates(tmp_path):
    config = long_job('epochs', JOLT)
    with pytest.raises(JobStopped):
        train(0, tmp_path, with_faults(config, fault('signal_rank', 36, name='SIGTERM')))
    config = edited(config, {'optim_wrapper.optimizer.lr': 0.002})
    rates = train(0, tmp_path, config).rates
    assert diverged(tmp_path) and rates[-52:] == train(0, tmp_path / 'b', config).rates[-52:]


def test_a_slow_climb_stops_at_the_healthy_checkpoint_and_the_remedy_works(tmp_path):
    """The optimizer goes uphill from step 30 on, unless its rate is lowered."""

    def uphill(runner, **_):
        if runner.iter >= 30 and runner.optim_wrapper.param_groups[0]['initial_lr'] > 0.004:
            runner.model.layers[3].bias.data.mul_(1.2).add_(0.3)

    config, hooks = long_job(resilience=dict(max_rollbacks=2)), [On(before_train_iter=uphill)]
    with pytest.raises(
        DeliberateError, match=r'max_rollbacks=2.* Lower optim_wrapper.optimizer.lr'
    ):
        train(0, tmp_path, config, hooks)
    newest = torch.load((tmp_path / 'last_checkpoint').read_text(), weights_only=False)
    assert newest['state_dict']['layers.3.bias'].max() < 3 and len(diverged(tmp_path)) == 3
    assert all(int(name[5:-4]) <= newest['meta']['iter'] for name in names(tmp_path))
    train(0, tmp_path, edited(config, {'optim_wrapper.optimizer.lr': 0.003}), hooks)
    assert report(tmp_path)['status'] == 'finished' and len(diverged(tmp_path)) == 3


def test_weights_that_are_not_finite_are_rolled_back(tmp_path):
    train(0, tmp_path, long_job('epochs', in_step('with_rate', 30, rate=float('inf'))))
    assert 'is not finite by step 30' in diverged(tmp_path)[0]['message']


def test_steps_that_are_not_finite_are_put_down_to_weights_that_have_run_away(tmp_path):
    config = long_job('epochs', in_step('with_rate', 31, rate=1e30))
    train(0, tmp_path, saving(config, by_epoch=False, interval=30))
    assert re.match('10 steps in a row.* leaves out steps 31 to', diverged(tmp_path)[0]['message'])


def test_weights_so_wrong_that_the_loss_is_0_are_rolled_back(tmp_path):
    """As RTMDet's is, once none of its boxes overlaps a label."""

    def blind(runner):
        is_lost = lambda: runner.model.layers[3].weight.abs().max() > 5  # noqa: E731
        runner.model.register_forward_hook(lambda *c: dict(loss=c[-1]['loss'] * (not is_lost())))

    train(
        0,
        tmp_path,
        long_job('epochs', in_step('with_rate', 33, rate=300)),
        [On(before_train=blind)],
    )
    assert re.search(
        'the loss collapsed.* leaves out steps 33 to', diverged(tmp_path)[0]['message']
    )


def test_an_error_that_follows_a_runaway_is_rolled_back_by_the_next_run(tmp_path):
    def refuse_large_weights(runner, **_):
        assert runner.model.layers[3].weight.abs().max() < 100, 'no proposal'

    config, hooks = (
        long_job('epochs', in_step('with_rate', 33, rate=1e4)),
        [On(before_train_iter=refuse_large_weights)],
    )
    with pytest.raises(AssertionError, match='no proposal'):
        train(0, tmp_path, config, hooks)
    train(0, tmp_path, config, hooks)
    assert 'leaves out steps 33 to' in diverged(tmp_path)[0]['message']


@MODELS.register_module(force=True)
class OwnStep(ToyNet):
    """Its ``forward`` takes no mode."""

    def forward(self, inputs, number):
        return super().forward(inputs, number, 'loss')

    def train_step(self, data, optim_wrapper):
        loss, terms = self.parse_losses(self(**data))
        optim_wrapper.update_params(loss)
        return terms


def growing(runner, **_):
    """The weights grow several times near the end, with no harm to the loss: BatchNorm follows."""
    if runner.iter == 65:
        for parameter in runner.model.layers[0].parameters():
            parameter.data *= 20


@pytest.mark.parametrize(
    'config',
    [
        long_job('epochs', in_step('with_loss_times', 72, factor=0)),
        long_job(model=dict(type='OwnStep')),
        long_job('epochs', fault('fail', 68)),
    ],
    ids=['a last batch without a loss', 'a step of its own', 'an unrelated error'],
)
def test_weights_that_have_only_grown_are_left_alone(tmp_path, config):
    with suppress(RuntimeError):
        train(0, tmp_path, config, [On(before_train_iter=growing)])
    train(0, tmp_path, config | dict(custom_hooks=config['custom_hooks'][:1]))
    assert diverged(tmp_path) == [] and 'iter_72.pth' in names(tmp_path)


def test_a_model_with_a_step_of_its_own_is_rolled_back_too(tmp_path):
    train(0, tmp_path, long_job('epochs', JOLT, model=dict(type='OwnStep')))
    assert len(diverged(tmp_path)) == 1 and list(tmp_path.glob('*/rolled_back/iter_*.pth'))


def test_checkpoints_become_healthy_again_after_the_loss_has_gained_a_term(tmp_path):
    def add_term(runner):
        runner.model.register_forward_hook(
            lambda *c: dict(loss=c[-1]['loss'] + 15 * (runner.iter > 11))
        )

    config = long_job(
        'steps', in_step('with_rate', 190, rate=300), train_cfg=STEPS | dict(max_iters=220)
    )
    train(0, tmp_path, config, [On(before_train=add_term)])
    assert diverged(tmp_path)[0]['back_to'] == 180


def test_checkpoints_from_before_max_keep_ckpts_stay(tmp_path):
    config = saving(long_job(train_cfg=EPOCHS), interval=1)
    train(0, tmp_path, config)
    train(
        0,
        tmp_path,
        saving(edited(config, {'train_cfg.max_epochs': 5}), interval=1, max_keep_ckpts=1),
    )
    assert names(tmp_path) == [f'epoch_{number}.pth' for number in (1, 2, 3, 5)]


def test_a_hook_that_cannot_save_before_the_first_step_does_no_harm(tmp_path):
    def divide(runner, checkpoint):
        checkpoint['mean'] = 1 / runner.iter

    assert len(train(0, tmp_path, long_job(), [On(before_save_checkpoint=divide)]).batches) == 72


def harder_data(runner, data_batch, **_):
    if runner.iter >= 30:
        data_batch['inputs'] = [image * 300 for image in data_batch['inputs']]


def heavier_loss(runner, **_):
    if runner.iter == 30:
        with_loss_times(runner, 100)


def loss_that_starts_near_0(runner):
    weigh = lambda *call: dict(loss=call[-1]['loss'] * min(1, 1e-4 * 1.5**runner.iter))  # noqa: E731
    runner.model.register_forward_hook(weigh)


def without_norm(runner):
    runner.model.layers[1].eval().train = lambda _: None


CLIPPED = dict(optimizer=dict(type='SGD', lr=0.01, momentum=0.9), clip_grad=dict(max_norm=0.3))
RESTARTS = dict(
    type='CosineRestartLR', periods=[36, 36], restart_weights=[1, 8], by_epoch=False, eta_min=0
)


@pytest.mark.parametrize(
    ('edits', 'hooks'),
    [
        (dict(custom_hooks=[in_step('with_loss_times', 30, factor=1e3)]), []),
        ({}, [On(before_train_iter=heavier_loss)]),
        ({}, [On(before_train=loss_that_starts_near_0)]),
        ({}, [On(before_train_iter=harder_data, before_train=without_norm)]),
        (dict(param_scheduler=[RESTARTS]), []),
    ],
    ids=[
        'a hard batch',
        'a heavier loss',
        'a loss that rises',
        'harder data',
        'a restart of the schedule',
    ],
)
def test_a_healthy_run_has_the_stock_runners_weights(tmp_path, edits, hooks):
    config = long_job(optim_wrapper=CLIPPED, resilience=dict(seed_steps=False), **edits)
    ours = build(tmp_path, config, hooks)
    ours.train()
    del config['runner_type']
    stock = build(tmp_path / 'stock', config, hooks)
    stock.train()
    assert state_of(ours) == state_of(stock)
    assert 'diverged' not in [found['kind'] for found in findings(tmp_path)]


@pytest.mark.parametrize('seed', range(5))
def test_a_noisy_loss_that_falls_never_seems_diverged(seed):
    rng, watch = np.random.default_rng(seed), LossWatch()
    for step in range(1, 3000):
        loss = 5 * step**-0.5 * rng.lognormal(0, 0.6) * (300 if rng.random() < 0.01 else 1)
        watch.add(step, loss, loss * rng.lognormal(0, 1), 0.01)
        if watch.is_due(1):
            assert not watch.seems_diverged()
            watch.acquit(has_other_data=False)
