"""A step in which a NaN makes the model raise, the rest of an accumulation, and a validation that fails."""

import time

import pytest
import torch
import torch.distributed as dist
from mmengine.registry import METRICS, MODELS

from mmext.core.errors import JobStopped
from mmext.engine.recovery import validation
from mmext.monitor.records.run_records import RunRecords
from tests.support.faults import fault, in_step, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text
from tests.support.toy import MeanError, ToyNet, toy_loader

from .jobs import EPOCHS, STEPS, job, outcomes, report, saving, states, train, with_validation

SEED = dict(randomness=dict(seed=0))
NAN = in_step('with_nan', 3, ranks=[1])


@MODELS.register_module(force=True)
class TouchyNet(ToyNet):
    """As with an assigner, a NaN can raise between two collectives."""

    def __init__(self, raises=None, bug_in=None):
        super().__init__()
        self.raises, self.bug_in, self.steps = raises, bug_in, 0

    def forward(self, inputs, number, mode='tensor'):
        count = torch.ones(1)
        if is_shared := dist.is_initialized():
            dist.all_reduce(count)
        outputs = super().forward(inputs, number, mode)
        if mode == 'loss':
            self.steps += 1
            if self.raises and outputs['loss'].isnan():
                raise RuntimeError(self.raises)
            if self.steps == self.bug_in:
                raise KeyError('a bug')
            if is_shared:
                dist.all_reduce(count)
        return outputs


def touchy(*faults, accumulation=1, **model):
    config = job(STEPS | dict(max_iters=8), model=dict(type='TouchyNet', **model), **SEED)
    config['optim_wrapper']['accumulative_counts'] = accumulation
    return with_faults(saving(config | dict(resume=True), by_epoch=False, interval=2), *faults)


def train_here(*args):
    """A rank imports this module, and with it the classes above."""
    return train(*args)


@pytest.mark.stack(every_case=True)
@pytest.mark.parametrize(('accumulation', 'on_oom'), [(1, 'retry'), (3, 'raise')])
def test_a_rank_that_raises_on_a_nan_skips_with_the_other(tmp_path, accumulation, on_oom):
    quiet = touchy(NAN, accumulation=accumulation)
    loud = touchy(NAN, accumulation=accumulation, raises='matrix is not finite')
    loud['resilience']['on_oom'] = on_oom
    assert states(run_ranks(train_here, 2, tmp_path, loud)) == states(
        run_ranks(train_here, 2, tmp_path / 'quiet', quiet)
    )
    (finding,) = findings(tmp_path)
    assert (finding['kind'], finding['rank'], finding['step']) == ('non_finite', 1, 3)
    assert 'RuntimeError: matrix is not finite. All ranks skip' in finding['message']


@pytest.mark.parametrize('faults', [[], [in_step('with_nan', 3)]], ids=['alone', 'beside a NaN'])
def test_a_bug_surfaces(tmp_path, faults):
    with pytest.raises(KeyError, match='a bug'):
        train(0, tmp_path, touchy(*faults, bug_in=3))
    assert findings(tmp_path) == []


def test_on_non_finite_raise_lets_the_error_through(tmp_path):
    config = touchy(in_step('with_nan', 3), raises='matrix is not finite')
    with pytest.raises(RuntimeError, match='matrix is not finite'):
        train(0, tmp_path, config | dict(resilience=dict(on_non_finite='raise')))


def test_the_next_run_gets_past_a_nan_that_has_cost_the_device(tmp_path):
    nans = [in_step('with_nan', 4)]
    config = touchy(*nans, raises='CUDA error: device-side assert triggered')
    with pytest.raises(RuntimeError, match='device-side assert'):
        train(0, tmp_path, config)
    rest = train(0, tmp_path, config)
    assert len(rest.batches) == 6 and 'an error that ended an earlier run' in log_text(tmp_path)
    assert rest.state == train(0, tmp_path / 'quiet', touchy(*nans)).state


def test_weights_that_have_run_away_cost_the_device_once(tmp_path):
    config = touchy(
        in_step('with_rate', 3, rate=1e38), raises='CUDA error: device-side assert triggered'
    )
    config = saving(config | dict(train_cfg=STEPS), by_epoch=False, interval=20)
    with pytest.raises(RuntimeError, match='device-side assert'):
        train(0, tmp_path, config)
    train(0, tmp_path, config)
    assert 'leaves out steps 3 to' in findings(tmp_path)[-1]['message']


def first_update(rank, folder, config, silent_step):
    """The weights after one accumulation. The silent step has a loss of 0 in the place of a NaN."""
    runner = build(folder, config | dict(train_cfg=STEPS | dict(max_iters=3)))
    model = getattr(runner.model, 'module', runner.model)
    model.register_forward_hook(
        lambda *c: dict(loss=c[-1]['loss'] * (runner.iter + 1 != silent_step))
    )
    return [parameter.detach() for parameter in runner.train().parameters()]


@pytest.mark.parametrize('step', [1, 2, 3])
def test_the_good_batches_of_an_accumulation_count(tmp_path, step):
    spoilt = touchy(in_step('with_nan', step, ranks=[1]), accumulation=3)
    found = run_ranks(first_update, 2, tmp_path / 'a', spoilt, 0)
    expected = run_ranks(first_update, 2, tmp_path / 'b', touchy(accumulation=3), step)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(found[0], found[1], rtol=0, atol=0)


@METRICS.register_module(force=True)
class FailsOnce(MeanError):
    has_failed = False

    def compute_metrics(self, results):
        if not self.has_failed:
            self.has_failed = True
            raise ZeroDivisionError('no image has a label')
        return super().compute_metrics(results)


def validated(*faults, **overrides):
    config = saving(with_validation(job(EPOCHS, **SEED), 1), interval=1, save_best='toy/loss')
    config['val_dataloader'] = toy_loader(sizes=(12,))
    return with_faults(config | dict(resume=True) | overrides, *faults)


def scores(folder):
    return [record['scores'] for record in RunRecords.load(folder).curve if 'scores' in record]


@pytest.mark.parametrize(
    'failing',
    [
        validated(fault('fail', 6, at='after_val_iter', rank=1, message='no image has a label')),
        validated(val_evaluator=dict(type='FailsOnce')),
    ],
    ids=['a step', 'the metric'],
)
def test_a_validation_that_fails_gives_no_score_and_changes_nothing(tmp_path, failing):
    hit = run_ranks(train_here, 2, tmp_path / 'hit', failing)
    assert states(hit) == states(run_ranks(train_here, 2, tmp_path / 'whole', validated()))
    assert scores(tmp_path / 'hit') == scores(tmp_path / 'whole')[1:] != []
    assert log_text(tmp_path / 'hit').count('toy/loss: ') == 2
    (finding,) = findings(tmp_path / 'hit')
    assert finding['kind'] == 'validation_failed' and 'no image has a label' in finding['message']


def stopped_in_validation(rank, folder, config):
    """Rank 1 hears of the stop while rank 0 is in the next batch's collective."""
    late = On(after_val_iter=lambda runner, **_: rank and time.sleep(0.2))
    with pytest.raises(JobStopped):
        train(rank, folder, config, [late])


def test_a_stop_does_not_hang_a_validation_with_collectives(tmp_path):
    stop = fault('signal_rank', 6, at='after_val_iter', rank=1, name='SIGTERM')
    config = validated(stop, model=dict(type='TouchyNet'))
    run_ranks(stopped_in_validation, 2, tmp_path, config, timeout=30)
    assert 'in the validation after step 6' in log_text(tmp_path)


def impatiently(rank, folder, config):
    validation.PATIENCE = 1
    return train(rank, folder, config)


def test_a_validation_that_has_ended_a_run_is_left_out_by_the_next(tmp_path):
    """Rank 0 waits for rank 1 in a collective of the step."""
    broken = fault('fail', 6, at='before_val_iter', rank=1)
    late = fault('wait', 6, at='before_val_iter', rank=1, seconds=0.5)
    config = validated(late, broken, model=dict(type='TouchyNet'))
    assert 'broken' in outcomes(impatiently, tmp_path, config)[1]
    assert len(run_ranks(impatiently, 2, tmp_path, config)[0].batches) == 12
    assert [found['kind'] for found in report(tmp_path)['findings']] == ['validation_failed']
