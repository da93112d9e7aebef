"""Keeps the training ground in checkpoints, and warns when a score includes some of it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely
from mmengine.hooks import Hook
from mmengine.runner import Runner

from mmext.adapter.trained_imagery import TrainedImagery
from mmext.core.errors import check_format
from mmext.geo.base_dataset import BaseTileDataset
from mmext.geo.io.geometry import (
    apply_affine,
    footprint,
    is_on_earth,
    onto_grid,
    polygonal,
    reproject,
)
from mmext.geo.io.scene import Scene
from mmext.geo.io.scene_names import scene_stem
from mmext.geo.tiling.copies import source_name
from mmext.geo.tiling.layout import SceneArea

_KEY, _VERSION = 'mmext_ground', 1
_LEAST_SHARE = 0.001  # Scenes that adjoin may overlap by a hair.


def _covered(datasets: Sequence[BaseTileDataset]) -> Iterator[SceneArea]:
    return (pair for dataset in datasets for pair in dataset.covered())


@dataclass
class TrainedGround:
    """docs/records.md says what the fields mean."""

    areas: dict[str, set[bytes]] = field(default_factory=lambda: defaultdict(set))
    is_whole: bool = True

    @classmethod
    def of(cls, meta: Mapping) -> 'TrainedGround':
        if (stored := meta.get(_KEY)) is None:
            return cls(is_whole=TrainedImagery.of(meta) is None)
        check_format(stored['version'], _VERSION, "the checkpoint's record of its ground")
        areas = defaultdict(set, {key: set(wkbs) for key, wkbs in stored['areas'].items()})
        return cls(areas, stored['is_whole'])

    def put_into(self, meta: dict) -> None:
        areas = {key: sorted(wkbs) for key, wkbs in self.areas.items()}
        meta[_KEY] = dict(version=_VERSION, areas=areas, is_whole=self.is_whole)

    def without_paths(self) -> 'TrainedGround':
        """A photograph without a sample of its bytes is known by its path, which is private."""
        has_path = re.compile(r'file:(?![0-9a-f]+$)').match
        areas = {key: wkbs for key, wkbs in self.areas.items() if not has_path(key)}
        return TrainedGround(defaultdict(set, areas), self.is_whole)

    def add(self, datasets: Sequence[BaseTileDataset]) -> None:
        for scene, area in _covered(datasets):
            if not scene.grid.is_plain:
                (placed,) = apply_affine(np.array([area]), scene.grid.transform)
                self.areas[f'crs:{scene.grid.crs or ""}'].add(placed.wkb)
                continue
            self.areas[_file_key(scene)].add(area.wkb)
            self.areas[f'{"copy" if _is_copy(scene) else "name"}:{source_name(scene.path)}'] = set()

    def share_of(self, datasets: Sequence[BaseTileDataset]) -> tuple[float, str]:
        """The share of their pixels that show this ground, and the scene that has most of it."""
        trees = {
            key[4:] or None: shapely.STRtree(shapely.from_wkb(sorted(wkbs)))
            for key, wkbs in self.areas.items()
            if key.startswith('crs:')
        }
        total, overlaps = 0.0, [(0.0, '')]
        for scene, area in _covered(datasets):
            total += area.area
            shapes = self._in_photo(scene, area) if scene.grid.is_plain else _in_scene(scene, trees)
            overlaps.append(((shapely.union_all(shapes) & area).area, scene.name))
        return sum(area for area, _ in overlaps) / max(total, 1), max(overlaps)[1]

    def _in_photo(self, scene: Scene, area: shapely.Geometry) -> list[shapely.Geometry]:
        if wkbs := self.areas.get(_file_key(scene)):
            return list(shapely.from_wkb(list(wkbs)))
        # Two photographs with one plain name, such as 1.jpg, need have nothing in common.
        kinds = ('copy', 'name') if _is_copy(scene) else ('copy',)
        return [area] if any(f'{k}:{source_name(scene.path)}' in self.areas for k in kinds) else []


def _file_key(scene: Scene) -> str:
    return f'file:{scene.sample.hex() or scene.name}'


def _is_copy(scene: Scene) -> bool:
    return source_name(scene.path) != scene_stem(scene.path)


def _in_scene(scene: Scene, trees: Mapping[str | None, shapely.STRtree]) -> list[shapely.Geometry]:
    grid, shapes = scene.grid, []
    for crs, tree in trees.items():
        if crs == grid.crs or (is_on_earth(crs) and is_on_earth(grid.crs)):
            frame = reproject(footprint(grid), grid.crs, crs)
            if np.isfinite(shapely.get_coordinates(frame)).all():
                near = onto_grid(tree.geometries[tree.query(frame[0])], crs, grid)
                near = near[np.isfinite(shapely.area(near))]
                shapes += list(polygonal(apply_affine(near, ~grid.transform)))
    return shapes


class GroundHook(Hook):
    """Is added to every run that trains or scores on tiles."""

    priority = 'HIGHEST'  # The figures are logged by later hooks.

    def __init__(self) -> None:
        self.datasets: dict[str, Sequence[BaseTileDataset]] = {}  # By mode.
        self._ground = TrainedGround()
        self._in_validation: tuple[float, str] | None = None

    def after_load_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._ground, self._in_validation = TrainedGround.of(checkpoint.get('meta', {})), None

    def before_train(self, runner: Runner) -> None:
        if runner.rank == 0:
            self._ground.add(self.datasets.get('train', ()))
            self._in_validation = None

    def before_save_checkpoint(self, runner: Runner, checkpoint: dict) -> None:
        self._ground.put_into(checkpoint['meta'])

    def after_val_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if runner.rank == 0:
            self._in_validation = self._in_validation or self._share('val')
            self._warn(runner, 'val', *self._in_validation)

    def after_test_epoch(self, runner: Runner, metrics: dict | None = None) -> None:
        if runner.rank == 0:
            share, scene = self._share('test')
            self._warn(runner, 'test', share, scene)
            if share >= _LEAST_SHARE and metrics is not None:
                metrics['trained_ground'] = round(share, 3)

    def _share(self, mode: str) -> tuple[float, str]:
        return self._ground.share_of(self.datasets.get(mode, ()) if self._ground.areas else ())

    def _warn(self, runner: Runner, mode: str, share: float, scene: str) -> None:
        if share >= _LEAST_SHARE:
            runner.logger.warning(
                f'These figures flatter the model: it was trained on {share:.1%} of the ground '
                f'that they score, as in {scene}.'
            )
        if not self._ground.is_whole and any(part.split for part in self.datasets.get(mode, ())):
            runner.logger.warning(
                'These figures may flatter the model: its checkpoint is from before mmext recorded '
                'the ground that it trained on, when a split divided the ground otherwise. Score '
                'it on other scenes.'
            )
