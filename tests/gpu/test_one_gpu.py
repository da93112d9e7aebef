"""Memory, timing and the choice of a device, with a plain network."""

import re
import sys
import time
import warnings

import pytest
import torch
import torch.distributed as dist
from mmengine.config import Config

from mmext.check.dry_run import count_step
from mmext.check.forecast import Forecast, Load
from mmext.compat.collectives import group_timeout, issued_collectives
from mmext.compat.gpu_kernels import imitate_cuda_kernels
from mmext.compat.patches import Patches
from mmext.core.sizes import MIB
from mmext.engine.oom.collective_record import CollectiveRecord
from mmext.monitor.probes.device import find_probe
from tests.support.gpu import SHRINK, at_most, nccl_alone
from tests.support.ranks import output_of, python
from tests.support.runs import On, PlainNet, build, findings, plain_config, read_records


@pytest.mark.gpu('A lack of memory is reported with its cause')
def test_real_out_of_memory(tmp_path):
    config = plain_config([dict(type='OOMReportHook')], side=1500, width=64)
    with at_most(512 * MIB), pytest.raises(torch.cuda.OutOfMemoryError):
        build(tmp_path, config).train()
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_images_too_large' and 'asked for' in finding['details']


@pytest.mark.gpu(
    "Both of torch's allocators' errors are recognised, and a snapshot is saved", only='real'
)
def test_the_allocators_snapshot(tmp_path):
    config = plain_config([dict(type='OOMReportHook', snapshot=True)], side=3000, width=64)
    with at_most(1024 * MIB), pytest.raises(torch.cuda.OutOfMemoryError):
        build(tmp_path, config).train()
    assert next(tmp_path.glob('*/mmext/oom.rank0.pickle')).stat().st_size


def deep_job():
    """On a real GPU its activations take 4 GiB, and none more than 128 MiB."""
    config = plain_config(
        [], size=6, side=724 // SHRINK // SHRINK, width=32, runner_type='ResilientRunner'
    )
    config['model']['depth'] = 32
    return config | dict(randomness=dict(seed=0))


@pytest.mark.gpu('A step is retried in 70% of its memory, for the same weights')
@pytest.mark.parametrize('wrapper', ['OptimWrapper', 'AmpOptimWrapper'])
def test_real_out_of_memory_is_recovered(tmp_path, wrapper, without_cudnn):
    def weights(folder):
        config = deep_job()
        config['optim_wrapper']['type'] = wrapper
        runner = build(tmp_path / folder, config)
        return [parameter.detach().cpu() for parameter in runner.train().parameters()]

    expected = weights('roomy')
    with at_most(0.7 * max(r['peak'] for r in read_records(tmp_path / 'roomy', 'gpu_memory')[0])):
        torch.testing.assert_close(weights('tight'), expected, rtol=0, atol=0)
    assert [found['kind'] for found in findings(tmp_path / 'tight')].count('oom_recovered') == 3


@pytest.mark.gpu(
    "Both of torch's allocators' errors are recognised, and a snapshot is saved", only='real'
)
@pytest.mark.parametrize('allocator', ['native', 'cudaMallocAsync'])
def test_the_allocators_own_error_is_read(allocator):
    code = """
import torch
from mmext.monitor.probes.device import find_probe
from mmext.monitor.probes.oom_errors import is_out_of_memory
try:
    torch.empty(2**40, dtype=torch.uint8, device='cuda')
except RuntimeError as error:
    print(is_out_of_memory(error), find_probe().keeps_history(), find_probe().memory().total > 0)
"""
    env = dict(PYTORCH_CUDA_ALLOC_CONF=f'backend:{allocator}')
    assert f'True {allocator == "native"} True' in python(code, env=env)


@pytest.mark.gpu("NCCL's collectives are counted and replayed, and its timeout is known")
def test_nccl_counts_its_collectives_and_they_can_be_replayed(tmp_path):
    with nccl_alone(tmp_path):
        first, second = torch.ones(2, device='cuda'), torch.zeros(2, device='cuda')
        dist.barrier()
        before = issued_collectives()
        with Patches() as patches:
            record = CollectiveRecord(patches)
            record.start()
            dist.all_reduce(first)
            assert record.unrecorded() == 0
            record.rewind()
            dist.all_reduce(second)
        assert second.tolist() == [1, 1] and issued_collectives() == before + 1
        assert group_timeout() == 77


@pytest.mark.gpu(
    '`mmext check` counts the peak of a small network within 15%, on the GPU or on the CPU'
)
def test_forecast_against_the_real_peak(without_cudnn):
    model = PlainNet(width=32).cuda()

    def step(load):
        images = [torch.rand(3, *load.shape, device='cuda') for _ in range(load.batch)]
        model(images, mode='loss')['loss'].backward()
        model.zero_grad()

    target = Load(4, *[(1536 // SHRINK,) * 2] * 2)
    forecast = Forecast(lambda load: count_step(model, [], lambda: step(load)), target)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(target)
    assert forecast(target) == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


@pytest.mark.gpu(
    '`mmext check` counts the peak of a small network within 15%, on the GPU or on the CPU'
)
def test_forecast_from_the_cpu_against_the_real_peak(without_cudnn):
    """As on a login node. Dropout keeps other tensors on a GPU than on the CPU."""
    model = PlainNet(width=32, depth=4)
    model.layers.append(torch.nn.Dropout())

    def step(load, device):
        images = [torch.rand(3, *load.shape, device=device) for _ in range(load.batch)]
        model(images, mode='loss')['loss'].backward()
        model.zero_grad()

    target = Load(4, *[(1024 // SHRINK,) * 2] * 2)
    with Patches() as patches:
        imitate_cuda_kernels(patches)
        forecast = Forecast(lambda load: count_step(model, [], lambda: step(load, 'cpu')), target)
    model.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(target, 'cuda')
    assert forecast(target) == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


@pytest.mark.gpu('`wait` is timed on the GPU, without a wait', only='real')
def test_marks_measure_the_device():
    probe = find_probe()
    start = probe.mark()
    torch.cuda._sleep(200_000_000)
    end = probe.mark()
    assert probe.seconds_between(start, end) is None
    torch.cuda.synchronize()
    assert probe.seconds_between(start, end) > 0.01


@pytest.mark.gpu('`host_bound` tells a GPU that waits from one that is busy', only='real')
@pytest.mark.parametrize('is_busy', [False, True])
def test_host_bound(tmp_path, is_busy):
    runner = build(tmp_path, plain_config([dict(type='PhaseTimerHook')], size=400))
    weight = next(runner.model.parameters())
    weight.register_hook(lambda _: torch.cuda._sleep(20_000_000) if is_busy else time.sleep(0.01))
    runner.train()
    assert ('host_bound' in [finding['kind'] for finding in findings(tmp_path)]) != is_busy


@pytest.mark.gpu('`stray_context` finds a context on another GPU, and names it by its bus', count=2)
def test_stray_contexts():
    code = """
import torch
from mmext.monitor.probes.device import find_probe
torch.ones(1, device='cuda')
before = find_probe().other_contexts()
torch.ones(1, device='cuda:1')
print(before, find_probe().other_contexts(), find_probe().bus_id(1))
"""
    assert re.search(r'\[\] \[1\] \w+:\w\w:\w\w\.\d', python(code))


@pytest.mark.gpu('A bad step is skipped, and the guards add no wait for the GPU')
def test_guards_skip_a_step_and_add_no_wait_for_the_device(tmp_path):
    def waits(**options):
        def watch(runner, data_batch, **_):
            data_batch['inputs'][0] *= float('nan') if runner.iter == 1 else 1
            torch.cuda.set_sync_debug_mode('warn' if runner.iter == 2 else 'default')

        runner = build(tmp_path, plain_config([], **options), [On(before_train_iter=watch)])
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter('always')
            runner.train()
        count = sum('synchronizing' in str(warning.message) for warning in caught)
        return count, all(weights.isfinite().all() for weights in runner.model.parameters())

    (stock, stock_is_finite), (ours, is_finite) = waits(), waits(runner_type='ResilientRunner')
    assert 0 < ours <= stock and is_finite and not stock_is_finite


@pytest.mark.gpu('`select_devices` comes in time, and notices if not')
def test_device_selection():
    last = torch.cuda.device_count() - 1
    output = python(
        f"""
import mmext, torch
assert not mmext.dist.devices.driver_started()
mmext.select_devices([{last}])
import mmengine.runner
assert mmext.dist.devices.driver_started()
torch.ones(1, device='cuda')
print('count', torch.cuda.device_count())
""",
    )
    assert 'count 1' in output
    late = 'import mmengine.runner, mmext; mmext.select_devices([0])'
    assert 'too late' in python(late, env=dict(CUDA_VISIBLE_DEVICES=None), status=1)


@pytest.mark.gpu('A job whose torch cannot use its GPUs is refused, and `--devices cpu` is heeded')
def test_gpus_that_cannot_be_used(tmp_path):
    config = plain_config([], custom_imports=dict(imports=['tests.support.runs']))
    Config(config).dump(tmp_path / 'job.py')
    words = sys.executable, '-m', 'mmext', 'train', tmp_path / 'job.py', '--work-dir', tmp_path
    assert 'this job has GPUs' in output_of(*words, env=dict(CUDA_VISIBLE_DEVICES='99'), status=2)
    assert 'CUDA available: False' in output_of(*words, '--devices', 'cpu')
