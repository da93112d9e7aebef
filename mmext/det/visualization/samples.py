"""A picture of a detector's samples, to check by eye."""

import os
from collections.abc import Iterable

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.patches import Polygon
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import BaseDataset

from mmext.adapter.pictures import class_key, colour, metainfo_of, sample_panels, save
from mmext.geo.targets.rotation import rotated_shapes


def outline(axes: Axes, shapes: np.ndarray, colours: Iterable[str], style: str = '-') -> None:
    for shape, edge in zip(shapes, colours, strict=True):
        look = dict(fill=False, edgecolor=edge, linestyle=style, linewidth=0.9)
        for ring in shapely.get_rings(shapely.get_parts(shape)):
            axes.add_patch(Polygon(shapely.get_coordinates(ring), **look))


def draw_samples(
    dataset: BaseDataset, output: str | os.PathLike, count: int = 12, seed: int = 0
) -> int:
    """Draw samples as the pipeline hands them to the model."""
    figure, panels = sample_panels(dataset, count, seed)
    shown: list[int] = []
    for axes, sample in panels:
        for instances, style in ((sample.gt_instances, '-'), (sample.ignored_instances, ':')):
            if len(instances):
                shown += instances.labels.tolist()
                boxes = get_box_tensor(instances.bboxes).numpy()
                shapes = shapely.box(*boxes.T) if boxes.shape[1] == 4 else rotated_shapes(boxes)
                outline(axes, shapes, map(colour, instances.labels.tolist()), style)
                masks = instances.masks.to_ndarray() if 'masks' in instances else ()
                for mask, label in zip(masks, instances.labels.tolist(), strict=False):
                    if mask.any():
                        axes.contour(mask, [0.5], colors=colour(label), linewidths=0.6)
    save(figure, class_key(metainfo_of(dataset).get('classes', ()), shown), output)
    return len(panels)
