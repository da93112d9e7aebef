"""Pictures of masks: a dataset's samples, and the tiles in which a test was most often wrong."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from mmengine.dataset import BaseDataset

from mmext.adapter.pictures import (
    as_picture,
    metainfo_of,
    mostly_overlap,
    place_of,
    readers_of,
    sample_panels,
    save,
    show,
)
from mmext.evaluation.class_maps import ClassMaps
from mmext.geo.io.grid import Window
from mmext.geo.labels.class_values import background_of
from mmext.geo.labels.legend import default_palette
from mmext.geo.stitching.blending import NO_CLASS, common_part

_MOST_TILES = 4
_OPACITY = 0.45
_STRIPE = 3  # Pixels.


class _Painter:
    """Lays classes over a picture. The background stays clear, and ignored pixels are striped."""

    def __init__(self, metainfo: Mapping) -> None:
        self._names = list(map(str, metainfo.get('classes', ())))
        self._colours = np.zeros((NO_CLASS + 1, 4))
        palette = metainfo.get('palette') or default_palette(self._names)
        for label, rgb in enumerate(palette):
            if label != background_of(self._names):
                self._colours[label] = *np.divide(rgb[:3], 255), _OPACITY
        self._shown: set[int] = set()

    def paint(self, axes: Axes, mask: np.ndarray) -> None:
        layer, (height, width) = self._colours[mask], mask.shape
        is_stripe = np.add.outer(range(height), range(width)) // _STRIPE % 3 == 0
        layer[(mask == NO_CLASS) & is_stripe] = 1, 1, 1, 0.8
        axes.imshow(layer, extent=(0, width, height, 0), interpolation='nearest')
        self._shown.update(np.unique(mask).tolist())

    @property
    def key(self) -> dict[str, str]:
        painted = (label for label in sorted(self._shown) if self._colours[label, 3])
        return {self._names[label]: to_hex(self._colours[label, :3]) for label in painted}


def draw_masks(
    dataset: BaseDataset, output: str | os.PathLike, count: int = 12, seed: int = 0
) -> int:
    """Draw samples as the pipeline hands them to the model."""
    figure, panels = sample_panels(dataset, count, seed)
    painter = _Painter(metainfo_of(dataset))
    for axes, sample in panels:
        if 'gt_sem_seg' in sample:
            painter.paint(axes, sample.gt_sem_seg.data[0].numpy())
    save(figure, painter.key, output)
    return len(panels)


def draw_worst_masks(scenes: Sequence[ClassMaps], dataset: BaseDataset, path: Path) -> None:
    chosen: list[tuple[ClassMaps, Window]] = []
    for scene, window in _by_mistakes(scenes):
        if not any(scene is other and mostly_overlap(window, its) for other, its in chosen):
            chosen.append((scene, window))
        if len(chosen) == _MOST_TILES:
            break

    readers, painter = readers_of(dataset), _Painter(metainfo_of(dataset))
    figure = Figure((13, 4.4 * len(chosen) + 0.9))
    for row, (scene, window) in zip(
        figure.subplots(len(chosen), 3, squeeze=False), chosen, strict=True
    ):
        reader, (predicted, truth) = readers[scene.id], scene.read(window)
        picture = as_picture(reader.read(window), reader)
        wrong = np.count_nonzero(predicted != truth) / max(1, np.count_nonzero(truth != NO_CLASS))
        place = place_of(reader.scene, window)
        for axes, title in zip(
            row, (place, 'labels', f'predicted: {wrong:.1%} wrong'), strict=True
        ):
            show(axes, picture, title)
        painter.paint(row[1], truth)
        painter.paint(row[2], predicted)
    save(figure, painter.key, path, 'The tiles with the most wrong pixels')


def _by_mistakes(scenes: Sequence[ClassMaps]) -> list[tuple[ClassMaps, Window]]:
    mistakes = Counter[tuple[ClassMaps, Window]]()
    for scene in scenes:
        for block in scene.blocks():
            is_wrong = np.not_equal(*scene.read(block))
            for tile in scene.tiles_in(block):
                part = is_wrong[common_part(block, tile.window)[0]]
                mistakes[scene, tile.window] += np.count_nonzero(part)
    return [tile for tile, _ in mistakes.most_common()]
