"""Makes a step on the CPU hold the tensors that it would hold on a GPU, for those who count them.

Each stand-in works out its result where no dispatch mode sees it. A counter then sees only what the
CUDA kernel allocates: the result, and in the backward pass the gradients.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Protocol, runtime_checkable

import torch
from mmengine.structures import InstanceData
from torch.autograd.function import BackwardCFunction
from torch.nn import functional

from .patches import Patches
from .torch_internals import without_dispatch_modes

_FOCAL_LOSS = 'mmdet.models.losses.focal_loss'
_DEFORMABLE_ATTENTION = 'mmcv.ops.multi_scale_deform_attn'
_ROI_ALIGN = 'mmcv.ops.roi_align'


@runtime_checkable
class _MayAssignOnHost(Protocol):
    gpu_assign_thr: float
    assign: Callable


class _OneKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: BackwardCFunction, compute: Callable, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.compute = compute
        ctx.save_for_backward(*inputs)
        with without_dispatch_modes():
            result = compute(*inputs)
        return result.clone()

    @staticmethod
    def backward(ctx: BackwardCFunction, gradient: torch.Tensor) -> tuple:
        wanted = zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True)
        with without_dispatch_modes(), torch.enable_grad():
            inputs = [tensor.detach().requires_grad_(is_wanted) for tensor, is_wanted in wanted]
            ctx.compute(*inputs).backward(gradient)
        return None, *(None if tensor.grad is None else tensor.grad.clone() for tensor in inputs)


def imitate_cuda_kernels(patches: Patches) -> None:
    """For dropout, and for the operators of mmcv whose fallback on the CPU differs from the kernel."""
    patches.wrap(functional, 'dropout', _dropout_with_a_byte_mask)
    if attention := sys.modules.get(_DEFORMABLE_ATTENTION):
        patches.wrap(attention, 'multi_scale_deformable_attn_pytorch', _OneKernel.apply)
    if losses := sys.modules.get(_FOCAL_LOSS):
        patches.wrap(losses.FocalLoss, 'forward', _focal_loss_as_on_a_gpu)
        patches.set(losses, '_sigmoid_focal_loss', _focal_loss_kernel)
    if pooling := sys.modules.get(_ROI_ALIGN):
        patches.wrap(pooling.RoIAlign, 'forward', _pool_any_box)


def _pool_any_box(
    forward: Callable, layer: torch.nn.Module, input: torch.Tensor, rois: torch.Tensor
) -> torch.Tensor:
    """Only the CPU's kernel refuses a negative width, which Soft Teacher's jitter can give."""
    upright = rois.clone()
    upright[:, 3:].clamp_(min=rois[:, 1:3])
    return forward(layer, input, upright)


def _dropout_with_a_byte_mask(
    dropout: Callable,
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
) -> torch.Tensor:
    """On the CPU, torch keeps the mask as floats."""
    if training and not inplace and 0 < p < 1:
        return torch.native_dropout(input, p, True)[0]
    return dropout(input, p, training, inplace)


def _focal_loss_as_on_a_gpu(
    forward: Callable,
    loss: torch.nn.Module,
    pred: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None = None,
    avg_factor: float | None = None,
    reduction_override: str | None = None,
) -> torch.Tensor:
    if loss.activated or pred.ndim == target.ndim:  # These have no kernel.
        return forward(loss, pred, target, weight, avg_factor, reduction_override)
    options = loss.gamma, loss.alpha, reduction_override or loss.reduction, avg_factor
    on_gpu = sys.modules[_FOCAL_LOSS].sigmoid_focal_loss
    return loss.loss_weight * on_gpu(pred, target, weight, *options)


def _focal_loss_kernel(
    logits: torch.Tensor, labels: torch.Tensor, gamma: float, alpha: float, *_: object
) -> torch.Tensor:
    def compute(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        is_label = labels[:, None] == torch.arange(logits.shape[1])
        on_cpu = sys.modules[_FOCAL_LOSS].py_sigmoid_focal_loss
        return on_cpu(logits, is_label, gamma=gamma, alpha=alpha, reduction='none')

    return _OneKernel.apply(compute, logits, labels)


def imitate_assigners_on_the_host(patches: Patches, model: torch.nn.Module) -> None:
    """Past ``gpu_assign_thr`` boxes, an assigner takes no memory on the device."""
    parts = {id(part): part for module in model.modules() for part in vars(module).values()}
    for part in parts.values():
        if isinstance(part, _MayAssignOnHost) and part.gpu_assign_thr > 0:
            patches.wrap(part, 'assign', partial(_assign, int(part.gpu_assign_thr)))


def _assign(
    most_on_device: int,
    assign: Callable,
    pred_instances: InstanceData,
    gt_instances: InstanceData,
    *args: object,
    **kwargs: object,
) -> object:
    if len(gt_instances) <= most_on_device:
        return assign(pred_instances, gt_instances, *args, **kwargs)
    # A less crowded image is then the worst for the device.
    assign(pred_instances, gt_instances[:most_on_device], *args, **kwargs)
    with without_dispatch_modes():
        return assign(pred_instances, gt_instances, *args, **kwargs)
