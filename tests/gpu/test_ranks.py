"""Two ranks over NCCL. Where there is one GPU, they share it over gloo."""

import copy
import sys
from contextlib import nullcontext

import pytest
import torch
from mmengine.config import Config

import mmext
from mmext.monitor.probes.device import CudaProbe
from mmext.monitor.probes.timeline import SAMPLED_EVERY
from tests.engine.jobs import STEPS, job, saving, state_of
from tests.support.families import family_job, in_order, pictures
from tests.support.faults import fault, with_faults
from tests.support.gpu import SHRINK, at_most, repeatable_kernels
from tests.support.ranks import output_of, run_ranks
from tests.support.runs import On, build, findings
from tests.support.toy import toy_loader

EMA = dict(type='EMAHook', ema_type='ExpMomentumEMA', momentum=0.1, update_buffers=True)
WRAPPERS = dict(
    fp32=dict(accumulative_counts=2),
    fp16=dict(type='AmpOptimWrapper', accumulative_counts=2, loss_scale=dict(init_scale=4.0)),
    bf16=dict(type='AmpOptimWrapper', dtype='bfloat16'),
)
LARGE = 1024 // SHRINK, 1280 // SHRINK


def rtmdet_job(precision):
    """Eight steps with SyncBN. In the sixth, rank 1 has a large image."""
    loader = in_order(pictures(23), pictures(1, LARGE, first_id=100), pictures(8))
    config = family_job('rtmdet', 8, train_dataloader=loader, custom_hooks=[EMA])
    config['optim_wrapper'] |= WRAPPERS[precision]
    return saving(config, by_epoch=False, interval=100)


def with_a_nan(runner):
    """In rank 1's third step."""
    is_due = lambda: (runner.rank, runner.iter) == (1, 2)  # noqa: E731
    loss = runner.model.module.bbox_head.loss_cls
    loss.register_forward_hook(lambda *call: call[-1] * (torch.nan if is_due() else 1))
    return runner


def through_three_faults(rank, folder, precision):
    config, peaks = rtmdet_job(precision), []
    repeatable_kernels()
    note = On(
        before_train_iter=lambda *_, **__: peaks.append(torch.cuda.memory_allocated()),
        after_train_iter=lambda *_, **__: peaks.append(torch.cuda.max_memory_allocated()),
    )
    unbroken = with_a_nan(
        build(folder / 'whole', config | dict(resilience=dict(hooks=False)), [note])
    )
    assert any(isinstance(layer, torch.nn.SyncBatchNorm) for layer in unbroken.model.modules())
    unbroken.train()

    stop = fault('signal_rank', 3, rank=1, name='SIGTERM')
    with pytest.raises(mmext.JobStopped):
        with_a_nan(build(folder / 'broken', with_faults(copy.deepcopy(config), stop))).train()
    kinds = [found['kind'] for found in findings(folder / 'broken') if found['rank'] == rank]
    resumed = build(folder / 'broken', config | dict(resume=True))
    held = torch.cuda.memory_allocated()
    with at_most(held + 0.7 * (peaks[11] - peaks[10])) if rank == 1 else nullcontext():
        resumed.train()
    kinds += [found['kind'] for found in findings(folder / 'broken') if found['rank'] == rank]
    assert resumed.first_step == 4 and state_of(resumed) == state_of(unbroken)
    assert len(resumed.optim_wrapper.optimizer.state) > 100, 'no update was made'
    return [kind for kind in kinds if kind in ('non_finite', 'oom_recovered')]


@pytest.mark.gpu(
    'Two ranks with SyncBN, EMA, accumulation and fp32, fp16 or bf16 end with the same weights '
    'after a NaN, a stop and a lack of memory'
)
@pytest.mark.parametrize('precision', WRAPPERS)
def test_rtmdet_ends_with_the_unbroken_runs_weights(tmp_path, precision):
    found = run_ranks(through_three_faults, 2, tmp_path, precision, timeout=150)
    assert found == [[], ['non_finite', 'oom_recovered']]


def resumed_within_an_accumulation(rank, folder):
    """The toy has dropout, which draws from the GPU's generator. Its workers fork after CUDA began."""
    loader = toy_loader(num_workers=1, pin_memory=True)
    config = job(STEPS | dict(max_iters=8), loader, randomness=dict(seed=0))
    config |= dict(find_unused_parameters=True, env_cfg=dict(mp_cfg=dict(mp_start_method='fork')))
    repeatable_kernels()
    torch.distributed.ProcessGroup.gather = None  # NCCL would allocate for it, in every save.
    unbroken = build(folder / 'whole', config)
    unbroken.train()
    resumed = build(
        folder / 'on', config | dict(resume=True, load_from=f'{folder}/whole/iter_6.pth')
    )
    torch.cuda.manual_seed(12345)
    resumed.train()
    torch.testing.assert_close(state_of(resumed), state_of(unbroken), rtol=1e-5, atol=1e-7)


@pytest.mark.gpu(
    "A resume within an accumulation differs only by rounding, and CUDA's generator is seeded"
)
def test_a_resume_within_an_accumulation(tmp_path):
    run_ranks(resumed_within_an_accumulation, 2, tmp_path)


def cost_of_a_step(rank, folder):
    from simulated_cuda import launches, waits

    costs = {}
    for on_oom in ('raise', 'retry'):
        counts = []
        note = On(
            before_train_iter=lambda *_, counts=counts, **__: counts.append(
                (launches.value, waits.value)
            )
        )
        build(
            folder,
            family_job('rtmdet', 4, resilience=dict(on_oom=on_oom, on_non_finite='raise')),
            [note],
        ).train()
        costs[on_oom] = torch.tensor(counts[3]) - torch.tensor(counts[2])
    return (costs['retry'] - costs['raise']).tolist()


@pytest.mark.gpu(
    'Being ready to retry adds no wait, and no copy for a SyncBN layer', only='simulated'
)
def test_what_the_retry_costs_a_healthy_step(tmp_path):
    # Only the head's two averaged counts are copied.
    assert run_ranks(cost_of_a_step, 2, tmp_path) == [[2, 0]] * 2


def events_by_step(rank, folder):
    marks, counts = [], []
    stock, CudaProbe.mark = CudaProbe.mark, lambda probe: marks.append(1) or stock(probe)
    note = On(after_train_iter=lambda *_, **__: counts.append(len(marks)))
    build(folder, family_job('rtmdet', SAMPLED_EVERY + 1), [note]).train()
    return torch.tensor(counts).diff().tolist()


@pytest.mark.gpu("SyncBN's layers are timed in sampled steps only")
def test_events_in_a_step(tmp_path):
    *usual, sampled, after = run_ranks(events_by_step, 2, tmp_path)[0]
    assert max(*usual, after) <= 10 and sampled > 200


@pytest.mark.gpu("One rank's crash ends a rank that waits in NCCL", count=2)
def test_a_crash_ends_the_other_rank(tmp_path):
    config = with_faults(saving(job(STEPS)), fault('fail', 3, rank=1, message='planted'))
    config['custom_imports'] = dict(imports=['mmext', 'tests.support.faults'])
    Config(config).dump(tmp_path / 'job.py')
    words = sys.executable, '-m', 'mmext', 'train', tmp_path / 'job.py', '--nproc', 2
    output = output_of(*words, '--work-dir', tmp_path, status=1)
    assert 'planted' in output.partition('Root Cause')[2]
    assert 'closing signal SIGTERM' in output and 'forcefully exiting' not in output
