"""Pictures of tiles and detections, to check by eye."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb, to_hex
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Rectangle
from mmdet.structures.bbox import get_box_tensor
from mmengine.dataset import BaseDataset

from mmext.compat.datasets import leaves
from mmext.det.dataset import CachedRasterDataset
from mmext.geo.io.scene_names import absolute, file_name

_COLOURS = ('yellow', 'cyan', 'magenta', 'lime', 'orange', 'red', 'dodgerblue', 'white')
_SUFFIXES = ('.png', '.jpg', '.jpeg', '.pdf', '.svg')


def colour(label: int) -> str:
    if label < len(_COLOURS):
        return _COLOURS[label]
    # Steps of the golden ratio never come back to a hue, and keep neighbours far apart.
    saturation, brightness = ((0.5, 1), (1, 0.7), (0.3, 0.8))[label % 3]
    return to_hex(hsv_to_rgb((label * 0.618034 % 1, saturation, brightness)))


def show(axes: Axes, image: np.ndarray, title: str) -> None:
    """The first three channels as B, G, R, which is how mmdet takes them, or the first as grey."""
    shown = image[..., [2, 1, 0] if image.shape[-1] >= 3 else [0, 0, 0]]
    if shown.dtype != np.uint8:
        low, high = np.nanpercentile(shown, (2, 98))
        shown = np.nan_to_num((shown.clip(low, high) - low) / (high - low or 1))
        title += f' ({image.dtype}, stretched)'
    axes.imshow(shown, extent=(0, image.shape[1], image.shape[0], 0))
    axes.set_title(title, fontsize=9, parse_math=False)
    axes.set_axis_off()


def outline(axes: Axes, boxes: np.ndarray, colours: Iterable[str], style: str = '-') -> None:
    for (x0, y0, x1, y1), edge in zip(boxes, colours, strict=True):
        look = dict(fill=False, edgecolor=edge, linestyle=style, linewidth=0.9)
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, **look))


def class_key(classes: Sequence[str], shown: Iterable[int]) -> dict[str, str]:
    """The colour of each class. If there are many classes, only of those that are ``shown``."""
    labels = range(len(classes)) if len(classes) <= len(_COLOURS) else sorted(set(shown))
    return {str(classes[label]): colour(label) for label in labels}


def check_picture(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ValueError(f'the picture {path} must be a file that ends in one of {list(_SUFFIXES)}')


def save(
    figure: Figure, key: Mapping[str, str], output: str | os.PathLike, title: str = ''
) -> None:
    columns = max(1, int(figure.get_figwidth() / (0.7 + 0.09 * max(map(len, key), default=0))))
    legend = 0.22 * max(0, math.ceil(len(key) / columns) - 1)  # Inches beyond its first row.
    figure.set_figheight(figure.get_figheight() + legend)
    inch = 1 / figure.get_figheight()
    figure.text(0.5, 1 - 0.1 * inch, title, ha='center', va='top', size=12)
    if key:
        lines = [Line2D([], [], color=edge) for edge in key.values()]
        names = [name.replace('$', r'\$') for name in key]
        figure.legend(lines, names, loc='lower center', ncol=columns, facecolor='silver')
    figure.tight_layout(h_pad=2, rect=(0, (0.4 + legend) * inch, 1, 1 - 0.45 * inch * bool(title)))
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=100)


def keep_out_of_scenes(dataset: BaseDataset, output: str | os.PathLike) -> None:
    for part in (leaf for leaf in leaves(dataset) if isinstance(leaf, CachedRasterDataset)):
        keep_out_of(part.scene_paths, Path(output))


def keep_out_of(find_scenes: Callable[[], list[str]], path: Path) -> None:
    """A picture among the scenes would be trained on or mapped by the next run."""
    is_new = not path.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_new:
        path.touch()
    try:
        if os.path.abspath(path) in map(absolute, find_scenes()):
            raise ValueError(
                f'{path} would be taken for one of the scenes: write it to another folder'
            )
    finally:
        if is_new:
            path.unlink()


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
