"""COCO's AP over whole scenes instead of tiles."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import shapely

from mmext.core.options import true_or_false, whole_number
from mmext.geo.stitching.merge import Detections
from mmext.geo.targets.boxes import centres
from mmext.geo.targets.shapes import bounds_of

from .average_precision import GroundTruth, average_precision
from .scene_metric import SceneMetric, tell_if_nothing_learned
from .whole_scenes import WholeScene, joined

_KINDS = ('bbox', 'segm')


class SceneCocoMetric(SceneMetric):
    """COCO's AP over whole scenes, in which each object counts once. The keys are CocoMetric's.

    Args:
        max_per_scene: Score at most this many detections of each class in a file.
        classwise: Also give each class's AP, as ``<class>_precision``.
        metric: 'bbox', 'segm' or both. By default boxes, and masks if the model gives any.
            Rotated boxes count as 'bbox', by their true overlap.
    """

    default_prefix = 'coco'
    compares_pixels = True

    def __init__(
        self,
        max_per_scene: int | None = None,
        classwise: bool = False,
        metric: str | Sequence[str] | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__(**kwargs)
        if max_per_scene is not None:
            whole_number(max_per_scene, 'max_per_scene')
        self.max_per_scene, self.classwise = max_per_scene, true_or_false(classwise, 'classwise')
        self.metrics = [metric] if isinstance(metric, str) else list(metric or ())
        if set(self.metrics) - set(_KINDS):
            raise ValueError(f'metric={metric!r} must be one or both of {_KINDS}')

    def compute_metrics(self, results: list) -> dict[str, float]:
        scenes = self.kept(joined(self.scenes_of(results)))
        has_masks = scenes[0].kind == 'outlines'
        if 'segm' in self.metrics and not has_masks:
            raise ValueError("metric has 'segm', but the model gives no masks: leave it out")
        if self.max_per_scene:
            scenes = [_capped(scene, self.max_per_scene) for scene in scenes]
        figures: dict[str, float] = {}
        classes = len(self.dataset_meta['classes'])
        for kind in self.metrics or _KINDS[: 1 + has_masks]:
            pairs = [_compared(scene, kind) for scene in scenes]
            precision = average_precision(pairs, classes)
            # A class's AP comes from the first kind, so that masks do not change what it means.
            for key, value in self._named(kind, precision).items():
                figures.setdefault(key, value)
        if (best := max(figures[key] for key in figures if key.endswith('_mAP_50'))) >= 0:
            tell_if_nothing_learned('AP50', best)
        return figures

    def _named(self, kind: str, precision: np.ndarray) -> dict[str, float]:
        parts = {
            f'{kind}_mAP': precision[:, 0],
            f'{kind}_mAP_50': precision[:, 0, 0],
            f'{kind}_mAP_75': precision[:, 0, 5],
            f'{kind}_mAP_s': precision[:, 1],
            f'{kind}_mAP_m': precision[:, 2],
            f'{kind}_mAP_l': precision[:, 3],
        }
        if self.classwise:
            classes = self.dataset_meta['classes']
            parts |= {f'{name}_precision': precision[n, 0] for n, name in enumerate(classes)}
        return {
            key: -1.0 if np.isnan(values).all() else round(float(np.nanmean(values)), 3)
            for key, values in parts.items()
        }


def _capped(scene: WholeScene, most: int) -> WholeScene:
    """Keeps the best detections of each class and file. One counts for a file with its centre."""
    found = scene.found
    files, middles = np.zeros(len(found.scores), int), np.nan_to_num(centres(found.boxes))
    tree = shapely.STRtree(shapely.box(*scene.files.T))
    rows, nearest = tree.query_nearest(shapely.points(middles), all_matches=False)
    files[rows] = nearest
    kinds = files * (found.labels.max(initial=0) + 1) + found.labels
    order = np.lexsort((-found.scores, kinds))
    ranks = np.arange(len(order)) - np.searchsorted(kinds[order], kinds[order])
    return scene._replace(found=found.take(np.sort(order[ranks < most])))


def _compared(scene: WholeScene, kind: str) -> tuple[GroundTruth, Detections]:
    truth, found = scene.truth, scene.found
    if scene.kind == 'rotated':
        return truth, found
    if kind == 'bbox' or truth.outlines is None or found.outlines is None:
        return replace(truth, outlines=None), replace(found, outlines=None)
    return replace(truth, boxes=bounds_of(truth.outlines)), replace(
        found, boxes=bounds_of(found.outlines)
    )
