"""Scores whole scenes instead of tiles."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mmengine.evaluator import BaseMetric

from mmext.core.options import true_or_false, whole_number

from .detections.average_precision import Truth, average_precision
from .detections.merge import merge_tiles
from .detections.samples import as_detections, on_valid_pixels
from .scenes.names import file_name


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
            whole = file_name(sample.get('img_path', '')).name, sample.get('scene_tiles', 0)
            tile = sample['window'], sample['scene_objects'], found
            self.results.append(((*sample['scene'], *whole), *tile))

    def compute_metrics(self, results: list) -> dict[str, float]:
        if not results:
            raise ValueError(
                f"{type(self).__name__} has no sample to score: check the dataset's files"
            )
        by_scene: dict[tuple, dict] = defaultdict(dict)
        for scene, window, objects, found in results:
            by_scene[scene[:3]][window] = objects, found
        _refuse_split_scenes({scene: len(by_scene[scene[:3]]) for scene, *_ in results})
        scenes = []
        # Sorted, so that the figure does not depend on which rank had which tile.
        for (_, *size), tiles in sorted(by_scene.items()):
            objects = np.concatenate([objects for objects, _ in tiles.values()])
            objects = objects[np.unique(objects[:, 0], return_index=True)[1]]
            areas = objects[:, 7] if objects.shape[1] > 7 else None  # Older --out files have none.
            truth = Truth(objects[:, 1:5], objects[:, 5].astype(int), objects[:, 6] > 0, areas)
            seen = [(window, tiles[window][1]) for window in sorted(tiles)]
            scenes.append((truth, merge_tiles(seen, tuple(size))[0]))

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


def _refuse_split_scenes(tiles_seen: dict[tuple, int]) -> None:
    """Each half of a scene would be scored against the objects that reach into it."""
    partial: dict[tuple, int] = {}
    for (scene_id, *likeness, tiles), seen in tiles_seen.items():
        if seen < tiles and partial.setdefault(tuple(likeness), scene_id) != scene_id:
            raise ValueError(
                f'the ranks have seen different files or labels for the scene {likeness[-1]}: make '
                'the copies of the data the same on all machines'
            )
