"""Calls of mmcv's operators, through its own Python half, and how to compare two sets of kernels."""

from contextlib import ExitStack
from functools import partial
from importlib import import_module
from unittest import mock

import pytest
import torch
from mmcv import ops
from mmcv.ops import multi_scale_deform_attn as attention
from mmdet.models.losses.focal_loss import py_sigmoid_focal_loss


def _is_compiled(kernels):
    return kernels.__file__.endswith('.so')


IS_COMPILED = _is_compiled(import_module('mmcv._ext'))
needs_compiled_mmcv = pytest.mark.skipif(not IS_COMPILED, reason='needs a compiled mmcv')
_USERS = 'nms roi_align focal_loss deform_conv modulated_deform_conv multi_scale_deform_attn'


def supplied():
    """Within this block mmcv calls mmext's operators, even if it has its own."""
    pytest.importorskip('torchvision')
    stack, mmcv_ops = ExitStack(), import_module('mmext.compat.mmcv_ops')
    for name in _USERS.split():
        stack.enter_context(
            mock.patch.object(import_module(f'mmcv.ops.{name}'), 'ext_module', mmcv_ops)
        )
    return stack


def _boxes(count):
    """Some reach out of a picture of 40 px, and many overlap."""
    starts = torch.rand(count, 2) * 40 - 5
    return torch.cat([starts, starts + torch.rand(count, 2) * 20 + 1], 1)


def _suppress(function, count=200, **options):
    return partial(function, iou_threshold=0.4, **options), (), (_boxes(count), torch.rand(count))


def _roi_align(count=9, sampling_ratio=0, aligned=True):
    rois = torch.cat([torch.arange(count)[:, None] % 2, _boxes(count)], 1)
    options = (3, 2), 0.25, sampling_ratio, 'avg', aligned
    return (
        lambda maps, rois: ops.roi_align(maps, rois, *options),
        (torch.randn(2, 3, 9, 11),),
        (rois,),
    )


def _focal_loss(gamma=2.0, alpha=0.25, reduction='none', weighted=False):
    labels = torch.randint(4 if weighted else 5, (30,))  # 4 is the background.

    def loss(logits, labels, weight=None):
        if logits.is_cuda or not _is_compiled(ops.focal_loss.ext_module):
            return ops.sigmoid_focal_loss(logits, labels, gamma, alpha, weight, reduction)
        # mmcv has no kernel for the CPU, where mmdet uses this in its place.
        is_label = torch.nn.functional.one_hot(labels, 5)[:, :4]
        terms = py_sigmoid_focal_loss(logits, is_label, None, gamma, alpha, 'none')
        terms = terms * weight[labels, None] if weighted else terms
        return terms if reduction == 'none' else terms.sum() / len(terms)

    return loss, (torch.randn(30, 4) * 3,), (labels, *[torch.rand(4)] * weighted)


def _deform_conv(modulated=False, bias=False, groups=1, only_weight=False, size=(4, 8)):
    """Each option differs between the two axes, so that a swap shows."""
    options = (2, 1), (1, 2), (1, 2), groups, 2
    maps, weight = torch.randn(2, 4, 7, 6), torch.randn(6, 4 // groups, 3, 2)
    offset, mask = torch.randn(2, 24, *size) * 2, torch.rand(2, 12, *size)
    if modulated:

        def convolve(maps, offset, mask, weight, bias=None):
            return ops.modulated_deform_conv2d(maps, offset, mask, weight, bias, *options)

        return convolve, (maps, offset, mask, weight, *[torch.randn(6)] * bias), ()

    def convolve(weight, maps, offset):
        return ops.deform_conv2d(maps, offset, weight, *options)

    return (
        (convolve, (weight,), (maps, offset))
        if only_weight
        else (convolve, (weight, maps, offset), ())
    )


def _attention():
    def attend(value, points, weights, shapes, starts):
        if value.is_cuda or not _is_compiled(attention.ext_module):
            function = attention.MultiScaleDeformableAttnFunction
            return function.apply(value, shapes, starts, points, weights, 64)
        # mmcv's own, for the CPU.
        return attention.multi_scale_deformable_attn_pytorch(value, shapes, points, weights)

    points = torch.rand(2, 5, 3, 2, 4, 2) * 1.4 - 0.2  # Some lie outside.
    inputs = torch.randn(2, 26, 3, 4), points, torch.rand(2, 5, 3, 2, 4)
    return attend, inputs, (torch.tensor([[4, 5], [2, 3]]), torch.tensor([0, 20]))


# Each gives a function, its differentiable arguments, and its others.
CASES = dict(
    nms=partial(_suppress, ops.nms),
    nms_offset=partial(_suppress, ops.nms, offset=1, score_threshold=0.2, max_num=30),
    nms_of_nothing=partial(_suppress, ops.nms, 0),
    soft_nms_linear=partial(_suppress, ops.soft_nms, min_score=0.05),
    soft_nms_gaussian=partial(_suppress, ops.soft_nms, method='gaussian', offset=1),
    soft_nms_naive=partial(_suppress, ops.soft_nms, method='naive'),
    soft_nms_of_nothing=partial(_suppress, ops.soft_nms, 0),
    roi_align=_roi_align,
    roi_align_of_mmdet_1=partial(_roi_align, sampling_ratio=2, aligned=False),
    roi_align_of_nothing=partial(_roi_align, 0),
    focal_loss=_focal_loss,
    focal_loss_weighted=partial(_focal_loss, 1.5, 0.4, 'mean', weighted=True),
    deform_conv=_deform_conv,
    deform_conv_in_groups=partial(_deform_conv, groups=2),
    deform_conv_of_fixed_input=partial(_deform_conv, only_weight=True),
    modulated_deform_conv=partial(_deform_conv, True),
    modulated_deform_conv_with_bias=partial(_deform_conv, True, bias=True, groups=2),
    modulated_deform_conv_of_dyhead=partial(_deform_conv, True, size=(7, 15)),
    deformable_attention=_attention,
)


def arguments(case, device='cpu', dtype=torch.float32):
    torch.manual_seed(0)
    function, learnt, given = CASES[case]()
    moved = [t.to(device, dtype if t.is_floating_point() else None) for t in (*learnt, *given)]
    return function, [t.requires_grad_() for t in moved[: len(learnt)]], moved[len(learnt) :]


def forward_and_backward(case, device='cpu', dtype=torch.float32):
    """The results and all gradients, on the CPU."""
    function, learnt, given = arguments(case, device, dtype)
    results = function(*learnt, *given)
    if learnt:
        results = (
            results,
            *torch.autograd.grad(results, learnt, torch.rand(results.shape).to(results)),
        )
    return [tensor.detach().cpu() for tensor in results]
