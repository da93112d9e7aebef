"""Looks at a project's data, and decides on all that its config will say."""

import glob
import os
import socket
from contextlib import suppress
from dataclasses import dataclass

import mmdet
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
from mmext.core.errors import error_line
from mmext.core.nested import dicts_in
from mmext.engine.models import build_model, model_options
from mmext.geo.io.find_scenes import find_scenes
from mmext.geo.io.scene_names import FilePattern
from mmext.geo.io.view import Band
from mmext.geo.labels.aoi import surveyed_areas
from mmext.geo.labels.label_file import LabelOptions
from mmext.geo.tiling.split import GroundSplit

from .fit_model import fitted
from .imagery import Imagery
from .label_stats import Targets
from .plan import TrainingPlan
from .source_text import Code

_LEAST_TILE = 256  # For a --model, whose coarsest level may have a stride of 128.
_LARGEST_SMALL = 40, 150  # The limits of the small_objects base, for usual and large objects.
_RESNETS = {depth: f'{HUB_SCHEME}timm/resnet{depth}.a1_in1k' for depth in (18, 34, 50, 101, 152)}
_PATIENCE = 20  # Seconds. torch's download would wait for ever behind a firewall.


@dataclass(frozen=True)
class InitOptions:
    """The arguments of ``mmext init``. Paths start from the working folder."""

    scenes: list[str]
    labels: list[str]
    model: str | None = None
    label_field: str | None = None
    label_crs: str | None = None
    label_layer: str | None = None
    point_size: float | None = None
    bands: list[Band] | None = None
    aoi: str | None = None
    resolution: float | None = None
    pretrained: bool = True
    replaces: str | None = None  # The config whose split is to be kept.


@dataclass
class Project:
    request: InitOptions
    imagery: Imagery
    targets: Targets
    plan: TrainingPlan
    base_name: str  # For ``_base_``.
    base: dict
    model: dict
    weights: str  # Describes the initial weights to the user.

    @classmethod
    def survey(cls, request: InitOptions) -> 'Project':
        given = _given_base(request.model) if request.model else None  # First, as it is quick.
        imagery = Imagery.survey(request.scenes, request.bands, request.resolution)
        options = LabelOptions(request.label_field, False, request.label_crs, request.label_layer)
        targets = Targets.survey(request.labels, imagery.scenes, options, request.point_size)
        surveyed = None
        if request.aoi:
            aoi = FilePattern.under('', request.aoi)
            surveyed, warnings = surveyed_areas(aoi, imagery.scenes, request.label_crs)
            targets.notes += warnings
        least_tile, earlier = _LEAST_TILE if given else 0, _split_in(request.replaces)
        plan = TrainingPlan.make(imagery.scenes, targets, surveyed, least_tile, earlier)

        base_name, base = given or _builtin_base(plan)
        model = fitted(base['model'], imagery.channels, len(targets.classes), plan)
        is_scaled = set((base['model'].get('data_preprocessor') or {}).get('std') or ()) != {1}
        weights = choose_weights(model['backbone'], request.pretrained, is_scaled)
        return cls(request, imagery, targets, plan, base_name, base, model, weights)

    @property
    def scenes(self) -> str | list[str]:
        """The scenes as they were given, but with a wildcard again where the shell expanded one."""
        entries = self.request.scenes
        if len(entries) > 1 and [scene.path for scene in self.imagery.scenes] == entries:
            for pattern in _patterns(entries):
                if glob.glob(pattern) and sorted(find_scenes(pattern)) == sorted(entries):
                    return pattern
        return entries if len(entries) > 1 else entries[0]


def _split_in(config: str | None) -> GroundSplit | None:
    if config:
        with suppress(Exception):  # It may be any Python file.
            return GroundSplit.checked(Config.fromfile(config).train_dataloader.dataset.split)
    return None


def _patterns(paths: list[str]) -> list[str]:
    """Globs with a wildcard for each name or folder in which the paths differ."""
    parts = [path.split('/') for path in paths]
    if len(set(map(len, parts))) > 1:
        return []
    *folders, _ = (names[0] if len(set(names)) == 1 else '*' for names in zip(*parts, strict=True))
    ending = os.path.commonprefix([path[::-1] for path in paths])[::-1].rpartition('/')[2]
    suffix = os.path.splitext(ending)[1] or ending
    return ['/'.join([*folders, '*' + end]) for end in (suffix, ending) if suffix[:1] == '.']


def _builtin_base(plan: TrainingPlan) -> tuple[str, dict]:
    is_small = all(size <= most for size, most in zip(plan.sizes[1:], _LARGEST_SMALL, strict=True))
    name = 'small_objects' if is_small else 'large_objects'
    base = Config.fromfile(base_config(name)).to_dict()
    return Code(f"__import__('mmext').base_config({name!r})"), base


def _given_base(name: str) -> tuple[str, dict]:
    try:
        config = get_config(name) if '::' in name else Config.fromfile(name)
    except (OSError, ValueError, AssertionError, KeyError) as error:
        folder = os.path.join(os.path.dirname(mmdet.__file__), '.mim', 'configs')
        raise ValueError(
            f'--model {name} is no config ({error}): give a file, or one of those in {folder}, as '
            'in mmdet::faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py'
        ) from None
    base = config.to_dict()
    model = base.get('model') or {}
    heads = ('semantic_head', 'panoptic_head', 'language_model')  # These need other labels.
    if 'backbone' not in model or any(part.get(key) for part in dicts_in(model) for key in heads):
        raise ValueError(
            f'--model {name} is not a detector that learns from boxes or outlines alone: '
            'choose another'
        )
    return name if '::' in name else os.path.abspath(name), base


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
        raise ValueError(
            f'--model {name} fails on these tiles ({error_line(error)[:200]}). It may need a '
            'pipeline or an image size of its own: choose another, such as FCOS, RTMDet or an '
            'R-CNN.'
        ) from error


def choose_weights(backbone: dict, may_download: bool, is_scaled: bool) -> str:
    """Sets the backbone's ``init_cfg``, and returns a description of the weights.

    Args:
        is_scaled: The config's weights expect pixels divided by their std. Caffe's weights do not.
    """
    given = backbone.get('init_cfg')
    given = given if isinstance(given, dict) and given.get('type') == 'Pretrained' else None
    candidates = [given] if given and is_scaled else []
    is_plain = backbone.get('type') == 'ResNet' and not backbone.get('deep_stem')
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
