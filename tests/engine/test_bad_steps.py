"""A step that is not finite on one rank leaves no trace on any."""

import copy
import gc
import json
import weakref

import pytest
import torch
from mmengine.model import BaseModel
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS, OPTIM_WRAPPERS
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmext.core.errors import DeliberateError
from tests.support.detectors import detector_config
from tests.support.faults import fault, with_faults
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text, plain_config, scalars

from .jobs import (
    EPOCHS,
    STEPS,
    both_loops,
    job,
    outcomes,
    report,
    resuming,
    saving,
    state_of,
    states,
    train,
)

WORDS = dict(
    pixels='loss_main is nan',
    term='loss_extra is inf',
    gradient='its gradient is not',
    variance='running variance is not',
)


def fragile(loop, *faults, accumulate=1, **overrides):
    config = job(loop, model=dict(type='FragileNet'), randomness=dict(seed=1)) | overrides
    config['optim_wrapper']['accumulative_counts'] = accumulate
    return with_faults(config, *faults)


def changed_in_each_step(rank, folder, config):
    snapshots = []

    def look(runner, **_):
        momenta = runner.optim_wrapper.optimizer.state.values()
        snapshots.append([state_of(runner), [m['momentum_buffer'].tolist() for m in momenta]])

    weights = train(rank, folder, config, [On(100, after_train_iter=look)]).state
    same = [step + 1 for step in range(1, len(snapshots)) if snapshots[step] == snapshots[step - 1]]
    return same, {name: weights[name] for name in weights if name.endswith(('weight', 'bias'))}


@both_loops
@pytest.mark.parametrize('how', WORDS)
def test_step_is_skipped_on_all_ranks(tmp_path, loop, how):
    config = saving(fragile(loop, fault('spoil', 4, rank=1, how=how), resilience={}))
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=6)
    first, second = run_ranks(changed_in_each_step, 2, tmp_path, config)
    assert first == second and first[0] == [5]
    (finding,) = findings(tmp_path)
    assert (finding['kind'], finding['rank'], finding['step']) == ('non_finite', 1, 5)
    assert WORDS[how] in finding['message'] and finding['message'] in log_text(tmp_path)
    (event,) = report(tmp_path)['timeline']
    assert event['kind'] == 'non_finite' and event['seconds'] > 0


def test_log_keeps_its_means_and_backends_get_the_finding(tmp_path):
    backends = [dict(type='LocalVisBackend'), dict(type='TensorboardVisBackend')]
    faults = fault('spoil', 4, rank=1, how='pixels'), fault('spoil', 19, rank=0, how='term')
    config = saving(
        fragile(STEPS, *faults, visualizer=dict(type='Visualizer', vis_backends=backends))
    )
    run_ranks(train, 2, tmp_path, config)
    lines = scalars(tmp_path)
    assert {line['step'] for line in lines if line.get('loss', 0) > 0} == {6, 10, 20}
    tag = 'findings/non_finite'
    assert [(line['step'], line[tag]) for line in lines if tag in line] == [(5, 1), (20, 2)]
    board = EventAccumulator(str(next(tmp_path.glob('*/vis_data')))).Reload()
    assert [event.step for event in board.Scalars(tag)] == [5, 20]
    assert b'on rank 1' in board.Tensors(f'{tag}/text_summary')[0].tensor_proto.string_val[0]


@both_loops
@pytest.mark.parametrize('step', [5, 7])
def test_skip_within_an_accumulation_and_a_resume_around_it(tmp_path, loop, step):
    config = fragile(loop, fault('spoil', step, rank=1, how='gradient'), accumulate=4)
    config['find_unused_parameters'] = True
    whole = run_ranks(train, 2, tmp_path / 'whole', config)
    assert [(f['rank'], f['step']) for f in findings(tmp_path / 'whole')] == [(1, step + 1)]
    for saved in (step, step + 1):
        again = resuming(config, tmp_path / f'whole/iter_{saved}.pth')
        assert states(run_ranks(train, 2, tmp_path / 'again', again)) == states(whole)


@both_loops
def test_too_many_in_a_row_end_the_job(tmp_path, loop):
    """The first two are not in a row with the others."""
    faults = [fault('spoil', step, rank=step % 2, how='pixels') for step in (1, 2, 6, 7, 8)]
    config = fragile(loop, *faults, resilience=dict(max_skipped_steps=3))
    for error in outcomes(train, tmp_path, config):
        assert 'DeliberateError: 3 steps in a row, up to step 9' in error
    last = torch.load((tmp_path / 'last_checkpoint').read_text(), weights_only=False)
    tensors = [*last['state_dict'].values(), *last['ema_state_dict'].values()]
    tensors += last['mmext']['ranks'][1]['buffers'].values()
    assert last['meta']['iter'] == 8 and all(tensor.isfinite().all() for tensor in tensors)
    told = report(tmp_path)
    assert told['status'] == 'failed' and 'max_skipped_steps' in told['error']


@both_loops
def test_raise_instead(tmp_path, loop):
    spoilt = fault('spoil', 2, rank=1, how='term')
    config = fragile(loop, spoilt, resilience=dict(on_non_finite='raise'))
    assert all('Step 3 is not finite' in error for error in outcomes(train, tmp_path, config))
    assert 'loss_extra is inf. The job ends' in findings(tmp_path)[0]['message']


def test_weights_that_an_update_has_spoilt_are_not_saved(tmp_path):
    def overflow(runner, **_):
        if runner.iter == 9:
            runner.model.layers[3].bias.data.fill_(float('inf'))

    config = saving(job(EPOCHS), by_epoch=False, interval=1, max_keep_ckpts=1)
    config['resilience'] = dict(max_rollbacks=None)
    with pytest.raises(DeliberateError, match=r'layers\.3\.bias is not finite'):
        train(0, tmp_path, config, [On(after_train_iter=overflow)])
    assert [path.name for path in tmp_path.glob('*.pth')] == ['iter_9.pth']


@OPTIM_WRAPPERS.register_module(force=True)
class ScaledOnCpu(AmpOptimWrapper):
    """The parent refuses to be built without a GPU."""

    def __init__(self, scale, is_static=False, growth_interval=2000, **options):
        OptimWrapper.__init__(self, **options)
        self.loss_scaler = torch.amp.GradScaler('cpu', scale, growth_interval=growth_interval)
        self._scale_update_param = scale if is_static else None

    optim_context = OptimWrapper.optim_context


def scaled(*faults, **options):
    config = saving(fragile(STEPS | dict(max_iters=60), *faults))
    config['optim_wrapper'] |= dict(type='ScaledOnCpu', **options)
    return config


@pytest.mark.skipif(not hasattr(torch.amp, 'GradScaler'), reason='this torch scales only on GPUs')
def test_grad_scalers_own_skips_are_no_findings(tmp_path):
    faults = fault('spoil', 3, how='gradient'), fault('spoil', 8, how='pixels')
    runner = build(tmp_path / 'scaled', scaled(*faults, scale=64.0))
    runner.train()
    assert [finding['step'] for finding in findings(tmp_path / 'scaled')] == [9]
    assert runner.optim_wrapper.loss_scaler.get_scale() == 32 and state_of(runner)

    # As under bfloat16, the scale grows far past where the gradients' squares overflow.
    train(0, tmp_path / 'growing', scaled(scale=2.0**70, growth_interval=1))
    assert findings(tmp_path / 'growing') == []

    always = [fault('spoil', step, how='gradient') for step in range(60)]
    with pytest.raises(DeliberateError, match='10 steps in a row, up to step 40'):
        train(0, tmp_path / 'stuck', scaled(*always, scale=64.0, is_static=True))


def test_logging_is_left_no_number_on_the_device(tmp_path):
    """The loss terms share one host tensor with the poll's answer, so reading them is no wait."""
    seen = []
    look = On(after_train_iter=lambda runner, outputs, **_: seen.append(dict(outputs)))
    runner = build(tmp_path, saving(fragile(STEPS)), [look])
    runner.train()
    assert list(seen[0]) == ['loss', 'loss_main', 'loss_extra', 'accuracy']
    assert len({term.untyped_storage().data_ptr() for term in seen[0].values()}) == 1
    assert seen[0]['loss'] == seen[0]['loss_main'] > 0 and findings(tmp_path) == []


def test_compiled_model(tmp_path, compiling):
    def spoil(runner, data_batch, **_):
        data_batch['inputs'][0] *= float('nan') if runner.iter == 2 else 1

    config = plain_config([], runner_type='ResilientRunner', compile=dict(backend='eager'))
    runner = build(tmp_path, config, [On(before_train_iter=spoil)])
    runner.train()
    assert state_of(runner) and [finding['step'] for finding in findings(tmp_path)] == [3]


def losses_left_alive(rank, folder):
    runner, losses = build(folder, saving(job(STEPS))), []
    update = OptimWrapper.update_params

    def note_and_update(self, loss):
        losses.append(weakref.ref(loss))
        update(self, loss)

    OptimWrapper.update_params = note_and_update
    gc.disable()
    runner.train()
    return len(losses), sum(loss() is not None for loss in losses)


def test_guard_keeps_no_steps_graph_alive(tmp_path):
    assert run_ranks(losses_left_alive, 2, tmp_path) == [(20, 0)] * 2


@MODELS.register_module(force=True)
class TwoParts(BaseModel):
    """Like a GAN, it updates each part by itself."""

    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
        self.spoil = None

    def train_step(self, data, optim_wrapper):
        scale, self.spoil = float('nan') if self.spoil else 1, None
        for name in ('first', 'second'):
            loss = getattr(self, name)(scale * torch.stack(data['inputs'])).square().mean()
            optim_wrapper.update_params(loss)
        return dict(loss=loss)

    forward = train_step


def test_model_that_is_wrapped_part_by_part(tmp_path):
    config = saving(
        fragile(STEPS, fault('spoil', 3, rank=1, how='all'), model=dict(type='TwoParts'))
    )
    config['model_wrapper_cfg'] = dict(type='MMSeparateDistributedDataParallel')
    config['custom_hooks'].pop(0)
    first, second = run_ranks(changed_in_each_step, 2, tmp_path, config)
    assert first == second and first[0] == [4]


def detector_with_a_nan_image(rank, folder, loop):
    files = []

    def spoil(runner, data_batch, **_):
        if (runner.iter, rank) == (2, 1):
            files.extend(sample.img_path for sample in data_batch['data_samples'])
            data_batch['inputs'] = [image * float('nan') for image in data_batch['inputs']]

    hooks = [dict(type='EMAHook'), dict(type='CheckInvalidLossHook', interval=1)]
    config = detector_config((8, 12), runner_type='ResilientRunner', custom_hooks=hooks)
    config |= dict(train_cfg=copy.copy(loop), log_processor=dict(by_epoch='max_epochs' in loop))
    runner = build(folder, config, [On(before_train_iter=spoil)])
    runner.train()
    return bool(state_of(runner)) and files


@both_loops
def test_detector_whose_loss_has_collectives(tmp_path, loop):
    files = run_ranks(detector_with_a_nan_image, 2, tmp_path, loop)[1]
    (finding,) = [found for found in findings(tmp_path) if found['kind'] == 'non_finite']
    assert finding['files'] == list(dict.fromkeys(files)) != [] and files[0] in finding['details']
    assert 'loss_cls is nan' in finding['message'] and json.dumps(report(tmp_path), allow_nan=False)


@both_loops
@pytest.mark.parametrize('runner_type', ['ResilientRunner', None])
def test_unused_parameters_are_named(tmp_path, loop, runner_type):
    """Under ResilientRunner, rank 0 does use them, and so waits for rank 1's gradients."""
    config = saving(fragile(loop, model=dict(type='FragileNet', spare=True)))
    if runner_type:
        config = with_faults(config, fault('spoil', 0, rank=0, how='use_spare'))
    else:
        del config['runner_type']
        config['custom_hooks'] = [dict(type='PhaseTimerHook')]
    assert 'did not receive grad' in outcomes(train, tmp_path, config)[1]
    finding = findings(tmp_path)[-1]
    assert (finding['kind'], finding['rank']) == ('unused_parameters', 1)
    assert 'depend on spare.weight, spare.bias, and' in finding['message']
    assert 'find_unused_parameters = True' in finding['message']
    assert 'did not receive grad' in report(tmp_path)['error']
