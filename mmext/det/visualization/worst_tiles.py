"""A picture of the tiles in which a test has made the most mistakes."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from matplotlib.figure import Figure

from mmext.adapter.pictures import as_picture, mostly_overlap, place_of, readers_of, save, show
from mmext.core.protocols import Samples
from mmext.evaluation.average_precision import FALSE, TRUE
from mmext.evaluation.scene_f1_metric import SceneF1Metric, outcomes_and_misses
from mmext.evaluation.whole_scenes import WholeScene
from mmext.geo.io.geometry import apply_affine
from mmext.geo.io.grid import Window
from mmext.geo.targets.boxes import centres, touching
from mmext.geo.targets.shapes import bounds_of

from .samples import outline

_MOST_TILES = 6
# Most colour-blind people can tell these apart.
_KEY = {'hit': '#56b4e9', 'miss': '#ffe600', 'false alarm': '#ff3d00'}


class _Tile(NamedTuple):
    scene: WholeScene
    window: Window
    shapes: list[np.ndarray]  # The scene's hits, misses and false alarms.
    counts: list[int]  # How many of each have their centre in the tile.


def draw_worst_tiles(
    scenes: Sequence[WholeScene], metric: SceneF1Metric, dataset: Samples, path: Path
) -> None:
    """``metric`` says what a hit is. If it has used no threshold yet, the best is taken."""
    score_thr = metric.used_score_thr
    score_thr = metric.best_score_thr(scenes) if score_thr is None else score_thr
    tiles = [tile for scene in scenes for tile in _tiles_of(scene, metric, score_thr)]
    tiles.sort(key=lambda tile: (-sum(tile.counts[1:]), -tile.counts[0]))
    chosen: list[_Tile] = []
    for tile in tiles:
        others = (one.window for one in chosen if one.scene is tile.scene)
        if len(chosen) < _MOST_TILES and not any(mostly_overlap(tile.window, w) for w in others):
            chosen.append(tile)

    readers = readers_of(dataset)
    columns = min(3, len(chosen))
    rows = math.ceil(len(chosen) / columns)
    figure = Figure((max(7, 5 * columns), 5.5 * rows + 0.9))
    for place, (scene, window, shapes, (hits, misses, false_alarms)) in enumerate(chosen, 1):
        reader = readers[scene.id]
        counts = f'hits: {hits}, misses: {misses}, false alarms: {false_alarms}'
        title = f'{place_of(reader.scene, window)}\n{counts}'
        axes = figure.add_subplot(rows, columns, place)
        show(axes, as_picture(reader.read(window), reader), title)
        col, row, width, height = window
        for of_kind, colour in zip(shapes, _KEY.values(), strict=True):
            frame = np.array([[col, row, col + width, row + height]])
            shown = of_kind[touching(bounds_of(of_kind), frame)[0]]
            shown = apply_affine(shown, (1, 0, -col, 0, 1, -row))
            outline(axes, shown, [colour] * len(shown))
    title = f'The tiles with the most mistakes, {metric.rule} and from a score of {score_thr:g}'
    save(figure, _KEY, path, title)


def _tiles_of(scene: WholeScene, metric: SceneF1Metric, score_thr: float) -> Iterator[_Tile]:
    found = scene.found.take(scene.found.scores >= np.float32(score_thr))
    truth = scene.truth
    outcomes, missed = outcomes_and_misses(truth, found, metric.pairs(scene._replace(found=found)))
    true, guessed = (
        shapely.box(*one.boxes.T) if one.outlines is None else one.outlines
        for one in (truth, found)
    )
    shapes = [guessed[outcomes == TRUE], true[missed], guessed[outcomes == FALSE]]
    frames = np.hstack([scene.windows[:, :2], scene.windows[:, :2] + scene.windows[:, 2:]])
    counts = [
        np.bincount(touching(np.tile(centres(of_kind), 2), frames)[1], minlength=len(frames))
        for of_kind in map(bounds_of, shapes)
    ]
    for window, in_tile in zip(scene.windows.tolist(), np.transpose(counts).tolist(), strict=True):
        yield _Tile(scene, tuple(window), shapes, in_tile)
