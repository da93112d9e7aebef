"""Each twin against mmdet's own head, on predictions that are full of ties."""

import copy

import pytest
import torch
from mmdet.models.task_modules import DynamicSoftLabelAssigner
from mmdet.models.task_modules.assigners import iou2d_calculator
from mmdet.structures.bbox import bbox_overlaps
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from mmext.engine.recovery.defusing import WithoutNaN
from mmext.fast_step import detr
from mmext.fast_step.adoption import adopt_twins
from mmext.fast_step.dynamic_k import match
from tests.support.heads import HEADS, assert_same_losses, losses_and_gradients, sped_up, stock_head
from tests.support.ranks import run_ranks

pytestmark = pytest.mark.stack(every_case=True)


@pytest.mark.parametrize('name', HEADS)
def test_losses_and_gradients_are_mmdets_bit_for_bit(name):
    assert_same_losses(name, seeds=range(12))


@pytest.mark.parametrize('name', ['RTMDet', 'YOLOX', 'ATSS'])
def test_a_subclass_of_the_head_still_gets_the_quicker_assigner(name):
    assert_same_losses(name, seeds=range(6), as_subclass=True)


@pytest.mark.parametrize('seed', range(40))
def test_of_equal_costs_mmdets_choice_is_taken(seed):
    init_default_scope('mmdet')
    rng = torch.Generator().manual_seed(seed)
    # topk on a CPU has one algorithm for long columns and another for short ones.
    shape = (1, 5, 14, 100, 2000)[seed % 5], 1 + seed % 7
    cost = torch.randint(2 + seed**2, shape, generator=rng).float()
    cost[torch.rand(shape, generator=rng) < seed % 3 / 2.1] = torch.inf
    ious = torch.rand(shape, generator=rng) ** (1 + 200 * (seed % 2))
    is_taken = torch.ones(shape[0], dtype=torch.bool)
    _, owners = DynamicSoftLabelAssigner().dynamic_k_matching(cost, ious, shape[1], is_taken)
    assert match([lambda: (cost, ious)], 13).tolist() == [
        is_taken.nonzero()[:, 0].tolist(),
        owners.tolist(),
    ]


def _calls_of_assign(head, change):
    """How often a loss calls the assigner that ``change`` has made a user's."""
    calls = []

    def assign(self, *args, **kwargs):
        calls.append(1)
        return stock(self, *args, **kwargs)

    stock = DynamicSoftLabelAssigner.assign
    change(head.assigner, assign)
    truth = InstanceData(bboxes=torch.tensor([[4.0, 4, 28, 28]]), labels=torch.tensor([1]))
    outputs = head.eval()([torch.rand(1, 32, side, side) for side in (4, 2, 1)])
    meta = dict(img_shape=(32, 32), pad_shape=(32, 32))
    sped_up(head).loss_by_feat(*outputs, [truth], [meta])
    return len(calls)


def test_an_assigner_that_a_user_has_changed_in_any_way_is_the_one_that_runs(monkeypatch):
    def subclass(assigner, assign):
        assigner.__class__ = type('Own', (type(assigner),), dict(assign=assign))

    def on_the_object(assigner, assign):
        assigner.assign = assign.__get__(assigner)

    def in_mmdets_source(assigner, assign):
        monkeypatch.setattr(DynamicSoftLabelAssigner, 'assign', assign)

    for change in (subclass, on_the_object, in_mmdets_source):
        assert _calls_of_assign(stock_head('RTMDet'), change) == 1


def test_a_copy_of_a_head_is_mmdets_again():
    stock = stock_head('DINO')
    head = sped_up(copy.deepcopy(stock))
    assert type(head) is not type(stock) and type(copy.deepcopy(head)) is type(stock)


@pytest.mark.parametrize('name', ['RTMDet', 'DETR'])
def test_a_method_that_is_replaced_on_a_head_later_is_the_one_that_runs(name):
    calls, head = [], sped_up(stock_head(name))
    stock = head._get_targets_single
    head._get_targets_single = lambda *args, **kwargs: calls.append(1) or stock(*args, **kwargs)
    losses_and_gradients(name, head, 0)
    assert calls


def test_a_hook_on_a_loss_is_called():
    calls, head = [], sped_up(stock_head('DETR'))
    head.loss_iou.register_forward_hook(lambda *_: calls.append(1))
    losses_and_gradients('DETR', head, 0)
    assert len(calls) == 3


def test_another_overlap_function_in_mmdets_place_is_the_one_that_runs(monkeypatch):
    monkeypatch.setattr(iou2d_calculator, 'bbox_overlaps', lambda *args: bbox_overlaps(*args) / 2)
    assert not adopt_twins(stock_head('RTMDet'))['RTMDetSepBNHead']


def test_another_caller_of_rtmdets_targets_gets_the_samplers_results():
    head, metas = sped_up(stock_head('RTMDet')), [dict(img_shape=(32, 32), pad_shape=(32, 32))]
    anchors = head.get_anchors([(4, 4), (2, 2), (1, 1)], metas, 'cpu')
    truth = InstanceData(bboxes=torch.tensor([[4.0, 4, 28, 28]]), labels=torch.tensor([1]))
    found = torch.zeros(1, 21, 2), truth.bboxes.expand(1, 21, 4)
    (sampled,) = head.get_targets(*found, *anchors, [truth], metas, None)[-1]
    assert sampled.num_pos > 1


def test_a_healthy_batch_gives_no_number_that_is_not_finite():
    head = sped_up(stock_head('RTMDet'))
    with WithoutNaN(tames_layers=False) as defuser:
        losses_and_gradients('RTMDet', head, 0)
    assert defuser.replacements == 0


def test_a_crowded_image_is_matched_layer_by_layer_for_the_same_losses(monkeypatch):
    monkeypatch.setattr(detr, '_MOST_PAIRS', 130)
    assert_same_losses('DINO', seeds=range(4))


def _loss_beside_a_rank_that_goes_mmdets_way(rank):
    head = stock_head('DINO')
    return losses_and_gradients('DINO', sped_up(head) if rank else head, 0)[0]


@pytest.mark.slow
def test_detrs_twin_calls_mmdets_collectives():
    first, second = run_ranks(_loss_beside_a_rank_that_goes_mmdets_way, 2)
    assert first == second
