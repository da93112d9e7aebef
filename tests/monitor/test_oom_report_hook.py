"""Each cause is planted in a real Runner: the probe is set, and the step raises as torch would."""

from functools import partial

import pytest
import torch

from mmext.core.sizes import GIB, MIB
from tests.support.detectors import detector_config
from tests.support.mask_rcnn import mask_rcnn_config
from tests.support.ranks import started
from tests.support.runs import On, build, findings, log_text, plain_config
from tests.support.scenes import write_labels, write_scene

HOOK = [dict(type='OOMReportHook')]


def out_of_memory(*_, size='512.00 MiB', more='', **__):
    raise torch.cuda.OutOfMemoryError(f'CUDA out of memory. Tried to allocate {size}. {more}')


def failing_at(step, each_step=None, **request):
    def before(runner, batch_idx, data_batch):
        if each_step:
            each_step()
        if runner.iter + 1 == step:
            layer = next(m for m in runner.model.modules() if isinstance(m, torch.nn.Conv2d))
            layer.forward = partial(out_of_memory, **request)

    return On(before_train_iter=before)


def report(work_dir, config, *hooks, mode='train'):
    with pytest.raises(torch.cuda.OutOfMemoryError, match='Tried to allocate 512'):
        getattr(build(work_dir, config, hooks), mode)()
    (finding,) = findings(work_dir)
    assert finding['message'] in log_text(work_dir)
    assert ('PYTORCH_CUDA_ALLOC_CONF' in finding['message']) == (
        finding['kind'] == 'oom_fragmentation'
    )
    return finding


@pytest.fixture
def full(probe):
    probe.held, probe.reserved = 15 * GIB, 15 * GIB + 200 * MIB
    return probe


def usual_then(**unusual):
    config = detector_config(custom_hooks=HOOK, loader=dict(batch_size=2, batch_sampler=None))
    config['train_dataloader']['sampler'] = dict(type='DefaultSampler', shuffle=False)
    config['train_dataloader']['dataset']['datasets'][1].update(unusual)
    return config


def test_images_too_large(tmp_path, full):
    finding = report(tmp_path, usual_then(sides=(300, 400)), failing_at(11))
    assert finding['kind'] == 'oom_images_too_large'
    for text in ('Rank 0', 'train step 11', '416 x 416 px', 'Resize', 'More GPUs will not help'):
        assert text in finding['message']
    for text in (
        'batch: 2x3x416x416 with 2 boxes',
        'usual: 2x3x32x32',
        'picture_1000.png',
        '512.0 MiB',
    ):
        assert text in finding['details']


def test_images_too_large_from_the_first_step(tmp_path, full):
    finding = report(tmp_path, plain_config(HOOK, side=1600), failing_at(1))
    assert finding['kind'] == 'oom_images_too_large'


def test_too_many_boxes(tmp_path, full):
    finding = report(tmp_path, usual_then(boxes=900), failing_at(11))
    assert finding['kind'] == 'oom_too_many_boxes' and 'one image has 900' in finding['message']


def test_batch_too_large(tmp_path, full):
    finding = report(tmp_path, usual_then(), failing_at(11))
    assert finding['kind'] == 'oom_batch_too_large'
    assert 'train_dataloader.batch_size=1' in finding['message']


def test_model_too_large(tmp_path, full):
    full.total = full.reserved = full.held = 11 * MIB  # The model and its state take 9.4 MiB.
    full.outside = 0
    finding = report(tmp_path, plain_config(HOOK, width=300), failing_at(2, size='512.00 KiB'))
    assert finding['kind'] == 'oom_model_too_large'


def test_leak(tmp_path, probe):
    def leak():
        probe.held = probe.reserved = probe.held + 400 * MIB

    assert report(tmp_path, plain_config(HOOK, size=80), failing_at(35, leak))['kind'] == 'oom_leak'


def test_fragmentation(tmp_path, full):
    full.held = 9 * GIB
    assert report(tmp_path, plain_config(HOOK), failing_at(2))['kind'] == 'oom_fragmentation'


def test_memory_freed_while_the_error_unwound_is_not_fragmentation(tmp_path, full):
    full.held = 9 * GIB
    failing = failing_at(2, more='and 20.50 MiB is reserved by PyTorch but unallocated.')
    assert report(tmp_path, plain_config(HOOK), failing)['kind'] == 'oom_batch_too_large'


def test_another_process(tmp_path, probe):
    probe.outside = 12 * GIB + 900 * MIB
    assert report(tmp_path, plain_config(HOOK), failing_at(2))['kind'] == 'oom_other_process'


def test_masks_pasted_at_full_size(tmp_path, full, fresh_cache, monkeypatch):
    from shapely import box

    write_scene(tmp_path / 'a.tif', count=1)
    write_labels(tmp_path / 'a.json', [box(9, 9, 50, 50)])
    config = mask_rcnn_config(tmp_path / 'a.tif', tmp_path / 'a.json', 1) | dict(custom_hooks=HOOK)
    monkeypatch.setattr(
        'mmdet.models.roi_heads.mask_heads.fcn_mask_head._do_paste_mask', out_of_memory
    )
    finding = report(tmp_path, config, mode='test')
    assert finding['kind'] == 'oom_full_size_masks' and 'test step 1' in finding['message']


def test_snapshot(tmp_path, full):
    report(tmp_path, plain_config([dict(type='OOMReportHook', snapshot=True)]), failing_at(1))
    assert full.history_started and list(tmp_path.glob('*/mmext/oom.rank0.pickle'))


ASYNC = """Allocation on device 0 would exceed allowed memory. (out of memory)
Currently allocated     : 15.00 GiB
Requested               : 512.00 MiB
Device limit            : 16.00 GiB
Free (according to CUDA): 0 bytes"""


def failing_with(error):
    def fail(*_):
        raise error

    return On(before_train=lambda runner: runner.model.register_forward_pre_hook(fail))


def test_the_asynchronous_allocator(tmp_path, full):
    full.allocator, full.held = 'cudaMallocAsync', 9 * GIB  # Much is freed as the error unwinds.
    config = plain_config([dict(type='OOMReportHook', snapshot=True)])
    with pytest.raises(torch.cuda.OutOfMemoryError):
        build(tmp_path, config, [failing_with(torch.cuda.OutOfMemoryError(ASYNC))]).train()
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_batch_too_large' and 'asked for: 512.0 MiB' in finding['details']
    assert 'without a snapshot' in log_text(tmp_path) and 'snapshot' not in finding['details']


@pytest.mark.parametrize(
    ('text', 'words'),
    [
        ('CUDA error: out of memory', 'of memory'),
        ('CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`', 'of memory'),
        ('cuDNN error: CUDNN_STATUS_ALLOC_FAILED', 'of memory'),
        ('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED', 'of memory'),
        ('cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED', 'of host memory'),
        ('std::bad_alloc: cudaErrorMemoryAllocation', 'of memory'),
        ('FIND was unable to find an engine to execute this computation', 'usually means'),
        ('GET was unable to find an engine to execute this computation', 'usually means'),
        ('Unable to find a valid cuDNN algorithm to run convolution', 'usually means'),
        ('cuDNN error: CUDNN_STATUS_NOT_INITIALIZED', 'usually means'),
        ('CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`', 'usually means'),
        ('CUDA error: an illegal memory access was encountered', None),
        ('cuDNN error: CUDNN_STATUS_BAD_PARAM', None),
    ],
)
def test_every_way_to_say_it(tmp_path, full, text, words):
    with pytest.raises(RuntimeError):
        build(tmp_path, plain_config(HOOK), [failing_with(RuntimeError(text))]).train()
    messages = [finding['message'] for finding in findings(tmp_path)]
    assert [words in message for message in messages] == [True] * bool(words)
    assert ('usually means' in ''.join(messages)) == (words == 'usually means')


def test_healthy_run_and_other_errors_are_left_alone(tmp_path, full):
    runner = build(tmp_path, plain_config(HOOK))
    runner.train()
    assert 'run_iter' not in vars(runner.train_loop)
    runner.model.forward = lambda *_, **__: torch.ones(2) @ torch.ones(3)
    with pytest.raises(RuntimeError, match='size'):
        runner.test()
    assert not findings(tmp_path)


def test_a_fault_in_the_report_does_not_hide_the_error(tmp_path, full):
    full.memory = lambda: 1 / 0
    with pytest.raises(torch.cuda.OutOfMemoryError):
        build(tmp_path, plain_config(HOOK), [failing_at(1)]).train()
    assert 'OOMReportHook failed' in log_text(tmp_path)


def rank_1_asks_too_much(rank, work_dir):
    def before(runner, batch_idx, data_batch):
        if rank == 1:
            runner.model.module.forward = lambda *_, **__: torch.empty(2**60, dtype=torch.uint8)

    build(work_dir, plain_config(HOOK), [On(before_val_iter=before)]).train()


def test_real_failure_in_validation_on_rank_1_reaches_the_log_file(tmp_path):
    with started(rank_1_asks_too_much, 2, tmp_path) as job:
        assert "can't allocate memory" in job.outcomes()[1][1]
    assert 'Rank 1 ran out of host memory in val step 1' in log_text(tmp_path)
