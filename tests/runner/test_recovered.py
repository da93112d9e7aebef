"""Jobs on a device with a limit in bytes: what is recovered, and what the finding says."""

import pytest
import torch
import torch.distributed as dist
from mmengine.model import BaseTTAModel
from mmengine.registry import MODELS

from mmext.cli import main
from mmext.core.sizes import MIB
from mmext.memory import device
from tests.support.families import family_job, in_order, pictures
from tests.support.gpu import SmallDevice
from tests.support.planted import plant
from tests.support.runs import On, build, findings, plain_config

from .jobs import STEPS, job, outcomes, report, saving, state_of


@pytest.fixture
def on_device(monkeypatch):
    """Runs a method of a runner on a device of ``limit`` bytes, and returns its peak."""

    def run(method, limit=1000 * MIB):
        with SmallDevice(limit) as small:
            monkeypatch.setattr(device, 'find_probe', lambda: small)
            method()
        return small.peak()

    return run


def with_one_large_batch(**overrides):
    """In step 4 of 5."""
    loader = in_order(pictures(6), pictures(2, (320, 384), first_id=100), pictures(2))
    config = family_job('faster_rcnn', 5, train_dataloader=loader, **overrides)
    config['model']['backbone'].update(depth=50, frozen_stages=-1)
    config['model']['neck']['in_channels'] = [32, 64, 128, 256]
    return saving(config, by_epoch=False, interval=3)


@pytest.mark.slow
@pytest.mark.stack
def test_a_large_batch_is_trained_in_half_the_memory(tmp_path, on_device):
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


@pytest.mark.slow
def test_if_the_retry_fails_too_the_job_goes_on_from_its_checkpoint(tmp_path, on_device):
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


def test_if_it_keeps_happening_the_finding_has_the_cure_and_the_log_stays_short(tmp_path):
    runner = build(tmp_path, saving(job(STEPS | dict(max_iters=25))))
    plant(runner, dict.fromkeys(range(25), ('forward', 2)))
    runner.train()
    found = findings(tmp_path)
    assert [finding['step'] for finding in found] == [*range(1, 11), 25]
    assert ['batch_size=1' in finding['message'] for finding in found] == [False] * 2 + [True] * 9
    assert 'step 25 and 14 before it' in found[-1]['message'] and '25 times' in found[-1]['message']
    assert main(['report', str(tmp_path)]) == 0


def with_evaluation(mode, batch_size, **overrides):
    config = family_job('atss', 1, **overrides)
    config['model']['test_cfg'].update(score_thr=0, max_per_img=5)
    loader = in_order(pictures(5, (320, 384)), batch_size=batch_size)
    return config | {
        f'{mode}_dataloader': loader,
        f'{mode}_cfg': {},
        f'{mode}_evaluator': dict(type='Count'),
    }


def predictions(on_device, folder, config, method, limit=1000 * MIB):
    seen = []

    def note(runner, outputs, **_):
        seen.extend((output.img_id, output.pred_instances.bboxes.tolist()) for output in outputs)

    runner = build(folder, config, [On(after_val_iter=note, after_test_iter=note)])
    return on_device(getattr(runner, method), limit), seen


@pytest.mark.parametrize(('method', 'mode'), [('train', 'val'), ('val', 'val'), ('test', 'test')])
def test_evaluation_is_retried_one_image_at_a_time(tmp_path, on_device, method, mode):
    singly = with_evaluation(mode, 1, resilience=dict(hooks=False))
    peak, expected = predictions(on_device, tmp_path / 'singly', singly, method)
    _, seen = predictions(on_device, tmp_path, with_evaluation(mode, 4), method, 2 * peak)
    assert seen == expected and [number for number, _ in seen] == [0, 1, 2, 3, 4]
    (finding,) = findings(tmp_path)
    assert finding['kind'] == 'oom_recovered' and len(finding['files']) == 4
    assert f'a {mode} step' in finding['message'] and 'one image at a time' in finding['message']


def fail_on_batches(_, inputs):
    if len(inputs[0]) > 1:
        raise torch.cuda.OutOfMemoryError('CUDA out of memory.')


@MODELS.register_module(force=True)
class CountViews(BaseTTAModel):
    def merge_preds(self, views_of_each_image):
        return [dict(views=len(views)) for views in views_of_each_image]


def test_a_batch_of_augmented_views_is_cut_by_image(tmp_path):
    class ThreeViews(list):
        def __getitem__(self, index):
            return dict(inputs=[torch.rand(3, 8, 8)] * 3)

    config, seen = plain_config([], runner_type='ResilientRunner'), []
    config['model'] = dict(type='CountViews', module=config['model'])
    runner = build(
        tmp_path, config, [On(after_test_iter=lambda *_, outputs, **__: seen.append(outputs))]
    )
    runner._test_dataloader['dataset'] = ThreeViews(range(2))
    runner.model.module.layers.register_forward_pre_hook(fail_on_batches)
    assert runner.test() == {'count/samples': 2} and seen == [[dict(views=3)] * 2]


def collective_in_a_validation_step(rank, folder, comes_first):
    runner = build(folder, plain_config([], runner_type='ResilientRunner'))
    layers = runner.model.module.layers
    reducing, failing = (layers[0], layers[2]) if comes_first else (layers[2], layers[0])
    reducing.register_forward_pre_hook(lambda *_: dist.all_reduce(torch.ones(1)))
    if rank == 1:
        failing.register_forward_pre_hook(fail_on_batches)
    runner.val()


@pytest.mark.parametrize('comes_first', [True, False])
def test_a_validation_step_with_a_collective_is_not_retried(tmp_path, comes_first):
    others, failed = outcomes(collective_in_a_validation_step, tmp_path, comes_first)
    assert 'OutOfMemoryError' in failed.splitlines()[-1] and 'RuntimeError' in others
    assert 'the step calls a collective' in findings(tmp_path)[0]['details']
