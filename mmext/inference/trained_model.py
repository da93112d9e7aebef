"""The trained model, with the settings that decide its result for a tile."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pprint import pformat

import torch
from mmengine.config import ConfigDict
from mmengine.device import get_device
from mmengine.model import BaseModel
from mmengine.registry import init_default_scope
from mmengine.runner import load_checkpoint, load_state_dict
from mmengine.structures import BaseDataElement
from torch import nn

from mmext.adapter.trained_imagery import TrainedImagery
from mmext.compat.heads import check_num_classes
from mmext.compat.pipelines import refuse_to_drop_bands
from mmext.core.errors import error_line
from mmext.engine.checkpoint.weights import check_class_names, load_fitting
from mmext.engine.models import build_model, model_options
from mmext.geo.tiling.windows import Tiling

from .request import PredictRequest
from .tasks import digest
from .tile_source import TileSource

TestStep = Callable[[dict], Sequence[BaseDataElement]]

_TRIAL_SIDE = 192
_STRIDE = 61  # A trial compares only every 61st number of a layer's output.
_TOLERANCE = 1e-3


class TrainedModel(ABC):
    """Every process has one. A subclass says what a tile's result is."""

    scope: str  # For a config that has no default_scope.
    sample_type: type[BaseDataElement]

    def __init__(self, request: PredictRequest) -> None:
        config = request.config
        init_default_scope(config.get('default_scope') or self.scope)
        self.tiles = TileSource(config)
        classes = self.tiles.example.metainfo.get('classes')
        self.model, self.classes, stored = _load_trained(request, classes)
        self.meta: dict = stored.get('meta', {})
        self.imagery = TrainedImagery.of(self.meta)
        self.tiles.follow(self.imagery)
        self.on_cpu = get_device() == 'cpu'
        self.settings = {
            'checkpoint': self._weights_digest(),
            'model': _digest_of(model_options(config)),
            'test_dataloader': _digest_of(
                dict(self.tiles.options, batch_size=self.tiles.batch_size)
            ),
        }

    def step_of(self, replica: BaseModel) -> TestStep:
        """What runs a batch through this copy of the model."""
        return replica.test_step

    @abstractmethod
    def postprocess(self, samples: Iterable[tuple[int, BaseDataElement]], tiling: Tiling) -> bytes:
        """The result of these tiles, which come with their numbers. It is never empty."""

    def try_channels_last(self, channels: int) -> bool:
        """A CPU's convolutions are about 1.5 times as fast if a pixel's channels lie side by side.

        But some code reads a tensor's memory as if they did not, with an error or a wrong result.
        So the model keeps that layout only if no layer's output changes on a trial tile.
        """
        if not (convolutions := [m for m in self.model.modules() if isinstance(m, nn.Conv2d)]):
            return False
        for module in self.model.modules():
            if type(module).__module__.startswith('mmcv.ops'):
                module.register_forward_pre_hook(_contiguous_inputs)
        with suppress(Exception):  # A real tile will show whatever is wrong with the model itself.
            usual = self._trial(channels)
            _set_layout(convolutions, torch.channels_last)
            pairs = zip(usual, self._trial(channels), strict=True)
            if all((a - b).abs().max() <= _TOLERANCE * a.abs().max() for a, b in pairs):
                return True
        _set_layout(convolutions, torch.contiguous_format)
        return False

    def _trial(self, channels: int) -> list[torch.Tensor]:
        """The layers' outputs for a tile of noise, which is the same in every process."""
        outputs = []

        def record(module: nn.Module, inputs: tuple, output: torch.Tensor) -> None:
            if output.numel():
                outputs.append(output.flatten()[::_STRIDE].clone())

        noise = torch.Generator().manual_seed(0)
        shape = _TRIAL_SIDE, _TRIAL_SIDE
        image = torch.randint(256, (channels, *shape), generator=noise, dtype=torch.uint8)
        facts = dict(img_shape=shape, ori_shape=shape, scale_factor=(1.0, 1.0))
        with ExitStack() as hooks, torch.no_grad():
            for layer in (m for m in self.model.modules() if isinstance(m, nn.Conv2d | nn.Linear)):
                hooks.enter_context(layer.register_forward_hook(record))
            self.model.test_step(
                dict(inputs=[image], data_samples=[self.sample_type(metainfo=facts)])
            )
        return outputs

    def _weights_digest(self) -> str:
        weights = hashlib.blake2b(digest_size=16)
        for tensor in self.model.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                weights.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
        return weights.hexdigest()


def _digest_of(options: dict) -> str:
    """Ignores the order of the keys, which differs in the config's copy in the work folder."""
    return digest(pformat(ConfigDict(options).to_dict()))


def _load_trained(
    request: PredictRequest, classes: Sequence | None
) -> tuple[BaseModel, list, dict]:
    """Returns the model in eval mode, the classes (given, or else stored), and the checkpoint."""

    def load() -> dict:
        if not (file := request.model_file):
            return load_checkpoint(model, path, map_location='cpu')
        load_state_dict(model, file.weights)
        return dict(meta=file.meta, state_dict=file.weights)

    path = request.checkpoint
    try:
        model = build_model(model_options(request.config))
    except (AssertionError, KeyError, TypeError) as error:
        if not request.model_file:  # The traceback leads to the user's own config.
            raise
        raise ValueError(
            f'the model of {path} cannot be built here ({error_line(error)}): install the versions '
            'of the toolboxes that it was trained with'
        ) from error
    stored = load_fitting(model, path, load)
    if not (names := check_class_names(path, stored, classes)):
        raise ValueError(
            f'neither the config nor {path} names the classes: '
            "give the dataset metainfo=dict(classes=('tree',))"
        )
    check_num_classes(model, [names])
    refuse_to_drop_bands(model)
    return model.to(get_device()).eval(), list(map(str, names)), stored


def _set_layout(convolutions: list[nn.Conv2d], layout: torch.memory_format) -> None:
    for convolution in convolutions:
        convolution.weight.data = convolution.weight.data.clone(memory_format=layout)


def _contiguous_inputs(module: nn.Module, inputs: tuple) -> tuple:
    return tuple(arg.contiguous() if isinstance(arg, torch.Tensor) else arg for arg in inputs)
