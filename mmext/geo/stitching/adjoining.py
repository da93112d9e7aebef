"""Finds the scenes that lie side by side on one pixel grid, from their headers alone."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import shapely
from rasterio import Affine
from rasterio.crs import CRS
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from mmext.geo.io.band_stack import in_view
from mmext.geo.io.grid import Grid
from mmext.geo.io.pieces import MosaicPiece
from mmext.geo.io.scene import Scene
from mmext.geo.io.surface import surface_of
from mmext.geo.targets.boxes import area, intersection

MISPLACEMENT = 0.2  # In pixels. No pixel of a surface lies further from where its file puts it.
_SLIGHT = 1 / 3  # An overlap, as a share of the smaller scene.
_MUCH = 0.45  # Of a scene, under all its neighbours. NAIP's buffers come to about a third.
SAME_FRAME = 0.97  # An IoU.

Frame = tuple[int, int, int, int]  # Left, top, right and bottom.


class Cluster(NamedTuple):
    """Scenes of one kind that touch, in an order that does not depend on how they were listed."""

    members: np.ndarray
    pairs: np.ndarray  # Those that touch, as places in ``members``.
    are_stacked: np.ndarray  # Which pairs overlap more than slightly.
    frames: np.ndarray  # For each pair, both frames in the pixels of its first.

    def take(self, rows: np.ndarray) -> 'Cluster':
        """With only some of the pairs."""
        return Cluster(self.members, self.pairs[rows], self.are_stacked[rows], self.frames[rows])

    @property
    def shared(self) -> np.ndarray:
        """The box that each pair has in common."""
        return intersection(self.frames[:, 0], self.frames[:, 1])

    @property
    def are_in_line(self) -> np.ndarray:
        """Which pairs have the same rows or the same columns."""
        is_same = self.frames[:, 0] == self.frames[:, 1]
        return (is_same[:, :2] & is_same[:, 2:]).any(axis=1)

    def hiding(self) -> np.ndarray:
        """Which pairs are stacked, or overlap on a scene that its neighbours cover much of."""
        shared, frames = self.shared, self.frames
        overlap = area(shared) > 0
        owners = self.pairs[overlap].ravel()
        # As shares of each scene's sides.
        corners, sides = frames[..., :2], frames[..., 2:] - frames[..., :2]
        parts = ((shared[:, None] - np.tile(corners, 2)) / np.tile(sides, 2))[overlap].reshape(
            -1, 4
        )
        covered = np.bincount(owners, area(parts), len(self.members)).astype(float)
        order = np.argsort(owners)
        ends = owners[order].searchsorted(np.arange(len(covered) + 1))
        for number in np.flatnonzero(covered > _MUCH):  # The sum is at least the union.
            own = parts[order[ends[number] : ends[number + 1]]]
            covered[number] = shapely.union_all(shapely.box(*own.T)).area
        return self.are_stacked | overlap & (covered[self.pairs] > _MUCH).any(axis=1)


def _grid(scene: Scene) -> Grid:
    """Each file's warp has an origin of its own, so files are joined first and warped as one."""
    return scene.native if scene.view else scene.grid


def clusters(scenes: Sequence[Scene]) -> Iterator[Cluster]:
    spellings = defaultdict[str, list[str]](list)

    @cache
    def system(wkt: str | None) -> str | None:
        """Formats spell one CRS in several ways."""
        if wkt is None:
            return None
        crs = CRS.from_wkt(wkt)
        (known := spellings[crs.to_proj4()]).append(wkt)
        return next(other for other in known if other == wkt or CRS.from_wkt(other) == crs)

    kinds = defaultdict(list)
    for number, scene in enumerate(scenes):
        if not (scene.pieces or scene.native.is_plain):
            values = scene.bands, scene.channels, scene.dtype, scene.encoding
            warp = scene.grid != scene.native and repr(scene.view)
            kinds[system(_grid(scene).crs), values, warp].append(number)
    for numbers in (numbers for numbers in kinds.values() if len(numbers) > 1):
        yield from _touching(scenes, numbers)


def _touching(scenes: Sequence[Scene], numbers: list[int]) -> Iterator[Cluster]:
    def from_top_left(number: int) -> tuple:
        left, _, _, top = bounds = _grid(scenes[number]).bounds
        return -top, left, bounds, scenes[number].name

    members = np.array(sorted(numbers, key=from_top_left))
    grids = [_grid(scenes[number]) for number in members]
    bounds = np.array([grid.bounds for grid in grids])
    slack = np.sqrt([abs(grid.transform.determinant) for grid in grids]) / 2
    boxes = shapely.box(*(bounds + np.outer(slack, (-1, -1, 1, 1))).T)
    pairs = shapely.STRtree(boxes).query(boxes)
    one, other = pairs = pairs[:, pairs[0] < pairs[1]]
    # In the first one's pixels, since the bounds of a turned grid are wider than the grid.
    matrices = np.reshape([grid.transform[:] for grid in grids], (-1, 3, 3))
    sizes = np.array([(grid.width, grid.height) for grid in grids])
    starts = (np.linalg.inv(matrices)[one] @ matrices[other])[:, :2, 2]
    ours = np.hstack([np.zeros_like(starts), sizes[one]])
    theirs = np.hstack([starts, starts + sizes[other]])
    shared, areas = area(intersection(ours, theirs)), np.array([area(ours), area(theirs)])
    are_stacked = shared > _SLIGHT * areas.min(axis=0)
    are_beside = shared < SAME_FRAME * areas.max(axis=0)

    links = coo_array((np.ones(len(one)), (one, other)), (len(members),) * 2)
    groups = connected_components(links, False)[1]
    by_group, pairs_by_group = (
        np.argsort(groups, kind='stable'),
        np.lexsort((other, one, groups[one])),
    )
    sorted_groups, pair_groups = groups[by_group], groups[one[pairs_by_group]]
    for group in np.unique(groups[one[are_beside]]):  # Mere dates of one frame need no more work.
        own = by_group[slice(*sorted_groups.searchsorted([group, group + 1]))]
        rows = pairs_by_group[slice(*pair_groups.searchsorted([group, group + 1]))]
        frames = np.stack([ours[rows], theirs[rows]], axis=1).round()
        yield Cluster(members[own], own.searchsorted(pairs[:, rows].T), are_stacked[rows], frames)


def grown(files: Sequence[Scene], pairs: list[list[int]]) -> Iterator[dict[int, Frame]]:
    """Each surface's files, with their frames on the grid of its first."""
    near, taken = both_ways(pairs), set[int]()
    for first in range(len(files)):
        if first in taken:
            continue
        to_pixels, places, queue = ~_grid(files[first]).transform, dict[int, Frame](), [first]
        places[first] = 0, 0, _grid(files[first]).width, _grid(files[first]).height
        taken.add(first)
        for number in queue:
            for other in (other for other in near[number] if other not in taken):
                frame = _frame(_grid(files[other]), to_pixels)
                if frame and _share_an_edge(frame, places[number]):
                    places[other] = frame
                    taken.add(other)
                    queue.append(other)
        if len(places) > 1:
            yield dict(sorted(places.items(), key=lambda item: (item[1][1], item[1])))


def both_ways(pairs: list[list[int]]) -> dict[int, list[int]]:
    others = defaultdict(list)
    for one, other in pairs:
        others[one].append(other)
        others[other].append(one)
    return others


def _frame(grid: Grid, to_pixels: Affine) -> Frame | None:
    """None unless all four corners lie on the other grid."""
    a, b, c, d, e, f = (to_pixels * grid.transform)[:6]
    col, row = round(c), round(f)
    for x, y in ((0, 0), (grid.width, 0), (0, grid.height), (grid.width, grid.height)):
        errors = a * x + b * y + c - col - x, d * x + e * y + f - row - y
        if max(map(abs, errors)) > MISPLACEMENT:
            return None
    return col, row, col + grid.width, row + grid.height


def _share_an_edge(one: Frame, other: Frame) -> bool:
    across, down = (min(one[n + 2], other[n + 2]) - max(one[n], other[n]) for n in (0, 1))
    return min(across, down) >= 0 and max(across, down) > 0


def joined_scene(files: Sequence[Scene], places: dict[int, Frame]) -> Scene:
    frames, first = np.array(list(places.values())), files[min(places)]
    left, top = frames[:, :2].min(axis=0).tolist()
    right, bottom = frames[:, 2:].max(axis=0).tolist()
    origin = _grid(first).transform * Affine.translation(left, top)
    grid = replace(_grid(first), width=right - left, height=bottom - top, transform=origin)
    pieces = [MosaicPiece(files[n], x - left, y - top) for n, (x, y, *_) in places.items()]
    surface = surface_of(pieces, grid, grid)
    return in_view(surface, first.view) if first.view and first.grid != first.native else surface
