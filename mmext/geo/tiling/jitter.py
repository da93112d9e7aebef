"""Moves tiles at random, and keeps the surveyed area and the objects around each tile."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import Affine, features

from mmext.geo.io.geometry import apply_affine, polygonal
from mmext.geo.io.grid import Grid, Window
from mmext.geo.io.pieces import Pieces
from mmext.geo.io.scene import Scene
from mmext.geo.labels.label_source import Objects

from .tile_index import instances_in
from .windows import as_boxes, by_region, meeting, pairs_meeting

_TRIES = 8  # A tile that finds no new place in this many stays where it is.


class SceneLayout(NamedTuple):
    """A scene, as a dataset uses it. The areas are in its pixels."""

    grid: Grid
    objects: Objects
    windows: np.ndarray
    surveyed: shapely.Geometry | None = None  # None for all of it.
    barred: shapely.Geometry | None = None  # The other part of a split.


def jitter_arrays(layout: SceneLayout, reach: int) -> dict[str, np.ndarray]:
    """One scene's arrays. A tile may move by ``reach``. Each ``*_ends`` still holds counts."""
    low = np.maximum(layout.windows[:, :2] - reach, 0)
    high = layout.windows[:, :2] + layout.windows[:, 2:] + reach
    around = np.hstack([low, np.minimum(high, (layout.grid.width, layout.grid.height)) - low])
    arrays: dict[str, np.ndarray] = {}
    if layout.surveyed is not None:
        shapely.prepare(layout.surveyed)
        at_edge = ~shapely.covers(layout.surveyed, as_boxes(around))
        arrays |= _packed('surveyed', _pieces(layout.surveyed, around, at_edge))
    if reach and layout.barred is not None:
        arrays |= _packed('barred', _pieces(layout.barred, around, meeting(around, layout.barred)))
    if reach:
        tiles, numbers = pairs_meeting(around, layout.objects.boxes)
        arrays |= _packed('outline', layout.objects.outlines)
        arrays |= dict(whole_boxes=layout.objects.boxes, whole_crowd=layout.objects.crowd)
        arrays |= dict(near=numbers, near_ends=np.bincount(tiles, minlength=len(around)))
    return arrays


def _pieces(area: shapely.Geometry, windows: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    pieces, tiles = np.full(len(windows), None), np.flatnonzero(wanted)
    for rows, near in by_region(windows[tiles], area):
        for tile in tiles[rows]:
            col, row, width, height = windows[tile].tolist()
            pieces[tile] = polygonal(
                shapely.clip_by_rect(near, col, row, col + width, row + height)
            )
    return pieces


def _packed(name: str, shapes: np.ndarray) -> dict[str, np.ndarray]:
    texts = [text or b'' for text in shapely.to_wkb(shapes)]
    lengths = np.array(list(map(len, texts)), np.int64)
    return {f'{name}_bytes': np.frombuffer(b''.join(texts), np.uint8), f'{name}_ends': lengths}


class Jitter:
    """Reads the arrays of ``jitter_arrays`` and ``TileIndex`` from ``arrays``."""

    _KINDS = ('surveyed', 'barred', 'outline', 'whole', 'near', 'object_labels', 'object_ends')

    def __init__(self, arrays: dict[str, np.ndarray], reach: int) -> None:
        kinds = self._KINDS if reach else self._KINDS[:1]
        self._arrays = {name: array for name, array in arrays.items() if name.startswith(kinds)}
        self.reach = reach

    def _shape(self, name: str, row: int) -> shapely.Geometry | None:
        if (ends := self._arrays.get(f'{name}_ends')) is None:
            return None
        wkb = self._arrays[f'{name}_bytes'][ends[row] : ends[row + 1]].tobytes()
        return shapely.from_wkb(wkb or None)

    @property
    def has_edges(self) -> bool:
        """Whether any tile reaches beyond the surveyed area."""
        return len(self._arrays.get('surveyed_bytes', ())) > 0

    def surveyed(self, tile: int, window: Window) -> shapely.Geometry:
        """The surveyed part of a tile, in the scene's pixels."""
        col, row, width, height = window
        box, piece = shapely.box(col, row, col + width, row + height), self._shape('surveyed', tile)
        return box if piece is None else polygonal(piece & box)

    def covered(self, tiles: np.ndarray, windows: np.ndarray) -> shapely.Geometry:
        """The surveyed part of some of a scene's tiles."""
        ends = self._arrays.get('surveyed_ends')
        at_edge = np.zeros(len(tiles), bool) if ends is None else ends[tiles + 1] > ends[tiles]
        edges = zip(tiles[at_edge].tolist(), windows[at_edge].tolist(), strict=True)
        shapes = [self.surveyed(tile, tuple(window)) for tile, window in edges]
        if len(windows := windows[~at_edge]):
            # Join each run of adjacent tiles first, which leaves shapely far fewer shapes.
            col, row, width, height = windows[np.lexsort(windows.T[[0, 3, 1]])].T
            is_apart = (np.diff(row) != 0) | (np.diff(height) != 0) | (col[1:] > (col + width)[:-1])
            starts = np.flatnonzero(np.r_[True, is_apart])
            right = np.maximum.reduceat(col + width, starts)
            shapes += list(shapely.box(col[starts], row[starts], right, (row + height)[starts]))
        return shapely.union_all(shapes).simplify(0)

    def covered_pieces(
        self, tiles: np.ndarray, windows: np.ndarray, pieces: Pieces
    ) -> Iterator[tuple[Scene, shapely.Geometry]]:
        """Like ``covered``, in each file's own pixels: a surface may misplace those a little."""
        tree = shapely.STRtree(as_boxes(windows))
        for number, frame in enumerate(shapely.box(*pieces.frames.T)):
            if len(rows := np.sort(tree.query(frame))):
                scene, col, row = pieces[number]
                area: shapely.Geometry = polygonal(self.covered(tiles[rows], windows[rows]) & frame)
                if not area.is_empty:
                    yield scene, apply_affine(area, (1, 0, -col, 0, 1, -row))

    def unsurveyed_pixels(self, tile: int, window: Window) -> np.ndarray | None:
        if (piece := self._shape('surveyed', tile)) is None:
            return None
        return features.geometry_mask([piece], window[:1:-1], Affine.translation(*window[:2]))

    def moved(
        self,
        tile: int,
        scene: int,
        grid: Grid,
        window: Window,
        min_visible: float,
        needs_object: bool,
    ) -> tuple[Window, list[dict]] | None:
        """Another window for the tile, drawn from numpy's generator, and its instances.

        The new window overlaps the old one, so it needs mostly the same blocks.
        """
        size = np.array(window[2:])
        shifts = np.random.randint(-self.reach, self.reach + 1, (_TRIES, 2))
        starts = np.clip(shifts + window[:2], 0, (grid.width, grid.height) - size)
        windows = np.hstack([starts, np.tile(size, (_TRIES, 1))])
        if (barred := self._shape('barred', tile)) is not None:
            windows = windows[~meeting(windows, barred)]
        if (surveyed := self._shape('surveyed', tile)) is not None:
            windows = windows[meeting(windows, surveyed)]
        objects = self._objects_near(tile, scene)
        for candidate in windows:
            instances = instances_in(objects, candidate, min_visible)
            if not needs_object or not all(instance['ignore_flag'] for instance in instances):
                return tuple(candidate.tolist()), instances
        return None

    def _objects_near(self, tile: int, scene: int) -> Objects:
        arrays = self._arrays
        start, end = arrays['near_ends'][tile : tile + 2]
        rows = arrays['near'][start:end] + arrays['object_ends'][scene]
        ends = arrays['outline_ends']
        outlines = np.full(len(rows), None)
        for place in np.flatnonzero(ends[rows + 1] > ends[rows]):
            outlines[place] = self._shape('outline', rows[place])
        labels, crowd = arrays['object_labels'][rows], arrays['whole_crowd'][rows]
        return Objects(arrays['whole_boxes'][rows], outlines, labels, crowd)
