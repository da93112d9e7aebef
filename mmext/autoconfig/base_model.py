"""The config that a project builds on, its initial weights, and a trial of the result."""

import os
import socket
from importlib import import_module
from typing import Literal, NamedTuple

import torch
from mmengine.config import Config
from mmengine.dataset import pseudo_collate
from mmengine.device import get_device
from mmengine.hub import get_config
from mmengine.logging import MessageHub
from mmengine.registry import DATASETS, init_default_scope
from mmengine.runner import CheckpointLoader

from mmext.compat.object_stores import HUB_SCHEME
from mmext.configs import base_config
from mmext.core.errors import error_line, naming_missing_packages
from mmext.core.nested import dicts_in
from mmext.engine.models import build_model, model_options

from .source_text import Code

Task = Literal['boxes', 'outlines', 'rotated', 'segment']
BUILTINS: dict[Task, tuple[str, ...]] = {
    'boxes': ('small_objects', 'large_objects'),
    'outlines': ('outlines',),
    'rotated': ('rotated',),
    'segment': ('segment',),
}

_RESNETS = {depth: f'{HUB_SCHEME}timm/resnet{depth}.a1_in1k' for depth in (18, 34, 50, 101, 152)}
_PATIENCE = 20  # Seconds. torch's download would wait for ever behind a firewall.
_CONFIGS = '.mim/configs'
_EXAMPLES = dict(
    mmdet='faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py',
    mmseg='segformer/segformer_mit-b0_8xb2-160k_ade20k-512x512.py',
)


class Base(NamedTuple):
    name: str  # For ``_base_``.
    config: dict
    is_tuned: bool = (
        False  # Its optimizer and tiles suit a small project, as those of mmext's own do.
    )
    earlier: dict | None = None  # The model and scope that --from puts in the place of its own.

    @classmethod
    def builtin(cls, name: str) -> 'Base':
        config = Config.fromfile(base_config(name)).to_dict()
        return cls(Code(f"__import__('mmext').base_config({name!r})"), config, True)

    @classmethod
    def given(cls, name: str) -> 'Base':
        scope, _, path = name.rpartition('::')
        # Imported first, since MMEngine would run pip for a package that it does not find.
        with naming_missing_packages(f'--model {name}'):
            folder = os.path.join(import_module(scope).__path__[0], _CONFIGS) if scope else ''
        try:
            if scope in ('mmseg', 'mmrotate'):  # MMEngine does not know the names of their forks.
                found = Code(f'__import__({scope!r}).__path__[0] + {f"/{_CONFIGS}/{path}"!r}')
                base = cls(found, Config.fromfile(os.path.join(folder, path)).to_dict())
            elif scope:
                base = cls(name, get_config(name).to_dict())
            else:
                base = cls(os.path.abspath(name), Config.fromfile(name).to_dict())
        except (OSError, ValueError, AssertionError, KeyError) as error:
            examples = ' or '.join(map('::'.join, _EXAMPLES.items()))
            raise ValueError(
                f'--model {name} is no config ({error}): give a file, or one of those in '
                f'{folder or "a toolbox"}, as in {examples}'
            ) from None
        model = base.config.get('model') or {}
        heads = ('semantic_head', 'panoptic_head', 'language_model')  # These need other labels.
        if 'backbone' not in model or any(
            part.get(key) for part in dicts_in(model) for key in heads
        ):
            raise ValueError(
                f'--model {name} is neither a segmentor nor a detector that learns from boxes or '
                'outlines alone: choose another'
            )
        return base

    @property
    def model(self) -> dict:
        return (self.earlier or self.config)['model']

    @property
    def scope(self) -> str:
        return (self.earlier or self.config).get('default_scope') or 'mmdet'

    @property
    def task(self) -> Task:
        kinds = [str(part.get('type')) for part in dicts_in(self.model)]
        if 'decode_head' in self.model:
            return 'segment'
        if self.scope == 'mmrotate' or any(kind.startswith('mmrotate.') for kind in kinds):
            return 'rotated'
        has_head = any(part.get('mask_head') for part in dicts_in(self.model))
        return 'outlines' if has_head or any('Ins' in kind for kind in kinds) else 'boxes'

    @property
    def scales_pixels(self) -> bool:
        """Whether its weights expect pixels divided by their std. Caffe's weights do not."""
        return set((self.config['model'].get('data_preprocessor') or {}).get('std') or ()) != {1}


def changes(base: dict, wanted: dict) -> dict:
    """What a config must say on top of ``base`` to have ``wanted``."""
    found = {}
    for key, value in wanted.items():
        was = base.get(key)
        if key in base and was == value:
            continue
        if isinstance(value, dict) and isinstance(was, dict):
            is_replaced = set(was) - set(value) - {'_scope_'}
            value = dict(_delete_=True, **value) if is_replaced else changes(was, value)
        if value != {}:
            found[key] = value
    return found


def try_out(text: str, name: str) -> None:
    """Runs a loss and a prediction with the config in ``text``, and raises if either fails."""
    config = Config.fromstring(text, '.py')
    init_default_scope(config.get('default_scope') or 'mmdet')
    train, val = (DATASETS.build(config[f'{mode}_dataloader'].dataset) for mode in ('train', 'val'))
    MessageHub.get_current_instance().update_info_dict(dict(iter=0, epoch=0))  # Some heads ask.
    try:
        model = build_model(model_options(config)).to(get_device())
        model.data_preprocessor.set_normalisation(128, 64)
        with torch.no_grad():
            batch = model.data_preprocessor(pseudo_collate([train[0], train[-1]]), True)
            model(**batch, mode='loss')
            model.eval().val_step(pseudo_collate([val[0]]))
    except Exception as error:
        others = 'FCOS, RTMDet or an R-CNN'
        if 'decode_head' in config.model:
            others = 'DeepLabV3+, SegFormer or UPerNet'
        raise ValueError(
            f'--model {name} fails on these tiles ({error_line(error)[:200]}). It may need a '
            f'pipeline or an image size of its own: choose another, such as {others}.'
        ) from error


def choose_weights(backbone: dict, may_download: bool, base: Base) -> str:
    """Sets the backbone's ``init_cfg``, and returns a description of the weights."""
    if base.earlier:
        return 'those of --from'
    given = backbone.get('init_cfg')
    given = given if isinstance(given, dict) and given.get('type') == 'Pretrained' else None
    candidates = [given] if given and base.scales_pixels else []
    is_plain = backbone.get('type') in ('ResNet', 'mmdet.ResNet') and not backbone.get('deep_stem')
    if is_plain and backbone.get('depth') in _RESNETS:
        candidates.append(dict(type='Pretrained', checkpoint=_RESNETS[backbone['depth']]))
    failures = []
    for candidate in candidates if may_download else ():
        if not (failure := _failure(candidate['checkpoint'])):
            backbone['init_cfg'] = candidate
            if candidate is not given and backbone.get('style') == 'caffe':
                backbone['style'] = 'pytorch'
            return f'pretrained, from {candidate["checkpoint"]}'
        failures.append(f'{candidate["checkpoint"]} cannot be had ({failure})')
    if given:
        backbone['init_cfg'] = None
    unfrozen = dict(frozen_stages=-1, norm_eval=False)  # With random weights, all must learn.
    backbone.update({key: value for key, value in unfrozen.items() if key in backbone})
    if 'requires_grad' in backbone.get('norm_cfg', {}):
        backbone['norm_cfg']['requires_grad'] = True
    return '; '.join(['random, which needs many more labels than pretrained ones', *failures])


def _failure(checkpoint: str) -> str | None:
    usual = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_PATIENCE)
    try:
        CheckpointLoader.load_checkpoint(checkpoint, map_location='cpu', logger='silent')
    except Exception as error:  # Each client has errors of its own.
        return error_line(error).splitlines()[0][:160]
    finally:
        socket.setdefaulttimeout(usual)
    return None
