"""Widens a backbone's first layer to any number of bands, with the RGB weights that it is given."""

from functools import cache, partial

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from mmext.compat.torch_internals import before_loading_weights

_RGB = 3
_FOCUSED = 4  # YOLOX's stem stacks this many shifted copies of the image.


@cache
def widen_when_attached(preprocessor_class: type[nn.Module]) -> None:
    """A detector builds its preprocessor first. Many backbones have no ``in_channels`` to set."""

    def on_new_part(owner: nn.Module, name: str, part: nn.Module | None) -> None:
        preprocessor = getattr(owner, 'data_preprocessor', None) if name == 'backbone' else None
        if part is not None and isinstance(preprocessor, preprocessor_class):
            widen(part, preprocessor.channels)

    register_module_module_registration_hook(on_new_part)


def widen(backbone: nn.Module, channels: int) -> None:
    if channels == _RGB:
        return
    first = next((module for module in backbone.modules() if isinstance(module, nn.Conv2d)), None)
    is_focused = any(type(module).__name__ == 'Focus' for module in backbone.modules())
    copies = _FOCUSED if is_focused else 1
    if (
        first is None
        or first.groups > 1
        or first.in_channels not in (copies * _RGB, copies * channels)
    ):
        raise ValueError(
            f'{type(backbone).__name__} begins with {first}, which cannot be widened to '
            f'channels={channels}: leave out its in_channels, or choose three bands'
        )
    if first.in_channels != copies * channels:
        first.in_channels = copies * channels
        first.weight = nn.Parameter(
            first.weight.new_empty(len(first.weight), first.in_channels, *first.kernel_size)
        )
        first.reset_parameters()
    before_loading_weights(first, partial(_extend_stored, channels, copies))
    # The frozen layers stay frozen. Without this, train() would freeze the first one again.
    first.weight.requires_grad_(True)
    if hasattr(backbone, 'frozen_stages'):
        backbone.frozen_stages = -1


def _extend_stored(channels: int, copies: int, weights: dict, prefix: str, *_: object) -> None:
    stored = weights.get(f'{prefix}weight')
    if stored is not None and stored.shape[1] == copies * _RGB:
        weights[f'{prefix}weight'] = extended(
            stored.unflatten(1, (copies, _RGB)), channels
        ).flatten(1, 2)


def extended(rgb: torch.Tensor, channels: int) -> torch.Tensor:
    """The layer starts as it was: more bands add nothing yet, and fewer act as a grey image."""
    if channels < _RGB:
        return rgb[:, :, :channels] + rgb[:, :, channels:].sum(dim=2, keepdim=True) / channels
    extra = rgb.new_zeros(*rgb.shape[:2], channels - _RGB, *rgb.shape[3:])
    return torch.cat([rgb, extra], dim=2)
