"""The edits that a checkpoint's weights cannot follow."""

from collections.abc import Mapping, Sequence

import torch

from .settings import Change

# These options of a model give its weights their meaning, even where all shapes stay the same.
_MEANING = {
    *('anchor_generator', 'bbox_coder', 'strides', 'dilations', 'out_indices', 'start_level'),
    *('style', 'num_heads', 'mean', 'std', 'bgr_to_rgb', 'rgb_to_bgr'),
}
# Under these, any edit only changes how the same weights are trained or used.
_FREE = ('train_cfg', 'test_cfg', 'init_cfg', 'norm_cfg', 'batch_augments', 'loss', 'semi_')
# These options of an optimizer decide what it keeps for each parameter.
_STATE = ('type', 'amsgrad', 'centered')


def classes_of(metainfo: object) -> list:
    """A concat whose parts differ has a list of their metainfos, and goes by the first."""
    first = metainfo[0] if isinstance(metainfo, list) and metainfo else metainfo
    return list(first.get('classes') or ()) if isinstance(first, Mapping) else []


def why_not_resumable(
    checkpoint: Mapping, model: torch.nn.Module, classes: list, changes: Sequence[Change]
) -> str | None:
    trained = classes_of(checkpoint['meta'].get('dataset_meta'))
    return (
        _other_classes(trained, classes)
        or _other_weights(checkpoint['state_dict'], model)
        or next((f'is of another model: {c}' for c in changes if _changes_meaning(c)), None)
        or (_other_optimizer(changes) if 'optimizer' in checkpoint else None)
    )


def _other_classes(trained: list, classes: list) -> str | None:
    """A class may get a new name, but not another's place."""
    if not (trained and classes):
        return None
    if len(trained) != len(classes):
        return f'was trained on {len(trained)} classes, and the config has {len(classes)}'
    for place, (old, new) in enumerate(zip(trained, classes, strict=True)):
        if old != new and (old in classes or new in trained):
            return f'has {old!r} as class {place}, and the config has {new!r}'
    return None


def _other_weights(stored: Mapping, model: torch.nn.Module) -> str | None:
    stored = {key.removeprefix('module.'): value for key, value in stored.items()}
    own = model.state_dict()
    for name, parameter in model.named_parameters():
        if name in own and name not in stored:
            return f'is of another model: it has no {name}'
        if name in own and stored[name].shape != parameter.shape:
            shapes = f'{tuple(stored[name].shape)} and not {tuple(parameter.shape)}'
            return f'is of another model: its {name} has the shape {shapes}'
    spare = (key for key in stored if key not in own and key.endswith(('.weight', '.bias')))
    return next((f'is of another model: it also has {key}' for key in spare), None)


def _changes_meaning(change: Change) -> bool:
    section, *parts = change.parts
    if section != 'model' or any(part.startswith(_FREE) for part in parts):
        return False
    is_replaced = change.parts[-1] == 'type' and change.old and change.new
    return bool(is_replaced or _MEANING.intersection(parts))


def _other_optimizer(changes: Sequence[Change]) -> str | None:
    for change in changes:
        is_state = change.parts[-2:-1] == ['optimizer'] and change.parts[-1] in _STATE
        if is_state and (change.old or 'False') != (change.new or 'False'):
            return f'has the state of another kind of optimizer: {change}'
    return None
