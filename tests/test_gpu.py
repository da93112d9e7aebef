"""What only a GPU can show. These need torch and mmengine, but no mmcv or mmdet."""

import gc
import os
import re
import warnings
from contextlib import contextmanager
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mmext.core.sizes import MIB
from mmext.memory.device import find_probe
from mmext.preflight.counter import count_step
from mmext.preflight.forecast import Forecast, Load
from mmext.upstream.collectives import CollectiveRecord, group_timeout, issued_collectives
from mmext.upstream.gpu_kernels import imitate_cuda_kernels
from mmext.upstream.patches import Patches
from tests.support.ranks import python
from tests.support.runs import On, PlainNet, build, findings, log_text, plain_config, read_records

pytestmark = pytest.mark.gpu


@contextmanager
def at_most(size):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info(0)[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_peaks_equal_torchs_and_mmengines_figure_stays_right(tmp_path):
    config = plain_config([dict(type='GPUMemoryHook', interval=3)], size=12, side=512, width=32)
    config['default_hooks']['logger'] = dict(type='LoggerHook', interval=6)
    peaks = []
    watch = On(
        54, after_train_iter=lambda *_, **__: peaks.append(torch.cuda.max_memory_allocated())
    )
    torch.cuda.reset_peak_memory_stats()
    build(tmp_path, config, [watch]).train()
    first, second, val = read_records(tmp_path, 'gpu_memory')[0]
    assert [first['peak'], second['peak']] == [peaks[2], peaks[5]]
    assert val['peak'] < second['peak'] and val['total'] == torch.cuda.mem_get_info(0)[1]
    assert re.findall(r'Epoch\(train\).* memory: (\d+)', log_text(tmp_path)) == [
        str(max(peaks) // MIB)
    ]


def test_real_out_of_memory(tmp_path):
    config = plain_config([dict(type='OOMReportHook', snapshot=True)], side=3000, width=64)
    with at_most(1024 * MIB), pytest.raises(torch.cuda.OutOfMemoryError):
        build(tmp_path, config).train()
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_images_too_large' and 'asked for' in finding['details']
    assert next(tmp_path.glob('*/mmext/oom.rank0.pickle')).stat().st_size


def deep_job():
    """Its activations take 4 GiB, and none more than 128 MiB."""
    config = plain_config([], size=6, side=724, width=32, runner_type='ResilientRunner')
    config['model']['depth'] = 32
    return config | dict(randomness=dict(seed=0))


@pytest.mark.parametrize('wrapper', ['OptimWrapper', 'AmpOptimWrapper'])
def test_real_out_of_memory_is_recovered(tmp_path, wrapper):
    def weights(folder):
        config = deep_job()
        config['optim_wrapper']['type'] = wrapper
        runner = build(tmp_path / folder, config)
        # cuDNN would choose its kernels by the memory that is free.
        with torch.backends.cudnn.flags(enabled=False):
            return [parameter.detach().cpu() for parameter in runner.train().parameters()]

    torch.cuda.reset_peak_memory_stats()
    expected = weights('roomy')
    with at_most(0.7 * torch.cuda.max_memory_allocated()):
        torch.testing.assert_close(weights('tight'), expected, rtol=0, atol=0)
    assert [finding['kind'] for finding in findings(tmp_path / 'tight')] == ['oom_recovered'] * 3


@pytest.mark.parametrize('allocator', ['native', 'cudaMallocAsync'])
def test_the_allocators_own_error_is_read(allocator):
    code = """
import torch
from mmext.memory.device import find_probe
from mmext.memory.oom_errors import is_out_of_memory
try:
    torch.empty(2**40, dtype=torch.uint8, device='cuda')
except RuntimeError as error:
    print(is_out_of_memory(error), find_probe().keeps_history(), find_probe().memory().total > 0)
"""
    env = dict(PYTORCH_CUDA_ALLOC_CONF=f'backend:{allocator}')
    env['CUDA_VISIBLE_DEVICES'] = os.environ.get('CUDA_VISIBLE_DEVICES')
    assert f'True {allocator == "native"} True' in python(code, env=env)


def test_nccl_counts_its_collectives_and_they_can_be_replayed(tmp_path):
    store = f'file://{tmp_path}/store'
    dist.init_process_group('nccl', store, timedelta(seconds=77), world_size=1, rank=0)
    try:
        first, second = torch.ones(2, device='cuda'), torch.zeros(2, device='cuda')
        dist.barrier()
        before = issued_collectives()
        with Patches() as patches:
            record = CollectiveRecord(patches)
            record.start()
            dist.all_reduce(first)
            record.rewind()
            dist.all_reduce(second)
        assert second.tolist() == [1, 1] and issued_collectives() == before + 1
        assert group_timeout() == 77
    finally:
        dist.destroy_process_group()


def test_forecast_against_the_real_peak():
    model = PlainNet(width=32).cuda()

    def step(load):
        images = [torch.rand(3, *load.shape, device='cuda') for _ in range(load.batch)]
        model(images, mode='loss')['loss'].backward()
        model.zero_grad()

    target = Load(4, (1536, 1536), (1536, 1536))
    forecast = Forecast(lambda load: count_step(model, [], lambda: step(load)), target)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.backends.cudnn.flags(enabled=False):  # Its workspace is not forecast.
        step(target)
    assert forecast(target) == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


def test_forecast_from_the_cpu_against_the_real_peak():
    """As on a login node. Dropout keeps other tensors on a GPU than on the CPU."""
    model = PlainNet(width=32, depth=4)
    model.layers.append(torch.nn.Dropout())

    def step(load, device):
        images = [torch.rand(3, *load.shape, device=device) for _ in range(load.batch)]
        model(images, mode='loss')['loss'].backward()
        model.zero_grad()

    target = Load(4, (1024, 1024), (1024, 1024))
    with Patches() as patches:
        imitate_cuda_kernels(patches)
        forecast = Forecast(lambda load: count_step(model, [], lambda: step(load, 'cpu')), target)
    model.cuda()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.backends.cudnn.flags(enabled=False):
        step(target, 'cuda')
    assert forecast(target) == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


def test_no_stray_context_and_marks_measure_the_device():
    probe = find_probe()
    start = probe.mark()
    torch.cuda._sleep(200_000_000)
    end = probe.mark()
    assert probe.seconds_between(start, end) is None
    torch.cuda.synchronize()
    assert probe.seconds_between(start, end) > 0.01
    assert probe.other_contexts() == [] and re.fullmatch(r'\w+:\w\w:\w\w\.\d', probe.bus_id(0))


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


def test_device_selection():
    last = torch.cuda.device_count() - 1
    inherited = dict(CUDA_VISIBLE_DEVICES=os.environ.get('CUDA_VISIBLE_DEVICES'))
    output = python(
        f"""
import mmext, torch
assert not mmext.core.devices.driver_started()
mmext.select_devices([{last}])
import mmengine.runner
assert mmext.core.devices.driver_started()
torch.ones(1, device='cuda')
print('count', torch.cuda.device_count())
""",
        env=inherited,
    )
    assert 'count 1' in output
    late = 'import mmengine.runner, mmext; mmext.select_devices([0])'
    assert 'too late' in python(late, env=dict(CUDA_VISIBLE_DEVICES=None), status=1)
