"""A step that runs out of memory is done again with the same result, or the job ends and says why."""

import copy
import pickle
import resource
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.registry import MODELS, OPTIM_WRAPPERS
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.checkpoint import checkpoint

from mmext.core.sizes import MIB
from mmext.memory.offload import saved_off_the_device
from mmext.runner import ordered_sum
from mmext.upstream import collectives
from mmext.upstream.torch_internals import without_dispatch_modes
from tests.support.planted import broken, plant, unbroken
from tests.support.ranks import run_ranks
from tests.support.runs import On, build, findings, log_text, plain_config
from tests.support.toy import ToyNet

from .jobs import EPOCHS, STEPS, job, outcomes, saving, state_of


class _SumOverRanks(torch.autograd.Function):
    """Gathers going forward and reduces going back, as torch's SyncBN, which needs a GPU, does."""

    @staticmethod
    def forward(ctx, own):
        parts = [torch.empty_like(own) for _ in range(dist.get_world_size())]
        dist.all_gather(parts, own)
        return sum(parts)

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        dist.distributed_c10d.all_reduce(gradient, async_op=True).wait()
        return gradient


class SyncNorm(torch.nn.BatchNorm2d):
    def forward(self, maps):
        moments = torch.stack([maps.mean((0, 2, 3)), maps.square().mean((0, 2, 3))])
        mean, square = _SumOverRanks.apply(moments)[..., None, None] / dist.get_world_size()
        self.running_mean.lerp_(mean.detach().flatten(), 0.1)
        return (maps - mean) * (square - mean**2 + 1e-5).rsqrt() * self.weight[:, None, None]


class Checkpointed(torch.nn.Sequential):
    is_reentrant = True

    def forward(self, maps):
        return checkpoint(super().forward, maps, use_reentrant=self.is_reentrant)


class Remembering(torch.nn.Module):
    """Keeps state outside any buffer, as Dynamic R-CNN's head does."""

    def __init__(self):
        super().__init__()
        self.calls, self.history, self.total = 0, dict(means=[]), torch.zeros(())
        self.generators = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, maps):
        self.calls += 1
        self.history['means'].append(maps.mean().item())
        self.total += self.generators[0].random() + torch.rand((), generator=self.generators[1])
        return maps + (self.calls + sum(self.history['means']) + self.total) % 1 * maps.square()


@MODELS.register_module(force=True)
class VariedNet(ToyNet):
    """The toy, which has dropout and BatchNorm, with one more trait."""

    def __init__(self, trait=None):
        super().__init__()
        block = [torch.nn.Conv2d(4, 4, 1), torch.nn.BatchNorm2d(4), torch.nn.Dropout(0.2)]
        self.trait = trait
        if trait == 'sync_norm':
            block[1] = SyncNorm(4)
            block[1].bias.requires_grad_(False)
        if trait == 'remembering':
            block.append(Remembering())
        middle = (Checkpointed if 'checkpoint' in str(trait) else torch.nn.Sequential)(*block)
        middle.is_reentrant = trait != 'new_checkpoint'
        self.layers.insert(3, middle)
        if trait == 'shared_checkpoint':
            self.layers.insert(3, middle)
        self.spare = torch.nn.Linear(1, 1) if trait == 'unused' else None

    def forward(self, inputs, number, mode='tensor'):
        outputs = super().forward(inputs, number, mode)
        if self.trait == 'second_look':
            self.eval().requires_grad_(False)
            outputs['loss'] = outputs['loss'] * super().forward(inputs, number, mode)['loss'].tanh()
            self.train().requires_grad_(True)
        if self.spare and number[0] % 2:
            outputs['loss_spare'] = self.spare(torch.ones(1)).square()
        return outputs


@OPTIM_WRAPPERS.register_module(force=True)
class MixedOnCpu(AmpOptimWrapper):
    """MMEngine's wrapper refuses the CPU. Only newer torch has a scaler that works there."""

    def __init__(self, **options):
        OptimWrapper.__init__(self, **options)
        scales = hasattr(torch.amp, 'GradScaler')
        self.loss_scaler = (
            torch.amp.GradScaler('cpu', growth_interval=3)
            if scales
            else torch.cuda.amp.GradScaler(enabled=False)
        )
        self._scale_update_param, self.cast_dtype = None, torch.bfloat16


def varied(trait=None, steps=20, wrapper=None, **overrides):
    config = saving(job(STEPS | dict(max_iters=steps), randomness=dict(seed=0), **overrides))
    config['model'] = dict(type='VariedNet', trait=trait)
    config['optim_wrapper'] |= dict(accumulative_counts=1) | (wrapper or {})
    return config


def small_buckets(**options):
    return dict(model_wrapper_cfg=dict(bucket_cap_mb=1e-5, broadcast_buffers=False) | options)


ZERO = dict(type='ZeroRedundancyOptimizer', optimizer_type='Adam', lr=0.01)
CASES = dict(
    plain=dict(**small_buckets()),
    unseeded=dict(resilience=dict(seed_steps=False)),
    sync_norm=dict(trait='sync_norm', **small_buckets()),
    accumulation=dict(wrapper=dict(accumulative_counts=3), **small_buckets()),
    clipping=dict(wrapper=dict(clip_grad=dict(max_norm=0.1))),
    mixed_precision=dict(wrapper=dict(type='MixedOnCpu', clip_grad=dict(max_norm=1))),
    unused=dict(trait='unused', **small_buckets(find_unused_parameters=True)),
    unused_accumulating=dict(
        trait='unused', wrapper=dict(accumulative_counts=2), find_unused_parameters=True
    ),
    checkpoint=dict(trait='checkpoint', **small_buckets()),
    new_checkpoint=dict(trait='new_checkpoint', **small_buckets()),
    second_look=dict(trait='second_look'),
    remembering=dict(trait='remembering', custom_hooks=[]),
    broadcast_buffers=small_buckets(broadcast_buffers=True),
    bucket_views=dict(
        wrapper=dict(accumulative_counts=2), **small_buckets(gradient_as_bucket_view=True)
    ),
    zero=dict(wrapper=dict(optimizer=ZERO)),
)


def fail_everywhere(rank, folder, config):
    """Each step fails at another allocation: on rank 1 always, and on rank 0 every third time."""
    expected, counts = unbroken(folder, config)
    points = {}
    for step in counts:
        if rank == 1 or (rank == 0 and step % 3 == 0) or not dist.is_initialized():
            part = 'forward' if (step + rank) % 4 == 0 else 'backward'
            # The first few, in DDP's broadcast of the buffers, have a test of their own.
            least = 8 if part == 'forward' else 0
            points[step] = part, least + (7 * step + rank) % (counts[step][part] - least)
    state, recovered = broken(folder, config, points)
    return state == expected and recovered[:10] == list(points)[:10]


@pytest.mark.parametrize('case', CASES)
def test_exact_on_two_ranks(tmp_path, case):
    assert run_ranks(fail_everywhere, 2, tmp_path, varied(**CASES[case])) == [True, True]


def fail_outside_ddps_hook(rank, folder, config):
    """Three CPU ranks gather their gradients, and a failure there has a test of its own."""
    ordered_sum.torch = SimpleNamespace(**vars(torch) | dict(empty_like=uncounted_empty_like))
    return fail_everywhere(rank, folder, config)


def uncounted_empty_like(tensor):
    with without_dispatch_modes():
        return torch.empty_like(tensor)


def test_exact_on_three_ranks_in_the_epoch_loop(tmp_path):
    config = varied('sync_norm', **small_buckets())
    config |= dict(train_cfg=EPOCHS, param_scheduler=None, log_processor={})
    assert run_ranks(fail_outside_ddps_hook, 3, tmp_path, config) == [True] * 3


@pytest.mark.parametrize('counts', [1, 3])
def test_a_parameter_that_gets_its_gradient_in_parts(tmp_path, counts):
    config = varied('shared_checkpoint', steps=40, wrapper=dict(accumulative_counts=counts))
    assert fail_everywhere(0, tmp_path, config)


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
        runner.model.register_comm_hook(dist.group.WORLD, ordered_sum.ordered_average)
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

    def before(runner, **_):
        if (rank, runner.iter) == (1, 2):
            if case == 'update':
                runner.optim_wrapper.optimizer.step = out_of_memory
            elif case == 'broadcast':
                runner.model._sync_buffers = out_of_memory
            elif case == 'finishing':
                points[2] = 'backward', counts[1]['all backward'] - 1
            elif case == 'sending':
                ordered_sum.torch = SimpleNamespace(empty_like=out_of_memory)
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
        ('other_collectives', 'given up, since the second attempt called fewer collectives'),
    ],
)
def test_what_cannot_be_exact_ends_the_job_with_the_report(tmp_path, case, reason):
    others, failed = outcomes(cannot_be_exact, tmp_path, case)
    assert 'OutOfMemoryError' in failed.splitlines()[-1] and 'RuntimeError' in others
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_batch_too_large' and f'retry: {reason}' in finding['details']
    assert (tmp_path / 'iter_2.pth').exists()


def recorded_in_a_step(rank, folder):
    runner, sizes = build(folder, varied(steps=2)), []
    runner.model.register_comm_hook(None, allreduce_hook)
    copy_all = collectives._copy_all
    collectives._copy_all = lambda *tensors: sizes.append(1) or copy_all(*tensors)
    runner.train()
    return sizes


def test_a_communication_hooks_gradients_are_not_copied(tmp_path):
    assert run_ranks(recorded_in_a_step, 2, tmp_path) == [[], []]


def test_on_oom_raise(tmp_path):
    runner = build(tmp_path, varied(resilience=dict(on_oom='raise')))
    plant(runner, {1: ('forward', 3)})
    with pytest.raises(torch.cuda.OutOfMemoryError):
        runner.train()
    assert runner.iter == 1 and 'retry:' not in findings(tmp_path)[0]['details']


def test_a_compiled_step_is_not_retried(tmp_path):
    config = plain_config([], runner_type='ResilientRunner', compile=dict(backend='eager'))
    runner = build(tmp_path, config)
    hook = runner.model.layers[0].weight.register_hook(lambda _: hook.remove() or out_of_memory())
    with pytest.raises(torch.cuda.OutOfMemoryError):
        runner.train()
    assert 'is not retried' in log_text(tmp_path)


def test_a_retried_step_that_is_not_finite_is_skipped(tmp_path):
    def spoil(runner, data_batch, **_):
        data_batch['inputs'][0] *= float('nan') if runner.iter == 2 else 1

    config, hooks = varied(steps=5), [On(before_train_iter=spoil)]
    runner = build(tmp_path, config, hooks)
    plant(runner, {2: ('backward', 12)})
    runner.train()
    assert [finding['kind'] for finding in findings(tmp_path)] == ['non_finite', 'oom_recovered']
    assert state_of(runner) == unbroken(tmp_path, config, hooks)[0]


def test_what_a_hook_does_to_a_buffer_before_the_step_stays(tmp_path):
    hooks = [On(before_train_iter=lambda runner, **_: runner.model.layers[1].running_var.mul_(2))]
    points = {0: ('backward', 5), 2: ('backward', 5)}
    expected, _ = unbroken(tmp_path, varied(steps=4), hooks)
    assert broken(tmp_path, varied(steps=4), points, hooks) == (expected, [0, 2])


def test_a_copy_of_the_model_runs_itself(tmp_path):
    copies = []

    def make_copies(runner, **_):
        copies.extend([copy.deepcopy(runner.model), pickle.loads(pickle.dumps(runner.model))])

    runner = build(tmp_path, varied(steps=1), [On(after_train_iter=make_copies)])
    runner.train()
    assert [model.train_step.__self__ for model in copies] == copies
    assert 'train_step' not in vars(runner.model)


@pytest.mark.parametrize('ram', [0, 500, MIB])
def test_saved_tensors_come_back_as_they_were(ram):
    class Save(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight, *tensors):
            ctx.save_for_backward(*tensors)
            return weight.sum()

    grid, layer = torch.rand(10, 12), torch.nn.Linear(2, 2)
    views = [grid.t(), grid[3:, ::5], grid[0].expand(4, -1), grid > 0.5, grid[:0], grid.to_sparse()]
    with saved_off_the_device(layer, ram):
        result = Save.apply(layer.weight, layer.weight.t(), *views)
        weight, *saved = result.grad_fn.saved_tensors
    assert weight.data_ptr() == layer.weight.data_ptr() and saved[0].data_ptr() != grid.data_ptr()
    torch.testing.assert_close(saved, views, rtol=0, atol=0, check_stride=True)


def short_of_real_memory(rank, folder):
    """The kernel refuses this process the address space for a whole step."""
    config = plain_config([], size=4, side=740, runner_type='ResilientRunner', val_cfg=None)
    config |= dict(val_dataloader=None, val_evaluator=None, randomness=dict(seed=0))
    states = []
    for room in (None, 700 * MIB):

        def limit(runner, room=room, **_):
            if room and runner.iter == 1:
                used = psutil.Process().memory_info().vms
                resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))

        runner = build(folder / str(room), config, [On(before_train_iter=limit)])
        runner.model.layers.extend(torch.nn.Tanh() for _ in range(30))  # 33 MiB each.
        runner.train()
        states.append(state_of(runner))
    return states[0] == states[1]


def test_real_lack_of_memory_on_the_cpu(tmp_path):
    assert run_ranks(short_of_real_memory, 1, tmp_path) == [True]
    (finding,) = findings(tmp_path / str(700 * MIB))
    assert (finding['kind'], finding['step']) == ('oom_recovered', 2)
