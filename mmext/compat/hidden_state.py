"""State that MMEngine's and mmdet's classes carry from step to step, and leave out of checkpoints."""

from collections.abc import Callable, Iterator
from functools import reduce
from typing import TypeAlias

import numpy as np
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, Hook
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import nn

from mmext.core.protocols import Samples

from .classes import loaded_classes
from .datasets import wrappers_and_leaves
from .pipelines import all_transforms

Owner: TypeAlias = Hook | OptimWrapper | nn.Module
# These come from the config. After an edit to one, the object's stored state no longer holds.
_CONDITIONS = ('monitor', 'rule')
# A class -> its attributes that a resumed run needs.
_ATTRIBUTES = {
    'mmengine.hooks.EarlyStoppingHook': ('wait_count', 'best_score', *_CONDITIONS),
    'mmengine.optim.OptimWrapper': ('_inner_count',),
    'mmdet.models.BatchSyncRandomResize': ('_input_size',),
    'mmdet.models.DDODHead': ('cls_num_pos_samples_per_level',),
    'mmdet.models.DropBlock': ('iter_cnt',),
    'mmdet.models.DynamicRoIHead': (
        *('iou_history', 'beta_history', 'bbox_head.loss_bbox.beta'),
        *(f'bbox_assigner.{name}' for name in ('pos_iou_thr', 'neg_iou_thr', 'min_pos_iou')),
    ),
}
# What these make of a sample depends on what their worker loaded before, or on a generator of
# their own. No checkpoint could bring that back for another number of workers.
_STATEFUL_TRANSFORMS = ('CachedMosaic', 'CachedMixUp', 'Albu')


def _places(objects: list[Owner]) -> Iterator[tuple[str, Owner, str]]:
    for path, names in _ATTRIBUTES.items():
        classes = loaded_classes(path)
        for number, owner in enumerate(o for o in objects if isinstance(o, classes)):
            for name in names:
                *parts, last = name.split('.')
                yield f'{path}/{number}/{name}', reduce(getattr, parts, owner), last


def read_hidden_state(objects: list[Owner]) -> dict[str, object]:
    values = {key: getattr(owner, name) for key, owner, name in _places(objects)}
    return {key: v.item() if isinstance(v, np.generic) else v for key, v in values.items()}


def write_hidden_state(objects: list[Owner], state: dict[str, object]) -> None:
    stored = [(owner, name, state[key]) for key, owner, name in _places(objects) if key in state]
    edited = [o for o, name, value in stored if name in _CONDITIONS and getattr(o, name) != value]
    for owner, name, value in stored:
        if owner not in edited:
            setattr(owner, name, value)


def count_before_saving(runner: Runner) -> None:
    """Move EarlyStoppingHook ahead of CheckpointHook.

    With ``save_best``, CheckpointHook saves the last checkpoint again after a validation. The
    counters in that file must include that validation, since a resumed run does not repeat it.
    """
    hooks = runner._hooks
    if saver := next((hook for hook in hooks if isinstance(hook, CheckpointHook)), None):
        for hook in hooks[hooks.index(saver) :]:
            if isinstance(hook, EarlyStoppingHook):
                hooks.remove(hook)
                hook.priority = saver.priority
                hooks.insert(hooks.index(saver), hook)


def stateful_transforms(dataset: Samples) -> list[str]:
    """The names of those in the dataset's pipelines."""
    classes = loaded_classes(*(f'mmdet.datasets.transforms.{n}' for n in _STATEFUL_TRANSFORMS))
    return sorted({type(one).__name__ for one in _transforms(dataset) if isinstance(one, classes)})


def mixing_caches(dataset: Samples) -> list[list]:
    """The latest samples, from which CachedMosaic and CachedMixUp take the other images of a mix."""
    return [
        vars(one)['results_cache'] for one in _transforms(dataset) if hasattr(one, 'results_cache')
    ]


def _transforms(dataset: Samples) -> Iterator[Callable]:
    return all_transforms([vars(part).get('pipeline') for part in wrappers_and_leaves(dataset)])
