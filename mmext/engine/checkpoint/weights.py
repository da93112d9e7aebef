"""Checks that a checkpoint's weights are the model's, and keeps them once they are loaded."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from mmengine.runner import Runner
from torch import Tensor, nn

from mmext.compat.datasets import leaves
from mmext.compat.heads import check_num_classes, class_lists
from mmext.compat.torch_internals import versions
from mmext.core.errors import naming_unlisted_classes
from mmext.core.log import get_logger


def load_fitting(model: nn.Module, path: str, load: Callable[[], dict]) -> dict:
    """Run ``load``, which gives the checkpoint, and refuse one that is not whole or not the model's."""
    # Fill the weights with NaN to see which stay unset. Comparing names would not do, since
    # models rename the keys of older checkpoints as they load them.
    weights = {name: p for name, p in model.named_parameters() if p.is_floating_point()}
    for weight in weights.values():
        weight.data.fill_(torch.nan)
    try:
        with naming_unlisted_classes(path):
            stored = load()
    except (pickle.UnpicklingError, EOFError, OSError, RuntimeError) as error:
        raise ValueError(
            f'{path} cannot be read as a checkpoint ({error}): give a whole .pth file'
        ) from error
    remedy = 'give the config that it was trained with'
    if unset := [name for name, weight in weights.items() if weight.isnan().any()]:
        raise ValueError(
            f"{path} has no usable values for {len(unset)} of the model's {len(weights)} "
            f'parameters, such as {unset[0]}: {remedy}'
        )
    if extra := _layers_beyond(model, list(stored.get('state_dict', stored))):
        raise ValueError(f'{path} is of a deeper model, which also has {extra}: {remedy}')
    return stored


def _layers_beyond(model: nn.Module, keys: list[str]) -> str | None:
    """A stored layer past the end of one of the model's stacks, as ResNet-101's are in ResNet-50.

    Other spare keys are harmless: a mask head that the config leaves out, say.
    """
    stacks = {
        name.replace('module.', ''): dict(module.named_children())
        for name, module in model.named_modules()
        if isinstance(module, nn.Sequential | nn.ModuleList)
    }
    for key in keys:
        parts = key.replace('module.', '').split('.')
        for place, part in enumerate(parts):
            layers = stacks.get('.'.join(parts[:place]))
            if layers and part.isdecimal() and part not in layers and '0' in layers:
                return key
    return None


def check_class_names(path: str, stored: dict, names: Sequence | None) -> Sequence | None:
    """The given names, or else those that the checkpoint was trained on."""
    trained = stored.get('meta', {}).get('dataset_meta') or {}
    trained = trained.get('classes') if isinstance(trained, dict) else None
    if trained and names and list(trained) != list(names):
        if sorted(map(str, trained)) == sorted(map(str, names)):
            raise ValueError(
                f'{path} was trained on {list(trained)}, and the config has them in another order, '
                f"{list(names)}: put the dataset's metainfo in the first"
            )
        get_logger().warning(
            f"{path} was trained on {list(trained)}, but detections get the config's class "
            f'names, {list(names)}'
        )
    return names or trained


class LoadedWeights:
    """Keeps weights that a script has loaded before ``Runner.train``, which initialises the model.

    Whatever the file lacked is still initialised.
    """

    def __init__(self) -> None:
        self._tensors: set[Tensor] = set()
        self._values: list[tuple[Tensor, Tensor]] = []

    @contextmanager
    def loading(self, model: nn.Module) -> Iterator[None]:
        # torch counts the writes to each tensor, so it does not matter how keys were renamed.
        tensors = [*model.parameters(), *model.buffers()]
        before = versions(tensors)
        yield
        changes = zip(tensors, before, versions(tensors), strict=True)
        self._tensors |= {tensor for tensor, old, new in changes if old != new}

    def copy_out(self) -> None:
        self._values = [(tensor, tensor.detach().to('cpu', copy=True)) for tensor in self._tensors]

    def put_back(self) -> None:
        while self._values:
            tensor, value = self._values.pop()
            tensor.data.copy_(value)


class RefusesOtherWeights:
    """Before a runner that tests. MMEngine would only warn, and score what is left of the model."""

    def load_checkpoint(self: Runner, filename: str, *args: object, **kwargs: object) -> dict:
        load = partial(super().load_checkpoint, filename, *args, **kwargs)  # type: ignore[misc]
        stored = load_fitting(self.model, filename, load)
        check_num_classes(self.model, class_lists(leaves(self.test_dataloader.dataset)))
        check_class_names(filename, stored, (self.test_evaluator.dataset_meta or {}).get('classes'))
        return stored
