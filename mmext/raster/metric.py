"""Scores whole scenes instead of tiles."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from mmengine.evaluator import BaseMetric
from mmengine.structures import InstanceData

from mmext.core.options import whole_number

from .detections.average_precision import Truth, average_precision
from .detections.merge import Detections, merge_tiles


def as_detections(instances: InstanceData | dict) -> Detections:
    """From mmdet's ``pred_instances``."""
    # Copy them: small tensors kept among a model's large ones stop the heap from shrinking.
    boxes, scores, labels = (instances[key].tolist() for key in ('bboxes', 'scores', 'labels'))
    return Detections(np.reshape(boxes, (-1, 4)), np.array(scores), np.array(labels, int))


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
        self.max_per_scene, self.classwise = max_per_scene, classwise

    def process(self, data_batch: object, data_samples: Sequence[dict]) -> None:
        for sample in data_samples:
            if 'scene_objects' not in sample:
                raise ValueError(
                    f'SceneCocoMetric got {sample.get("img_path")}, which is not a tile packed by '
                    "a CachedRasterDataset's own pipeline: use CocoMetric for it"
                )
            found = as_detections(sample['pred_instances'])
            self.results.append((sample['scene'], sample['window'], sample['scene_objects'], found))

    def compute_metrics(self, results: list) -> dict[str, float]:
        by_scene: dict[tuple, dict] = defaultdict(dict)
        for scene, window, objects, found in results:
            by_scene[scene][window] = objects, found
        scenes = []
        # Sorted, so that the figure does not depend on which rank had which tile.
        for (_, *size), tiles in sorted(by_scene.items()):
            objects = np.concatenate([objects for objects, _ in tiles.values()])
            objects = objects[np.unique(objects[:, 0], return_index=True)[1]]
            truth = Truth(objects[:, 1:5], objects[:, 5].astype(int), objects[:, 6] > 0)
            seen = [(window, tiles[window][1]) for window in sorted(tiles)]
            scenes.append((truth, merge_tiles(seen, tuple(size))[0]))

        classes = self.dataset_meta['classes']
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
