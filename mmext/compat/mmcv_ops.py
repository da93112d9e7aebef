"""The common operators of ``mmcv._ext``, on torchvision and torch.

mmcv's Python half calls these, and so fixes their names and arguments. Most write their results
into tensors that it has made.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from mmext.core.errors import MissingOperator, naming_missing_packages
from mmext.core.log import get_logger

with naming_missing_packages('An mmcv without compiled operators'):
    import torchvision  # noqa: F401  (It registers torch.ops.torchvision.)

_vision = torch.ops.torchvision
_SUPPLIED = 'NMS, RoIAlign, focal loss, deformable convolution and deformable attention'
_AVERAGE = 1  # RoIAlign's pool_mode.
_LINEAR, _GAUSSIAN = 1, 2  # Soft-NMS's methods.


def __getattr__(name: str) -> Callable:
    """On import, mmcv asks for every operator, used or not."""
    if name.startswith('_'):
        raise AttributeError(name)
    return partial(_refuse, name)


def _refuse(operator: str, /, *args: object, **kwargs: object) -> NoReturn:
    raise MissingOperator(
        f"This model needs mmcv's operator {operator}. This mmcv has no compiled operators, and "
        f'mmext supplies only {_SUPPLIED}: use the environment of `make env`, or replace mmcv-lite '
        'with an mmcv that was built for this torch.'
    )


@cache
def _say_so() -> None:
    get_logger().info(f'This mmcv has no compiled operators, so mmext supplies {_SUPPLIED}.')


@contextmanager
def _operator() -> Iterator[None]:
    """mmcv's kernels heed neither autocast nor torch's ban on adding in a random order."""
    _say_so()
    is_strict = torch.are_deterministic_algorithms_enabled()
    is_strict &= not torch.is_deterministic_algorithms_warn_only_enabled()
    if is_strict:
        torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.autocast('cuda' if torch.cuda.is_available() else 'cpu', enabled=False):
            yield
    finally:
        if is_strict:
            torch.use_deterministic_algorithms(True)


def _wide(tensor: Tensor) -> Tensor:
    """torchvision has no kernels for bfloat16, and float16 is too coarse for coordinates."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def get_compiler_version() -> str:
    return 'none: mmext supplies the operators'


get_compiling_cuda_version = get_compiler_version


@_operator()
def nms(boxes: Tensor, scores: Tensor, iou_threshold: float, offset: int) -> Tensor:
    boxes = _wide(boxes)
    if offset:
        boxes = torch.cat([boxes[:, :2], boxes[:, 2:] + offset], 1)
    return _vision.nms(boxes, scores.to(boxes.dtype), iou_threshold)


@_operator()
def softnms(
    boxes: Tensor,
    scores: Tensor,
    dets: Tensor,
    iou_threshold: float,
    sigma: float,
    min_score: float,
    method: int,
    offset: int,
) -> Tensor:
    corners, left = _wide(boxes).numpy(force=True), np.arange(len(boxes))
    decayed = _wide(scores).numpy(force=True).copy()
    areas, kept = (corners[:, 2:] - corners[:, :2] + offset).prod(1), []
    while len(left):
        kept.append(best := left[decayed[left].argmax()])
        left = left[left != best]
        starts = np.maximum(corners[left, :2], corners[best, :2])
        ends = np.minimum(corners[left, 2:], corners[best, 2:])
        shared = (ends - starts + offset).clip(min=0).prod(1)
        with np.errstate(invalid='ignore'):  # Between two boxes without an area.
            iou = shared / (areas[left] + areas[best] - shared)
        if method == _GAUSSIAN:
            decayed[left] *= np.exp(-iou * iou / sigma)
        else:
            decayed[left] *= np.where(iou >= iou_threshold, 1 - iou if method == _LINEAR else 0, 1)
        left = left[~(decayed[left] < min_score)]
    dets[: len(kept)] = torch.from_numpy(np.column_stack([corners, decayed])[kept])
    return torch.tensor(kept, dtype=torch.long)


@_operator()
def roi_align_forward(
    input: Tensor,
    rois: Tensor,
    output: Tensor,
    *_: Tensor,
    aligned_height: int,
    aligned_width: int,
    spatial_scale: float,
    sampling_ratio: int,
    pool_mode: int,
    aligned: bool,
) -> None:
    if pool_mode != _AVERAGE:
        _refuse("roi_align with pool_mode='max'")
    input = _wide(input)
    options = spatial_scale, aligned_height, aligned_width, sampling_ratio, aligned
    output.copy_(_vision.roi_align(input, rois.to(input.dtype), *options))


@_operator()
def roi_align_backward(
    grad_output: Tensor,
    rois: Tensor,
    argmax_y: Tensor,
    argmax_x: Tensor,
    grad_input: Tensor,
    *,
    spatial_scale: float,
    sampling_ratio: int,
    aligned: bool,
    **_: int,
) -> None:
    gradient = _wide(grad_output)
    options = spatial_scale, *gradient.shape[2:], *grad_input.shape, sampling_ratio, aligned
    grad_input.copy_(_vision._roi_align_backward(gradient, rois.to(gradient.dtype), *options))


def _focal_terms(
    logits: Tensor, labels: Tensor, weight: Tensor, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """For each class: whether it is the label, the logit of the right answer, and its weight."""
    is_label = labels[:, None] == torch.arange(logits.shape[1], device=logits.device)
    logits = _wide(logits)
    share = torch.full_like(logits, 1 - alpha).masked_fill_(is_label, alpha)
    if weight.numel():
        share *= weight[labels, None]
    return is_label, torch.where(is_label, logits, -logits), share


@_operator()
def sigmoid_focal_loss_forward(
    input: Tensor, target: Tensor, weight: Tensor, output: Tensor, gamma: float, alpha: float
) -> None:
    _, right, share = _focal_terms(input, target, weight, alpha)
    output.copy_(-share * (-right).sigmoid() ** gamma * functional.logsigmoid(right))


@_operator()
def sigmoid_focal_loss_backward(
    input: Tensor, target: Tensor, weight: Tensor, grad_input: Tensor, gamma: float, alpha: float
) -> None:
    is_label, right, share = _focal_terms(input, target, weight, alpha)
    wrong = (-right).sigmoid()
    slope = share * wrong**gamma * (gamma * right.sigmoid() * functional.logsigmoid(right) - wrong)
    grad_input.copy_(torch.where(is_label, slope, -slope))


_PLAIN_GEOMETRY = 'dH', 'dW', 'padH', 'padW', 'dilationH', 'dilationW'
_MODULATED_GEOMETRY = 'stride_h', 'stride_w', 'pad_h', 'pad_w', 'dilation_h', 'dilation_w'


def _deform_arguments(
    options: dict[str, int],
    input: Tensor,
    weight: Tensor,
    offset: Tensor,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
) -> list[Tensor | int]:
    """As torchvision's kernels take them."""
    geometry = _PLAIN_GEOMETRY if mask is None else _MODULATED_GEOMETRY
    numbers = [options[name] for name in (*geometry, 'group', 'deformable_group')]
    # As in mmcv, an offset of NaN points outside the map. torchvision's kernel would crash on it.
    offset = _wide(offset).nan_to_num(nan=1e9)
    tensors = [input, weight, offset, input.new_zeros(len(input), 1) if mask is None else mask]
    tensors.append(bias if options.get('with_bias') else input.new_zeros(len(weight)))
    return [*map(_wide, tensors), *numbers, mask is not None]


@_operator()
def deform_conv_forward(
    input: Tensor, weight: Tensor, offset: Tensor, output: Tensor, *_: Tensor, **options: int
) -> None:
    output.copy_(_vision.deform_conv2d(*_deform_arguments(options, input, weight, offset)))


@_operator()
def deform_conv_backward_input(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_input: Tensor,
    grad_offset: Tensor,
    weight: Tensor,
    columns: Tensor,
    **options: int,
) -> None:
    arguments = _deform_arguments(options, input, weight, offset)
    found = _vision._deform_conv2d_backward(_wide(grad_output), *arguments)
    grad_input.copy_(found[0])
    grad_offset.copy_(found[2])
    # mmcv asks for the weight's gradient next, and passes this scratch tensor there too.
    columns.resize_as_(weight).copy_(found[1])


@_operator()
def deform_conv_backward_parameters(
    input: Tensor,
    offset: Tensor,
    grad_output: Tensor,
    grad_weight: Tensor,
    columns: Tensor,
    ones: Tensor,
    **options: int,
) -> None:
    if not columns.numel():  # The weight's gradient does not depend on the weight.
        arguments = _deform_arguments(options, input, grad_weight, offset)
        columns = _vision._deform_conv2d_backward(_wide(grad_output), *arguments)[1]
    grad_weight.copy_(columns)


def _part_in_use(maps: Tensor, output: Tensor) -> Tensor:
    """Of offsets or masks that are larger than the output, mmcv reads each image's first numbers.

    DyHead gives such ones, so its weights were trained on that.
    """
    if maps.shape[2:] == output.shape[2:]:
        return maps
    shape = maps.shape[1], *output.shape[2:]
    return maps.flatten(1)[:, : math.prod(shape)].unflatten(1, shape)


@_operator()
def modulated_deform_conv_forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor,
    ones: Tensor,
    offset: Tensor,
    mask: Tensor,
    output: Tensor,
    columns: Tensor,
    **options: int,
) -> None:
    offset, mask = _part_in_use(offset, output), _part_in_use(mask, output)
    arguments = _deform_arguments(options, input, weight, offset, mask, bias)
    output.copy_(_vision.deform_conv2d(*arguments))


@_operator()
def modulated_deform_conv_backward(*tensors: Tensor, **options: int) -> None:
    input, weight, bias, _, offset, mask, _ = tensors[:7]
    grad_input, grad_weight, grad_bias, grad_offset, grad_mask, grad_output = tensors[7:]
    offset, mask = _part_in_use(offset, grad_output), _part_in_use(mask, grad_output)
    arguments = _deform_arguments(options, input, weight, offset, mask, bias)
    found = _vision._deform_conv2d_backward(_wide(grad_output), *arguments)
    grad_input.copy_(found[0])
    grad_weight.copy_(found[1])
    for target, gradient in ((grad_offset, found[2]), (grad_mask, found[3])):
        unused = target[0].numel() - gradient[0].numel()
        target.copy_(functional.pad(gradient.flatten(1), (0, unused)).view(target.shape))
    if options['with_bias']:
        grad_bias.copy_(found[4])


def _levels(shapes: Tensor, starts: Tensor) -> Iterator[tuple[int, list[int], slice]]:
    """Each level's number, its height and width, and its place among the values."""
    for level, (shape, start) in enumerate(zip(shapes.tolist(), starts.tolist(), strict=True)):
        yield level, shape, slice(start, start + shape[0] * shape[1])


def _attend(shape: list[int], value: Tensor, points: Tensor, weights: Tensor) -> Tensor:
    """What one level adds. The axes are those of mmcv's arguments, less that of the levels."""
    batch, _, heads, channels = value.shape
    maps = value.permute(0, 2, 3, 1).reshape(batch * heads, channels, *shape)
    grid = points.transpose(1, 2).flatten(0, 1) * 2 - 1
    samples = functional.grid_sample(maps, grid, align_corners=False)
    total = (samples * weights.transpose(1, 2).flatten(0, 1)[:, None]).sum(-1)
    return total.reshape(batch, heads * channels, points.shape[1]).transpose(1, 2)


@_operator()
def ms_deform_attn_forward(
    value: Tensor, shapes: Tensor, starts: Tensor, points: Tensor, weights: Tensor, **_: int
) -> Tensor:
    total = 0
    for level, shape, span in _levels(shapes, starts):
        inputs = value[:, span], points[:, :, :, level], weights[:, :, :, level]
        total += _attend(shape, *map(_wide, inputs))
    return torch.as_tensor(total).to(value.dtype).contiguous()


@_operator()
def ms_deform_attn_backward(*tensors: Tensor, **_: int) -> None:
    """Each level is sampled again, so that no step has to keep the samples."""
    value, shapes, starts, points, weights, grad_output = tensors[:6]
    for level, shape, span in _levels(shapes, starts):
        places = np.s_[:, span], np.s_[:, :, :, level], np.s_[:, :, :, level]
        inputs = [
            _wide(whole[place]).detach().requires_grad_()
            for whole, place in zip((value, points, weights), places, strict=True)
        ]
        with torch.enable_grad():
            found = torch.autograd.grad(_attend(shape, *inputs), inputs, _wide(grad_output))
        for target, place, gradient in zip(tensors[6:], places, found, strict=True):
            target[place] = gradient
