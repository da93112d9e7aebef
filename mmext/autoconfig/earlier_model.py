"""What ``init --from`` keeps of a model, and its weights for a new list of classes."""

from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from mmengine.config import Config
from mmengine.registry import init_default_scope

from mmext.adapter.ground_hook import TrainedGround
from mmext.adapter.trained_imagery import TrainedImagery
from mmext.core.log import without_info
from mmext.core.nested import dicts_in
from mmext.engine.models import build_model, model_options
from mmext.export.model_file import ModelFile
from mmext.geo.tiling.split import GroundSplit

from .base_model import BUILTINS, Base

_USUAL = ('LoadRasterTile', 'RescaleBands', 'LoadAnnotations', 'ConvertBoxType', 'Pack')


@dataclass
class EarlierModel:
    file: ModelFile

    @classmethod
    def open(cls, path: str) -> 'EarlierModel':
        (file := ModelFile.open(path)).config()  # That refuses classes which it would import.
        return cls(file)

    @cached_property
    def base(self) -> Base:
        """One of mmext's own bases, with this model in the place of the base's."""
        model, scope = self.file.values['model'], self.file.values['default_scope']
        own = Base('', dict(model=model, default_scope=scope))
        bases = [Base.builtin(name) for name in BUILTINS[own.task]]
        alike = [base for base in bases if _outline_of(base.config['model']) == _outline_of(model)]
        return (alike or bases)[0]._replace(earlier=own.config, is_tuned=bool(alike))

    @cached_property
    def imagery(self) -> TrainedImagery:
        if (imagery := TrainedImagery.of(self.file.meta)) is None:
            raise ValueError(
                f'{self.file.path} has no record of its imagery, so its bands and resolution cannot '
                'be kept: leave out --from, and set load_from in the config'
            )
        return imagery

    @property
    def split(self) -> GroundSplit | None:
        with suppress(TypeError, ValueError):
            return GroundSplit.checked(dict(self.file.split, part='train'))  # type: ignore[arg-type]
        return None

    @property
    def stretch(self) -> dict | None:
        """The options of its RescaleBands."""
        parts = dicts_in(self.file.dataset.get('pipeline'))
        found = next((part for part in parts if part.get('type') == 'RescaleBands'), None)
        return found and (
            {k: v for k, v in found.items() if k != 'type'} or dict(percentiles=(2, 98))
        )

    @property
    def other_transforms(self) -> list[str]:
        kinds = (str(part['type']).rpartition('.')[2] for part in self.file.dataset['pipeline'])
        return [kind for kind in kinds if not kind.startswith(_USUAL)]

    def starting_checkpoint(self, config: Config, classes: int) -> dict:
        """For the config's ``load_from``. The first of its ``classes`` are this model's."""
        init_default_scope(config.default_scope)
        torch.manual_seed(0)
        model = build_model(model_options(config))
        with without_info():  # MMEngine would describe each layer.
            model.init_weights()
        weights, stored = OrderedDict(model.state_dict()), self.file.weights
        vars(weights).update(vars(model.state_dict()))
        for name in weights.keys() & stored.keys():
            weights[name] = _for_classes(
                name, stored[name], weights[name], len(self.file.classes), classes
            )
        preprocessor = self.file.values['model'].get('data_preprocessor') or {}
        for key in ('mean', 'std'):  # A stock preprocessor has them in its config.
            if values := list(preprocessor.get(key) or ()):
                in_tiles = values[::-1] if preprocessor.get('bgr_to_rgb') else values
                weights[f'data_preprocessor.band_{key}'][:] = torch.tensor(in_tiles)
        checkpoint = dict(meta=dict(), state_dict=weights)
        TrainedGround.of(self.file.meta).put_into(checkpoint['meta'])
        return checkpoint


def _outline_of(model: dict) -> tuple:
    backbone = model['backbone']
    return (
        model['type'],
        backbone['type'],
        backbone.get('depth'),
        (model.get('neck') or {}).get('out_channels'),
    )


def _for_classes(
    name: str, old: torch.Tensor, fresh: torch.Tensor, before: int, after: int
) -> torch.Tensor:
    """The ``old`` rows of each class in their new places. New classes get the ``fresh`` ones."""
    if old.shape == fresh.shape:
        return old
    if old.shape[1:] != fresh.shape[1:]:
        return fresh
    new = fresh.clone()
    if len(old) - before == len(new) - after == 1:  # The last row is the background's.
        new[:before], new[-1] = old[:-1], old[-1]
    elif len(old) * after == len(new) * before and not len(old) % before:
        if 'reg' in name.rpartition('.')[0].rpartition('.')[2]:  # A box for each class.
            new[: len(old)] = old
        else:  # The classes of each anchor.
            new.unflatten(0, (-1, after))[:, :before] = old.unflatten(0, (-1, before))
    return new
