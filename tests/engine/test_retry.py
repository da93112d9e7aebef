"""A step that runs out of memory is done again with the same result."""

import copy
import pickle
import resource
import weakref
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from mmext.compat.patches import Patches
from mmext.compat.torch_internals import release_frames, without_dispatch_modes
from mmext.core.sizes import MIB
from mmext.engine import ddp
from mmext.engine.oom import collective_record
from mmext.engine.oom.offload import saved_off_the_device
from tests.support.planted import broken, plant, unbroken
from tests.support.ranks import run_ranks, wait_until
from tests.support.runs import On, build, findings, plain_config

from .jobs import EPOCHS, state_of
from .varied import small_buckets, varied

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
@pytest.mark.stack(every_case=True)
def test_exact_on_two_ranks(tmp_path, case):
    assert run_ranks(fail_everywhere, 2, tmp_path, varied(**CASES[case])) == [True, True]


def fail_outside_ddps_hook(rank, folder, config):
    """Three CPU ranks gather their gradients, and a failure there has a test of its own."""
    ddp.torch = SimpleNamespace(**vars(torch) | dict(empty_like=uncounted_empty_like))
    return fail_everywhere(rank, folder, config)


def uncounted_empty_like(tensor):
    with without_dispatch_modes():
        return torch.empty_like(tensor)


def test_exact_on_three_ranks_in_the_epoch_loop(tmp_path):
    config = varied('sync_norm', **small_buckets())
    config |= dict(train_cfg=EPOCHS, param_scheduler=None, log_processor={})
    assert run_ranks(fail_outside_ddps_hook, 3, tmp_path, config) == [True] * 3


@pytest.mark.parametrize('counts', [1, 3])
@pytest.mark.slow
@pytest.mark.stack
def test_a_parameter_that_gets_its_gradient_in_parts(tmp_path, counts):
    config = varied('shared_checkpoint', steps=40, wrapper=dict(accumulative_counts=counts))
    assert fail_everywhere(0, tmp_path, config)


def recorded_in_a_step(rank, folder):
    runner, sizes = build(folder, varied(steps=2)), []
    runner.model.register_comm_hook(None, allreduce_hook)
    copy_all = collective_record._copy_all
    collective_record._copy_all = lambda *tensors: sizes.append(1) or copy_all(*tensors)
    runner.train()
    return sizes


def test_a_communication_hooks_gradients_are_not_copied(tmp_path):
    assert run_ranks(recorded_in_a_step, 2, tmp_path) == [[], []]


def overlapping(rank, folder):
    """Rank 1 joins the collective only once rank 0 has come back from starting it."""
    with Patches() as patches:
        (record := collective_record.CollectiveRecord(patches)).start()
        if rank == 1:
            wait_until((folder / 'came back').exists, 10)
        work = dist.all_reduce(total := torch.ones(1), async_op=True)
        (folder / 'came back').touch()
        if rank == 0:  # The other fails before it has waited.
            work.wait()
            total += 5
        with torch.inference_mode():  # As a teacher's, whose tensors have no version.
            dist.all_reduce(torch.ones(1))
        assert record.obstacle() is None
        record.rewind()
        dist.all_reduce(again := torch.zeros(1))
        return again.item()


def test_a_collective_that_overlaps_the_step_is_not_waited_for(tmp_path):
    assert run_ranks(overlapping, 2, tmp_path) == [2, 2]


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


@pytest.mark.slow
def test_real_lack_of_memory_on_the_cpu(tmp_path):
    assert run_ranks(short_of_real_memory, 1, tmp_path) == [True]
    (finding,) = findings(tmp_path / str(700 * MIB))
    assert (finding['kind'], finding['step']) == ('oom_recovered', 2)


def test_an_error_within_a_comprehension_keeps_no_graph_alive():
    def forward():
        features = [torch.ones(2, requires_grad=True) * 2]
        alive.append(weakref.ref(features[0]))
        return [features[level] for level in range(2)]

    alive = []
    with pytest.raises(IndexError) as caught:
        forward()
    assert alive[0]() is not None
    release_frames(caught.value)
    assert alive[0]() is None and 'in forward' in str(caught.getrepr(style='native'))
