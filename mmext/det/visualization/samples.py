"""A picture of a detector's samples, to check by eye."""

import math
import os
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import BaseDataset

from mmext.adapter.pictures import class_key, colour, save, show
from mmext.geo.io.scene_names import file_name


def outline(axes: Axes, boxes: np.ndarray, colours: Iterable[str], style: str = '-') -> None:
    for (x0, y0, x1, y1), edge in zip(boxes, colours, strict=True):
        look = dict(fill=False, edgecolor=edge, linestyle=style, linewidth=0.9)
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, **look))


def draw_samples(
    dataset: BaseDataset, output: str | os.PathLike, count: int = 12, seed: int = 0
) -> int:
    """Draw samples as the pipeline hands them to the model, preferring those with labels."""
    rng = np.random.default_rng(seed)
    candidates = rng.choice(len(dataset), min(len(dataset), 50 * count), False).tolist()
    candidates.sort(key=lambda index: not dataset.get_data_info(index).get('instances'))
    chosen = candidates[:count]
    columns = math.ceil(math.sqrt(len(chosen)))
    rows = math.ceil(len(chosen) / columns)
    figure = Figure((3.4 * columns, 3.5 * rows + 0.4))
    shown: list[int] = []
    for number, index in enumerate(chosen, 1):
        packed, axes = dataset[index], figure.add_subplot(rows, columns, number)
        if 'inputs' not in packed:
            raise ValueError("the dataset's pipeline must end in PackDetInputs")
        image, sample = packed['inputs'], packed['data_samples']
        if isinstance(image, dict):  # MultiBranch gives a view for each branch that it has.
            branch = next(name for name, view in image.items() if view is not None)
            image, sample = image[branch], sample[branch]
        place = f' at {sample.window[:2]}' if 'window' in sample else ''
        name = file_name(sample.get('img_path', '')).name
        show(axes, image.permute(1, 2, 0).numpy(), name + place)
        for instances, style in ((sample.gt_instances, '-'), (sample.ignored_instances, ':')):
            if len(instances):
                shown += instances.labels.tolist()
                boxes = get_box_tensor(instances.bboxes).numpy()
                outline(axes, boxes, map(colour, instances.labels.tolist()), style)
                masks = instances.masks.to_ndarray() if 'masks' in instances else ()
                for mask, label in zip(masks, instances.labels.tolist(), strict=False):
                    if mask.any():
                        axes.contour(mask, [0.5], colors=colour(label), linewidths=0.6)
    metainfo = dataset.metainfo  # A list, where the parts of a concat differ.
    classes = (metainfo[0] if isinstance(metainfo, list) else metainfo).get('classes', ())
    save(figure, class_key(classes, shown), output)
    return len(chosen)
