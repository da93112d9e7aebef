"""Where a retry would not be exact, the job ends and says why."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from mmext.engine import ddp
from tests.support.planted import plant
from tests.support.runs import On, build, findings, log_text, plain_config

from .jobs import outcomes, saving
from .varied import small_buckets, varied


def out_of_memory(*_, **__):
    raise torch.cuda.OutOfMemoryError('CUDA out of memory. Tried to allocate 2.00 GiB.')


def cannot_be_exact(rank, folder, case):
    """Rank 1 fails in step 3, late in the backward pass unless the case says where."""
    options = dict(static=dict(static_graph=True), broadcast=dict(broadcast_buffers=True))
    options['finishing'] = dict(find_unused_parameters=True)
    trait = 'unused' if case == 'finishing' else None
    config = varied(trait, **small_buckets(**options.get(case, {})), resilience={})
    config = saving(config, by_epoch=False, interval=2)
    runner = build(folder, config)
    net, calls = runner.model.module, []
    first, last = net.layers[0], net.layers[-1]
    if case == 'hook':
        runner.model.register_comm_hook(None, allreduce_hook)
    if case == 'sending':
        runner.model.register_comm_hook(dist.group.WORLD, ddp.ordered_average)
    if case == 'hidden_state':
        last.register_forward_hook(lambda _, __, maps: calls.append(1) or maps * len(calls))
    if case == 'hidden_parameter':
        last.register_forward_hook(lambda _, __, maps, bias=last.bias: maps + bias.sum())
    if case == 'changed_weights':
        first.register_forward_pre_hook(lambda layer, _: calls.append(layer.bias.detach().mul_(1)))
    if case == 'momentum':
        teacher = net.teacher = torch.nn.Parameter(torch.ones(3), requires_grad=False)
        first.register_forward_pre_hook(lambda *_: calls.append(teacher.data.mul_(0.999)))
    if case == 'zero_grad':
        first.register_forward_pre_hook(lambda *_: runner.optim_wrapper.zero_grad())
    if case == 'history':
        net.tracks = {track: [torch.ones(4) for _ in range(100)] for track in range(30)}
    if case == 'finishing':  # Only rank 0 uses the spare layer, so DDP makes rank 1's gradient.
        net.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | dict(number=[1 - rank])), with_kwargs=True
        )
        counts = plant(runner, points := {})
    if case == 'other_collectives':

        def reduce_once_a_step(*_):
            if runner.iter not in calls:
                calls.append(runner.iter)
                dist.all_reduce(torch.ones(1))

        first.register_forward_pre_hook(reduce_once_a_step)

    if case.startswith('unknown'):  # From C++, so that no method of the group is called.
        send = partial(dist._broadcast_coalesced, dist.group.WORLD, [torch.ones(1)], 1024)
        if case == 'unknown_forward':
            first.register_forward_pre_hook(lambda *_: send())
        else:
            last.register_full_backward_pre_hook(lambda *_: send())

    def before(runner, **_):
        if (rank, runner.iter) == (1, 2):
            if case == 'update':
                runner.optim_wrapper.optimizer.step = out_of_memory
            elif case == 'broadcast':
                runner.model._sync_buffers = out_of_memory
            elif case == 'finishing':
                points[2] = 'backward', counts[1]['all backward'] - 1
            elif case == 'sending':
                ddp.torch = SimpleNamespace(empty_like=out_of_memory)
            else:
                hook = first.weight.register_hook(lambda _: hook.remove() or out_of_memory())

    runner.register_hook(On(before_train_iter=before))
    runner.train()


@pytest.mark.parametrize(
    ('case', 'reason'),
    [
        ('static', 'not tried, since DDP has static_graph=True'),
        ('hook', 'not tried, since DDP has the communication hook allreduce_hook'),
        ('sending', 'not tried, since it failed while DDP averaged the gradients'),
        ('finishing', 'not tried, since it failed while DDP averaged the gradients'),
        ('momentum', 'not tried, since the step had changed a parameter'),
        ('zero_grad', 'given up, since the step clears or changes gradients'),
        ('history', 'not tried, since the model keeps more state'),
        ('update', 'not tried, since it failed after the backward pass'),
        ('broadcast', 'not tried, since it failed while DDP set up'),
        ('changed_weights', 'not tried, since the step had changed a parameter'),
        ('hidden_state', 'given up, since the loss was'),
        ('hidden_parameter', 'given up, since the model reaches a parameter other than'),
        ('unknown_forward', 'given up, since the step calls a collective that mmext cannot record'),
        (
            'unknown_backward',
            'given up, since the step calls a collective that mmext cannot record',
        ),
        ('other_collectives', 'given up, since the second attempt called fewer collectives'),
    ],
)
@pytest.mark.stack(every_case=True)
def test_what_cannot_be_exact_ends_the_job_with_the_report(tmp_path, case, reason):
    others, failed = outcomes(cannot_be_exact, tmp_path, case)
    assert 'OutOfMemoryError' in failed.splitlines()[-1] and 'RuntimeError' in others
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_batch_too_large' and f'retry: {reason}' in finding['details']
    assert (tmp_path / 'iter_2.pth').exists()


def test_on_oom_raise(tmp_path):
    runner = build(tmp_path, varied(resilience=dict(on_oom='raise')))
    plant(runner, {1: ('forward', 3)})
    with pytest.raises(torch.cuda.OutOfMemoryError):
        runner.train()
    assert runner.iter == 1 and 'retry:' not in findings(tmp_path)[0]['details']


def test_a_compiled_step_is_not_retried(tmp_path, compiling):
    config = plain_config([], runner_type='ResilientRunner', compile=dict(backend='eager'))
    runner = build(tmp_path, config)
    hook = runner.model.layers[0].weight.register_hook(lambda _: hook.remove() or out_of_memory())
    with pytest.raises(torch.cuda.OutOfMemoryError):
        runner.train()
    assert 'is not retried' in log_text(tmp_path)


def test_state_outside_the_model_is_found_after_a_failure_in_the_forward_pass_too(tmp_path):
    runner, calls = build(tmp_path, saving(varied(None, resilience={}))), []
    first, last = runner.model.layers[0], runner.model.layers[-1]
    first.register_forward_hook(lambda _, __, maps: calls.append(1) or maps + len(calls) ** 2)
    last.register_forward_hook(
        lambda _, __, maps: out_of_memory() if len(calls) == 3 else maps * len(calls)
    )
    with pytest.raises(torch.cuda.OutOfMemoryError):
        runner.train()
    assert 'the model keeps state outside itself' in findings(tmp_path)[0]['details']
