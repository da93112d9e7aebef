"""Decides which scene is meant by the name that a label file gives an image."""

import filecmp
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from mmext.geo.io.scene_names import file_name, holder, is_url, public_name, scene_stem


def match_images(label_path: str, names: Sequence[str], scenes: Sequence[str]) -> dict[str, int]:
    """For each scene's path, the number of its name. A name goes to one scene at most.

    Stems must agree. Then the most folders in common decide, and then the suffix.
    """
    # By the stem, and then by as many of the folders above it as the key has.
    namesakes = defaultdict(list)
    for scene in scenes:
        place = _place(scene)
        for key in _keys(scene_stem(scene), place):
            namesakes[key].append((scene, place))
    label_folder = _place(label_path).parent
    claims = defaultdict(list)
    for number, written in enumerate(names):
        name, fits = as_path(written), list[tuple]()
        for key in reversed(_keys(name.stem, name)):
            fits = fits or [
                (_similarity(name, place, label_folder), scene)
                for scene, place in namesakes.get(key, ())
                if not _is_another_file(name, place, label_folder)
            ]
        best = _best(fits)
        if len({holder(scene) for _, scene in best}) > 1:
            raise ValueError(
                f'{public_name(label_path)} has the image {str(name)!r}, which may be '
                f'{" or ".join(public_name(scene) for _, scene in best[:2])}: put its folder into '
                'its name, or give only one of those as a scene'
            )
        for similarity, scene in best:
            claims[scene].append((similarity, number))
    for scene, rivals in claims.items():
        if len(_best(rivals)) > 1:
            raise ValueError(
                f'{public_name(label_path)} has several images named {scene_stem(scene)!r}: '
                f'make the name of exactly one of them end as {public_name(scene)} does'
            )
    return {scene: max(rivals)[1] for scene, rivals in claims.items()}


def refuse_namesakes(label_path: str, names: Sequence[str]) -> None:
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(
            f'{public_name(label_path)} has several images named {twice[0]!r}: remove all but one, '
            "or put its folder into each one's name"
        )


def namesake_warnings(
    label_path: str, unlisted: Sequence[str], names: Sequence[str], remedy: str
) -> list[str]:
    """A warning for each unmatched scene whose stem equals the stem of a listed image."""
    by_stem = {_plain(as_path(name).stem): name for name in names} if unlisted else {}
    stems = ((scene, _plain(scene_stem(scene))) for scene in unlisted)
    return [
        f'{public_name(label_path)} has no image for {public_name(scene)}, which gets no labels: '
        f'its {by_stem[stem]!r} is taken for another file. If that is wrong, {remedy}.'
        for scene, stem in stems
        if stem in by_stem
    ]


def as_path(name: str) -> PurePosixPath:
    return file_name(name.replace('\\', '/'))


def _plain(stem: str) -> str:
    """macOS stores an accent apart from its letter, and spreadsheets add unusual spaces."""
    return unicodedata.normalize('NFKC', stem).strip()


def _keys(stem: str, path: PurePosixPath) -> list[tuple[str, ...]]:
    whole = (_plain(stem), *path.parent.parts[::-1])
    return [whole[:length] for length in range(1, len(whole) + 1)]


def _best(fits: list) -> list:
    most = max((similarity for similarity, _ in fits), default=None)
    return [fit for fit in fits if fit[0] == most]


def _place(path: str) -> PurePosixPath:
    return file_name(path if is_url(path) else os.path.abspath(holder(path)))


def _similarity(name: PurePosixPath, place: PurePosixPath, label_folder: PurePosixPath) -> tuple:
    shared = os.path.commonprefix([name.parent.parts[::-1], place.parent.parts[::-1]])
    beside_labels = os.path.normpath(label_folder / name) == str(place)
    same_suffix = name.suffix.lower() == place.suffix.lower()
    return len(shared), name.stem == place.stem, same_suffix, beside_labels


def _is_another_file(
    name: PurePosixPath, place: PurePosixPath, label_folder: PurePosixPath
) -> bool:
    """Whether the name means a different file, as 2019/a.tif for 2023/a.tif. A copy does not."""
    if name.name != place.name or place.parts[-len(name.parts) :] == name.parts:
        return False
    meant = (Path(folder, name) for folder in (label_folder, *place.parents))
    found = [path for path in meant if os.path.isfile(path)]
    if not found or not os.path.isfile(place):
        return False
    return not any(f.samefile(place) or filecmp.cmp(f, place, shallow=False) for f in found)
