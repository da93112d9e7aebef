"""mmdet's heads beside their twins of ``fast_step``, on made-up predictions."""

import copy

import torch
from mmdet.registry import MODELS
from mmengine.config import ConfigDict
from mmengine.registry import init_default_scope
from mmengine.structures import InstanceData

from mmext.compat.classes import plain_class
from mmext.fast_step.adoption import adopt_twins

from .zoo import narrow, stock_config

HEADS = 'RTMDet', 'YOLOX', 'ATSS', 'DETR', 'Deformable DETR', 'DINO'
_SIDE, _LAYERS, _QUERIES = 128, 3, 7


def stock_head(name):
    init_default_scope('mmdet')
    narrow(model := stock_config(name)['model'])
    return MODELS.build(ConfigDict(model['bbox_head'], train_cfg=model['train_cfg']))


def sped_up(head):
    adopt_twins(head)
    return head


def _truths(seed, device):
    """Some images are empty, some boxes are too small to hold a prior, and one comes twice."""
    truths = []
    for count in ((3, 0, 9), (0, 0, 0), (12, 1, 2), (0, 5, 0))[seed % 4]:
        corners = torch.randint(_SIDE // 2, (count, 2)).float()
        boxes = torch.cat([corners, corners + torch.randint(1, 8 << seed % 3 + 1, (count, 2))], 1)
        boxes[-1:] = boxes[:1].clone()
        truths.append(InstanceData(bboxes=boxes, labels=torch.randint(2, (count,))).to(device))
    return truths


def _arguments(name, head, seed, truths, draw):
    """Those of ``loss_by_feat``. One image is smaller than the padded batch."""
    shapes = (_SIDE, _SIDE), (64, 96), (_SIDE, _SIDE)
    given = [truths, [dict(img_shape=shape, pad_shape=shape) for shape in shapes]]
    if name in ('RTMDet', 'YOLOX', 'ATSS'):
        sides = [_SIDE // stride for stride, _ in head.prior_generator.strides]
        scores, boxes, rest = ([draw(3, n, side, side) for side in sides] for n in (2, 4, 1))
        if name == 'RTMDet':
            return scores, [12 * level.abs() + 4 for level in boxes], *given
        return scores, boxes, rest, *given
    denoising = 4 * max(map(len, truths)) * (name == 'DINO')
    shape = _LAYERS, 3, denoising + _QUERIES
    outputs = [draw(*shape, head.cls_out_channels), draw(*shape, 4).sigmoid()]
    if name != 'DETR':
        outputs += draw(3, _QUERIES, 2), draw(3, _QUERIES, 4).sigmoid()
    meta = dict(num_denoising_queries=denoising, num_denoising_groups=2)
    return *outputs, *given, *[meta] * (name == 'DINO')


def losses_and_gradients(name, head, seed, device='cpu', dtype=torch.float32):
    leaves = []

    def draw(*shape):
        """Every third seed gives all priors one prediction, and every third one of a few."""
        values = torch.randn(shape)
        values = (values, values.round(), values * 0 + 0.5)[seed % 3]
        leaves.append(values.to(device, dtype).requires_grad_())
        return leaves[-1]

    torch.manual_seed(seed)
    with torch.autocast('cuda', dtype, enabled=dtype != torch.float32):
        losses = head.loss_by_feat(*_arguments(name, head, seed, _truths(seed, device), draw))
    terms = {k: sum(v) if isinstance(v, list) else v for k, v in losses.items()}
    sum(term.mean() for term in terms.values()).backward()
    return [(k, term.mean().item()) for k, term in terms.items()], [leaf.grad for leaf in leaves]


def assert_same_losses(name, seeds, device='cpu', dtype=torch.float32, as_subclass=False, **close):
    stock = stock_head(name)
    if as_subclass:
        stock.__class__ = type('Own', (type(stock),), {})
    twin = sped_up(copy.deepcopy(stock))
    changed = [type(part) is not plain_class(part) for part in (twin, twin.assigner)]
    assert changed[as_subclass or name == 'ATSS'] and not (as_subclass and changed[0])
    for seed in seeds:
        stock.use_l1 = twin.use_l1 = seed % 2  # YOLOX's, in its last epochs.
        found, wanted = (losses_and_gradients(name, h, seed, device, dtype) for h in (twin, stock))
        assert [name for name, _ in found[0]] == [name for name, _ in wanted[0]]
        found, wanted = ((dict(terms), gradients) for terms, gradients in (found, wanted))
        torch.testing.assert_close(found, wanted, **dict(rtol=0, atol=0) | close)
