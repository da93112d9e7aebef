"""A CPU's convolutions are about 1.5 times as fast if a pixel's channels lie side by side in memory.

But some code reads a tensor's memory as if they did not, with an error or with a wrong result. So
the model keeps that layout only if all its layers give the same on a trial tile.
"""

from contextlib import ExitStack, suppress

import torch
from mmdet.structures import DetDataSample
from mmengine.model import BaseModel
from torch import nn

_SIDE = 192
_STEP = 61  # Of a layer's numbers, one in so many is compared.
_TOLERANCE = 1e-3


def try_channels_last(model: BaseModel, channels: int) -> bool:
    if not (convolutions := [m for m in model.modules() if isinstance(m, nn.Conv2d)]):
        return False
    for module in model.modules():
        if type(module).__module__.startswith('mmcv.ops'):
            module.register_forward_pre_hook(_in_the_usual_layout)
    with suppress(Exception):  # A real tile will show whatever is wrong with the model itself.
        usual = _trial(model, channels)
        _lay_out(convolutions, torch.channels_last)
        pairs = zip(usual, _trial(model, channels), strict=True)
        if all((one - other).abs().max() <= _TOLERANCE * one.abs().max() for one, other in pairs):
            return True
    _lay_out(convolutions, torch.contiguous_format)
    return False


def _lay_out(convolutions: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.data.clone(memory_format=layout)


def _in_the_usual_layout(module: nn.Module, inputs: tuple) -> tuple:
    return tuple(one.contiguous() if isinstance(one, torch.Tensor) else one for one in inputs)


def _trial(model: BaseModel, channels: int) -> list[torch.Tensor]:
    """What the layers give for a tile of noise, which is the same in every process."""
    outputs = []

    def note(module: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
        if output.numel():
            outputs.append(output.flatten()[::_STEP].clone())

    noise = torch.Generator().manual_seed(0)
    image = torch.randint(256, (channels, _SIDE, _SIDE), generator=noise, dtype=torch.uint8)
    shape = _SIDE, _SIDE
    sample = DetDataSample(metainfo=dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0)))
    with ExitStack() as hooks, torch.no_grad():
        for layer in (m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear)):
            hooks.enter_context(layer.register_forward_hook(note))
        model.test_step(dict(inputs=[image], data_samples=[sample]))
    return outputs
