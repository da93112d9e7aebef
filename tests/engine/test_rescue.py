"""A job that an error ends saves first, and its resumed run is the unbroken one."""

import pytest
import torch
from mmengine.registry import MODELS

from mmext.engine.recovery import rescue
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, log_text
from tests.support.toy import ToyNet, toy_loader

from .jobs import EPOCHS, job, outcomes, saving, states, train

JOB = saving(job(EPOCHS, resume=True, randomness=dict(seed=0)), interval=1)


@MODELS.register_module(force=True)
class CountingNet(ToyNet):
    """It has state of its own, and fails on cue once its buffers and that state have moved."""

    calls, fails = 0, False

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)

    def forward(self, inputs, number, mode='tensor'):
        self.calls += 1
        outputs = super().forward(inputs, number, mode)
        if self.fails:
            raise RuntimeError('broken')
        return dict(loss=outputs['loss'] * (1 + self.calls / 10))


def failing_in_the_model(rank, folder, config, step):
    def arm(runner, **_):
        runner.model.module.fails = (rank, runner.iter) == (1, step)

    return train(rank, folder, config, [On(before_train_iter=arm)])


def weights(rank, folder, config):
    (runner := build(folder, config)).train()
    state = runner.model.module.state_dict()
    return runner.first_step, {name: tensor.tolist() for name, tensor in state.items()}


@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize(
    'step', [8, 10, 11], ids=['after an update', 'in an accumulation', 'at its end']
)
def test_error_in_the_model_on_one_rank(tmp_path, step):
    config = JOB | dict(model=dict(type='CountingNet'), custom_hooks=[])
    errors = outcomes(failing_in_the_model, tmp_path, config, step)
    assert 'broken' in errors[1] and 'broken' not in errors[0]
    whole = run_ranks(weights, 2, tmp_path / 'whole', config)
    assert run_ranks(weights, 2, tmp_path, config) == [(step, state) for _, state in whole]


@pytest.mark.parametrize(
    ('at', 'step', 'rank', 'saved'),
    [
        ('before_train_iter', 9, 0, 9),
        ('after_train_iter', 9, 1, 10),
        ('after_train_epoch', 12, 1, 12),
        ('before_train_epoch', 12, 0, 12),
    ],
)
def test_error_in_a_hook(tmp_path, at, step, rank, saved):
    config = saving(JOB) | dict(train_dataloader=toy_loader(num_workers=1))
    failing = with_faults(config, fault('fail', step, at=at, rank=rank))
    assert 'broken' in outcomes(train, tmp_path, failing)[rank]
    rest, whole = (run_ranks(train, 2, folder, config) for folder in (tmp_path, tmp_path / 'b'))
    assert states(rest) == states(whole) and rest[0].rates == whole[0].rates[saved:]


def test_a_hook_that_holds_the_averages_leaves_nothing_fit_to_save(tmp_path):
    def break_averages(runner, **_):
        if runner.iter == 14:
            next(hook for hook in runner.hooks if hasattr(hook, 'ema_model')).ema_model = None

    with pytest.raises(AttributeError):
        train(0, tmp_path, JOB, [On(before_train_iter=break_averages)])
    assert [path.name for path in tmp_path.glob('*.pth')] == ['epoch_1.pth']


def impatiently(rank, folder, config):
    rescue.PATIENCE = 1
    return train(rank, folder, config)


def test_no_save_without_every_ranks_state(tmp_path):
    faults = fault('fail', 9, rank=0), fault('wait', 8, at='after_train_iter', rank=1, seconds=4)
    assert 'broken' in outcomes(impatiently, tmp_path, with_faults(JOB, *faults))[0]
    assert [path.name for path in tmp_path.glob('*.pth')] == ['epoch_1.pth']
    assert 'The job ends. --resume' not in log_text(tmp_path)
