"""A validation set of the user's own, and what is left to train on beside it."""

import os
from collections.abc import Sequence
from itertools import compress

import shapely

from mmext.geo.io.geometry import moved, neighbours, whole
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import FilePattern, absolute, is_url
from mmext.geo.labels.label_paths import expanded
from mmext.geo.tiling.copies import copy_groups

_SLIVER = 0.5  # Pixels. Scenes that adjoin may overlap by a hair.


def without_leaks(
    scenes: Sequence[Scene], val_paths: Sequence[str], notes: list[str]
) -> tuple[list[Scene], list[Scene]]:
    """The scenes to train on, and to validate on. None of the first shows ground of the second."""
    wanted = set(map(absolute, val_paths))
    is_val = [absolute(scene.path) in wanted for scene in scenes]
    val, others = (
        list(compress(scenes, is_val)),
        [s for s, v in zip(scenes, is_val, strict=True) if not v],
    )
    leaks = _leaks(others, val)
    train = [scene for number, scene in enumerate(others) if number not in leaks]
    pixels = [sum(s.grid.width * s.grid.height for s in part) for part in (train, others)]
    if not others:
        raise ValueError('--val has all of the scenes, so none is left to train on: give it fewer')
    if leaks:
        number, other = next(iter(leaks.items()))
        example = f'{others[number].name} shows the ground of {other.name}'
        if 2 * pixels[0] < pixels[1]:
            raise ValueError(
                f'most of the training scenes overlap those of --val, which would flatter the score '
                f'({example}): give all as scenes and leave out --val, for a split by ground'
            )
        notes.append(
            f'{len(leaks)} of the training scenes are left out, since they would flatter the score '
            f'of validation: {example}.'
        )
    return train, val


def _leaks(train: Sequence[Scene], val: Sequence[Scene]) -> dict[int, Scene]:
    """For a training scene's number, a validation scene that it overlaps or is a copy of."""
    scenes, leaks = [*train, *val], {}
    for number, near in enumerate(neighbours([scene.grid for scene in scenes])[: len(train)]):
        for other in (scenes[n] for n in near if n >= len(train)):
            shared = moved(whole(other.grid), other.grid, scenes[number].grid)
            if not shapely.buffer(shared, -_SLIVER).is_empty:
                leaks[number] = other
    photos = [number for number, scene in enumerate(scenes) if scene.grid.is_plain]
    keys = dict(zip(photos, copy_groups([scenes[number] for number in photos]), strict=True))
    held = {key: scenes[number] for number, key in keys.items() if number >= len(train)}
    return leaks | {n: held[key] for n, key in keys.items() if n < len(train) and key in held}


def labels_of(scenes: Sequence[Scene], labels: list[str]) -> list[str]:
    """Without the patterns that are only for other scenes, which a dataset would refuse."""

    def has_files(entry: str) -> bool:
        names = {FilePattern.under('', entry).for_scene(scene.path) for scene in scenes}
        return is_url(entry) or any(os.path.exists(expanded(name)[0]) for name in names)

    return [entry for entry in labels if '{' not in entry or has_files(entry)] or labels
