"""Divides the ground, and not the files, between training and validation.

What a scene gives to validation follows from that scene and the split's options, and not from the
other scenes, the tiles or the folder. So adding scenes moves no ground from one part to the other.

All scenes share one grid of cells. On the Earth, its rows lie between parallels, and each row has
as many cells as make them square. The seed and the cell decide which part the cell goes to.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import shapely

from mmext.core.options import positive_number, share, whole_number
from mmext.geo.io.geometry import (
    LON_LAT,
    NOWHERE,
    apply_affine,
    is_on_earth,
    moved,
    neighbours,
    onto_grid,
    pixel_metres,
    polygonal,
    reproject,
    unit_metres,
    whole,
)
from mmext.geo.io.grid import Grid, lattice
from mmext.geo.io.scene import Scene, fingerprint

from .copies import originals

BY_SCENE = 'scene'
_PARTS = ('train', 'val')
# A scene or photograph of up to this many pixels a side goes whole to one part.
_WHOLE_SCENE, _WHOLE_PHOTO = 2048, 8192
_CELLS_A_SIDE = 4  # For a larger scene.
_LEAST_CELL, _LARGEST_CELL = 32, 2048  # In pixels. The latter only bounds a search.
_MARGIN = 15.9  # Pixels. Ground that is narrower than twice this holds no tile.
_TOLERANCE = 0.3  # A split is good if its shares are off by at most this fraction,
_WORST = 3  # and usable if they are off by less than this factor.
_SEEDS, _SEED_STEP, _FEW = 10, 100, 50
_DEGREE = 111_320  # Metres.
_LEAST_FILL = 0.8  # A cell that is turned by up to 7 degrees fills this share of its bounds.
_GOLDEN = (math.sqrt(5) - 1) / 2  # Steps of it spread a row's draws evenly, however short the row.


class GroundSplit(NamedTuple):
    part: str
    val: float = 0.2
    seed: int = 0
    # In metres, and for photographs in pixels. BY_SCENE is like None, but is never replaced.
    cell: float | str | None = None

    @classmethod
    def checked(cls, options: Mapping) -> 'GroundSplit':
        if set(options) - set(cls._fields) or options.get('part') not in _PARTS:
            raise ValueError(
                f'split={dict(options)} must have a part, one of {_PARTS}, and may have val, seed '
                "and cell, as in dict(part='train', val=0.2, seed=0)"
            )
        part, val, seed, cell = cls(**options)
        if share(val, 'split.val') in (0, 1):
            raise ValueError(f'split.val={val} leaves one part empty: give a share such as 0.2')
        cell = cell if cell in (None, BY_SCENE) else positive_number(cell, 'split.cell')
        return cls(part, float(val), whole_number(seed, 'split.seed', least=0), cell)

    @property
    def options(self) -> dict[str, float | str]:
        """As a config gives them, without the part."""
        cell = {} if self.cell is None else dict(cell=self.cell)
        return dict(val=self.val, seed=self.seed, **cell)


class SplitAreas(NamedTuple):
    """An area for each scene, in its pixels. Ground on which two scenes disagree is in neither."""

    train: list[shapely.Geometry]
    val: list[shapely.Geometry]


class Ground:
    """``surveyed`` has an area for each scene. The parts' shares are measured within these."""

    def __init__(
        self, scenes: Sequence[Scene], surveyed: Sequence[shapely.Geometry] | None
    ) -> None:
        self._scenes, self._grids = scenes, [scene.grid for scene in scenes]
        self._wholes = list(map(whole, self._grids))
        self._surveyed = surveyed or self._wholes
        self._metres = list(map(pixel_metres, self._grids))
        photos = [number for number, grid in enumerate(self._grids) if grid.is_plain]
        self._names = dict(zip(photos, originals([scenes[n] for n in photos]), strict=True))
        self._copies, self._known = Counter(self._names.values()), dict[tuple, SplitAreas]()

    @cached_property
    def _near(self) -> list[list[int]]:
        return neighbours(self._grids)

    @cached_property
    def _cell_of_chips(self) -> float | None:
        """A cell size for small, partly overlapping scenes, which split badly as whole scenes."""

        def is_chip(n: int) -> bool:
            shared = (moved(self._wholes[m], self._grids[m], self._grids[n]) for m in self._near[n])
            shares = (area.area / self._wholes[n].area for area in shared)
            return not self.is_cut(self._scenes[n]) and any(0.03 < part < 0.9 for part in shares)

        sampled = range(0, len(self._grids), len(self._grids) // _FEW + 1)
        chips = [self._scenes[n] for n in sampled if is_chip(n)]
        if 2 * len(chips) <= len(sampled):
            return None
        cell = _power_of_two(float(np.median(list(map(_extent, chips)))))
        return cell if cell >= _LEAST_CELL * max(self._metres) else None

    def parts(self, split: GroundSplit) -> SplitAreas:
        if split[1:] not in self._known:
            self._known = {split[1:]: self._parts(split)}
        return self._known[split[1:]]

    def _parts(self, split: GroundSplit) -> SplitAreas:
        val = [self._drawn(number, split) for number in range(len(self._grids))]
        train = [frame - taken for frame, taken in zip(self._wholes, val, strict=True)]

        def undisputed(areas: list, other: list) -> Iterator[shapely.Geometry]:
            for n, area in enumerate(areas):
                rivals = (m for m in self._near[n] if not (area.is_empty or other[m].is_empty))
                claims = [moved(other[m], self._grids[m], self._grids[n]) for m in rivals]
                # Scenes that adjoin may overlap by a hair.
                disputed = area & shapely.union_all(claims) if claims else NOWHERE
                yield area if disputed.buffer(-0.01).is_empty else polygonal(area - disputed)

        return SplitAreas(list(undisputed(train, val)), list(undisputed(val, train)))

    def _drawn(self, number: int, split: GroundSplit) -> shapely.Geometry:
        scene, name = self._scenes[number], self._names.get(number)
        native, extent = scene.native, _extent(scene)
        key = split.seed if name is None else (split.seed, name)
        cell = None if isinstance(split.cell, str) else split.cell
        is_narrow = min(scene.grid.width, scene.grid.height) < _LEAST_CELL
        is_whole = is_narrow or not (cell or self.is_cut(scene))
        if name is not None:  # A flipped copy has other ground in each cell.
            if is_whole or self._copies[name] > 1 or (cell and cell < _LEAST_CELL):
                return self._wholes[number] if draws(key) < split.val else NOWHERE
        elif is_whole:
            draw = draw_at_centre(native, cell or _power_of_two(extent), key)
            return self._wholes[number] if draw < split.val else NOWHERE
        cell = cell or _power_of_two(extent / _CELLS_A_SIDE)
        if cell < _LEAST_CELL * self._metres[number]:
            raise ValueError(
                f'split.cell={cell:g} is only {cell / self._metres[number]:.1f} pixels of '
                f'{scene.name}: raise it, or leave that scene out'
            )
        # A strip along the scene's edge that would hold no tile goes with the cell beside it.
        rest = self._wholes[number] - _wide(drawn_cells(scene.grid, cell, key, split.val))
        return polygonal(self._wholes[number] - _wide(rest))

    @staticmethod
    def is_cut(scene: Scene) -> bool:
        """Whether a split without a ``cell`` gives parts of it to either side."""
        side = max(scene.native.width, scene.native.height)
        return side > (_WHOLE_PHOTO if scene.grid.is_plain else _WHOLE_SCENE)

    def shares(self, split: GroundSplit) -> np.ndarray:
        """The shares of the surveyed ground that training and validation can use."""
        weights, shares = np.square(self._metres), []
        for part in self.parts(split):
            pairs = zip(part, self._wholes, strict=True)
            usable = [a if a.area in (0, frame.area) else _wide(a) for a, frame in pairs]
            shares.append(shapely.area(shapely.intersection(usable, self._surveyed)) @ weights)
        return np.array(shares) / max(shapely.area(self._surveyed) @ weights, 1e-12)

    def _miss(self, split: GroundSplit) -> float:
        train, val = self.shares(split)
        miss = max(abs(val - split.val), 2 * (1 - train - val)) / min(split.val, 1 - split.val)
        return round(miss, 3) if train and val else math.inf

    def is_usable(self, split: GroundSplit) -> bool:
        train, val = self.shares(split)
        is_fair = val > split.val / _WORST and train > (1 - split.val) / _WORST
        return is_fair and val < _WORST * split.val

    def is_good(self, split: GroundSplit) -> bool:
        return self._miss(split) <= _TOLERANCE

    def settled(self, split: GroundSplit) -> GroundSplit:
        """The split itself, or a substitute if it leaves a part too little, as with few scenes."""
        if split.cell:
            return split
        if self.is_usable(usual := split._replace(cell=self._cell_of_chips)):
            return usual
        seeds = [split._replace(seed=split.seed + _SEED_STEP * n) for n in range(_SEEDS)]
        others = [seeded._replace(cell=cell) for cell in self.cells() for seeded in seeds]
        if 2 < len(self._grids) <= _FEW:
            others = [seeded._replace(cell=BY_SCENE) for seeded in seeds[1:]] + others
        misses = {}
        for other in others or [split]:  # Take the first good one, or else the nearest.
            misses[other] = self._miss(other)
            if misses[other] <= _TOLERANCE:
                break
        return min(misses, key=misses.__getitem__)

    def cells(self) -> list[float]:
        """The cell sizes that may suit, from the largest down."""
        metres = max(self._metres)
        extent = math.sqrt(shapely.area(self._surveyed) @ np.square(self._metres))
        largest = _power_of_two(min(_LARGEST_CELL * metres, max(extent / 2, metres)))
        return [largest / 2**n for n in range(8) if largest / 2**n >= _LEAST_CELL * metres]


def _extent(scene: Scene) -> float:
    """The side of a square with the scene's area, in metres."""
    return pixel_metres(scene.native) * math.sqrt(scene.native.width * scene.native.height)


def _power_of_two(length: float) -> float:
    return 2.0 ** round(math.log2(length))


def _wide(area: shapely.Geometry) -> shapely.Geometry:
    narrow = area.buffer(-_MARGIN, join_style='mitre')
    return narrow.buffer(_MARGIN, join_style='mitre')


def draws(key: object, row: int = 0, columns: np.ndarray | int = 0) -> np.ndarray:
    """A number from 0 to 1 for each cell. Cells below the validation share go to validation."""
    return (fingerprint(key, row) / 2**62 + np.asarray(columns) * _GOLDEN) % 1


def _places(grid: Grid, pixels: np.ndarray) -> tuple[np.ndarray, bool]:
    """Longitudes and latitudes with True, or else metres in the scene's plane with False."""
    points = apply_affine(shapely.points(pixels), grid.transform)
    if is_on_earth(grid.crs):
        places = shapely.get_coordinates(reproject(points, grid.crs, LON_LAT))
        if len(places := places[np.isfinite(places).all(axis=1)]):
            return places, True
    return shapely.get_coordinates(points) * unit_metres(grid.crs), False


def _row_length(row: int, side: float) -> int:
    latitude = math.radians((row + 0.5) * side / _DEGREE)
    return max(1, round(360 * _DEGREE * math.cos(latitude) / side))


def draw_at_centre(grid: Grid, side: float, key: object) -> float:
    ((x, y),), on_earth = _places(grid, np.array([(grid.width / 2, grid.height / 2)]))
    row = math.floor(y * (_DEGREE if on_earth else 1) / side)
    column = x % 360 / 360 * _row_length(row, side) if on_earth else x / side
    return float(draws(key, row, math.floor(column)))


def drawn_cells(grid: Grid, side: float, key: object, share: float) -> shapely.Geometry:
    """In the scene's pixels, the cells of ``side`` metres whose draw is below ``share``."""
    places, on_earth = _places(grid, lattice(0, 0, grid.width, grid.height).reshape(2, -1).T)
    x, y = places.T
    if on_earth:
        x = x - 360 * np.round((x - x[len(x) // 2]) / 360)
    # The lattice may miss where an edge bulges, or a pole.
    x_slack, y_slack = np.ptp(x) / 30, np.ptp(y) / 30
    left, right = x.min() - x_slack, x.max() + x_slack
    height, pole = (side / _DEGREE, 90) if on_earth else (side, math.inf)
    low, high = max(y.min() - y_slack, -pole), min(y.max() + y_slack, pole)
    cells = []
    for row in range(math.floor(low / height), math.floor(high / height) + 1):
        length = _row_length(row, side) if on_earth else 0
        width = 360 / length if on_earth else side
        columns = np.arange(math.floor(left / width), math.floor(right / width) + 1)
        taken = columns[draws(key, row, columns % length if length else columns) < share]
        bottom, top = np.clip([row * height, (row + 1) * height], -pole, pole)
        cells += list(shapely.box(taken * width, bottom, (taken + 1) * width, top))
    shapes = np.array(cells, object)
    if on_earth:
        shapes = onto_grid(shapely.segmentize(shapes, max(height / 4, 0.02)), LON_LAT, grid)
    else:
        shapes = shapely.transform(shapes, lambda xy: xy / unit_metres(grid.crs))
    with np.errstate(invalid='ignore'):  # Beyond where the scene's CRS is defined.
        shapes = shapely.transform(apply_affine(shapes, ~grid.transform), lambda xy: xy.round(3))
    shapes = shapes[np.isfinite(shapely.area(shapes))]
    return polygonal(shapely.union_all(_squared(polygonal(shapes))) & whole(grid))


def _squared(cells: np.ndarray) -> np.ndarray:
    """Turns nearly upright cells into rectangles of whole pixels, so that tiles can fill them."""
    low, high = np.split(shapely.bounds(cells), 2, axis=1)
    fill = shapely.area(cells) / np.maximum((high - low).prod(axis=1), 1e-9)
    is_upright = fill > _LEAST_FILL
    inset = ((high - low) * (1 - np.sqrt(fill))[:, None] / 2)[is_upright]
    corners = np.hstack([low[is_upright] + inset, high[is_upright] - inset]).round()
    cells[is_upright] = shapely.box(*corners.T)
    return cells
