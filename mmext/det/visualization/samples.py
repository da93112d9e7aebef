"""A picture of a detector's samples, to check by eye."""

import os
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import BaseDataset

from mmext.adapter.pictures import class_key, colour, metainfo_of, sample_panels, save


def outline(axes: Axes, boxes: np.ndarray, colours: Iterable[str], style: str = '-') -> None:
    for (x0, y0, x1, y1), edge in zip(boxes, colours, strict=True):
        look = dict(fill=False, edgecolor=edge, linestyle=style, linewidth=0.9)
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, **look))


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
                outline(axes, boxes, map(colour, instances.labels.tolist()), style)
                masks = instances.masks.to_ndarray() if 'masks' in instances else ()
                for mask, label in zip(masks, instances.labels.tolist(), strict=False):
                    if mask.any():
                        axes.contour(mask, [0.5], colors=colour(label), linewidths=0.6)
    save(figure, class_key(metainfo_of(dataset).get('classes', ()), shown), output)
    return len(panels)
