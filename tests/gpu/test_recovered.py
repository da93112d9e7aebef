"""Real detectors on a GPU that is too small: what is recovered, and what the finding says."""

import gc
from unittest import mock

import pytest
import torch

from mmext.core.sizes import GIB
from tests.engine.jobs import report, saving, state_of
from tests.support import runs
from tests.support.families import family_job, in_order, pictures
from tests.support.gpu import IS_SIMULATED, SHRINK, at_most
from tests.support.runs import On, build

# A real GPU's convolution needs more for one image than the activations of four take.
BATCH = 4 if IS_SIMULATED else 12
pytestmark = pytest.mark.usefixtures('without_cudnn')
# A real GPU's RoIAlign adds in another order each time.
with_faster_rcnn = pytest.mark.gpu(
    'Faster R-CNN is retried in half its memory, or else goes on from its checkpoint',
    only='simulated',
)


def findings(folder):
    return [found for found in runs.findings(folder) if found['kind'] != 'idle_gpu']


def on_device(method, limit=8 * GIB):
    """Runs a method of a runner with ``limit`` more bytes, and returns how many it took."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with at_most(before + limit), mock.patch('torch.cuda.reset_peak_memory_stats'):  # As logs do.
        method()
    return torch.cuda.max_memory_allocated() - before


def with_one_large_batch(**overrides):
    """In step 4 of 5."""
    loader = in_order(pictures(6), pictures(2, (320, 384), first_id=100), pictures(2))
    config = family_job('faster_rcnn', 5, train_dataloader=loader, **overrides)
    config['model']['backbone'].update(depth=50, frozen_stages=-1)
    config['model']['neck']['in_channels'] = [32, 64, 128, 256]
    return saving(config, by_epoch=False, interval=3)


@with_faster_rcnn
def test_a_large_batch_is_trained_in_half_the_memory(tmp_path):
    roomy = build(tmp_path / 'roomy', with_one_large_batch(resilience=dict(hooks=False)))
    peak = on_device(roomy.train)
    tight = build(tmp_path / 'tight', with_one_large_batch())
    on_device(tight.train, peak // 2)
    assert state_of(tight) == state_of(roomy)

    (finding,) = findings(tmp_path / 'tight')
    assert (finding['kind'], finding['rank'], finding['step']) == ('oom_recovered', 0, 4)
    assert finding['files'] == ['picture_100.png', 'picture_101.png'] and finding['seconds'] > 0
    assert 'The images are too large: 384 x 320 px' in finding['message']
    assert 'Resize' not in finding['message']
    assert 'picture_101.png' in finding['details'] and 'usual: 2x3x64x96' in finding['details']
    summary = report(tmp_path / 'tight')
    assert summary['status'] == 'finished'
    assert [(e['kind'], e['step']) for e in summary['timeline']] == [('oom_recovered', 4)]


@with_faster_rcnn
def test_if_the_retry_fails_too_the_job_goes_on_from_its_checkpoint(tmp_path):
    roomy = build(tmp_path / 'roomy', with_one_large_batch(resilience=dict(hooks=False)))
    peak = on_device(roomy.train)
    with pytest.raises(torch.cuda.OutOfMemoryError):
        on_device(build(tmp_path, with_one_large_batch()).train, peak // 6)
    (finding,) = findings(tmp_path)
    assert finding['kind'].startswith('oom_') and 'train step 4' in finding['message']
    assert 'retry: it ran out of memory too' in finding['details']
    resumed = build(tmp_path, with_one_large_batch(resume=True))
    resumed.train()
    assert resumed.first_step == 3 and state_of(resumed) == state_of(roomy)


def with_evaluation(mode, batch_size, **overrides):
    config = family_job('atss', 1, **overrides)
    config['model']['test_cfg'].update(score_thr=0, max_per_img=5)
    loader = in_order(pictures(BATCH + 1, (1920 // SHRINK, 2304 // SHRINK)), batch_size=batch_size)
    return config | {
        f'{mode}_dataloader': loader,
        f'{mode}_cfg': {},
        f'{mode}_evaluator': dict(type='Count'),
    }


def predictions(folder, config, method, limit=8 * GIB):
    seen = []

    def note(runner, outputs, **_):
        seen.extend((output.img_id, output.pred_instances.bboxes.tolist()) for output in outputs)

    runner = build(folder, config, [On(after_val_iter=note, after_test_iter=note)])
    return on_device(getattr(runner, method), limit), seen


@pytest.mark.gpu('A validation or a test is retried one image at a time')
@pytest.mark.parametrize(('method', 'mode'), [('train', 'val'), ('val', 'val'), ('test', 'test')])
def test_evaluation_is_retried_one_image_at_a_time(tmp_path, method, mode):
    singly = with_evaluation(mode, 1, resilience=dict(hooks=False))
    peak, expected = predictions(tmp_path / 'singly', singly, method)
    together, _ = predictions(tmp_path / 'together', with_evaluation(mode, BATCH), method)
    _, seen = predictions(tmp_path, with_evaluation(mode, BATCH), method, (peak + together) // 2)
    assert seen == expected and [number for number, _ in seen] == list(range(BATCH + 1))
    (finding,) = (found for found in findings(tmp_path) if found['kind'].startswith('oom'))
    assert finding['kind'] == 'oom_recovered' and len(finding['files']) == BATCH
    assert f'a {mode} step' in finding['message'] and 'one image at a time' in finding['message']
