"""Steps that fail on cue: what is recovered, and what the finding says."""

import pytest
import torch
import torch.distributed as dist
from mmengine.model import BaseTTAModel
from mmengine.registry import MODELS

from mmext.cli import main
from tests.support.planted import plant
from tests.support.runs import On, build, findings, plain_config

from .jobs import STEPS, job, outcomes, saving


def test_if_it_keeps_happening_the_finding_has_the_cure_and_the_log_stays_short(tmp_path):
    runner = build(tmp_path, saving(job(STEPS | dict(max_iters=25))))
    plant(runner, dict.fromkeys(range(25), ('forward', 2)))
    runner.train()
    found = findings(tmp_path)
    assert [finding['step'] for finding in found] == [*range(1, 11), 25]
    assert ['batch_size=1' in finding['message'] for finding in found] == [False] * 2 + [True] * 9
    assert 'step 25 and 14 before it' in found[-1]['message'] and '25 times' in found[-1]['message']
    assert main(['report', str(tmp_path)]) == 0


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
