"""Compares the classes of a model's heads with those of its datasets."""

from collections.abc import Iterable, Sequence

from torch import nn

from mmext.core.errors import WrongNumClasses
from mmext.core.protocols import Samples

from .classes import loaded_classes

_ASSIGNER = 'mmdet.models.task_modules.BaseAssigner'


def class_counts(model: nn.Module) -> dict[str, int]:
    """``num_classes`` by head. Empty for a model that finds proposals, or that takes text."""
    parts = dict(model.named_modules())
    if any(name.endswith('language_model') for name in parts):
        return {}
    classless = loaded_classes(
        'mmdet.models.dense_heads.RPNHead',
        'mmdet.models.dense_heads.GARPNHead',
        'mmdet.models.dense_heads.CascadeRPNHead',
    )
    for kind in (
        'bbox_head',
        'mask_head',
        'decode_head',
    ):  # SOLO's is the second, mmseg's the last.
        heads = {
            name.removeprefix('module.'): vars(part)['num_classes']
            for name, part in parts.items()
            if name.rstrip('.0123456789').endswith(kind)
            and isinstance(vars(part).get('num_classes'), int)
            and not isinstance(part, classless)
        }
        if heads:
            return heads
    return {}


def class_lists(datasets: Iterable[Samples]) -> list[Sequence]:
    """A panoptic dataset's heads know only things, and CocoDataset only its file's categories."""
    lists: list[Sequence] = []
    for dataset in datasets:
        metainfo = getattr(dataset, 'metainfo', None) or {}
        found = metainfo.get('classes'), metainfo.get('thing_classes'), vars(dataset).get('cat_ids')
        lists += [names for names in found if isinstance(names, list | tuple) and names]
    return lists


def check_num_classes(
    model: nn.Module, lists: Sequence[Sequence], allows_spare: bool = False
) -> str | None:
    """Raise if a head has a number of classes that none of the ``lists`` has.

    Args:
        allows_spare: Return the message instead, if the head has more. That does training no harm.
    """
    for head, count in class_counts(model).items():
        if lists and count not in map(len, lists):
            names = list(lists[0])
            message = (
                f"the model's {head} has num_classes={count}, but the dataset has {len(names)} "
                f'classes, {names[:5]}{" and more" * (len(names) > 5)}: correct num_classes, or the '
                "dataset's metainfo"
            )
            if allows_spare and count > min(map(len, lists)):
                return message
            raise WrongNumClasses(message)
    return None


def heeds_ignored_boxes(model: nn.Module) -> bool:
    """Whether all that assigns its targets leaves ``ignored_instances`` out of the background."""
    held = (value for part in model.modules() for value in vars(part).values())
    flat = (one for value in held for one in (value if isinstance(value, list) else [value]))
    assigners = [one for one in flat if isinstance(one, loaded_classes(_ASSIGNER))]
    return bool(assigners) and all(getattr(one, 'ignore_iof_thr', -1) > 0 for one in assigners)
