"""Scores whole scenes instead of tiles."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from mmengine.evaluator import BaseMetric

from mmext.core.options import true_or_false, whole_number

from .detections.average_precision import Truth, average_precision
from .detections.merge import merge_tiles
from .detections.samples import as_detections, on_valid_pixels
from .scenes.names import file_name


class _Scene(NamedTuple):
    id: int
    size: tuple[int, int]
    tile_count: int
    path: str


class SceneCocoMetric(BaseMetric):
    """COCO's box AP over whole scenes, in which each object counts once. The keys are CocoMetric's.

    Args:
        max_per_scene: Score at most this many detections of each class in a scene.
        classwise: Also give each class's AP, as ``<class>_precision``.
    """

    default_prefix = 'coco'

    def __init__(
        self, max_per_scene: int | None = None, classwise: bool = False, **kwargs: object
    ) -> None:
        super().__init__(**kwargs)
        if max_per_scene is not None:
            whole_number(max_per_scene, 'max_per_scene')
        self.max_per_scene, self.classwise = max_per_scene, true_or_false(classwise, 'classwise')

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'scene_objects' not in sample:
                raise ValueError(
                    f'SceneCocoMetric got {sample.get("img_path")}, which is not a tile packed by '
                    "a CachedRasterDataset's own pipeline: use CocoMetric for it"
                )
            found = as_detections(sample['pred_instances'])
            found = found.take(on_valid_pixels(found, sample.get('valid_bits')))
            scene_id, *size = sample['scene']
            scene = _Scene(
                scene_id, tuple(size), sample.get('scene_tiles', 0), sample.get('img_path', '')
            )
            self.results.append((scene, sample['window'], sample['scene_objects'], found))

    def compute_metrics(self, results: list) -> dict[str, float]:
        if not results:
            raise ValueError(
                f"{type(self).__name__} has no sample to score: check the dataset's files"
            )
        by_scene = _by_scene(results)
        _refuse_split_scenes(by_scene)
        scenes = []
        # Sorted, so that the figure does not depend on which rank had which tile.
        for scene, tiles in sorted(by_scene.items()):
            objects = np.concatenate([objects for objects, _ in tiles.values()])
            objects = objects[np.unique(objects[:, 0], return_index=True)[1]]
            areas = objects[:, 7] if objects.shape[1] > 7 else None  # Older --out files have none.
            truth = Truth(objects[:, 1:5], objects[:, 5].astype(int), objects[:, 6] > 0, areas)
            seen = [(window, tiles[window][1]) for window in sorted(tiles)]
            scenes.append((truth, merge_tiles(seen, scene.size)[0]))

        classes = self.dataset_meta['classes']
        if (largest := max(found.labels.max(initial=0) for _, found in scenes)) >= len(classes):
            raise ValueError(
                f'the model has predicted class number {largest}, but the dataset has only '
                f"{len(classes)} classes: correct num_classes, or the dataset's metainfo"
            )
        precision = average_precision(scenes, len(classes), self.max_per_scene)
        parts = dict(
            bbox_mAP=precision[:, 0],
            bbox_mAP_50=precision[:, 0, 0],
            bbox_mAP_75=precision[:, 0, 5],
            bbox_mAP_s=precision[:, 1],
            bbox_mAP_m=precision[:, 2],
            bbox_mAP_l=precision[:, 3],
        )
        if self.classwise:
            parts |= {f'{name}_precision': precision[n, 0] for n, name in enumerate(classes)}
        return {
            key: -1.0 if np.isnan(values).all() else round(float(np.nanmean(values)), 3)
            for key, values in parts.items()
        }


def _by_scene(results: list) -> dict[_Scene, dict]:
    """Paths with one id are machines' copies of one scene, unless a tile has come from two of them."""
    results = [(_Scene(*scene), *tile) for scene, *tile in results]  # MMEngine drops the class.
    paths = defaultdict(set)
    for scene, window, *_ in results:
        paths[scene.id, window].add(scene.path)
    lookalikes = {scene_id for (scene_id, _), seen in paths.items() if len(seen) > 1}
    first_copies: dict[int, _Scene] = {}
    by_scene: dict[_Scene, dict] = defaultdict(dict)
    for scene, window, objects, found in results:
        key = scene if scene.id in lookalikes else first_copies.setdefault(scene.id, scene)
        by_scene[key][window] = objects, found
    return by_scene


def _refuse_split_scenes(by_scene: dict[_Scene, dict]) -> None:
    """Each half of a scene would be scored against the objects that reach into it."""
    partial = Counter(
        (file_name(scene.path).name, scene.size)
        for scene, tiles in by_scene.items()
        if len(tiles) < scene.tile_count
    )
    for (name, _), parts in partial.items():
        if parts > 1:
            raise ValueError(
                f'the ranks have seen different files or labels for the scene {name}: make the '
                'copies of the data the same on all machines'
            )
