"""Finds the label rasters of each scene, by their names or by where they lie."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations

from mmext.core.options import option
from mmext.core.protocols import DependsOn
from mmext.geo.io.find_scenes import SUFFIXES, find_scenes
from mmext.geo.io.geometry import footprint, moved, neighbours, whereabouts, whole
from mmext.geo.io.grid import Grid
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import (
    FilePattern,
    absolute,
    file_name,
    is_url,
    public_name,
    scene_stem,
)
from mmext.geo.io.vsi_files import exists

from .label_file import PIXELS
from .label_paths import expanded
from .label_raster import LabelRaster

_SUFFIXES = (*SUFFIXES, '.gif', '.bmp', '.asc', '.nc', '.kea', '.bil', '.pgm')
_SIDECARS = ('.tfw', '.pgw', '.pngw', '.wld', '.ovr', '.msk', '.qml', '.clr', '.tif.xml', '.md')
_SAME_GROUND = 0.8  # Two grids show the same ground if each has this share of the other.


def is_label_raster(path: str | os.PathLike) -> bool:
    """Whether a file, a pattern or a folder names rasters, as opposed to labels of other kinds."""
    path = os.fspath(path)
    if file_name(path).suffix.lower() in _SUFFIXES:
        return True
    wildcard = os.path.join(path, '*') if os.path.isdir(path) else path
    others = (name for name in expanded(wildcard) if name != wildcard)
    if (
        '*' in wildcard
        and not is_url(path)
        and all(name.lower().endswith(_SIDECARS) for name in others)
    ):
        with suppress(FileNotFoundError):
            return bool(find_scenes(path))
    return False


def without_labels(paths: list[str], patterns: Sequence[FilePattern]) -> list[str]:
    """Label rasters may lie among the imagery. As scenes, they would show a model its answers."""

    def key(path: str) -> tuple[str, str]:
        stem, suffix = os.path.splitext(public_name(absolute(path)))
        return stem, suffix.lower()

    rasters = [pattern for pattern in patterns if is_label_raster(pattern.path)]
    names = {pattern.for_scene(path) for pattern in rasters for path in paths}
    for name in [
        name for name in names if not is_url(name) and ('*' in name or os.path.isdir(name))
    ]:
        names.update(_existing(name, lambda path: None))
    labels = set(map(key, names))
    if not (kept := [path for path in paths if key(path) not in labels]):
        raise ValueError(
            f'every scene, such as {public_name(paths[0])}, is also one of the labels '
            f'{public_name(rasters[0].path)}: name the imagery and its labels apart'
        )
    return kept


def rasters_of(
    patterns: Sequence[FilePattern],
    scenes: Sequence[Scene],
    crs: str | None = None,
    will_open: DependsOn = lambda path: None,
) -> list[list[LabelRaster]]:
    """The label rasters that meet each scene's file. Where they overlap, the first counts."""
    found: list[list[LabelRaster]] = [[] for _ in scenes]
    opened: dict[str, LabelRaster] = {}
    for pattern in patterns:
        groups = defaultdict(list)
        for number, scene in enumerate(scenes):
            groups[pattern.for_scene(scene.path)].append(number)
        paths = {name: _existing(name, will_open) for name in groups}
        if not any(paths.values()):
            raise FileNotFoundError(
                f'no label file matches {option("ann_file")}={public_name(pattern.path)!r} (looked '
                f'for {public_name(absolute(next(iter(groups))))}): give one file, a folder, or a '
                "pattern such as 'labels/{stem}.tif'"
            )
        for name, group in groups.items():
            opened |= {p: LabelRaster.open(p, crs) for p in paths[name] if p not in opened}
            rasters, files = [opened[path] for path in paths[name]], [scenes[n] for n in group]
            for number, met in zip(group, _matched(rasters, files, crs == PIXELS), strict=True):
                found[number] += met
    if not any(found):
        raster, scene = next(iter(opened.values())), scenes[0]
        raise ValueError(
            f'{raster.name} meets no scene (it is {_place(raster.grid)}; '
            f'{file_name(scene.path).name} is {_place(scene.grid)}): if its CRS is wrong, state the '
            f'right one as {option("label_crs")}'
        )
    return found


def _place(grid: Grid) -> str:
    return whereabouts(footprint(grid), grid.crs)


def _existing(name: str, will_open: DependsOn) -> list[str]:
    will_open(name)
    if is_url(name):
        return [name] if exists(name) else []
    try:
        paths = find_scenes(name)
    except FileNotFoundError:
        return []
    for path in paths:
        will_open(path)
    return paths


def _matched(
    rasters: list[LabelRaster], scenes: list[Scene], in_pixels: bool
) -> Iterator[list[LabelRaster]]:
    """For each of the scenes for which one name, or one wildcard, gave ``rasters``."""
    if len(rasters) == len(scenes) == 1:
        yield _meeting([_placed(rasters[0], scenes[0], in_pixels)], scenes[0])
        return
    namesakes = _namesakes(rasters, scenes)
    placeless = (r for r in rasters if in_pixels or r.grid.is_plain or scenes[0].native.is_plain)
    if not any(namesakes) and (raster := next(placeless, None)):
        raise ValueError(
            f'{raster.name} or its scene has no georeference, and its name does not tell which '
            f"scene it labels: name each scene's mask, as in {option('ann_file')}="
            f"'masks/{{stem}}_mask{file_name(raster.file.path).suffix}'"
        )
    near = neighbours([scene.grid for scene in scenes] + [raster.grid for raster in rasters])
    without_crs = [r for r in rasters if r.grid.crs is None and not r.grid.is_plain]
    for scene, namesake, others in zip(scenes, namesakes, near, strict=False):
        own = namesake and _placed(namesake, scene, in_pixels)
        if own and _share(own.grid, scene.grid) > _SAME_GROUND:
            yield [own]  # Any other on this ground is for another date.
        elif in_pixels or scene.native.is_plain:
            yield []
        else:
            listed = [rasters[n - len(scenes)] for n in others if n >= len(scenes)]
            listed = listed or without_crs[:1]  # For the error that it needs one.
            yield _meeting([_placed(raster, scene, False) for raster in listed], scene)


def _namesakes(rasters: list[LabelRaster], scenes: list[Scene]) -> list[LabelRaster | None]:
    """For each scene, the raster with its stem, unless another scene or raster has that too."""
    by_stem = defaultdict(list)
    for raster in rasters:
        by_stem[scene_stem(raster.file.path)].append(raster)
    stems = [scene_stem(scene.path) for scene in scenes]
    counts = Counter(stems)
    return [by_stem[s][0] if len(by_stem[s]) == counts[s] == 1 else None for s in stems]


def _placed(raster: LabelRaster, scene: Scene, in_pixels: bool) -> LabelRaster:
    """Without a georeference on either side, a label lies on its scene pixel for pixel."""
    own, native = raster.grid, scene.native
    is_same_size = (own.width, own.height) == (native.width, native.height)
    if in_pixels or own.is_plain or native.is_plain:
        if not is_same_size:
            raise ValueError(
                f'{raster.name} has {own.width} x {own.height} pixels and {scene.name} '
                f'{native.width} x {native.height}, and no georeference places one on the other: '
                "save the mask at the scene's size, or georeference both"
            )
        return replace(raster, grid=native)
    if (own.crs is None) == (native.crs is None):
        return raster
    if is_same_size and own.transform == native.transform:
        return replace(raster, grid=native)
    if own.crs:
        raise ValueError(f'{raster.name} has a CRS, but {scene.name} has none: assign it one')
    raise ValueError(
        f"{raster.name} has no CRS, but {scene.name} has one: state the labels' CRS as in "
        f"{option('label_crs')}='EPSG:4326'"
    )


def _meeting(rasters: list[LabelRaster], scene: Scene) -> list[LabelRaster]:
    # In the raster's CRS: the scene's may not be defined for all of a map of the world.
    met = [raster for raster in rasters if _share(scene.grid, raster.grid) > 0]
    for one, other in combinations(met, 2):
        if min(_share(one.grid, other.grid), _share(other.grid, one.grid)) > _SAME_GROUND:
            raise ValueError(
                f'{one.name} and {other.name} both label the ground of {scene.name}: name each '
                f"scene's file, as in {option('ann_file')}='labels/{{stem}}.tif', or list the "
                'files, of which the first with a label then counts'
            )
    return met


def _share(source: Grid, target: Grid) -> float:
    """The share of ``target`` that ``source`` covers."""
    return moved(whole(source), source, target).area / whole(target).area
